"""Wrap the Triton kernels as `ElementwiseOps` and as attention. This module imports Triton."""

from torch import Tensor

from eagle.backends.cuda.flash import FlashAttention
from eagle.backends.cuda.kernels import elementwise
from eagle.backends.cuda.kernels.attention import tree_attention
from eagle.nn.cache import CachedAttention
from eagle.nn.elementwise import ElementwiseOps

TRITON_OPS = ElementwiseOps(
    elementwise.rotate, elementwise.gate, elementwise.add_and_norm, elementwise.cos_and_sin
)
# Triton's attention splits the keys among the GPU's cores, so that a few tokens keep them all busy.
# A pass with more tokens than this, such as a prefill, keeps them busy anyway, and uses torch or
# flash-attn instead.
_MAX_TOKENS = 128


class TritonAttention(CachedAttention):
    """Attention under a tree's mask, with a kernel that reads and writes the KV cache in place."""

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if query.shape[2] > _MAX_TOKENS:
            return super().__call__(layer, query, key, value)
        # Several layers share one tensor of the cache. Along its axis 1, this layer's keys are at
        # `key_index`, and its values come next.
        tensor, key_index = self.cache.place_of(layer)
        pages = tensor[:, key_index : key_index + 2]
        shape = self.cache.layers.shapes[layer]
        return tree_attention(
            query,
            key,
            value,
            pages,
            self.layout.table,
            self.layout.lengths,
            self.layout.mask,
            shape.window,
            shape.sinks,
        )


class TritonAndFlashAttention(TritonAttention, FlashAttention):
    """Uses Triton's attention for up to `_MAX_TOKENS` tokens, and flash-attn for longer passes."""
