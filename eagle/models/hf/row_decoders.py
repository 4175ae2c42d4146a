"""Run a transformers model one row at a time, with its own cache and its own attention mask.

This serves the models that cannot follow a tree's mask, such as those with ALiBi or with a
recurrent state that `mixers.py` does not replace.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache
from transformers.cache_utils import DummyLayer, DynamicLayer, DynamicSlidingWindowLayer

from eagle.core.target import DraftSupport, ForwardBatch, ForwardOutput
from eagle.models.decoder import tokens_for_states
from eagle.models.hf.model import HfDecoder, HfOutput

# To find the memory per token, the cache's size is measured after this many tokens and after twice
# as many. With fewer, the measurement would miss DeepSeek-V4's most compressed layers, which add
# one entry for every 128 tokens.
_MEASURED_TOKENS = 128
_KEY_VALUE_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer, DummyLayer)


@dataclass
class _Row:
    """One text, with the model's own cache of it."""

    text: list[int] = field(default_factory=list)  # Every token that has run, committed or not.
    committed: int = 0  # The number of tokens at the start of `text` that are committed.
    cache: Any = None


class _CacheBytes(NamedTuple):
    """The memory that a model's own cache takes for one text."""

    per_token: int
    fixed: int  # The part that does not grow with the text's length, such as recurrent states.


class RowCache:
    """The cache of a batch, which holds a separate transformers cache for each row."""

    def __init__(self, rows: int) -> None:
        self.rows = [_Row() for _ in range(rows)]

    def commit(self, path: Tensor | None, counts: Sequence[int]) -> None:
        """Commit each row's next `counts[row]` tokens.

        `path` is ignored, because the accepted part of a chain is always its start.
        """
        for row, count in zip(self.rows, counts, strict=True):
            row.committed += count

    def keep_rows(self, rows: Sequence[int]) -> None:
        self.rows = [self.rows[row] for row in rows]

    def join(self, other: "RowCache") -> None:
        self.rows += other.rows


class PlainDecoder(HfDecoder):
    """Decodes without drafts, on a cache that may be unable to drop a rejected token."""

    supports: DraftSupport = "plain"

    @property
    def token_bytes(self) -> int:  # type: ignore[override]
        """The cache memory that each token takes."""
        return self._cache_bytes.per_token

    @property
    def state_bytes(self) -> int:  # type: ignore[override]
        """The cache memory that each text takes whatever its length, such as recurrent states."""
        return self._cache_bytes.fixed

    @property
    def state_tokens(self) -> int:  # type: ignore[override]
        """How many tokens take as much memory as `state_bytes`. The engine counts memory in tokens.

        A token takes its `token_bytes` in the cache, plus its last hidden state, which is kept too.
        """
        hidden_state_bytes = self.hf.hidden_size * self.model.dtype.itemsize
        return tokens_for_states(self.state_bytes, self.token_bytes, hidden_state_bytes)

    @cached_property
    @torch.inference_mode()
    def _cache_bytes(self) -> _CacheBytes:
        """The cache's bytes per token and its fixed bytes per text, measured at two lengths."""
        length = min(_MEASURED_TOKENS, max(self.hf.max_positions // 4, 1))
        short_bytes = self._bytes_after(length)
        growth = self._bytes_after(2 * length) - short_bytes
        return _CacheBytes(per_token=math.ceil(growth / length), fixed=max(short_bytes - growth, 0))

    def _bytes_after(self, length: int) -> int:
        row = _Row()
        self._forward(row, start=0, tokens=[0] * length, taps=(), num_scored=1)
        return _bytes_in(row.cache)

    def new_cache(self, rows: int, tokens: int = 0) -> RowCache:
        return RowCache(rows)

    def forward(self, batch: ForwardBatch) -> ForwardOutput:
        """Run each row by itself. This also handles chains of drafts, for `ChainDecoder`."""
        rows = batch.cache.rows
        texts = batch.tokens.tolist()
        if batch.mask is None:
            # A batch without a mask is a prefill, whose tokens are all committed at once.
            outputs = [
                self._continue(row, row.committed, text[:count], batch.taps, scores_all=False)
                for row, text, count in zip(rows, texts, batch.counts, strict=True)
            ]
            batch.cache.commit(path=None, counts=batch.counts)
        else:
            # A batch with a mask is a decoding step or a chain, which the caller commits later.
            # A draft model extends its chain by one token per call. The tokens of its earlier calls
            # are in the cache but not committed, so the new tokens go after them. `mask.depths` has
            # an entry for each of those earlier tokens, and for each new one.
            uncommitted = batch.mask.depths.shape[1] - batch.tokens.shape[1]
            outputs = [
                self._continue(row, row.committed + uncommitted, text, batch.taps, scores_all=True)
                for row, text in zip(rows, texts, strict=True)
            ]

        features = pad_sequence([output.features for output in outputs], batch_first=True)
        logits = pad_sequence([output.logits for output in outputs], batch_first=True)
        return ForwardOutput(features, logits)

    def _continue(
        self, row: _Row, start: int, tokens: list[int], taps: Sequence[int], *, scores_all: bool
    ) -> ForwardOutput:
        """Run `tokens` after a row's first `start` tokens, and return their features and logits.

        The features are [len(tokens), width]. With `scores_all`, the logits are
        [len(tokens), vocab]. Otherwise only the last token gets logits, which are [1, vocab].
        """
        # Tokens past the model's `max_positions` are not run, and their outputs are zeros. Such
        # tokens are either padding, or part of a text that is too long for a draft model.
        start = min(start, self.hf.max_positions - 1)
        fitting = tokens[: self.hf.max_positions - start]
        padding = (0, 0, 0, len(tokens) - len(fitting))

        output = self._forward(row, start, fitting, taps, len(fitting) if scores_all else 1)
        row.text[start:] = fitting

        features = F.pad(output.features[0, -len(fitting) :], padding)
        logits = output.logits[0]
        return ForwardOutput(features, F.pad(logits, padding) if scores_all else logits)

    def _forward(
        self, row: _Row, start: int, tokens: list[int], taps: Sequence[int], num_scored: int
    ) -> HfOutput:
        """Call the model on `tokens`, which follow the row's first `start` tokens.

        Only the last `num_scored` tokens get logits. Each subclass treats the row's cache
        differently.
        """
        inputs = {str(self.hf.cache_argument): row.cache, "use_cache": True}
        output = self._run_row(tokens, taps, num_scored, **inputs)
        row.cache = output.cache
        return output

    def _run_row(
        self, tokens: list[int], taps: Sequence[int], num_scored: int, **inputs: Any
    ) -> HfOutput:
        last_columns = torch.arange(len(tokens) - num_scored, len(tokens))[None]
        return self.hf.run(torch.tensor([tokens], device=self.device), taps, last_columns, **inputs)


class ChainDecoder(PlainDecoder):
    """Verifies chains, on a cache from which rejected tokens can be cropped."""

    supports = "chain"

    @cached_property
    def _has_recurrent_states(self) -> bool:
        """Whether some layer caches a state besides keys and values, such as a recurrent one.

        Such a cache can be cropped only if it has recorded its earlier states.
        """
        layers = DynamicCache(config=self.hf.config).layers
        return any(type(layer) not in _KEY_VALUE_LAYERS for layer in layers)

    def _forward(
        self, row: _Row, start: int, tokens: list[int], taps: Sequence[int], num_scored: int
    ) -> HfOutput:
        """Crop the row's cache back to `start` tokens, and then call the model on `tokens`.

        Only the last `num_scored` tokens get logits.
        """
        rejected = len(row.text) - start
        # A cache can crop recurrent states only back to one that it has recorded. Committed tokens
        # are never cropped, so a new record begins whenever a pass starts right after them.
        restarts_recording = self._has_recurrent_states and start == row.committed
        if row.cache is None:
            # A cache without a config keeps every key, even in a sliding-window layer. The masks
            # still apply the window.
            row.cache = DynamicCache(config=self.hf.config if self._has_recurrent_states else None)
        elif rejected or restarts_recording:
            # Even if no token was rejected, cropping discards the old record.
            row.cache.crop(-rejected)

        if restarts_recording:
            # The cache records its state after each drafted token, so that the next crop can go
            # back to any of them. A prompt needs no such record, because its tokens are never
            # rejected.
            is_prompt = start == 0
            row.cache.activate_past_recording(
                recurrent_states_to_keep=0 if is_prompt else len(tokens)
            )
        return super()._forward(row, start, tokens, taps, num_scored)


class UncachedDecoder(PlainDecoder):
    """Decodes without any cache, by running the whole text again for each token."""

    def _forward(
        self, row: _Row, start: int, tokens: list[int], taps: Sequence[int], num_scored: int
    ) -> HfOutput:
        return self._run_row(row.text[:start] + tokens, taps, num_scored, use_cache=False)


def _bytes_in(cache: Any) -> int:
    """Return the memory of all the tensors in a cache, however its family has nested them."""
    total = 0
    unvisited = [cache]
    visited_ids = set()
    while unvisited:
        part = unvisited.pop()
        if id(part) in visited_ids:
            continue
        visited_ids.add(id(part))
        if isinstance(part, Tensor):
            total += part.nbytes
        elif isinstance(part, dict):
            unvisited.extend(part.values())
        elif isinstance(part, list | tuple):
            unvisited.extend(part)
        elif hasattr(part, "__dict__"):
            unvisited.extend(vars(part).values())
    return total
