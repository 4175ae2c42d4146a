"""Run an encoder-decoder model on trees.

The decoder's self-attention uses a paged cache and a tree's mask, as a causal model's does. Its
cross-attention reads keys and values that are computed once from the encoder's output. All the
nodes of a row share them. A request's *source* is the text or the recording that the encoder reads.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from eagle.core.pages import ModelPages, PageStore
from eagle.core.target import EncodedInputs, ForwardBatch, ForwardOutput
from eagle.core.tensors import last_of, to_device
from eagle.core.tree_mask import TreeMask
from eagle.errors import require
from eagle.models.decoder import LoadedDecoder, OutputLayer
from eagle.models.hf.seq2seq.families import Layer, Parts
from eagle.nn.sdpa import without_cudnn
from eagle.nn.slots import CacheLayout, SlotCache
from eagle.text.token_prompt import Inputs, TokenPrompt

# One row's keys and values for each layer's cross-attention. Each is [1, heads, length, head_dim].
_CrossKeysAndValues = list[tuple[Tensor, Tensor]]


class CrossCache(SlotCache):
    """A cache whose rows also have keys and values for cross-attention.

    Those are kept row by row, and not in one tensor, because the rows' sources differ in length.
    """

    def __init__(self, store: PageStore, rows: int, device: torch.device) -> None:
        super().__init__(store, rows, device)
        self.cross_kv: list[_CrossKeysAndValues] = []  # This has one entry for each row.

    def keep_rows(self, rows: Sequence[int]) -> None:
        super().keep_rows(rows)
        self.cross_kv = [self.cross_kv[row] for row in rows]

    def join(self, other: Self) -> None:
        super().join(other)
        self.cross_kv += other.cross_kv


class Seq2SeqDecoder(LoadedDecoder):
    """A loaded encoder-decoder model."""

    supports = "tree"
    shares_prefixes = False  # Every cached token depends on its request's source.

    def __init__(
        self,
        model: Any,
        parts: Parts,
        *,
        name: str,
        read_source: Callable[[Inputs], Tensor],
        read_output_weight: Callable[[], Tensor],
        max_positions: int,
        encoder_digest: str,
    ) -> None:
        """Wrap a loaded model, whose decoder consists of `parts`.

        `read_source` turns a request's inputs into the encoder's input. `read_output_weight` reads
        the output layer's weight from the files, since the model holds it only in packed form. Two
        decoders with the same `encoder_digest` can use each other's encoded inputs.
        """
        super().__init__(name)
        self.model = model
        self._parts = parts
        self._read_source = read_source
        self._read_output_weight = read_output_weight
        self._max_positions = max_positions
        self._encoder_digest = encoder_digest

        self._embeddings = model.get_decoder().embed_tokens
        self._output_module = model.get_output_embeddings()
        self._hidden_size = model.config.d_model
        self._dtype = self._embeddings.weight.dtype
        self.device = self._embeddings.weight.device
        self.vocab_size = model.config.vocab_size
        self.pages: ModelPages = ModelPages()
        # Detecting a language computes the cross-attention keys and values, which the request's
        # prefill needs next. They are kept here until then. The key is the encoder's output tensor.
        self._precomputed_cross_kv = WeakIdKeyDictionary()

    def encode_inputs(self, prompt: TokenPrompt) -> EncodedInputs:
        """Run the encoder on a prompt's inputs. For Whisper, detect the language if none is set."""
        assert prompt.inputs is not None
        source = self._read_source(prompt.inputs).to(self.device)
        is_spectrogram = source.dim() == 3  # Token ids have only two axes.
        if is_spectrogram:
            source = source.to(self._dtype)
        with without_cudnn():  # cuDNN's attention is slow to plan each new length of source.
            states = self.model.get_encoder()(source).last_hidden_state

        encoded = EncodedInputs(prompt, states, self._encoder_digest)
        return self._with_language(encoded) if prompt.inputs.detects_language else encoded

    @cached_property
    @torch.inference_mode()
    def token_bytes(self) -> int:  # type: ignore[override]
        """The bytes that one token's keys and values take in the self-attention cache."""
        # Projecting a dummy hidden state shows the size of one key. A value has the same size.
        state = torch.zeros(1, 1, self._hidden_size, dtype=self._dtype, device=self.device)
        key = self._parts.blocks[0].self_attention.key(state)
        return 2 * len(self._parts.blocks) * key.nbytes

    def new_cache(self, rows: int, tokens: int = 0) -> CrossCache:
        return CrossCache(self.pages.store(tokens), rows, self.device)

    def forward(self, batch: ForwardBatch) -> ForwardOutput:
        cache: CrossCache = batch.cache
        for encoded in batch.inputs:  # Only a row's first pass carries its encoded source.
            cache.cross_kv.append(self._cross_kv_of(encoded))
        require(cache.cross_kv, "this model has an encoder, so its prompts come from its `encode`")

        if batch.mask is not None:
            # A batch with a mask is a tree, and every node gets logits.
            features = self._features(batch.tokens, batch.mask, cache, batch.taps)
            return ForwardOutput(features, self.logits(features))

        # Any other batch is a prefill, and only each row's last token gets logits.
        chunks = [
            self._features(batch.tokens[:, columns], mask, cache, batch.taps)
            for columns, mask in cache.chunks(batch.counts)
        ]
        features = torch.cat(chunks, 1)
        return ForwardOutput(features, self.logits(last_of(features, batch.counts)))

    def embed(self, tokens: Tensor) -> Tensor:
        return self._embeddings(tokens.to(self.device))

    def logits(self, features: Tensor) -> Tensor:
        logits = self._output_module(features[..., -self._hidden_size :])
        return logits if self._output_bias is None else logits + self._output_bias

    def output_layer(self) -> OutputLayer:
        return OutputLayer(self._output_weight, self._output_bias)

    @cached_property
    def _output_weight(self) -> Tensor:
        return self._read_output_weight().to(self.device, self._dtype)

    @cached_property
    def _output_bias(self) -> Tensor | None:
        bias = getattr(self.model, "final_logits_bias", None)
        return None if bias is None else bias[0]

    def _features(
        self, tokens: Tensor, mask: TreeMask, cache: CrossCache, taps: Sequence[int]
    ) -> Tensor:
        """Run the decoder, and return the inputs of the layers in `taps` and the last state.

        They are concatenated on the last axis.
        """
        parts = self._parts
        layout = CacheLayout(cache, mask)
        # A padding token's position may be past the end of a table of learned positions.
        positions = layout.positions.clamp(max=self._max_positions - 1)
        hidden = parts.start(self.embed(tokens), positions)

        score_bias = layout.additive_mask(window=None, dtype=hidden.dtype)
        if parts.position_bias:
            distances = layout.key_positions[:, None] - layout.positions[:, :, None]
            score_bias = score_bias + parts.position_bias(distances)

        tapped = []
        with without_cudnn():  # cuDNN's attention is slow to plan each new shape.
            for index, block in enumerate(parts.blocks):
                if index in taps:
                    tapped.append(hidden)
                attend_to_answer = partial(self._self_attention, index, cache, layout, score_bias)
                attend_to_source = partial(self._cross_attention, index, cache)
                hidden = self._residual(hidden, block.self_attention.norm, attend_to_answer)
                hidden = self._residual(hidden, block.cross_attention.norm, attend_to_source)
                hidden = self._residual(hidden, block.feed_forward_norm, block.feed_forward)

        # T5 keeps its residual stream in float32, and its values may overflow the model's type.
        limit = torch.finfo(self._dtype).max
        tapped = [state.clamp(-limit, limit).to(self._dtype) for state in tapped]
        return torch.cat([*tapped, parts.finish(hidden)], -1)

    def _residual(self, hidden: Tensor, norm: Layer, sublayer: Layer) -> Tensor:
        """Add a sublayer's output to `hidden`. Apply `norm` first or last, as the family does."""
        if self._parts.norm_first:
            return hidden + sublayer(norm(hidden))
        return norm(hidden + sublayer(hidden))

    def _self_attention(
        self, index: int, cache: CrossCache, layout: CacheLayout, score_bias: Tensor, hidden: Tensor
    ) -> Tensor:
        """Apply the self-attention of layer `index`, and cache its new keys and values."""
        attention = self._parts.blocks[index].self_attention
        key = self._split_heads(attention.key(hidden))
        value = self._split_heads(attention.value(hidden))

        # One tensor holds all the layers' caches. The store makes it at its first use, with the
        # heads, width and dtype of `key`. Along its axis of planes, entry `2 * index` has this
        # layer's keys, and the next entry has its values.
        tensor = cache.store.tensor(name="all", planes=2 * len(self._parts.blocks), like=key)
        keys = layout.update(tensor, 2 * index, key)
        values = layout.update(tensor, 2 * index + 1, value)

        query = self._split_heads(attention.query(hidden))
        output = F.scaled_dot_product_attention(
            query, keys, values, score_bias, scale=self._parts.scale
        )
        return attention.output(output.transpose(1, 2).flatten(2))

    def _cross_attention(self, index: int, cache: CrossCache, hidden: Tensor) -> Tensor:
        """Apply the cross-attention of layer `index`, one row at a time."""
        attention = self._parts.blocks[index].cross_attention
        queries = self._split_heads(attention.query(hidden)).split(1)
        outputs = []
        for query, row in zip(queries, cache.cross_kv, strict=True):
            keys, values = row[index]
            outputs.append(
                F.scaled_dot_product_attention(query, keys, values, scale=self._parts.scale)
            )
        return attention.output(torch.cat(outputs).transpose(1, 2).flatten(2))

    def _cross_kv_of(self, encoded: EncodedInputs) -> _CrossKeysAndValues:
        """Return a request's keys and values for cross-attention.

        A draft model is given the output of the target's encoder. If the draft model's encoder has
        other weights, it encodes the source again.
        """
        if encoded.made_by != self._encoder_digest:
            encoded = self.encode_inputs(encoded.prompt)
        # If Whisper detected this request's language, it left the result here for one more use.
        if encoded.states in self._precomputed_cross_kv:
            return self._precomputed_cross_kv.pop(encoded.states)

        cross_kv = []
        for block in self._parts.blocks:
            keys = self._split_heads(block.cross_attention.key(encoded.states))
            values = self._split_heads(block.cross_attention.value(encoded.states))
            cross_kv.append((keys.contiguous(), values.contiguous()))
        return cross_kv

    def _split_heads(self, states: Tensor) -> Tensor:
        """Turn [rows, tokens, width] into [rows, heads, tokens, head_dim]."""
        return states.unflatten(2, (self._parts.heads, -1)).transpose(1, 2)

    def _with_language(self, encoded: EncodedInputs) -> EncodedInputs:
        """Detect Whisper's language, and put its token in place of the prompt's second token.

        The language is the one whose token is likeliest after the prompt's first token.
        """
        prompt = encoded.prompt
        cache = self.new_cache(1)
        start_token = to_device([prompt.tokens[:1]], self.device)
        batch = ForwardBatch(tokens=start_token, cache=cache, counts=[1], inputs=[encoded])
        logits = self.forward(batch).logits[0, 0]
        # The request's prefill needs the same keys and values for cross-attention, so keep them.
        self._precomputed_cross_kv[encoded.states] = cache.cross_kv[0]

        languages = sorted(self.model.generation_config.lang_to_id.values())
        language = languages[int(logits[languages].argmax())]
        assert prompt.inputs is not None
        inputs = replace(prompt.inputs, detects_language=False)
        return replace(encoded, prompt=TokenPrompt([prompt[0], language, *prompt[2:]], inputs))
