"""What every head is: its configuration, and the three steps that training and decoding share."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from torch import Tensor, nn

from eagle._errors import require
from eagle.nn._architecture import Architecture
from eagle.nn._layer import Attend

HeadKind = Literal["eagle1", "eagle3"]


@dataclass(frozen=True)
class HeadConfig:
    kind: HeadKind
    shape: Architecture
    target_hidden_size: int
    draft_vocab_size: int
    fc_bias: bool = False
    # The rest is EAGLE-3's. A tap is a target layer whose input the head reads.
    taps: tuple[int, ...] | None = ()  # None is upstream's three, which depend on the target
    fc_norm: bool = False  # a norm for each tap
    norm_before_fc: bool = False  # one norm over the joined taps
    norm_output: bool = False  # feed back the normed output
    norm_before_residual: bool = False

    @property
    def tap_count(self) -> int:
        return 3 if self.taps is None else len(self.taps)

    def taps_in(self, target: Architecture) -> tuple[int, ...]:
        taps = default_taps(target) if self.taps is None else self.taps
        require(
            all(a < b for a, b in pairwise([-1, *taps, target.layers])),
            f"the taps {list(taps)} must be ascending layers from 0 to {target.layers - 1}; "
            "give --taps",
        )
        return taps


def default_taps(target: Architecture) -> tuple[int, ...]:
    return 2, target.layers // 2, target.layers - 3


class Head(nn.Module):
    """From a state at position t and token t + 1, a head predicts the state at t + 1.

    Tensors are [rows, tokens, width]. The target's features are its taps, then its last hidden
    state after the final norm, side by side.
    """

    fc: nn.Linear
    layers: nn.ModuleList
    lm_head: nn.Linear | None  # None where the target's serves

    def __init__(self, config: HeadConfig) -> None:
        super().__init__()
        self.config = config

    def project(self, features: Tensor) -> Tensor:
        """The state at positions that the target has run."""
        raise NotImplementedError

    def forward(self, embeddings: Tensor, state: Tensor, attend: Attend) -> Tensor:
        raise NotImplementedError

    def readout(self, state: Tensor) -> Tensor:
        """What the output layer reads."""
        raise NotImplementedError
