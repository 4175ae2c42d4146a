"""Rotary position embeddings (RoPE).

RoPE turns each pair of a query's or a key's channels by an angle, which is the token's position
times the pair's frequency. The frequencies of the scaled variants come from transformers.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from eagle.errors import Unsupported, require
from eagle.nn.elementwise import PLAIN_OPS, ElementwiseOps

# These are the scaled RoPE types that are supported, because their frequencies do not depend on the
# text's length. The "dynamic" type does change them past max_position_embeddings, but decoding
# stops before that length.
_SCALED_TYPES = ("linear", "dynamic", "llama3", "yarn", "proportional")


@dataclass(frozen=True)
class RopeTable:
    """The constants of one model's RoPE."""

    parameters: dict[str, Any]  # The `rope_parameters` of a transformers config.
    frequencies: tuple[float, ...]  # Each pair of channels has one frequency.
    amplitude: float  # The factor on the cosines and sines, which YaRN sets.
    positions: int  # The longest text that the model supports.


def text_rope(parameters: dict[str, Any]) -> dict[str, Any]:
    """Return RoPE parameters without the multimodal (mrope) ones, which have no effect on text."""
    rope_type = "default"
    if parameters.get("rope_type"):
        rope_type = parameters["rope_type"]
    elif parameters.get("type"):  # Older configs use this spelling.
        rope_type = parameters["type"]
    if rope_type == "mrope":
        rope_type = "default"

    kept = {key: value for key, value in parameters.items() if key != "type" and "mrope" not in key}
    return kept | {"rope_type": rope_type}


def scaled_rope_of(config: Any) -> tuple[list[float], float] | None:
    """Return the frequencies and the amplitude of a transformers config's RoPE, if it is scaled."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope_type = config.rope_parameters["rope_type"]
    if rope_type not in _SCALED_TYPES:
        return None
    frequencies, amplitude = ROPE_INIT_FUNCTIONS[rope_type](config)
    return frequencies.tolist(), amplitude


def rope_table(config: Any, head_dim: int, scaled: tuple[list[float], float] | None) -> RopeTable:
    """Return the RoPE of a config, given the result of `scaled_rope_of` for it.

    Raise `Unsupported` if `Rope` cannot apply that RoPE.
    """
    parameters = dict(config.rope_parameters)
    rope_type = parameters["rope_type"]
    require(
        rope_type in ("default", *_SCALED_TYPES),
        f"RoPE type {rope_type!r} is not supported; these are: default, {', '.join(_SCALED_TYPES)}",
        Unsupported,
    )
    # Partial rotation is supported only for the "proportional" type, which expresses it by giving
    # the unrotated channels a frequency of zero.
    rotates_every_channel = parameters.get("partial_rotary_factor", 1.0) == 1.0
    require(
        rotates_every_channel or rope_type == "proportional",
        "a partial_rotary_factor other than 1 is not supported",
        Unsupported,
    )

    if scaled is None:
        exponents = torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim
        frequencies = (1.0 / parameters["rope_theta"] ** exponents).tolist()
        amplitude = 1.0
    else:
        frequencies, amplitude = scaled

    max_positions = config.max_position_embeddings
    if rope_type == "yarn":  # Users often enable YaRN without raising max_position_embeddings.
        factor = parameters["factor"] if parameters["factor"] else 1
        stretched = int(factor * parameters["original_max_position_embeddings"])
        max_positions = max(max_positions, stretched)
    return RopeTable(parameters, tuple(frequencies), amplitude, max_positions)


@dataclass(frozen=True)
class Rotation:
    """RoPE's angles for the tokens of one forward pass, which all the layers share."""

    cos: Tensor  # [rows, 1, tokens, head_dim]
    sin: Tensor  # [rows, 1, tokens, head_dim] The first half of the last axis is negated.


class Rope:
    """Computes RoPE's angles when they are needed, in float32 as transformers does."""

    def __init__(self, table: RopeTable) -> None:
        half = torch.tensor(table.frequencies, dtype=torch.float32, device="cpu")
        # `Rotation.sin` must have its first half negated. Negating those frequencies does that, and
        # leaves the cosines unchanged.
        self._host_frequencies = torch.cat([-half, half])
        self._frequencies_on: dict[torch.device, Tensor] = {}
        self._amplitude = table.amplitude

    def at(
        self, positions: Tensor, dtype: torch.dtype, ops: ElementwiseOps = PLAIN_OPS
    ) -> Rotation:
        """Return the rotation of tokens at `positions` [rows, tokens]."""
        device = positions.device
        if device not in self._frequencies_on:
            self._frequencies_on[device] = self._host_frequencies.to(device, non_blocking=True)
        cos, sin = ops.cos_and_sin(positions, self._frequencies_on[device], self._amplitude, dtype)
        return Rotation(cos, sin)
