"""Load a target into transformers' own model, and refuse a checkpoint that does not fit it.

transformers is forgiving: it fills a missing tensor with random numbers, skips one that it does not
know, and reads 8-bit numbers without their scales. Each of those gives wrong text and no error. So
this file checks transformers' report of missing and unused tensors, and the stored dtypes.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from eagle.backends.devices import hardware_of
from eagle.errors import EagleError, import_extra, require, some_of
from eagle.models.files import TargetFiles
from eagle.models.hf.architecture import auto_class, empty_model
from eagle.models.hf.private import private_list
from eagle.nn.checkpoint import Checkpoint

# Older checkpoints store these buffers, which transformers computes for itself.
_RECOMPUTED_BUFFER = re.compile(
    r".*\.((attn|attention)\.(bias|causal_mask)|masked_bias|inv_freq|position_ids|version)"
)
# A multimodal checkpoint's encoders for images and sound are not needed for text.
_VISION_OR_AUDIO_TENSOR = re.compile(
    r"(model\.)?(vision_model|vision_tower|visual|audio_tower|multi_modal_projector)\..*"
)
_MTP_PREFIX = re.compile(r"(model\.)?mtp[._]")
_LAYER_NUMBER = re.compile(r"\blayers\.(\d+)\.")


def load_model(
    files: TargetFiles,
    device: torch.device,
    dtype: torch.dtype,
    device_map: str | None,
    sharding: Any = None,
    *,
    keeps_quantized: bool = False,
) -> Any:
    """Return a causal target as a frozen model of transformers, with any adapter merged in.

    `device_map` spreads whole layers over this process's devices. `sharding` is transformers'
    `DistributedConfig`, which splits each layer among several processes.

    A quantized format that this package reads is dequantized. With `keeps_quantized`, its matrices
    are left as `QuantizedTensor`s instead, for the caller to pack.
    """
    # Importing transformers' quantizers is slow, and `--backend fast` never needs them.
    from eagle.models.hf import quantized

    quantized.refuse_unreadable(files)
    config = files.base_config()
    is_spread = bool(device_map or sharding)
    is_left_to_transformers = quantized.is_left_to_transformers(files, device, is_spread=is_spread)

    options: dict[str, Any] = {"config": config, "dtype": dtype}
    if files.weights_in_memory or (files.is_read_here and not is_left_to_transformers):
        _forget_quantization(config)
        options["state_dict"] = {
            name: _UnreadTensor(files.checkpoint, name, keeps_quantized)
            for name in files.checkpoint.shapes
        }

    devices: str | dict[str, torch.device] | None = device_map
    # A quantized checkpoint loads straight onto `device`. Some of transformers' quantized layers
    # cannot be moved, and dequantized weights might not fit in the host's memory.
    goes_to_gpu = files.is_read_here and hardware_of(device).has_own_memory
    if (is_left_to_transformers or goes_to_gpu) and not devices:
        devices = {"": device}
    if devices:
        import_extra("accelerate", "split")
    if sharding:
        model = _from_pretrained(files, distributed_config=sharding, **options)
    else:
        model = _from_pretrained(files, device_map=devices, **options)

    if getattr(model, "is_quantized", False):
        _require_type(files, model, dtype)
        quantized.cast_unquantized_weights(model, dtype)
    elif not files.quantization:
        _require_floating(files, model)

    if not (devices or sharding):
        model = model.to(device)
    if files.lora:
        _merge_adapter(files, model)
    # The model must not change if its files are rewritten later. For a sharded model, it is
    # `load_sharded_decoder` that decides which tensors to copy.
    if not sharding:
        _copy_memory_mapped_tensors(model)
    files.checkpoint.require_unchanged()
    return model.requires_grad_(False)


@dataclass(frozen=True)
class _UnreadTensor:
    """A tensor that is read when transformers' loader slices it, as one of safetensors' is."""

    checkpoint: Checkpoint
    name: str
    keeps_quantized: bool

    def get_shape(self) -> list[int]:
        return list(self.checkpoint.shapes[self.name])

    def __getitem__(self, index: Any) -> Any:
        read = self.checkpoint.read_quantized if self.keeps_quantized else self.checkpoint.read
        return read(self.name)[index]


def _forget_quantization(config: Any) -> None:
    """Make transformers build ordinary layers for a config that names a quantization."""
    for section in (config, config.get_text_config()):
        vars(section).pop("quantization_config", None)


def _from_pretrained(files: TargetFiles, **options: Any) -> Any:
    """Call transformers' loader, and refuse its result if any tensor was missing or unused."""
    files.checkpoint.require_unchanged()
    model_class = auto_class(files)
    folder: Path | None = files.base
    if "state_dict" in options:  # Only a model's own class can load from tensors.
        model_class = type(empty_model(files))
        folder = None
    try:
        with without_progress_bars():
            # By default, a model that is loaded straight onto a GPU would download kernels from the
            # Hub and run them, and would fail to load without a network.
            model, report = model_class.from_pretrained(
                folder,
                output_loading_info=True,
                trust_remote_code=False,
                use_kernels=False,
                **options,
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
    if folder is None and files.generation_config is not None:
        model.generation_config = transformers.GenerationConfig.from_dict(files.generation_config)
    return model


def _require_type(files: TargetFiles, model: Any, dtype: torch.dtype) -> None:
    """Refuse a model whose quantizer chose a type other than `dtype`, which the head will use."""
    chosen = str(model.config.dtype).removeprefix("torch.")
    require(
        model.config.dtype == dtype,
        f"transformers runs the quantized layers of {files.name} only in {chosen}; "
        f"give --dtype {chosen}",
    )


def _require_floating(files: TargetFiles, model: Any) -> None:
    """Refuse a checkpoint that stores integers or 8-bit numbers where the model expects floats."""
    tensors = model.state_dict()
    meant_as_integers = {name for name, tensor in tensors.items() if not tensor.is_floating_point()}
    matrices = [name for name, shape in files.checkpoint.shapes.items() if len(shape) > 1]
    files.checkpoint.require_floating(
        name for name in matrices if name.endswith("weight") and name not in meant_as_integers
    )


def _copy_memory_mapped_tensors(model: Any) -> None:
    """Copy any memory-mapped weights, so that rewriting their file does not change the model."""
    for tensor in chain(model.parameters(), model.buffers()):
        is_ordinary_cpu_tensor = type(tensor.data) is torch.Tensor and tensor.is_cpu
        # A storage cannot be resized if torch does not own its memory, as with a mapped file.
        if is_ordinary_cpu_tensor and not tensor.untyped_storage().resizable():
            tensor.data = tensor.data.clone()


def refuse_unused(files: TargetFiles, names: Iterable[str], model: Any) -> None:
    """Raise an error if a stored tensor that `model` did not load might matter.

    `names` lists the tensors that were not loaded. Such a tensor may be a quantization's scale,
    without which the text would be wrong.
    """
    unused = [
        name for name in names if not (is_needless(name, model) or files.checkpoint.is_filler(name))
    ]
    method = "" if files.is_read_here else files.quant_method
    cause = f"; transformers does not apply the quant_method {method} here" if method else ""
    require(
        not unused,
        f"{files.name} holds tensors that its model would not use: {some_of(unused)}{cause}",
    )


def is_needless(name: str, model: Any) -> bool:
    """Return whether a stored tensor is known to play no part in decoding text."""
    if _is_in_mtp_layer(name, model):
        return True
    if _RECOMPUTED_BUFFER.fullmatch(name) or _VISION_OR_AUDIO_TENSOR.fullmatch(name):
        return True
    ignored = private_list(model, "_keys_to_ignore_on_load_unexpected")
    return any(re.search(pattern, name) for pattern in ignored)


def is_mtp_tensor(name: str, model: Any) -> bool:
    """Return whether a stored tensor belongs to a multi-token prediction (MTP) head."""
    return bool(_MTP_PREFIX.match(name)) or _is_in_mtp_layer(name, model)


def _is_in_mtp_layer(name: str, model: Any) -> bool:
    """Return whether a tensor lies in an MTP head that is stored as extra layers after the last."""
    config = model.config.get_text_config()
    layer = _LAYER_NUMBER.search(name)
    has_mtp_head = getattr(config, "num_nextn_predict_layers", 0)
    return bool(has_mtp_head and layer and int(layer[1]) >= config.num_hidden_layers)


def _merge_adapter(files: TargetFiles, model: Any) -> None:
    """Add a LoRA adapter's changes to the weights of its loaded base."""
    assert files.lora
    files.lora.check_fit(model.state_dict())
    if files.resized_vocab_size:
        # Resizing fills the new rows with random numbers, which the adapter then replaces.
        # `fork_rng` keeps that from changing the caller's random state.
        with torch.random.fork_rng(devices=[]):
            model.resize_token_embeddings(files.resized_vocab_size, mean_resizing=False)

    for name in files.lora.changed:
        path, _, attribute = name.rpartition(".")
        module = model.get_submodule(path)
        weight = getattr(module, attribute)
        require(not weight.is_meta, f"{files.name} cannot be merged into layers that are offloaded")
        # The result is a new parameter, so that a weight that is tied to this one stays as it was.
        is_transposed = isinstance(module, transformers.Conv1D)
        merged = files.lora.merged(name, weight, is_transposed=is_transposed).to(weight.dtype)
        setattr(module, attribute, nn.Parameter(merged, requires_grad=False))


@contextmanager
def without_progress_bars() -> Iterator[None]:
    """Hide transformers' progress bars within this context."""
    was_enabled = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_enabled:
            transformers.logging.enable_progress_bar()


@contextmanager
def quietly() -> Iterator[None]:
    """Hide transformers' warnings within this context."""
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(level)
