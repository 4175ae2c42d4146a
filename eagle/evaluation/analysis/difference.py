"""Compare two runs question by question, so that a gain can be told from noise."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from eagle.errors import EagleError
from eagle.evaluation.analysis.bootstrap import interval, resample
from eagle.evaluation.analysis.metrics import Amount, Totals, pool, ratio
from eagle.evaluation.analysis.run_log import RunLog, pair_runs, read_run
from eagle.evaluation.analysis.summary import File
from eagle.evaluation.questions.reader import Question

Difference = dict[str, Any]


def difference(file: File, other: File) -> Difference:
    """Return the `tau_difference` and the `speed_ratio` of `file` over `other`, with intervals.

    Both files must answer the same questions. Two replays give a `predicted_speed_ratio`.
    """
    return _between(read_run(Path(file), {}), read_run(Path(other), {}))


def differences(
    files: Sequence[File], other: File, known: Mapping[str, Question]
) -> list[Difference | None]:
    """A file has no difference if it is `other` itself, or if it cannot be paired with it."""
    theirs, found = read_run(Path(other), known), list[Difference | None]()
    for file in files:
        found.append(None)
        if Path(file) != Path(other):
            with suppress(EagleError):
                found[-1] = _between(read_run(Path(file), known), theirs)
    return found


def _between(run: RunLog, other: RunLog) -> Difference:
    pairs, _ = pair_runs(run, other)
    arms = [[question.tally() for question in arm] for arm in zip(*pairs, strict=True)]
    figures = _figures(*map(pool, arms))
    drawn = _figures(*resample(*arms)) if len(pairs) > 1 else dict.fromkeys(figures)
    return {
        "file": str(run.reader.path),
        "versus": str(other.reader.path),
        "questions": len(pairs),
        **figures,
        "intervals": {name: interval(values) for name, values in drawn.items()},
    }


def _figures(own: Totals, other: Totals) -> dict[str, Amount]:
    return {
        "tau_difference": None if own.tau is None or other.tau is None else own.tau - other.tau,
        "speed_ratio": own.speedup(other),
        "predicted_speed_ratio": ratio(own.predicted_speedup, other.predicted_speedup),
    }
