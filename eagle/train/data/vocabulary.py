"""The draft vocabulary, and the part of it that one step's softmax covers.

A head may draft only the commonest tokens, which makes its output layer cheaper. A draft id is a
token's index in that smaller vocabulary, and a target id is its usual id.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from eagle.train.data.corpus import MAX_HELD_OUT, Corpus, Sample

_COMMON_SHARE = 0.75  # The commonest tokens fill this share of a step's sampled vocabulary.


@dataclass(frozen=True)
class TokenCounts:
    """How many samples contain each token, and how many tokens the samples have in total."""

    samples_with_token: Tensor
    """The number of samples in which each token occurs at least once: [vocab]."""
    answer_tokens: int
    total_tokens: int

    @staticmethod
    def of(samples: Iterable[Sample], vocab_size: int) -> "TokenCounts":
        samples_with_token = torch.zeros(vocab_size, dtype=torch.long)
        answer_tokens = 0
        total_tokens = 0
        for sample in samples:
            samples_with_token[sample.tokens] += 1  # A repeated index still adds only 1.
            answer_tokens += int(sample.answered.sum())
            total_tokens += len(sample.tokens)
        return TokenCounts(samples_with_token, answer_tokens, total_tokens)


class DraftVocabulary:
    """The tokens that a head can draft: `ids` if they are given, or else the `size` commonest."""

    def __init__(self, counts: TokenCounts, size: int, ids: Tensor | None = None) -> None:
        if ids is None:  # Choose the tokens that occur in the most samples.
            ids = ids_with_highest_scores(scores=counts.samples_with_token, count=size)
        self.ids = ids
        """The target id of each draft id, in ascending order: [size]."""
        self._commonest_first = _ranked(counts.samples_with_token[self.ids])  # These are draft ids.

    def coverage(self, corpus: Corpus) -> float:
        """Estimate the share of the answers' tokens that can be drafted, from some samples."""
        # The samples are spread evenly over the corpus. Reading no more of them than a held-out set
        # has keeps the estimate quick on a large corpus.
        samples = corpus.spaced(max_count=MAX_HELD_OUT)
        answer_tokens = torch.cat([sample.tokens[sample.answered] for sample in samples])
        return float(torch.isin(answer_tokens, self.ids).float().mean())

    def sample(self, size: int, samples: Sequence[Sample], seed: int) -> Tensor | None:
        """Return the draft ids that one step's softmax covers, sorted, or None for all of them.

        First `size` ids are chosen: the commonest ones, and a random draw of the others. The ids
        that occur in `samples` are then added. The target and the head are both normalized over the
        result, so training has the same optimum as with the whole vocabulary.
        """
        if size == 0 or size >= len(self.ids):
            return None
        num_common = int(size * _COMMON_SHARE)
        common_ids = self._commonest_first[:num_common]
        rare_ids = self._commonest_first[num_common:]

        shuffled = torch.randperm(len(rare_ids), generator=torch.Generator().manual_seed(seed))
        drawn_ids = rare_ids[shuffled[: size - num_common]]

        step_tokens = torch.cat([sample.tokens for sample in samples])
        occurring_ids = torch.isin(self.ids, step_tokens).nonzero()[:, 0]
        return torch.cat([common_ids, drawn_ids, occurring_ids]).unique()


def ids_with_highest_scores(scores: Tensor, count: int) -> Tensor:
    """Return the `count` ids that have the highest `scores` [vocab], in ascending order."""
    return _ranked(scores)[:count].sort().values


def _ranked(scores: Tensor) -> Tensor:
    """Return the indices of `scores` from the highest score down. A tie goes to the lower index."""
    return scores.argsort(descending=True, stable=True)
