"""The Llama-style decoder layer of targets and heads.

A layer does not know what its tokens attend to. It calls an `Attend`, so that one definition serves
decoding over a cache and training over whole texts. The attributes are named as the tensors of a
checkpoint are.
"""

from typing import Any, Protocol

import torch
from torch import Tensor, nn

from eagle.nn.architecture import Architecture
from eagle.nn.elementwise import PLAIN_OPS
from eagle.nn.linear import FusedLinear
from eagle.nn.rope import Rotation


class Attend(Protocol):
    """The attention of one forward pass, which each of a model's layers calls once.

    In decoding it attends over a cache and a tree. In training it attends over whole texts.
    """

    @property
    def positions(self) -> Tensor:
        """The position of each of the pass's tokens in its text, as [rows, tokens]."""

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Return the attention's output for the layer with the index `layer`, counted from 0.

        `query` and the result are [rows, heads, tokens, head_dim]. `key` and `value` are
        [rows, kv_heads, tokens, head_dim], and belong to this pass's tokens only. Those of earlier
        tokens are added, from the cache in decoding and from the text in training.

        The scores are divided by the square root of `head_dim`. No position embedding is applied,
        so the caller must first apply RoPE to `query` and `key`, at `self.positions`.
        """


class SelfAttention(nn.Module):
    """Grouped-query attention with RoPE, between its input and output projections."""

    ops = PLAIN_OPS  # A back end may replace these elementwise operations with faster kernels.

    def __init__(self, shape: Architecture, index: int, in_features: int | None = None) -> None:
        """Build the attention of layer `index`. The input's width is by default the hidden size."""
        super().__init__()
        self.index = index
        self.heads = shape.heads
        self.kv_heads = shape.kv_heads
        self.head_dim = shape.head_dim

        if in_features is None:
            in_features = shape.hidden_size
        query_width = shape.heads * shape.head_dim
        key_width = shape.kv_heads * shape.head_dim
        parts = {"q_proj": query_width, "k_proj": key_width, "v_proj": key_width}
        self.qkv_proj = FusedLinear(in_features, parts, bias=shape.qkv_bias)
        self.o_proj = nn.Linear(query_width, shape.hidden_size, bias=shape.output_bias)
        self.q_norm = nn.RMSNorm(shape.head_dim, shape.norm_eps) if shape.qk_norm else None
        self.k_norm = nn.RMSNorm(shape.head_dim, shape.norm_eps) if shape.qk_norm else None

    def forward(self, hidden: Tensor, rotation: Rotation, attend: Attend) -> Tensor:
        """Map `hidden` [rows, tokens, in_features] to an update [rows, tokens, hidden_size]."""
        rows, tokens, _ = hidden.shape
        all_heads = self.qkv_proj(hidden).view(rows, tokens, -1, self.head_dim).transpose(1, 2)

        # Queries and keys stay in one tensor, so that one operation rotates both.
        query_key, value = all_heads.split_with_sizes(
            [self.heads + self.kv_heads, self.kv_heads], 1
        )
        if self.q_norm is not None and self.k_norm is not None:
            query, key = query_key.split_with_sizes([self.heads, self.kv_heads], 1)
            query_key = torch.cat([self.q_norm(query), self.k_norm(key)], 1)
        query_key = self.ops.rotate(query_key, rotation.cos, rotation.sin)
        query, key = query_key.split_with_sizes([self.heads, self.kv_heads], 1)

        attended = attend(self.index, query, key, value)
        return self.o_proj(attended.transpose(1, 2).reshape(rows, tokens, -1))


class GatedMlp(nn.Module):
    """The SwiGLU feed-forward network. One product computes its gate and up projections."""

    ops = PLAIN_OPS  # A back end may replace these elementwise operations with faster kernels.

    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        parts = {"gate_proj": shape.intermediate_size, "up_proj": shape.intermediate_size}
        self.gate_up_proj = FusedLinear(shape.hidden_size, parts, bias=shape.mlp_bias)
        self.down_proj = nn.Linear(shape.intermediate_size, shape.hidden_size, bias=shape.mlp_bias)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.down_proj(self.ops.gate(self.gate_up_proj(hidden)))


class DecoderLayer(nn.Module):
    """Attention and then a feed-forward network, each with a norm before it and a residual sum."""

    ops = PLAIN_OPS  # A back end may replace these elementwise operations with faster kernels.

    def __init__(self, shape: Architecture, index: int, *, input_norm: bool = True) -> None:
        super().__init__()
        self.input_layernorm = (
            nn.RMSNorm(shape.hidden_size, shape.norm_eps) if input_norm else nn.Identity()
        )
        self.self_attn = SelfAttention(shape, index)
        self.post_attention_layernorm = nn.RMSNorm(shape.hidden_size, shape.norm_eps)
        self.mlp = GatedMlp(shape)

    def forward(
        self, hidden: Tensor, update: Tensor | None, rotation: Rotation, attend: Attend
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return three tensors: this layer's input, and the next layer's `hidden` and `update`.

        The hidden state between two layers is `hidden + update`. The two terms are passed on
        separately, so that one kernel can add them and apply the next norm. The first layer has no
        `update`. All the tensors are [rows, tokens, hidden_size].
        """
        if update is None:
            layer_input = hidden
            normed = self.input_layernorm(hidden)
        else:
            layer_input, normed = self.add_and_norm(hidden, update, self.input_layernorm)

        attended = self.self_attn(normed, rotation, attend)
        hidden, normed = self.add_and_norm(layer_input, attended, self.post_attention_layernorm)
        return layer_input, hidden, self.mlp(normed)

    def add_and_norm(self, hidden: Tensor, update: Tensor, norm: Any) -> tuple[Tensor, Tensor]:
        """Return `hidden + update`, and that sum after the RMS norm `norm`."""
        return self.ops.add_and_norm(hidden, update, norm.weight, norm.eps)
