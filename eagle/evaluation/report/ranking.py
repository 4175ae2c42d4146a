"""Rank runs, but only among those that are alike.

Runs on other questions are ranked apart, and so are measured and predicted speedups. A lossy run
comes after all the lossless ones.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from eagle.evaluation.analysis.summary import Summary
from eagle.evaluation.report.display import (
    FEW_QUESTIONS,
    JUDGED_COLUMNS,
    METRIC_NAMES,
    SPEED_COLUMNS,
    Column,
    Table,
    bounded_column,
    count_column,
    rates,
    scorer_names,
    table_of,
)
from eagle.evaluation.report.grid import unlike_conditions
from eagle.options import flag

FIRST_TURN_SPEED = "first_turn_tokens_per_second"
_SHOWN_LEVELS = 5  # The papers give 0-alpha to 4-alpha.
_MEASURED = ("tokens/s", "baseline's", "decoding speedup", "break-even tau")
_LIMITS = {
    "no_drafts": "no drafts",
    "paused": "drafting was paused",
    "round_cost": "a round's cost",
    "overhead": "sampling and committing",
}


@dataclass(frozen=True)
class Ranking:
    title: str
    figure: str  # The key of the summaries that gives the order.
    runs: list[Summary]  # The best comes first.
    notes: list[str]

    @property
    def is_replayed(self) -> bool:
        return any(run["replayed"] for run in self.runs)


def rankings(summaries: Sequence[Summary]) -> list[Ranking]:
    sets: dict[str, list[Summary]] = {}
    for run in summaries:
        sets.setdefault(run["question_set"], []).append(run)
    found = []
    for number, runs in enumerate(sets.values(), 1):
        where = f" on {_name_of_set(runs[0], number)}" if len(sets) > 1 else ""
        notes = ["the other runs answer different questions, and are ranked apart"] if where else []
        if min(run["questions"] for run in runs) < FEW_QUESTIONS:
            notes.append(
                f"with fewer than {FEW_QUESTIONS} questions, the order may be chance, and the "
                "intervals are too narrow"
            )
        live = [run for run in runs if not run["replayed"]]
        replayed = [run for run in runs if run["replayed"]]
        if not replayed or any(not run["plain"] for run in live):
            figure = _first_known(live, "speedup", "tokens_per_second")
            if figure == "tokens_per_second" and _only_some_reuse_prompts(live):
                figure = FIRST_TURN_SPEED
            found.append(_ranked(live, figure, where, notes))
        if replayed:
            figure = _first_known(replayed, "predicted_speedup", "tau")
            plain = [run for run in live if run["plain"]]
            found.append(_ranked(replayed + plain, figure, where, notes))
    return found


def leaderboard(ranking: Ranking, names: Mapping[str, str]) -> Table:
    """`names` maps each file to its name. The figure that gives the order comes first."""
    figure, runs = ranking.figure, [_with_figure(run, ranking.figure) for run in ranking.runs]
    kind = "n-alpha" if all(run["alpha_kind"] != "tree" for run in runs) else "n-alpha (tree: *)"
    columns: dict[str, Column] = {
        METRIC_NAMES[figure]: SPEED_COLUMNS.get(METRIC_NAMES[figure], bounded_column(figure)),
        "tau": bounded_column("tau"),
        **JUDGED_COLUMNS,
        "scorer": scorer_names,
        kind: _n_alpha,
        "questions": count_column("questions"),
    }
    if ranking.is_replayed:  # Only the baselines were timed.
        columns["predicted break-even tau"] = SPEED_COLUMNS["predicted break-even tau"]
    else:
        columns |= {name: SPEED_COLUMNS[name] for name in _MEASURED}
        if _only_some_reuse_prompts(runs):
            columns["prompt cached"] = SPEED_COLUMNS["prompt cached"]
        if any(run["lossy"] for run in runs):
            columns["drift"] = bounded_column("drift")
        columns["same output"] = count_column("identical_questions")
        columns["limited by"] = _limit
    return table_of(ranking.title, [(names[run["file"]], run) for run in runs], columns)


def _ranked(runs: list[Summary], figure: str, where: str, notes: list[str]) -> Ranking:
    def place(run: Summary) -> tuple[bool, float, float]:
        value = _with_figure(run, figure).get(figure)
        return run["lossy"], -(value or 0), -(run["tokens_per_second"] or run["tau"] or 0)

    notes = [*notes]
    if any(run["lossy"] for run in runs):
        notes.append("a lossy run writes another text, so it comes after the lossless runs")
    if not all(_with_figure(run, figure).get(figure) for run in runs):
        notes.append(f"a run without a {METRIC_NAMES[figure]} comes after those that have one")
    if unlike := unlike_conditions(runs):
        settings = ", ".join("their target" if name == "target" else flag(name) for name in unlike)
        notes.append(
            f"these runs differ in {settings}, as their names say. That changes tau and the "
            "speed under any method, so compare methods only where it is the same"
        )
    if figure == FIRST_TURN_SPEED:
        notes.append(
            "only some of these runs reuse the prompt's cache in later turns, so the first turns "
            "give the order"
        )
    if figure.endswith("tokens_per_second") and len(runs) > 1:
        notes.append("tokens/s depend on the machine; `--base` or `--paired` gives a speedup")
    kind = "Replayed runs" if any(run["replayed"] for run in runs) else "Leaderboard"
    title = f"{kind}{where}, by {METRIC_NAMES[figure]}"
    return Ranking(title, figure, sorted(runs, key=place), notes)


def _with_figure(run: Summary, figure: str) -> Summary:
    """Plain decoding has a speedup of 1, whether the others' are measured or predicted."""
    if figure == FIRST_TURN_SPEED:
        return run | {figure: run["per_turn"][0]["tokens_per_second"]}
    is_unit = run["plain"] and figure.endswith("speedup") and not run.get(figure)
    return run | {figure: 1.0} if is_unit else run


def _only_some_reuse_prompts(runs: Sequence[Summary]) -> bool:
    return len({bool(run["cached_share"]) for run in runs}) > 1


def _first_known(runs: Sequence[Summary], figure: str, otherwise: str) -> str:
    return figure if any(run.get(figure) for run in runs) else otherwise


def _name_of_set(run: Summary, number: int) -> str:
    about = ", ".join(filter(None, [run["bench_name"], f"{run['questions']} questions"]))
    return f"question set {number} ({about})"


def _n_alpha(run: Summary) -> str:
    """Show only the first levels, so that the row fits the page. The run's section has them all."""
    levels = list(run["n_alpha"] or [])
    while levels and levels[-1] is None:
        levels.pop()
    cell = rates(levels[:_SHOWN_LEVELS])
    if len(levels) > _SHOWN_LEVELS:
        cell += " …"
    if levels and run["alpha_kind"] == "tree":
        cell += " *"
    return cell


def _limit(run: Summary) -> str:
    cause = (run.get("diagnosis") or {}).get("cause", "-")
    return _LIMITS.get(cause, cause)
