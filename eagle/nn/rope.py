"""Rotary position embeddings. The frequencies of scaled variants come from transformers."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from eagle.errors import Unsupported, require
from eagle.nn.elementwise import PLAIN_OPS, ElementwiseOps

# "dynamic" rescales only past max_position_embeddings, and decoding stops before that.
_SCALED = ("linear", "dynamic", "llama3", "yarn", "proportional")


@dataclass(frozen=True)
class RopeTable:
    parameters: dict[str, Any]  # The rope_parameters of a transformers config.
    frequencies: tuple[float, ...]
    amplitude: float
    positions: int  # The longest context that the model supports.


def text_rope(parameters: dict[str, Any]) -> dict[str, Any]:
    """Return RoPE parameters without their multimodal part, which changes nothing on text."""
    kind = parameters.get("rope_type") or parameters.get("type") or "default"
    kept = {key: value for key, value in parameters.items() if key != "type" and "mrope" not in key}
    return kept | {"rope_type": "default" if kind == "mrope" else kind}


def rope_table(config: Any, head_dim: int) -> RopeTable:
    parameters = dict(config.rope_parameters)
    kind = parameters["rope_type"]
    require(
        kind in ("default", *_SCALED),
        f"RoPE type {kind!r} is not supported; these are: default, {', '.join(_SCALED)}",
        Unsupported,
    )
    require(
        # The proportional type turns the other channels too, at a frequency of zero.
        parameters.get("partial_rotary_factor", 1.0) == 1.0 or kind == "proportional",
        "a partial_rotary_factor other than 1 is not supported",
        Unsupported,
    )
    if kind == "default":
        exponents = torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim
        frequencies, amplitude = 1.0 / parameters["rope_theta"] ** exponents, 1.0
    else:
        frequencies, amplitude = ROPE_INIT_FUNCTIONS[kind](config)
    positions = config.max_position_embeddings
    if kind == "yarn":  # Users often enable YaRN without raising max_position_embeddings.
        stretched = (parameters["factor"] or 1) * parameters["original_max_position_embeddings"]
        positions = max(positions, int(stretched))
    return RopeTable(parameters, tuple(frequencies.tolist()), amplitude, positions)


@dataclass(frozen=True)
class Rotation:
    cos: Tensor  # [rows, 1, tokens, head_dim]
    sin: Tensor  # It has the same shape, and its first half is negated.


class Rope:
    """Computes the angles when they are needed, for any position, in float32 like transformers."""

    def __init__(self, table: RopeTable) -> None:
        half = torch.tensor(table.frequencies, dtype=torch.float32, device="cpu")
        self._frequencies = torch.cat([-half, half])  # The sign changes only the sine.
        self._amplitude = table.amplitude

    def at(
        self, positions: Tensor, dtype: torch.dtype, ops: ElementwiseOps = PLAIN_OPS
    ) -> Rotation:
        self._frequencies = self._frequencies.to(positions.device, non_blocking=positions.is_cuda)
        return Rotation(*ops.cos_and_sin(positions, self._frequencies, self._amplitude, dtype))
