"""The interface of a drafter. `eagle.drafters` exports these names."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from eagle.core.target import EncodedInputs
from eagle.core.tree_ops import PLAIN_TREE_OPS, TreeOps


class Shared(NamedTuple):
    """A drafter's work on an earlier text that begins as this prompt does."""

    saved: Any  # The result of `Drafting.save`.
    length: int  # The texts agree in this many tokens, and in the token after them.


@dataclass(frozen=True, kw_only=True)
class Committed:
    """Tokens that the target has run and kept: first a prompt, then each round's accepted path.

    Row r holds `counts[r]` tokens, which is at least one. The rest of the row is padding.
    """

    counts: Sequence[int]
    tokens: Tensor  # [rows, n]
    next_tokens: Tensor  # [rows, n] The token after each. The last one is the next tree's root.
    features: Tensor  # [rows, n, width] The inputs of the tapped layers, then the last state.
    # These two cover every node of the round, accepted or not. They are None for a prompt.
    verified_tokens: Tensor | None = None  # [rows, nodes] Padding is -1.
    verified_logits: Tensor | None = None  # [rows, nodes, vocab]
    keys_and_values: Tensor | None = None  # [rows, n, Drafter.key_value_width]
    encoded: Sequence[EncodedInputs] = ()  # With a prompt, each row's inputs, if it has any.
    # A prompt is always given whole. A drafter that defines `save` may skip what is shared.
    shared: Sequence[Shared | None] = ()
    owners: Sequence[str] = ()  # With a prompt, each row's `Request.owner`.

    def without_first(self, skipped: Sequence[int]) -> "Committed":
        """Return what follows each row's first `skipped[row]` tokens."""
        if not any(skipped):
            return self
        spans = list(map(slice, skipped, self.counts))

        def rest(values: Tensor) -> Tensor:
            return pad_sequence([row[span] for row, span in zip(values, spans, strict=True)], True)

        return self.with_columns([span.stop - span.start for span in spans], rest)

    def with_columns(self, counts: Sequence[int], select: Callable[[Tensor], Tensor]) -> Self:
        """Return a copy in which `select` has been applied to every tensor [rows, n, ...]."""
        keys_and_values = self.keys_and_values
        return replace(
            self,
            counts=counts,
            tokens=select(self.tokens),
            next_tokens=select(self.next_tokens),
            features=select(self.features),
            keys_and_values=None if keys_and_values is None else select(keys_and_values),
        )


@dataclass(frozen=True)
class Guess:
    """The tokens that may follow each frontier node. Their probabilities may sum to under 1."""

    log_probabilities: Tensor  # [rows, nodes, k] in float32. Padding is -inf.
    tokens: Tensor | None = None  # [k] or [rows, nodes, k]. None stands for the ids 0 to k - 1.


class Drafting(ABC):
    """A drafter's state for one batch.

    Its frontier is the deepest nodes of the growing tree. The engine picks those nodes, so every
    tree policy, acceptance rule and schedule works with every drafter.
    """

    @abstractmethod
    def advance(self, committed: Committed) -> None:
        """Read newly committed tokens. Afterwards the frontier holds only the root."""

    @abstractmethod
    def guess(self) -> Guess:
        """Return the distribution of the next token after each node of the frontier."""

    @abstractmethod
    def descend(self, parents: Tensor, tokens: Tensor) -> None:
        """Move down to the nodes `tokens` [rows, nodes]. `parents` index the current frontier."""

    @abstractmethod
    def keep_rows(self, rows: Sequence[int]) -> None:
        """Keep only these rows, in this order. It is called only between rounds."""

    def join(self, other: Self) -> None:
        """Append another batch's rows between rounds. Only a drafter that `joins` needs this."""
        raise NotImplementedError

    def save(self, row: int) -> object:
        """Return a row's work on its text, for a later `Committed.shared`. None shares nothing."""
        return None


class Drafter(ABC):
    """A source of draft tokens. It is loaded once, and serves any number of batches."""

    taps: Sequence[int] = ()  # The target's layers whose inputs it reads.
    key_value_width: int = 0  # It is above 0 if it reads `Committed.keys_and_values`.
    vocabulary: Container[int] | None = None  # The tokens that it can draft. None means all.
    abstains: bool = False  # It often has no guess, so a tree should end where its guesses end.
    noise_share: float = 1.0  # The factor on the target's sampling noise when drafts are ranked.
    joins: bool = False  # It defines `Drafting.join`, so requests can join a running batch.
    capturable: bool = False  # Its state is a `StaticDrafting`, which a CUDA graph can replay.
    tree_ops: TreeOps = PLAIN_TREE_OPS  # Its trees are grown with these.

    @abstractmethod
    def start(self, rows: int, capacity: int) -> Drafting:
        """Begin a batch. No row needs more than `capacity` slots for its text and a tree."""

    def beside_a_model(self) -> "Drafter":
        """Return what drafts in its place under --tree auto, if another drafter never abstains."""
        return self
