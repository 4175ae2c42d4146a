"""Compare two runs question by question, so that a gain can be told from noise."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from eagle.errors import EagleError
from eagle.evaluation.analysis.bootstrap import interval, resample
from eagle.evaluation.analysis.metrics import Amount, Totals, pool, ratio
from eagle.evaluation.analysis.run_log import (
    QuestionLog,
    RunLog,
    own_baseline,
    pair_runs,
    read_run,
)
from eagle.evaluation.analysis.summary import File, Summary
from eagle.evaluation.answers.pairing import rekey
from eagle.evaluation.questions.reader import Question

Difference = dict[str, Any]


class _Arm(NamedTuple):
    run: RunLog
    baseline: RunLog | None


def difference(file: File, other: File) -> Difference:
    """Return the `tau_difference` and the `speed_ratio` of `file` over `other`, with intervals.

    Both files must answer the same questions. Runs that have baselines also give a `speedup_ratio`,
    which holds across machines. Two replays give a `predicted_speed_ratio`.
    """
    return _between(_read(file, None, {}), _read(other, None, {}))


def differences(
    runs: Sequence[Summary], other: Summary, known: Mapping[str, Question]
) -> list[Difference | str | None]:
    """A run has None if it is `other` itself, and the reason if it cannot be paired with it."""
    theirs = _read(other["file"], other.get("base_file"), known)
    found = list[Difference | str | None]()
    for run in runs:
        try:
            if Path(run["file"]) == Path(other["file"]):
                found.append(None)
            else:
                found.append(_between(_read(run["file"], run.get("base_file"), known), theirs))
        except EagleError as error:
            found.append(str(error))
    return found


def _read(file: File, base: File | None, known: Mapping[str, Question]) -> _Arm:
    run = read_run(Path(file), known)
    return _Arm(run, read_run(Path(base), known) if base else own_baseline(run, known))


def _between(own: _Arm, other: _Arm) -> Difference:
    pairs, _ = pair_runs(own.run, other.run)
    plain = own.run.is_plain, other.run.is_plain
    figures, intervals = _with_intervals(pairs, partial(_figures, plain=plain))
    figures["speedup_ratio"] = intervals["speedup_ratio"] = None
    if rows := _with_baselines(own, other):
        speedups = _with_intervals(rows, _speedup_ratio)
        figures, intervals = figures | speedups[0], intervals | speedups[1]
    return {
        "file": str(own.run.reader.path),
        "versus": str(other.run.reader.path),
        "questions": len(pairs),
        **figures,
        "intervals": intervals,
    }


def _with_baselines(own: _Arm, other: _Arm) -> list[list[QuestionLog]]:
    """Return each question's turns that the two runs and their baselines all answered."""
    arms = own, other
    bases = [arm.baseline or (arm.run if arm.run.is_plain else None) for arm in arms]
    logs = [log for arm, base in zip(arms, bases, strict=True) if base for log in (arm.run, base)]
    if len(logs) < 2 * len(arms) or not (own.baseline or other.baseline):
        return []
    keyed = [rekey(own.run.questions, log.questions, (own.run.reader, log.reader)) for log in logs]
    rows = [[each[key] for each in keyed] for key in keyed[0] if all(key in k for k in keyed)]
    shared = [set.intersection(*(each.turns for each in row)) for row in rows]
    return [
        [each.only(turns) for each in row] for row, turns in zip(rows, shared, strict=True) if turns
    ]


def _with_intervals(
    rows: Sequence[Sequence[QuestionLog]], figures_of: Callable[..., dict[str, Amount]]
) -> tuple[dict[str, Amount], dict[str, Any]]:
    arms = [[question.tally() for question in arm] for arm in zip(*rows, strict=True)]
    figures = figures_of(*map(pool, arms))
    drawn = figures_of(*resample(*arms)) if len(rows) > 1 else dict.fromkeys(figures)
    return figures, {name: interval(values) for name, values in drawn.items()}


def _figures(own: Totals, other: Totals, plain: Sequence[bool]) -> dict[str, Amount]:
    """`plain` says of each run whether it is plain decoding, whose predicted speedup is 1."""
    predicted = [
        1.0 if is_plain else each.predicted_speedup
        for each, is_plain in zip((own, other), plain, strict=True)
    ]
    return {
        "tau_difference": None if own.tau is None or other.tau is None else own.tau - other.tau,
        "speed_ratio": own.speedup(other),
        "predicted_speed_ratio": None if all(plain) else ratio(*predicted),
    }


def _speedup_ratio(own: Totals, base: Totals, other: Totals, its_base: Totals) -> dict[str, Amount]:
    return {"speedup_ratio": ratio(own.speedup(base), other.speedup(its_base))}
