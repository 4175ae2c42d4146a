"""A stand-in for the target that answers from finished texts, without running a model.

The engine runs its usual rounds on this stand-in. The engine keeps only the features of the
accepted path, which is always the recorded text. So every node at depth d, right or wrong, can be
given the features of the d-th recorded token after the root.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from eagle.core.target import (
    Decoder,
    DraftSupport,
    EncodedImage,
    EncodedInputs,
    ForwardBatch,
    ForwardOutput,
)
from eagle.core.tensors import last_of, to_device
from eagle.text.prompt_images import PromptImage
from eagle.text.token_prompt import TokenPrompt


class Cursor:
    """Replaces the KV cache. It tracks which text each row replays, and the position in it."""

    def __init__(self, rows: int) -> None:
        self.text_indices = list(range(rows))
        self.lengths = [0] * rows

    def commit(self, path: Tensor | None, counts: Sequence[int]) -> None:
        self.lengths = [length + count for length, count in zip(self.lengths, counts, strict=True)]

    def keep_rows(self, rows: Sequence[int]) -> None:
        self.text_indices = [self.text_indices[row] for row in rows]
        self.lengths = [self.lengths[row] for row in rows]

    def join(self, other: Any) -> None:
        raise AssertionError("all the rows of a replay start together")


class RecordedTarget(Decoder):
    """A decoder that returns recorded features, and the recorded next tokens in place of logits.

    `texts` holds each turn's prompt and answer. `features` holds a tensor [tokens - 1, width] for
    each text, because the last token of a text is never run.

    `keys_and_values` holds the target's attention keys and values for each text. It is empty unless
    a drafter reads them. `inputs` holds the encoded audio or source text that each prompt came
    with. It is empty if the target reads only tokens.
    """

    supports: DraftSupport = "tree"
    needs_whole_batch = True  # All the requests start as one batch, in which row i replays text i.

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

        # Each of the next three tensors is the concatenation of all the texts' values. A text's
        # last token has no features, so its features line up with its next tokens, `text[1:]`.
        self._features = torch.cat(list(features))
        self._keys_and_values = torch.cat(list(keys_and_values)) if keys_and_values else None
        self._next_tokens = to_device([token for text in texts for token in text[1:]], self.device)

        lengths = to_device([len(text_features) for text_features in features], self.device)
        self._text_ends = lengths.cumsum(0)
        self._text_starts = self._text_ends - lengths

    def encode_inputs(self, prompt: TokenPrompt) -> EncodedInputs:
        return next(self._inputs)  # The engine calls this once for each text, in order.

    def encode_image(self, image: PromptImage) -> EncodedImage:
        return EncodedImage(image)  # The recorded features already reflect the image.

    def new_cache(self, rows: int, tokens: int = 0) -> Cursor:
        return Cursor(rows)

    def forward(self, batch: ForwardBatch) -> ForwardOutput:
        cursor: Cursor = batch.cache
        if batch.mask is not None:
            # A verification predicts the token after every node.
            indices = self._indices(cursor, batch.mask.depths)
            predicting_indices = indices
        else:
            # A prefill commits the prompts, and predicts only the token after each of them.
            positions = torch.arange(batch.tokens.shape[1], device=self.device)
            indices = self._indices(cursor, positions[None])
            prompt_lengths = batch.counts
            predicting_indices = last_of(indices, prompt_lengths)
            cursor.commit(path=None, counts=prompt_lengths)

        keys_and_values = None
        if batch.wants_keys_and_values and self._keys_and_values is not None:
            keys_and_values = self._keys_and_values[indices]
        return ForwardOutput(
            features=self._features[indices],
            logits=torch.empty(*predicting_indices.shape, 0, device=self.device),
            keys_and_values=keys_and_values,
            next_tokens=self._next_tokens[predicting_indices],
        )

    def _indices(self, cursor: Cursor, offsets: Tensor) -> Tensor:
        """Return the indices [rows, tokens] of the tokens at `offsets` beyond each row's cursor.

        The indices point into the concatenation of all the texts, as `_features` holds it.

        An offset beyond a text's end gives the text's last token. That is harmless, because the
        answer stops before such a node could be accepted.
        """
        text_indices = to_device(cursor.text_indices, self.device)[:, None]
        lengths = to_device(cursor.lengths, self.device)[:, None]
        indices = self._text_starts[text_indices] + lengths + offsets
        return indices.minimum(self._text_ends[text_indices] - 1)
