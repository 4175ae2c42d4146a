"""Rank runs for a leaderboard, but only among runs that can be compared.

Runs on different questions get separate rankings. Replayed runs, whose speedups are only predicted,
are also ranked apart from the live runs, which were really decoded and timed. Within a ranking, the
lossy runs come after all the lossless ones.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from eagle.evaluation.analysis.summary import Summary
from eagle.evaluation.report.formatting import FEW_QUESTIONS, METRIC_NAMES, UNKNOWN, rates
from eagle.evaluation.report.grid import unlike_conditions
from eagle.evaluation.report.names import scorer_names
from eagle.evaluation.report.table import (
    JUDGED_COLUMNS,
    SPEED_COLUMNS,
    Column,
    Table,
    column_with_interval,
    count_column,
    table_of,
)
from eagle.options import flag

FIRST_TURN_SPEED = "first_turn_tokens_per_second"
# A leaderboard shows the acceptance rate at this many levels of the tree, as the EAGLE papers do.
_SHOWN_LEVELS = 5
# These columns come from timings, so only live runs have them. The column "baseline's" shows the
# baseline's tokens/s.
_MEASURED_COLUMNS = ("tokens/s", "baseline's", "decoding speedup", "break-even tau")
# The column "limited by" uses these words for a diagnosis's `cause`. A cause that is not listed
# here is shown as it is.
_CAUSE_NAMES = {
    "no_drafts": "no drafts",
    "paused": "drafting was paused",
    "round_cost": "a round's cost",
    "overhead": "sampling and committing",
}


@dataclass(frozen=True)
class Ranking:
    """Some comparable runs in order, with the best first."""

    title: str
    figure: str
    """The key of the statistic by which the runs are ordered, such as `speedup`."""
    runs: list[Summary]
    notes: list[str]

    @property
    def is_replayed(self) -> bool:
        return any(run["replayed"] for run in self.runs)


def rankings(summaries: Sequence[Summary]) -> list[Ranking]:
    """Split runs into groups that can be compared, and rank each group."""
    runs_by_question_set = defaultdict(list)
    for run in summaries:
        runs_by_question_set[run["question_set"]].append(run)

    results = []
    for number, runs in enumerate(runs_by_question_set.values(), start=1):
        set_name = _name_of_set(runs[0], number) if len(runs_by_question_set) > 1 else None
        results += _rankings_of_one_set(runs, set_name)
    return results


def leaderboard(ranking: Ranking, names: Mapping[str, str]) -> Table:
    """Format a ranking as a table. The statistic by which the runs are ranked comes first.

    `names` maps each run's file to the run's name.
    """
    metric = ranking.figure  # This is the key of a statistic, such as "speedup".
    runs = [_with_metric_filled_in(run, metric) for run in ranking.runs]
    metric_heading = METRIC_NAMES[metric]
    # n-alpha is the acceptance rate at each level. A star marks the runs that draft trees, because
    # their rates cannot be compared with a chain's.
    has_trees = any(run["alpha_kind"] == "tree" for run in runs)
    alpha_heading = "n-alpha (tree: *)" if has_trees else "n-alpha"
    # A `column_with_interval` shows each value with its confidence interval.
    columns: dict[str, Column] = {
        metric_heading: SPEED_COLUMNS.get(metric_heading, column_with_interval(metric)),
        "tau": column_with_interval("tau"),
        **JUDGED_COLUMNS,  # These show the accuracy, and how many answers it covers.
        "scorer": scorer_names,
        alpha_heading: _first_levels_of_n_alpha,
        "questions": count_column("questions"),
    }

    if ranking.is_replayed:  # Replays have no times, so the columns of measured speed are left out.
        columns["predicted break-even tau"] = SPEED_COLUMNS["predicted break-even tau"]
    else:
        columns |= {heading: SPEED_COLUMNS[heading] for heading in _MEASURED_COLUMNS}
        if _only_some_reuse_prompts(runs):
            columns["prompt cached"] = SPEED_COLUMNS["prompt cached"]
        if any(run["lossy"] for run in runs):
            # The drift is the mean log-probability of the run's answers, minus the same mean for
            # the baseline's answers.
            columns["drift"] = column_with_interval("drift")
        columns["same output"] = count_column("identical_questions")
        columns["limited by"] = _cause_of_limit
    return table_of(ranking.title, [(names[run["file"]], run) for run in runs], columns)


def _rankings_of_one_set(runs: Sequence[Summary], set_name: str | None) -> list[Ranking]:
    """Return up to two rankings: of the live runs, and of the replays with their baselines.

    All of `runs` answer the same question set. `set_name` is None if there is no other question
    set.
    """
    notes = []
    if set_name:
        notes.append("the other runs answer different questions, and are ranked apart")
    if min(run["questions"] for run in runs) < FEW_QUESTIONS:
        notes.append(
            f"with fewer than {FEW_QUESTIONS} questions, the order may be chance, and the "
            "intervals are too narrow"
        )

    live = [run for run in runs if not run["replayed"]]
    replayed = [run for run in runs if run["replayed"]]
    plain = [run for run in live if run["plain"]]
    live_runs_are_only_baselines = bool(replayed) and len(plain) == len(live)

    results = []
    if not live_runs_are_only_baselines:
        results.append(_rank(live, _metric_for_live_runs(live), set_name, notes))
    if replayed:
        has_predictions = any(run.get("predicted_speedup") for run in replayed)
        metric = "predicted_speedup" if has_predictions else "tau"
        results.append(_rank(replayed + plain, metric, set_name, notes))
    return results


def _metric_for_live_runs(runs: Sequence[Summary]) -> str:
    """Return the key of the statistic by which live runs are ranked."""
    if any(run.get("speedup") for run in runs):
        return "speedup"
    # No run can reuse a cached prompt in a first turn, so those turns are a fair comparison.
    if _only_some_reuse_prompts(runs):
        return FIRST_TURN_SPEED
    return "tokens_per_second"


def _rank(
    runs: Sequence[Summary], metric: str, set_name: str | None, set_notes: list[str]
) -> Ranking:
    def sort_key(run: Summary) -> tuple[bool, float, float]:
        value = _value_of(run, metric) or 0
        tie_breaker = run["tokens_per_second"] or run["tau"] or 0
        return run["lossy"], -value, -tie_breaker

    title = "Replayed runs" if any(run["replayed"] for run in runs) else "Leaderboard"
    if set_name:
        title += f" on {set_name}"
    title += f", by {METRIC_NAMES[metric]}"
    notes = set_notes + _notes_on_the_order(runs, metric)
    return Ranking(title, metric, sorted(runs, key=sort_key), notes)


def _notes_on_the_order(runs: Sequence[Summary], metric: str) -> list[str]:
    notes = []
    if any(run["lossy"] for run in runs):
        notes.append("a lossy run writes another text, so it comes after the lossless runs")
    if not all(_value_of(run, metric) for run in runs):
        notes.append(f"a run without a {METRIC_NAMES[metric]} comes after those that have one")

    # Settings outside the method, such as the temperature, may vary between the runs. Each run's
    # name then shows its value. Only runs with equal settings compare their methods fairly.
    varying_names = unlike_conditions(runs)
    if varying_names:
        settings = ["their target" if name == "target" else flag(name) for name in varying_names]
        notes.append(
            f"these runs differ in {', '.join(settings)}, as their names say. That changes tau and "
            "the speed under any method, so compare methods only where it is the same"
        )

    if metric == FIRST_TURN_SPEED:
        notes.append(
            "only some of these runs reuse the prompt's cache in later turns, so the first turns "
            "give the order"
        )
    if metric in ("tokens_per_second", FIRST_TURN_SPEED) and len(runs) > 1:
        notes.append("tokens/s depend on the machine; `--base` or `--paired` gives a speedup")
    return notes


def _value_of(run: Summary, metric: str) -> float | None:
    """Return a run's value of `metric`, or None if it has none."""
    return _with_metric_filled_in(run, metric).get(metric)


def _with_metric_filled_in(run: Summary, metric: str) -> Summary:
    """Return a run's summary, with the statistic `metric` added if that can be derived."""
    if metric == FIRST_TURN_SPEED:
        return run | {metric: run["per_turn"][0]["tokens_per_second"]}
    # For plain decoding, both the measured and the predicted speedup are 1.
    if run["plain"] and metric.endswith("speedup") and not run.get(metric):
        return run | {metric: 1.0}
    return run


def _only_some_reuse_prompts(runs: Sequence[Summary]) -> bool:
    reuses_prompts = [bool(run["cached_share"]) for run in runs]
    return any(reuses_prompts) and not all(reuses_prompts)


def _name_of_set(run: Summary, number: int) -> str:
    description = f"{run['questions']} questions"
    if run["bench_name"]:
        description = f"{run['bench_name']}, {description}"
    return f"question set {number} ({description})"


def _first_levels_of_n_alpha(run: Summary) -> str:
    """Format n-alpha, the acceptance rate at each level of the tree, as in `0.75 0.67 0.50`.

    Only the first `_SHOWN_LEVELS` levels are shown, so that the row fits the page. A star is added
    if the run drafts a tree rather than a chain.
    """
    levels = list(run["n_alpha"] or [])
    while levels and levels[-1] is None:
        levels.pop()
    cell = rates(levels[:_SHOWN_LEVELS])
    if len(levels) > _SHOWN_LEVELS:
        cell += " …"
    if levels and run["alpha_kind"] == "tree":
        cell += " *"
    return cell


def _cause_of_limit(run: Summary) -> str:
    diagnosis = run.get("diagnosis")
    if not diagnosis:
        return UNKNOWN
    return _CAUSE_NAMES.get(diagnosis["cause"], diagnosis["cause"])
