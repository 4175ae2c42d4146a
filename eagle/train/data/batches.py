"""Make the batch of one forward pass, whose conversations lie end to end in one row.

The noise and the anchors depend only on the seed and the conversation. So the gradient does not
depend on how a step's conversations are divided among ranks and forward passes.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from eagle.core.noise import derive_seed
from eagle.train.data.corpus import Sample


@dataclass(frozen=True)
class TrainingBatch:
    """Column t holds feature t and token t + 1. Its target is feature t + 1."""

    features: Tensor  # [1, n, width]
    next_tokens: Tensor  # [1, n]
    next_features: Tensor  # [1, n, hidden] The target's last hidden state.
    labels: Tensor  # [1, n] Token t + 2, or -1 after the end of the text.
    vocabulary: Tensor | None  # The draft ids that the softmax covers. None is all of them.
    # The rest is on the CPU, so that a step can choose its columns without waiting for a GPU.
    lengths: Sequence[int]  # The columns of each conversation.
    weights: Tensor  # [n] Each column's share of the step's loss.
    starts: Tensor | None  # [n] The factor on the draft that begins at each column. None is 1.


@dataclass(frozen=True)
class Batcher:
    hidden_size: int
    device: torch.device
    prompt_weight: float = 0.0
    noise: Tensor | None = None  # [width] The standard deviation of the feature noise.
    anchors: int | None = None  # Drafts begin at this many random columns. None is at all.

    def batch(
        self,
        samples: Sequence[Sample],
        features: Sequence[Tensor],
        scale: float,  # The factor on the columns' weights.
        vocabulary: Tensor | None = None,
        seed: int = 0,
    ) -> TrainingBatch:
        features = [self._moved(each).float() for each in features]
        inputs = [self._noisy(*pair, seed)[:-1] for pair in zip(features, samples, strict=True)]
        labels = [F.pad(sample.tokens[2:], (0, 1), value=-1) for sample in samples]
        return TrainingBatch(
            features=torch.cat(inputs)[None],
            next_tokens=self._moved(torch.cat([sample.tokens[1:] for sample in samples]))[None],
            next_features=torch.cat([each[1:, -self.hidden_size :] for each in features])[None],
            labels=self._moved(torch.cat(labels))[None],
            vocabulary=None if vocabulary is None else self._moved(vocabulary),
            lengths=[len(sample.tokens) - 1 for sample in samples],
            weights=torch.cat(list(map(self._weights, samples))) * scale,
            starts=torch.cat([self._starts(s, seed) for s in samples]) if self.anchors else None,
        )

    def scale_for(self, samples: Sequence[Sample]) -> float:
        """Return the scale with which the weights of these conversations add up to 1."""
        return 1 / sum(float(self._weights(sample).sum()) for sample in samples)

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

    def _moved(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, non_blocking=self.device.type != "cpu")
