"""Write the report as one HTML page that needs no network and runs no script."""

import base64
from collections.abc import Collection, Mapping, Sequence
from itertools import combinations, islice
from pathlib import Path
from typing import Any

from eagle.errors import require
from eagle.evaluation.analysis.difference import differences
from eagle.evaluation.analysis.summary import Summary, stats_of
from eagle.evaluation.answers.reader import AnswerReader
from eagle.evaluation.questions.reader import Question
from eagle.evaluation.report import grid_plots, plots, token_plots
from eagle.evaluation.report.breakdown_tables import breakdown_tables
from eagle.evaluation.report.canvas import COLORS
from eagle.evaluation.report.display import differences_table, levels_table, run_names, tables
from eagle.evaluation.report.grid import comparable, grid_runs, labelled, swept_options
from eagle.evaluation.report.html import template
from eagle.evaluation.report.ranking import FIRST_TURN_SPEED, Ranking, leaderboard, rankings
from eagle.evaluation.report.transcripts import Transcripts
from eagle.utils.files import atomic
from eagle.version import __version__

_BEST_SHOWN = 4
_HEAT_MAPS = 3  # This many pairs of options get heat maps.
_SIGNATURE = b'<meta name="generator" content="eagle-tree'


def write_report(
    files: Sequence[Path],
    bases: Sequence[Path | None],
    known: Mapping[str, Question],
    output: Path,
    max_answers: int,
    scorer: str = "auto",
    only: Collection[str] | None = None,
) -> list[Summary]:
    """Return the statistics of each file. With `only`, the page covers just those question ids."""
    check_output(output)
    summaries = labelled(stats_of(files, bases, known, ["all"], scorer, only))
    names = dict(zip((run["file"] for run in summaries), run_names(summaries), strict=True))
    runs: list[dict[str, Any]] = [
        {
            "name": names[summary["file"]],
            "summary": summary,
            "levels": levels_table(summary),
            "tables": [each for each in tables(summary) if each != levels_table(summary)]
            + breakdown_tables(summary),
            "transcripts": Transcripts(
                AnswerReader(file, only), summary["questions"], max_answers, known
            ),
            "record": next(iter(AnswerReader(file))).run,
        }
        for summary, file in zip(summaries, files, strict=True)
    ]
    page = template("report.html").render(
        version=__version__,
        boards=[_board(ranking, summaries, names, known, only) for ranking in rankings(summaries)],
        bases=list(dict.fromkeys(run["base_file"] for run in summaries if "base_file" in run)),
        is_crowded=len(summaries) > len(COLORS),
        runs=runs,
        most_rounds=max(run["transcripts"].most_rounds for run in runs),
    )
    # A report of a server's log shows other people's prompts, as the log does.
    is_private = any(run["transcripts"].is_served for run in runs)
    with atomic(output, private=is_private) as scratch:
        scratch.write_text(page, encoding="utf-8", errors="replace")
    return summaries


def _board(
    ranking: Ranking,
    summaries: Sequence[Summary],
    names: Mapping[str, str],
    known: Mapping[str, Question],
    only: Collection[str] | None,
) -> dict[str, Any]:
    """Return what the page shows of one ranking."""
    runs, best = ranking.runs, ranking.runs[0]
    found = differences(runs, best, known, only) if len(runs) > 1 else [None]
    own_names = [names[run["file"]] for run in runs]
    numbers = {run["file"]: number for number, run in enumerate(summaries, 1)}
    # A replay has no times, so beside replays the baseline would be alone in most plots.
    plotted = [run for run in runs if run["replayed"] or not ranking.is_replayed]
    # More runs than colours cannot be told apart, so the plots of single runs show the best few.
    is_crowded = len(plotted) > len(COLORS)
    shown = plotted[:_BEST_SHOWN] if is_crowded else plotted
    return {
        "table": leaderboard(ranking, names),
        "notes": ranking.notes,
        "runs": [(numbers[run["file"]], names[run["file"]], run) for run in runs],
        "differences": differences_table(found, own_names, names[best["file"]]),
        "is_crowded": is_crowded,
        "grid_plots": _images(_grid_plots(plotted)),
        "plots": _images(_plots(shown, ranking.figure)),
    }


def check_output(output: Path) -> None:
    require(
        not output.exists() or _is_report(output),
        f"{output} exists and is not an earlier report; choose another -o",
    )


def _grid_plots(summaries: Sequence[Summary]) -> list[Any]:
    runs, options = grid_runs(summaries), swept_options(summaries)
    metrics = [name for name in ("tau", "speedup") if comparable(runs, name)[0]]
    figures = [grid_plots.pareto(*runs)] if options and "speedup" in metrics else []
    pairs = combinations(sorted(options, key=lambda name: -len(options[name])), 2)
    for across, up in islice(pairs, _HEAT_MAPS):
        figures += [grid_plots.heat_map(*runs, across=across, up=up, metric=m) for m in metrics]
    return figures + [
        grid_plots.against(*runs, option=o, metric=m) for o in options for m in metrics
    ]


def _plots(summaries: Sequence[Summary], speed: str) -> list[Any]:
    """Return the plots that have data. `speed` is the figure that ranks these runs."""
    makers: Sequence[Any] = plots.accept_lengths, plots.n_alpha, plots.time_split, plots.round_cost
    figures: list[Any] = [make(*summaries) for make in (*makers, plots.draft_endings)]
    along_text = {"per_position": token_plots.by_position, "per_context": token_plots.by_context}
    for key, plot in along_text.items():
        if any(len(summary[key]) > 1 for summary in summaries):
            figures.append(plot(*summaries))
    makers = token_plots.rejected_tokens, token_plots.calibration, token_plots.repeats
    figures += [make(*summaries) for make in (token_plots.over_time, *makers)]
    is_scored = any("accuracy" in summary for summary in summaries)
    metrics = dict.fromkeys(["tau", speed, *["accuracy"] * is_scored])
    metrics.pop(FIRST_TURN_SPEED, None)  # Only the whole run has this figure.
    several_tasks = any(len(summary["per_task"]) > 1 for summary in summaries)
    for group in ("task" if several_tasks else "category", "turn"):
        if 1 < max(len(summary[f"per_{group}"]) for summary in summaries) <= 24:
            figures += [plots.by_group(*summaries, metric=m, group=group) for m in metrics]
    return [figure for figure in figures if figure.legends]


def _images(figures: Sequence[Any]) -> list[dict[str, str]]:
    """Plots are images, so that their text cannot affect the page."""
    return [
        {
            "title": figure.axes[0].get_title("left").replace("\n", " "),
            "svg": base64.b64encode(figure._repr_svg_().encode()).decode(),
        }
        for figure in figures
    ]


def _is_report(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(1024)
    return not start or _SIGNATURE in start
