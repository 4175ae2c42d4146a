"""Write the report as one HTML page that needs no network and runs no script.

The page opens with a leaderboard for each group of comparable runs. Each leaderboard comes with
plots, and with a table of how the other runs differ from the best one. A section for each run
follows, with all of its tables and a sample of its answers.

If some runs differ only in the seed that trained their heads, the page opens with their variants.
Those are then compared in place of the single runs.
"""

import base64
from collections.abc import Collection, Mapping, Sequence
from itertools import combinations, islice
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from eagle.errors import require
from eagle.evaluation.analysis.difference import differences
from eagle.evaluation.analysis.pooling import variants_of
from eagle.evaluation.analysis.summary import Summary, stats_of
from eagle.evaluation.answers.reader import AnswerReader
from eagle.evaluation.questions.reader import Question
from eagle.evaluation.report import grid_plots, plots, token_plots, variant_plots
from eagle.evaluation.report.breakdown_tables import breakdown_tables
from eagle.evaluation.report.canvas import COLORS
from eagle.evaluation.report.difference_tables import differences_table
from eagle.evaluation.report.grid import (
    grid_runs,
    runs_with_metric,
    swept_options,
    with_distinguishing_labels,
)
from eagle.evaluation.report.html import template
from eagle.evaluation.report.names import run_names
from eagle.evaluation.report.ranking import FIRST_TURN_SPEED, Ranking, leaderboard, rankings
from eagle.evaluation.report.summary_tables import levels_table, tables
from eagle.evaluation.report.transcripts import Transcripts
from eagle.evaluation.report.variant_tables import variant_tables
from eagle.utils.files import atomic
from eagle.utils.progress import stage
from eagle.version import __version__

_NUM_BEST_PLOTTED = 4  # If there are more runs than colours, the plots show only the best few.
_MAX_HEAT_MAP_PAIRS = 3  # Heat maps are drawn for at most this many pairs of a sweep's options.
_MAX_PLOTTED_GROUPS = 24  # A plot by task, category or turn is drawn for up to this many of them.
# A file that has this text within its first bytes is an earlier report, and may be overwritten.
_SIGNATURE = b'<meta name="generator" content="eagle-tree'
_SIGNATURE_WITHIN_BYTES = 1024


def write_report(
    files: Sequence[Path],
    bases: Sequence[Path | None],
    known: Mapping[str, Question],
    output: Path,
    max_answers: int,
    scorer: str = "auto",
    only: Collection[str] | None = None,
) -> list[Summary]:
    """Write the report of some answer files to `output`, and return each file's summary.

    `bases` holds each file's baseline, or None. `known` holds questions by id, to supply what the
    files lack. The page shows up to `max_answers` answers of each run. With `only`, it covers just
    the questions with those ids.
    """
    check_output(output)
    breakdowns = ["all"]  # The report shows every breakdown that `eagle stats --by` offers.
    summaries = stats_of(files, bases, known, breakdowns, scorer, only)
    # Add to each summary the options that set its run apart. Each run is named after these options.
    summaries = with_distinguishing_labels(summaries)
    names = {run["file"]: name for run, name in zip(summaries, run_names(summaries), strict=True)}

    with stage("drawing the report"):
        sections = [
            _run_section(summary, names[summary["file"]], max_answers, known, only)
            for summary in summaries
        ]
        boards = [_board(ranking, summaries, names, known, only) for ranking in rankings(summaries)]
        variants = _variants_with_seeds(summaries, known, scorer, only)
        if variants:
            for board in boards:
                board["differences"] = None
        base_files = [summary["base_file"] for summary in summaries if "base_file" in summary]
        page = template("report.html").render(
            version=__version__,
            variant_tables=variant_tables(variants) if variants else [],
            variant_plots=_as_images(_plots_of_variants(variants)),
            boards=boards,
            bases=list(dict.fromkeys(base_files)),
            is_crowded=len(summaries) > len(COLORS),
            runs=sections,
            max_traced_rounds=max(section["transcripts"].max_traced_rounds for section in sections),
        )

    # The report of a server's log shows other people's prompts, so it is as private as the log.
    is_private = any(section["transcripts"].is_served for section in sections)
    with atomic(output, private=is_private) as scratch:
        scratch.write_text(page, encoding="utf-8", errors="replace")
    return summaries


def check_output(output: Path) -> None:
    """Refuse to overwrite anything but an earlier report or an empty file."""
    require(
        not output.exists() or _is_report_or_empty(output),
        f"{output} exists and is not an earlier report; choose another -o",
    )


def _is_report_or_empty(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(_SIGNATURE_WITHIN_BYTES)
    return not start or _SIGNATURE in start


def _variants_with_seeds(
    summaries: Sequence[Summary],
    questions_by_id: Mapping[str, Question],
    scorer: str,
    only_question_ids: Collection[str] | None,
) -> list[Summary]:
    """Return the runs' variants, or an empty list unless one of them has several seeds."""
    if len({summary["training_seed"] for summary in summaries} - {None}) < 2:
        return []
    files = [summary["file"] for summary in summaries]
    bases = [summary.get("base_file") for summary in summaries]
    variants = variants_of(files, bases, questions_by_id, scorer, only_question_ids)
    return variants if any(variant["seeds"] > 1 for variant in variants) else []


def _plots_of_variants(variants: Sequence[Summary]) -> list[Figure]:
    if not variants:
        return []
    figures = [
        variant_plots.by_variant(*variants),
        variant_plots.by_variant(*variants, metric="speedup"),
        variant_plots.learning_curves(*variants, against="steps"),
        variant_plots.learning_curves(*variants, against="time"),
    ]
    return [figure for figure in figures if figure.legends]  # An empty plot has no legend.


def _run_section(
    summary: Summary,
    name: str,
    max_answers: int,
    questions_by_id: Mapping[str, Question],
    only_question_ids: Collection[str] | None,
) -> dict[str, Any]:
    """Return what the page shows of one run, under the names that the template uses."""
    path = Path(summary["file"])
    levels = levels_table(summary)  # This table is always visible. The others are folded away.
    other_tables = [table for table in tables(summary) if table != levels]
    transcripts = Transcripts(
        AnswerReader(path, only_question_ids), summary["questions"], max_answers, questions_by_id
    )
    first_line = next(iter(AnswerReader(path)))
    return {
        "name": name,
        "summary": summary,
        "levels": levels,
        "tables": other_tables + breakdown_tables(summary),
        "transcripts": transcripts,
        "record": first_line.run,
    }


def _board(
    ranking: Ranking,
    summaries: Sequence[Summary],
    names: Mapping[str, str],
    questions_by_id: Mapping[str, Question],
    only_question_ids: Collection[str] | None,
) -> dict[str, Any]:
    """Return what the page shows of one ranking, under the names that the template uses."""
    runs = ranking.runs
    best = runs[0]
    ranked_names = [names[run["file"]] for run in runs]
    section_numbers = {run["file"]: number for number, run in enumerate(summaries, start=1)}

    differences_from_best = None
    if len(runs) > 1:
        results = differences(runs, best, questions_by_id, only_question_ids)
        differences_from_best = differences_table(results, ranked_names, names[best["file"]])

    # A ranking of replayed runs also lists their baseline, which was decoded live. The baseline is
    # not plotted. Replays have no timings, so most plots of time would show the baseline alone.
    plotted = [run for run in runs if run["replayed"]] if ranking.is_replayed else runs
    is_crowded = len(plotted) > len(COLORS)
    individually_plotted = plotted[:_NUM_BEST_PLOTTED] if is_crowded else plotted
    ranking_metric = ranking.figure  # This is the key of a statistic, such as "speedup".
    return {
        "table": leaderboard(ranking, names),
        "notes": ranking.notes,
        "runs": [(section_numbers[run["file"]], names[run["file"]], run) for run in runs],
        "differences": differences_from_best,
        "is_crowded": is_crowded,
        "grid_plots": _as_images(_plots_of_the_grid(plotted)),
        "plots": _as_images(_plots_of_runs(individually_plotted, ranking_metric)),
    }


def _plots_of_the_grid(summaries: Sequence[Summary]) -> list[Figure]:
    """Return the plots of a sweep's options. There are none if the runs are not from a sweep."""
    runs = grid_runs(summaries)
    options = swept_options(summaries)
    metrics = []
    for metric in ("tau", "speedup"):
        matching_runs, _ = runs_with_metric(runs, metric)
        if matching_runs:
            metrics.append(metric)

    figures = []
    if options and "speedup" in metrics:
        figures.append(grid_plots.pareto(*runs))

    options_by_size = sorted(options, key=lambda name: -len(options[name]))
    for across, up in islice(combinations(options_by_size, 2), _MAX_HEAT_MAP_PAIRS):
        for metric in metrics:
            figures.append(grid_plots.heat_map(*runs, across=across, up=up, metric=metric))

    for option in options:
        for metric in metrics:
            figures.append(grid_plots.against(*runs, option=option, metric=metric))
    return figures


def _plots_of_runs(summaries: Sequence[Summary], ranking_metric: str) -> list[Figure]:
    """Return the plots in which each run has its own line or bar. Empty plots are left out."""
    figures = [
        plots.accept_lengths(*summaries),
        plots.n_alpha(*summaries),
        plots.time_split(*summaries),
        plots.round_cost(*summaries),
        plots.draft_endings(*summaries),
    ]
    if any(len(summary["per_position"]) > 1 for summary in summaries):
        figures.append(token_plots.by_position(*summaries))
    if any(len(summary["per_context"]) > 1 for summary in summaries):
        figures.append(token_plots.by_context(*summaries))
    figures += [
        token_plots.by_step(*summaries),
        token_plots.over_time(*summaries),
        token_plots.rejected_tokens(*summaries),
        token_plots.calibration(*summaries),
        token_plots.repeats(*summaries),
    ]
    figures += _plots_by_group(summaries, ranking_metric)
    return [figure for figure in figures if figure.legends]  # An empty plot has no legend.


def _plots_by_group(summaries: Sequence[Summary], ranking_metric: str) -> list[Figure]:
    """Plot tau, accuracy and the metric `ranking_metric` for groups of questions.

    Each metric gets one plot by task or category, and another by turn.
    """
    metrics = ["tau"]
    # `FIRST_TURN_SPEED` exists only for a whole run, so it cannot be plotted by group.
    if ranking_metric not in ("tau", FIRST_TURN_SPEED):
        metrics.append(ranking_metric)
    if any("accuracy" in summary for summary in summaries):
        metrics.append("accuracy")

    has_several_tasks = any(len(summary["per_task"]) > 1 for summary in summaries)
    figures = []
    for group in ("task" if has_several_tasks else "category", "turn"):
        num_groups = max(len(summary[f"per_{group}"]) for summary in summaries)
        if 1 < num_groups <= _MAX_PLOTTED_GROUPS:
            for metric in metrics:
                figures.append(plots.by_group(*summaries, metric=metric, group=group))
    return figures


def _as_images(figures: Sequence[Any]) -> list[dict[str, str]]:
    """Encode plots for `<img>` elements, in which the text of a plot cannot affect the page."""
    return [
        {
            "title": figure.axes[0].get_title("left").replace("\n", " "),
            "svg": base64.b64encode(figure._repr_svg_().encode()).decode(),
        }
        for figure in figures
    ]
