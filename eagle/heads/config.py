"""The config that every kind of head has, and the checks of its sizes against a target."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from eagle.errors import require
from eagle.heads.validation import PositiveInteger
from eagle.nn.architecture import Architecture


@dataclass(frozen=True, kw_only=True)
class HeadConfig:
    """The sizes of a head, which its constructor is given and keeps as `self.config`.

    To give a head options, derive a frozen dataclass from the `Config` of the head's base class.
    Then set that dataclass as the head's `Config`:

    ```python
    @dataclass(frozen=True, kw_only=True)
    class WideConfig(HeadConfig):
        width: int = 512

        def taps_in(self, target):
            return (target.layers // 2,)
    ```

    Each new field needs a default and a value that JSON can hold. It is stored in config.json,
    and `--head 'module:WideHead(width=256)'` sets it. pydantic checks any value other than the
    default against the field's annotation, so `Annotated[int, Field(gt=0)]` adds a limit.
    """

    vocab_size: PositiveInteger
    """The number of tokens in the target's vocabulary."""
    target_hidden_size: PositiveInteger
    """The width of one of the target's hidden states."""
    draft_vocab_size: PositiveInteger
    """The number of the head's logits. It is `vocab_size`, unless `--draft-vocab-size` is set."""
    levels: PositiveInteger | None = None
    """The most levels that the head can draft, or None for no limit.

    If there is a limit, training covers all of those levels.
    """

    @property
    def embedding_size(self) -> int:
        """The width of the token embeddings that the head reads."""
        return self.target_hidden_size

    @property
    def rope_parameters(self) -> dict[str, Any] | None:
        """The head's RoPE as transformers' `rope_parameters`, or None if the head has no RoPE."""
        return None

    @property
    def soft_cap(self) -> float:
        """The bound c in logits = c * tanh(logits / c). With 0, the logits are not capped."""
        return 0.0

    def taps_in(self, target: Architecture) -> tuple[int, ...]:
        """Return the head's taps: the target's layers whose input states the head reads.

        Layers count from 0 to `target.layers - 1`, and must be listed in ascending order. A
        token's features are its states at these taps, and then the target's last hidden state,
        side by side. By default there are no taps, so the features are the last state alone.
        """
        return ()


def are_ascending_layers(taps: Sequence[int], layers: int | None) -> bool:
    """Say whether `taps` ascend, and are all among the target's `layers`, if those are known."""
    is_ascending = all(lower < higher for lower, higher in pairwise(taps))
    if layers:
        return is_ascending and all(tap in range(layers) for tap in taps)
    return is_ascending and all(tap >= 0 for tap in taps)


def checked_taps(taps: Sequence[int], layers: int | None) -> tuple[int, ...]:
    """Return `taps` as a tuple, after checking that they are ascending layers of the target.

    `layers` is the number of the target's layers, or None if that is not known.
    """
    allowed = f"from 0 to {layers - 1}" if layers else "from 0 on"
    require(
        are_ascending_layers(taps, layers),
        f"the taps {list(taps)} must be ascending layers {allowed}; give --taps",
    )
    return tuple(taps)


def checked_draft_vocab_size(target: Architecture, requested: int | None) -> int:
    """Return the size of a new head's draft vocabulary, which by default is the target's."""
    if not requested:
        return target.vocab_size
    require(
        requested <= target.vocab_size,
        f"--draft-vocab-size is more than the target's {target.vocab_size} tokens",
    )
    return requested
