"""Format a summary as tables of text, for both the terminal and the report."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import zip_longest
from pathlib import Path

from eagle.errors import require
from eagle.evaluation.analysis.metrics import shares
from eagle.evaluation.analysis.summary import Summary

_UNKNOWN = "-"
_ALWAYS_SHOWN = 8  # This many levels are shown if anything was drafted.
FEW_QUESTIONS = 10  # Under this many, a bootstrap's interval is too narrow.
METRIC_NAMES = {
    "tau": "tau",
    "speedup": "speedup",
    "predicted_speedup": "predicted speedup",
    "tokens_per_second": "tokens/s",
    "first_turn_tokens_per_second": "first turns' tokens/s",
}
ALPHA_NAMES = {"chain": "n-alpha", "tree": "hit rate per level (tree)", None: "alpha / alpha_num"}
ENDING_NAMES = {
    "outside_vocabulary": "outside the draft vocabulary",
    "not_among_children": "not among the children",
    "pruned": "drafted, but pruned",
    "tree_ended": "beyond the tree's end",
    "stopped": "beyond the answer's end",
}
PAUSED = "drafting was paused"
_REMEDIES = {
    "outside_vocabulary": "a larger --draft-vocab-size",
    "not_among_children": "a better drafter, or more --width",
    "pruned": "more --nodes",
    "tree_ended": "more --levels or --width",
    "stopped": "",
}
_SIZED_BY_COST = "--tree auto already chose the size"
_NOT_COVERED = {
    "training": "runs with other drafter weights also differ by the chance of training. The same "
    "recipe with another seed can be higher or lower too, so compare recipes over several seeds",
    "order": "a drafter that learns gives other figures in another order of the questions",
    "timing": "each run was timed once, so a change in the machine's speed is not covered",
    "cost_model": "the error of the cost model behind a predicted speed is not covered",
}


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = ()


def number(value: float | None, digits: int = 2, unit: str = "") -> str:
    return _UNKNOWN if value is None else f"{value:.{digits}f}{unit}"


def percent(share: float | None) -> str:
    return _UNKNOWN if share is None else f"{share:.0%}"


def rates(n_alpha: Sequence[float | None] | None) -> str:
    return " ".join(map(number, n_alpha[: _shown_levels(n_alpha)])) if n_alpha else _UNKNOWN


def _shown_levels(n_alpha: Sequence[float | None]) -> int:
    """Leave out the deep levels that a schedule allows but never drafted."""
    offered = [count for count, rate in enumerate(n_alpha, 1) if rate is not None]
    return max(_ALWAYS_SHOWN, *offered) if offered else 1


def bounded(value: float | None, interval: Sequence[float] | None, digits: int = 2) -> str:
    bounds = f" [{interval[0]:.2f}, {interval[1]:.2f}]" if interval and value is not None else ""
    return number(value, digits) + bounds


def file_names(files: Sequence[str]) -> list[str]:
    """Return short names that tell the files apart."""
    for names in ([Path(file).stem for file in files], list(files)):
        if len(set(names)) == len(names):
            return names
    return [f"{file} ({n})" for n, file in enumerate(files, 1)]


def run_names(summaries: Sequence[Summary]) -> list[str]:
    for each in summaries:
        require(
            isinstance(each, dict),
            f"give each result of stats() as its own argument, such as stats({str(each)[:60]!r})",
        )
    names = file_names([summary["file"] for summary in summaries])
    pairs = zip(names, summaries, strict=True)
    return [marked(each.get("label") or name, each) for name, each in pairs]


def marked(name: str, run: Summary) -> str:
    marks = [
        key
        for key in ("lossy", "approximate", "learning")
        if run.get(key) and key not in name.split("-")
    ]
    marks += run.get("unlike_conditions", [])
    return f"{name} ({', '.join(marks)})" if marks else name


def groups(summary: Summary) -> Iterator[tuple[str, str, Summary]]:
    """Yield the kind, name and figures of each group of turns. The whole run comes last."""
    for kind in ("task", "category", "temperature"):
        for name, figures in summary[f"per_{kind}"].items():
            yield kind, name, figures
    for figures in summary["per_turn"]:
        yield "turn", str(figures["turn"]), figures
    yield "all", "", summary


def tables(summary: Summary) -> list[Table]:
    """Return the tables for which the file has data."""
    makers = (
        _acceptance,
        _accuracy,
        _speed,
        _latency,
        _plain_requests,
        _drift,
        levels_table,
        _sources,
        _round_cost,
        _endings,
        _published,
    )
    return [table for make in makers if (table := make(summary)) and table.rows]


def differences_table(
    found: Sequence[Summary | str | None], names: Sequence[str], versus: str
) -> Table | None:
    """`found` holds each run's result of `differences`."""
    pairs = list(zip(names, found, strict=True))
    named = [(name, each) for name, each in pairs if isinstance(each, dict)]
    notes = [f"{name} is left out: {each}" for name, each in pairs if isinstance(each, str)]
    columns = {"questions": count_column("questions")}
    # A ratio of raw speeds also holds the difference between two machines, so it comes last.
    kinds = ("speedup_ratio", "predicted_speed_ratio", "speed_ratio")
    if key := next((key for key in kinds if any(each[key] for _, each in named)), None):
        name = key.replace("_", " ")
        columns[name] = bounded_column(key)
        columns[f"{name.removesuffix(' ratio')} is"] = partial(_verdict, key, 1)
    columns["tau difference"] = bounded_column("tau_difference")
    columns["tau is"] = partial(_verdict, "tau_difference", 0)
    title = f"Paired differences from {versus} (95% intervals over questions)"
    if named:
        notes += _coverage_notes([difference for _, difference in named])
    return replace(table_of(title, named, columns), notes=notes) if notes else None


def _verdict(key: str, equal: float, difference: Summary) -> str:
    if not (bounds := difference["intervals"][key]):
        return _UNKNOWN
    if bounds[0] <= equal <= bounds[1]:
        return "within noise"
    direction = "higher" if bounds[0] > equal else "lower"
    if "training" in difference["not_covered"]:
        return f"{direction} for these weights"
    return f"{direction} in this run"


def _coverage_notes(differences: Sequence[Summary]) -> list[str]:
    """Say what the intervals cover, and what is known of the files that were compared."""
    sources = {source for difference in differences for source in difference["not_covered"]}
    notes = ["an interval, and so a verdict, covers only the choice of questions"]
    notes += [note for source, note in _NOT_COVERED.items() if source in sources]
    notes += [note for difference in differences for note in difference["notes"]]
    return list(dict.fromkeys(notes))


def levels_table(summary: Summary) -> Table:
    def cells(key: str) -> list[str]:
        pairs = zip_longest(summary[key] or [], summary["intervals"][key] or [])
        return [bounded(value, interval, 3) for value, interval in pairs]

    counts = (map(str, summary[key] or []) for key in ("alpha_num", "alpha"))
    by_level = zip_longest(
        *counts, cells("n_alpha"), cells("per_position_rate"), fillvalue=_UNKNOWN
    )
    rows = [[str(n), *row] for n, row in enumerate(by_level)]
    rows = rows[: _shown_levels(summary["n_alpha"])] if summary["n_alpha"] else rows
    header = ["n", "offered", "accepted", ALPHA_NAMES[summary["alpha_kind"]], "per-position rate"]
    return _without_unknown_columns(Table("Acceptance by level", header, rows))


Column = Callable[[Summary], str]


def count_column(key: str) -> Column:
    return lambda figures: number(figures.get(key), 0)


def _number_column(key: str, digits: int = 2) -> Column:
    return lambda figures: number(figures.get(key), digits)


def bounded_column(key: str) -> Column:
    return lambda figures: bounded(figures.get(key), figures["intervals"].get(key), 3)


SPEED_COLUMNS = {
    "tokens/s": _number_column("tokens_per_second", 1),
    "baseline's": _number_column("base_tokens_per_second", 1),
    "speedup": bounded_column("speedup"),
    "decoding speedup": bounded_column("decoding_speedup"),
    "Spec-Bench speedup": _number_column("spec_bench_speedup", 3),
    "break-even tau": _number_column("break_even_tau"),
    "predicted speedup": bounded_column("predicted_speedup"),
    "predicted break-even tau": _number_column("predicted_break_even_tau"),
    "encoder": lambda figures: percent((figures["time_shares"] or {}).get("encoder")),
    "prefill": lambda figures: percent((figures["time_shares"] or {}).get("prefill")),
    "prompt cached": lambda figures: percent(figures["cached_share"] or None),
}


def scorer_names(summary: Summary) -> str:
    return " + ".join(summary.get("scorers", ())) or _UNKNOWN


def accuracy_caption(summaries: Sequence[Summary]) -> str:
    """Say under a plot what its accuracies cover. A count that differs among runs is a range."""
    scored = [summary for summary in summaries if "accuracy" in summary]

    def span(key: str) -> str:
        counts = [summary[key] for summary in scored]
        if not counts or None in counts:
            return "unknown"
        return str(counts[0]) if min(counts) == max(counts) else f"{min(counts)} to {max(counts)}"

    scorers = ", ".join(dict.fromkeys(map(scorer_names, scored)))
    return f"scorer: {scorers}; answers judged: {span('scored_turns')}; cut: {span('cut_turns')}"


def _judged(figures: Summary) -> str:
    if "scored_questions" not in figures:
        return _UNKNOWN
    return f"{figures['scored_questions']} of {figures['questions']}"


# Wherever an accuracy is shown, the numbers that it covers stand beside it.
JUDGED_COLUMNS: dict[str, Column] = {
    "accuracy": bounded_column("accuracy"),
    "questions judged": _judged,
    "answers judged": count_column("scored_turns"),
    "of them cut": count_column("cut_turns"),
}
ACCURACY_COLUMNS = {
    "tau": bounded_column("tau"),
    **JUDGED_COLUMNS,
    "baseline's": bounded_column("base_accuracy"),
    "baseline's cut": count_column("base_cut_turns"),
    "difference": bounded_column("accuracy_difference"),
}


def _accuracy(summary: Summary) -> Table:
    scored = [(name, group) for name, group in _named_groups(summary) if "accuracy" in group]
    paired = ", paired with the baseline's" if "accuracy_difference" in summary else ""
    title = f"Accuracy{paired} (scorer: {scorer_names(summary)})"
    return table_of(title, scored, ACCURACY_COLUMNS)


def _acceptance(summary: Summary) -> Table:
    columns = {
        "questions": count_column("questions"),
        "rounds": count_column("rounds"),
        "tau": bounded_column("tau"),
        ALPHA_NAMES[summary["alpha_kind"]]: lambda figures: rates(figures["n_alpha"]),
        "draft acceptance": _number_column("draft_acceptance_rate"),
        "V0's rate": _number_column("draft_acceptance_rate_v0"),
        "system efficiency": _number_column("system_efficiency"),
    }
    title = "Acceptance (tau counts the target's own token; 95% intervals over questions)"
    return table_of(title, _named_groups(summary), columns)


def _speed(summary: Summary) -> Table:
    columns = {"tokens": count_column("new_tokens")} | SPEED_COLUMNS
    return table_of("Speed (prefill included)", _named_groups(summary), columns)


def _latency(summary: Summary) -> Table:
    rows = [
        [name.upper(), *(number(1000 * seconds, 1) for seconds in percentiles.values())]
        for name, percentiles in (summary["latency"] or {}).items()
    ]
    title = "Time to first token and per output token, in ms"
    return Table(title, ["", "median", "p95", "p99"], rows)


def _plain_requests(summary: Summary) -> Table | None:
    if not (plain := summary["plain_requests"]):
        return None
    columns = {
        "requests": count_column("questions"),
        "tokens": count_column("new_tokens"),
        "tokens/s": _number_column("tokens_per_second", 1),
        "prompt cached": SPEED_COLUMNS["prompt cached"],
        "also made with speculation": count_column("paired_questions"),
        "speedup on those": _number_column("speedup"),
    }
    return table_of("Requests without speculation", [("plain", plain)], columns)


def _drift(summary: Summary) -> Table | None:
    if not summary["lossy"] and summary.get("identical_questions") in (None, summary["questions"]):
        return None
    columns = {
        "this run": bounded_column("mean_log_probability"),
        "baseline": bounded_column("base_mean_log_probability"),
        "drift": bounded_column("drift"),
    }
    title = "The output's mean log-probability under the target"
    known = summary["mean_log_probability"] is not None
    return table_of(title, _named_groups(summary), columns) if known else None


def _sources(summary: Summary) -> Table:
    counts = summary["accepted_by_source"] or {}
    rows = [[name, str(counts[name]), percent(share)] for name, share in shares(counts).items()]
    return Table("Accepted tokens, by the drafter that earned them", ["", "tokens", "share"], rows)


def _round_cost(summary: Summary) -> Table | None:
    if not summary["round_shares"]:
        return None
    diagnosis = summary.get("diagnosis") or {}
    steps, seconds = diagnosis.get("round_steps") or {}, diagnosis.get("round_seconds")
    rows = [
        [
            phase,
            percent(share),
            number(seconds and share and 1000 * seconds * share),
            number(steps.get(phase)),
        ]
        for phase, share in summary["round_shares"].items()
    ]
    header = ["", "share", "ms", "plain steps"]
    return _without_unknown_columns(Table("The cost of a round", header, rows))


def round_endings(summary: Summary) -> dict[str, int]:
    """Return how many rounds ended in each way, by the words that describe it.

    A file logs a round that --tree auto left undrafted as a tree that ended at its root. Such a
    round says nothing about the tree or the drafter, so it is counted apart.
    """
    counts = {ENDING_NAMES[key]: count for key, count in summary["draft_endings"].items()}
    if paused := summary["paused_rounds"]:
        counts[ENDING_NAMES["tree_ended"]] -= paused
        counts[PAUSED] = paused
    return counts


def _endings(summary: Summary) -> Table | None:
    if not summary["draft_endings"]:
        return None
    remedies = dict(_REMEDIES)
    if summary["automatic_tree"]:
        remedies["not_among_children"] = "a better drafter"
        remedies["pruned"] = remedies["tree_ended"] = _SIZED_BY_COST
    advice = {ENDING_NAMES[key]: remedy for key, remedy in remedies.items()}
    advice[PAUSED] = "a fixed tree, such as --tree chain, always drafts"
    counts = round_endings(summary)
    rows = [
        [ending, str(counts[ending]), percent(share), advice[ending]]
        for ending, share in shares(counts).items()
    ]
    return Table(
        "Why rounds end: what became of the target's next token",
        ["", "rounds", "share", "what would help"],
        rows,
    )


def _published(summary: Summary) -> Table | None:
    if not (paper := summary["published"]):
        return None
    intervals = summary["intervals"]
    rows = [
        [name, number(paper[name]), bounded(summary.get(name), intervals.get(name))]
        for name in ("tau", "speedup")
        if paper[name] is not None
    ]
    measured = zip_longest(summary["n_alpha"] or [], intervals["n_alpha"] or [])
    for n, published in enumerate(paper["n_alpha"]):
        rows.append([f"{n}-alpha", number(published), bounded(*next(measured, (None, None)))])
    title = f"Beside {paper['source']}"
    if paper["overridden"]:
        title += f"; this run differs in {', '.join(paper['overridden'])}"
    return Table(title, ["", "published", "measured"], rows)


def _named_groups(summary: Summary) -> list[tuple[str, Summary]]:
    """Leave out the groups that equal another, such as the only category of a task."""
    listed = list(groups(summary))
    kinds = Counter(kind for kind, _, _ in listed)
    return [
        (f"{kind} {name}".strip(), figures)
        for kind, name, figures in listed
        if not (kind == "category" and name in summary["per_task"])
        and (kind == "all" or kinds[kind] > 1 or figures["new_tokens"] != summary["new_tokens"])
    ]


def table_of(title: str, named: Sequence[tuple[str, Summary]], columns: dict[str, Column]) -> Table:
    rows = [[name, *(cell(figures) for cell in columns.values())] for name, figures in named]
    return _without_unknown_columns(Table(title, ["", *columns], rows))


def _without_unknown_columns(table: Table) -> Table:
    known = [n for n in range(len(table.header)) if any(row[n] != _UNKNOWN for row in table.rows)]
    return Table(
        table.title,
        [table.header[n] for n in known],
        [[row[n] for n in known] for row in table.rows],
    )
