"""The interface of a training back end, and the back end that uses plain torch."""

import os
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from eagle.errors import require
from eagle.train.data.batches import TrainingBatch
from eagle.train.muon import Muon
from eagle.train.objective import Objective
from eagle.train.options import Hyperparameters
from eagle.train.schedule import RateSchedule, learning_rate


class Backend(Protocol):
    """Every rank calls every method."""

    name: str
    rank: int
    ranks: int
    scheduler: dict[str, Any] | None  # The params of a DeepSpeed config's scheduler.

    def schedule(self, settings: Hyperparameters, steps: int) -> RateSchedule: ...

    def prepare(self, folder: Path, state: dict[str, Any]) -> None:
        """Make a stored state fit these ranks. Call this before `start`, and `load` after it."""

    def start(self, objective: Objective, settings: Hyperparameters) -> None: ...

    def step(self, batches: Iterable[TrainingBatch], rate: float) -> Tensor:
        """Update the weights with the gradient of all ranks' batches.

        Return this rank's loss sums.
        """

    def total(self, values: Tensor) -> Tensor:
        """Return the sum over all ranks. The ranks also wait for each other here."""

    def save(self, folder: Path, step: int) -> dict[str, Any]:
        """Return the state for the checkpoint file. Write any other files into `folder`."""

    def tidy(self, folder: Path, state: dict[str, Any]) -> None:
        """Remove older states' files from `folder`. Call this after `state` has been written."""

    def load(self, folder: Path, state: dict[str, Any]) -> None: ...


class TorchOptimizer:
    name, rank, ranks = "torch", 0, 1
    scheduler: dict[str, Any] | None = None

    def __init__(self) -> None:
        require(
            os.environ.get("WORLD_SIZE", "1") == "1",
            "several ranks were launched, but plain torch trains on one; add --deepspeed",
        )

    def schedule(self, settings: Hyperparameters, steps: int) -> RateSchedule:
        return lambda step: learning_rate(settings, step, steps)

    def prepare(self, folder: Path, state: dict[str, Any]) -> None:
        """There is always one rank."""

    def start(self, objective: Objective, settings: Hyperparameters) -> None:
        self._objective, self._max_norm = objective, settings.max_grad_norm or torch.inf
        self._dtype = torch.bfloat16 if settings.bf16 else torch.float32
        matrices, others = split_parameters(objective)
        if settings.optimizer == "adamw":
            self._optimizers = [adamw(matrices, others, settings)]
        else:
            muon = Muon(matrices, settings.lr, settings.weight_decay, self._dtype)
            self._optimizers = [muon, adamw([], others, settings)]

    def step(self, batches: Iterable[TrainingBatch], rate: float) -> Tensor:
        parts = []
        for batch in batches:
            cast = {name: each.to(self._dtype) for name, each in self._objective.named_parameters()}
            loss, sums = torch.func.functional_call(self._objective, cast, (batch,))
            loss.backward()
            parts.append(sums)
        nn.utils.clip_grad_norm_(self._objective.parameters(), self._max_norm)
        for optimizer in self._optimizers:
            set_rate(optimizer, rate)
            optimizer.step()
            optimizer.zero_grad()
        return torch.stack(parts).sum(0)

    def total(self, values: Tensor) -> Tensor:
        return values

    def save(self, folder: Path, step: int) -> dict[str, Any]:
        optimizers = [optimizer.state_dict() for optimizer in self._optimizers]
        return {"head": self._objective.head.state_dict(), "optimizers": optimizers}

    def tidy(self, folder: Path, state: dict[str, Any]) -> None:
        """There is nothing to remove, because the checkpoint file holds everything."""

    def load(self, folder: Path, state: dict[str, Any]) -> None:
        self._objective.head.load_state_dict(state["head"])
        for optimizer, saved in zip(self._optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)


def require_whole(path: Path) -> None:
    """torch stores a checksum for each tensor of a checkpoint, but does not compare it."""
    try:
        with zipfile.ZipFile(path) as archive:
            is_whole = archive.testzip() is None
    except (zipfile.BadZipFile, NotImplementedError, ValueError, EOFError):
        is_whole = False
    require(
        is_whole,
        f"{path} is damaged, so the run cannot resume; to go on from its best head, give "
        "--init-from OUTPUT_DIR/training/best and another --output-dir",
    )


def split_parameters(objective: Objective) -> tuple[list[Tensor], list[Tensor]]:
    """Return the hidden matrices, and the other parameters, which get neither Muon nor decay."""
    head = objective.head
    embeddings = [module for module in head.modules() if isinstance(module, nn.Embedding)]
    tables = {
        id(each) for layer in [*embeddings, *head.output_layers()] for each in layer.parameters()
    }
    tables.add(id(head.bias_weight()))
    matrices: list[Tensor] = []
    others: list[Tensor] = []
    for parameter in objective.parameters():
        if parameter.requires_grad:
            hidden = parameter.dim() == 2 and id(parameter) not in tables
            (matrices if hidden else others).append(parameter)
    return matrices, others


def adamw(
    matrices: list[Tensor], others: list[Tensor], settings: Hyperparameters
) -> torch.optim.Optimizer:
    groups = [
        {"params": parameters, "weight_decay": decay}
        for parameters, decay in ((matrices, settings.weight_decay), (others, 0.0))
        if parameters
    ]
    return torch.optim.AdamW(groups, settings.lr, settings.betas)


def set_rate(optimizer: torch.optim.Optimizer, rate: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = rate
