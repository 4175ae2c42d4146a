"""Run a transformers model on trees with our own attention, convolutions and scans.

The model keeps no cache and makes no mask. On a CPU, its forward pass becomes one compiled program.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from eagle.core.pages import ModelPages
from eagle.core.target import TargetOutput
from eagle.core.tensors import take
from eagle.core.tree_mask import TreeMask
from eagle.errors import Unsupported, require
from eagle.models.hf.architecture import output_sizes
from eagle.models.hf.mixers import CachedMix
from eagle.models.hf.tree_decoder import TreeDecoder
from eagle.nn.cache import AttentionShape, CachedAttention, KVCache
from eagle.nn.packing import PackedAttention, Packing
from eagle.nn.state_cache import STATES_PER_TEXT, StateCache, StateStore, state_dtype

Fused = Callable[[Tensor, CachedAttention, Sequence[int], Tensor | None], TargetOutput]
_RECURRENT_LAYERS = ("linear_attention", "conv", "hybrid", "hybrid_sliding")
_FEED_FORWARD_LAYERS = ("mlp", "moe")


class TunedDecoder(TreeDecoder):
    """Taps beyond the last state name pieces of keys and values, for Gemma 4's assistant."""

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
    def key_taps(self) -> range:
        """The taps whose pieces hold the keys and then the values of each of the `last_layers`."""
        numbers = sum(2 * each.kv_heads * each.head_dim for each in self.last_layers)
        first = self.config.num_hidden_layers + 1
        return range(first, first - (-numbers // self._width))

    @property
    def packs_texts(self) -> bool:
        has_sinks = any(each.sinks is not None for each in self._layers.shapes)
        return not (self.fused or self.state_tokens or has_sinks)

    def read_packed(self, tokens: Tensor, packing: Packing, taps: Sequence[int]) -> Tensor:
        """Return the features of the texts that lie end to end in `tokens` [1, n]."""
        windows = [each.window for each in self._layers.shapes]
        attend, first = PackedAttention(packing, windows, self.device), tokens.new_zeros(1, 1)
        with self._mixers.using(attend):
            return self.run(tokens, taps, first, **self._inputs(attend.positions))[0].features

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
            tokens: Tensor, cached: CachedAttention, taps: Sequence[int], scored: Tensor | None
        ) -> TargetOutput:
            def parts() -> list[Tensor]:
                states, keys = self._split(taps)
                tapped = [result.hidden_states[tap] for tap in states]
                return [*tapped, *self._pieces(done.keys_and_values, keys), lasts[0]]

            program = traced.program(tuple(taps), source, parts)
            features = run_over(program, tokens[..., None].float(), cached)
            last = features[..., -self._width :]
            return TargetOutput(features, score.run(last if scored is None else take(last, scored)))

        self.fused = fused

    def _run(
        self, tokens: Tensor, mask: TreeMask, cache: Any, taps: Sequence[int], scored: Tensor | None
    ) -> TargetOutput:
        cached = cache.attention(mask)
        if self.fused:
            return self.fused(tokens, cached, taps, scored)
        states, keys = self._split(taps)
        with self._mixers.using(CachedMix(cached)) as done, self._tally.counting():
            output = self.run(tokens, states, scored, **self._inputs(cached.positions))[0]
        if not keys:
            return output
        tapped, last = output.features.tensor_split([-self._width], -1)
        features = torch.cat([tapped, *self._pieces(done.keys_and_values, keys), last], -1)
        return output._replace(features=features)

    def _inputs(self, positions: Tensor) -> dict[str, Any]:
        # A padding token's position may be past the end of a table of learned positions.
        return {"position_ids": positions.clamp(max=self.positions - 1), "use_cache": False}

    def _split(self, taps: Sequence[int]) -> tuple[list[int], list[int]]:
        first = self.config.num_hidden_layers + 1
        return [tap for tap in taps if tap < first], [tap - first for tap in taps if tap >= first]

    def _pieces(self, layers: Sequence[tuple[Tensor, Tensor]], wanted: list[int]) -> list[Tensor]:
        if not wanted:
            return []
        parts = [
            each.transpose(1, 2).flatten(2) for n in self._last_numbers() for each in layers[n]
        ]
        joined = torch.cat(parts, -1)
        pieces = F.pad(joined, (0, -joined.shape[2] % self._width)).split(self._width, -1)
        return [pieces[n] for n in wanted]

    def _last_numbers(self) -> list[int]:
        last = {each.window is None: n for n, each in enumerate(self._layers.shapes)}
        require(len(last) == 2, "the target does not have both full and sliding layers")
        return [last[True], last[False]]
