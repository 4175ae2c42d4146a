"""Read the weights of a model in memory, under the names that transformers' plain model has.

A model in training is rarely plain. DistributedDataParallel, `torch.compile` and FSDP wrap it, and
each adds its own word to the tensors' names. PEFT adds a LoRA adapter, which is merged here as the
tensors are read. The model itself is never changed.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import transformers
from torch import Tensor, nn

from eagle.errors import EagleError, require, some_of
from eagle.models.lora import Lora
from eagle.nn.memory_checkpoint import MemoryCheckpoint

WeightSource = nn.Module | Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]

_OUTER_WRAPPERS = re.compile(r"^(module\.|base_model\.model\.)+")
_INNER_WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
# PEFT keeps each layer of the base inside a module of its own, under one of these names.
_PEFT_WRAPPERS = re.compile(r"\.(token_adapter\.base_layer|base_layer|original_module)(?=\.)")
_ADAPTER_TENSOR = re.compile(r"\.(lora_|trainable_tokens_|modules_to_save\.)")


def weights_of(source: WeightSource, name: str) -> MemoryCheckpoint:
    """Borrow the weights of a module, a state dict, or pairs of a name and a tensor.

    Error messages call them `name`.
    """
    if isinstance(source, nn.Module):
        return _weights_of_module(source, name)

    tensors = _with_plain_names(_pairs_in(source, name), name)
    adapter_names = [key for key in tensors if _ADAPTER_TENSOR.search(key)]
    require(
        not adapter_names,
        f"{name} holds a LoRA adapter's tensors, such as {some_of(adapter_names, limit=1)}, but "
        "not the settings that say how to merge them; give the model itself",
    )
    return MemoryCheckpoint(tensors, name)


def unwrapped(model: nn.Module) -> Any:
    """Return transformers' own model inside any wrappers, or None if there is none.

    A wrapper is refused if leaving it out would give another model than the caller's.
    """
    if isinstance(model, transformers.PreTrainedModel):
        return model
    wrapper = type(model).__name__
    configs = getattr(model, "peft_config", {}).values()
    require(
        not any(config.is_prompt_learning for config in configs),
        f"this {wrapper} learns a prompt or a prefix, and only a LoRA adapter can be merged",
    )
    inner_models = {unwrapped(child) for child in model.children()} - {None}
    require(len(inner_models) < 2, f"this {wrapper} holds several models; give the one to use")
    return next(iter(inner_models), None)


def _weights_of_module(model: nn.Module, name: str) -> MemoryCheckpoint:
    plain_model = unwrapped(model)
    if plain_model is not None:
        model = plain_model
    require(
        not getattr(model, "is_quantized", False),
        f"{name} is quantized, and only unquantized weights can be taken from memory",
    )
    # With `keep_vars`, tied weights are one object, even if they are sharded.
    state = model.state_dict(keep_vars=True)
    require(
        not any(hasattr(tensor, "ds_id") and tensor.numel() == 0 for tensor in state.values()),
        f"ZeRO-3 has spread {name} over the ranks; make this call on every rank, inside "
        "`with deepspeed.zero.GatheredParameters(model.parameters()):`",
    )

    adapters = list(_active_adapters(model, name))
    base_tensors = [
        (_PEFT_WRAPPERS.sub("", key), tensor)
        for key, tensor in state.items()
        if not _ADAPTER_TENSOR.search(key)
    ]
    weights = MemoryCheckpoint(_with_plain_names(base_tensors, name), name)
    transposed_names = {
        _weight_name(path)
        for path, layer in model.named_modules()
        if getattr(layer, "fan_in_fan_out", False)
    }
    for adapter in adapters:
        adapter.check_fit(weights.shapes)
        for key in adapter.changed:
            weights.change(key, partial(_merged, adapters, key in transposed_names))
    return weights


def _merged(adapters: list[Lora], is_transposed: bool, name: str, weight: Tensor) -> Tensor:
    for adapter in adapters:
        weight = adapter.merged(name, weight, is_transposed=is_transposed)
    return weight


def _weight_name(layer_path: str) -> str:
    return _INNER_WRAPPERS.sub("", f"{layer_path}.weight")


def _active_adapters(model: Any, name: str) -> Iterator[Lora]:
    """Yield each of PEFT's adapters that acts on the model's output, and is not yet merged."""
    if not getattr(model, "peft_config", None):
        return
    import peft

    layers = [
        layer
        for layer in model.modules()
        if isinstance(layer, peft.tuners.tuners_utils.BaseTunerLayer)
    ]
    # An unloaded model keeps its `peft_config`, although none of its layers has an adapter.
    if not layers or layers[0].disable_adapters:
        return

    for adapter_name in layers[0].active_adapters:
        tensors = peft.get_peft_model_state_dict(
            model, adapter_name=adapter_name, save_embedding_layers=False
        )
        if any(adapter_name in layer.merged_adapters for layer in layers):
            # The base already holds the low-rank changes. It never holds the copies of the layers
            # in `modules_to_save`, so those are kept.
            tensors = {key: tensor for key, tensor in tensors.items() if ".lora_" not in key}
        # PiSSA and its like change the base as they start. This model holds the changed base, so
        # the way that the adapter began does not matter.
        config = model.peft_config[adapter_name].to_dict() | {"init_lora_weights": True}
        adapter = Lora(
            config, MemoryCheckpoint(_with_plain_names(tensors.items(), name), name), name
        )
        adapter.scales = {
            _weight_name(path): layer.scaling[adapter_name]
            for path, layer in model.named_modules()
            if isinstance(layer, peft.tuners.lora.LoraLayer) and adapter_name in layer.scaling
        }
        if getattr(model.config, "tie_word_embeddings", False):
            adapter.tie_output_layer()
        yield adapter


def _pairs_in(source: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    mistake = f"{name} must be a module, a state dict, or pairs of a name and a tensor"
    require(isinstance(source, Iterable) and not isinstance(source, str), mistake)
    # A generator may reuse or free a tensor's memory as it goes on to the next. All the tensors are
    # checked before any is used, so they must be copied.
    must_copy = isinstance(source, Iterator)
    for pair in source.items() if isinstance(source, Mapping) else source:
        match pair:
            case (str(key), Tensor() as tensor):
                yield key, tensor.detach().clone() if must_copy else tensor
            case _:
                raise EagleError(f"{mistake}, but it holds {str(pair)[:80]}")


def _with_plain_names(pairs: Iterable[tuple[str, Tensor]], name: str) -> dict[str, Tensor]:
    tensors = {}
    for wrapped_key, tensor in pairs:
        key = _OUTER_WRAPPERS.sub("", _INNER_WRAPPERS.sub("", wrapped_key))
        require(key not in tensors, f"{name} holds {key} twice")
        tensors[key] = tensor
    return tensors
