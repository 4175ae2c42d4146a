"""Run a transformers model on trees with our own attention, convolutions and scans.

The model keeps no cache and makes no mask. On a CPU, its forward pass becomes one compiled program.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from eagle.core.pages import ModelPages
from eagle.core.target import ForwardBatch, ForwardOutput
from eagle.core.tensors import take
from eagle.core.tree_mask import TreeMask
from eagle.errors import Unsupported, require
from eagle.models.hf.architecture import output_sizes
from eagle.models.hf.mixers import CachedMix
from eagle.models.hf.tree_decoder import TreeDecoder
from eagle.nn.cache import AttentionShape, CachedAttention, KVCache
from eagle.nn.packing import PackedAttention
from eagle.nn.state_cache import STATES_PER_TEXT, StateCache, StateStore, state_dtype

Fused = Callable[[ForwardBatch, Tensor, CachedAttention, Tensor | None], ForwardOutput]
_RECURRENT_LAYERS = ("linear_attention", "conv", "hybrid", "hybrid_sliding")
_FEED_FORWARD_LAYERS = ("mlp", "moe")


class TunedDecoder(TreeDecoder):
    capturable = True
    _KNOWN_LAYERS = (*TreeDecoder._KNOWN_LAYERS, *_RECURRENT_LAYERS, *_FEED_FORWARD_LAYERS)

    def __init__(self, model: Any, positions: int) -> None:
        places = set(getattr(model, "hf_device_map", {}).values())
        require(len(places) < 2, "it is spread over several devices", Unsupported)
        super().__init__(model, positions)
        self.fused: Fused | None = None
        self.fast_paths: list[str] = []
        self._like = torch.empty(0, device=self.device, dtype=model.dtype)
        self._width = output_sizes(self._output_layer)[1]
        self._layers = self._survey.attention_layers()
        self._recurrent = self._survey.recurrent_layers()
        if self._recurrent.numbers:
            state_type = state_dtype(model.dtype)
            self.state_bytes = STATES_PER_TEXT * self._recurrent.numbers * state_type.itemsize
            self.state_tokens = self._tokens_for_states()
            self.pages = ModelPages(partial(StateStore, self.state_tokens))
        require(self._layers.shapes or self.state_tokens, "it has its own attention", Unsupported)

    @property
    def token_bytes(self) -> int:  # type: ignore[override]
        return self._layers.numbers_per_token * self._like.itemsize

    def new_cache(self, rows: int, tokens: int = 0) -> KVCache:
        store = self.pages.store(tokens)
        if not self.state_tokens:
            return KVCache(self._layers, rows, store, self._like, self.attention)
        return StateCache(
            self._layers,
            self._recurrent,
            rows,
            store,
            self._like,
            self.attention,
            is_compiled=bool(self.fused),
        )

    @property
    def last_layers(self) -> list[AttentionShape]:
        """The last full layer and the last sliding one."""
        return [self._layers.shapes[n] for n in self._last_numbers()]

    @property
    def key_value_width(self) -> int:
        """The width of `ForwardOutput.keys_and_values`."""
        return sum(2 * layer.kv_heads * layer.head_dim for layer in self.last_layers)

    @property
    def packs_texts(self) -> bool:
        has_sinks = any(each.sinks is not None for each in self._layers.shapes)
        return not (self.fused or self.state_tokens or has_sinks)

    def forward(self, batch: ForwardBatch) -> ForwardOutput:
        if batch.packing is None:
            return super().forward(batch)
        windows = [layer.window for layer in self._layers.shapes]
        attend = PackedAttention(batch.packing, windows, self.device)
        # Training needs no logits here, so the output layer is given only the first column.
        scored = batch.tokens.new_zeros(1, 1)
        with self._mixers.using(attend):
            return self.run(batch.tokens, batch.taps, scored, **self._inputs(attend.positions))[0]

    def fuse(self) -> None:
        """Compile the forward pass. Its layers must be packed."""
        from eagle.backends.cpu.tracing.forward import TracedForward, run_over

        traced, source, lasts = TracedForward(self.model, self._layers), torch.zeros(1, 1, 1), []

        def keep_last(_: Any, arguments: tuple[Tensor, ...]) -> Tensor:
            lasts.append(arguments[0].clone())
            return lasts[0]

        hook = self._output_layer.register_forward_pre_hook(keep_last)
        with hook, self._mixers.using(traced) as done, traced.recording(source):
            inputs = self._inputs(traced.positions) | {"input_ids": traced.as_ids(source)}
            result = self.model(**inputs, output_hidden_states=True)
        score = traced.program("logits", lasts[0], lambda: [result.logits])

        def fused(
            batch: ForwardBatch, tokens: Tensor, cached: CachedAttention, scored: Tensor | None
        ) -> ForwardOutput:
            wants_keys = batch.wants_keys_and_values

            def parts() -> list[Tensor]:
                keys = [self._last_keys_and_values(done.keys_and_values)] if wants_keys else []
                return [*keys, *(result.hidden_states[tap] for tap in batch.taps), lasts[0]]

            program = traced.program((wants_keys, *batch.taps), source, parts)
            features = run_over(program, tokens[..., None].float(), cached)
            keys_and_values = None
            if wants_keys:
                keys_and_values, features = features.tensor_split([self.key_value_width], -1)
            last = features[..., -self._width :]
            logits = score.run(last if scored is None else take(last, scored))
            return ForwardOutput(features, logits, keys_and_values)

        self.fused = fused

    def _run(
        self, batch: ForwardBatch, tokens: Tensor, mask: TreeMask, scored: Tensor | None
    ) -> ForwardOutput:
        cached = batch.cache.attention(mask)
        if self.fused:
            return self.fused(batch, tokens, cached, scored)
        with self._mixers.using(CachedMix(cached)) as done, self._tally.counting():
            output = self.run(tokens, batch.taps, scored, **self._inputs(cached.positions))[0]
        if not batch.wants_keys_and_values:
            return output
        return output._replace(keys_and_values=self._last_keys_and_values(done.keys_and_values))

    def _inputs(self, positions: Tensor) -> dict[str, Any]:
        # A padding token's position may be past the end of a table of learned positions.
        return {"position_ids": positions.clamp(max=self.positions - 1), "use_cache": False}

    def _last_keys_and_values(self, layers: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
        """Put the keys and then the values of each of the `last_layers` side by side."""
        tensors = [tensor for number in self._last_numbers() for tensor in layers[number]]
        return torch.cat([tensor.transpose(1, 2).flatten(2) for tensor in tensors], -1)

    def _last_numbers(self) -> list[int]:
        last = {each.window is None: n for n, each in enumerate(self._layers.shapes)}
        require(len(last) == 2, "the target does not have both full and sliding layers")
        return [last[True], last[False]]
