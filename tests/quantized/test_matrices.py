"""The one form of a quantized matrix: its weights, its tensor, and the CPU's panels of it."""

import gguf
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from eagle.backends.cpu.kernels.compiler import INTEGER_DOTS
from eagle.backends.cpu.kernels.kept_integers import KeptPanels
from eagle.backends.cpu.linear import quantized_linear
from eagle.nn.quantized.ggml import BLOCK_READERS
from eagle.nn.quantized.stored import for_each_row
from eagle.nn.quantized.tensor import QuantizedTensor, dequantized
from tests.quantized.matrices import (
    CODE_TYPES,
    SCALE_DTYPES,
    random_blocks,
    random_matrix,
    weights_of,
)


def matrices(shape, code_types=CODE_TYPES, shuffled=False):
    return st.builds(
        random_matrix,
        st.sampled_from(code_types),
        st.just(shape),
        st.sampled_from([1, 16, 24, 32, 100]),
        SCALE_DTYPES,
        st.booleans(),
        st.just(shuffled),
    )


@given(matrices((5, 64)) | matrices((2, 3, 64), shuffled=True))
def test_dequantizing_gives_code_times_scale_plus_offset(matrix):
    assert torch.equal(matrix.dequantize(), weights_of(matrix))


@given(st.integers(1, 40), st.integers(1, 40), st.integers(1, 16), st.integers(1, 16))
def test_each_row_gets_the_scales_of_its_block(rows, columns, height, width):
    scales = torch.rand(-(-rows // height), -(-columns // width))
    by_row, group_size = for_each_row(scales, (rows, columns), (height, width))
    assert torch.equal(by_row, scales[torch.arange(rows) // height])
    assert group_size == width


MOVES_ROWS = {
    "cat": lambda a, b: torch.cat([a, b]),
    "stack": lambda a, b: torch.cat([torch.stack([a, b]), torch.stack([b, a])], 1),
    "flatten": lambda a, b: torch.stack([a, b]).flatten(0, 1),
    "slice": lambda a, b: a[1:5:2],
    "chunk": lambda a, b: a[...][3:],
    "index": lambda a, b: a[torch.tensor([4, 0, 2])],
    "transpose twice": lambda a, b: a.mT.T.contiguous(),
    "convert": lambda a, b: a.to("cpu", torch.float64, copy=True).float(),
    "parameter": lambda a, b: torch.nn.Parameter(a).data,
}
OTHERS = {
    "cat columns": lambda a, b: torch.cat([a, b], 1),
    "cat with floats": lambda a, b: torch.cat([a, torch.ones(1, 64)]),
    "cat transposed": lambda a, b: torch.cat([a.T, b.T]),
    "columns": lambda a, b: a[:, 3:9],
    "one row": lambda a, b: a[2],
    "reshape": lambda a, b: a.reshape(12, 32),
    "reshape transposed": lambda a, b: a.T.reshape(32, 2, 6),
    "product": lambda a, b: F.linear(a, b),
    "pad": lambda a, b: F.pad(a, (0, 1)),
}


@pytest.mark.parametrize("name", MOVES_ROWS | OTHERS)
@settings(max_examples=12)
@given(matrices((6, 64), ["int4", "int8"]), matrices((6, 64), ["int4", "int8"]), st.booleans())
def test_an_operation_gives_the_same_values_and_moving_rows_keeps_the_codes(
    name, first, second, infers
):
    operation = (MOVES_ROWS | OTHERS)[name]
    tensors = QuantizedTensor(first), QuantizedTensor(second)
    with torch.inference_mode(infers):
        result = operation(*tensors)
    assert isinstance(result, QuantizedTensor) == (name in MOVES_ROWS)
    expected = operation(weights_of(first), weights_of(second))
    torch.testing.assert_close(dequantized(result), expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("other", [{"code_type": "fp8"}, {"code_type": "int8", "shuffled": True}])
def test_matrices_that_no_one_form_holds_are_joined_as_floats(other):
    parts = [
        random_matrix("int8", (2, 64), 32),
        random_matrix(shape=(2, 64), group_size=8, **other),
    ]
    joined = torch.cat([QuantizedTensor(part) for part in parts])
    assert type(joined) is torch.Tensor
    assert torch.equal(joined, torch.cat([weights_of(part) for part in parts]))


def test_a_change_in_place_is_refused_and_not_lost():
    with pytest.raises(TypeError, match="cannot be changed in place"):
        QuantizedTensor(random_matrix("int4", (2, 64), 32)).mul_(2)


@pytest.mark.parametrize("type_name", BLOCK_READERS)
def test_each_ggml_type_means_what_the_gguf_library_says(type_name):
    ggml_type = gguf.GGMLQuantizationType[type_name]
    stored = random_blocks(ggml_type, (2, 3, 512))
    blocks = torch.from_numpy(stored).unflatten(-1, (-1, gguf.GGML_QUANT_SIZES[ggml_type][1]))
    expected = torch.from_numpy(gguf.dequantize(stored, ggml_type))
    torch.testing.assert_close(
        BLOCK_READERS[type_name](blocks).dequantize(), expected, rtol=0, atol=1e-7
    )


@pytest.mark.parametrize(
    "instructions",
    [INTEGER_DOTS[0], *(pytest.param(each, marks=pytest.mark.slow) for each in INTEGER_DOTS[1:])],
)
@pytest.mark.parametrize("code_type", ["int4", "int8"])
@settings(max_examples=15)
@given(
    st.integers(1, 600),
    st.sampled_from([2, 32, 70, 256]),
    st.sampled_from([32, 64, 999]),
    SCALE_DTYPES,
)
def test_panels_hold_a_checkpoints_integers_and_scales_exactly(
    instructions, code_type, rows, columns, group_size, scale_dtype
):
    matrix = random_matrix(code_type, (rows, columns), group_size, scale_dtype)
    bias = torch.randn(rows)
    product = KeptPanels(QuantizedTensor(matrix), matrix, bias, instructions)
    # Rounding to int8 leaves these inputs as they are, since each group's largest is 127.
    inputs = torch.randint(-127, 128, (5, columns)).float()
    inputs[:, ::32] = 127
    expected = F.linear(inputs.double(), weights_of(matrix).double(), bias.double())
    torch.testing.assert_close(product(inputs).double(), expected, rtol=1e-5, atol=2e-4)


@pytest.mark.parametrize(
    ("fields", "precision", "kernel"),
    [
        ({}, "int4", "int4 as stored"),
        ({}, "int8", "int4 as stored"),
        ({"code_type": "int8"}, "int8", "int8 as stored"),
        ({"code_type": "int8"}, "int4", "int4"),
        ({"code_type": "fp4"}, "int4", "int4"),
        ({"group_size": 16}, "int4", "int4"),
        ({"offsets": True}, "int4", "int4"),
        ({"shuffled": True}, "int4", "int4"),
    ],
)
def test_only_integers_that_fit_are_kept_and_the_rest_are_rounded(fields, precision, kernel):
    matrix = random_matrix(**{"code_type": "int4", "shape": (40, 128), "group_size": 64} | fields)
    layer = quantized_linear(QuantizedTensor(matrix), None, precision)
    assert layer.kernel == kernel
    weights = weights_of(matrix)
    error = (layer(torch.eye(128)).T - weights).norm() / weights.norm()
    assert error < (1e-6 if "stored" in kernel else 0.15)
