"""Attention with flash-attn 2, from the `flash` extra.

A causal pass, such as a prefill or a plain step, is one call of flash-attn. It takes no tree mask,
so for a tree it attends only to the committed text, while torch attends to the tree's slots. The
two outputs are then merged: if their softmaxes have the log-sum-exps a and b, the first output's
share of the whole is sigmoid(a - b).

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
    """Import flash-attn 2. flash-attn-4 has the same package name, but not the same functions."""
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
    """Attention over a cache with flash-attn, which leaves to torch what it cannot compute."""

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
        # flash-attn's window counts slots, while a tree's window must count positions. A tree's
        # merge also has no term for a sink.
        if shape.window is not None or shape.sinks is not None:
            return super().attend(layer, query, keys, values)
        return self._attend_from_tree(query, keys, values)

    def _attend_causally(
        self, shape: AttentionShape, query: Tensor, keys: Tensor, values: Tensor
    ) -> Tensor:
        """Attend from a chain of tokens. flash-attn aligns its mask with the end of each row."""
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
        # A sink is one more score in the softmax, so the keys keep only this share of the weight.
        share = (log_sums - shape.sinks.float()[:, None]).sigmoid()
        return (output * share[..., None]).to(query.dtype)

    def _attend_from_tree(self, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Attend to the committed text and to the tree's slots apart, and merge the outputs."""
        text_output, text_log_sums = self._flash(
            query, keys, values, cache_seqlens=self._text_lengths
        )
        tree_output, tree_log_sums = self._attend_to_scratch(query, keys, values)

        text_share = (text_log_sums - tree_log_sums).sigmoid()
        # An empty text must get no share, but flash-attn gives +inf as its log-sum-exp.
        text_share = text_share.where(self._text_lengths[:, None, None] > 0, 0.0)
        return tree_output.lerp(text_output.float(), text_share[..., None]).to(query.dtype)

    def _attend_to_scratch(
        self, query: Tensor, keys: Tensor, values: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Attend to the scratch slots alone, in float32. The results are shaped as `_flash`'s."""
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
        """Call flash-attn, whose tensors have their tokens before their heads.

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
        """The length [rows] of each row, with the tokens of this causal pass."""
        return self._text_lengths + self.layout.slots.shape[1]
