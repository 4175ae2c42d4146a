"""The sizes of a head's inputs, measured on a sample of the training data."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class FeatureStatistics:
    features: Tensor  # [tokens, width] A sample of the target's features.
    embedding_rms: Tensor  # [] The root mean square of the embeddings.

    @property
    def std(self) -> Tensor:
        """Each channel's standard deviation: [width]."""
        return _floored(self.features.std(0, correction=0), self.features)

    def last_state_rms(self, hidden_size: int) -> Tensor:
        return channel_rms(self.features[:, -hidden_size:])


def channel_rms(values: Tensor) -> Tensor:
    """Return the root mean square [width] of each channel of `values` [tokens, width]."""
    return _floored(values.square().mean(0).sqrt(), values)


def _floored(scale: Tensor, values: Tensor) -> Tensor:
    """Weights are divided by these scales, so a nearly constant channel gets a lower bound."""
    return scale.maximum((0.01 * values.abs().median()).clamp(min=1e-6))
