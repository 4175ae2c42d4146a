"""Load a target into transformers' own model. Every stored tensor is used, or refused.

transformers is forgiving: it fills a missing tensor with random numbers, skips one that it does not
know, and reads 8-bit numbers without their scales. Each of those gives wrong text and no error, so
its report of the load is checked here.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
import transformers
from torch import nn

from eagle.errors import EagleError, import_extra, require, some_of
from eagle.models.files import TargetFiles
from eagle.models.hf.architecture import auto_class

# Older checkpoints store these, and the model now computes them.
_COMPUTED = re.compile(
    r".*\.((attn|attention)\.(bias|causal_mask)|masked_bias|inv_freq|position_ids|version)"
)
# A multimodal checkpoint's other towers are not needed for text.
_OF_ANOTHER_TOWER = re.compile(
    r"(model\.)?(vision_model|vision_tower|visual|audio_tower|multi_modal_projector)\..*"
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
    # Importing transformers' quantizers is slow, and the fast decoder never needs them.
    from eagle.models.hf import quantized

    quantized.refuse_unreadable(files)
    config = files.base_config()
    dequantizes = quantized.dequantizes(files, device)
    if dequantizes:
        quantized.ask_to_dequantize(config, files)
    place: str | dict[str, torch.device] | None = device_map
    if not place and files.quantization and not (dequantizes and device.type == "cpu"):
        place = {"": device}  # Some quantized models cannot be moved once they are loaded.
    if place:
        import_extra("accelerate", "split")
    placing = {"distributed_config": sharding} if sharding else {"device_map": place}
    model = _from_pretrained(files, config=config, dtype=dtype, **placing)
    if getattr(model, "is_quantized", False):
        _require_type(files, model, dtype)
        quantized.cast_unquantized_weights(model, dtype)
    elif not files.quantization:
        _require_floating(files, model)
    if not (place or sharding):
        model = model.to(device)
    if files.lora:
        _merge(files, model)
    if not sharding:
        _copy_mapped_tensors(model)
    files.checkpoint.require_unchanged()
    return model.requires_grad_(False)


def _from_pretrained(files: TargetFiles, **options: Any) -> Any:
    files.checkpoint.require_unchanged()
    try:
        with without_progress_bars():
            model, report = auto_class(files.config["model_type"]).from_pretrained(
                files.base, output_loading_info=True, trust_remote_code=False, **options
            )
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Each loader and quantizer has its own errors.
        raise EagleError(f"transformers cannot load {files.name}: {error}") from None
    require(
        not report["missing_keys"],
        f"{files.name} does not match its config.json; "
        f"missing tensors: {some_of(report['missing_keys'])}",
    )
    refuse_unused(files, report["unexpected_keys"], model)
    return model


def _require_type(files: TargetFiles, model: Any, dtype: torch.dtype) -> None:
    """Some quantizers overrule the type that is asked for, and a head would not fit the result."""
    chosen = str(model.config.dtype).removeprefix("torch.")
    require(
        model.config.dtype == dtype,
        f"transformers runs the quantized layers of {files.name} only in {chosen}; "
        f"give --dtype {chosen}",
    )


def _require_floating(files: TargetFiles, model: Any) -> None:
    tensors = model.state_dict()
    integers = {name for name, tensor in tensors.items() if not tensor.is_floating_point()}
    matrices = [name for name, shape in files.checkpoint.shapes.items() if len(shape) > 1]
    files.checkpoint.require_floating(
        name for name in matrices if name.endswith("weight") and name not in integers
    )


def _copy_mapped_tensors(model: Any) -> None:
    """On a CPU, transformers' weights map their files, and would change if those were rewritten."""
    for tensor in chain(model.parameters(), model.buffers()):
        is_plain = type(tensor.data) is torch.Tensor and tensor.is_cpu
        if is_plain and not tensor.untyped_storage().resizable():  # torch does not own its memory.
            tensor.data = tensor.data.clone()


def refuse_unused(files: TargetFiles, names: Iterable[str], model: Any) -> None:
    """An unused tensor may be a scale without which the text is wrong."""
    config = model.config.get_text_config()
    ignored = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    has_mtp = getattr(config, "num_nextn_predict_layers", 0)

    def is_needless(name: str) -> bool:
        layer = _LAYER_NUMBER.search(name)
        if has_mtp and layer and int(layer[1]) >= config.num_hidden_layers:
            return True
        if _COMPUTED.fullmatch(name) or _OF_ANOTHER_TOWER.fullmatch(name):
            return True
        return any(re.search(pattern, name) for pattern in ignored)

    unused = [name for name in names if not is_needless(name)]
    method = files.quant_method
    cause = f"; transformers does not apply the quant_method {method} here" if method else ""
    require(
        not unused,
        f"{files.name} holds tensors that its model would not use: {some_of(unused)}{cause}",
    )


def _merge(files: TargetFiles, model: Any) -> None:
    assert files.lora
    files.lora.check_fit(model.state_dict())
    if files.resized_vocab_size:
        with torch.random.fork_rng(devices=[]):  # The new rows are random until they are replaced.
            model.resize_token_embeddings(files.resized_vocab_size, mean_resizing=False)
    for name in files.lora.changed:
        path, _, attribute = name.rpartition(".")
        module = model.get_submodule(path)
        weight = getattr(module, attribute)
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
