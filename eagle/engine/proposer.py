"""The drafting side of a round.

A `Speculation` says how to draft: with which drafters, and under which tree policy. A `Proposer`
runs it for one batch. In each round it has the policy grow a tree from the drafters' guesses, and
afterwards it gives the drafters the accepted tokens together with the target's features. A
*learner* improves a drafter with the finished answers, and may replace it while the engine runs.

The drafters never keep what they computed for their own drafts. They read the accepted path again,
with the target's true features. If they kept the states of their own drafts, the output would still
be right, but fewer drafts would be accepted.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from eagle.backends.devices import hardware_of
from eagle.core.drafter import Committed, Drafter, Drafting, Shared
from eagle.core.frontier import MergedFrontier
from eagle.core.learning import Learner
from eagle.core.pages import PAGE, Ahead
from eagle.core.policy import Limits, NoDraft, RoundResult, TreePolicy, Workload
from eagle.core.records import Generation
from eagle.core.rule import ChildSelection
from eagle.core.sampling import Sampler
from eagle.core.target import Cache, ForwardOutput
from eagle.core.target_cache import lend
from eagle.core.tensors import take, to_device
from eagle.core.tree import Tree
from eagle.engine.accepted import Accepted
from eagle.engine.frontier import DrafterFrontier
from eagle.engine.grammar_drafts import without_forbidden
from eagle.engine.lazy_drafting import LazyDrafting
from eagle.engine.round_inputs import RoundInputs
from eagle.engine.skipping_images import without_images
from eagle.engine.stopwatch import Stopwatch, timed
from eagle.engine.window import Window, without_middle
from eagle.errors import UnsoundPair, require
from eagle.text.prompt_images import Images


@dataclass(frozen=True, eq=False)
class Speculation:
    """How an engine drafts. All of its batches share one of these."""

    drafters: Mapping[str, Drafter]
    """The drafters, by name. All that read the target's inner layers must have the same `taps`."""
    policy: TreePolicy
    children: ChildSelection = "likeliest"
    """How each node's children are picked when the temperature is above 0."""
    keeps_q: bool = False
    """Whether the acceptance rule needs the drafter's distributions, in `Tree.q`."""
    learners: Sequence[Learner] = ()
    """The objects that learn from finished answers. Each supplies one of the drafters."""
    version: int | None = None
    """If a learner retrains one of `drafters`, the number that identifies its current weights."""
    window: Window | None = None
    """A limit on how much of a text the head reads."""

    def latest(self) -> "Speculation":
        """Return a copy with a learner's newest drafter, or this object if none is newer.

        A learner whose version is None, such as the memory drafter, is left as it is. At most one
        learner may number its versions, because `self.version` is a single number.
        """
        for learner in self.learners:
            drafter, version = learner.in_use
            if version is None or version == self.version:
                continue
            # `drafter` is None while the learner has nothing worth using, such as an untrained
            # head.
            drafters = {learner.name: drafter} if drafter else {}
            for name, other_drafter in self.drafters.items():
                if name != learner.name:
                    drafters[name] = other_drafter
            return replace(self, drafters=drafters, version=version)
        return self

    @property
    def taps(self) -> Sequence[int]:
        """The target's layers whose input hidden states the drafters read.

        All the drafters that read any such layers read the same ones, so the longest list serves.
        """
        return max((drafter.taps for drafter in self.drafters.values()), key=len, default=())

    @property
    def key_value_width(self) -> int:
        """The width of the target's keys and values, if any drafter reads them, and otherwise 0."""
        return max((drafter.key_value_width for drafter in self.drafters.values()), default=0)

    @property
    def joins(self) -> bool:
        """Whether every drafter lets new rows join a running batch."""
        return all(drafter.joins for drafter in self.drafters.values())

    @property
    def scratch(self) -> int:
        """The number of slots that a tree and its root need in the target's cache, for each row.

        These *scratch* slots follow the row's committed text. A drafter that runs the target needs
        more of them: for the root, for the nodes that get children, and for a copy of one page.
        """
        slots_of_one_drafter = 1 + self.policy.expansions + PAGE
        num_drafters = sum(drafter.runs_target for drafter in self.drafters.values())
        return self.policy.nodes + 1 + num_drafters * slots_of_one_drafter

    @property
    def capturable(self) -> bool:
        """Whether CUDA graphs can replay the drafting.

        For that, there must be exactly one drafter, and it must be `capturable`.
        """
        if self.learners:
            # A drafter that is retrained during decoding would need new graphs for each version.
            return False
        drafters = list(self.drafters.values())
        return len(drafters) == 1 and drafters[0].capturable

    def can_draft(self, token: int) -> bool:
        """Say whether `token` is in the vocabulary of any drafter."""
        vocabularies = [drafter.vocabulary for drafter in self.drafters.values()]
        return any(vocabulary is None or token in vocabulary for vocabulary in vocabularies)

    def check(self, sampler: Sampler) -> None:
        """Raise `UnsoundPair` if drafting this way would change the distribution of `sampler`."""
        check_sound(self.policy, len(self.drafters), self.children, sampler)


def check_sound(
    policy: TreePolicy, drafters: int, children: ChildSelection, sampler: Sampler
) -> None:
    """Refuse a combination under which rejection sampling would change the distribution."""
    if children != "sampled" or sampler.is_greedy:
        return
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
        self, speculation: Speculation | None, rows: int, max_row_tokens: int, stopwatch: Stopwatch
    ) -> None:
        """`max_row_tokens` bounds the length of any row, counting both prompt and answer."""
        self.speculation = speculation or Speculation({}, NoDraft())
        self.stopwatch = stopwatch
        self.policy = self.speculation.policy  # `plan` sets the policy for each round.

        # Beyond the text, a drafter's cache needs scratch slots for the largest of these.
        scratch = max(
            self.policy.nodes + 1,  # `Drafter.start` promises room for a whole tree.
            self.policy.levels + 1,  # `advance` reads the accepted path.
            self.policy.expansions,  # Growing the tree runs each node that gets children.
        )
        self._draftings = {
            name: self._start(drafter, rows, max_row_tokens + scratch, scratch)
            for name, drafter in self.speculation.drafters.items()
        }
        self._merged_frontier: MergedFrontier | None = None

    def plan(self, workload: Workload) -> None:
        """Let the tree policy choose the coming round's tree."""
        self.policy = self.speculation.policy.plan(workload._replace(clock=self.stopwatch.clock))

    @timed("draft")
    def draft(self, inputs: RoundInputs, target_cache: Cache) -> Tree:
        """Grow a tree below each row's root, within the row's grammar and its length limit."""
        self._merged_frontier = None
        if self.policy.levels == 0 or max(inputs.max_depths) == 0:
            return Tree.of_roots(inputs.roots)
        tree = without_forbidden(self._grow_beside(target_cache, inputs), inputs.grammars)
        if min(inputs.max_depths) < tree.levels:
            return tree.pruned_to(to_device(inputs.max_depths, inputs.roots.device))
        return tree

    @timed("draft")
    def advance(
        self, tree: Tree, output: ForwardOutput, accepted: Accepted, counts: Sequence[int]
    ) -> None:
        """Give the drafters the tokens that a round committed, with the target's features."""
        if not self._draftings:
            return
        if tree.is_plain and not hardware_of(tree.tokens.device).is_asynchronous:
            # A round without drafts should cost no more than plain decoding. Its path is just the
            # root, so nothing needs to be gathered. Without CUDA graphs, whose outputs the next
            # round overwrites, nothing needs to be copied either.
            committed = Committed(
                counts=counts,
                tokens=tree.tokens,
                next_tokens=accepted.emitted,
                features=output.features,
            )
            if self.policy.levels:  # While drafting rests, no drafter would read the logits.
                committed = replace(
                    committed, verified_tokens=tree.tokens, verified_logits=output.logits
                )
        else:
            longest = max(counts)
            path = accepted.path[:, :longest]
            committed = Committed(
                counts=counts,
                tokens=take(tree.tokens, path),
                next_tokens=accepted.emitted[:, :longest].clone(),
                features=take(output.features, path),
                verified_tokens=tree.tokens.where(tree.valid, -1),
                verified_logits=output.logits,
            )
        self.advance_drafters(committed)

    def advance_drafters(
        self,
        committed: Committed,
        shared: Sequence[Shared | None] = (),
        skipped: Sequence[int] = (),
        images: Sequence[Images] = (),
    ) -> None:
        """Give each drafter the part of `committed` that it reads.

        The other arguments are given only when `committed` is a prompt, and have an entry for
        each row. `shared` holds the drafters' saved states for a cached prefix of the prompt.
        `skipped` holds the number of tokens to leave out of the middle of a long prompt. That is
        done only for the head whose text `speculation.window` limits. `images` are left out for
        each drafter that `skips_images`.
        """
        speculation = self.speculation
        if speculation.key_value_width:
            # `Verifier.run_target` has put the keys and values in front of the features.
            keys_and_values, features = committed.features.tensor_split(
                [speculation.key_value_width], -1
            )
            committed = replace(committed, features=features, keys_and_values=keys_and_values)

        tap_count = len(speculation.taps)
        for name, drafting in self._draftings.items():
            for_drafter = committed
            if tap_count and not speculation.drafters[name].taps:
                # The inner layers' states are for another drafter. This one gets only the last.
                last_state = committed.features.chunk(tap_count + 1, -1)[-1]
                for_drafter = replace(for_drafter, features=last_state)
            if shared:
                saved_states = [_saved_state_of(name, row_shared) for row_shared in shared]
                for_drafter = replace(for_drafter, shared=saved_states)
            if any(images) and speculation.drafters[name].skips_images:
                for_drafter = without_images(for_drafter, images)
            if speculation.window and speculation.window.drafter == name and any(skipped):
                for_drafter = without_middle(for_drafter, skipped)
            drafting.advance(for_drafter)

    # The next four methods let a GPU run ahead of the host. `GraphProposer` overrides them.

    def can_run_ahead(self, answers: Sequence[Generation]) -> bool:
        """Say whether a tree can be drafted before the host has read the previous round's result.

        Here the drafters need that result on the host, so the answer is yes only if there are no
        drafters. `GraphProposer` overrides this, and decides by `answers`.
        """
        return not self._draftings

    def start_advancing(self, accepted: Accepted, features: Tensor) -> None:
        """Start the part of `advance` that can run before the host has read the accepted paths.

        Only `GraphProposer` has such a part.
        """

    def advance_ahead(self, ahead: Ahead) -> None:
        """Commit the accepted paths to the drafters' caches, without reading from the device.

        A batch may launch its next round before the host has read the current round's results. The
        batch then calls this method in place of `advance`. This class allows such a launch only if
        there are no drafters, so there is nothing to commit here. `GraphProposer` overrides this
        method.
        """

    def settle(self, counts: Sequence[int], max_count: int) -> None:
        """Tell the drafters' caches how many tokens each row emitted, once the host has read that.

        Each `advance_ahead` is followed by one call of this method, oldest first. `max_count` is
        the upper bound on `counts` that was assumed meanwhile. Only `GraphProposer` has anything to
        do here.
        """

    def save(self, row: int) -> dict[str, object]:
        """Return each drafter's state for a row, by the drafter's name."""
        return {name: drafting.save(row) for name, drafting in self._draftings.items()}

    @timed("draft")
    def observe(self, result: RoundResult, seconds: Mapping[str, float]) -> None:
        """Let the tree policy learn from a round, whose phases took `seconds`.

        The time that this call itself takes is logged with the next round.
        """
        self.speculation.policy.observe(result, seconds)

    def sources(self, row: int, accepted: Sequence[int]) -> tuple[str, ...] | None:
        """Name the drafter of each accepted token, for the log.

        Return None if there is only one drafter and no learner, because the names would say
        nothing.
        """
        if len(self._draftings) > 1:
            # A round that drafted nothing has no merged frontier, and no accepted drafts either.
            return self._merged_frontier.sources(row, accepted) if self._merged_frontier else ()
        if self.speculation.learners:
            # A learner may add a second drafter later. The names are logged from the start, so that
            # all the rounds of the log have the same fields.
            return tuple(self._draftings) * len(accepted)
        return None

    def join(self, other: "Proposer") -> None:
        for name, drafting in self._draftings.items():
            drafting.join(other._draftings[name])

    def keep_rows(self, rows: Sequence[int]) -> None:
        for drafting in self._draftings.values():
            drafting.keep_rows(rows)

    def _start(self, drafter: Drafter, rows: int, capacity: int, scratch: int) -> Drafting:
        """Start a drafter for this batch. Wrap it in `LazyDrafting` if the policy may pause it."""
        policy = self.speculation.policy
        if not policy.pauses_drafters:
            return drafter.start(rows, capacity)

        # Heads and draft models always have a guess, so they never set `abstains`.
        has_model = any(not other.abstains for other in self.speculation.drafters.values())
        if has_model:
            # The policy pauses a drafter whose guesses keep failing, so weak guesses could get a
            # useful drafter paused. When a model drafts too, the lookup drafter therefore makes
            # only its strong guesses, which are tokens copied from the text. By default,
            # `beside_a_model` returns the drafter unchanged.
            drafter = drafter.beside_a_model()
        # The cache has `scratch` slots beyond each row's text. One accepted path may fill
        # `levels + 1` of them. The others can hold padding when the drafter reads several rounds.
        slots_for_padding = scratch - (policy.levels + 1)
        return LazyDrafting(
            drafter.start(rows, capacity),
            slack=slots_for_padding,
            start=drafter.start if drafter.joins else None,
            capacity=capacity,
        )

    def _grow_beside(self, target_cache: Cache, inputs: RoundInputs) -> Tree:
        """Grow the tree, and meanwhile lend the target's cache to the drafters that run on it."""
        drafters = self.speculation.drafters
        borrowers = [name for name, drafter in drafters.items() if drafter.runs_target]
        if not borrowers:
            return self._grow(inputs)
        with lend(target_cache, inputs.roots.flatten()) as lent:
            for name in borrowers:
                self._draftings[name].begin_tree(lent)
            return self._grow(inputs)

    def _grow(self, inputs: RoundInputs) -> Tree:
        speculation = self.speculation
        frontiers = {}
        for name, drafting in self._draftings.items():
            drafter = speculation.drafters[name]
            frontiers[name] = DrafterFrontier(
                drafter,
                drafting,
                inputs,
                selection=speculation.children,
                keeps_q=speculation.keeps_q,
            )
        limits = self._limits(inputs.roots)

        if len(frontiers) > 1:
            # Several drafters' drafts come from no single distribution, so the tree carries none.
            self._merged_frontier = MergedFrontier(frontiers, inputs.roots)
            return self.policy.grow(self._merged_frontier, limits)
        # The tree carries a single drafter's distributions, if the acceptance rule needs them.
        (frontier,) = frontiers.values()
        return frontier.with_distributions(self.policy.grow(frontier, limits))

    def _limits(self, roots: Tensor) -> Limits | None:
        """Return dummy `Limits` if every drafter `abstains` (often has no guess), or else None.

        The dummy limits restrict nothing. But a policy that is given any limits checks after each
        level whether a node can still grow, so it stops as soon as the guesses run out.
        """
        if not all(drafter.abstains for drafter in self.speculation.drafters.values()):
            return None
        levels = roots.new_full((1,), self.policy.levels)
        min_log_probabilities = roots.new_full((1,), -math.inf, dtype=torch.float32)
        return Limits(levels, floors=min_log_probabilities)


def _saved_state_of(drafter_name: str, shared: Shared | None) -> Shared | None:
    """Return the state that one drafter saved for a prompt's cached prefix, or None.

    `shared.saved` maps each drafter's name to its state. `shared.length` is the number of the
    prompt's tokens that a drafter may skip by starting from its state.
    """
    if shared is None or shared.saved.get(drafter_name) is None:
        return None
    return Shared(shared.saved[drafter_name], shared.length)
