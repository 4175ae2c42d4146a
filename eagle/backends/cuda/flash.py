"""Attention with flash-attn 2, from the `flash` extra.

A causal pass, such as a prefill or a step of plain decoding, is one call of flash-attn. A tree
needs more, because flash-attn takes no tree mask. flash-attn attends to the committed text, and
torch attends to the tree's nodes, which lie in the cache's *scratch slots* after that text. The two
outputs are then merged: if their softmaxes have the log-sum-exps a and b, the first output's share
of the whole is sigmoid(a - b).

flash-attn has no gradient for its log-sum-exp, so training uses flex attention instead.
"""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from eagle.core.tree_mask import TreeMask
from eagle.errors import EagleError, import_extra, require
from eagle.nn.cache import AttentionShape, CachedAttention, KVCache

MAX_HEAD_DIM = 256  # flash-attn 2 has no kernel for wider heads.
_OLDEST_VERSION = (2, 7)
_NO_WINDOW = (-1, -1)


def load_flash() -> Any:
    """Import and return flash-attn 2, or raise if it is missing or has another version.

    The version is checked because flash-attn-4 has the same package name, but other functions.
    """
    module = import_extra("flash_attn", "flash")
    version = getattr(module, "__version__", "none")
    major_and_minor = tuple(int(part) for part in version.split(".")[:2] if part.isdigit())
    require(
        _OLDEST_VERSION <= major_and_minor < (3,) and hasattr(module, "flash_attn_with_kvcache"),
        f"this needs flash-attn 2.7 or a later 2.x, and flash_attn's version is {version}",
    )
    return module


def has_flash() -> bool:
    """Return whether `load_flash` succeeds."""
    try:
        load_flash()
    except EagleError:
        return False
    return True


class FlashAttention(CachedAttention):
    """Attention over a KV cache with flash-attn. The cases that flash-attn lacks run in torch."""

    def __init__(self, cache: KVCache, mask: TreeMask) -> None:
        super().__init__(cache, mask)
        self._kernel = load_flash().flash_attn_with_kvcache
        self._mask = mask
        self._text_lengths = self.layout.lengths.int()

    def attend(self, layer: int, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        shape = self.cache.layers.shapes[layer]
        if shape.head_dim > MAX_HEAD_DIM:
            return super().attend(layer, query, keys, values)
        if self._mask.is_causal:
            return self._attend_causally(shape, query, keys, values)
        # Two kinds of layer leave trees to torch. flash-attn measures a sliding window in cache
        # slots, but in a tree a node's slot is not its position. And the merge in
        # `_attend_from_tree` has no term for an attention sink.
        if shape.window is not None or shape.sinks is not None:
            return super().attend(layer, query, keys, values)
        return self._attend_from_tree(query, keys, values)

    def _attend_causally(
        self, shape: AttentionShape, query: Tensor, keys: Tensor, values: Tensor
    ) -> Tensor:
        """Attend causally from new tokens, which are the last ones in each row of the cache."""
        output, log_sums = self._flash(
            query,
            keys,
            values,
            cache_seqlens=self._row_ends,
            causal=True,
            window_size=_NO_WINDOW if shape.window is None else (shape.window - 1, 0),
        )
        if shape.sinks is None:
            return output
        # An attention sink is one more score in the softmax. The real keys keep only `share` of the
        # weight.
        share = (log_sums - shape.sinks.float()[:, None]).sigmoid()
        return (output * share[..., None]).to(query.dtype)

    def _attend_from_tree(self, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Attend separately to the committed text and to the tree, and merge the two outputs."""
        text_output, text_log_sums = self._flash(
            query, keys, values, cache_seqlens=self._text_lengths
        )
        tree_output, tree_log_sums = self._attend_to_scratch(query, keys, values)

        text_share = (text_log_sums - tree_log_sums).sigmoid()
        # A row without committed text must give the text a share of 0. That needs a special case,
        # because flash-attn returns +inf as the log-sum-exp of no keys.
        text_share = text_share.where(self._text_lengths[:, None, None] > 0, 0.0)
        return tree_output.lerp(text_output.float(), text_share[..., None]).to(query.dtype)

    def _attend_to_scratch(
        self, query: Tensor, keys: Tensor, values: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Attend only to the tree's nodes, in float32. Return the same two tensors as `_flash`."""
        _, kv_heads, _, head_dim = keys.shape
        slots = self.layout.scratch[:, None, :, None].expand(-1, kv_heads, -1, head_dim)
        keys = keys.gather(2, slots).float()[:, :, None]
        values = values.gather(2, slots).float()[:, :, None]

        grouped_query = query.float().unflatten(1, (kv_heads, -1))
        scores = grouped_query @ keys.mT * head_dim**-0.5
        scores = scores.where(self._mask.visible[:, None, None], -torch.inf)
        output = scores.softmax(-1) @ values
        return output.flatten(1, 2), scores.logsumexp(-1).flatten(1, 2)

    def _flash(
        self, query: Tensor, keys: Tensor, values: Tensor, **options: Any
    ) -> tuple[Tensor, Tensor]:
        """Call flash-attn, and convert to and from its layout of [rows, tokens, heads, head_dim].

        Return the output [rows, heads, tokens, head_dim] and the log-sum-exps [rows, heads,
        tokens].
        """
        output, log_sums = self._kernel(
            query.transpose(1, 2),
            keys.transpose(1, 2),
            values.transpose(1, 2),
            return_softmax_lse=True,
            **options,
        )
        return output.transpose(1, 2), log_sums

    @cached_property
    def _row_ends(self) -> Tensor:
        """The length [rows] of each row, including the new tokens of this causal pass."""
        return self._text_lengths + self.layout.slots.shape[1]
