"""Gemma 4's layer, as DeepSpec's heads for that family have it.

Each sublayer has a norm after it too. The values are normalized, may share the keys' projection,
and the attention scores are not scaled down.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eagle.nn.architecture import Architecture
from eagle.nn.elementwise import PLAIN_OPS
from eagle.nn.layer import Attend, GatedMlp
from eagle.nn.rope import Rotation


class _Attention(nn.Module):
    ops = PLAIN_OPS

    def __init__(self, shape: Architecture, index: int, in_features: int) -> None:
        super().__init__()
        self.index, self.head_dim, self._eps = index, shape.head_dim, shape.norm_eps
        query, key = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
        self.q_proj = nn.Linear(in_features, query, bias=shape.qkv_bias)
        self.k_proj = nn.Linear(in_features, key, bias=shape.qkv_bias)
        self.v_proj = None if shape.keys_are_values else nn.Linear(in_features, key, shape.qkv_bias)
        self.o_proj = nn.Linear(query, shape.hidden_size, bias=shape.output_bias)
        self.q_norm = nn.RMSNorm(shape.head_dim, shape.norm_eps)
        self.k_norm = nn.RMSNorm(shape.head_dim, shape.norm_eps)

    def keys_and_values(self, hidden: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor]:
        key = self._heads(self.k_proj(hidden))
        value = self._heads(self.v_proj(hidden)) if self.v_proj else key
        turned = self.ops.rotate(self.k_norm(key), rotation.cos, rotation.sin)
        return turned, F.rms_norm(value, (self.head_dim,), eps=self._eps)

    def forward(self, hidden: Tensor, rotation: Rotation, attend: Attend) -> Tensor:
        # `attend` divides the scores by the root of head_dim, and this factor undoes that.
        query = self.q_norm(self._heads(self.q_proj(hidden))) * self.head_dim**0.5
        query = self.ops.rotate(query, rotation.cos, rotation.sin)
        mixed = attend(self.index, query, *self.keys_and_values(hidden, rotation))
        return self.o_proj(mixed.transpose(1, 2).flatten(2))

    def _heads(self, projected: Tensor) -> Tensor:
        return projected.unflatten(2, (-1, self.head_dim)).transpose(1, 2)


class _Mlp(GatedMlp):
    def forward(self, hidden: Tensor) -> Tensor:
        gate, up = self.gate_up_proj(hidden).chunk(2, -1)
        return self.down_proj(F.gelu(gate, approximate="tanh") * up)


class _Layer(nn.Module):
    def __init__(self, shape: Architecture, index: int, in_features: int) -> None:
        super().__init__()
        self.self_attn, self.mlp = _Attention(shape, index, in_features), _Mlp(shape)
        self.input_layernorm = nn.RMSNorm(shape.hidden_size, shape.norm_eps)
        self.post_attention_layernorm = nn.RMSNorm(shape.hidden_size, shape.norm_eps)
        self.pre_feedforward_layernorm = nn.RMSNorm(shape.hidden_size, shape.norm_eps)
        self.post_feedforward_layernorm = nn.RMSNorm(shape.hidden_size, shape.norm_eps)
        self.layer_scalar = nn.Buffer(torch.ones(1))

    def _after_attention(self, hidden: Tensor, update: Tensor) -> Tensor:
        hidden = hidden + self.post_attention_layernorm(update)
        update = self.mlp(self.pre_feedforward_layernorm(hidden))
        return (hidden + self.post_feedforward_layernorm(update)) * self.layer_scalar


class Gemma4BlockLayer(_Layer):
    def __init__(self, shape: Architecture, index: int) -> None:
        super().__init__(shape, index, shape.hidden_size)

    def forward(self, hidden: Tensor, rotation: Rotation, attend: Attend) -> Tensor:
        update = self.self_attn(self.input_layernorm(hidden), rotation, attend)
        return self._after_attention(hidden, update)


class Gemma4FusionLayer(_Layer):
    """EAGLE-3's layer, whose attention reads the embedding and the state side by side."""

    def __init__(self, shape: Architecture) -> None:
        super().__init__(shape, 0, 2 * shape.hidden_size)
        self.hidden_norm = nn.RMSNorm(shape.hidden_size, shape.norm_eps)

    def forward(
        self, embeddings: Tensor, state: Tensor, rotation: Rotation, attend: Attend
    ) -> Tensor:
        both = torch.cat([self.input_layernorm(embeddings), self.hidden_norm(state)], -1)
        return self._after_attention(state, self.self_attn(both, rotation, attend))
