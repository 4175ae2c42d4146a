"""Compute the figures of a group of questions: a whole run, a task, a category or a turn.

Every group gets the same keys, so one function, `group_figures`, serves them all. The formulas are
in metrics.py. This module chooses which of them apply, and adds their intervals.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from eagle.evaluation.analysis.bootstrap import with_intervals
from eagle.evaluation.analysis.cached_prompts import with_comparable_times
from eagle.evaluation.analysis.metrics import ENDINGS, Amount, Totals, pool, ratio, shares
from eagle.evaluation.analysis.run_log import QuestionLog

Figures = dict[str, Any]


class PairedQuestion(NamedTuple):
    """The `QuestionLog` of one question in a run, and in the run's baseline if there is one."""

    run: QuestionLog
    base: QuestionLog | None = None


def group_figures(questions: Sequence[PairedQuestion]) -> Figures:
    """Return the counts, the rates and the intervals of a group of questions."""
    run_totals, base_totals = question_totals(questions)
    rate_values, intervals = with_intervals(rates, totals_for_rates(questions))

    totals = pool(run_totals)
    has_level_counts = _has_level_counts(totals)
    phase_times = totals.phase_times  # This is the rounds' time, as draft, verify and other.
    # Each entry of `ENDINGS` is a reason why a round accepted no further token.
    rounds_by_ending = dict(zip(ENDINGS, totals.endings, strict=True)) if totals.endings else None
    return {
        "questions": len(questions),
        "rounds": totals.rounds,
        "new_tokens": totals.new_tokens,
        "wall_time": totals.wall_time,
        "cached_share": totals.cached_share,
        **rate_values,
        **judged_counts(run_totals, base_totals),
        "intervals": intervals,
        # For each draft level, `alpha` counts the accepted drafts and `alpha_num` the drafts tried.
        # These are upstream EAGLE's names.
        "alpha": list(totals.alpha) if has_level_counts else None,
        "alpha_num": list(totals.alpha_num) if has_level_counts else None,
        "accept_length_counts": None if totals.lengths is None else list(totals.lengths),
        "draft_endings": rounds_by_ending,
        # `time_shares` divides the whole time, prefill included. `round_shares` omits the prefill.
        "time_shares": shares(totals.prompt_times | phase_times) if phase_times else None,
        "round_shares": shares(phase_times) if phase_times else None,
    }


def totals_for_rates(questions: Sequence[PairedQuestion]) -> list[list[Totals]]:
    """Return each argument of `rates`, question by question."""
    run_totals, base_totals = question_totals(questions)
    if not base_totals:
        return [run_totals]
    # The speeds are compared on times from which any advantage of a cached prompt is removed.
    return [run_totals, base_totals, *comparably_timed_totals(questions)]


def question_totals(questions: Sequence[PairedQuestion]) -> tuple[list[Totals], list[Totals]]:
    """Return each question's totals in the run, and in the baseline ([] if there is none)."""
    run_totals = [question.run.totals() for question in questions]
    base_totals = [question.base.totals() for question in questions if question.base]
    return run_totals, base_totals


def comparably_timed_totals(
    questions: Sequence[PairedQuestion],
) -> tuple[list[Totals], list[Totals]]:
    """Return each question's totals in the run and in its baseline, for comparing their speeds.

    cached_prompts.py explains how the times are adjusted.
    """
    run_totals = []
    base_totals = []
    for question in questions:
        assert question.base is not None
        run_log, base_log = with_comparable_times(question.run, question.base)
        run_totals.append(run_log.totals())
        base_totals.append(base_log.totals())
    return run_totals, base_totals


def accuracy_rates(totals: Totals, base: Totals | None) -> dict[str, Amount]:
    """Return the accuracy. If the baseline was judged too, add its accuracy and the difference."""
    rates = {"accuracy": totals.accuracy}
    if base is not None and base.accuracy is not None:
        rates["base_accuracy"] = base.accuracy
        rates["accuracy_difference"] = totals.accuracy - base.accuracy
    return rates


def judged_counts(run_totals: Sequence[Totals], base_totals: Sequence[Totals]) -> Figures:
    """Count the questions and turns that a scorer judged. If there are none, return {}.

    `cut_turns` counts the scored turns that hit a length limit, and so may lack a final answer.
    """
    scored = [question for question in run_totals if question.scored_turns]
    if not scored:
        return {}

    totals = pool(scored)
    counts = {
        "scored_questions": len(scored),
        "scored_turns": totals.scored_turns,
        "cut_turns": totals.cut_turns,
    }
    if any(question.scored_turns for question in base_totals):
        counts["base_cut_turns"] = pool(base_totals).cut_turns
    return counts


def rates(
    totals: Totals,
    base: Totals | None = None,
    timed: Totals | None = None,
    timed_base: Totals | None = None,
) -> dict[str, Amount]:
    """Return every statistic that gets an interval.

    With a baseline, the speeds come from `timed` and `timed_base`. These are `totals` and `base`
    after an adjustment that removes any advantage from the prompt cache.
    """
    if timed is None:
        timed = totals

    values = {
        "tau": totals.tau,
        "n_alpha": totals.n_alpha if _has_level_counts(totals) else None,
        "per_position_rate": totals.per_position_rate,
        "draft_acceptance_rate": totals.draft_acceptance_rate,
        "draft_acceptance_rate_v0": totals.draft_acceptance_rate_v0,  # As vLLM V0 defines it.
        "system_efficiency": totals.system_efficiency,
        "nodes_per_round": totals.nodes_per_round,
        "mean_log_probability": totals.mean_log_probability,
        "tokens_per_second": timed.tokens_per_second,
        "spec_bench_tokens_per_second": timed.spec_bench_tokens_per_second,
    }
    if np.any(totals.scored_turns):  # In a bootstrap, the count is an array.
        values |= accuracy_rates(totals, base)

    # A target that has an encoder also gets speeds that leave out the encoder's time.
    if totals.encoder_time is not None:
        values["decoding_tokens_per_second"] = timed.decoding_tokens_per_second
        if timed_base:
            values["decoding_speedup"] = ratio(
                timed.decoding_tokens_per_second, timed_base.decoding_tokens_per_second
            )

    # A replay, whose rounds are worked out from finished answers, may have predicted costs.
    has_predicted_costs = totals.round_steps is not None
    if has_predicted_costs:
        values["predicted_speedup"] = totals.predicted_speedup
        values["predicted_break_even_tau"] = totals.predicted_break_even_tau

    if base and timed_base:
        values |= {
            "base_tokens_per_second": timed_base.tokens_per_second,
            "base_spec_bench_tokens_per_second": timed_base.spec_bench_tokens_per_second,
            "speedup": timed.speedup(timed_base),
            "spec_bench_speedup": timed.spec_bench_speedup(timed_base),
            "break_even_tau": timed.break_even_tau(timed_base),
            "base_mean_log_probability": base.mean_log_probability,
            "drift": totals.drift(base),  # This is the difference in mean log-probability.
        }
    return values


def _has_level_counts(totals: Totals) -> bool:
    """Say whether the file records the per-level acceptance counts `alpha` and `alpha_num`.

    Another program's file may lack them. This project's files always have them, although the lists
    are empty for plain decoding. Our files are recognized by having a `drafted` count.
    """
    return bool(totals.alpha_num) or totals.drafted is not None
