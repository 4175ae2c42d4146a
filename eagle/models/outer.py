"""A target of which this process holds only the embeddings, the last norm and the output layer.

These are the model's outer tensors. A head can train and draft with them alone, while a server or
several ranks run the layers in between. Planning a training run needs no weights at all.
"""

import re
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from eagle.core.target import Cache, ForwardBatch, ForwardOutput
from eagle.errors import EagleError, require
from eagle.models.decoder import LoadedDecoder, OutputLayer
from eagle.models.files import TargetFiles
from eagle.models.hf.architecture import config_value, describe_files, empty_model, stated_rope
from eagle.models.placement import Placement
from eagle.models.stored import PromptOptions, StoredTarget
from eagle.models.target import GetDecoder
from eagle.nn.architecture import config_digest

_IN_A_LAYER = re.compile(r"\.\d+\.")
# A checkpoint may also hold an MTP head, or the encoders that read images and sound.
_IN_ANOTHER_MODEL = re.compile(r"(^|\.)(mtp|visual|vision\w*|audio\w*|multi_modal\w*)\.")
_LAST_NORM_NAMES = (
    "norm",
    "ln_f",
    "layer_norm",
    "final_layernorm",
    "final_layer_norm",
    "final_norm",
)


def is_outer(name: str) -> bool:
    """Return whether a checkpoint's tensor belongs to the text model, but to none of its layers."""
    return not (_IN_A_LAYER.search(name) or _IN_ANOTHER_MODEL.search(name))


class OuterTarget(StoredTarget):
    """A causal model whose layers are never loaded here, and whose files may be incomplete."""

    advice_without_layers = "if a head's config leaves its taps open, give --taps"

    def __init__(self, files: TargetFiles, prompt_options: PromptOptions) -> None:
        require(not files.lora, f"{files.name} is an adapter; merge it into its base model first")
        super().__init__(files, describe_files(files), prompt_options)
        self.model = empty_model(files)  # transformers' modules, without any weights.

        shard_exists = files.shards_on_disk()
        self.has_weights = any(shard_exists)
        # `is_whole` is true if the local files hold the whole model, including its layers.
        self.is_whole = (
            self.has_weights
            and all(shard_exists)
            and any(_IN_A_LAYER.search(name) for name in files.checkpoint.shapes)
        )

    def load(self, placement: Placement) -> LoadedDecoder:
        return _OuterDecoder(self, placement)

    @property
    def weights_folder(self) -> Path | None:
        return self.files.weights_folder if self.has_weights else None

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
        stated = self.files.transformers_config().dtype
        return torch.bfloat16 if stated is None else stated

    @property
    def rope_parameters(self) -> dict[str, Any]:
        rope = stated_rope(self.files)
        return rope if rope else super().rope_parameters

    def embeddings(self, get_decoder: GetDecoder) -> Tensor:
        module = self.model.get_input_embeddings()
        table = self._read(module, "weight")
        if self.shape.embedding_scale != 1:
            table = table.float() * self.shape.embedding_scale
        for norm in module.children():  # Some families normalize each embedding as they read it.
            table = self._with_weights(norm)(table.float())
        return table

    def output_layer(self, get_decoder: GetDecoder) -> OutputLayer:
        layer = self.model.get_output_embeddings()
        table = self.model.get_input_embeddings()
        is_tied = layer.weight is table.weight
        is_stored_as_table = is_tied and not self._stored_names(layer, "weight")
        weight = self._read(table if is_stored_as_table else layer, "weight")
        if self.shape.logit_factor != 1:
            weight = weight.float() * self.shape.logit_factor

        soft_cap = config_value(self.model.config.get_text_config(), "final_logit_softcapping")
        return OutputLayer(weight, self.output_bias(), soft_cap)

    def output_bias(self) -> Tensor | None:
        layer = self.model.get_output_embeddings()
        return None if layer.bias is None else self._read(layer, "bias")

    def features_of(self, states: Tensor) -> Tensor:
        """Turn a server's hidden states [tokens, taps, hidden] into features [tokens, width].

        vLLM gives the last state before the final norm, but a feature needs it after that norm.
        """
        last_state = self.last_norm(states[:, -1].float()).to(states.dtype)
        return torch.cat([states[:, :-1].flatten(1), last_state], 1)

    @cached_property
    def last_norm(self) -> nn.Module:
        """The norm after the last layer, as transformers' own module, in float32 on the CPU."""
        children = self.model.get_decoder().named_children()
        norms = {name: child for name, child in children if type(child).__name__.endswith("Norm")}
        if len(norms) > 1:
            # The other norms are applied to the embeddings. The modules' order does not show which
            # norm is the last, so it is picked by its name.
            norms = {name: norm for name, norm in norms.items() if name in _LAST_NORM_NAMES}
        require(len(norms) == 1, f"the last norm of {self.name} was not found")
        (norm,) = norms.values()
        return self._with_weights(norm)

    def _with_weights(self, module: nn.Module) -> nn.Module:
        """Fill one module of the empty model with its stored weights in float32, and return it."""
        weights = {name: self._read(module, name).float() for name in module.state_dict()}
        module.load_state_dict(weights, assign=True)
        return module.requires_grad_(False)

    def _read(self, module: nn.Module, attribute: str) -> Tensor:
        names = self._stored_names(module, attribute)
        require(
            len(names) == 1,
            f"{self.name} must hold its embeddings, its last norm and its output layer, and it has "
            f"{len(names)} tensors that fit the {attribute} of its {type(module).__name__}",
        )
        self.files.checkpoint.require_floating(names)
        return self.files.checkpoint.read(names[0])

    def _stored_names(self, module: nn.Module, attribute: str) -> list[str]:
        """Return the names of the stored outer tensors that could be this attribute of `module`.

        Only the shape and the end of the name are matched, because a checkpoint's names may have
        other prefixes than the model's. That happens in multimodal checkpoints.
        """
        path = next(path for path, candidate in self.model.named_modules() if candidate is module)
        module_name = path.rpartition(".")[2]
        ending = f".{module_name}.{attribute}"
        shape = getattr(module, attribute).shape
        return [
            name
            for name, stored_shape in self.files.checkpoint.shapes.items()
            if is_outer(name) and f".{name}".endswith(ending) and stored_shape == shape
        ]


class _OuterDecoder(LoadedDecoder):
    """A decoder with only what a head needs: the embeddings and the output layer."""

    # This is the most general kind of draft that the decoder can verify. "tree" rules out no
    # decoding method, so an attempt to decode reaches the error that says the layers are missing.
    supports = "tree"

    def __init__(self, target: OuterTarget, placement: Placement) -> None:
        super().__init__(target.name)
        self.device = placement.device
        self.vocab_size = target.vocab_size
        self._target = target
        self._placement = placement
        # An `OuterTarget` reads its tensors from its files, so it never calls `get_decoder`.
        self._embeddings = target.embeddings(get_decoder=lambda: self)

    def embed(self, tokens: Tensor) -> Tensor:
        return self._embeddings[tokens.cpu()].to(self.device, self._placement.dtype)

    def logits(self, features: Tensor) -> Tensor:
        return self._output_layer(features[..., -self._target.hidden_size :])

    @cached_property
    def _output_layer(self) -> nn.Module:
        """The output layer on the device. A head that has its own never causes it to be read."""
        weight = self._target.output_layer(get_decoder=lambda: self).weight
        return self._placement.pack(weight.to(self.device), bias=None)

    def new_cache(self, rows: int, tokens: int = 0) -> Cache:
        raise self._missing_layers()

    def forward(self, batch: ForwardBatch) -> ForwardOutput:
        raise self._missing_layers()

    def _missing_layers(self) -> EagleError:
        return EagleError(
            f"this step must run {self._target.name}, whose layers are not loaded here; "
            f"{self._target.advice_without_layers}"
        )
