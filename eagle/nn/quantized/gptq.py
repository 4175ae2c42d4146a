"""The formats "gptq" and "awq", which differ only in how they arrange the same three tensors.

A layer has `qweight`, `qzeros` and `scales`, and means `(qweight - qzeros) * scales`. All three are
transposed, so their last axis runs over the outputs. The first two hold unsigned integers that are
packed into 32-bit words.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from eagle.errors import require
from eagle.nn.checkpoint import Checkpoint
from eagle.nn.quantized.matrix import QuantizedMatrix, integer_matrix, split_nibbles
from eagle.nn.quantized.stored import StoredMatrix, offsets_of, sorted_by_group

_WORD_BITS = 32
_GPTQ_BITS = (2, 3, 4, 8)
_AWQ_BITS = 4
# An AWQ word holds eight consecutive outputs. These are their nibbles' places in it.
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]


def find_gptq(stored: Checkpoint, settings: dict[str, Any]) -> dict[str, StoredMatrix]:
    _refuse_rotation(settings)
    layout = str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
    if settings.get("is_marlin_format"):
        layout = "marlin"
    require(
        layout in ("gptq", "gptq_v2"),
        f"its GPTQ weights have the layout {layout!r}, and only gptq and gptq_v2 can be read",
    )

    matrices = {}
    for module in _quantized_modules(stored):
        parts = _parts_of(module, stored)
        words, outputs = stored.shapes[f"{module}.qweight"]
        # A checkpoint may give each layer its own number of bits, which the shapes reveal.
        bits = stored.shapes[f"{module}.qzeros"][-1] * _WORD_BITS // outputs
        require(bits in _GPTQ_BITS, f"{module} has {bits} bits, and GPTQ needs one of {_GPTQ_BITS}")
        if f"{module}.g_idx" in stored.shapes:
            parts.append(f"{module}.g_idx")

        read = partial(
            _read_gptq, stored, module, bits, settings, has_lowered_zeros=layout == "gptq"
        )
        inputs = words * _WORD_BITS // bits
        matrices[f"{module}.weight"] = StoredMatrix((outputs, inputs), parts, read)
    return matrices


def find_awq(stored: Checkpoint, settings: dict[str, Any]) -> dict[str, StoredMatrix]:
    _refuse_rotation(settings)
    layout = str(settings.get("version") or settings.get("format") or "gemm").lower()
    bits = settings.get("bits", _AWQ_BITS)
    require(
        layout == "gemm" and bits == _AWQ_BITS and settings.get("backend") != "llm-awq",
        f"its AWQ weights have {bits} bits in the layout {layout!r}, and only AutoAWQ's four bits "
        "in the layout gemm can be read",
    )

    matrices = {}
    for module in _quantized_modules(stored):
        inputs, words = stored.shapes[f"{module}.qweight"]
        shape = (words * _WORD_BITS // _AWQ_BITS, inputs)
        read = partial(_read_awq, stored, module, settings)
        matrices[f"{module}.weight"] = StoredMatrix(shape, _parts_of(module, stored), read)
    return matrices


def _refuse_rotation(settings: dict[str, Any]) -> None:
    """GPTQModel can store rotated weights, whose layers must then rotate their inputs too."""
    rotation = settings.get("rotation")
    require(
        not rotation, f"it rotates activations as it runs ({rotation!r}), which is not supported"
    )


def _quantized_modules(stored: Checkpoint) -> list[str]:
    return [name.removesuffix(".qweight") for name in stored.shapes if name.endswith(".qweight")]


def _parts_of(module: str, stored: Checkpoint) -> list[str]:
    parts = [f"{module}.qweight", f"{module}.qzeros", f"{module}.scales"]
    for part in parts:
        shape = stored.shapes.get(part, ())
        require(len(shape) == 2 and all(shape), f"{part} is missing, or is not a matrix")
    return parts


def _read_gptq(
    stored: Checkpoint, module: str, bits: int, settings: dict[str, Any], *, has_lowered_zeros: bool
) -> QuantizedMatrix:
    """`has_lowered_zeros` says that 1 was subtracted from each zero point, as in version 1."""
    unsigned = _unpack(_words(stored, f"{module}.qweight").T, bits)
    zero_words = _words(stored, f"{module}.qzeros")
    if not has_lowered_zeros:
        zero_points = _unpack(zero_words, bits)
    elif bits == 3:
        zero_points = (_unpack(zero_words, bits) + 1) % 2**bits
    else:
        # The ones were subtracted from whole words, so a 0 has borrowed from its neighbour.
        a_one_in_each_place = (2**_WORD_BITS - 1) // (2**bits - 1)
        zero_points = _unpack(zero_words + a_one_in_each_place, bits)

    build = _builder(stored, module, zero_points.T, bits, settings)
    if f"{module}.g_idx" not in stored.shapes:
        return build(unsigned)
    return sorted_by_group(unsigned, stored.read(f"{module}.g_idx"), build)


def _read_awq(stored: Checkpoint, module: str, settings: dict[str, Any]) -> QuantizedMatrix:
    def unpack(name: str) -> Tensor:
        nibbles = _unpack(_words(stored, f"{module}.{name}"), _AWQ_BITS)
        return nibbles.unflatten(1, (-1, len(_AWQ_PLACES)))[..., _AWQ_PLACES].flatten(1).T

    build = _builder(stored, module, unpack("qzeros"), _AWQ_BITS, settings)
    return build(unpack("qweight"))


def _builder(
    stored: Checkpoint, module: str, zero_points: Tensor, bits: int, settings: dict[str, Any]
) -> Callable[[Tensor], QuantizedMatrix]:
    """Return the function that makes a layer's matrix from its unsigned integers."""
    scales = stored.read(f"{module}.scales").T.contiguous()
    # Subtracting this from the integers and the zero points alike makes the integers signed. A
    # symmetric matrix is then left without zero points.
    middle = 2 ** (bits - 1)
    offsets = offsets_of(zero_points.short() - middle, scales)

    def build(unsigned: Tensor) -> QuantizedMatrix:
        inputs = unsigned.shape[1]
        groups = scales.shape[1]
        # Only the config can give the size if the last group is not full.
        group_size = settings.get("group_size", -1)
        if group_size < 1 or len(range(0, inputs, group_size)) != groups:
            group_size = inputs // groups
        return integer_matrix(unsigned.short() - middle, bits, scales, group_size, offsets)

    return build


def _words(stored: Checkpoint, name: str) -> Tensor:
    words = stored.read(name)
    require(words.dtype == torch.int32, f"{name} has the type {words.dtype}, not int32")
    return words


def _unpack(words: Tensor, bits: int) -> Tensor:
    """Read each row of `words` as a stream of unsigned integers, from the lowest bit upwards."""
    stream = words.contiguous().view(torch.uint8)
    if bits == 8:
        return stream
    if bits == 4:
        return split_nibbles(stream)
    places = torch.arange(8, dtype=torch.uint8)
    single_bits = (stream[..., None] >> places & 1).view(len(stream), -1, bits)
    return (single_bits << places[:bits]).sum(-1, dtype=torch.uint8)
