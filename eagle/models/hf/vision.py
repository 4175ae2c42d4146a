"""Encode an image with a transformers model's vision encoder, and give it to the text layers.

transformers' own `forward` puts an image's embeddings in the place of its placeholders, if it is
given them as `mm_encoder_outputs`. So a family that adds only embeddings needs no code here. Three
things go beyond that:

- Qwen's vision models place an image's tokens on three position axes (M-RoPE). The image then takes
  fewer positions than it has tokens, which shifts all the text after it.
- Qwen3-VL adds further features of the image to the outputs of its first layers (DeepStack).
- In Gemma, the tokens of an image attend to each other in both directions.
"""

import copy
import inspect
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from eagle.errors import require
from eagle.nn.cache import AttentionLayers
from eagle.text.prompt_images import PromptImage

# The tests compare these families with transformers. Any other is compared at its first image.
_TESTED_FAMILIES = (
    "gemma3",
    "gemma4",
    "idefics3",
    "llava",
    "qwen2_5_vl",
    "qwen3_5",
    "qwen3_vl",
)


def takes_encoded_images(model: Any) -> bool:
    """Say whether a model has a vision encoder whose output can be passed to its `forward`."""
    arguments = inspect.signature(model.forward).parameters
    return hasattr(model.base_model, "get_image_features") and "mm_encoder_outputs" in arguments


def has_position_axes(model: Any) -> bool:
    """Say whether a model places an image's tokens on three position axes."""
    return hasattr(model.base_model, "get_rope_index")


def encoder_modules(model: Any) -> set[nn.Module]:
    """Return the modules outside a multimodal model's text model, such as its vision encoder."""
    if not takes_encoded_images(model):
        return set()
    text_modules = {*model.get_decoder().modules(), model.get_output_embeddings()}
    return set(model.modules()) - text_modules


class Vision:
    """The parts of one loaded model that concern images."""

    def __init__(self, model: Any, layers: AttentionLayers) -> None:
        self.model = model
        self.is_checked = model.config.model_type in _TESTED_FAMILIES
        """Whether the family is known to give transformers' logits after an image."""
        self.bidirectional_layers = _bidirectional_layers(model.config, layers)
        """The attention layers in which a run of placeholders sees itself in both directions."""

    def encode(self, inputs: Any, name: str) -> Any:
        """Run the vision encoder on the processor's `inputs` for the image called `name`."""
        encode = self.model.base_model.get_image_features
        wanted = inspect.signature(encode).parameters
        tensors = on_device_of(self.model, {key: inputs[key] for key in wanted if key in inputs})
        features = encode(**tensors, return_dict=True)
        require(
            _as_matrix(features.pooler_output).isfinite().all(),
            f"the vision encoder's output for {name} is not finite; try --dtype bfloat16 or "
            "--kernels plain",
        )
        return features

    def positions(self, image: PromptImage) -> Tensor:
        """Return the positions [..., 1, tokens] of an image's span, counted from its start.

        A model with three position axes gets a leading axis of length 3.
        """
        if not has_position_axes(self.model):
            return torch.arange(len(image.tokens), device="cpu")[None]
        ids = torch.tensor([image.tokens], device="cpu")
        positions, _shift = self.model.base_model.get_rope_index(
            input_ids=ids,
            mm_token_type_ids=(ids == image.placeholder).int(),
            image_grid_thw=torch.tensor([image.grid], device="cpu"),
        )
        return positions

    def shift_after(self, image: PromptImage) -> int:
        """Return what an image adds to each later token's position. It is 0 or negative."""
        return int(self.positions(image).max()) + 1 - len(image.tokens)

    @contextmanager
    def recording_taps(self, features: Any, taps: Sequence[int]) -> Iterator[dict[int, Tensor]]:
        """Record the inputs of the layers in `taps`, if the image's `features` change them.

        transformers reports a layer's output before DeepStack adds to it, but a tap is what the
        next layer reads. For other models the result stays empty.
        """
        layer_inputs: dict[int, Tensor] = {}

        def record(tap: int, _layer: nn.Module, arguments: tuple[Tensor, ...]) -> None:
            layer_inputs[tap] = arguments[0]

        with ExitStack() as hooks:
            if getattr(features, "deepstack_features", None):
                layers = self.model.get_decoder().layers
                for tap in taps:
                    hooks.enter_context(layers[tap].register_forward_pre_hook(partial(record, tap)))
            yield layer_inputs


def on_device_of(model: Any, inputs: Any) -> dict[str, Tensor]:
    """Return the tensors among a processor's `inputs`, on a model's device and in its type."""
    tensors = {}
    for key, value in inputs.items():
        if isinstance(value, Tensor):
            dtype = model.dtype if value.is_floating_point() else value.dtype
            tensors[key] = value.to(model.device, dtype)
    return tensors


def part_of(features: Any, placeholders: slice) -> Any:
    """Return an encoder's output for only some of an image's placeholders."""
    part = copy.copy(features)
    part.pooler_output = _rows_of(features.pooler_output, placeholders)
    if getattr(features, "deepstack_features", None):
        levels = features.deepstack_features
        part.deepstack_features = [_rows_of(level, placeholders) for level in levels]
    return part


def _rows_of(embeddings: Tensor | Sequence[Tensor], rows: slice) -> Tensor | list[Tensor]:
    """Select some embeddings, and keep the form that the family uses: a tensor or a list."""
    selected = _as_matrix(embeddings)[rows]
    return selected[None] if isinstance(embeddings, Tensor) else [selected]


def _as_matrix(embeddings: Tensor | Sequence[Tensor]) -> Tensor:
    """Return an image's embeddings as [placeholders, width]."""
    parts = [embeddings] if isinstance(embeddings, Tensor) else embeddings
    return torch.cat([part.flatten(0, -2) for part in parts])


def _bidirectional_layers(config: Any, layers: AttentionLayers) -> frozenset[int]:
    if config.model_type == "gemma3":
        return frozenset(range(len(layers.shapes)))
    if getattr(config.get_text_config(), "use_bidirectional_attention", None) == "vision":
        # This is Gemma 4, whose full-attention layers stay causal.
        return frozenset(index for index, shape in enumerate(layers.shapes) if shape.window)
    return frozenset()
