"""Explain what limits a run's speedup, and name the option that would help most.

A plain step is the time that plain decoding takes for one token. Apart from the prefill,

    speedup = tau / (the cost of a round in plain steps)

So a run is limited either by acceptance, which is the numerator, or by one of the costs: drafting,
verifying, other overhead or the prefill.

If tau is near 1, acceptance is the problem. Otherwise the speedup is recomputed without each cost
in turn. The cost whose removal would give the largest speedup is named as the cause.

The automatic tree (--tree auto) sizes itself from measured costs, and may pause drafting.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from eagle.evaluation.analysis.metrics import Totals, ratio, shares
from eagle.evaluation.answers.schema import TreeSizes
from eagle.registry import REGISTRY, is_head_drafter

LOW_TAU = 1.2  # Under this tau, hardly any draft is accepted.
# Drafts count as good if more than this share of the verified nodes is accepted.
_HIGH_ACCEPTANCE_RATE = 0.3
# If the mean number of nodes in a round is below this, drafting was mostly paused.
_PAUSED_NODES_PER_ROUND = 0.2
_MIN_DRAFTS_TO_JUDGE = 50  # It takes this many verified drafts to judge a drafter.
# A cost counts as large if removing it would multiply the speedup by more than this.
_MIN_WORTHWHILE_GAIN = 1.25

_PHASE_OF_COST = {"drafting": "draft", "verifying": "verify", "overhead": "other"}
# Each phrase describes the run without one cost, and begins the sentence "... would give 2.10x."
_PHRASE_WITHOUT_COST = {
    "drafting": "Drafting at no cost",
    "verifying": "Verifying at the cost of one step",
    "overhead": "No more overhead than a plain step's",
    "prefill": "The rounds alone",
}


class _Remedies(NamedTuple):
    """The advice that depends on the kind of drafter."""

    if_nothing_is_accepted: str
    better_drafter: str
    cheaper_drafter: str


_HEAD_REMEDIES = _Remedies(
    if_nothing_is_accepted="The head may be another target's, or read the wrong --taps or "
    "--chat-template; `eagle check` tests it.",
    better_drafter="a better head (--ea-model-path)",
    cheaper_drafter="train a cheaper head (--draft-vocab-size, --intermediate-size)",
)
_GENERAL_REMEDIES = _Remedies(
    if_nothing_is_accepted="Try another --drafter.",
    better_drafter="another --drafter",
    cheaper_drafter="try another --drafter",
)
_HEAD_DRAFTERS = [name for name in REGISTRY["drafter"] if is_head_drafter(name)]
_REMEDIES_BY_DRAFTER = {
    **dict.fromkeys(_HEAD_DRAFTERS, _HEAD_REMEDIES),
    "model": _Remedies(
        if_nothing_is_accepted="The draft model may be too unlike the target.",
        better_drafter="a closer draft model (--drafter-path)",
        cheaper_drafter="take a smaller draft model (--drafter-path)",
    ),
    "self": _Remedies(
        if_nothing_is_accepted="The target may need the layers that are skipped.",
        better_drafter="fewer --skip-layers",
        cheaper_drafter="give more --skip-layers",
    ),
    "lookup": _GENERAL_REMEDIES._replace(
        if_nothing_is_accepted="Lookup needs text that repeats its prompt or itself."
    ),
}


class _Finding(NamedTuple):
    cause: str
    advice: str


def diagnose(
    totals: Totals, base: Totals, tree: TreeSizes | None, options: Mapping[str, Any]
) -> dict[str, Any] | None:
    """Return the `diagnosis` of a summary, or None if the files do not record rounds and times.

    `tree` and `options` are the run's, as its answer file records them.
    """
    speedup = totals.speedup(base)
    # A round's cost in plain steps equals the tau at which the run would break even.
    round_cost = totals.break_even_tau(base)
    tau = totals.tau
    if not (speedup and round_cost and tau):
        return None

    run = _TimedRun(totals, base, tree, options)
    finding = run.main_limit()
    if tau > round_cost:
        verdict = "pay"
    elif tau == round_cost:
        verdict = "break even"
    else:
        verdict = "lose time"

    round_seconds, step_seconds = totals.round_and_step_seconds(base)
    return {
        "cause": finding.cause,
        "explanation": f"The run is at {speedup:.2f}x of its baseline. A round yields {tau:.2f} "
        f"tokens and costs {round_cost:.2f} plain steps, so rounds {verdict}. {finding.advice}",
        "step_seconds": step_seconds,
        "round_seconds": round_seconds,
        "round_steps": run.plain_steps_by_phase or None,
        "speedup_without": run.speedup_without_cost or None,
    }


class _TimedRun:
    """A run and its baseline, with the rules that decide what limits the speedup."""

    def __init__(
        self, totals: Totals, base: Totals, tree: TreeSizes | None, options: Mapping[str, Any]
    ) -> None:
        self.totals = totals
        self.base = base
        self.tree = tree
        self.is_auto_tree = tree is not None and tree.sized_by_cost
        self.schedule = options.get("schedule")

        first_drafter = str(options.get("drafter", "eagle")).partition("+")[0]
        self.remedies = _REMEDIES_BY_DRAFTER.get(first_drafter, _GENERAL_REMEDIES)

        # The phases of a round are draft, verify and other. Both dictionaries stay empty for a file
        # that does not time them.
        self.has_phase_times = bool(totals.phase_times)
        self.plain_steps_by_phase: dict[str, float] = {}
        self.speedup_without_cost: dict[str, float] = {}
        if totals.phase_times:
            # A round's cost in plain steps equals the tau at which the run would break even.
            round_cost = totals.break_even_tau(base)
            for phase, share in shares(totals.phase_times).items():
                self.plain_steps_by_phase[phase] = round_cost * (share or 0)
            self.speedup_without_cost = _speedups_without_each_cost(totals, base)

    def main_limit(self) -> _Finding:
        """Return what limits the speedup most, with advice on it.

        In a mixture-of-experts target, verifying may be slow because a round reads many experts.
        That can be tested only if the file times the phases of a round.
        """
        finding = self._limit_apart_from_experts()
        if not self.has_phase_times or finding.cause == "paused":
            return finding

        # The automatic tree drops nodes that cost too much, so a high cost of verifying can
        # show up as low acceptance.
        auto_tree_pays_for_verifying = self.is_auto_tree and self._is_large("verifying")
        if finding.cause == "verifying" or auto_tree_pays_for_verifying:
            experts_advice = self._experts_advice()
            if experts_advice:
                return _Finding("experts", experts_advice)
        return finding

    def _limit_apart_from_experts(self) -> _Finding:
        """Return the main limit, without considering the experts of a mixture-of-experts target."""
        if self._drafts_nothing():
            return _Finding(
                "no_drafts", "Nothing is drafted, so this compares two plain decodings."
            )
        if self.totals.tau < LOW_TAU:
            return self._limit_at_low_tau()
        if self.has_phase_times and self.is_auto_tree:
            return self._limit_of_auto_tree()
        if self.has_phase_times and self.tree:
            return self._limit_of_fixed_tree(self.tree)
        return _Finding(
            "round_cost",
            "This file does not time drafting and verifying apart. A round gets cheaper with fewer "
            "levels (--depth) or nodes (--total-token); `eagle eval --paired` shows which to "
            "lower.",
        )

    def _drafts_nothing(self) -> bool:
        if self.totals.drafted is None:  # Another program's file does not count the drafts.
            return bool(self.totals.tau == 1)
        return self.totals.drafted == 0 and not self.is_auto_tree

    def _is_large(self, cost: str) -> bool:
        """Say whether removing a cost would raise the speedup by enough to be worth tuning."""
        speedup = self.totals.speedup(self.base)
        return bool(self.speedup_without_cost.get(cost, 0) > _MIN_WORTHWHILE_GAIN * speedup)

    def _limit_at_low_tau(self) -> _Finding:
        """Explain a low tau: the drafter is bad, or the automatic tree verified few drafts."""
        if self.is_auto_tree and (self.totals.draft_acceptance_rate or 0) > _HIGH_ACCEPTANCE_RATE:
            return _Finding(
                "verifying",
                "The drafts are good, but few are verified: a node must be very likely to pay for "
                "its time here. That is usual in a large batch; lower --batch-size, or use "
                "--drafter none.",
            )
        if self.is_auto_tree and (self.totals.nodes_per_round or 0) < _PAUSED_NODES_PER_ROUND:
            return _Finding("paused", self._paused_advice())
        return _Finding(
            "acceptance",
            "The main cause is acceptance: almost no draft is kept. "
            f"{self.remedies.if_nothing_is_accepted}",
        )

    def _limit_of_auto_tree(self) -> _Finding:
        """Blame the prefill or acceptance, because the tree has already balanced its own costs."""
        if self._is_large("prefill"):
            return _Finding("prefill", self._prefill_advice())
        # The advice ends by pointing to the table "Why rounds end", which `eagle stats` prints.
        return _Finding(
            "acceptance",
            "The tree is already sized by its cost, so the main limit is acceptance: try "
            f"{self.remedies.better_drafter}, and see why rounds end.",
        )

    def _limit_of_fixed_tree(self, tree: TreeSizes) -> _Finding:
        """Name the largest cost as the limit of a tree whose size is fixed.

        If even that cost is small, and rounds already beat plain decoding, name acceptance instead.
        """
        largest_cost = max(
            self.speedup_without_cost, key=lambda cost: self.speedup_without_cost[cost]
        )
        rounds_pay = self.totals.tau > self.totals.break_even_tau(self.base)
        if rounds_pay and not self._is_large(largest_cost):
            # The advice ends by pointing to the table "Why rounds end", which `eagle stats` prints.
            return _Finding(
                "acceptance",
                "No single cost is large, so the main limit is acceptance: try "
                f"{self.remedies.better_drafter}, and see why rounds end.",
            )

        advice = self._cost_advice(largest_cost, tree)
        best_case = self.speedup_without_cost[largest_cost]
        phrase = _PHRASE_WITHOUT_COST[largest_cost]
        return _Finding(largest_cost, f"{advice} {phrase} would give {best_case:.2f}x.")

    def _cost_advice(self, cost: str, tree: TreeSizes) -> str:
        """Say how large a cost is, and which option lowers it."""
        size_options = "--levels" if tree.width == 1 else "--nodes, or use --tree auto"
        if self.schedule == "threshold":
            size_options += " or raise --confidence-threshold"
        phase_shares = shares(self.plain_steps_by_phase)

        if cost == "drafting":
            if self.schedule in (None, "fixed"):
                advice = self._levels_advice(tree)
            else:
                advice = (
                    f"A schedule ignores costs: lower {size_options}, or "
                    f"{self.remedies.cheaper_drafter}."
                )
            return f"The main cost is drafting, {phase_shares['draft']:.0%} of a round. {advice}"
        if cost == "verifying":
            return (
                f"The main cost is verifying: {self.totals.nodes_per_round:.1f} drafted nodes take "
                f"{self.plain_steps_by_phase['verify']:.2f} plain steps. Lower {size_options}."
            )
        if cost == "overhead":
            return (
                f"The main cost is sampling and committing, {phase_shares['other']:.0%} of a "
                f"round, which grows with the tree and with --top-p. Lower {size_options}."
            )
        return self._prefill_advice()

    def _levels_advice(self, tree: TreeSizes) -> str:
        """Say how many levels to draft.

        A level pays for itself if it adds more tokens to a round than it costs in plain steps.
        """
        cheaper_drafter_advice = self.remedies.cheaper_drafter
        tokens_added = self.totals.per_position_rate
        # With `min_to_expand`, the number of levels varies between rounds, so the cost of one level
        # cannot be worked out.
        if not tokens_added or tree.min_to_expand:
            return f"Lower --levels, or {cheaper_drafter_advice}."

        level_cost = self.plain_steps_by_phase["draft"] / len(tokens_added)
        # No level adds more tokens than the one before it, so the levels that pay come first.
        paying_levels = len([gain for gain in tokens_added if gain > level_cost])
        if paying_levels == len(tokens_added):
            return f"Every level pays for itself, so keep --levels and {cheaper_drafter_advice}."

        evidence = (
            f"A level costs {level_cost:.2f} steps, and level {paying_levels + 1} adds "
            f"{tokens_added[paying_levels]:.2f} tokens"
        )
        if paying_levels:
            return f"{evidence}: try --levels {paying_levels}."
        return f"{evidence}: use --drafter none, or {cheaper_drafter_advice}."

    def _prefill_advice(self) -> str:
        encoder_time = self.totals.encoder_time
        if encoder_time and encoder_time > self.totals.prefill_time / 2:
            share = encoder_time / self.totals.wall_time
            return (
                f"The main cost is the target's encoder, {share:.0%} of the time, which "
                "speculation cannot shorten. Its share is smaller in longer answers "
                "(--max-new-tokens), and for images with fewer tiles or pixels "
                "(--processor-kwargs)."
            )
        share = self.totals.prefill_time / self.totals.wall_time
        return (
            f"The main cost is the prefill, {share:.0%} of the time, which speculation cannot "
            "shorten. Its share is smaller in longer answers (--max-new-tokens)."
        )

    def _paused_advice(self) -> str:
        """Explain a run in which the automatic tree mostly paused drafting.

        The tree pauses a slow drafter as well as a bad one, so the advice assumes neither.
        """
        if not self.totals.drafted:
            return (
                "Drafting was paused: --tree auto expected no draft to pay for its time here, and "
                "verified none. So this run does not measure the drafter; --tree chain does."
            )
        advice = (
            "Drafting was paused for most of the run: --tree auto expected few drafts to pay for "
            f"their time here. It verified {self.totals.drafted}, and kept "
            f"{sum(self.totals.alpha)}."
        )
        if self.totals.drafted >= _MIN_DRAFTS_TO_JUDGE:
            advice += f" {self.remedies.if_nothing_is_accepted}"
        return f"{advice} To measure the drafter alone, run --tree chain."

    def _experts_advice(self) -> str | None:
        """Return advice if verifying is slow mainly because a round reads more experts.

        This concerns mixture-of-experts targets. The experts are blamed if their relative increase
        over a plain step is more than half of the relative increase in verifying time.
        """
        experts_per_round = ratio(self.totals.experts, self.totals.rounds)
        experts_per_step = ratio(self.base.experts, self.base.rounds)
        if not (experts_per_round and experts_per_step):
            return None

        verify_steps = self.plain_steps_by_phase["verify"]
        extra_experts = experts_per_round / experts_per_step - 1
        extra_time = max(verify_steps - 1, 0)
        if extra_experts <= extra_time / 2:
            return None

        if self.is_auto_tree:
            remedy = "The tree is already sized for that"
        else:
            remedy = "Lower --nodes, or use --tree auto"
        return (
            "The main cost is the experts: the nodes choose different ones, so a round reads "
            f"{experts_per_round:.1f} in each layer, where a plain step reads "
            f"{experts_per_step:.1f}, and verifying takes {verify_steps:.2f} steps. {remedy}. "
            "A larger batch reads most experts anyway."
        )


def _speedups_without_each_cost(totals: Totals, base: Totals) -> dict[str, float]:
    """Return the speedup that the run would have if each cost in turn were removed.

    A phase's cost is the time that it takes beyond the same phase of a plain step. The prefill's
    cost is removed from both runs.
    """
    phase_times = totals.phase_times
    assert phase_times is not None
    round_seconds, step_seconds = totals.round_and_step_seconds(base)
    # If the baseline's file does not time its phases, a plain step is taken to be all verifying.
    step_shares = shares(base.phase_times or {"draft": 0.0, "verify": 1.0, "other": 0.0})

    speedups = {}
    for cost, phase in _PHASE_OF_COST.items():
        time_in_plain_steps = totals.rounds * step_seconds * (step_shares[phase] or 0)
        excess_time = max(0.0, phase_times[phase] - time_in_plain_steps)
        gain = ratio(totals.wall_time, totals.wall_time - excess_time) or 1
        speedups[cost] = totals.speedup(base) * gain
    if base.prefill_time is not None:
        speedups["prefill"] = totals.tau * step_seconds / round_seconds
    return speedups
