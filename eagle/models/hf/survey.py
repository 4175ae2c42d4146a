"""Learn what a transformers model's layers do, by watching one token pass through it.

A config cannot be trusted for this. It may hold a `sliding_window` that no layer applies, and each
family spells its sizes differently. So the model runs with a `Survey` in place of its attention and
its recurrent functions. The survey records the shapes of their arguments. It also records the rule
of each mask that the model asks transformers to make. A rule is a function that says whether a
query's position may see a key's. Calling it reveals a window of any length without running a text
of that length.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from eagle.errors import Unsupported, require, some_of
from eagle.nn.cache import AttentionLayers, AttentionShape
from eagle.nn.recurrent import ConvolutionShape, ScanShape
from eagle.nn.state_cache import RecurrentLayers

# These types of layer cache only keys and values. Any other type either caches more, or attends to
# only a selection of its keys.
ATTENTION_LAYER_TYPES = ("full_attention", "sliding_attention", "chunked_attention")
_FAR_POSITION = 2**20  # A mask's rule is also tried this far into a text.
_NEAR_DISTANCES = range(-2, 64)  # A negative distance is a key that comes after its query.
# These are the extra tensors that a layer may pass to attention. Our attention applies `s_aux`,
# which holds the attention sinks, and it does not need `position_ids`. Any other tensor might
# change the result, so it is refused.
_KNOWN_TENSORS = ("s_aux", "position_ids")


def layer_types_of(config: Any) -> Sequence[str]:
    """Return the type of each layer, or nothing if the config does not list them."""
    layer_types = getattr(config, "layer_types", None)
    return () if layer_types is None else layer_types


def require_layer_types(config: Any, allowed: Collection[str]) -> None:
    """Raise `Unsupported` if a config lists a type of layer that is not `allowed`."""
    layer_types = set(layer_types_of(config))
    # GPT-Neo lists its layer types in `attention_layers`. Its "local" layers apply their window by
    # a key's index in the cache, which in a tree is not the key's position.
    if "local" in getattr(config, "attention_layers", ()):
        layer_types.add("local")
    unknown = layer_types.difference(allowed)
    require(not unknown, f"it has {some_of(unknown)} layers", Unsupported)


@dataclass(frozen=True, eq=False)
class SurveyedMask:
    """A mask that the model asked for, with the rule from which transformers made it."""

    tensor: Tensor
    rule: Callable[..., Tensor]  # The rule takes a row, a head, a query's position and a key's.
    stated_window: int | None  # The length of a window or of a chunk, as the model stated it.

    def window(self) -> int | None:
        """Return the mask's sliding window, or None if a token sees the whole text before it.

        The result is `stated_window`. This method checks that `rule` really applies that window,
        and raises `Unsupported` for any other rule.
        """
        # The rule is tried at the window's edge. Without a window, a very long distance is tried.
        edge = self.stated_window if self.stated_window else 2 * _FAR_POSITION
        # At the last position of a chunk, chunked attention sees the same keys as a sliding window.
        # Testing two neighbouring positions tells them apart.
        queries = torch.tensor([[edge], [_FAR_POSITION], [_FAR_POSITION + 1]])
        distances = torch.tensor([*_NEAR_DISTANCES, edge - 1, edge, edge + 1, _FAR_POSITION])
        keys = (queries - distances).clamp(min=0)

        in_window = keys <= queries
        if self.stated_window:
            in_window &= queries - keys < self.stated_window

        # A model without weights has no device on which the rule could be computed.
        device = "cpu" if self.tensor.is_meta else self.tensor.device
        zero = torch.tensor(0, device=device)  # The rule is asked about the first row and head.
        visible = self.rule(zero, zero, queries.to(device), keys.to(device))
        require(
            torch.equal(visible.cpu().expand_as(keys), in_window),
            "some of its layers attend in chunks, or by another rule than a sliding window",
            Unsupported,
        )
        return self.stated_window


@dataclass(frozen=True, eq=False)
class SurveyedAttention:
    """One layer's call of transformers' attention interface."""

    module: Any
    key: Tensor
    value: Tensor
    mask: Tensor | None
    options: dict[str, Any]


class Survey:
    """Stands in for a model's attention and recurrent functions, and records their calls."""

    def __init__(self) -> None:
        self.masks: list[SurveyedMask] = []
        self.attentions: list[SurveyedAttention] = []
        self._convolutions: list[ConvolutionShape] = []
        self._scans: list[ScanShape] = []

    def convolve(self, layer: int, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        self._convolutions.append(ConvolutionShape(*weight.shape))
        return inputs

    def scan(self, layer: int, query: Tensor, key: Tensor, value: Tensor, *unused: Any) -> Tensor:
        _, _, key_heads, key_dim = key.shape
        _, _, heads, value_dim = value.shape
        self._scans.append(ScanShape(heads, key_heads, key_dim, value_dim))
        return value

    def mask_of(self, attention: SurveyedAttention) -> SurveyedMask | None:
        """Return the recorded mask that a layer passed to attention.

        Return None if the layer passed no mask, or one that the model made or changed by itself.
        """
        return next((mask for mask in self.masks if mask.tensor is attention.mask), None)

    def attention_layers(self) -> AttentionLayers:
        """Describe the attention layers. Raise `Unsupported` if our attention cannot run one."""
        return AttentionLayers([self._shape_of(attention) for attention in self.attentions])

    def recurrent_layers(self) -> RecurrentLayers:
        """Describe the recurrent layers.

        They are convolutions and scans, which are delta rule or Mamba2 layers. Raise `Unsupported`
        unless all the convolutions have the same size, and all the scans have the same size.
        """
        is_uniform = len(set(self._convolutions)) <= 1 and len(set(self._scans)) <= 1
        require(is_uniform, "its recurrent layers differ in size", Unsupported)
        layers = RecurrentLayers(convolutions=len(self._convolutions), scans=len(self._scans))
        if self._convolutions:
            layers = layers._replace(convolution=self._convolutions[0])
        if self._scans:
            layers = layers._replace(scan=self._scans[0])
        return layers

    def _shape_of(self, attention: SurveyedAttention) -> AttentionShape:
        """Describe one layer. Raise `Unsupported` if it needs something our attention lacks."""
        key = attention.key
        options = attention.options
        require(not options.get("softcap"), "it caps its attention's scores", Unsupported)
        require(
            key.shape == attention.value.shape, "its keys and values differ in size", Unsupported
        )
        tensors = {name for name, value in options.items() if isinstance(value, Tensor)}
        unknown = tensors.difference(_KNOWN_TENSORS)
        require(not unknown, f"its attention also takes {some_of(unknown)}", Unsupported)
        mask = self.mask_of(attention)
        require(mask or attention.mask is None, "it makes its own attention mask", Unsupported)

        # A layer that shares an earlier layer's keys passes the very same tensor.
        owner = next(earlier for earlier in self.attentions if earlier.key is key)
        reused_layer_index = None if owner is attention else self.attentions.index(owner)
        return AttentionShape(
            kv_heads=key.shape[1],
            head_dim=key.shape[3],
            window=mask.window() if mask else None,
            sinks=options.get("s_aux"),  # This is transformers' name for the attention sinks.
            reads=reused_layer_index,
        )
