"""Sort a head's parameters into groups, and make the AdamW optimizer that trains them."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from eagle.train.objective import Objective
from eagle.train.options import Hyperparameters


class ParameterGroups(NamedTuple):
    """The parameters that are trained, divided by how they are optimized."""

    matrices: list[Tensor]
    """The hidden matrices. They get weight decay, and Muon can train them."""
    others: list[Tensor]
    """The vectors, and the tables that have a row for each token. They get AdamW without decay."""


def group_parameters(objective: Objective) -> ParameterGroups:
    """Separate the hidden matrices, which get weight decay, from the other trained parameters.

    A table with a row for each token is not a hidden matrix. Such tables are the embeddings, the
    output layers, and `head.bias_weight()`, with which some heads compute a bias on their logits.
    """
    head = objective.head
    embeddings = [module for module in head.modules() if isinstance(module, nn.Embedding)]
    # The set holds ids, because comparing two tensors would compare their contents.
    token_tables = {id(head.bias_weight())}
    for layer in [*embeddings, *head.output_layers()]:
        token_tables.update(id(parameter) for parameter in layer.parameters())

    groups = ParameterGroups(matrices=[], others=[])
    for parameter in objective.parameters():
        if not parameter.requires_grad:
            continue
        if parameter.dim() == 2 and id(parameter) not in token_tables:
            groups.matrices.append(parameter)
        else:
            groups.others.append(parameter)
    return groups


def make_adamw(groups: ParameterGroups, settings: Hyperparameters) -> torch.optim.Optimizer:
    param_groups = []
    if groups.matrices:
        param_groups.append({"params": groups.matrices, "weight_decay": settings.weight_decay})
    if groups.others:
        param_groups.append({"params": groups.others, "weight_decay": 0.0})
    return torch.optim.AdamW(param_groups, lr=settings.lr, betas=settings.betas)


def set_learning_rate(optimizer: torch.optim.Optimizer, learning_rate: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = learning_rate
