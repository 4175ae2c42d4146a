"""The fast decoder for Llama, Mistral, Qwen2 and Qwen3."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from eagle.core.pages import ModelPages
from eagle.core.step_downs import StepDowns
from eagle.core.target import Decoder, DraftSupport, ForwardBatch, ForwardOutput
from eagle.core.tensors import last_of
from eagle.nn.architecture import Architecture
from eagle.nn.cache import Attention, AttentionLayers, CachedAttention, KVCache
from eagle.nn.elementwise import PLAIN_OPS
from eagle.nn.layer import Attend
from eagle.nn.packing import PackedAttention
from eagle.nn.stack import LayerStack
from eagle.nn.weights import NarrowEmbedding


class LlamaDecoder(nn.Module, Decoder):
    supports: DraftSupport = "tree"
    shares_prefixes = capturable = True
    ops = PLAIN_OPS  # The operations that its layers use.

    def __init__(self, shape: Architecture, name: str = "the model") -> None:
        super().__init__()
        self.shape = shape
        self.vocab_size = shape.vocab_size
        self.pages: ModelPages = ModelPages()
        self._layers = AttentionLayers.of(shape)
        self.attention: Attention = CachedAttention
        self.fast_paths: list[str] = []
        self.step_downs: StepDowns = StepDowns(name)
        self.embed_tokens = NarrowEmbedding(shape.vocab_size, shape.hidden_size)
        norm = nn.RMSNorm(shape.hidden_size, shape.norm_eps)
        self.layers, self.norm = LayerStack(shape, last_norm=norm.forward), norm
        self.lm_head = nn.Linear(shape.hidden_size, shape.vocab_size, bias=False)

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self.norm.weight.device

    @property
    def token_bytes(self) -> int:  # type: ignore[override]
        return self._layers.numbers_per_token * self.norm.weight.itemsize

    @property
    def fused(self) -> Any:
        """The compiled program that runs its layers, if it has one."""
        return self.layers.fused

    @fused.setter
    def fused(self, program: Any) -> None:
        self.layers.fused = program

    def new_cache(self, rows: int, tokens: int = 0) -> KVCache:
        return KVCache(
            self._layers, rows, self.pages.store(tokens), self.norm.weight, self.attention
        )

    def forward(self, batch: ForwardBatch) -> ForwardOutput:
        if batch.mask is not None:
            features = self._features(batch.tokens, batch.cache.attention(batch.mask), batch.taps)
            return ForwardOutput(features, self.logits(features))
        if batch.packing is not None:
            attend = PackedAttention(batch.packing, self.shape.windows, self.device)
            features = self._features(batch.tokens, attend, batch.taps)
            return ForwardOutput(features, logits=features[:, :0, :0])
        chunks = [
            self._features(batch.tokens[:, columns], attend, batch.taps)
            for columns, attend in batch.cache.extend(batch.counts)
        ]
        features = torch.cat(chunks, 1)
        return ForwardOutput(features, self.logits(last_of(features, batch.counts)))

    @property
    def packs_texts(self) -> bool:
        """The CPU's compiled program reads one text at a time, and is faster even so."""
        return not self.fused

    def embed(self, tokens: Tensor) -> Tensor:
        return self.embed_tokens(tokens).to(self.norm.weight.dtype)

    def logits(self, features: Tensor) -> Tensor:
        return self.lm_head(features[..., -self.shape.hidden_size :])

    def _features(self, tokens: Tensor, attend: Attend, taps: Sequence[int]) -> Tensor:
        return self.layers(self.embed(tokens), attend, taps)
