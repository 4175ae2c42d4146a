"""The figures that only a server's log has: latencies, and its plain requests as a baseline."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from eagle.evaluation.analysis.cached_prompts import cache_notes, timed_alike
from eagle.evaluation.analysis.metrics import pool
from eagle.evaluation.analysis.run_log import QuestionLog, RunLog


def latency(requests: Iterable[QuestionLog]) -> dict[str, dict[str, float]] | None:
    seconds: dict[str, list[float]] = {"ttft": [], "tpot": []}
    for request in requests:
        for name, values in request.latencies.items():
            seconds[name] += values
    return {
        name: {f"p{rank}": float(np.percentile(values, rank)) for rank in (50, 95, 99)}
        for name, values in seconds.items()
        if values
    } or None


def plain_requests(run: RunLog) -> dict[str, Any] | None:
    """The speedup covers only the requests that were made both with speculation and without."""
    requests = [request for request in run.plain_requests.values() if request.tallies]
    if not requests:
        return None
    totals = pool(request.tally() for request in requests)
    pairs = [timed_alike(*pair) for pair in _repeated_requests(run)]
    with_speculation = pool(speculative.tally() for speculative, _ in pairs)
    without_speculation = pool(plain.tally() for _, plain in pairs)
    return {
        "questions": len(requests),
        "new_tokens": totals.new_tokens,
        "tokens_per_second": totals.tokens_per_second,
        "cached_share": totals.cached_share,
        "latency": latency(requests),
        "paired_questions": len(pairs),
        "speedup": with_speculation.speedup(without_speculation),
    }


def plain_request_notes(run: RunLog) -> list[str]:
    count = sum(bool(request.tallies) for request in run.plain_requests.values())
    if not count:
        return []
    return [
        "requests without speculation are a baseline, and are left out of the other figures: "
        f"{count}",
        *cache_notes(_repeated_requests(run)),
    ]


def _repeated_requests(run: RunLog) -> list[tuple[QuestionLog, QuestionLog]]:
    """Return the requests that were made both ways, each with speculation and then without."""
    speculative = {log.request: log for log in run.questions.values() if log.tallies}
    return [
        (speculative[plain.request], plain)
        for plain in run.plain_requests.values()
        if plain.tallies and plain.request in speculative
    ]
