"""The Triton kernels, behind the interfaces of the plain layers. Importing this imports Triton."""

from torch import Tensor

from eagle.backends.cuda.flash import FlashAttention
from eagle.backends.cuda.kernels import elementwise
from eagle.backends.cuda.kernels.attention import tree_attention
from eagle.nn.cache import CachedAttention
from eagle.nn.elementwise import ElementwiseOps

TRITON_OPS = ElementwiseOps(
    elementwise.rotate, elementwise.gate, elementwise.add_and_norm, elementwise.cos_and_sin
)
_MOST_TOKENS = 128  # More tokens, as in a prefill, fill the GPU without splitting the keys.


class TritonAttention(CachedAttention):
    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if query.shape[2] > _MOST_TOKENS:
            return super().__call__(layer, query, key, value)
        layout, (tensor, plane) = self.layout, self.cache.place_of(layer)
        pages, shape = tensor[:, plane : plane + 2], self.cache.layers.shapes[layer]
        return tree_attention(
            query,
            key,
            value,
            pages,
            layout.table,
            layout.lengths,
            layout.mask,
            shape.window,
            shape.sinks,
        )


class TritonAndFlashAttention(TritonAttention, FlashAttention):
    """The passes that have too many tokens for Triton's kernel go to flash-attn, not to torch."""
