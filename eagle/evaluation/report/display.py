"""Format a summary as tables of text, for both the terminal and the report."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

from eagle.errors import require
from eagle.evaluation.analysis.metrics import shares
from eagle.evaluation.analysis.summary import Summary

_UNKNOWN = "-"
_ALWAYS_SHOWN = 8  # This many levels are always shown.
ALPHA_NAMES = {"chain": "n-alpha", "tree": "hit rate per level (tree)", None: "alpha / alpha_num"}
ENDING_NAMES = {
    "outside_vocabulary": "outside the draft vocabulary",
    "not_among_children": "not among the children",
    "pruned": "drafted, but pruned",
    "tree_ended": "beyond the tree's end",
    "stopped": "beyond the answer's end",
}
_REMEDIES = {
    "outside_vocabulary": "a larger --draft-vocab-size",
    "not_among_children": "a better drafter, or more --width",
    "pruned": "more --nodes",
    "tree_ended": "more --levels or --width",
    "stopped": "",
}


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


def number(value: float | None, digits: int = 2, unit: str = "") -> str:
    return _UNKNOWN if value is None else f"{value:.{digits}f}{unit}"


def percent(share: float | None) -> str:
    return _UNKNOWN if share is None else f"{share:.0%}"


def rates(n_alpha: Sequence[float | None] | None) -> str:
    return " ".join(map(number, n_alpha[: _shown_levels(n_alpha)])) if n_alpha else _UNKNOWN


def _shown_levels(n_alpha: Sequence[float | None]) -> int:
    """Leave out the deep levels that a schedule allows but never drafted."""
    return max([_ALWAYS_SHOWN, *(n for n, rate in enumerate(n_alpha, 1) if rate is not None)])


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
    marks = [key for key in ("lossy", "approximate") if run.get(key) and key not in name.split("-")]
    return f"{name} ({', '.join(marks)})" if marks else name


def groups(summary: Summary) -> Iterator[tuple[str, str, Summary]]:
    """Yield the kind, name and figures of each group of turns. The whole run comes last."""
    for kind in ("task", "category"):
        for name, figures in summary[f"per_{kind}"].items():
            yield kind, name, figures
    for figures in summary["per_turn"]:
        yield "turn", str(figures["turn"]), figures
    yield "all", "", summary


def tables(summary: Summary) -> list[Table]:
    """Return the tables for which the file has data."""
    makers = (
        _acceptance,
        _speed,
        _latency,
        _drift,
        levels_table,
        _sources,
        _round_cost,
        _endings,
        _published,
    )
    return [table for make in makers if (table := make(summary)) and table.rows]


def leaderboard(summaries: Sequence[Summary], names: Sequence[str]) -> Table:
    def speed(run: tuple[str, Summary]) -> list[float]:
        return [-(run[1].get(key) or 0) for key in keys]

    # Replayed runs have no speed of their own, so then the speedups give the order.
    is_replayed = any(summary["replayed"] for summary in summaries)
    keys = ["predicted_speedup", "speedup", "tau"] if is_replayed else ["tokens_per_second"]
    runs = sorted(zip(names, summaries, strict=True), key=speed)
    columns = {"questions": _count("questions"), "tau": _bounded("tau")} | _SPEED_COLUMNS
    if any(summary["lossy"] for summary in summaries):
        columns["drift"] = _bounded("drift")
    columns["same output"] = _count("identical_questions")
    columns["limited by"] = lambda run: (run.get("diagnosis") or {}).get("cause", _UNKNOWN)
    if is_replayed and all(each["replayed"] or each["tau"] == 1 for each in summaries):
        # Only the baselines were timed, so the columns of measured speed would be nearly empty.
        kept = ("questions", "tau", "predicted speedup", "predicted break-even tau")
        columns = {name: columns[name] for name in kept}
    return _table("Leaderboard", runs, columns)


def differences_table(
    found: Sequence[Summary | None], names: Sequence[str], versus: str
) -> Table | None:
    """`found` holds each run's result of `differences`."""
    columns = {
        "questions": _count("questions"),
        "tau difference": _bounded("tau_difference"),
        "speed ratio": _bounded("speed_ratio"),
        "predicted speed ratio": _bounded("predicted_speed_ratio"),
        "tau is": _verdict,
    }
    named = [(name, each) for name, each in zip(names, found, strict=True) if each]
    title = f"Paired differences from {versus} (95% intervals over questions)"
    return _table(title, named, columns) if named else None


def _verdict(difference: Summary) -> str:
    if not (bounds := difference["intervals"]["tau_difference"]):
        return _UNKNOWN
    return "higher" if bounds[0] > 0 else "lower" if bounds[1] < 0 else "within noise"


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


_Column = Callable[[Summary], str]


def _count(key: str) -> _Column:
    return lambda figures: number(figures.get(key), 0)


def _plain(key: str, digits: int = 2) -> _Column:
    return lambda figures: number(figures.get(key), digits)


def _bounded(key: str) -> _Column:
    return lambda figures: bounded(figures.get(key), figures["intervals"].get(key), 3)


_SPEED_COLUMNS = {
    "tokens/s": _plain("tokens_per_second", 1),
    "baseline's": _plain("base_tokens_per_second", 1),
    "speedup": _bounded("speedup"),
    "decoding speedup": _bounded("decoding_speedup"),
    "Spec-Bench speedup": _plain("spec_bench_speedup", 3),
    "break-even tau": _plain("break_even_tau"),
    "predicted speedup": _bounded("predicted_speedup"),
    "predicted break-even tau": _plain("predicted_break_even_tau"),
    "encoder": lambda figures: percent((figures["time_shares"] or {}).get("encoder")),
    "prefill": lambda figures: percent((figures["time_shares"] or {}).get("prefill")),
}


def _acceptance(summary: Summary) -> Table:
    columns = {
        "questions": _count("questions"),
        "rounds": _count("rounds"),
        "tau": _bounded("tau"),
        ALPHA_NAMES[summary["alpha_kind"]]: lambda figures: rates(figures["n_alpha"]),
        "draft acceptance": _plain("draft_acceptance_rate"),
        "V0's rate": _plain("draft_acceptance_rate_v0"),
        "system efficiency": _plain("system_efficiency"),
    }
    title = "Acceptance (tau counts the target's own token; 95% intervals over questions)"
    return _table(title, _named_groups(summary), columns)


def _speed(summary: Summary) -> Table:
    columns = {"tokens": _count("new_tokens")} | _SPEED_COLUMNS
    return _table("Speed (prefill included)", _named_groups(summary), columns)


def _latency(summary: Summary) -> Table:
    rows = [
        [name.upper(), *(number(1000 * seconds, 1) for seconds in percentiles.values())]
        for name, percentiles in (summary["latency"] or {}).items()
    ]
    title = "Time to first token and per output token, in ms"
    return Table(title, ["", "median", "p95", "p99"], rows)


def _drift(summary: Summary) -> Table | None:
    if not summary["lossy"] and summary.get("identical_questions") in (None, summary["questions"]):
        return None
    columns = {
        "this run": _bounded("mean_log_probability"),
        "baseline": _bounded("base_mean_log_probability"),
        "drift": _bounded("drift"),
    }
    title = "The output's mean log-probability under the target"
    known = summary["mean_log_probability"] is not None
    return _table(title, _named_groups(summary), columns) if known else None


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


def _endings(summary: Summary) -> Table | None:
    if not (counts := summary["draft_endings"]):
        return None
    rows = [
        [ENDING_NAMES[name], str(counts[name]), percent(share), _REMEDIES[name]]
        for name, share in shares(counts).items()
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


def _table(title: str, named: Sequence[tuple[str, Summary]], columns: dict[str, _Column]) -> Table:
    rows = [[name, *(cell(figures) for cell in columns.values())] for name, figures in named]
    return _without_unknown_columns(Table(title, ["", *columns], rows))


def _without_unknown_columns(table: Table) -> Table:
    known = [n for n in range(len(table.header)) if any(row[n] != _UNKNOWN for row in table.rows)]
    return Table(
        table.title,
        [table.header[n] for n in known],
        [[row[n] for n in known] for row in table.rows],
    )
