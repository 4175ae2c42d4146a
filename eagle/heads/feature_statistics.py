"""The magnitudes of a head's inputs, measured on a sample of the training data.

Embeddings and features (the target's hidden states) differ in magnitude by about a factor of ten. A
few channels of the features differ from the rest by as much again. A head uses these statistics to
start its weights at the right scale.
"""

from dataclasses import dataclass

from torch import Tensor

# Weights are divided by a channel's scale, so a nearly constant channel needs a lower bound. The
# bound is `_MIN_SHARE_OF_MEDIAN` times the median magnitude of all values, and never below
# `_MIN_SCALE`.
_MIN_SHARE_OF_MEDIAN = 0.01
_MIN_SCALE = 1e-6


@dataclass(frozen=True)
class FeatureStatistics:
    """A sample of a head's inputs, which `Head.initialize` and `Head.weight_scales` are given."""

    features: Tensor
    """The target's features `[tokens, (taps + 1) * hidden]` at some tokens of the training data.

    The taps are the target's inner layers that the head reads. Their hidden states come first, and
    then the target's last hidden state.
    """
    embedding_rms: Tensor
    """The root mean square of the embeddings of some training tokens, as a scalar."""

    @property
    def std(self) -> Tensor:
        """The standard deviation of each channel of `features`. It is safe to divide by."""
        return self.features.std(0, correction=0).maximum(_smallest_safe_scale(self.features))

    def last_state_rms(self, hidden_size: int) -> Tensor:
        """Return the root mean square `[hidden_size]` of each channel of the last hidden state."""
        return channel_rms(self.features[:, -hidden_size:])


def channel_rms(values: Tensor) -> Tensor:
    """Return the root mean square [width] of each channel of `values` [tokens, width]."""
    rms = values.square().mean(0).sqrt()
    return rms.maximum(_smallest_safe_scale(values))


def _smallest_safe_scale(values: Tensor) -> Tensor:
    """Return the lower bound on the scale of a channel of `values`. It is safe to divide by."""
    return (_MIN_SHARE_OF_MEDIAN * values.abs().median()).clamp(min=_MIN_SCALE)
