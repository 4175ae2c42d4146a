"""The quantized types of a GGUF file, which llama.cpp's tensor library, ggml, defines.

A row is stored as a series of *blocks*, each of which holds its own scales and then its codes. The
common types are taken apart here, so that they can stay quantized. Each function below takes
`blocks` [..., blocks in a row, bytes in a block].
"""

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor

from eagle.nn.quantized.matrix import QuantizedMatrix, integer_matrix, join

_GROUP_SIZE = 32
_BYTES_AT_ONCE = 2**22


def _float16(two_bytes: Tensor) -> Tensor:
    return two_bytes.contiguous().view(torch.float16)


def _fields(packed: Tensor, bits: int, run: int) -> Tensor:
    """Split bytes into fields of `bits` bits, in ggml's order.

    Each `run` of bytes gives first the lowest field of every byte, then the next field, and so on.
    """
    runs = packed.unflatten(-1, (-1, run))
    fields = [runs >> shift & 2**bits - 1 for shift in range(0, 8, bits)]
    return torch.cat(fields, -1).flatten(-2)


def _matrix(
    unsigned: Tensor,
    bits: int,
    scales: Tensor,
    lowest: Tensor | None = None,
    group_size: int = _GROUP_SIZE,
) -> QuantizedMatrix:
    """Return the matrix of `unsigned` codes, which are centred on zero unless `lowest` is given.

    `lowest` is the weight that the code 0 stands for in each group.
    """
    middle = 2 ** (bits - 1)
    integers = unsigned.view(torch.int8) - middle
    offsets = None
    if lowest is not None:
        offsets = (lowest.float() + middle * scales.float()).flatten(-2)
    return integer_matrix(integers.flatten(-2), bits, scales.flatten(-2), group_size, offsets)


def _five_bits(packed: Tensor) -> Tensor:
    """Read a block's 32 codes of five bits: first all their highest bits, then their low four."""
    highest, low = packed.split([4, 16], -1)
    return _fields(low, bits=4, run=16) | _fields(highest, bits=1, run=1) << 4


def _q4_0(blocks: Tensor) -> QuantizedMatrix:
    scale, codes = blocks.split([2, 16], -1)
    return _matrix(_fields(codes, bits=4, run=16), 4, _float16(scale))


def _q4_1(blocks: Tensor) -> QuantizedMatrix:
    scale, lowest, codes = blocks.split([2, 2, 16], -1)
    return _matrix(_fields(codes, bits=4, run=16), 4, _float16(scale), _float16(lowest))


def _q5_0(blocks: Tensor) -> QuantizedMatrix:
    scale, codes = blocks.split([2, 20], -1)
    return _matrix(_five_bits(codes), 5, _float16(scale))


def _q5_1(blocks: Tensor) -> QuantizedMatrix:
    scale, lowest, codes = blocks.split([2, 2, 20], -1)
    return _matrix(_five_bits(codes), 5, _float16(scale), _float16(lowest))


def _q8_0(blocks: Tensor) -> QuantizedMatrix:
    scale, codes = blocks.split([2, 32], -1)
    scales = _float16(scale).flatten(-2)
    return QuantizedMatrix("int8", codes.flatten(-2).contiguous(), scales, _GROUP_SIZE)


def _k_scales(header: Tensor) -> tuple[Tensor, Tensor]:
    """Return the scales and the lowest weights of the eight groups in a block of Q4_K or Q5_K.

    Each is a six-bit multiple of a unit that the whole block shares. The multiples of the first
    four groups fill the low six bits of a byte each. The other four are pieced together from a
    nibble and from the two bits that are left over in one of those bytes.
    """
    scale_unit, depth_unit, first_scales, first_depths, nibbles = header.split([2, 2, 4, 4, 4], -1)

    def multiples(first_four: Tensor, low_bits_of_others: Tensor) -> Tensor:
        others = low_bits_of_others | first_four >> 6 << 4
        return torch.cat([first_four & 0x3F, others], -1)

    scales = _float16(scale_unit).float() * multiples(first_scales, nibbles & 0x0F)
    depths = _float16(depth_unit).float() * multiples(first_depths, nibbles >> 4)
    return scales, -depths


def _q4_k(blocks: Tensor) -> QuantizedMatrix:
    header, codes = blocks.split([16, 128], -1)
    return _matrix(_fields(codes, bits=4, run=32), 4, *_k_scales(header))


def _q5_k(blocks: Tensor) -> QuantizedMatrix:
    header, highest, low = blocks.split([16, 32, 128], -1)
    codes = _fields(low, bits=4, run=32) | _fields(highest, bits=1, run=32) << 4
    return _matrix(codes, 5, *_k_scales(header))


def _q6_k(blocks: Tensor) -> QuantizedMatrix:
    low, high, multiples, scale_unit = blocks.split([128, 64, 16, 2], -1)
    codes = _fields(low, bits=4, run=64) | _fields(high, bits=2, run=32) << 4
    scales = _float16(scale_unit).float() * multiples.view(torch.int8)
    return _matrix(codes, 6, scales, group_size=16)


BLOCK_READERS: dict[str, Callable[[Tensor], QuantizedMatrix]] = {
    "Q4_0": _q4_0,
    "Q4_1": _q4_1,
    "Q5_0": _q5_0,
    "Q5_1": _q5_1,
    "Q8_0": _q8_0,
    "Q4_K": _q4_k,
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
}


def read_blocks(type_name: str, blocks: Tensor) -> QuantizedMatrix:
    """Take a matrix apart a few rows at a time, since that needs several temporary copies."""
    rows_at_once = max(1, _BYTES_AT_ONCE // blocks[0].numel())
    parts = [BLOCK_READERS[type_name](rows) for rows in blocks.split(rows_at_once)]
    return cast(QuantizedMatrix, join(parts, torch.cat))
