"""A stand-in for the target that answers from a finished text, and the rule that reads it.

The engine's round runs unchanged. Only the accepted path's features are ever read, and that path
is the recorded text. So a node at depth d gets the features of the d-th token after the root.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from eagle.acceptance.exact import follow
from eagle.core.noise import Noise
from eagle.core.records import Generation
from eagle.core.rule import AcceptRule, Verdict
from eagle.core.sampling import Sampler
from eagle.core.source import Encoded, SourcedPrompt
from eagle.core.target import Decoder, DraftSupport, TargetOutput
from eagle.core.tensors import to_device
from eagle.core.tree import Tree
from eagle.core.tree_mask import TreeMask
from eagle.logits.processors import Processors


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
    """In place of logits, it returns the id of the recorded next token: [rows, nodes, 1]."""

    supports: DraftSupport = "tree"

    def __init__(
        self,
        texts: Sequence[Sequence[int]],
        features: Sequence[Tensor],
        encoded: Sequence[Encoded],
        vocab_size: int,
    ) -> None:
        self.device, self.vocab_size = features[0].device, vocab_size
        self._turns, self._encoded = features, iter(encoded)
        self._features = torch.cat(list(features))
        self._following = to_device([token for text in texts for token in text[1:]], self.device)
        counts = to_device(list(map(len, features)), self.device)
        self._ends = counts.cumsum(0)
        self._starts = self._ends - counts

    def encode(self, prompt: SourcedPrompt) -> Encoded:
        return next(self._encoded)  # The engine asks in the order of the turns.

    def attend_to(self, cache: Cursor, rows: Sequence[Encoded]) -> None:
        """The recorded features have already seen their sources."""

    def new_cache(self, rows: int, tokens: int = 0) -> Cursor:
        return Cursor(rows)

    def prefill(
        self, tokens: Tensor, counts: Sequence[int], cache: Cursor, taps: Sequence[int] = ()
    ) -> TargetOutput:
        cache.commit(None, counts)
        prompts = [turn[:count] for turn, count in zip(self._turns, counts, strict=True)]
        last = self._after(cache, tokens.new_full((len(counts), 1), -1))
        return TargetOutput(pad_sequence(prompts, batch_first=True), last.logits)

    def verify(
        self, tokens: Tensor, mask: TreeMask, cache: Cursor, taps: Sequence[int] = ()
    ) -> TargetOutput:
        return self._after(cache, mask.depths)

    def _after(self, cache: Cursor, depths: Tensor) -> TargetOutput:
        """A node beyond a text's end gets its last token. The answer stops before that matters."""
        turns = to_device(cache.turns, self.device)[:, None]
        places = self._starts[turns] + to_device(cache.lengths, self.device)[:, None] + depths
        places = places.minimum(self._ends[turns] - 1)
        return TargetOutput(self._features[places], self._following[places][:, :, None])


class RecordedRule(AcceptRule):
    """The exact rule, with the tokens of a `RecordedTarget` in place of drawn ones."""

    lossless = needs_whole_batch = True

    def __call__(self, tree: Tree, logits: Tensor, sampler: Sampler, noise: Noise) -> Verdict:
        return follow(tree, logits[:, :, 0])


class RecordedProcessors(Processors):
    """The recorded tokens have been through the processors. A grammar still limits the drafts."""

    def __call__(
        self, answers: Sequence[Generation], tree: Tree, logits: Tensor
    ) -> tuple[Tree, Tensor]:
        return tree, logits
