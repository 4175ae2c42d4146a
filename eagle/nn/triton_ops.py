"""The Triton kernels, behind the interfaces of the plain layers. Importing this imports Triton."""

from torch import Tensor

from eagle.kernels.gpu import elementwise
from eagle.kernels.gpu.attention import tree_attention
from eagle.nn.cache import CachedAttention
from eagle.nn.elementwise import ElementwiseOps

TRITON_OPS = ElementwiseOps(elementwise.rotate, elementwise.gate, elementwise.add_and_norm)
_MOST_TOKENS = 128  # More tokens, as in a prefill, fill the GPU without splitting the keys.


class TritonAttention(CachedAttention):
    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if self.windows[layer] is not None or query.shape[2] > _MOST_TOKENS:
            return super().__call__(layer, query, key, value)
        layout, visible = self.layout, self.layout.mask.visible
        cache = self.tensor[:, 2 * layer : 2 * layer + 2]
        return tree_attention(query, key, value, cache, layout.table, layout.lengths, visible)
