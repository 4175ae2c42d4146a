"""The parts of each family's decoder in transformers, in the form that one loop can run.

transformers' own decoder loops take one position for a whole batch, so they cannot run a tree.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

Layer = Callable[[Tensor], Tensor]


class Attention(NamedTuple):
    norm: Layer
    query: Layer
    key: Layer
    value: Layer
    output: Layer


class Block(NamedTuple):
    own: Attention
    cross: Attention
    norm: Layer  # That of the feed-forward network.
    feed_forward: Layer


@dataclass(frozen=True)
class Parts:
    heads: int
    scale: float | None  # The factor on attention scores. None is one over the root of the width.
    norm_first: bool  # Each norm comes before its sublayer, and not after the residual sum.
    start: Callable[[Tensor, Tensor], Tensor]  # It turns embeddings and positions into states.
    blocks: list[Block]
    finish: Layer
    # It turns a key's position less its query's [rows, tokens, span] into scores for each head.
    bias: Callable[[Tensor], Tensor] | None = None


def t5(model: Any) -> Parts:
    decoder, config = model.decoder, model.config
    first = decoder.block[0].layer[0].SelfAttention
    factor = (
        config.d_model**-0.5
        if getattr(config, "scale_decoder_outputs", config.tie_word_embeddings)
        else 1
    )

    def norm(layer: Any) -> Layer:
        weight, eps = layer.weight, layer.variance_epsilon
        if weight.dtype == torch.float16:  # The layer itself narrows the float32 residual stream.
            return layer
        return lambda hidden: F.rms_norm(hidden, weight.shape, weight, eps)

    def attention(layer: Any, name: str) -> Attention:
        return Attention(
            norm(layer.layer_norm), *(getattr(getattr(layer, name), x) for x in "qkvo")
        )

    def bias(distances: Tensor) -> Tensor:
        sizes = first.relative_attention_num_buckets, first.relative_attention_max_distance
        buckets = first._relative_position_bucket(distances, False, *sizes)
        return first.relative_attention_bias(buckets).permute(0, 3, 1, 2)

    blocks = []
    for own, cross, dense in (block.layer for block in decoder.block):
        both = attention(own, "SelfAttention"), attention(cross, "EncDecAttention")
        blocks.append(Block(*both, norm(dense.layer_norm), dense.DenseReluDense))
    # transformers casts the input of `wo` to the type of its weight, which a packed layer lacks.
    is_half = decoder.final_layer_norm.weight.dtype == torch.float16
    for block in (*model.encoder.block, *decoder.block):
        block.layer[-1].DenseReluDense.wo.weight = torch.empty(0) if is_half else None
    last = norm(decoder.final_layer_norm)
    return Parts(
        config.num_heads, 1.0, True, lambda x, _: x, blocks, lambda x: last(x) * factor, bias
    )


def bart(model: Any) -> Parts:
    decoder, heads = model.model.decoder, model.config.decoder_attention_heads
    table = decoder.embed_positions

    def start(embeddings: Tensor, positions: Tensor) -> Tensor:
        return decoder.layernorm_embedding(embeddings + table.weight[positions + table.offset])

    return Parts(heads, None, False, start, list(map(_block, decoder.layers)), lambda x: x)


def whisper(model: Any) -> Parts:
    decoder, heads = model.model.decoder, model.config.decoder_attention_heads

    def start(embeddings: Tensor, positions: Tensor) -> Tensor:
        return embeddings + decoder.embed_positions.weight[positions]

    return Parts(heads, None, True, start, list(map(_block, decoder.layers)), decoder.layer_norm)


def _block(layer: Any) -> Block:
    def attention(module: Any, norm: Layer) -> Attention:
        return Attention(norm, module.q_proj, module.k_proj, module.v_proj, module.out_proj)

    return Block(
        attention(layer.self_attn, layer.self_attn_layer_norm),
        attention(layer.encoder_attn, layer.encoder_attn_layer_norm),
        layer.final_layer_norm,
        lambda hidden: layer.fc2(layer.activation_fn(layer.fc1(hidden))),
    )


class Family(NamedTuple):
    parts: Callable[[Any], Parts]
    # These name the keys of the config that hold the decoder's sizes.
    layers: str
    heads: str
    intermediate_size: str
    positions: str | None = None  # T5 has no limit of its own.
    reads_speech: bool = False


_BART_SIZES = "decoder_layers", "decoder_attention_heads", "decoder_ffn_dim"
FAMILIES = {
    "t5": Family(t5, "num_decoder_layers", "num_heads", "d_ff"),
    "bart": Family(bart, *_BART_SIZES, "max_position_embeddings"),
    "whisper": Family(whisper, *_BART_SIZES, "max_target_positions", reads_speech=True),
}
