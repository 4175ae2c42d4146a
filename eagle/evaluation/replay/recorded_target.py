"""A stand-in for the target that answers from a finished text.

The engine's round runs unchanged. Only the accepted path's features are ever read, and that path
is the recorded text. So a node at depth d gets the features of the d-th token after the root.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from eagle.core.target import Decoder, DraftSupport, EncodedInputs, ForwardBatch, ForwardOutput
from eagle.core.tensors import last_of, to_device
from eagle.text.token_prompt import TokenPrompt


class Cursor:
    """The stand-in's cache. It holds each row's turn, and how far that turn has come."""

    def __init__(self, rows: int) -> None:
        self.turns, self.lengths = list(range(rows)), [0] * rows

    def commit(self, path: Tensor | None, counts: Sequence[int]) -> None:
        self.lengths = [length + n for length, n in zip(self.lengths, counts, strict=True)]

    def keep_rows(self, rows: Sequence[int]) -> None:
        self.turns, self.lengths = ([of[row] for row in rows] for of in (self.turns, self.lengths))

    def join(self, other: Any) -> None:
        raise AssertionError("all the rows of a replay start together")


class RecordedTarget(Decoder):
    """A decoder that returns recorded features, and the recorded tokens in place of logits."""

    supports: DraftSupport = "tree"
    needs_whole_batch = True  # Row i of the one batch is turn i.

    def __init__(
        self,
        texts: Sequence[Sequence[int]],
        features: Sequence[Tensor],
        keys_and_values: Sequence[Tensor],
        inputs: Sequence[EncodedInputs],
        vocab_size: int,
    ) -> None:
        self.device = features[0].device
        self.vocab_size = vocab_size
        self._inputs = iter(inputs)
        # All the turns lie end to end in these tensors.
        self._features = torch.cat(list(features))
        self._keys_and_values = torch.cat(list(keys_and_values)) if keys_and_values else None
        self._next_tokens = to_device([token for text in texts for token in text[1:]], self.device)
        counts = to_device(list(map(len, features)), self.device)
        self._ends = counts.cumsum(0)
        self._starts = self._ends - counts

    def encode_inputs(self, prompt: TokenPrompt) -> EncodedInputs:
        return next(self._inputs)  # The engine asks in the order of the turns.

    def new_cache(self, rows: int, tokens: int = 0) -> Cursor:
        return Cursor(rows)

    def forward(self, batch: ForwardBatch) -> ForwardOutput:
        cursor: Cursor = batch.cache
        if batch.mask is not None:
            places = self._places(cursor, batch.mask.depths)
            scored = places
        else:
            columns = torch.arange(batch.tokens.shape[1], device=self.device)
            places = self._places(cursor, columns[None])
            scored = last_of(places, batch.counts)
            cursor.commit(None, batch.counts)
        keys_and_values = None
        if batch.wants_keys_and_values and self._keys_and_values is not None:
            keys_and_values = self._keys_and_values[places]
        return ForwardOutput(
            features=self._features[places],
            logits=torch.empty(*scored.shape, 0, device=self.device),
            keys_and_values=keys_and_values,
            next_tokens=self._next_tokens[scored],
        )

    def _places(self, cursor: Cursor, depths: Tensor) -> Tensor:
        """Return where the tokens lie that are `depths` [rows, n] beyond each row's cursor.

        A node beyond a text's end gets its last token. The answer stops before that matters.
        """
        turns = to_device(cursor.turns, self.device)[:, None]
        lengths = to_device(cursor.lengths, self.device)[:, None]
        places = self._starts[turns] + lengths + depths
        return places.minimum(self._ends[turns] - 1)
