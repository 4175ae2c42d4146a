"""Grow the tree that is expected to give the most tokens per second. That may be no tree at all.

Time is counted in plain decoding steps. Recent rounds give a *rate* in tokens per step, which puts
a price on time: work that takes t steps costs `rate * t` tokens, because those steps could have
yielded that many. Each decision then compares tokens with tokens.

- **How many nodes to verify.** With the drafts sorted by their chance of acceptance, the tree takes
  the first n, for the n that maximizes

      chance_1 + ... + chance_n - rate * steps_to_verify(n)

- **Which nodes get children.** A node is expanded if its chance is above the *node cost*, which is
  the price of verifying one more node. No child of a less likely node could pay for itself.

- **Whether to ask a drafter for another level.** It is asked if its children are expected to add
  more than `rate * steps_to_draft_a_level` tokens.

A `Pacer` adds up what the rounds gain over plain decoding. If drafting does not pay, the pacer
starts a *rest*, which is a number of rounds without any drafting.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean

from eagle.core.frontier import Frontier, MergedFrontier
from eagle.core.policy import Limits, NoDraft, RoundResult, TreePolicy, Workload
from eagle.core.tree import Tree
from eagle.tree.auto.calibration import Calibration
from eagle.tree.auto.costs import CostClass, Costs, cost_class
from eagle.tree.auto.drafter_estimates import DrafterEstimates
from eagle.tree.auto.drafts import ROOT, Draft, as_tree, children_of, likeliest_first
from eagle.tree.auto.pacer import Pacer
from eagle.tree.auto.startup_costs import StartupCosts

_DECAY = 0.98  # Each round multiplies `_recent_tokens` and `_recent_steps` by this.
# The node cost is at least this many tokens, even if one more node seems to take no time.
_MIN_NODE_COST = 0.01
# The node cost is averaged over this many extra nodes of the whole batch, because the measured
# times are noisy.
_SLOPE_SPAN = 3

# Some drafters, such as lookup, often have no guess. After a run of misses they may suddenly be
# right many times, so their past says little about their next guess. Such a drafter is therefore
# always asked, as long as one level takes it less than this many plain steps.
_CHEAP_LEVEL_STEPS = 0.15

# A level's estimated gain covers only each node's best child. Siblings and deeper levels add about
# 30% to that.
_GAIN_FACTOR = 1.3

# Apart from its best child, a node's children are assumed to have this chance of acceptance in
# total. So at most `_OTHER_CHILDREN_CHANCE / node_cost` of them are worth verifying, and no more
# are asked for.
_OTHER_CHILDREN_CHANCE = 0.3

# This policy's bookkeeping in one round is counted as at most this many steps. Otherwise a single
# stall of the machine could make the `Pacer` stop all drafting.
_MAX_OVERHEAD_STEPS = 0.5

# Drafting a node takes time too, and it may be rejected. So a tree is worth trying only if each of
# its nodes would save at least this many steps by being accepted.
_MIN_SAVING_PER_NODE = 0.2

_NO_DRAFT = NoDraft()


@dataclass
class _Round:
    """The state of one round: its growing tree, its cost estimates, and the time spent so far."""

    frontier: MergedFrontier
    calibration: Calibration
    rate: float
    """The recent speed of one row, in tokens per plain decoding step."""
    verify_steps: list[float]
    """The cost in steps of verifying 0, 1, 2 and more nodes in every row."""
    drafts: list[list[Draft]]
    """Each row's drafts so far, likeliest first."""
    leaves: list[list[Draft]]
    """Each row's nodes in the frontier, likeliest first. These may get children next."""
    level: int = 0
    """The depth of the leaves. The root's depth is 0."""
    size: int = 0
    """The number of drafts that are worth verifying in each row."""
    node_cost: float = 0.0
    """The cost in tokens of verifying one node more than `size`."""
    drafting_steps: float = 0.0
    """The usual cost, in steps, of the levels that the drafters have been asked for."""
    drafting_seconds: float = 0.0
    """The time that those levels really took."""
    catch_up_seconds: float = 0.0
    """The part of `drafting_seconds` that was beyond the drafters' usual time.

    It arises mostly when a drafter that was paused first reads the text that it missed.
    """

    def choose_size(self) -> None:
        """Set `size` and `node_cost` to suit the drafts so far."""
        max_drafts = max(len(row_drafts) for row_drafts in self.drafts)
        max_size = len(self.verify_steps) - 1

        # A size's profit is the tokens that its drafts should add to an average row, minus the
        # tokens that its verification time is worth.
        self.size = 0
        best_profit = -self.rate * self.verify_steps[0]
        tokens = 0.0
        for size in range(1, min(max_drafts, max_size) + 1):
            # Each row's drafts are sorted, likeliest first, so this size adds draft `size - 1`.
            chances = [row[size - 1].chance for row in self.drafts if len(row) >= size]
            tokens += sum(chances) / len(self.drafts)
            profit = tokens - self.rate * self.verify_steps[size]
            if profit > best_profit:
                self.size = size
                best_profit = profit

        # The node cost is the slope of `verify_steps` near the chosen size, converted into tokens.
        # The slope is taken over `_SLOPE_SPAN` nodes, because the measured times are noisy.
        # Each step in size adds a node to every row, so a batch takes its slope over fewer steps.
        # A longer span would reach from the nearly free first nodes into the curve's steep part.
        span = math.ceil(_SLOPE_SPAN / len(self.drafts))
        larger = min(self.size + span, max_size)
        smaller = max(larger - span, 0)
        extra_steps = self.verify_steps[larger] - self.verify_steps[smaller]
        self.node_cost = max(_MIN_NODE_COST, self.rate * extra_steps / (larger - smaller))

    def add_proposed_children(self, max_leaves: int) -> None:
        """Add the leaves' proposed children as a new level. The best of them become the leaves."""
        # `children_of` returns a row's children likeliest first.
        children = [
            children_of(row_leaves, row_proposals, self.calibration)
            for row_leaves, row_proposals in zip(self.leaves, self.frontier.proposals, strict=True)
        ]
        # The sort is stable, so a child that ties with its parent still comes after the parent.
        for row, row_children in enumerate(children):
            self.drafts[row] = likeliest_first(self.drafts[row] + row_children)
        self.level += 1
        self.choose_size()

        for row, row_children in enumerate(children):
            best_children = row_children[:max_leaves]
            self.leaves[row] = [child for child in best_children if child.chance > self.node_cost]

    def move_frontier_to_leaves(self) -> None:
        """Move the drafters' frontier down one level. Rows with fewer leaves are padded with 0."""
        width = max(len(row_leaves) for row_leaves in self.leaves)
        parents = []
        tokens = []
        for row_leaves in self.leaves:
            padding = [0] * (width - len(row_leaves))
            parents.append([leaf.parent for leaf in row_leaves] + padding)
            tokens.append([leaf.path[-1] for leaf in row_leaves] + padding)
        self.frontier.move(parents, tokens)

    def open_chances(self) -> list[float]:
        """Return, for each leaf, the chance that it is accepted but no proposed child of it is.

        Only in that case can another drafter's child of the leaf gain a token. The result lists the
        leaves of all the rows together.
        """
        chances = []
        for row_leaves, row_proposals in zip(self.leaves, self.frontier.proposals, strict=True):
            for leaf in row_leaves:
                child_chances = self.calibration.chances(row_proposals.get(leaf.path, {}))
                chances.append(leaf.chance * (1 - sum(child_chances.values())))
        return chances

    def confidence_of(self, drafter: str) -> float:
        """Return the highest probability that `drafter` gave a child of a row's likeliest leaf.

        The result is the mean over the rows, because they all get the same number of nodes.
        """
        confidences = []
        for row_leaves, row_proposals in zip(self.leaves, self.frontier.proposals, strict=True):
            if row_leaves:  # Each row's leaves are sorted, likeliest first.
                children = row_proposals[row_leaves[0].path].values()
                probabilities = [by_drafter.get(drafter, 0.0) for by_drafter in children]
                confidences.append(max(probabilities, default=0.0))
        return fmean(confidences)

    def expected_tokens(self) -> float:
        """Return the tokens that an average row should emit: its accepted drafts, and one more."""
        chances = [draft.chance for row_drafts in self.drafts for draft in row_drafts[: self.size]]
        return 1 + sum(chances) / len(self.drafts)


class CostSizedTree(TreePolicy):
    """A policy that adds nodes and levels to a tree for as long as they pay for their time."""

    def __init__(self, levels: int, nodes: int, width: int, costs: Costs) -> None:
        self.levels = levels
        self.nodes = nodes
        self._max_width = width
        self._costs = costs

        self._calibration = Calibration()
        self._estimates: dict[str, DrafterEstimates] = {}
        self._startup_costs = StartupCosts()
        self._pacers: dict[CostClass, Pacer] = defaultdict(Pacer)

        # These two sums cover an average row, with older rounds weighted less. Their ratio is the
        # rate in tokens per step.
        self._recent_tokens = 1.0
        self._recent_steps = 1.0

        self._round: _Round | None = None  # A round is kept here from `grow` until `observe`.

    @property
    def expansions(self) -> int:
        return (self.levels - 1) * self._max_width

    def plan(self, workload: Workload) -> TreePolicy:
        """Return this policy, or one without drafts if the pacer rests or no tree could pay."""
        # The engine does not call `observe` after a batch's last round, so `self._round` may be
        # left over. It is cleared, or `observe` would use it for a round that skips `grow`.
        self._round = None

        # Each class of similar workloads has its own curve of verification times, and its own
        # pacer.
        self._curve = self._costs.curve(workload)
        self._pacer = self._pacers[cost_class(workload)]
        self._clock = workload.clock
        self._context_length = workload.context
        # A drafter may need time to start on a request, for example to encode its recording.
        # `StartupCosts` weighs that time against the remaining length of the running answers.
        self._startup_costs.start_round(workload.answers)
        self._is_plain_step = self._pacer.is_resting or not self._could_any_tree_pay()
        return _NO_DRAFT if self._is_plain_step else self

    def _could_any_tree_pay(self) -> bool:
        """Say whether some tree would be clearly faster than plain steps, if it were all accepted.

        In a large batch none is. Even a trial would be costly there, because the drafters would
        first have to read every row's text.
        """
        verify_steps = self._curve.steps()[: self.nodes + 1]
        return any(
            1 + nodes - steps > _MIN_SAVING_PER_NODE * nodes
            for nodes, steps in enumerate(verify_steps[1:], 1)
        )

    def grow(self, frontier: Frontier, limits: Limits | None = None) -> Tree:
        round_ = self._start_round(frontier.by_drafter())
        drafters, on_trial = self._drafters_for_round(round_.frontier)

        while True:
            # A drafter that skips a level cannot draft below it, so it is out for the round.
            asked = []
            for name in drafters:
                # A drafter is on trial if it is new or its pause has just ended. It must draft the
                # first level, so that its cost and gain are measured afresh.
                must_ask = round_.level == 0 and name in on_trial
                if must_ask or self._is_worth_asking(name, round_):
                    self._ask(name, round_)
                    asked.append(name)
            if not asked:
                break
            drafters = asked

            round_.add_proposed_children(max_leaves=self._max_width)
            if round_.level == self.levels or not any(round_.leaves):
                break
            round_.move_frontier_to_leaves()

        self._round = round_
        return as_tree(round_.frontier.roots, round_.drafts, round_.size)

    def observe(self, result: RoundResult, seconds: Mapping[str, float]) -> None:
        # `self._round` is cleared, because its frontier would keep the drafters' caches alive.
        round_ = self._round
        self._round = None
        verify_seconds = seconds["verify"] + seconds["other"]

        if self._is_plain_step:
            if self._pacer.is_resting:
                self._pacer.record_rest()
            self._curve.observe(0, verify_seconds)
            for estimates in self._estimates.values():
                estimates.skip_round()
        if round_ is None:
            return

        tokens = sum(len(path.tokens) for path in result.accepted) / len(result.accepted)
        steps = round_.drafting_steps + round_.verify_steps[round_.size]
        self._recent_tokens = _DECAY * self._recent_tokens + tokens
        self._recent_steps = _DECAY * self._recent_steps + steps

        # Drafting time that was not spent in a drafter was spent on this policy's bookkeeping.
        overhead_seconds = max(seconds["draft"] - round_.drafting_seconds, 0.0)
        overhead_steps = min(overhead_seconds / self._curve.step_seconds, _MAX_OVERHEAD_STEPS)
        # The gain is measured against plain decoding, which gives exactly one token per step.
        self._pacer.record_round(
            gain=round_.expected_tokens() - steps - overhead_steps,
            catch_up_steps=round_.catch_up_seconds / self._curve.step_seconds,
        )
        self._curve.observe(round_.size, verify_seconds)

        for row, path in enumerate(result.accepted):
            self._learn_from_path(round_.frontier, row, path.tokens)

    def _learn_from_path(self, frontier: MergedFrontier, row: int, tokens: list[int]) -> None:
        """Update the calibration and the drafters' estimates from one row's result.

        `tokens` holds the row's accepted drafts, followed by the token that the target added.
        """
        for depth, token in enumerate(tokens):
            proposals = frontier.proposals[row].get(tuple(tokens[:depth]), {})
            self._calibration.learn(proposals, token)

        accepted_drafts = tokens[:-1]
        for name in frontier.sources(row, accepted_drafts):
            self._estimates[name].record_accepted_draft()

    def _start_round(self, frontier: MergedFrontier) -> _Round:
        """Return a round in which every row has only its root."""
        rows = len(frontier.paths)
        round_ = _Round(
            frontier=frontier,
            calibration=self._calibration,
            # Plain decoding gives one token per step, so the rate is never taken to be lower.
            rate=max(1.0, self._recent_tokens / self._recent_steps),
            verify_steps=self._curve.steps()[: self.nodes + 1],
            drafts=[[] for _ in range(rows)],
            leaves=[[ROOT] for _ in range(rows)],
        )
        round_.choose_size()
        return round_

    def _drafters_for_round(self, frontier: MergedFrontier) -> tuple[list[str], set[str]]:
        """Return the drafters that may draft in this round, and the subset that is on trial.

        A drafter is *on trial* if it is new or its pause has just ended. It is asked for the first
        level even if that seems not worth the time, so that its estimates are refreshed.
        """
        step_seconds = self._curve.step_seconds
        drafters = []
        on_trial = set()
        for name in frontier.drafters:
            if name not in self._estimates:
                self._estimates[name] = DrafterEstimates(name, self._calibration)
            # A drafter is left out if starting it on the new requests, such as by encoding their
            # recordings, would take more time than it can save.
            if self._startup_costs.allow(name, step_seconds):
                drafters.append(name)
                # `start_round` updates the drafter's pause, and returns whether it is on trial.
                is_on_trial = self._estimates[name].start_round(self._context_length, step_seconds)
                if is_on_trial:
                    on_trial.add(name)

        # The cheapest drafter goes first, because its drafts may make the others unnecessary.
        drafters.sort(key=lambda name: self._estimates[name].level_seconds(is_first_level=True))
        return drafters, on_trial

    def _level_steps(self, name: str, round_: _Round) -> float:
        """Return the usual cost, in plain steps, of the next level from the drafter `name`."""
        seconds = self._estimates[name].level_seconds(is_first_level=round_.level == 0)
        return seconds / self._curve.step_seconds

    def _is_worth_asking(self, name: str, round_: _Round) -> bool:
        """Return whether the next level from the drafter `name` is likely to pay for its time."""
        steps = self._level_steps(name, round_)
        # A drafter that `abstains` (often has no guess) is too erratic for its gain to be
        # estimated. If it is cheap, it is always asked.
        if round_.frontier.drafters[name].abstains and steps < _CHEAP_LEVEL_STEPS:
            return True

        # A new draft gains a token only if its parent is accepted, and none of its existing
        # siblings is. `open_chances` gives the chance of that for each possible parent.
        batch_gain = self._estimates[name].net_gain(round_.open_chances(), round_.node_cost)
        # `batch_gain` covers only each parent's best new child. `_GAIN_FACTOR` adds an allowance
        # for that child's siblings and for deeper levels.
        rows = len(round_.leaves)
        gain_per_row = _GAIN_FACTOR * batch_gain / rows
        return gain_per_row > round_.rate * steps

    def _ask(self, name: str, round_: _Round) -> None:
        """Have the drafter `name` propose children for the leaves, and record what that cost."""
        usual_steps = self._level_steps(name, round_)
        # Ask for the best child, and for as many others as could each be worth the node cost. The
        # others are assumed to share a total chance of `_OTHER_CHILDREN_CHANCE`.
        num_children = 1 + math.ceil(_OTHER_CHILDREN_CHANCE / round_.node_cost)

        started = self._clock()
        round_.frontier.ask(name, min(num_children, self._max_width))
        seconds = self._clock() - started

        round_.drafting_steps += usual_steps
        round_.drafting_seconds += seconds

        # A drafter's first level for an answer may include processing the request's inputs, such as
        # a recording. That time says nothing about a level's usual cost. It is also left out of
        # `catch_up_seconds`, which would lengthen the next rest, because `StartupCosts.allow` has
        # already judged it worth spending.
        was_startup = self._startup_costs.record(name, seconds)
        if not was_startup:
            round_.catch_up_seconds += seconds - usual_steps * self._curve.step_seconds
        self._estimates[name].record_level(
            confidence=round_.confidence_of(name),
            seconds=None if was_startup else seconds,
            is_first_level=round_.level == 0,
        )
