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

# A clock returns the time in seconds. Tests pass a fake clock that returns scripted times.
Clock = Callable[[], float]
# A static tree names each node by ranks: (0, 2) is the third-best child of the root's best child.
RankPaths = tuple[tuple[int, ...], ...]
# This advice ends each error message which says that rejection sampling is unsound on a tree.
SAMPLED_CHILDREN_FIX = "or add --greedy-draft, or use --accept exact, which suits any tree"


class Workload(NamedTuple):
    """What is known about a round before it starts. `TreePolicy.plan` receives this."""

    rows: int
    """The number of requests in the batch."""
    context: int
    """The number of tokens in the longest row."""
    sampled: bool
    """Whether any row has a temperature above 0."""
    answers: Sequence[Generation] = ()
    """Each row's answer so far."""
    replayed: bool = False
    """Whether a CUDA graph would grow this round's tree, if the policy is `capturable`."""
    time_verifying: Callable[[int], float] = float
    """A function that times the verification of dummy drafts, and returns the seconds taken.

    Its argument is the number of draft tokens in each row. The engine always supplies it. The
    default, `float`, is a placeholder that just returns its argument.
    """
    clock: Clock = time.perf_counter
    """The clock with which the engine times its rounds."""


@dataclass(frozen=True)
class Limits:
    """Where each row should stop drafting, according to a schedule.

    To stop early, a policy must read tensors on the host. A CUDA graph therefore cannot replay a
    `grow` that is given limits.
    """

    levels: Tensor
    """`[rows]` The greatest depth of a drafted node."""
    floors: Tensor
    """`[rows]` A node gets no children if its log-probability given its parent is below this."""

    def let_grow(self, level: int | Tensor, log_probabilities: Tensor) -> Tensor:
        """Return a mask `[rows, nodes]` of the nodes at depth `level` that may have children.

        `log_probabilities` `[rows, nodes]` holds each node's log-probability given its parent.
        """
        is_shallow = level < self.levels[:, None]
        is_confident = log_probabilities >= self.floors[:, None]
        return is_shallow & is_confident


class RoundResult(NamedTuple):
    """What happened in a round.

    The next round may overwrite these tensors, so clone any that you want to keep.
    """

    answers: Sequence[Generation]
    """Each row's answer, which already holds this round's tokens."""
    tree: Tree
    """The tree that was verified."""
    logits: Tensor
    """`[rows, nodes, vocab]` The target's logits after each node."""
    path: Tensor
    """`[rows, levels + 1]` The root and then the accepted nodes. Padding is 0."""
    accepted: Sequence[AcceptedPath]
    """Each row's accepted tokens, with statistics such as the size and depth of the row's tree."""
    counts: Sequence[int]
    """The number of tokens that each row emitted. An EOS or a stop string may cut a path short."""
    policy: "TreePolicy | None" = None
    """The policy that `plan` returned for this round."""


@dataclass(frozen=True)
class TreeShape:
    """A policy's settings, as an answer file records them."""

    kind: str
    """The kind of policy, such as "dynamic" or "chain"."""
    levels: int
    """The greatest depth of a tree."""
    nodes: int
    """The greatest number of drafts in a tree."""
    width: int | None
    """The greatest number of children of one node, if it is known."""
    min_probability: float = 0.0
    """A dynamic tree drops every path whose probability is below this."""
    min_to_expand: float = 0.0
    """A dynamic tree gives no children to a path whose probability is below this."""
    paths: RankPaths = ()
    """A static tree's nodes, such as (0, 2) for the third-best child of the root's best child."""


class TreePolicy(ABC):
    """Decides which of the drafters' guesses become the nodes of each round's tree.

    In each round the engine calls `plan`, then `grow`, and after verification `observe`. A policy
    sees tokens and probabilities, and never a model. A subclass must set `levels` and `nodes`, and
    define `grow`.
    """

    levels: int
    """The greatest depth of a tree that this policy drafts."""
    nodes: int
    """The greatest number of nodes in such a tree, not counting the root."""
    width: int | None = None
    """The greatest number of children that this policy asks for at one node, if it is known."""
    capturable: bool = False
    """Whether a CUDA graph can replay `grow` when it is given no limits.

    For that, `grow` must always return a tree of the same size, and never read a tensor's values.
    """
    varies_depth: bool = True
    """Whether trees differ in depth. If so, an answer file logs the depth of each round's tree."""
    pauses_drafters: bool = False
    """Whether a drafter may go unused for many rounds. If so, it is updated only when needed."""
    follows_timings: bool = False
    """Whether the trees depend on measured times, and so differ from run to run."""

    def plan(self, workload: Workload) -> "TreePolicy":
        """Return the policy that will grow this round's tree. By default that is this policy.

        The time of this call is left out of the round's logged times.
        """
        return self

    @abstractmethod
    def grow(self, frontier: Frontier, limits: Limits | None = None) -> Tree:
        """Draft a tree for every row.

        A policy may ignore `limits`. The nodes beyond them are then drafted and thrown away.
        """

    def observe(self, result: RoundResult, seconds: Mapping[str, float]) -> None:  # noqa: B027
        """Learn from a finished round. `seconds` has the keys "draft", "verify" and "other"."""

    def threshold(self, answer: Generation) -> float | None:
        """Return the confidence threshold that a schedule set for `answer` in this round, or None.

        The engine only writes this value to the round's log.
        """
        return None

    @property
    def runs_ahead(self) -> bool:
        """Whether a GPU may draft the next round before the host has read this round's result.

        That is safe only if the policy never reacts to a round, so it must override neither `plan`
        nor `observe`.
        """
        overrides_plan = type(self).plan is not TreePolicy.plan
        overrides_observe = type(self).observe is not TreePolicy.observe
        return self.capturable and not overrides_plan and not overrides_observe

    @property
    def expansions(self) -> int:
        """The greatest number of drafts that are expanded in one tree.

        A draft is *expanded* when `grow` passes it to `Frontier.descend`, to ask for its children.
        """
        return self.nodes

    @property
    def shape(self) -> TreeShape:
        """The settings that an answer file records for this policy."""
        return TreeShape(type(self).__name__, self.levels, self.nodes, self.width)

    @property
    def chain_levels(self) -> int:
        """The length of the chain that replaces this policy if a model cannot verify trees."""
        return min(self.levels, self.nodes)

    def limited_to(self, levels: int) -> "TreePolicy":
        """Return the policy to use with a drafter that can draft only `levels` levels deep."""
        return self

    def check_sampled_children(self) -> None:
        """Raise `UnsoundPair` if this policy cannot be used with rejection sampling.

        Rejection sampling keeps the target's distribution only if every sampled child is verified.
        A policy that drops children because of their probability is therefore unsound. A policy
        with a fixed shape drops none, so it should override this method to do nothing.
        """
        raise UnsoundPair(
            f"rejection sampling is unsound on a {self}, which drops sampled children by their "
            f"probability; use --tree chain or static, {SAMPLED_CHILDREN_FIX}"
        )

    def __str__(self) -> str:
        shape = self.shape
        pruning = f", paths over {shape.min_probability}" if shape.min_probability else ""
        return f"{shape.kind} tree ({shape.levels} levels, {shape.nodes} nodes{pruning})"


class NoDraft(TreePolicy):
    """The policy of plain decoding, whose tree is the root alone."""

    levels = 0
    nodes = 0
    capturable = True

    def grow(self, frontier: Frontier, limits: Limits | None = None) -> Tree:
        return Tree.of_roots(frontier.roots)
