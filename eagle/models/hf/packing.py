"""Put the CPU's packed products into a transformers model, a layer at a time as it loads."""

import re
from collections import defaultdict
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from eagle.backends.cpu.experts import PackedExperts, can_pack
from eagle.errors import Unsupported, require
from eagle.models.files import TargetFiles
from eagle.models.hf.architecture import empty_model
from eagle.models.hf.loading import load_model, refuse_unused, without_progress_bars
from eagle.nn.weights import Placement, packed, release_freed_memory

_LAYER = re.compile(r".*?\.\d+\.")
_NARROW = 16  # A layer with this many inputs for each output, such as a router, is never quantized.


class _NarrowTable(Tensor):
    """A float32 embedding table whose numbers stay in the checkpoint's own type."""

    table: Tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if func is F.embedding:
                return F.embedding(args[0], args[1].table).float()
            return func(*args, **(kwargs or {}))


def load_packed(files: TargetFiles, placement: Placement) -> Any:
    """Raise `Unsupported` if only transformers' own loader can read the model."""
    if files.lora or files.quantization:
        model = load_model(files, placement.device, placement.dtype, None)
        require(not getattr(model, "is_quantized", False), "it is already quantized", Unsupported)
    else:
        try:
            model = _load_by_layer(files, placement)
        except (ImportError, TypeError, AttributeError) as error:
            raise Unsupported(
                f"this version of transformers cannot load by layer: {error}"
            ) from None
    _narrow_embeddings(model)
    pack_layers(model, placement, None)
    return model.requires_grad_(False).eval()


def _narrow_embeddings(model: Any) -> None:
    from eagle.backends.cpu.kernels.matmul import narrowest

    output = model.get_output_embeddings()
    for module in model.modules():
        if isinstance(module, nn.Embedding):
            own: Any = module._parameters.pop("weight")
            table = own.data.to(narrowest(own), copy=True)
            narrow: Any = _stand_in(table).as_subclass(_NarrowTable)
            module.weight, narrow.table = narrow, table
            if output.weight is own:
                output.weight = nn.Parameter(table, requires_grad=False)


def _load_by_layer(files: TargetFiles, placement: Placement) -> Any:
    """transformers renames and joins each layer's tensors. Packing then frees their memory."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import convert_and_load_state_dict_in_model
    from transformers.modeling_utils import LoadStateDictConfig

    model, checkpoint = empty_model(files).float(), files.checkpoint
    for name, buffer in list(model.named_non_persistent_buffers()):
        path, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(path), attribute, torch.empty_like(buffer, device="cpu"))
    model.initialize_weights()  # This computes those buffers, such as RoPE's frequencies.
    settings = LoadStateDictConfig(weight_mapping=get_model_conversion_mapping(model))
    layers, unused = defaultdict(list), []
    for name in checkpoint.shapes:
        layers[(_LAYER.match(name) or [""])[0]].append(name)
    for names in layers.values():
        tensors = {name: checkpoint.read(name) for name in names}
        # A table of indices is no matrix. DeepSeek-V4 looks up experts in one.
        matrices = [
            tensor
            for name, tensor in tensors.items()
            if tensor.dim() > 1 and not name.endswith(".bias") and tensor.dtype != torch.long
        ]
        is_plain = all(each.is_floating_point() and each.itemsize > 1 for each in matrices)
        require(is_plain, "it holds matrices that are not floating point", Unsupported)
        # A matrix is read in its parameter's type, so it need not be widened before its packing.
        dtype = reduce(torch.promote_types, {each.dtype for each in matrices} or {torch.float32})
        for module in model.modules():
            for each in module.parameters(False) if _is_packed(module, tables=True) else ():
                if each.is_meta and each.dim() > 1:
                    each.data = each.data.to(dtype)
        with without_progress_bars():
            report, _ = convert_and_load_state_dict_in_model(model, tensors, settings)
        is_whole = not (report.mismatched_keys or report.conversion_errors)
        require(is_whole, "its tensors do not match its config.json", Unsupported)
        unused += report.unexpected_keys
        del tensors, matrices
        pack_layers(model, placement, model.get_output_embeddings())
    missing = {name for name, each in model.state_dict().items() if each.is_meta}
    model.tie_weights(missing_keys=missing, recompute_mapping=False)
    require(not missing, "it lacks tensors", Unsupported)
    refuse_unused(files, unused, model)
    for module in model.modules():
        if not _is_packed(module, tables=True):  # What was read may map its file.
            for each in (*module.parameters(False), *module.buffers(False)):
                each.data = each.data.clone()
    return model


def _is_packed(module: nn.Module, *, tables: bool = False) -> bool:
    is_table = tables and isinstance(module, nn.Embedding)
    return is_table or type(module) in (nn.Linear, Conv1D) or can_pack(module)


def pack_layers(model: Any, placement: Placement, apart_from: nn.Module | None) -> None:
    """Pack the linear layers and the experts whose weights have been read."""
    output = model.get_output_embeddings()
    for path in [path for path, each in model.named_modules() if _is_packed(each)]:
        module = model.get_submodule(path)
        if module is not apart_from and not any(each.is_meta for each in module.parameters()):
            model.set_submodule(path, _packed(module, placement, is_output=module is output))
    release_freed_memory()


def _packed(module: Any, placement: Placement, *, is_output: bool) -> nn.Module:
    if can_pack(module):
        return PackedExperts(module, partial(packed, placement=placement))
    weight = module.weight.data.T if isinstance(module, Conv1D) else module.weight.data
    bias = None if module.bias is None else module.bias.data.clone()
    is_narrow = not is_output and _NARROW * len(weight) < weight.shape[1]
    own = replace(placement, precision="none") if is_narrow else placement
    layer = packed(weight, bias, own, keeps_int8=is_output)
    vars(layer).update(weight=_stand_in(weight), bias=bias)
    return layer


def _stand_in(weight: Tensor) -> Tensor:
    """Models ask for a weight's type and device. One that uses its numbers fails the probe."""
    return torch.full((), torch.nan, device="cpu").expand(weight.shape)
