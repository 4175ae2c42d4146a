"""Run a plug-in head once on dummy inputs, so that a mistake is reported at its cause.

The check concerns the head's output layers and its *readouts*, the vectors that those layers read.
"""

import torch
from torch import Tensor

from eagle.core.tensors import describe
from eagle.errors import require
from eagle.heads.base import Head, of_level

# The size of the dummy batch, and the most levels that it is unrolled for.
_ROWS = 2
_COLUMNS = 3
_MAX_LEVELS = 2


@torch.no_grad()
def check_network(head: Head, tap_count: int) -> None:
    """Raise an `EagleError` if the head's output layers or readouts have the wrong shape.

    `head` must be in float32 on the CPU. `tap_count` is the number of the target's inner layers
    whose hidden states the head reads.
    """
    name = type(head).__name__
    config = head.config
    require(list(head.parameters()), f"{name} has no parameters to train")
    for layer in head.output_layers():
        require(
            layer.bias is None and layer.out_features == config.draft_vocab_size,
            f"{name}: output_layers() must return layers with {config.draft_vocab_size} outputs "
            "and no bias",
        )

    tokens = torch.zeros(_ROWS, _COLUMNS, dtype=torch.long)
    embeddings = torch.ones(_ROWS, _COLUMNS, config.embedding_size)
    states_per_token = tap_count + 1  # The features also hold the target's last hidden state.
    features = torch.ones(_ROWS, _COLUMNS, states_per_token * config.target_hidden_size)
    levels = min(config.levels, _MAX_LEVELS) if config.levels else _MAX_LEVELS
    readouts = list(head.unroll(tokens, embeddings, features, levels))

    require(len(readouts) == levels, f"{name}: unroll() must yield one readout for each level")
    for level, readout in enumerate(readouts):
        expected_shape = (_ROWS, _COLUMNS, _readout_width(head, level))
        require(
            isinstance(readout, Tensor) and readout.shape == expected_shape,
            f"{name}: the readout of level {level} is {describe(readout)}, but its output layer "
            f"reads {list(expected_shape)}",
        )


def _readout_width(head: Head, level: int) -> int:
    """Return the width that the head's output must have at `level`.

    The output starts with the vector that the output layer reads. Some heads append extra channels,
    which their matrix `bias_weight` turns into a bias on the logits.
    """
    width = head.config.target_hidden_size
    output_layers = head.output_layers()
    if output_layers:
        width = of_level(output_layers, level).in_features

    bias_weight = head.bias_weight()
    if bias_weight is not None:
        width += bias_weight.shape[1]
    return width
