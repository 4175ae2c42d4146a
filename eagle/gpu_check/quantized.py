"""Check that quantized checkpoints stay quantized on a GPU, and time them beside bfloat16."""

import json
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from eagle.gpu_check.exactness import Case
from eagle.gpu_check.timing import REPEATS, SpeedTest
from eagle.models.placement import Placement
from eagle.nn.quantized.matrix import CodeType, join_nibbles
from eagle.options import DraftOptions

_GROUP_SIZE = 32
_FP8_MAX = 448
_INT4_MAX = 15
_TIMED_TYPES: dict[str, CodeType | None] = {"bfloat16": None, "fp8": "fp8", "int4": "int4"}
_TIMED_METHODS = ("plain_step", "round_of_7", "round")

_Tensors = dict[str, Tensor]


def _in_fp8(module: str, weight: Tensor) -> _Tensors:
    """Return the tensors that store `weight` in the format "fp8", with a scale for each block."""
    blocks = weight.unflatten(1, (-1, _GROUP_SIZE)).unflatten(0, (-1, _GROUP_SIZE))
    scales = blocks.abs().amax((1, 3), keepdim=True) / _FP8_MAX
    codes = (blocks / scales).to(torch.float8_e4m3fn).view(weight.shape)
    return {f"{module}.weight": codes, f"{module}.weight_scale_inv": scales[:, 0, :, 0].clone()}


def _in_gptq(module: str, weight: Tensor) -> _Tensors:
    """Return the tensors that store `weight` in four bits with zero points, as "gptq_v2" does."""
    groups = weight.unflatten(1, (-1, _GROUP_SIZE))
    lowest, highest = groups.aminmax(dim=2, keepdim=True)
    scales = ((highest - lowest) / _INT4_MAX).half()
    zero_points = (-lowest / scales).round().clamp(0, _INT4_MAX)
    codes = (groups / scales + zero_points).round().clamp(0, _INT4_MAX)

    def in_words(nibbles: Tensor) -> Tensor:
        return join_nibbles(nibbles.to(torch.uint8)).contiguous().view(torch.int32)

    return {
        f"{module}.qweight": in_words(codes.flatten(1)).T.contiguous(),
        f"{module}.qzeros": in_words(zero_points[..., 0].T),
        f"{module}.scales": scales[..., 0].T.contiguous(),
    }


class Format(NamedTuple):
    """A quantized format that a tiny target can be written in."""

    settings: dict[str, Any]  # This is the config's `quantization_config`.
    store: Callable[[str, Tensor], _Tensors]
    kernel: str  # The decoder must list this name, or else the weights were dequantized.


_FP8 = Format(
    {"quant_method": "fp8", "weight_block_size": [_GROUP_SIZE, _GROUP_SIZE]},
    _in_fp8,
    "fp8 as stored",
)
_GPTQ = Format(
    {"quant_method": "gptq", "checkpoint_format": "gptq_v2", "bits": 4, "group_size": _GROUP_SIZE},
    _in_gptq,
    "int4 as stored",
)


class QuantizedCase(NamedTuple):
    family: str  # `tiny_models.write_target` names the families.
    format: Format
    dtype: str

    @property
    def decoding(self) -> Case:
        small_tree = DraftOptions(levels=3, nodes=12, width=4)
        return Case({"dtype": self.dtype}, small_tree, required_path=self.format.kernel)


QUANTIZED_CASES = {
    "FP8": QuantizedCase("llama", _FP8, "bfloat16"),
    "GPTQ": QuantizedCase("llama", _GPTQ, "float16"),
    "experts in FP8": QuantizedCase("experts", _FP8, "float32"),
    "experts in GPTQ": QuantizedCase("experts", _GPTQ, "bfloat16"),
}


def quantize_target(folder: Path, format: Format) -> None:
    """Rewrite a tiny target with its projections in `format`."""
    weights_file = folder / "model.safetensors"
    stored: _Tensors = {}
    for name, tensor in load_file(weights_file).items():
        if name.endswith("_proj.weight"):
            stored |= format.store(name.removesuffix(".weight"), tensor)
        else:
            stored[name] = tensor.clone()
    save_file(stored, weights_file)

    config_file = folder / "config.json"
    config = json.loads(config_file.read_text())
    config_file.write_text(json.dumps(config | {"quantization_config": format.settings}))


def time_each_type(fields: dict[str, Any], placement: Placement) -> dict[str, float]:
    """Return the median milliseconds of some kinds of round, for each type of weights in turn."""
    tests = {
        type_name: SpeedTest(fields, placement, code_type)
        for type_name, code_type in _TIMED_TYPES.items()
    }

    def time_once() -> dict[str, float]:
        return {
            f"{type_name}_{method}_ms": 1000 * test.seconds_of_a_round(method)
            for method in _TIMED_METHODS
            for type_name, test in tests.items()
        }

    time_once()  # This first pass compiles and warms up.
    passes = [time_once() for _ in range(REPEATS)]
    medians = {}
    for name in passes[0]:
        milliseconds = [times[name] for times in passes]
        medians[name] = round(statistics.median(milliseconds), 3)
    return medians
