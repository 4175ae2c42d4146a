"""Run a plug-in head once on dummy inputs, so that a mistake is reported at its cause."""

import torch
from torch import Tensor

from eagle.core.tensors import describe
from eagle.errors import require
from eagle.heads.base import Head, of_level

_ROWS, _COLUMNS = 2, 3


@torch.no_grad()
def check_network(head: Head, tap_count: int) -> None:
    """`head` must be in float32 on the CPU."""
    name, config, layers = type(head).__name__, head.config, head.output_layers()
    require(list(head.parameters()), f"{name} has no parameters to train")
    for layer in layers:
        require(
            layer.bias is None and layer.out_features == config.draft_vocab_size,
            f"{name}: output_layers() must return layers with {config.draft_vocab_size} outputs "
            "and no bias",
        )
    tokens = torch.zeros(_ROWS, _COLUMNS, dtype=torch.long)
    embeddings = torch.ones(_ROWS, _COLUMNS, config.embedding_size)
    features = torch.ones(_ROWS, _COLUMNS, (1 + tap_count) * config.target_hidden_size)
    levels = min(2, config.levels or 2)
    readouts = list(head.unroll(tokens, embeddings, features, levels))
    require(len(readouts) == levels, f"{name}: unroll() must yield one readout for each level")
    for level, readout in enumerate(readouts):
        width = of_level(layers, level).in_features if layers else config.target_hidden_size
        width += 0 if (bias := head.bias_weight()) is None else bias.shape[1]
        require(
            isinstance(readout, Tensor) and readout.shape == (_ROWS, _COLUMNS, width),
            f"{name}: readout() returned {describe(readout)}, but its output layer reads "
            f"{[_ROWS, _COLUMNS, width]}",
        )
