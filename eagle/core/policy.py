"""The interface of a tree policy, which decides the shape of each round's draft tree."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from eagle.core.frontier import Frontier
from eagle.core.records import AcceptedPath, Generation
from eagle.core.tree import Tree
from eagle.errors import UnsoundPair

Clock = Callable[[], float]  # It returns seconds. Tests pass a clock of their own.
RankPaths = tuple[tuple[int, ...], ...]
SAMPLED_CHILDREN_FIX = "or add --greedy-draft, or use --accept exact, which suits any tree"


class Workload(NamedTuple):
    """What is known of a round before it starts."""

    rows: int
    context: int  # The number of tokens in the longest row.
    sampled: bool
    answers: Sequence[Generation] = ()  # One for each row.
    replayed: bool = False  # A capturable policy would be replayed from a CUDA graph.
    # It verifies the given number of dummy drafts in every row, and returns the seconds taken.
    time_verifying: Callable[[int], float] = float
    clock: Clock = time.perf_counter


@dataclass(frozen=True)
class Limits:
    """Where each row should stop drafting. Stopping early needs a read from the device."""

    levels: Tensor  # [rows]
    floors: Tensor  # [rows] The logarithm of a confidence threshold.

    def let_grow(self, level: int | Tensor, log_probabilities: Tensor) -> Tensor:
        """Mark the nodes [rows, n] that may have children, given their own log-probabilities."""
        return (level < self.levels[:, None]) & (log_probabilities >= self.floors[:, None])


class RoundResult(NamedTuple):
    """What happened in a round. The next round may overwrite its tensors."""

    answers: Sequence[Generation]  # One for each row. They already hold the round's tokens.
    tree: Tree
    logits: Tensor  # [rows, nodes, vocab] The target's.
    path: Tensor  # [rows, levels + 1] The root and the accepted nodes, padded with the root.
    accepted: Sequence[AcceptedPath]
    counts: Sequence[int]  # The tokens that each row emitted. A stop may cut its path short.
    policy: "TreePolicy | None" = None  # What `plan` returned for this round.


@dataclass(frozen=True)
class TreeShape:
    """A policy's settings, as an answer file records them."""

    kind: str
    levels: int
    nodes: int
    width: int | None
    min_probability: float = 0.0
    min_to_expand: float = 0.0
    paths: RankPaths = ()


class TreePolicy(ABC):
    """In each round the engine calls `plan`, then `grow`, and after verification `observe`.

    A policy sees tokens and probabilities, never models. It must set `levels` and `nodes`.
    """

    levels: int  # The most levels that it drafts.
    nodes: int  # The most nodes that it drafts, not counting the root.
    width: int | None = None  # The drafter must have at least this many tokens.
    # Without limits, `grow` always gives one shape and never reads a tensor from the host. A CUDA
    # graph can then replay it.
    capturable: bool = False
    varies_depth: bool = True  # Answer files then log the levels that each round drafted.
    pauses_drafters: bool = False  # It may leave a drafter unused for many rounds.
    follows_timings: bool = False  # Its rounds differ from run to run.

    def plan(self, workload: Workload) -> "TreePolicy":
        """Return the policy that grows this round's tree. This call is not timed."""
        return self

    @abstractmethod
    def grow(self, frontier: Frontier, limits: Limits | None = None) -> Tree:
        """Draft a tree for every row. `limits` may be ignored, at the cost of wasted drafting."""

    def observe(self, result: RoundResult, seconds: Mapping[str, float]) -> None:  # noqa: B027
        """Learn from a round. `seconds` has the keys "draft", "verify" and "other"."""

    def threshold(self, answer: Generation) -> float | None:
        """Return the confidence threshold that limited `answer` in this round, for the log."""
        return None

    @property
    def runs_ahead(self) -> bool:
        """Whether a GPU may draft a round before the last one has been observed."""
        kind = type(self)
        return self.capturable and (kind.plan, kind.observe) == (
            TreePolicy.plan,
            TreePolicy.observe,
        )

    @property
    def expansions(self) -> int:
        """The most nodes that it passes to `Frontier.descend` for one tree."""
        return self.nodes

    @property
    def shape(self) -> TreeShape:
        return TreeShape(type(self).__name__, self.levels, self.nodes, self.width)

    @property
    def chain_levels(self) -> int:
        """The length of the chain that replaces it for a model that cannot verify trees."""
        return min(self.levels, self.nodes)

    def limited_to(self, levels: int) -> "TreePolicy":
        """Return a policy for a drafter that has no guesses below `levels`."""
        return self

    def check_sampled_children(self) -> None:
        """Raise `UnsoundPair` unless sampled children are kept whatever their tokens are."""
        raise UnsoundPair(
            f"rejection sampling is unsound on a {self}, which drops sampled children by their "
            f"probability; use --tree chain or static, {SAMPLED_CHILDREN_FIX}"
        )

    def __str__(self) -> str:
        shape = self.shape
        pruning = f", paths over {shape.min_probability}" if shape.min_probability else ""
        return f"{shape.kind} tree ({shape.levels} levels, {shape.nodes} nodes{pruning})"


class NoDraft(TreePolicy):
    """Plain decoding: the tree is the root alone."""

    levels = nodes = 0
    capturable = True

    def grow(self, frontier: Frontier, limits: Limits | None = None) -> Tree:
        return Tree.of_roots(frontier.roots)
