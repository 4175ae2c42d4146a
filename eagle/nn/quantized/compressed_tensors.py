"""The format "compressed-tensors", which llm-compressor writes: W4A16, W8A8, FP8, NVFP4 and more.

The config lists *schemes*, each of which gives the type of the codes and the size of a group. It
assigns them to modules by class or by pattern, which would need the whole model to be built. So a
layer is read by the scheme that fits the types and shapes of its tensors.
"""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from eagle.errors import EagleError, first_line, import_extra, require, some_of
from eagle.nn.checkpoint import Checkpoint
from eagle.nn.quantized.matrix import QuantizedMatrix, integer_matrix
from eagle.nn.quantized.stored import (
    StoredMatrix,
    as_floats,
    for_each_row,
    offsets_of,
    sorted_by_group,
)

_WORD_BITS = 32
_OPTIONAL_PARTS = ("shape", "zero_point", "global_scale", "g_idx")
# A rotation at one of these places has been multiplied into the weights, and needs nothing more.
_FUSED_ROTATIONS = ("weight_input", "weight_output")

_Scheme = Any  # This is compressed-tensors' `QuantizationArgs` for a group of layers' weights.


def find_compressed(stored: Checkpoint, settings: dict[str, Any]) -> dict[str, StoredMatrix]:
    _refuse_other_compression(settings)
    schemes = _weight_schemes(settings)
    matrices = {}
    for scales_name in stored.shapes:
        if not scales_name.endswith(".weight_scale"):
            continue
        name = scales_name.removesuffix("_scale")
        is_packed = f"{name}_packed" in stored.shapes
        codes_name = f"{name}_packed" if is_packed else name
        require(len(stored.shapes.get(codes_name, ())) == 2, f"{scales_name} has no weight matrix")
        require(
            not stored.is_floating(codes_name),
            f"{name} has scales, but was saved without being compressed; save the model with "
            "save_compressed=True",
        )

        optional_parts = [f"{name}_{part}" for part in _OPTIONAL_PARTS]
        parts = [codes_name, scales_name]
        parts += [part for part in optional_parts if part in stored.shapes]
        shape = _shape_of(stored, name, is_packed=is_packed)
        matrices[name] = StoredMatrix(shape, parts, partial(_read, stored, name, shape, schemes))
    return matrices


def _refuse_other_compression(settings: dict[str, Any]) -> None:
    sparsity = (settings.get("sparsity_config") or {}).get("format", "dense")
    require(sparsity == "dense", f"its weights are in the sparse format {sparsity}")

    transforms = (settings.get("transform_config") or {}).get("config_groups") or {}
    places = {step["location"] for group in transforms.values() for step in group["apply"]}
    at_run_time = places.difference(_FUSED_ROTATIONS)
    require(not at_run_time, f"it rotates its activations as it runs (at {some_of(at_run_time)})")


def _weight_schemes(settings: dict[str, Any]) -> list[_Scheme]:
    library = import_extra("compressed_tensors.quantization", "quantized")
    try:
        # This gives transformers' own keys, which the library does not know, no chance to clash.
        known = {key: settings[key] for key in ("config_groups", "format") if key in settings}
        config = library.QuantizationConfig.model_validate(_without_order(known))
    except ValueError as error:
        raise EagleError(f"its quantization_config is not valid: {first_line(error)}") from None
    return [group.weights for group in config.config_groups.values() if group.weights]


def _without_order(fields: Any) -> Any:
    """Remove every "actorder" key. The library refuses its older values, and `g_idx` says all."""
    if not isinstance(fields, dict):
        return fields
    return {key: _without_order(value) for key, value in fields.items() if key != "actorder"}


def _shape_of(stored: Checkpoint, name: str, *, is_packed: bool) -> tuple[int, ...]:
    if not is_packed:
        return stored.shapes[name]
    if f"{name}_shape" in stored.shapes:
        return tuple(stored.read(f"{name}_shape").tolist())
    rows, row_bytes = stored.shapes[f"{name}_packed"]  # Four-bit floats have no stored shape.
    return rows, 2 * row_bytes


def _read(
    stored: Checkpoint, name: str, shape: tuple[int, ...], schemes: list[_Scheme]
) -> QuantizedMatrix:
    def part(ending: str) -> Tensor | None:
        part_name = f"{name}_{ending}"
        return stored.read(part_name) if part_name in stored.shapes else None

    packed = part("packed")
    codes = stored.read(name) if packed is None else packed
    stored_scales = as_floats(stored.read(f"{name}_scale"))
    scheme = _fitting_scheme(schemes, codes, stored_scales, shape)
    block = _block_of(scheme, shape)
    scales, group_size = for_each_row(stored_scales, shape, block)

    global_scale = part("global_scale")
    needs_global_scale = scheme.strategy == "tensor_group"
    require(global_scale is not None or not needs_global_scale, "it has no weight_global_scale")
    if global_scale is not None:
        scales = scales.float() / global_scale.float()
    if scheme.type == "float":
        code_type: Any = f"fp{scheme.num_bits}"
        return QuantizedMatrix(code_type, codes.view(torch.uint8), scales, group_size)

    offsets = None
    zero_points = part("zero_point")
    require(zero_points is not None or scheme.symmetric, "it has no weight_zero_point")
    if zero_points is not None:
        if zero_points.dtype == torch.int32:
            zero_points = _unpack(zero_points, scheme.num_bits, stored_scales.shape, axis=0)
        offsets = offsets_of(for_each_row(zero_points, shape, block)[0], scales)

    groups = part("g_idx")
    if packed is not None and scheme.num_bits == 4 and groups is None and shape[1] % 8 == 0:
        # The most common scheme is stored exactly as a `QuantizedMatrix` holds it.
        return QuantizedMatrix("int4", packed.view(torch.uint8), scales, group_size, offsets)
    integers = codes if packed is None else _unpack(packed, scheme.num_bits, shape, axis=1)
    build = partial(
        integer_matrix, bits=scheme.num_bits, scales=scales, group_size=group_size, offsets=offsets
    )
    return build(integers) if groups is None else sorted_by_group(integers, groups, build)


def _fitting_scheme(
    schemes: list[_Scheme], codes: Tensor, scales: Tensor, shape: tuple[int, ...]
) -> _Scheme:
    """Return the scheme that would store a matrix of `shape` as these codes and scales."""
    fitting = []
    for scheme in schemes:
        height, width = _block_of(scheme, shape)
        blocks = math.ceil(shape[0] / height) * math.ceil(shape[1] / width)
        if _stores_codes_like(scheme, codes, shape) and scales.numel() == blocks:
            fitting.append(scheme)
    require(
        fitting,
        f"no scheme in its quantization_config gives {list(codes.shape)} codes of the type "
        f"{codes.dtype} with {list(scales.shape)} scales",
    )
    # Of several schemes, take the one that holds the most and demands the fewest other tensors.
    return max(fitting, key=lambda scheme: (scheme.num_bits, scheme.symmetric))


def _block_of(scheme: _Scheme, shape: tuple[int, ...]) -> tuple[int, int]:
    """Return the height and the width of the weights that share one scale."""
    if scheme.block_structure:
        return tuple(scheme.block_structure)
    if scheme.strategy == "tensor":
        return shape[0], shape[1]
    has_groups = scheme.group_size and scheme.group_size > 0
    return 1, scheme.group_size if has_groups else shape[1]


def _stores_codes_like(scheme: _Scheme, codes: Tensor, shape: tuple[int, ...]) -> bool:
    if scheme.type == "float":
        dtype_by_bits = {4: torch.uint8, 8: torch.float8_e4m3fn}
        return codes.dtype == dtype_by_bits.get(scheme.num_bits)
    if scheme.type != "int":
        return False
    if codes.dtype == torch.int32:
        return codes.shape == (shape[0], math.ceil(shape[1] * scheme.num_bits / _WORD_BITS))
    return codes.dtype == torch.int8


def _unpack(words: Tensor, bits: int, shape: tuple[int, ...], axis: int) -> Tensor:
    from compressed_tensors.compressors import unpack_from_int32

    return unpack_from_int32(words, bits, torch.Size(shape), packed_dim=axis)
