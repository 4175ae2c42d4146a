"""Gemma 4's decoder layer, as used in the Gemma 4 heads of DeepSeek's DeepSpec project.

It differs from a Llama layer in these ways:

- Attention and the MLP each have a norm after them, as well as before.
- Queries, keys and values are normalized, and the values may share the keys' projection.
- The attention scores are not divided by the root of head_dim.
- The MLP's gate is a GELU, and the layer's output is multiplied by a stored scalar.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eagle.nn.architecture import Architecture
from eagle.nn.elementwise import PLAIN_OPS
from eagle.nn.layer import Attend, GatedMlp
from eagle.nn.rope import Rotation


class _Gemma4Attention(nn.Module):
    """The attention of layer `index`, whose input has `in_features` channels."""

    ops = PLAIN_OPS  # A back end may replace these elementwise operations with faster kernels.

    def __init__(self, shape: Architecture, index: int, in_features: int) -> None:
        super().__init__()
        self.index = index
        self.head_dim = shape.head_dim
        self._norm_eps = shape.norm_eps

        query_width = shape.heads * shape.head_dim
        key_width = shape.kv_heads * shape.head_dim
        self.q_proj = nn.Linear(in_features, query_width, bias=shape.qkv_bias)
        self.k_proj = nn.Linear(in_features, key_width, bias=shape.qkv_bias)
        self.v_proj: nn.Linear | None = None
        if not shape.keys_are_values:
            self.v_proj = nn.Linear(in_features, key_width, bias=shape.qkv_bias)
        self.o_proj = nn.Linear(query_width, shape.hidden_size, bias=shape.output_bias)
        self.q_norm = nn.RMSNorm(shape.head_dim, shape.norm_eps)
        self.k_norm = nn.RMSNorm(shape.head_dim, shape.norm_eps)

    def keys_and_values(self, hidden: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor]:
        """Return the rotated keys and the values, each [rows, kv_heads, tokens, head_dim]."""
        key = self._split_heads(self.k_proj(hidden))
        value = key if self.v_proj is None else self._split_heads(self.v_proj(hidden))

        rotated_key = self.ops.rotate(self.k_norm(key), rotation.cos, rotation.sin)
        normed_value = F.rms_norm(value, (self.head_dim,), eps=self._norm_eps)
        return rotated_key, normed_value

    def forward(self, hidden: Tensor, rotation: Rotation, attend: Attend) -> Tensor:
        query = self.q_norm(self._split_heads(self.q_proj(hidden)))
        # `attend` divides the scores by the root of head_dim, and this factor undoes that.
        query = query * self.head_dim**0.5
        query = self.ops.rotate(query, rotation.cos, rotation.sin)
        key, value = self.keys_and_values(hidden, rotation)

        attended = attend(self.index, query, key, value)
        return self.o_proj(attended.transpose(1, 2).flatten(2))

    def _split_heads(self, projected: Tensor) -> Tensor:
        """Reshape [rows, tokens, heads * head_dim] to [rows, heads, tokens, head_dim]."""
        return projected.unflatten(2, (-1, self.head_dim)).transpose(1, 2)


class _Gemma4Mlp(GatedMlp):
    """Llama's gated MLP, with a GELU in place of its SiLU."""

    def forward(self, hidden: Tensor) -> Tensor:
        gate, up = self.gate_up_proj(hidden).chunk(2, -1)
        return self.down_proj(F.gelu(gate, approximate="tanh") * up)


class _Gemma4Layer(nn.Module):
    """The base of `Gemma4BlockLayer` and `Gemma4FusionLayer`, which differ in attention's input."""

    def __init__(self, shape: Architecture, index: int, in_features: int) -> None:
        super().__init__()
        self.self_attn = _Gemma4Attention(shape, index, in_features)
        self.mlp = _Gemma4Mlp(shape)
        self.input_layernorm = nn.RMSNorm(shape.hidden_size, shape.norm_eps)
        self.post_attention_layernorm = nn.RMSNorm(shape.hidden_size, shape.norm_eps)
        self.pre_feedforward_layernorm = nn.RMSNorm(shape.hidden_size, shape.norm_eps)
        self.post_feedforward_layernorm = nn.RMSNorm(shape.hidden_size, shape.norm_eps)
        self.layer_scalar = nn.Buffer(torch.ones(1))

    def _finish(self, residual: Tensor, attention_output: Tensor) -> Tensor:
        """Add attention's output to the residual stream, and run the rest of the layer."""
        hidden = residual + self.post_attention_layernorm(attention_output)
        mlp_output = self.mlp(self.pre_feedforward_layernorm(hidden))
        hidden = hidden + self.post_feedforward_layernorm(mlp_output)
        return hidden * self.layer_scalar


class Gemma4BlockLayer(_Gemma4Layer):
    """A layer of a block head, such as DFlash, in Gemma 4's style."""

    def __init__(self, shape: Architecture, index: int) -> None:
        super().__init__(shape, index, in_features=shape.hidden_size)

    def forward(self, hidden: Tensor, rotation: Rotation, attend: Attend) -> Tensor:
        attention_output = self.self_attn(self.input_layernorm(hidden), rotation, attend)
        return self._finish(hidden, attention_output)


class Gemma4FusionLayer(_Gemma4Layer):
    """EAGLE-3's first layer in Gemma 4's style. Its attention reads the embedding and the state."""

    def __init__(self, shape: Architecture) -> None:
        super().__init__(shape, index=0, in_features=2 * shape.hidden_size)
        self.hidden_norm = nn.RMSNorm(shape.hidden_size, shape.norm_eps)

    def forward(
        self, embeddings: Tensor, state: Tensor, rotation: Rotation, attend: Attend
    ) -> Tensor:
        side_by_side = torch.cat([self.input_layernorm(embeddings), self.hidden_norm(state)], -1)
        attention_output = self.self_attn(side_by_side, rotation, attend)
        return self._finish(state, attention_output)
