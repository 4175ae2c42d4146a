"""Make the batch of one forward pass, whose conversations lie end to end in one row.

A *column* is a position in that row, and a *feature* is the target's hidden states for one token.
Some heads draft only from a few random columns, which are called *anchors*.

The anchors, and the noise that is added to the features, depend only on the seed and the
conversation. So the gradient does not depend on how a step's conversations are divided among ranks
and forward passes.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from eagle.backends.devices import hardware_of
from eagle.core.noise import derive_seed
from eagle.train.data.corpus import Sample

NO_LABEL = -1  # The label if there is no token to predict, or if the head cannot draft that token.


@dataclass(frozen=True)
class TrainingBatch:
    """The inputs and targets of one forward pass, as one row of `length` columns.

    At column t the head reads feature t and token t + 1. It should predict feature t + 1, from
    which the target's distribution over token t + 2 follows. A conversation therefore has one
    column fewer than it has tokens.

    `lengths`, `loss_weights` and `anchor_weights` are on the CPU, so that a step can choose its
    columns without waiting for a GPU.
    """

    features: Tensor
    """The target's feature t, with any noise added: [1, length, width]."""
    next_tokens: Tensor
    """Token t + 1: [1, length]."""
    next_features: Tensor
    """The target's last hidden state at t + 1, without noise: [1, length, hidden]."""
    labels: Tensor
    """Token t + 2, or `NO_LABEL` at a conversation's last column: [1, length]."""
    vocabulary: Tensor | None
    """The indices into the draft vocabulary that this step's softmax covers, or None for all."""
    lengths: Sequence[int]
    """The number of columns in each conversation."""
    loss_weights: Tensor
    """Each column's share of the step's loss: [length]."""
    anchor_weights: Tensor | None
    """The factor on the loss of the draft that begins at each column: [length].

    The factor is 0 at the columns that are not anchors. None means that every column has a draft.
    """
    samples: Sequence[Sample] = ()
    """The conversations that the row holds."""

    @property
    def vocabulary_rows(self) -> Tensor | slice:
        """An index that selects `vocabulary` from anything that has a row for each draft id."""
        return slice(None) if self.vocabulary is None else self.vocabulary


@dataclass(frozen=True)
class Batcher:
    """Turns conversations and their features into training batches."""

    hidden_size: int
    """The width of the target's last hidden state, which is the last part of each feature."""
    device: torch.device
    prompt_weight: float = 0.0
    """The weight of a token outside the answers. An answer's token has the weight 1."""
    noise: Tensor | None = None
    """The standard deviation of the noise that is added to each channel of a feature: [width]."""
    anchors: int | None = None
    """Drafts begin at this many random columns of each conversation. None means at all columns."""
    skips_images: bool = False
    """Whether the head reads a conversation without the positions of its images."""

    def as_read(self, sample: Sample) -> Sample:
        """Return the part of `sample` that the head reads."""
        return sample.without_images() if self.skips_images else sample

    def batch(
        self,
        samples: Sequence[Sample],
        features: Sequence[Tensor],
        scale: float,
        vocabulary: Tensor | None = None,
        seed: int = 0,
    ) -> TrainingBatch:
        """Lay `samples` end to end, each with its `features` [tokens, width].

        `scale` multiplies every column's weight. With the scale from `loss_scale_for`, the weights
        add up to 1, so the loss is a mean. `vocabulary` lists the draft ids that the step's softmax
        covers, or is None for all of them.
        """
        if self.skips_images:
            features = [
                sample_features[sample.text_positions] if sample.images else sample_features
                for sample, sample_features in zip(samples, features, strict=True)
            ]
        samples = [self.as_read(sample) for sample in samples]

        # Column t reads feature t and token t + 1. It should predict token t + 2 and the last
        # hidden state at t + 1. That state is the last `hidden_size` numbers of a feature.
        inputs = []
        next_features = []
        labels = []
        for sample, sample_features in zip(samples, features, strict=True):
            clean_features = self._to_device(sample_features).float()
            inputs.append(self._with_noise(clean_features, sample, seed)[:-1])
            next_features.append(clean_features[1:, -self.hidden_size :])
            labels.append(F.pad(sample.tokens[2:], (0, 1), value=NO_LABEL))

        next_tokens = torch.cat([sample.tokens[1:] for sample in samples])
        loss_weights = torch.cat([self._column_weights(sample) for sample in samples]) * scale
        anchor_weights = None
        if self.anchors:
            anchor_weights = torch.cat([self._anchor_weights(sample, seed) for sample in samples])

        return TrainingBatch(
            features=torch.cat(inputs)[None],
            next_tokens=self._to_device(next_tokens)[None],
            next_features=torch.cat(next_features)[None],
            labels=self._to_device(torch.cat(labels))[None],
            vocabulary=None if vocabulary is None else self._to_device(vocabulary),
            lengths=[len(sample.tokens) - 1 for sample in samples],
            loss_weights=loss_weights,
            anchor_weights=anchor_weights,
            samples=samples,
        )

    def loss_scale_for(self, samples: Sequence[Sample]) -> float:
        """Return the scale with which the weights of these conversations add up to 1."""
        return 1 / sum(
            float(self._column_weights(self.as_read(sample)).sum()) for sample in samples
        )

    def _column_weights(self, sample: Sample) -> Tensor:
        """Return the unscaled weight of each of a conversation's columns."""
        # The draft at column t starts from token t + 1, so the mask is shifted by one. Answer
        # tokens get the full weight, because in decoding every draft starts from one of them.
        return torch.where(sample.answered[1:], 1.0, self.prompt_weight)

    def _anchor_weights(self, sample: Sample, seed: int) -> Tensor:
        """Choose a conversation's anchors at random. Return a factor for each of its columns.

        The factor is 0 except at the anchors. There it is large enough that the anchors together
        weigh as much as all the columns that could have been chosen.
        """
        candidates = self._column_weights(sample).nonzero()[:, 0]
        generator = torch.Generator().manual_seed(derive_seed(seed, sample.index, "anchors"))
        shuffled = torch.randperm(len(candidates), generator=generator)
        anchors = candidates[shuffled[: self.anchors]]

        weights = torch.zeros(len(sample.tokens) - 1)
        return weights.index_fill_(0, anchors, len(candidates) / len(anchors))

    def _with_noise(self, features: Tensor, sample: Sample, seed: int) -> Tensor:
        if self.noise is None:
            return features
        generator = torch.Generator(self.device).manual_seed(derive_seed(seed, sample.index))
        return features + torch.empty_like(features).normal_(generator=generator) * self.noise

    def _to_device(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, non_blocking=hardware_of(self.device).is_asynchronous)
