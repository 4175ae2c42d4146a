"""Compare two runs question by question, so that a gain can be told from the choice of questions.

Both runs are resampled on the same questions. The interval therefore says whether these two runs
would differ in the same way on other questions of this kind. It says nothing of what stayed fixed
within each run, such as the seed with which a head was trained or the state of the machine. A
difference names those under `not_covered`.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from eagle.errors import EagleError
from eagle.evaluation.analysis.bootstrap import interval, resample
from eagle.evaluation.analysis.cached_prompts import cache_notes, timed_alike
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
_DRAFTER_WEIGHTS = ("head_fingerprint", "drafter_fingerprint")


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
    runs: Sequence[Summary],
    other: Summary,
    known: Mapping[str, Question],
    only: Collection[str] | None = None,
) -> list[Difference | str | None]:
    """A run has None if it is `other` itself, and the reason if it cannot be paired with it."""
    theirs = _read(other["file"], other.get("base_file"), known, only)
    found = list[Difference | str | None]()
    for run in runs:
        try:
            if Path(run["file"]) == Path(other["file"]):
                found.append(None)
            else:
                ours = _read(run["file"], run.get("base_file"), known, only)
                found.append(_between(ours, theirs))
        except EagleError as error:
            found.append(str(error))
    return found


def _read(
    file: File,
    base: File | None,
    known: Mapping[str, Question],
    only: Collection[str] | None = None,
) -> _Arm:
    run = read_run(Path(file), known, only=only)
    if base:
        return _Arm(run, read_run(Path(base), known, only=only))
    return _Arm(run, own_baseline(run, known))


def _between(own: _Arm, other: _Arm) -> Difference:
    pairs, notes = pair_runs(own.run, other.run)
    rows = [(*pair, *timed_alike(*pair)) for pair in pairs]
    plain = own.run.is_plain, other.run.is_plain
    figures, intervals = _with_intervals(rows, partial(_figures, plain=plain))
    figures["speedup_ratio"] = intervals["speedup_ratio"] = None
    if with_baselines := _with_baselines(own, other):
        rows = [(*timed_alike(*row[:2]), *timed_alike(*row[2:])) for row in with_baselines]
        speedups = _with_intervals(rows, _speedup_ratio)
        figures |= speedups[0]
        intervals |= speedups[1]
    else:
        notes += cache_notes(pairs)
    truncations = [arm.run.reader.truncation for arm in (own, other)]
    return {
        "file": str(own.run.reader.path),
        "versus": str(other.run.reader.path),
        "questions": len(pairs),
        **figures,
        "intervals": intervals,
        "not_covered": _not_covered(own.run, other.run, figures),
        "notes": [*filter(None, truncations), *notes],
    }


def _not_covered(run: RunLog, other: RunLog, figures: Mapping[str, Amount]) -> list[str]:
    """Name the sources of chance that lie between two runs, but outside their intervals."""
    ours = run.reader.first
    theirs = other.reader.first
    weights = [[line.options.get(name) for name in _DRAFTER_WEIGHTS] for line in (ours, theirs)]
    applies = {
        "training": all(map(any, weights)) and weights[0] != weights[1],
        "order": ours.learns or theirs.learns,
        "timing": figures["speed_ratio"] is not None,
        "cost_model": figures["predicted_speed_ratio"] is not None,
    }
    return [source for source, does_apply in applies.items() if does_apply]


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


def _figures(
    own: Totals, other: Totals, timed: Totals, timed_other: Totals, plain: Sequence[bool]
) -> dict[str, Amount]:
    """`timed` and `timed_other` are the two runs with comparable times.

    `plain` says of each run whether it is plain decoding, whose predicted speedup is 1.
    """
    predicted = [
        1.0 if is_plain else each.predicted_speedup
        for each, is_plain in zip((own, other), plain, strict=True)
    ]
    return {
        "tau_difference": None if own.tau is None or other.tau is None else own.tau - other.tau,
        "speed_ratio": timed.speedup(timed_other),
        "predicted_speed_ratio": None if all(plain) else ratio(*predicted),
    }


def _speedup_ratio(own: Totals, base: Totals, other: Totals, its_base: Totals) -> dict[str, Amount]:
    return {"speedup_ratio": ratio(own.speedup(base), other.speedup(its_base))}
