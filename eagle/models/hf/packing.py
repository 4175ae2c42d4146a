"""Load a transformers model with its linear layers packed, for a back end that compiles models.

Packing converts a weight to the layout that the back end's kernels read. The model is read and
packed a layer at a time, so its unpacked float32 weights are never all in memory at once.
transformers has no public way to do that, so this file calls the internal steps of its loader.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from eagle.backends.host_memory import release_freed_memory
from eagle.errors import Unsupported, require
from eagle.models.files import TargetFiles
from eagle.models.hf.architecture import empty_model
from eagle.models.hf.experts import PackedExperts, can_pack_experts, matrices_of_experts
from eagle.models.hf.loading import load_model, refuse_unused, without_progress_bars
from eagle.models.hf.vision import encoder_modules
from eagle.models.placement import Placement
from eagle.nn.quantized.tensor import QuantizedTensor, dequantized

_LAYER_PREFIX = re.compile(r".*?\.\d+\.")  # It matches a tensor's name up to its layer's number.
# A layer with more than this many inputs for each output, such as a router, is never quantized.
_MAX_INPUTS_PER_OUTPUT = 16


def load_packed(files: TargetFiles, placement: Placement) -> Any:
    """Return the model with packed layers, or raise `Unsupported` if it must load unpacked."""
    # A model with an adapter, or in a format that only transformers reads, must load whole.
    if files.lora or (files.quantization and not files.is_read_here):
        model = load_model(files, placement.device, placement.dtype, device_map=None)
        require(not getattr(model, "is_quantized", False), "it is already quantized", Unsupported)
    else:
        try:
            model = _load_by_layer(files, placement)
        except (ImportError, TypeError, AttributeError) as error:
            raise Unsupported(
                f"this version of transformers cannot load by layer: {error}"
            ) from None
    _narrow_embeddings(model, placement)
    pack_layers(model, placement, apart_from=None)
    return model.requires_grad_(False).eval()


def load_with_quantized_layers(files: TargetFiles, placement: Placement) -> Any:
    """Return the model with only those layers packed that the back end keeps quantized."""
    model = load_model(
        files, placement.device, placement.dtype, device_map=None, keeps_quantized=True
    )
    output_layer = model.get_output_embeddings()
    for path, module in list(model.named_modules()):
        if _can_pack(module) and all(map(placement.backend.keeps_quantized, _matrices_of(module))):
            model.set_submodule(path, _packed(module, placement, is_output=module is output_layer))
    _dequantize(model.modules())
    return model


def _matrices_of(module: Any) -> list[Tensor]:
    """Return the weights of a module that can be packed, with their inputs on the last axis."""
    if can_pack_experts(module):
        return matrices_of_experts(module)
    # GPT-2's Conv1D is a linear layer whose weight is transposed.
    return [module.weight.data.mT if isinstance(module, Conv1D) else module.weight.data]


def _dequantize(modules: Iterable[nn.Module]) -> None:
    """Turn each `QuantizedTensor` that belongs directly to `modules` into an ordinary tensor."""
    for module in modules:
        for name, parameter in list(module.named_parameters(recurse=False)):
            if isinstance(parameter, QuantizedTensor):
                setattr(module, name, nn.Parameter(dequantized(parameter), requires_grad=False))


def pack_layers(model: Any, placement: Placement, apart_from: nn.Module | None) -> None:
    """Pack every linear layer and layer of experts that has its weights, except `apart_from`."""
    output_layer = model.get_output_embeddings()
    # The list holds paths, because a list of modules would keep each replaced module in memory.
    paths = [path for path, module in model.named_modules() if _can_pack(module)]
    # --quantize is for the text model. A vision encoder keeps its exact weights.
    encoder_paths = _encoder_paths(model)
    unquantized = replace(placement, precision="none")
    for path in paths:
        module = model.get_submodule(path)
        is_read = not any(parameter.is_meta for parameter in module.parameters())
        if is_read and module is not apart_from:
            module_placement = unquantized if path in encoder_paths else placement
            packed = _packed(module, module_placement, is_output=module is output_layer)
            model.set_submodule(path, packed)
    release_freed_memory()


def _encoder_paths(model: Any) -> set[str]:
    modules = encoder_modules(model)
    return {path for path, module in model.named_modules() if module in modules}


def _can_pack(module: nn.Module) -> bool:
    return type(module) in (nn.Linear, Conv1D) or can_pack_experts(module)


def _will_be_replaced(module: nn.Module) -> bool:
    """Return whether a module's matrices will be copied into a packed layer or a `_NarrowTable`."""
    return isinstance(module, nn.Embedding) or _can_pack(module)


def _packed(module: Any, placement: Placement, *, is_output: bool) -> nn.Module:
    """Return the packed module that takes the place of `module`."""
    if can_pack_experts(module):
        return PackedExperts(module, placement)

    (weight,) = _matrices_of(module)
    bias = None if module.bias is None else module.bias.data.clone()
    outputs, inputs = weight.shape
    # A layer with very few outputs is not quantized. It would save little, and such a layer may be
    # a router, where rounding could send a token to other experts.
    if not is_output and inputs > _MAX_INPUTS_PER_OUTPUT * outputs:
        placement = replace(placement, precision="none")

    # The output layer stays in int8 even if the other layers are quantized to int4.
    layer = placement.pack(weight, bias, keeps_int8=is_output)
    # A packed layer has no `weight` or `bias`, but the model's code may look at them. Going through
    # `vars` sets them as plain attributes, which `nn.Module` does not register.
    vars(layer).update(weight=_stand_in_for(weight, placement), bias=bias)
    return layer


def _stand_in_for(weight: Tensor, placement: Placement) -> Tensor:
    """Return a tensor of NaNs that has a weight's shape and the model's type, but takes no memory.

    It takes the place of a packed layer's `weight`, because a model's code may read that weight's
    dtype and device. A model that also computes with the weight gets NaNs, so the check of its
    logits in `probe.py` fails.
    """
    nan = torch.full((), torch.nan, dtype=placement.dtype, device=placement.device)
    return nan.expand(weight.shape)


class _NarrowTable(Tensor):
    """A stand-in for a float32 embedding table, whose numbers are kept in a narrower type."""

    table: Tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kwargs is None:
            kwargs = {}
        with torch._C.DisableTorchFunctionSubclass():
            if func is F.embedding:
                tokens, weight = args[:2]
                return F.embedding(tokens, weight.table).float()
            return func(*args, **kwargs)


def _narrow_embeddings(model: Any, placement: Placement) -> None:
    """Keep each embedding table in the narrowest type that holds it exactly."""
    output_layer = model.get_output_embeddings()
    encoders = encoder_modules(model)
    for module in model.modules():
        if not isinstance(module, nn.Embedding):
            continue
        weight = module.weight
        if module in encoders:
            # A vision encoder may compute with its table of positions, so that stays a real tensor.
            weight.data = weight.data.to(torch.float32, copy=True)
            continue
        table = weight.data.to(placement.backend.narrowest_dtype(weight), copy=True)
        # The model must go on seeing a float32 weight. So it gets a stand-in that takes no memory,
        # and that looks up rows in `table` and widens them to float32.
        stand_in: Any = _stand_in_for(table, placement).as_subclass(_NarrowTable)
        stand_in.table = table

        # torch refuses to assign a plain tensor to a parameter's name, so the parameter is deleted
        # first.
        del module.weight
        module.weight = stand_in
        # A tied output layer gets the real table, because it will be packed from those numbers.
        if output_layer.weight is weight:
            output_layer.weight = nn.Parameter(table, requires_grad=False)


def _load_by_layer(files: TargetFiles, placement: Placement) -> Any:
    """Load the model one layer at a time, and pack each layer before reading the next."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import convert_and_load_state_dict_in_model
    from transformers.modeling_utils import LoadStateDictConfig

    model = empty_model(files).float()
    _compute_unstored_buffers(model)
    settings = LoadStateDictConfig(weight_mapping=get_model_conversion_mapping(model))

    unused = []
    for names in _grouped_by_layer(files.checkpoint.shapes):
        tensors = {name: files.checkpoint.read_quantized(name) for name in names}
        # The loader casts each tensor to its parameter's dtype. Giving the parameters this layer's
        # stored dtype avoids a float32 copy of each matrix.
        _set_dtype_of_unread_matrices(model, _matrix_dtype(tensors))
        with without_progress_bars():
            report, _ = convert_and_load_state_dict_in_model(model, tensors, settings)
        require(
            not (report.mismatched_keys or report.conversion_errors),
            "its tensors do not match its config.json",
            Unsupported,
        )
        unused += report.unexpected_keys

        del tensors  # Packing can free a weight only if nothing else refers to it.
        # The output layer waits until the end, because it may be tied to the embeddings.
        pack_layers(model, placement, apart_from=model.get_output_embeddings())

    missing = {name for name, tensor in model.state_dict().items() if tensor.is_meta}
    # `tie_weights` removes from `missing` the names of the tensors that it ties.
    model.tie_weights(missing_keys=missing, recompute_mapping=False)
    require(not missing, "it lacks tensors", Unsupported)
    refuse_unused(files, unused, model)
    _dequantize(module for module in model.modules() if not _can_pack(module))
    _copy_unpacked_tensors(model)  # Tensors such as norms may still be mapped from the files.
    return model


def _compute_unstored_buffers(model: Any) -> None:
    """Fill the buffers of an empty model that no checkpoint stores, such as RoPE's frequencies."""
    for name, buffer in list(model.named_non_persistent_buffers()):
        path, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(path), attribute, torch.empty_like(buffer, device="cpu"))
    # This computes the buffers' values. It makes no random weights, because the parameters are
    # still on the meta device.
    model.initialize_weights()


def _grouped_by_layer(names: Iterable[str]) -> list[list[str]]:
    """Group tensors' names by their layer. Those outside any layer form one more group."""
    groups = defaultdict(list)
    for name in names:
        prefix = _LAYER_PREFIX.match(name)
        groups[prefix[0] if prefix else ""].append(name)
    return list(groups.values())


def _matrix_dtype(tensors: dict[str, Tensor]) -> torch.dtype:
    """Return the narrowest type that holds all the weight matrices among `tensors`."""
    # A table of indices is no weight matrix. DeepSeek-V4 looks up its experts in such a table.
    matrices = [
        tensor
        for name, tensor in tensors.items()
        if tensor.dim() > 1 and not name.endswith(".bias") and tensor.dtype != torch.long
    ]
    require(
        all(matrix.is_floating_point() and matrix.itemsize > 1 for matrix in matrices),
        "it holds matrices that are not floating point",
        Unsupported,
    )
    if not matrices:
        return torch.float32
    return reduce(torch.promote_types, {matrix.dtype for matrix in matrices})


def _set_dtype_of_unread_matrices(model: Any, dtype: torch.dtype) -> None:
    """Set the dtype of the matrices that have not been read yet and that packing will replace.

    transformers converts each stored tensor to the dtype of its parameter. Without this step, it
    would widen a matrix to float32 just before that matrix is packed.
    """
    for module in model.modules():
        if not _will_be_replaced(module):
            continue
        for parameter in module.parameters(recurse=False):
            if parameter.is_meta and parameter.dim() > 1:
                parameter.data = parameter.data.to(dtype)


def _copy_unpacked_tensors(model: Any) -> None:
    """Copy the tensors that packing does not replace, such as the weights of norms.

    They may be memory-mapped from the checkpoint. Rewriting its files would then change the model.
    """
    for module in model.modules():
        if _will_be_replaced(module):
            continue
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            tensor.data = tensor.data.clone()
