"""The modules of the T5, BART and Whisper decoders, in a common form that `decoder.py` runs.

transformers' own decoder loops take one position for a whole batch, so they cannot run a tree.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from eagle.models.hf.private import private

Layer = Callable[[Tensor], Tensor]


class AttentionParts(NamedTuple):
    """The norm and the four projections of one attention sublayer."""

    norm: Layer
    query: Layer
    key: Layer
    value: Layer
    output: Layer


class Block(NamedTuple):
    """The modules of one decoder layer. Each `AttentionParts` includes its own norm."""

    self_attention: AttentionParts
    cross_attention: AttentionParts
    feed_forward_norm: Layer
    feed_forward: Layer


@dataclass(frozen=True, kw_only=True)
class Parts:
    """A family's decoder, from its embeddings to the input of its output layer."""

    heads: int
    norm_first: bool
    """Whether each norm comes before its sublayer. Otherwise it follows the residual sum."""
    start: Callable[[Tensor, Tensor], Tensor]
    """Turns embeddings [rows, tokens, hidden] and their positions into the first block's input."""
    blocks: list[Block]
    finish: Layer
    """Turns the last block's output into the last hidden state."""
    scale: float | None = None
    """The factor on attention's scores. None means 1 / sqrt(head_dim)."""
    position_bias: Callable[[Tensor], Tensor] | None = None
    """Turns distances (key position - query position) into biases [rows, heads, queries, keys]."""


def t5(model: Any) -> Parts:
    """Return the parts of a loaded T5, whose positions enter as a bias on attention's scores."""
    config = model.config
    # Only the first layer holds the table of biases, which all the layers share.
    first_attention = model.decoder.block[0].layer[0].SelfAttention
    bucket_of = private(first_attention, "_relative_position_bucket")

    def position_bias(distances: Tensor) -> Tensor:
        buckets = bucket_of(
            distances,
            bidirectional=False,
            num_buckets=first_attention.relative_attention_num_buckets,
            max_distance=first_attention.relative_attention_max_distance,
        )
        return first_attention.relative_attention_bias(buckets).permute(0, 3, 1, 2)

    scales_output = getattr(config, "scale_decoder_outputs", config.tie_word_embeddings)
    output_factor = config.d_model**-0.5 if scales_output else 1
    last_norm = _t5_norm(model.decoder.final_layer_norm)
    # T5's feed-forward code reads a `weight` attribute, which our packed linear layers lack.
    _restore_t5_weight_attributes(model)
    return Parts(
        heads=config.num_heads,
        norm_first=True,
        start=lambda embeddings, positions: embeddings,
        blocks=[_t5_block(block) for block in model.decoder.block],
        finish=lambda hidden: last_norm(hidden) * output_factor,
        scale=1.0,
        position_bias=position_bias,
    )


def _t5_block(block: Any) -> Block:
    def attention_parts(norm: Any, attention: Any) -> AttentionParts:
        return AttentionParts(_t5_norm(norm), attention.q, attention.k, attention.v, attention.o)

    self_layer, cross_layer, feed_forward_layer = block.layer
    return Block(
        self_attention=attention_parts(self_layer.layer_norm, self_layer.SelfAttention),
        cross_attention=attention_parts(cross_layer.layer_norm, cross_layer.EncDecAttention),
        feed_forward_norm=_t5_norm(feed_forward_layer.layer_norm),
        feed_forward=feed_forward_layer.DenseReluDense,
    )


def _t5_norm(norm: Any) -> Layer:
    """Return a T5 norm as one call of `F.rms_norm`, unless that would change the result."""
    weight = norm.weight
    eps = norm.variance_epsilon
    # A float16 T5 keeps its residual stream in float32. transformers' norm casts that back to
    # float16, but `F.rms_norm` would not.
    if weight.dtype == torch.float16:
        return norm
    return lambda hidden: F.rms_norm(hidden, weight.shape, weight, eps)


def _restore_t5_weight_attributes(model: Any) -> None:
    """Give each feed-forward output layer, `wo`, the `weight` attribute that transformers reads.

    Loading replaced each linear layer with one that is packed for our kernels, and has no `weight`.

    If `wo.weight` is a tensor, transformers casts the input of `wo` to its dtype. A float16 model
    keeps `wo` in float32 and needs that cast, so its `wo.weight` becomes an empty float32 tensor.
    In any other model it becomes None.
    """
    is_float16 = model.decoder.final_layer_norm.weight.dtype == torch.float16
    for block in (*model.encoder.block, *model.decoder.block):
        block.layer[-1].DenseReluDense.wo.weight = torch.empty(0) if is_float16 else None


def bart(model: Any) -> Parts:
    """Return the parts of a loaded BART, whose norms follow its residual sums."""
    decoder = model.model.decoder
    table = decoder.embed_positions

    def start(embeddings: Tensor, positions: Tensor) -> Tensor:
        return decoder.layernorm_embedding(embeddings + table.weight[positions + table.offset])

    return Parts(
        heads=model.config.decoder_attention_heads,
        norm_first=False,
        start=start,
        blocks=[_bart_block(layer) for layer in decoder.layers],
        finish=lambda hidden: hidden,
    )


def whisper(model: Any) -> Parts:
    """Return the parts of a loaded Whisper, whose layers have the same modules as BART's."""
    decoder = model.model.decoder

    def start(embeddings: Tensor, positions: Tensor) -> Tensor:
        return embeddings + decoder.embed_positions.weight[positions]

    return Parts(
        heads=model.config.decoder_attention_heads,
        norm_first=True,
        start=start,
        blocks=[_bart_block(layer) for layer in decoder.layers],
        finish=decoder.layer_norm,
    )


def _bart_block(layer: Any) -> Block:
    def attention_parts(norm: Layer, attention: Any) -> AttentionParts:
        return AttentionParts(
            norm, attention.q_proj, attention.k_proj, attention.v_proj, attention.out_proj
        )

    return Block(
        self_attention=attention_parts(layer.self_attn_layer_norm, layer.self_attn),
        cross_attention=attention_parts(layer.encoder_attn_layer_norm, layer.encoder_attn),
        feed_forward_norm=layer.final_layer_norm,
        feed_forward=lambda hidden: layer.fc2(layer.activation_fn(layer.fc1(hidden))),
    )


class Family(NamedTuple):
    """How to take a family's decoder apart, and which keys of its config hold its sizes."""

    parts: Callable[[Any], Parts]
    layers_key: str = "decoder_layers"
    heads_key: str = "decoder_attention_heads"
    intermediate_size_key: str = "decoder_ffn_dim"
    # The key of the limit on a text's length. T5 has no limit, because its positions are relative.
    positions_key: str | None = None
    reads_speech: bool = False


FAMILIES = {
    "t5": Family(
        t5, layers_key="num_decoder_layers", heads_key="num_heads", intermediate_size_key="d_ff"
    ),
    "bart": Family(bart, positions_key="max_position_embeddings"),
    "whisper": Family(whisper, positions_key="max_target_positions", reads_speech=True),
}
