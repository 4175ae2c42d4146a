"""Decide whether transformers' own loaders run a quantized checkpoint, and check that they can.

This package reads the common formats itself, in `eagle.nn.quantized`. transformers gets the others,
such as bitsandbytes'. It also gets any format that is to be spread over several GPUs, because only
its own layers can be placed by their quantized size.
"""

import re
from typing import Any

import torch
from torch import nn
from transformers.integrations import finegrained_fp8, hub_kernels
from transformers.quantizers import auto

from eagle.backends.devices import hardware_of
from eagle.errors import EagleError, first_line
from eagle.models.files import TargetFiles
from eagle.models.hf.private import private_list
from eagle.nn.quantized.checkpoint import FORMATS

# transformers downloads the kernels of these methods from the Hub. They need a GPU of at least this
# compute capability.
_MIN_CAPABILITY = {"fp8": (8, 9), "mxfp4": (7, 5)}


def is_left_to_transformers(files: TargetFiles, device: torch.device, *, is_spread: bool) -> bool:
    """Return whether transformers reads the quantized weights. `is_spread` means several devices.

    If its kernels cannot run, this logs a warning that gives the reason, and returns False.
    """
    if not files.quantization:
        return False
    if not files.is_read_here:
        return True
    if not (is_spread and hardware_of(device).has_own_memory):
        return False

    obstacle = _obstacle_to_kernels(files.quant_method, device)
    if obstacle:
        cause = f"{obstacle}; so its weights are dequantized, and take more memory"
        files.step_downs.add(without=f"its {files.quant_method.upper()} kernels", cause=cause)
    return obstacle is None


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
    if files.is_read_here:
        checkpoint.require_floating(quantized)

    method = None
    if files.quantization and not _is_known(files.quantization):
        method = files.quant_method or files.quantization.get("quant_algo")
    elif not files.quantization and (files.base / "hf_quant_config.json").exists():
        method = "ModelOpt"
    if method:
        raise EagleError(
            f"{files.name} is quantized with {method}, which cannot be read; use a checkpoint that "
            f"is unquantized, a GGUF file, or one in {', '.join(FORMATS)}"
        )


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


def _obstacle_to_kernels(method: str, device: torch.device) -> str | None:
    """Try to load the GPU kernels of a quantization method. Return why that failed, or None."""
    if method not in _MIN_CAPABILITY:
        return None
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
