"""The drafting side of a round: the drafters, and the tree policy that they fill."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from eagle.core.drafter import Committed, Drafter, Drafting, Shared
from eagle.core.frontier import MergedFrontier
from eagle.core.learning import Learner
from eagle.core.pages import Ahead
from eagle.core.policy import Limits, NoDraft, RoundResult, TreePolicy, Workload
from eagle.core.records import Generation
from eagle.core.rule import ChildSelection
from eagle.core.sampling import Sampler
from eagle.core.target import ForwardOutput
from eagle.core.tensors import take, to_device
from eagle.core.tree import Tree
from eagle.engine.accepted import Accepted
from eagle.engine.frontier import DrafterFrontier
from eagle.engine.grammar_drafts import without_forbidden
from eagle.engine.lazy_drafting import LazyDrafting
from eagle.engine.rows import Rows
from eagle.engine.stopwatch import Stopwatch, timed
from eagle.engine.window import Window, without_middle
from eagle.errors import UnsoundPair, require


@dataclass(frozen=True, eq=False)
class Speculation:
    """How to draft. It lasts from batch to batch."""

    drafters: Mapping[str, Drafter]  # By name. All that have taps have the same ones.
    policy: TreePolicy
    children: ChildSelection = "likeliest"
    keeps_q: bool = False
    learners: Sequence[Learner] = ()
    version: int | None = None
    window: Window | None = None

    def latest(self) -> "Speculation":
        """Return this speculation with the drafters that its learners now have in use."""
        for learner in self.learners:
            drafter, version = learner.in_use
            if version not in (None, self.version):
                others = {
                    name: each for name, each in self.drafters.items() if name != learner.name
                }
                own = {learner.name: drafter} if drafter else {}
                return replace(self, drafters=own | others, version=version)
        return self

    @property
    def taps(self) -> Sequence[int]:
        return max((drafter.taps for drafter in self.drafters.values()), key=len, default=())

    @property
    def key_value_width(self) -> int:
        return max((drafter.key_value_width for drafter in self.drafters.values()), default=0)

    @property
    def joins(self) -> bool:
        return all(drafter.joins for drafter in self.drafters.values())

    @property
    def scratch(self) -> int:
        """The slots that the target needs beyond a row's text."""
        return self.policy.nodes + 1

    @property
    def capturable(self) -> bool:
        """A learner's every version would leave graphs behind, so it drafts eagerly."""
        return not self.learners and [each.capturable for each in self.drafters.values()] == [True]

    def can_draft(self, token: int) -> bool:
        vocabularies = (drafter.vocabulary for drafter in self.drafters.values())
        return any(each is None or token in each for each in vocabularies)

    def check(self, sampler: Sampler) -> None:
        check_sound(self.policy, len(self.drafters), self.children, sampler)


def check_sound(
    policy: TreePolicy, drafters: int, children: ChildSelection, sampler: Sampler
) -> None:
    """Refuse a combination under which rejection sampling would change the distribution."""
    if children == "sampled" and not sampler.is_greedy:
        policy.check_sampled_children()
        require(
            drafters == 1,
            "rejection sampling needs the one distribution that the drafts were sampled from, but "
            "merged drafters have several; add --greedy-draft, or use --accept exact",
            UnsoundPair,
        )


class Proposer:
    """Runs a `Speculation` for one batch. Without one, every tree is the root alone."""

    def __init__(
        self, speculation: Speculation | None, rows: int, longest: int, stopwatch: Stopwatch
    ) -> None:
        self.speculation, self.stopwatch = speculation or Speculation({}, NoDraft()), stopwatch
        self.policy = policy = self.speculation.policy  # `plan` replaces it in each round.
        # Advancing needs a slot for each token of a path, and growing one for each expansion.
        scratch = max(policy.nodes + 1, policy.levels + 1, policy.expansions)
        self._draftings = {
            name: self._start(drafter, rows, longest + scratch, scratch)
            for name, drafter in self.speculation.drafters.items()
        }
        self._merged: MergedFrontier | None = None

    def plan(self, workload: Workload) -> None:
        self.policy = self.speculation.policy.plan(workload._replace(clock=self.stopwatch.clock))

    def replays(self, answers: Sequence[Generation]) -> bool:
        """Say whether drafting needs nothing that the host has yet to read."""
        return not self._draftings

    @timed("draft")
    def draft(self, rows: Rows) -> Tree:
        self._merged = None
        if self.policy.levels == 0 or max(rows.max_depths) == 0:
            return Tree.of_roots(rows.roots)
        tree = without_forbidden(self._grow(rows), rows.grammars)
        if min(rows.max_depths) < tree.levels:
            return tree.pruned_to(to_device(rows.max_depths, rows.roots.device))
        return tree

    def start_advancing(self, accepted: Accepted, features: Tensor) -> None:
        """Start the part of `advance` that can run before the host knows the accepted paths."""

    @timed("draft")
    def advance(
        self, tree: Tree, output: ForwardOutput, accepted: Accepted, counts: Sequence[int]
    ) -> None:
        """Give the drafters the tokens that a round committed, with the target's features."""
        if not self._draftings:
            return
        if tree.levels == 0:  # A round that drafts nothing should cost what a plain step does.
            tokens = verified = tree.tokens[:, :1]
            features, logits = output.features[:, :1], output.logits[:, :1]
            if not tokens.is_cpu:  # A graph overwrites its outputs in the next round.
                tokens, features = tokens.clone(), features.clone()
        else:
            path, logits = accepted.path[:, : max(counts)], output.logits
            tokens, features = take(tree.tokens, path), take(output.features, path)
            verified = tree.tokens.where(tree.valid, -1)
        committed = Committed(
            counts=counts,
            tokens=tokens,
            next_tokens=accepted.emitted[:, : max(counts)].clone(),
            features=features,
            verified_tokens=verified,
            verified_logits=logits,
        )
        self.read(committed)

    def advance_ahead(self, ahead: Ahead) -> None:
        """A proposer that `replays` does this in place of `advance`, and `settle`s it later."""

    def settle(self, counts: Sequence[int], most: int) -> None:
        """As in `StaticCache`."""

    def read(
        self,
        committed: Committed,
        shared: Sequence[Shared | None] = (),
        skipped: Sequence[int] = (),
    ) -> None:
        """With a prompt, `shared` has each row's result of `save` for an earlier text.

        `skipped` has the tokens that the window leaves out of each row.
        """
        window = self.speculation.window
        parts = 1 + len(self.speculation.taps)
        if width := self.speculation.key_value_width:
            keys_and_values, features = committed.features.tensor_split([width], -1)
            committed = replace(committed, features=features, keys_and_values=keys_and_values)
        for name, drafting in self._draftings.items():
            own = committed
            if parts > 1 and not self.speculation.drafters[name].taps:
                own = replace(own, features=own.features.chunk(parts, -1)[-1])
            if shared:
                own = replace(own, shared=[_part_of(each, name) for each in shared])
            if window and window.drafter == name and any(skipped):
                own = without_middle(own, skipped)
            drafting.advance(own)

    def save(self, row: int) -> dict[str, object]:
        return {name: drafting.save(row) for name, drafting in self._draftings.items()}

    @timed("draft")
    def observe(self, result: RoundResult, seconds: Mapping[str, float]) -> None:
        """Let the policy learn from a round. This time counts towards the next round."""
        self.speculation.policy.observe(result, seconds)

    def sources(self, row: int, accepted: Sequence[int]) -> tuple[str, ...] | None:
        """Name the drafter of each accepted token. Return None unless drafters are merged."""
        if len(self._draftings) < 2:  # A learner may add a drafter later.
            return tuple(self._draftings) * len(accepted) if self.speculation.learners else None
        return self._merged.sources(row, accepted) if self._merged else ()

    def join(self, other: "Proposer") -> None:
        for name, drafting in self._draftings.items():
            drafting.join(other._draftings[name])

    def keep_rows(self, rows: Sequence[int]) -> None:
        for drafting in self._draftings.values():
            drafting.keep_rows(rows)

    def _start(self, drafter: Drafter, rows: int, capacity: int, scratch: int) -> Drafting:
        policy = self.speculation.policy
        if not policy.pauses_drafters:
            return drafter.start(rows, capacity)
        if not all(each.abstains for each in self.speculation.drafters.values()):
            drafter = drafter.beside_a_model()
        drafting, slack = drafter.start(rows, capacity), scratch - policy.levels - 1
        return LazyDrafting(drafting, slack, drafter.start if drafter.joins else None, capacity)

    def _grow(self, rows: Rows) -> Tree:
        drafters, children = self.speculation.drafters, self.speculation.children
        keeps_q = self.speculation.keeps_q
        frontiers = {
            name: DrafterFrontier(drafters[name], drafting, rows, children, keeps_q)
            for name, drafting in self._draftings.items()
        }
        if len(frontiers) > 1:
            self._merged = MergedFrontier(frontiers, rows.roots)
            return self.policy.grow(self._merged, self._limits(rows.roots))
        (frontier,) = frontiers.values()
        return frontier.with_distributions(self.policy.grow(frontier, self._limits(rows.roots)))

    def _limits(self, roots: Tensor) -> Limits | None:
        """Limits that never bind still let a policy stop where its drafters' guesses end."""
        if not all(drafter.abstains for drafter in self.speculation.drafters.values()):
            return None
        floors = roots.new_full((1,), -math.inf, dtype=torch.float32)
        return Limits(roots.new_full((1,), self.policy.levels), floors)


def _part_of(shared: Shared | None, drafter: str) -> Shared | None:
    saved = shared.saved.get(drafter) if shared else None
    return Shared(saved, shared.length) if shared and saved is not None else None
