"""Decide how transformers loads a quantized checkpoint, and refuse one that it would misread.

transformers runs FP8 and MXFP4 weights with kernels that it downloads from the Hub. It chooses
those kernels whenever the machine has a suitable GPU, even if another device was asked for, and it
fails if the Hub is out of reach. This file allows the kernels only if the requested device can run
them and they can be loaded. Otherwise the weights are dequantized as they load, and the result is
an ordinary model.

Every other method of quantization that transformers knows is left to transformers.
"""

import re
from typing import Any

import torch
from torch import Tensor, nn
from transformers import FineGrainedFP8Config
from transformers.integrations import finegrained_fp8, hub_kernels
from transformers.quantizers import auto
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from eagle.backends.devices import hardware_of
from eagle.errors import EagleError, first_line, require, some_of
from eagle.models.files import TargetFiles
from eagle.models.hf.private import private, private_list
from eagle.nn.scales import expand_partial_blocks

_DEQUANTIZED_FP8 = "eagle_tree_dequantized_fp8"  # The name of our quantizer in transformers.
# The kernels of each method need a GPU of at least this compute capability.
_MIN_CAPABILITY = {"fp8": (8, 9), "mxfp4": (7, 5)}


def refuse_unreadable(files: TargetFiles) -> None:
    """Refuse a quantized checkpoint that transformers would load as if it held plain weights."""
    checkpoint = files.checkpoint
    quantized = [
        name
        for name, shape in checkpoint.shapes.items()
        if name.endswith("weight") and len(shape) > 1 and not checkpoint.is_floating(name)
    ]
    if not quantized:
        return

    if files.quantization and not _is_known(files.quantization):
        method = files.quant_method if files.quant_method else files.quantization.get("quant_algo")
        raise EagleError(
            f"{files.name} is quantized with {method}, which transformers does not read; "
            "use an unquantized checkpoint, or one in FP8"
        )
    if not files.quantization and (files.base / "hf_quant_config.json").exists():
        raise EagleError(
            f"{files.name} is quantized with ModelOpt, which transformers does not read; "
            "use an unquantized checkpoint, or one in FP8"
        )
    if files.quant_method == "fp8":
        scaled_modules = {_module_of(name) for name in checkpoint.shapes if _is_scale(name)}
        unscaled = [name for name in quantized if _module_of(name) not in scaled_modules]
        require(not unscaled, f"{files.name} holds FP8 weights without scales: {some_of(unscaled)}")


def dequantizes(files: TargetFiles, device: torch.device) -> bool:
    """Return whether the weights must be dequantized to run on `device`.

    When a GPU cannot run them as they are, this also logs a warning that gives the reason.
    """
    if files.quant_method not in _MIN_CAPABILITY:
        return False
    is_cpu = hardware_of(device).shares_host_cores
    if is_cpu:  # These formats have kernels only for GPUs.
        return True
    obstacle = _obstacle_to_kernels(files.quant_method, device)
    if obstacle:
        cause = f"{obstacle}; so its weights are dequantized, and take more memory"
        # This logs the warning, and records the fallback.
        files.step_downs.add(without=f"its {files.quant_method.upper()} kernels", cause=cause)
    return obstacle is not None


def ask_to_dequantize(config: Any, files: TargetFiles) -> None:
    """Change transformers' `config` so that `from_pretrained` returns an unquantized model."""
    method = files.quant_method
    if method == "fp8":
        # This call only checks that `_dequantize_one` exists. If transformers renamed it, the
        # override in `_DequantizeByBlocks` would silently have no effect.
        private(finegrained_fp8.Fp8Dequantize, "_dequantize_one")
        method = _DEQUANTIZED_FP8  # This selects our quantizer, which uses `_DequantizeByBlocks`.
    config.quantization_config = files.quantization | {"quant_method": method, "dequantize": True}


def cast_unquantized_weights(model: Any, dtype: torch.dtype) -> None:
    """Give `dtype` to the weights that a quantized model keeps in floating point.

    bitsandbytes' loader leaves the embeddings and the norms in the type that they were stored in.
    Without this cast, the model would compute in the stored type while a head computes in `dtype`.
    """
    kept_in_float32 = private_list(model, "_keep_in_fp32_modules_strict")
    if dtype == torch.float16:
        kept_in_float32 += private_list(model, "_keep_in_fp32_modules")

    for name, parameter in model.named_parameters():
        # FP8 is floating point too, but takes only one byte.
        is_unquantized = parameter.is_floating_point() and parameter.itemsize > 1
        if type(parameter) is nn.Parameter and is_unquantized and name.endswith(".weight"):
            is_kept = any(re.search(pattern, name) for pattern in kept_in_float32)
            parameter.data = parameter.data.to(torch.float32 if is_kept else dtype)


def _is_known(quantization: dict[str, Any]) -> bool:
    """Return whether transformers has a quantizer for a `quantization_config`."""
    is_bitsandbytes = quantization.get("load_in_4bit") or quantization.get("load_in_8bit")
    return bool(is_bitsandbytes) or quantization.get("quant_method") in auto.AUTO_QUANTIZER_MAPPING


def _module_of(name: str) -> str:
    return name.rpartition(".")[0]


def _is_scale(name: str) -> bool:
    return name.endswith((".weight_scale_inv", ".scale", ".qscale_weight"))


def _obstacle_to_kernels(method: str, device: torch.device) -> str | None:
    """Try to load the GPU kernels of a quantization method. Return why that failed, or None."""
    major, minor = _MIN_CAPABILITY[method]
    if not hardware_of(device).has_compute_capability(major, minor):
        return f"they need a GPU of compute capability {major}.{minor}"
    try:  # transformers makes these same calls later, and then finds the kernels in its cache.
        if method == "fp8":
            finegrained_fp8.load_finegrained_fp8_kernel()
        else:
            hub_kernels.get_kernel("kernels-community/gpt-oss-triton-kernels", version=1)
    except Exception as error:  # The Hub's client and the kernels' own code raise any error.
        return f"they could not be loaded from the Hub ({first_line(error)})"
    return None


class _DequantizeByBlocks(finegrained_fp8.Fp8Dequantize):  # type: ignore[misc]
    """Dequantizes FP8 weights using the block size that the config states.

    transformers divides a matrix evenly among its scales, which is wrong if a block is partial.
    """

    def _dequantize_one(self, quantized: Tensor, scales: Tensor, **options: Any) -> Tensor:
        # Some experts are stored in FP4, to which the config's block size does not apply.
        if quantized.dtype == torch.float8_e4m3fn:
            block = self.hf_quantizer.quantization_config.weight_block_size
            if block:
                scales = expand_partial_blocks(scales, quantized.shape, block)
        return super()._dequantize_one(quantized, scales, **options)


class _DequantizingFp8Quantizer(FineGrainedFP8HfQuantizer):  # type: ignore[misc]
    """The quantizer that `ask_to_dequantize` names, which turns FP8 into an ordinary model."""

    def validate_environment(self, *arguments: Any, **options: Any) -> None:
        """Accept any machine, because dequantizing needs neither a GPU nor accelerate."""

    def get_load_operations(self) -> dict[str, type]:
        return {"dequantize": _DequantizeByBlocks}


auto.register_quantization_config(_DEQUANTIZED_FP8)(FineGrainedFP8Config)
auto.register_quantizer(_DEQUANTIZED_FP8)(_DequantizingFp8Quantizer)
