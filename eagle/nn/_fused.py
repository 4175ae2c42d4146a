"""`DecoderLayer.forward` for a few tokens on a CPU, in nine calls a layer.

Each matrix product streams its weights through the CPU's caches and evicts torch's own code, so
on a small model the little operations between the products take a third of a step. _layer.py is
the definition; the tests hold this file to it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from eagle.nn import _kernels as kernels
from eagle.nn._architecture import Architecture
from eagle.nn._cache import CachedAttention
from eagle.nn._kernels import Array
from eagle.nn._linear import Product
from eagle.nn._rope import Rotation

_OWN_ATTENTION_PAIRS = 1500  # (token, slot) pairs up to which one thread beats torch's attention


class _Weights(NamedTuple):
    input_norm: Array  # empty where the layer has none
    qkv: Product
    qk_norms: Array
    output: Product
    mlp_norm: Array
    gate_up: Product
    down: Product


class FusedLayers:
    def __init__(self, layers: Sequence[Any], shape: Architecture) -> None:
        self._shape = shape
        self._layers = [
            _Weights(
                _norm_weights(layer.input_layernorm).ravel(),
                layer.self_attn.qkv_proj.product,
                _norm_weights(layer.self_attn.q_norm, layer.self_attn.k_norm),
                layer.self_attn.o_proj.product,
                _norm_weights(layer.post_attention_layernorm).ravel(),
                layer.mlp.gate_up_proj.product,
                layer.mlp.down_proj.product,
            )
            for layer in layers
        ]

    def __call__(
        self, inputs: Tensor, rotation: Rotation, attend: CachedAttention, taps: Sequence[int]
    ) -> list[Tensor]:
        shape, eps = self._shape, self._shape.norm_eps
        rows, tokens, _ = inputs.shape
        count = rows * tokens
        hidden = inputs.reshape(count, -1).numpy().copy()
        update = np.zeros_like(hidden)
        normed, normed_array = _buffer(count, shape.hidden_size)
        queries, queries_array = _buffer(rows, shape.heads, tokens, shape.head_dim)
        mixed, mixed_array = _buffer(count, shape.heads * shape.head_dim)
        gated, gated_array = _buffer(count, shape.intermediate_size)
        cos, sin = (part.reshape(count, -1).numpy() for part in (rotation.cos, rotation.sin))
        store, slots = attend.store.numpy(), attend.slots.numpy()
        masks = [mask.numpy() for mask in attend.masks]

        tapped = []
        for index, (layer, mask) in enumerate(zip(self._layers, masks, strict=True)):
            kernels.add_and_normalize(hidden, update, layer.input_norm, eps, normed_array)
            if index in taps:
                tapped.append(hidden.copy())
            qkv = layer.qkv(normed).numpy()
            kernels.rotate_and_store(
                qkv, layer.qk_norms, eps, cos, sin, slots, store, index, queries_array
            )
            if mask.size <= _OWN_ATTENTION_PAIRS:
                kernels.attend(queries_array, store, index, mask, mixed_array)
            else:
                mixed = attend.read(index, queries).transpose(1, 2).reshape(count, -1)
            update = layer.output(mixed).numpy()
            kernels.add_and_normalize(hidden, update, layer.mlp_norm, eps, normed_array)
            kernels.gate(layer.gate_up(normed).numpy(), gated_array)
            update = layer.down(gated).numpy()
        return [torch.from_numpy(each).view(inputs.shape) for each in (*tapped, hidden + update)]


def _buffer(*size: int) -> tuple[Tensor, Array]:
    """One piece of memory, as torch and as the kernels see it."""
    array = np.empty(size, np.float32)
    return torch.from_numpy(array), array


def _norm_weights(*norms: object) -> Array:
    weights = [norm.weight.numpy() for norm in norms if isinstance(norm, torch.nn.RMSNorm)]
    return np.stack(weights) if weights else np.empty((0, 0), np.float32)
