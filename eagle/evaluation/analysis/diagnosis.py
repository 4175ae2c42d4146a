"""Explain a run's speedup, and check that its baseline is a fair comparison."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from eagle.evaluation.analysis.metrics import Totals, ratio, shares
from eagle.evaluation.answers.reader import differing
from eagle.evaluation.answers.schema import AnswerLine, TreeSizes

_HARDLY_ACCEPTED = 1.2  # Under this tau, acceptance is the main problem.
_OFTEN_KEPT = 0.3  # A high share of accepted nodes.
_SELDOM_DRAFTED = 0.2  # In nodes for each round.
_ENOUGH_DRAFTS = 50  # Fewer verified drafts say nothing about a drafter.
_WORTH_TUNING = 1.25  # A cost is the cause only if removing it would gain this factor.
_NOISE = 1.25  # Two timings of the same work seldom differ by a larger factor.
_SAME_IN_BOTH = """target_fingerprint chat_template system_prompt temperature top_p sample_top_k
    max_new_tokens device dtype kernels batch_size""".split()  # noqa: SIM905


def diagnose(
    own: Totals, base: Totals, tree: TreeSizes | None, options: Mapping[str, Any]
) -> dict[str, Any] | None:
    """Return None if the files do not record rounds and times."""
    remedies = _REMEDIES.get(str(options.get("drafter", "eagle")).partition("+")[0], _ANY_DRAFTER)
    speedup, cost, tau = own.speedup(base), own.break_even_tau(base), own.tau
    if not (speedup and cost and tau):
        return None
    round_seconds, step_seconds = own.round_and_step_seconds(base)
    phases = own.phase_times
    steps = phases and {name: cost * (share or 0) for name, share in shares(phases).items()}
    without = _speedups_without(own, base) if phases else None
    is_auto = tree is not None and tree.sized_by_cost
    if (own.drafted == 0 and not is_auto) or (own.drafted is None and tau == 1):
        cause, advice = "no_drafts", "Nothing is drafted, so this compares two plain decodings."
    elif tau < _HARDLY_ACCEPTED and is_auto and (own.draft_acceptance_rate or 0) > _OFTEN_KEPT:
        cause, advice = "verifying", _DEAR_NODES
    elif tau < _HARDLY_ACCEPTED and is_auto and (own.nodes_per_round or 0) < _SELDOM_DRAFTED:
        cause = "paused"
        advice = _paused_advice(own, remedies)
    elif tau < _HARDLY_ACCEPTED:
        cause, advice = "acceptance", f"{_ACCEPTANCE} {remedies.suspect}"
    elif without and is_auto:
        slow_prefill = without.get("prefill", 0) > _WORTH_TUNING * speedup
        cause = "prefill" if slow_prefill else "acceptance"
        advice = _prefill_advice(own) if slow_prefill else _SIZED.format(remedies.better)
    elif steps and without and tree:
        cause = max(without, key=without.__getitem__)
        if tau > cost and without[cause] < _WORTH_TUNING * speedup:
            cause, advice = "acceptance", _CHEAP_ROUNDS.format(remedies.better)
        else:
            advice = _advice(cause, own, steps, tree, remedies, options.get("schedule"))
            advice += f" {_BEST_CASES[cause]} would give {without[cause]:.2f}x."
    else:
        cause, advice = "round_cost", _UNSPLIT
    # The automatic tree has already given up the nodes that cost too much.
    is_dear = is_auto and without and without["verifying"] > _WORTH_TUNING * speedup
    if steps and cause != "paused" and (cause == "verifying" or is_dear):
        of_experts = _experts_advice(own, base, steps["verify"], is_auto=is_auto)
        cause, advice = ("experts", of_experts) if of_experts else (cause, advice)
    verdict = "pay" if tau > cost else "break even" if tau == cost else "lose time"
    return {
        "cause": cause,
        "explanation": f"The run is at {speedup:.2f}x of its baseline. A round yields {tau:.2f} "
        f"tokens and costs {cost:.2f} plain steps, so rounds {verdict}. {advice}",
        "step_seconds": step_seconds,
        "round_seconds": round_seconds,
        "round_steps": steps,
        "speedup_without": without,
    }


def doubt_baseline(own: Totals, base: Totals, firsts: Sequence[AnswerLine]) -> list[str]:
    """Return warnings about anything other than speculation that may have changed the speedup."""
    doubts: list[str] = []
    if own.wall_time is None or base.wall_time is None:  # A replay has no speedup to doubt.
        return doubts
    if base.tokens_per_second and (evidence := _slow_baseline(own, base)):
        doubts.append(
            f"the baseline, at {base.tokens_per_second:.1f} tokens/s, looks slow and may inflate "
            f"the speedup: {evidence}"
        )
    if base.drafted or (base.tau or 0) > _HARDLY_ACCEPTED:
        doubts.append("the baseline drafts too, so break-even tau is not in plain steps")
    ours, theirs = (answer.run for answer in firsts)
    if ours and theirs:
        names = differing(_SAME_IN_BOTH, ours.options, theirs.options)
        if ours.options.get("backend", "fast") != theirs.options.get("backend", "fast"):
            names.append("backend")
        names += [
            name
            for name in ("system", "cpu_capability", "threads", "gpu", "ranks")
            if ours.hardware.get(name) != theirs.hardware.get(name)
        ]
        if names:
            doubts.append(f"the baseline's run differs in {', '.join(names)}")
    elif ours or theirs:
        doubts.append("the files come from different programs, so their decoders differ too")
    return doubts


class _Remedies(NamedTuple):
    suspect: str  # A likely reason why almost nothing is accepted.
    better: str
    cheaper: str


_HEAD = _Remedies(
    "The head may be another target's, or read the wrong --taps or --chat-template; "
    "`eagle check` tests it.",
    "a better head (--ea-model-path)",
    "train a cheaper head (--draft-vocab-size, --intermediate-size)",
)
_ANY_DRAFTER = _Remedies("Try another --drafter.", "another --drafter", "try another --drafter")
_REMEDIES = dict.fromkeys(("head", "eagle", "dflash", "dspark", "medusa", "mlp", "mtp"), _HEAD) | {
    "model": _Remedies(
        "The draft model may be too unlike the target.",
        "a closer draft model (--drafter-path)",
        "take a smaller draft model (--drafter-path)",
    ),
    "lookup": _ANY_DRAFTER._replace(suspect="Lookup needs text that repeats its prompt or itself."),
}
_ACCEPTANCE = "The main cause is acceptance: almost no draft is kept."
_BEST_CASES = {
    "drafting": "Drafting at no cost",
    "verifying": "Verifying at the cost of one step",
    "overhead": "No more overhead than a plain step's",
    "prefill": "The rounds alone",
}
_CHEAP_ROUNDS = (
    "No single cost is large, so the main limit is acceptance: try {}, and see why rounds end."
)
_DEAR_NODES = (
    "The drafts are good, but few are verified: a node must be very likely to pay for its time "
    "here. That is usual in a large batch; lower --batch-size, or use --drafter none."
)
_SIZED = (
    "The tree is already sized by its cost, so the main limit is acceptance: try {}, and see why "
    "rounds end."
)
_UNSPLIT = (
    "This file does not time drafting and verifying apart. A round gets cheaper with fewer levels "
    "(--depth) or nodes (--total-token); `eagle eval --paired` shows which to lower."
)


def _speedups_without(own: Totals, base: Totals) -> dict[str, float]:
    """Return the speedup that removing each cost would give.

    A phase's cost is its time beyond a plain step's. The prefill is removed from both runs.
    """
    round_seconds, step_seconds = own.round_and_step_seconds(base)
    plain = shares(base.phase_times or {"draft": 0.0, "verify": 1.0, "other": 0.0})
    speedups = {}
    for cause, phase in (("drafting", "draft"), ("verifying", "verify"), ("overhead", "other")):
        spent = (own.phase_times or {})[phase]
        excess = max(0.0, spent - own.rounds * step_seconds * (plain[phase] or 0))
        speedups[cause] = own.speedup(base) * (ratio(own.wall_time, own.wall_time - excess) or 1)
    if base.prefill_time is not None:
        speedups["prefill"] = own.tau * step_seconds / round_seconds
    return speedups


def _advice(
    cause: str,
    own: Totals,
    steps: dict[str, float],
    tree: TreeSizes,
    remedies: _Remedies,
    schedule: object,
) -> str:
    smaller = "--levels" if tree.width == 1 else "--nodes, or use --tree auto"
    if schedule == "threshold":
        smaller += " or raise --confidence-threshold"
    if cause == "drafting":
        share = shares(steps)["draft"]
        if schedule in (None, "fixed"):
            advice = _levels_advice(own, steps, tree, remedies.cheaper)
        else:
            advice = f"A schedule ignores costs: lower {smaller}, or {remedies.cheaper}."
        return f"The main cost is drafting, {share:.0%} of a round. {advice}"
    if cause == "verifying":
        return (
            f"The main cost is verifying: {own.nodes_per_round:.1f} drafted nodes take "
            f"{steps['verify']:.2f} plain steps. Lower {smaller}."
        )
    if cause == "overhead":
        return (
            f"The main cost is sampling and committing, {shares(steps)['other']:.0%} of a round, "
            f"which grows with the tree and with --top-p. Lower {smaller}."
        )
    return _prefill_advice(own)


def _experts_advice(own: Totals, base: Totals, verifying: float, *, is_auto: bool) -> str | None:
    """Return None unless a round's further experts explain most of its further time."""
    ours, theirs = ratio(own.experts, own.rounds), ratio(base.experts, base.rounds)
    if not (ours and theirs and ours / theirs - 1 > max(verifying - 1, 0) / 2):
        return None
    smaller = (
        "The tree is already sized for that" if is_auto else "Lower --nodes, or use --tree auto"
    )
    return (
        f"The main cost is the experts: the nodes choose different ones, so a round reads "
        f"{ours:.1f} in each layer, where a plain step reads {theirs:.1f}, and verifying takes "
        f"{verifying:.2f} steps. {smaller}. A larger batch reads most experts anyway."
    )


def _paused_advice(own: Totals, remedies: _Remedies) -> str:
    """The automatic tree pauses a slow drafter as well as a bad one, so neither is assumed."""
    if not own.drafted:
        return (
            "Drafting was paused: --tree auto expected no draft to pay for its time here, and "
            "verified none. So this run does not measure the drafter; --tree chain does."
        )
    advice = (
        "Drafting was paused for most of the run: --tree auto expected few drafts to pay for "
        f"their time here. It verified {own.drafted}, and kept {sum(own.alpha)}."
    )
    if own.drafted >= _ENOUGH_DRAFTS:
        advice += f" {remedies.suspect}"
    return f"{advice} To measure the drafter alone, run --tree chain."


def _prefill_advice(own: Totals) -> str:
    return (
        f"The main cost is the prefill, {own.prefill_time / own.wall_time:.0%} of the time, which "
        "speculation cannot shorten. Its share is smaller in longer answers (--max-new-tokens)."
    )


def _levels_advice(own: Totals, steps: dict[str, float], tree: TreeSizes, cheaper: str) -> str:
    """A level is worthwhile if it adds more tokens to a round than it costs in plain steps."""
    gains = own.per_position_rate
    if not gains or tree.min_to_expand:  # Such a tree drafts a varying number of levels.
        return f"Lower --levels, or {cheaper}."
    each = steps["draft"] / len(gains)
    paying = sum(gain > each for gain in gains)
    if paying == len(gains):
        return f"Every level pays for itself, so keep --levels and {cheaper}."
    fact = f"A level costs {each:.2f} steps, and level {paying + 1} adds {gains[paying]:.2f} tokens"
    return f"{fact}: " + (
        f"try --levels {paying}." if paying else f"use --drafter none, or {cheaper}."
    )


def _slow_baseline(own: Totals, base: Totals) -> str | None:
    """Return evidence that the baseline was slower than this run at the same work, if any."""
    round_seconds, step_seconds = own.round_and_step_seconds(base)
    if round_seconds and step_seconds:
        target_seconds = round_seconds - (own.draft_time or 0.0) / own.rounds
        if step_seconds > _NOISE * target_seconds:
            return (
                f"it takes {1000 * step_seconds:.1f} ms for a token, where this run's target takes "
                f"{1000 * target_seconds:.1f} ms for a whole round"
            )
    slower = ratio(base.prefill_time, own.prefill_time)
    if slower and slower > _NOISE:
        return f"its prefill takes {slower:.1f} times as long"
    return None
