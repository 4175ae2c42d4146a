"""Make the batches of each training step.

They depend only on the seed and the step, so a resumed run is exact. The gradient does not depend
on how a step's conversations are divided among ranks and forward passes.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from eagle.core.noise import derive_seed
from eagle.train.data.corpus import Corpus, Sample
from eagle.train.data.features import Features


@dataclass(frozen=True)
class TrainingBatch:
    """Column t holds feature t and token t + 1. Its target is feature t + 1."""

    features: Tensor  # [rows, n, width]
    next_tokens: Tensor  # [rows, n]
    next_features: Tensor  # [rows, n, hidden] The target's last hidden state.
    weights: Tensor  # [rows, n] Each column's share of the step's loss. Padding has 0.
    vocabulary: Tensor | None  # The draft ids that the softmax covers. None is all of them.
    # [rows, n] The factor on the draft that begins at each column. None is 1 for all.
    starts: Tensor | None = None


@dataclass(frozen=True)
class Batcher:
    features: Features
    hidden_size: int
    rows: int
    device: torch.device
    prompt_weight: float = 0.0
    noise: Tensor | None = None  # [width] The standard deviation of the feature noise.
    anchors: int | None = None  # Drafts begin at this many random columns. None is at all.

    def batches(
        self,
        samples: Sequence[Sample],
        forwards: Sequence[int] | None = None,
        vocabulary: Tensor | None = None,
        seed: int = 0,
    ) -> Iterator[TrainingBatch]:
        """Yield the batches whose numbers are in `forwards`. A step's weights add up to 1."""
        total = sum(self._weights(sample).sum() for sample in samples)
        # Sorting reduces the padding.
        ordered = sorted(samples, key=lambda sample: len(sample.tokens))
        for number in forwards or range(math.ceil(len(samples) / self.rows)):
            group = ordered[number * self.rows :][: self.rows]
            # Every rank must run every forward pass, so missing batches are filled in with weight
            # 0.
            scale, group = (1 / total, group) if group else (0.0, ordered[:1])
            features = [self.features.read(sample).to(self.device) for sample in group]
            noisy = [self._noisy(*pair, seed) for pair in zip(features, group, strict=True)]
            yield TrainingBatch(
                features=self._padded([each[:-1] for each in noisy]),
                next_tokens=self._padded([sample.tokens[1:] for sample in group]),
                next_features=self._padded([each[1:, -self.hidden_size :] for each in features]),
                weights=self._padded([self._weights(sample) * scale for sample in group]),
                vocabulary=vocabulary,
                starts=self._padded([self._starts(s, seed) for s in group])
                if self.anchors
                else None,
            )

    def _weights(self, sample: Sample) -> Tensor:
        # The mask is shifted with the tokens, because a draft starts from a token of the answer.
        return torch.where(sample.answered[1:], 1.0, self.prompt_weight)

    def _starts(self, sample: Sample, seed: int) -> Tensor:
        """The chosen anchors stand for all the columns that could have been chosen."""
        columns = self._weights(sample).nonzero()[:, 0]
        generator = torch.Generator().manual_seed(derive_seed(seed, sample.index, "anchors"))
        chosen = columns[torch.randperm(len(columns), generator=generator)[: self.anchors]]
        return torch.zeros(len(sample.tokens) - 1).index_fill_(
            0, chosen, len(columns) / len(chosen)
        )

    def _noisy(self, features: Tensor, sample: Sample, seed: int) -> Tensor:
        if self.noise is None:
            return features
        generator = torch.Generator(self.device).manual_seed(derive_seed(seed, sample.index))
        return features + torch.empty_like(features).normal_(generator=generator) * self.noise

    def _padded(self, parts: list[Tensor]) -> Tensor:
        return pad_sequence(parts, batch_first=True).to(self.device)


def samples_of_step(corpus: Corpus, step: int, per_step: int, seed: int) -> list[Sample]:
    epoch, place = divmod(step, math.ceil(len(corpus) / per_step))
    generator = torch.Generator().manual_seed(derive_seed(seed, "epoch", epoch))
    order = torch.randperm(len(corpus), generator=generator)
    return [corpus[index] for index in order[place * per_step :][:per_step].tolist()]
