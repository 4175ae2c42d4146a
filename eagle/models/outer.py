"""A target of which this process holds only the embeddings, the last norm and the output layer.

A head can train between those while a server or several ranks run the layers. A plan needs no
weights at all.
"""

import re
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eagle.core.target import Decoder, ForwardBatch, ForwardOutput
from eagle.errors import EagleError, require
from eagle.models.files import TargetFiles
from eagle.models.hf.architecture import empty_model, global_value, own_rope, shape_of
from eagle.models.stored import StoredTarget, Templates
from eagle.models.target import Loaded, OutputLayer
from eagle.nn.architecture import config_digest
from eagle.nn.cache import CachedAttention
from eagle.nn.checkpoint import weight_files
from eagle.nn.elementwise import PLAIN_OPS
from eagle.nn.weights import Placement

_OF_A_LAYER = re.compile(r"\.\d+\.")
_OF_ANOTHER_MODEL = re.compile(r"(^|\.)(mtp|visual|vision\w*|audio\w*|multi_modal\w*)\.")
_LAST_NORMS = ("norm", "ln_f", "layer_norm", "final_layernorm", "final_layer_norm", "final_norm")


def is_outer(name: str) -> bool:
    return not (_OF_A_LAYER.search(name) or _OF_ANOTHER_MODEL.search(name))


class OuterTarget(StoredTarget):
    def __init__(self, files: TargetFiles, templates: Templates) -> None:
        require(not files.lora, f"{files.name} is an adapter; merge it into its base model first")
        super().__init__(files, shape_of(files), templates)
        self.model = empty_model(files)  # It has no weights.
        shards = weight_files(files.base)
        self.has_weights = any(each.exists() for each in shards)
        self.is_whole = (
            self.has_weights
            and all(each.exists() for each in shards)
            and any(map(_OF_A_LAYER.search, files.checkpoint.shapes))
        )

    def load(self, placement: Placement) -> Any:
        return _OuterDecoder(self, placement)

    @property
    def weights_folder(self) -> Path | None:  # type: ignore[override]
        return self.files.base if self.has_weights else None

    @cached_property
    def fingerprint(self) -> str:
        return self.files.fingerprint() if self.is_whole else ""

    @cached_property
    def identity(self) -> dict[str, str]:
        if self.has_weights:
            return super().identity
        return {"target_config": config_digest(self.files.config)}

    @property
    def stored_dtype(self) -> torch.dtype:
        if self.has_weights:
            return super().stored_dtype
        return self.files.transformers_config().dtype or torch.bfloat16

    @property
    def rope_parameters(self) -> dict[str, Any]:
        return own_rope(self.files) or self.shape.rope.parameters

    def embeddings(self, loaded: Loaded) -> Tensor:
        module = self.model.get_input_embeddings()
        table = self._read(module, "weight")
        if self.shape.embedding_scale != 1:
            table = table.float() * self.shape.embedding_scale
        for norm in module.children():  # Some families normalize each embedding as they read it.
            table = self._with_weights(norm)(table.float())
        return table

    def output_layer(self, loaded: Loaded) -> OutputLayer:
        layer, table = self.model.get_output_embeddings(), self.model.get_input_embeddings()
        is_tied = layer.weight is table.weight and not self._stored_names(layer, "weight")
        weight, factor = self._read(table if is_tied else layer, "weight"), self.shape.logit_factor
        return OutputLayer(
            weight if factor == 1 else weight.float() * factor,
            None if layer.bias is None else self._read(layer, "bias"),
            global_value(self.model.config.get_text_config(), "final_logit_softcapping"),
        )

    @cached_property
    def last_norm(self) -> nn.Module:
        """It is transformers' own module, in float32 on the CPU."""
        children = self.model.get_decoder().named_children()
        norms = {name: child for name, child in children if type(child).__name__.endswith("Norm")}
        if len(norms) > 1:  # Others belong to the embeddings, and may be defined before or after.
            norms = {name: norm for name, norm in norms.items() if name in _LAST_NORMS}
        require(len(norms) == 1, f"the last norm of {self.name} was not found")
        (norm,) = norms.values()
        return self._with_weights(norm)

    def _with_weights(self, module: nn.Module) -> nn.Module:
        weights = {name: self._read(module, name).float() for name in module.state_dict()}
        module.load_state_dict(weights, assign=True)
        return module.requires_grad_(False)

    def _stored_names(self, module: nn.Module, attribute: str) -> list[str]:
        """A checkpoint may have other prefixes than its model, as a multimodal one has."""
        path = next(path for path, each in self.model.named_modules() if each is module)
        ending, shape = f".{path.rpartition('.')[2]}.{attribute}", getattr(module, attribute).shape
        shapes = self.files.checkpoint.shapes
        return [
            n for n in filter(is_outer, shapes) if f".{n}".endswith(ending) and shapes[n] == shape
        ]

    def _read(self, module: nn.Module, attribute: str) -> Tensor:
        names = self._stored_names(module, attribute)
        require(
            len(names) == 1,
            f"{self.name} must hold its embeddings, its last norm and its output layer, and it has "
            f"{len(names)} tensors that fit the {attribute} of its {type(module).__name__}",
        )
        self.files.checkpoint.require_floating(names)
        return self.files.checkpoint.read(names[0])


class _OuterDecoder(Decoder):
    """It has what a head needs in order to draft. Its weights stay on the CPU."""

    supports, ops, attention = "tree", PLAIN_OPS, CachedAttention

    def __init__(self, target: OuterTarget, placement: Placement) -> None:
        self._target, self._dtype = target, placement.dtype
        self.device, self.vocab_size = placement.device, target.shape.vocab_size
        self._table = target.embeddings(lambda: self)
        self._output = target.output_layer(lambda: self).weight

    def forward(self, batch: ForwardBatch) -> ForwardOutput:
        raise EagleError(f"the layers of {self._target.name} are not loaded in this process")

    def embed(self, tokens: Tensor) -> Tensor:
        return self._table[tokens.cpu()].to(self.device, self._dtype)

    def logits(self, features: Tensor) -> Tensor:
        return F.linear(features[..., -self._output.shape[1] :], self._output.to(features))

    def _refuse(self, *arguments: Any, **options: Any) -> Any:
        raise EagleError(
            f"this step must run {self._target.name}, whose layers are not loaded here; if a "
            "head's config leaves its taps open, give --taps"
        )

    new_cache = prefill = verify = _refuse
