"""A block head's decoder layer, which is Qwen3's with one difference.

Its keys and values can be computed without its queries. The tokens of the text need only keys and
values, because all queries come from the *block*: the root's token and the mask tokens after it.
"""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn

from eagle.nn.architecture import Architecture
from eagle.nn.elementwise import PLAIN_OPS
from eagle.nn.layer import Attend, GatedMlp
from eagle.nn.linear import FusedLinear
from eagle.nn.ranges import KeysAndValues
from eagle.nn.rope import Rotation

Sublayer = Callable[[Tensor], Tensor]
"""A layer's attention or its MLP, as a function of the normalized hidden states."""


class BlockAttention(nn.Module):
    """The attention of layer `index`, with normalized queries and keys."""

    ops = PLAIN_OPS  # A back end may replace these elementwise operations with faster kernels.

    def __init__(self, shape: Architecture, index: int) -> None:
        super().__init__()
        self.index = index
        self.head_dim = shape.head_dim

        query_width = shape.heads * shape.head_dim
        key_width = shape.kv_heads * shape.head_dim
        self.q_proj = nn.Linear(shape.hidden_size, query_width, bias=shape.qkv_bias)
        self.kv_proj = FusedLinear(
            shape.hidden_size, {"k_proj": key_width, "v_proj": key_width}, bias=shape.qkv_bias
        )
        self.o_proj = nn.Linear(query_width, shape.hidden_size, bias=shape.output_bias)
        self.q_norm = nn.RMSNorm(shape.head_dim, shape.norm_eps)
        self.k_norm = nn.RMSNorm(shape.head_dim, shape.norm_eps)

    def keys_and_values(self, hidden: Tensor, rotation: Rotation) -> KeysAndValues:
        """Return the rotated keys and the values, each [rows, kv_heads, tokens, head_dim]."""
        key, value = self._split_heads(self.kv_proj(hidden)).chunk(2, 1)
        rotated_key = self.ops.rotate(self.k_norm(key), rotation.cos, rotation.sin)
        return rotated_key, value

    def forward(self, hidden: Tensor, rotation: Rotation, attend: Attend) -> Tensor:
        query = self.q_norm(self._split_heads(self.q_proj(hidden)))
        query = self.ops.rotate(query, rotation.cos, rotation.sin)
        key, value = self.keys_and_values(hidden, rotation)

        attended = attend(self.index, query, key, value)
        return self.o_proj(attended.transpose(1, 2).flatten(2))

    def _split_heads(self, projected: Tensor) -> Tensor:
        """Reshape [rows, tokens, heads * head_dim] to [rows, heads, tokens, head_dim]."""
        return projected.unflatten(2, (-1, self.head_dim)).transpose(1, 2)


class BlockLayer(nn.Module):
    """A pre-norm decoder layer that runs on the tokens of one or more blocks."""

    def __init__(self, shape: Architecture, index: int) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(shape.hidden_size, shape.norm_eps)
        self.self_attn = BlockAttention(shape, index)
        self.post_attention_layernorm = nn.RMSNorm(shape.hidden_size, shape.norm_eps)
        self.mlp = GatedMlp(shape)
        # These two wrappers just call their sublayer. DFlash 2 replaces them with wrappers that add
        # a convolution before and after it.
        self.attention_conv: Callable[[Tensor, Sublayer], Tensor] = _without_convolution
        self.mlp_conv: Callable[[Tensor, Sublayer], Tensor] = _without_convolution

    def forward(self, hidden: Tensor, rotation: Rotation, attend: Attend) -> Tensor:
        attention = partial(self.self_attn, rotation=rotation, attend=attend)
        hidden = hidden + self.attention_conv(self.input_layernorm(hidden), attention)
        return hidden + self.mlp_conv(self.post_attention_layernorm(hidden), self.mlp)


def _without_convolution(hidden: Tensor, sublayer: Sublayer) -> Tensor:
    return sublayer(hidden)
