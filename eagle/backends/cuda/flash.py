"""Attention with flash-attn 2, from the `flash` extra.

A causal pass, such as a prefill or a plain step, is one call. flash-attn takes no tree mask, so for
a tree it attends only to the committed tokens. torch attends to the tree's slots, and the two
results are merged by their log-sum-exps. flash-attn has no gradient for that sum, so training uses
flex attention.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from eagle.core.tree_mask import TreeMask
from eagle.errors import EagleError, import_extra, require
from eagle.nn.cache import AttentionShape, CachedAttention, KVCache

Causal = Callable[[Tensor, Tensor, Tensor], Tensor]  # All are [rows, heads, tokens, head_dim].
HALF_TYPES = (torch.float16, torch.bfloat16)
WIDEST_HEAD = 256  # flash-attn 2 has no kernel for a larger head_dim.
_OLDEST = (2, 7)


def load_flash() -> Any:
    """Import flash-attn 2. flash-attn-4 has the same package name, but not these functions."""
    module = import_extra("flash_attn", "flash")
    version = getattr(module, "__version__", "none")
    numbers = tuple(int(part) for part in version.split(".")[:2] if part.isdigit())
    require(
        _OLDEST <= numbers < (3,) and hasattr(module, "flash_attn_with_kvcache"),
        f"this needs flash-attn 2.7 or a later 2.x, and flash_attn's version is {version}",
    )
    return module


def has_flash() -> bool:
    try:
        return bool(load_flash())
    except EagleError:
        return False


class FlashAttention(CachedAttention):
    def __init__(self, cache: KVCache, mask: TreeMask) -> None:
        super().__init__(cache, mask)
        self._kernel = load_flash().flash_attn_with_kvcache
        self._mask = mask
        self._prefix = self.layout.lengths.int()

    def attend(self, layer: int, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        shape = self.cache.layers.shapes[layer]
        if shape.head_dim > WIDEST_HEAD:
            return super().attend(layer, query, keys, values)
        if self._mask.is_causal:
            return self._attend_causally(shape, query, keys, values)
        # flash-attn's window counts slots, but a tree needs positions.
        if shape.window is not None or shape.sinks is not None:
            return super().attend(layer, query, keys, values)
        inputs = [tensor.transpose(1, 2) for tensor in (query, keys, values)]
        far, far_sum = self._kernel(*inputs, cache_seqlens=self._prefix, return_softmax_lse=True)
        near, near_sum = self._within_the_block(query, keys, values)
        # An empty prefix is handled apart, because flash-attn gives +inf as its log-sum-exp.
        share = (far_sum - near_sum).sigmoid().where(self._prefix[:, None, None] > 0, 0.0)
        return near.lerp(far.transpose(1, 2).float(), share[..., None]).to(query.dtype)

    def _attend_causally(
        self, shape: AttentionShape, query: Tensor, keys: Tensor, values: Tensor
    ) -> Tensor:
        """flash-attn aligns its causal mask, and its window, with the end of each row."""
        mixed, log_sums = self._kernel(
            *(tensor.transpose(1, 2) for tensor in (query, keys, values)),
            cache_seqlens=self._ends,
            causal=True,
            window_size=(-1, -1) if shape.window is None else (shape.window - 1, 0),
            return_softmax_lse=True,
        )
        mixed = mixed.transpose(1, 2)
        if shape.sinks is None:
            return mixed
        # A sink is one more score in the softmax, so the keys keep only this share of the weight.
        share = (log_sums - shape.sinks.float()[:, None]).sigmoid()
        return (mixed * share[..., None]).to(query.dtype)

    @cached_property
    def _ends(self) -> Tensor:
        return self._prefix + self.layout.slots.shape[1]

    def _within_the_block(
        self, query: Tensor, keys: Tensor, values: Tensor
    ) -> tuple[Tensor, Tensor]:
        _, kv_heads, _, size = keys.shape
        places = self.layout.scratch[:, None, :, None].expand(-1, kv_heads, -1, size)
        keys, values = (each.gather(2, places).float()[:, :, None] for each in (keys, values))
        scores = query.float().unflatten(1, (kv_heads, -1)) @ keys.mT * size**-0.5
        scores = scores.where(self._mask.visible[:, None, None], -torch.inf)
        return (scores.softmax(-1) @ values).flatten(1, 2), scores.logsumexp(-1).flatten(1, 2)


def torch_causal(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
