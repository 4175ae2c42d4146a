"""Run a transformers model one row at a time, with the model's own attention mask.

This is for models that cannot follow a tree's mask, such as those with ALiBi or a recurrent state.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache
from transformers.cache_utils import DummyLayer, DynamicLayer, DynamicSlidingWindowLayer

from eagle.core.target import DraftSupport, ForwardBatch, ForwardOutput
from eagle.core.tree_mask import TreeMask
from eagle.models.hf.decoder import HfDecoder

# A cache is measured after this many tokens, and after twice as many. DeepSeek-V4's coarsest layers
# add one entry for this many.
_MEASURED_TOKENS = 128
_PLAIN_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer, DummyLayer)


@dataclass
class _Row:
    # Every token that was run, including the scratch tokens.
    text: list[int] = field(default_factory=list)
    committed: int = 0
    cache: Any = None


class RowCache:
    def __init__(self, rows: int) -> None:
        self.rows = [_Row() for _ in range(rows)]

    def commit(self, path: Tensor | None, counts: Sequence[int]) -> None:
        """In a chain, the accepted path is always the first slots."""
        for row, count in zip(self.rows, counts, strict=True):
            row.committed += count

    def keep_rows(self, rows: Sequence[int]) -> None:
        self.rows = [self.rows[row] for row in rows]

    def join(self, other: "RowCache") -> None:
        self.rows += other.rows


class PlainDecoder(HfDecoder):
    """Uses the model's own cache, which may be unable to drop a token."""

    supports: DraftSupport = "plain"

    @property
    def token_bytes(self) -> int:  # type: ignore[override]
        return self._cache_bytes[0]

    @property
    def state_bytes(self) -> int:  # type: ignore[override]
        return self._cache_bytes[1]

    @property
    def state_tokens(self) -> int:  # type: ignore[override]
        return self._tokens_for_states()

    @cached_property
    @torch.inference_mode()
    def _cache_bytes(self) -> tuple[int, int]:
        """Return the memory that the model's own cache takes for each token, and for each text."""
        length = min(_MEASURED_TOKENS, max(self.positions // 4, 1))
        sizes = []
        for tokens in (length, 2 * length):
            row = _Row()
            self._forward(row, 0, [0] * tokens, taps=(), scored=1)
            sizes.append(_bytes_in(row.cache))
        growth = sizes[1] - sizes[0]
        return math.ceil(growth / length), max(sizes[0] - growth, 0)

    def new_cache(self, rows: int, tokens: int = 0) -> RowCache:
        return RowCache(rows)

    def forward(self, batch: ForwardBatch) -> ForwardOutput:
        if batch.mask is None:
            return self._prefill(batch.tokens, batch.counts, batch.cache, batch.taps)
        return self._verify(batch.tokens, batch.mask, batch.cache, batch.taps)

    def _prefill(
        self, tokens: Tensor, counts: Sequence[int], cache: RowCache, taps: Sequence[int]
    ) -> ForwardOutput:
        outputs = [
            self._continue(row, row.committed, text[:count], taps, every=False)
            for row, text, count in zip(cache.rows, tokens.tolist(), counts, strict=True)
        ]
        cache.commit(None, counts)
        return _stacked(outputs)

    def _verify(
        self, tokens: Tensor, mask: TreeMask, cache: RowCache, taps: Sequence[int]
    ) -> ForwardOutput:
        earlier = mask.depths.shape[1] - tokens.shape[1]  # These levels are still in scratch slots.
        outputs = [
            self._continue(row, row.committed + earlier, text, taps, every=True)
            for row, text in zip(cache.rows, tokens.tolist(), strict=True)
        ]
        return _stacked(outputs)

    def _continue(
        self, row: _Row, start: int, tokens: list[int], taps: Sequence[int], *, every: bool
    ) -> ForwardOutput:
        """Run `tokens` after a row's first `start` tokens.

        Score `every` token, or only the last.
        """
        # Positions past the model's limit hold only padding, or text that is too long for a draft
        # model. The outputs there need only the right shape.
        start = min(start, self.positions - 1)
        fitting = tokens[: self.positions - start]
        count = len(fitting)
        output = self._forward(row, start, fitting, taps, count if every else 1)
        row.text[start:] = fitting
        padding = (0, 0, 0, len(tokens) - count)
        features, logits = F.pad(output.features[0, -count:], padding), output.logits[0]
        return ForwardOutput(features, F.pad(logits, padding) if every else logits)

    def _forward(
        self, row: _Row, start: int, tokens: list[int], taps: Sequence[int], scored: int
    ) -> ForwardOutput:
        cache = {str(self.cache_argument): row.cache, "use_cache": True}
        output, row.cache = self._run_row(tokens, taps, scored, **cache)
        return output

    def _run_row(
        self, tokens: list[int], taps: Sequence[int], scored: int, **inputs: Any
    ) -> tuple[ForwardOutput, Any]:
        columns = torch.arange(len(tokens) - scored, len(tokens))[None]
        return self.run(torch.tensor([tokens], device=self.device), taps, columns, **inputs)


class ChainDecoder(PlainDecoder):
    """Uses a cache that can be cropped."""

    supports = "chain"

    @cached_property
    def _records_past(self) -> bool:
        """Whether a layer caches more than keys and values, and must be told to keep its past."""
        layers = DynamicCache(config=self.config).layers
        return any(type(layer) not in _PLAIN_LAYERS for layer in layers)

    def _forward(
        self, row: _Row, start: int, tokens: list[int], taps: Sequence[int], scored: int
    ) -> ForwardOutput:
        dropped = len(row.text) - start
        starts_round = self._records_past and start == row.committed
        if row.cache is None:
            # Without a config, the cache keeps every key and leaves any window to the masks.
            row.cache = DynamicCache(config=self.config if self._records_past else None)
        elif dropped or starts_round:
            row.cache.crop(-dropped)
        if starts_round:
            # A state is kept after each token that follows the prompt, until the next crop.
            row.cache.activate_past_recording(recurrent_states_to_keep=len(tokens) if start else 0)
        return super()._forward(row, start, tokens, taps, scored)


class UncachedDecoder(PlainDecoder):
    """Runs the whole text again for each token."""

    def _forward(
        self, row: _Row, start: int, tokens: list[int], taps: Sequence[int], scored: int
    ) -> ForwardOutput:
        return self._run_row(row.text[:start] + tokens, taps, scored, use_cache=False)[0]


def _bytes_in(cache: Any) -> int:
    """Return the memory of the tensors in a cache. Each family arranges them in its own way."""
    total = 0
    waiting = [cache]
    visited = set()
    while waiting:
        part = waiting.pop()
        if id(part) in visited:
            continue
        visited.add(id(part))
        if isinstance(part, Tensor):
            total += part.nbytes
        elif isinstance(part, dict):
            waiting.extend(part.values())
        elif isinstance(part, list | tuple):
            waiting.extend(part)
        elif hasattr(part, "__dict__"):
            waiting.extend(vars(part).values())
    return total


def _stacked(outputs: Sequence[ForwardOutput]) -> ForwardOutput:
    features = pad_sequence([output.features for output in outputs], batch_first=True)
    logits = pad_sequence([output.logits for output in outputs], batch_first=True)
    return ForwardOutput(features, logits)
