"""The interface of a drafter. `eagle.drafters` exports these names.

A drafter answers one question: which tokens are likely to follow each node of the *frontier*, the
deepest level of the tree so far? The engine chooses the nodes, so any drafter works with any tree
policy and acceptance rule. The engine calls a drafter in this order:

    drafting = drafter.start(rows, capacity)
    drafting.advance(prompt)
    for each round:
        drafting.begin_tree(cache)               # This is only for a drafter that runs the target.
        for each level of the tree:
            guess = drafting.guess()
            drafting.descend(parents, tokens)    # This is skipped after the last level.
        drafting.advance(accepted_path)
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from eagle.core.picking import BestTokens, RankingNoise
from eagle.core.target import EncodedInputs
from eagle.core.target_cache import TargetCache
from eagle.core.tree_ops import PLAIN_TREE_OPS, TreeOps


class Shared(NamedTuple):
    """A drafter's saved state for an earlier text that starts with the same tokens as a prompt."""

    saved: Any
    """What `Drafting.save` returned for the earlier text."""
    length: int
    """How many tokens of the prompt the drafter may skip.

    The two texts must agree in their first `length + 1` tokens, because a head's state at each
    position also depends on the next token.
    """


@dataclass(frozen=True, kw_only=True)
class Committed:
    """Tokens that the target has run and kept: first a prompt, then each round's accepted path.

    Row `r` holds `counts[r]` tokens, which is at least one. The rest of the row is padding, so the
    `tokens` axis of the tensors has the length `max(counts)`.

    Suppose that the prompt is `a b c`, and that the target continues it with `d`. Then `tokens` is
    `a b c`, `next_tokens` is `b c d`, and `d` is the root of the first tree. If that round accepts
    the draft `e` and the target adds `f`, the next `tokens` is `d e` and `next_tokens` is `e f`.
    """

    counts: Sequence[int]
    """The number of tokens in each row."""
    tokens: Tensor
    """`[rows, tokens]` The tokens that the target has run."""
    next_tokens: Tensor
    """`[rows, tokens]` The token that follows each of `tokens`. A row's last is the next root."""
    features: Tensor
    """`[rows, tokens, (len(taps) + 1) * hidden_size]` The target's hidden states at `tokens`.

    The inputs of the layers in `Drafter.taps` come first, and then the last hidden state, which is
    what the target's output layer reads.
    """
    verified_tokens: Tensor | None = None
    """`[rows, nodes]` Every node of the last round's tree, accepted or not. Padding is -1.

    This field and `verified_logits` are None for a prompt.
    """
    verified_logits: Tensor | None = None
    """`[rows, nodes, vocab]` The target's logits after each of `verified_tokens`."""
    encoded: Sequence[EncodedInputs] = ()
    """Each row's encoded source text or recording, if the target reads one.

    This field, `shared` and `owners` are given only with a prompt.
    """
    shared: Sequence[Shared | None] = ()
    """For each row, a state that the drafter saved earlier and may start from, or None.

    This field comes only with a prompt. A drafter is free to ignore it, because the prompt is
    always given whole.
    """
    owners: Sequence[str] = ()
    """Who sent each row's request. This field is given only with a prompt.

    The memory drafter uses it to draft only from the same owner's earlier answers.
    """
    keys_and_values: Tensor | None = None
    """`[rows, tokens, width]` The target's keys and values, if `Drafter.key_value_width` > 0."""

    def without_first(self, skipped: Sequence[int]) -> "Committed":
        """Return a copy without the first `skipped[row]` tokens of each row."""
        if not any(skipped):
            return self
        spans = [slice(start, end) for start, end in zip(skipped, self.counts, strict=True)]

        def cut(values: Tensor) -> Tensor:
            rows = [row[span] for row, span in zip(values, spans, strict=True)]
            return pad_sequence(rows, batch_first=True)

        counts = [span.stop - span.start for span in spans]
        return self.map_token_tensors(counts, cut)

    def map_token_tensors(self, counts: Sequence[int], select: Callable[[Tensor], Tensor]) -> Self:
        """Return a copy with new `counts`, and with `select` applied to each per-token tensor."""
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
    """The tokens that a drafter proposes after each node of the frontier."""

    log_probabilities: Tensor
    """`[rows, nodes, guesses]` in float32.

    Padding is `-inf`. A node's probabilities need not sum to 1.
    """
    tokens: Tensor | None = None
    """`[guesses]` or `[rows, nodes, guesses]` The proposed token ids.

    None stands for the ids 0 to `guesses - 1`.
    """


class Drafting(ABC):
    """A drafter's state for one batch of requests, such as a head's KV cache."""

    @abstractmethod
    def advance(self, committed: Committed) -> None:
        """Read the prompt, or the tokens that one or several rounds have added to each row.

        Discard whatever was computed for the last tree. Afterwards each row's frontier is a single
        node, the root, whose token is `committed.next_tokens[row, committed.counts[row] - 1]`.
        """

    def begin_tree(self, cache: TargetCache) -> None:  # noqa: B027
        """Take the target's cache for the tree that is about to be grown.

        The engine calls this only if `Drafter.runs_target` is true. The cache has the batch's
        present rows, and is valid in `guess` and `descend` until this tree is finished.
        """

    @abstractmethod
    def guess(self) -> Guess:
        """Return the distribution of the next token after each node of the frontier."""

    def best_tokens(self, count: int, noise: RankingNoise | None) -> BestTokens | None:
        """Return each node's `count` best tokens as lists, or None to have `guess` called instead.

        This is an optional shortcut for a drafter that runs on the host. The result must be the
        best of what `guess` would return. If `noise` is given, the tokens are ranked with it.
        """
        return None

    @abstractmethod
    def descend(self, parents: Tensor, tokens: Tensor) -> None:
        """Replace the frontier with the next level of the tree.

        Both arguments are `[rows, nodes]`. New node `j` of row `r` has the token `tokens[r, j]`,
        and its parent is node `parents[r, j]` of the current frontier.
        """

    @abstractmethod
    def keep_rows(self, rows: Sequence[int]) -> None:
        """Keep only these rows, in this order. The engine calls this only between two rounds."""

    def join(self, other: Self) -> None:
        """Append the rows of another batch, between two rounds.

        The engine calls this only if `Drafter.joins` is true.
        """
        raise NotImplementedError

    def save(self, row: int) -> object:
        """Return a row's state, so that a later prompt with the same start can reuse it.

        The engine hands the result back in `Committed.shared`, together with that later prompt. By
        default this method returns None, which saves nothing.
        """
        return None


class Drafter(ABC):
    """A source of draft tokens. A drafter is loaded once, and serves any number of batches."""

    taps: Sequence[int] = ()
    """The target's layers whose input hidden states this drafter needs in `Committed.features`."""
    key_value_width: int = 0
    """The width of `Committed.keys_and_values`, or 0 if this drafter does not read that field."""
    runs_target: bool = False
    """Whether this drafter runs the target on its cache, which `Drafting.begin_tree` then gets."""
    vocabulary: Container[int] | None = None
    """The tokens that this drafter can propose. None means all of the target's tokens."""
    skips_images: bool = False
    """Whether a prompt reaches this drafter without the positions of its images, as plain text."""
    abstains: bool = False
    """Whether this drafter often has no guess. A tree then stops growing where the guesses end."""
    noise_share: float = 1.0
    """How much of the target's sampling noise is added to this drafter's logits.

    The target samples by adding Gumbel noise to its logits. The drafts are ranked with the same
    noise, times this factor, which makes them likelier to match what the target samples.
    """
    joins: bool = False
    """Whether `Drafting.join` is defined. If not, new requests wait until the batch is empty."""
    capturable: bool = False
    """Whether `start` returns a `StaticDrafting`, whose steps a CUDA graph can replay."""
    tree_ops: TreeOps = PLAIN_TREE_OPS
    """The functions that rank this drafter's guesses and assemble them into a tree."""

    @abstractmethod
    def start(self, rows: int, capacity: int) -> Drafting:
        """Return the state for a new batch of `rows` requests.

        No row will hold more than `capacity` tokens, counting both its text and a tree.
        """

    def beside_a_model(self) -> "Drafter":
        """Return the variant of this drafter to use when a head or a draft model also drafts.

        Only `--tree auto` calls this. Override it to leave out guesses that are worth making only
        when this drafter is the only one.
        """
        return self


def copy_settings(drafter: Drafter, wrapper: Drafter) -> None:
    """Give a `wrapper` the settings that say what `drafter` reads, and how its guesses are used."""
    wrapper.taps = drafter.taps
    wrapper.key_value_width = drafter.key_value_width
    wrapper.runs_target = drafter.runs_target
    wrapper.skips_images = drafter.skips_images
    wrapper.vocabulary = drafter.vocabulary
    wrapper.abstains = drafter.abstains
    wrapper.noise_share = drafter.noise_share
