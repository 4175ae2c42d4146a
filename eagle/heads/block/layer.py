"""A block head's layer. It is Qwen3's, but it also makes keys and values from the context."""

from collections.abc import Callable

from torch import Tensor, nn

from eagle.nn.architecture import Architecture
from eagle.nn.elementwise import PLAIN_OPS
from eagle.nn.layer import Attend, GatedMlp
from eagle.nn.linear import FusedLinear
from eagle.nn.ranges import KeysAndValues
from eagle.nn.rope import Rotation

Sublayer = Callable[[Tensor], Tensor]


class BlockAttention(nn.Module):
    ops = PLAIN_OPS

    def __init__(self, shape: Architecture, index: int) -> None:
        super().__init__()
        self.index, self.head_dim = index, shape.head_dim
        query, key = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
        self.q_proj = nn.Linear(shape.hidden_size, query, bias=shape.qkv_bias)
        parts = {"k_proj": key, "v_proj": key}
        self.kv_proj = FusedLinear(shape.hidden_size, parts, bias=shape.qkv_bias)
        self.o_proj = nn.Linear(query, shape.hidden_size, bias=shape.output_bias)
        self.q_norm = nn.RMSNorm(shape.head_dim, shape.norm_eps)
        self.k_norm = nn.RMSNorm(shape.head_dim, shape.norm_eps)

    def keys_and_values(self, hidden: Tensor, rotation: Rotation) -> KeysAndValues:
        key, value = self._heads(self.kv_proj(hidden)).chunk(2, 1)
        return self.ops.rotate(self.k_norm(key), rotation.cos, rotation.sin), value

    def forward(self, hidden: Tensor, rotation: Rotation, attend: Attend) -> Tensor:
        query = self.q_norm(self._heads(self.q_proj(hidden)))
        query = self.ops.rotate(query, rotation.cos, rotation.sin)
        mixed = attend(self.index, query, *self.keys_and_values(hidden, rotation))
        return self.o_proj(mixed.transpose(1, 2).flatten(2))

    def _heads(self, projected: Tensor) -> Tensor:
        return projected.unflatten(2, (-1, self.head_dim)).transpose(1, 2)


class BlockLayer(nn.Module):
    def __init__(self, shape: Architecture, index: int) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(shape.hidden_size, shape.norm_eps)
        self.self_attn = BlockAttention(shape, index)
        self.post_attention_layernorm = nn.RMSNorm(shape.hidden_size, shape.norm_eps)
        self.mlp = GatedMlp(shape)
        # DFlash 2 puts a convolution around each of the two sublayers.
        self.attention_conv: Callable[[Tensor, Sublayer], Tensor] = _directly
        self.mlp_conv: Callable[[Tensor, Sublayer], Tensor] = _directly

    def forward(self, hidden: Tensor, rotation: Rotation, attend: Attend) -> Tensor:
        normed = self.input_layernorm(hidden)
        hidden = hidden + self.attention_conv(normed, lambda x: self.self_attn(x, rotation, attend))
        return hidden + self.mlp_conv(self.post_attention_layernorm(hidden), self.mlp)


def _directly(hidden: Tensor, sublayer: Sublayer) -> Tensor:
    return sublayer(hidden)
