"""Load a target into transformers' own model. Every stored tensor is used, or refused."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import nn

from eagle.errors import EagleError, import_extra, require, some_of
from eagle.targets.files import TargetFiles
from eagle.targets.hf.architecture import auto_class

# Older checkpoints store these, and the model now computes them.
_COMPUTED = re.compile(
    r".*\.((attn|attention)\.(bias|causal_mask)|masked_bias|inv_freq|position_ids|version)"
)
_LAYER_NUMBER = re.compile(r"\blayers\.(\d+)\.")


def load_model(
    files: TargetFiles,
    device: torch.device,
    dtype: torch.dtype,
    device_map: str | None,
    sharding: Any = None,
) -> Any:
    """`sharding` is transformers' `DistributedConfig`."""
    if device_map:
        import_extra("accelerate", "split")
    # A quantized model is loaded in its place, because some cannot be moved afterwards.
    place = device_map or ({"": device} if files.config.get("quantization_config") else None)
    placing = {"distributed_config": sharding} if sharding else {"device_map": place}
    try:
        with without_progress_bars():
            model, report = auto_class(files.config["model_type"]).from_pretrained(
                files.base,
                dtype=dtype,
                output_loading_info=True,
                trust_remote_code=False,
                **placing,
            )
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Each loader and quantizer has its own errors.
        raise EagleError(f"transformers cannot load {files.name}: {error}") from None
    require(  # transformers would fill missing weights with random numbers.
        not report["missing_keys"],
        f"{files.name} does not match its config.json; "
        f"missing tensors: {some_of(report['missing_keys'])}",
    )
    refuse_unused(files, report["unexpected_keys"], model)
    if not getattr(model, "is_quantized", False):
        integers = {n for n, each in model.state_dict().items() if not each.is_floating_point()}
        matrices = [n for n, shape in files.checkpoint.shapes.items() if len(shape) > 1]
        files.checkpoint.require_floating(
            name for name in matrices if name.endswith("weight") and name not in integers
        )
    model = (model if place or sharding else model.to(device)).requires_grad_(False)
    if files.lora:
        _merge(files, model)
    return model


def refuse_unused(files: TargetFiles, names: Iterable[str], model: Any) -> None:
    """An unused tensor may be a scale without which the text is wrong."""
    config = model.config.get_text_config()
    known = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()

    def is_needless(name: str) -> bool:
        layer = _LAYER_NUMBER.search(name)
        has_mtp = getattr(config, "num_nextn_predict_layers", 0)
        is_mtp = has_mtp and layer and int(layer[1]) >= config.num_hidden_layers
        return bool(is_mtp or _COMPUTED.fullmatch(name) or any(re.search(p, name) for p in known))

    unused = [name for name in names if not is_needless(name)]
    method = (files.config.get("quantization_config") or {}).get("quant_method")
    cause = f"; transformers does not apply the quant_method {method} here" if method else ""
    require(
        not unused,
        f"{files.name} holds tensors that its model would not use: {some_of(unused)}{cause}",
    )


def _merge(files: TargetFiles, model: Any) -> None:
    assert files.lora
    files.lora.check_fit(model.state_dict())
    for name in files.lora.changed:
        path, _, attribute = name.rpartition(".")
        weight = getattr(module := model.get_submodule(path), attribute)
        require(not weight.is_meta, f"{files.name} cannot be merged into layers that are offloaded")
        # A new parameter leaves a tied one as it was, as the adapter does.
        merged = files.lora.merged(name, weight).to(weight.dtype)
        setattr(module, attribute, nn.Parameter(merged, requires_grad=False))


@contextmanager
def without_progress_bars() -> Iterator[None]:
    was_enabled = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_enabled:
            transformers.logging.enable_progress_bar()


@contextmanager
def quietly() -> Iterator[None]:
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(level)
