"""The draft vocabulary, and the part of it that one step's softmax covers."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from eagle.train.data.corpus import MAX_HELD_OUT, Corpus, Sample


@dataclass(frozen=True)
class TokenCounts:
    conversations: Tensor  # [vocab] How many conversations use each token.
    answers: int
    total: int

    @staticmethod
    def of(corpus: Iterable[Sample], vocab_size: int) -> "TokenCounts":
        conversations = torch.zeros(vocab_size, dtype=torch.long)
        answers = total = 0
        for sample in corpus:
            conversations[sample.tokens] += 1
            answers += int(sample.answered.sum())
            total += len(sample.tokens)
        return TokenCounts(conversations, answers, total)


class DraftVocabulary:
    def __init__(self, counts: TokenCounts, size: int, ids: Tensor | None = None) -> None:
        """Take `ids`, or else the commonest tokens. A tie goes to the lower id."""
        if ids is None:
            ids = _ranked(counts.conversations)[:size].sort().values
        self.ids = ids  # [size] The target id of each draft id, in ascending order.
        self._ranked = _ranked(counts.conversations[ids])

    def coverage(self, corpus: Corpus) -> float:
        """Return the share of the answers' tokens that can be drafted."""
        written = torch.cat([each.tokens[each.answered] for each in corpus.spaced(MAX_HELD_OUT)])
        return float(torch.isin(written, self.ids).float().mean())

    def sample(self, size: int, samples: Sequence[Sample], seed: int) -> Tensor | None:
        """Return the commonest draft ids, a random draw of the rest, and those in `samples`.

        None stands for all ids. The target and the head are both normalized over the result, so the
        best head is the same as with the whole vocabulary.
        """
        if not 0 < size < len(self.ids):
            return None
        common, rest = self._ranked[: size * 3 // 4], self._ranked[size * 3 // 4 :]
        order = torch.randperm(len(rest), generator=torch.Generator().manual_seed(seed))
        present = torch.isin(self.ids, torch.cat([sample.tokens for sample in samples]))
        return torch.cat(
            [common, rest[order[: size - len(common)]], present.nonzero()[:, 0]]
        ).unique()


def _ranked(counts: Tensor) -> Tensor:
    return counts.argsort(descending=True, stable=True)
