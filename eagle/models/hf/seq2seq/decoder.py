"""Run an encoder-decoder model on trees. All of a row's nodes share its cross-attention cache."""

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
from eagle.errors import require
from eagle.models.hf.decoder import HfDecoder
from eagle.models.hf.seq2seq.families import Attention, Layer, Parts
from eagle.nn.sdpa import without_cudnn
from eagle.nn.slots import CacheLayout, SlotCache
from eagle.text.token_prompt import Inputs, TokenPrompt

_Cross = list[tuple[Tensor, Tensor]]  # Each layer's keys and values [1, heads, length, width].


class CrossCache(SlotCache):
    """Sources differ in length, so each row keeps its own cross-attention keys and values."""

    def __init__(self, store: PageStore, rows: int, device: torch.device) -> None:
        super().__init__(store, rows, device)
        self.contexts: list[_Cross] = []

    def keep_rows(self, rows: Sequence[int]) -> None:
        super().keep_rows(rows)
        self.contexts = [self.contexts[row] for row in rows]

    def join(self, other: Self) -> None:
        super().join(other)
        self.contexts += other.contexts


class Seq2SeqDecoder(HfDecoder):
    supports = "tree"
    shares_prefixes = False  # Every cached token depends on the source.

    def __init__(
        self,
        model: Any,
        parts: Parts,
        read_source: Callable[[Inputs], Tensor],
        read_output_weight: Callable[[], Tensor],
        positions: int,
        encoder_digest: str,
    ) -> None:
        self.model, self.config, self.positions = model, model.config, positions
        self._parts, self._read_source, self._digest = parts, read_source, encoder_digest
        self._read_output_weight = read_output_weight
        self._embeddings = model.get_decoder().embed_tokens
        self._output_layer = model.get_output_embeddings()
        self.device, self._dtype = self._embeddings.weight.device, self._embeddings.weight.dtype
        self.vocab_size = self.config.vocab_size
        self.pages: ModelPages = ModelPages()
        # Detecting a language needs the keys and values that the answer is about to need.
        self._kept = WeakIdKeyDictionary()

    def encode_inputs(self, prompt: TokenPrompt) -> EncodedInputs:
        assert prompt.inputs is not None
        inputs = self._read_source(prompt.inputs).to(self.device)
        with without_cudnn():
            states = self.model.get_encoder()(
                inputs.to(self._dtype) if inputs.dim() == 3 else inputs
            )
        encoded = EncodedInputs(prompt, states.last_hidden_state, self._digest)
        return self._with_language(encoded) if prompt.inputs.detects_language else encoded

    def _attend_to(self, cache: CrossCache, rows: Sequence[EncodedInputs]) -> None:
        """Another model's output is used as it is if that model has the same encoder."""
        for row in rows:
            if row.made_by != self._digest:
                row = self.encode_inputs(row.prompt)
            cross = self._kept.pop(row.states, None) or self._cross(row.states)
            cache.contexts.append(cross)

    @cached_property
    @torch.inference_mode()
    def token_bytes(self) -> int:  # type: ignore[override]
        state = torch.zeros(1, 1, self.config.d_model, dtype=self._dtype, device=self.device)
        key = self._parts.blocks[0].own.key(state)
        return 2 * len(self._parts.blocks) * key.nbytes

    def new_cache(self, rows: int, tokens: int = 0) -> CrossCache:
        return CrossCache(self.pages.store(tokens), rows, self.device)

    def forward(self, batch: ForwardBatch) -> ForwardOutput:
        cache: CrossCache = batch.cache
        self._attend_to(cache, batch.inputs)
        require(cache.contexts, "this model has an encoder, so its prompts come from its `encode`")
        if batch.mask is not None:
            features = self._forward(
                batch.tokens, CacheLayout(cache, batch.mask), cache, batch.taps
            )
            return ForwardOutput(features, self.logits(features))
        chunks = [
            self._forward(batch.tokens[:, columns], CacheLayout(cache, mask), cache, batch.taps)
            for columns, mask in cache.chunks(batch.counts)
        ]
        features = torch.cat(chunks, 1)
        return ForwardOutput(features, self.logits(last_of(features, batch.counts)))

    def embed(self, tokens: Tensor) -> Tensor:
        return self._embeddings(tokens.to(self.device))

    def logits(self, features: Tensor) -> Tensor:
        logits = self._output_layer(features[..., -self.config.d_model :])
        return logits if self.output_bias is None else logits + self.output_bias

    @cached_property
    def output_weight(self) -> Tensor:
        return self._read_output_weight().to(self.device, self._dtype)

    @cached_property
    def output_bias(self) -> Tensor | None:
        bias = getattr(self.model, "final_logits_bias", None)
        return None if bias is None else bias[0]

    def _forward(
        self, tokens: Tensor, layout: CacheLayout, cache: CrossCache, taps: Sequence[int]
    ) -> Tensor:
        parts, tapped = self._parts, []
        # A padding token's position may be past the end of a table of learned positions.
        hidden = parts.start(self.embed(tokens), layout.positions.clamp(max=self.positions - 1))
        mask = layout.additive_mask(None, hidden.dtype)
        if parts.bias:
            mask = mask + parts.bias(layout.key_positions[:, None] - layout.positions[:, :, None])
        with without_cudnn():
            for index, (own, cross, norm, feed_forward) in enumerate(parts.blocks):
                if index in taps:
                    tapped.append(hidden)
                hidden = self._add(
                    hidden, own.norm, partial(self._own, own, index, layout, mask, cache)
                )
                hidden = self._add(hidden, cross.norm, partial(self._across, cross, index, cache))
                hidden = self._add(hidden, norm, feed_forward)
        most = torch.finfo(self._dtype).max  # T5's residual stream may be wider than its type.
        tapped = [each.clamp(-most, most).to(self._dtype) for each in tapped]
        return torch.cat([*tapped, parts.finish(hidden)], -1)

    def _add(self, hidden: Tensor, norm: Layer, sublayer: Layer) -> Tensor:
        if self._parts.norm_first:
            return hidden + sublayer(norm(hidden))
        return norm(hidden + sublayer(hidden))

    def _own(
        self,
        attention: Attention,
        index: int,
        layout: CacheLayout,
        mask: Tensor,
        cache: CrossCache,
        hidden: Tensor,
    ) -> Tensor:
        key, value = self._split(attention.key(hidden)), self._split(attention.value(hidden))
        tensor = cache.store.tensor("all", 2 * len(self._parts.blocks), key)
        known = layout.update(tensor, 2 * index, key), layout.update(tensor, 2 * index + 1, value)
        query = self._split(attention.query(hidden))
        mixed = F.scaled_dot_product_attention(query, *known, mask, scale=self._parts.scale)
        return attention.output(mixed.transpose(1, 2).flatten(2))

    def _across(
        self, attention: Attention, index: int, cache: CrossCache, hidden: Tensor
    ) -> Tensor:
        queries = self._split(attention.query(hidden)).split(1)
        mixed = [
            F.scaled_dot_product_attention(query, *row[index], scale=self._parts.scale)
            for query, row in zip(queries, cache.contexts, strict=True)
        ]
        return attention.output(torch.cat(mixed).transpose(1, 2).flatten(2))

    def _cross(self, states: Tensor) -> _Cross:
        def project(layer: Layer) -> Tensor:
            return self._split(layer(states)).contiguous()

        return [(project(each.cross.key), project(each.cross.value)) for each in self._parts.blocks]

    def _split(self, states: Tensor) -> Tensor:
        return states.unflatten(2, (self._parts.heads, -1)).transpose(1, 2)

    def _with_language(self, encoded: EncodedInputs) -> EncodedInputs:
        """The language is the likeliest of the language tokens after the start token."""
        prompt, cache = encoded.prompt, self.new_cache(1)
        self._attend_to(cache, [encoded])
        self._kept[encoded.states] = cache.contexts[0]
        start_token = to_device([prompt.tokens[:1]], self.device)
        features = self.forward(ForwardBatch(tokens=start_token, cache=cache, counts=[1])).features
        languages = sorted(self.model.generation_config.lang_to_id.values())
        language = languages[int(self.logits(features)[0, 0, languages].argmax())]
        assert prompt.inputs is not None
        inputs = replace(prompt.inputs, detects_language=False)
        return replace(encoded, prompt=TokenPrompt([prompt[0], language, *prompt[2:]], inputs))
