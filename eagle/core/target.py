"""What the engine needs from a target model and from its KV cache."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from eagle.core.pages import ModelPages
from eagle.core.source import Encoded, SourcedPrompt
from eagle.core.step_downs import StepDown
from eagle.core.tree_mask import TreeMask

DraftSupport = Literal["tree", "chain", "plain"]  # The widest drafts that a decoder can verify.


class Cache(Protocol):
    """Each row is a committed prefix, followed by scratch slots that a forward pass fills."""

    def commit(self, path: Tensor | None, counts: Sequence[int]) -> None:
        """Add the first `counts[row]` scratch slots of `path` [rows, n] to each row's prefix.

        A `path` of None stands for the slots 0, 1, 2 and so on.
        """

    def keep_rows(self, rows: Sequence[int]) -> None:
        """Keep only these rows, in this order."""

    def join(self, other: Any) -> None:
        """Append the rows of another cache of the same model."""


class ShareableCache(Cache, Protocol):
    def save(self, row: int) -> "SavedPrefix":
        """Return a row's prefix. It stays as it is, whatever the row does later."""

    def restore(self, row: int, saved: Any, length: int) -> None:
        """Start an empty row from what is `reusable` of a prefix's first `length` tokens."""


class SavedPrefix(Protocol):
    def reusable(self, length: int) -> int:
        """Return how many of its first `length` tokens a row can start from."""


class TargetOutput(NamedTuple):
    features: Tensor  # [rows, n, width] The inputs of the tapped layers, then the last state.
    logits: Tensor  # [rows, n, vocab] A prefill returns only each row's last: [rows, 1, vocab].


class Decoder(Protocol):
    """A loaded language model. `taps` names the layers whose inputs it returns as features."""

    supports: DraftSupport
    # Its caches are a `ShareableCache`, which can also take a prompt in parts.
    shares_prefixes: bool = False
    pages: ModelPages | None = None  # It is None if the model keeps a cache of its own.
    token_bytes: int = 0  # The memory that each token takes in its cache.
    state_bytes: int = 0  # The memory that each text takes besides, as recurrent states do.
    state_tokens: int = 0  # A pool counts those states as this many tokens.
    step_downs: Iterable[StepDown] = ()  # The faster ways that it runs without, and why.
    device: torch.device
    vocab_size: int

    def experts_read(self) -> Tensor | None:
        """Return the distinct experts that a layer read in the last forward pass, on average."""
        return None

    def new_cache(self, rows: int, tokens: int = 0) -> Cache:
        """Return empty rows. The model's store makes room for `tokens` now, and grows later."""
        raise NotImplementedError

    def prefill(
        self, tokens: Tensor, counts: Sequence[int], cache: Any, taps: Sequence[int] = ()
    ) -> TargetOutput:
        """Run the right-padded `tokens` [rows, n], and commit them to the cache."""
        raise NotImplementedError

    def verify(
        self, tokens: Tensor, mask: TreeMask, cache: Any, taps: Sequence[int] = ()
    ) -> TargetOutput:
        """Run `tokens` [rows, n] under `mask`, and leave them in the cache's scratch slots."""
        raise NotImplementedError


class EncoderDecoder(Decoder, Protocol):
    """A `Decoder` whose prompts carry a source."""

    def encode(self, prompt: SourcedPrompt) -> Encoded:
        """Run the encoder."""

    def attend_to(self, cache: Any, rows: Sequence[Encoded]) -> None:
        """Give each row of an empty cache its source."""
