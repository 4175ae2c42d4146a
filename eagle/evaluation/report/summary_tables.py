"""Format one run's summary as tables of text, for both the terminal and the report."""

from collections import Counter
from itertools import zip_longest

from eagle.evaluation.analysis.figures import Figures
from eagle.evaluation.analysis.metrics import shares
from eagle.evaluation.analysis.summary import Summary
from eagle.evaluation.report.endings import ending_remedies, round_endings
from eagle.evaluation.report.formatting import (
    UNKNOWN,
    format_with_interval,
    num_shown_levels,
    number,
    percent,
    rates,
)
from eagle.evaluation.report.names import groups, scorer_names
from eagle.evaluation.report.table import (
    ACCURACY_COLUMNS,
    SPEED_COLUMNS,
    Column,
    Table,
    column_with_interval,
    count_column,
    number_column,
    table_of,
)

# These are the headings for a level's acceptance rate, `alpha / alpha_num`, by the run's
# `alpha_kind`. That rate is the papers' n-alpha only if the run drafts a chain.
_ALPHA_HEADINGS = {
    "chain": "n-alpha",
    "tree": "hit rate per level (tree)",
    None: "alpha / alpha_num",
}


def tables(summary: Summary) -> list[Table]:
    """Return a run's tables in the order in which they are shown. Empty tables are left out."""
    candidates = [
        _acceptance_table(summary),
        _accuracy_table(summary),
        _speed_table(summary),
        _latency_table(summary),
        _plain_requests_table(summary),
        _drift_table(summary),
        levels_table(summary),
        _drafters_table(summary),
        _round_cost_table(summary),
        _endings_table(summary),
        _published_table(summary),
    ]
    return [table for table in candidates if table is not None and table.rows]


def levels_table(summary: Summary) -> Table:
    """Return the table of how many drafts were offered and accepted at each level of the tree.

    The column "n" is the level, counted from 0.
    """
    # `alpha_num` and `alpha` are upstream EAGLE's names for these counts. `n_alpha` is their ratio.
    offered_counts = summary["alpha_num"] or []
    accepted_counts = summary["alpha"] or []
    columns = [
        [str(count) for count in offered_counts],
        [str(count) for count in accepted_counts],
        _rates_with_intervals(summary, "n_alpha"),
        _rates_with_intervals(summary, "per_position_rate"),
    ]
    cells_per_level = zip_longest(*columns, fillvalue=UNKNOWN)
    rows = [[str(level), *cells] for level, cells in enumerate(cells_per_level)]
    if summary["n_alpha"]:
        rows = rows[: num_shown_levels(summary["n_alpha"])]

    alpha_heading = _ALPHA_HEADINGS[summary["alpha_kind"]]
    header = ["n", "offered", "accepted", alpha_heading, "per-position rate"]
    return Table("Acceptance by level", header, rows).without_unknown_columns()


def _rates_with_intervals(summary: Summary, key: str) -> list[str]:
    """Format each level's rate under `key`, with its confidence interval."""
    values = summary[key] or []
    intervals = summary["intervals"][key] or []
    return [
        format_with_interval(value, interval, digits=3)
        for value, interval in zip_longest(values, intervals)
    ]


def _acceptance_table(summary: Summary) -> Table:
    columns: dict[str, Column] = {
        "questions": count_column("questions"),
        "rounds": count_column("rounds"),
        "tau": column_with_interval("tau"),
        _ALPHA_HEADINGS[summary["alpha_kind"]]: lambda figures: rates(figures["n_alpha"]),
        "draft acceptance": number_column("draft_acceptance_rate"),
        # vLLM's V0 engine also counts the drafts that the target agrees with after a rejection.
        "V0's rate": number_column("draft_acceptance_rate_v0"),
        "system efficiency": number_column("system_efficiency"),
    }
    title = "Acceptance (tau counts the target's own token; 95% intervals over questions)"
    return table_of(title, _distinct_groups(summary), columns)


def _accuracy_table(summary: Summary) -> Table:
    scored = [(name, group) for name, group in _distinct_groups(summary) if "accuracy" in group]
    paired = ", paired with the baseline's" if "accuracy_difference" in summary else ""
    title = f"Accuracy{paired} (scorer: {scorer_names(summary)})"
    return table_of(title, scored, ACCURACY_COLUMNS)


def _speed_table(summary: Summary) -> Table:
    columns = {"tokens": count_column("new_tokens"), **SPEED_COLUMNS}
    return table_of("Speed (prefill included)", _distinct_groups(summary), columns)


def _latency_table(summary: Summary) -> Table:
    rows = []
    for name, percentiles in (summary["latency"] or {}).items():
        milliseconds = [number(1000 * seconds, digits=1) for seconds in percentiles.values()]
        rows.append([name.upper(), *milliseconds])
    title = "Time to first token and per output token, in ms"
    return Table(title, ["", "median", "p95", "p99"], rows)


def _plain_requests_table(summary: Summary) -> Table | None:
    plain_requests = summary["plain_requests"]
    if not plain_requests:
        return None
    columns = {
        "requests": count_column("questions"),
        "tokens": count_column("new_tokens"),
        "tokens/s": SPEED_COLUMNS["tokens/s"],
        "prompt cached": SPEED_COLUMNS["prompt cached"],
        "also made with speculation": count_column("paired_questions"),
        "speedup on those": number_column("speedup"),
    }
    return table_of("Requests without speculation", [("plain", plain_requests)], columns)


def _drift_table(summary: Summary) -> Table | None:
    """Return a table of the mean log-probability that the target gives to the run's output.

    The result is None unless the run is lossy, or its output differs from the baseline's.
    """
    identical_questions = summary.get("identical_questions", summary["questions"])
    differs_from_baseline = identical_questions != summary["questions"]
    if not (summary["lossy"] or differs_from_baseline) or summary["mean_log_probability"] is None:
        return None
    columns = {
        "this run": column_with_interval("mean_log_probability"),
        "baseline": column_with_interval("base_mean_log_probability"),
        "drift": column_with_interval("drift"),
    }
    title = "The output's mean log-probability under the target"
    return table_of(title, _distinct_groups(summary), columns)


def _drafters_table(summary: Summary) -> Table:
    counts = summary["accepted_by_source"] or {}
    rows = [[name, str(counts[name]), percent(share)] for name, share in shares(counts).items()]
    return Table("Accepted tokens, by the drafter that earned them", ["", "tokens", "share"], rows)


def _round_cost_table(summary: Summary) -> Table | None:
    """Return a table of the share of a round's time that each phase, such as drafting, takes.

    If the run has a baseline, each phase's cost is also given in ms and in steps of plain decoding.
    """
    if not summary["round_shares"]:
        return None
    diagnosis = summary.get("diagnosis") or {}
    phase_steps = diagnosis.get("round_steps") or {}
    round_seconds = diagnosis.get("round_seconds")

    rows = []
    for phase, share in summary["round_shares"].items():
        milliseconds = None
        if round_seconds is not None and share is not None:
            milliseconds = 1000 * round_seconds * share
        rows.append([phase, percent(share), number(milliseconds), number(phase_steps.get(phase))])
    header = ["", "share", "ms", "plain steps"]
    return Table("The cost of a round", header, rows).without_unknown_columns()


def _endings_table(summary: Summary) -> Table | None:
    if not summary["draft_endings"]:
        return None
    counts = round_endings(summary)
    remedies = ending_remedies(summary)
    rows = [
        [ending, str(counts[ending]), percent(share), remedies[ending]]
        for ending, share in shares(counts).items()
    ]
    return Table(
        "Why rounds end: what became of the target's next token",
        ["", "rounds", "share", "what would help"],
        rows,
    )


def _published_table(summary: Summary) -> Table | None:
    """For a run with a paper's `--preset`, return a table of published and measured results.

    `format_with_interval` writes each measured value with its confidence interval.
    """
    paper = summary["published"]
    if not paper:
        return None
    intervals = summary["intervals"]

    rows = []
    for name in ("tau", "speedup"):
        if paper[name] is not None:
            measured = format_with_interval(summary.get(name), intervals.get(name))
            rows.append([name, number(paper[name]), measured])

    measured_levels = list(zip_longest(summary["n_alpha"] or [], intervals["n_alpha"] or []))
    for level, published_rate in enumerate(paper["n_alpha"]):
        rate, interval = measured_levels[level] if level < len(measured_levels) else (None, None)
        rows.append(
            [f"{level}-alpha", number(published_rate), format_with_interval(rate, interval)]
        )

    title = f"Beside {paper['source']}"
    if paper["overridden"]:
        title += f"; this run differs in {', '.join(paper['overridden'])}"
    return Table(title, ["", "published", "measured"], rows)


def _distinct_groups(summary: Summary) -> list[tuple[str, Figures]]:
    """Return the name and the statistics of each group of questions, without duplicate groups."""
    all_groups = list(groups(summary))
    num_groups_of_kind = Counter(kind for kind, _, _ in all_groups)

    distinct = []
    for kind, name, figures in all_groups:
        repeats_a_task = kind == "category" and name in summary["per_task"]
        repeats_the_run = (
            kind != "all"
            and num_groups_of_kind[kind] == 1
            and figures["new_tokens"] == summary["new_tokens"]
        )
        if not repeats_a_task and not repeats_the_run:
            distinct.append((f"{kind} {name}".strip(), figures))
    return distinct
