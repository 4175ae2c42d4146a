"""The figures that only a server's log has: latencies, and the speed of its plain requests.

A plain request is one whose client asked for no speculation. Such requests serve as the baseline.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from eagle.evaluation.analysis.cached_prompts import cache_notes, with_comparable_times
from eagle.evaluation.analysis.metrics import pool
from eagle.evaluation.analysis.run_log import QuestionLog, RunLog

_PERCENTILES = (50, 95, 99)


def latency(requests: Iterable[QuestionLog]) -> dict[str, dict[str, float]] | None:
    """Return percentiles of the time to the first token (ttft) and per output token (tpot).

    The times are in seconds. The result is None if the file is not a server's log.
    """
    seconds: dict[str, list[float]] = {"ttft": [], "tpot": []}
    for request in requests:
        for name, values in request.latencies.items():
            seconds[name] += values

    percentiles = {}
    for name, values in seconds.items():
        if values:
            percentiles[name] = {
                f"p{percent}": float(np.percentile(values, percent)) for percent in _PERCENTILES
            }
    return percentiles or None


def plain_requests(run: RunLog) -> dict[str, Any] | None:
    """Return the figures of the plain requests, or None if there are none.

    The `speedup` covers only the requests that were made both with speculation and without it.
    """
    requests = _answered_plain_requests(run)
    if not requests:
        return None

    totals = pool(request.totals() for request in requests)
    pairs = [
        with_comparable_times(speculative, plain)
        for speculative, plain in _requests_made_both_ways(run)
    ]
    with_speculation = pool(speculative.totals() for speculative, _ in pairs)
    without_speculation = pool(plain.totals() for _, plain in pairs)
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
    """Return notes on how the plain requests are counted, or [] if there are none.

    If a request was made both with and without speculation, the later one may have found its prompt
    in the server's cache. `cache_notes` says how the two speeds were corrected for that.
    """
    num_requests = len(_answered_plain_requests(run))
    if not num_requests:
        return []
    return [
        "requests without speculation are a baseline, and are left out of the other figures: "
        f"{num_requests}",
        *cache_notes(_requests_made_both_ways(run)),
    ]


def _answered_plain_requests(run: RunLog) -> list[QuestionLog]:
    return [request for request in run.plain_requests.values() if request.turn_totals]


def _requests_made_both_ways(run: RunLog) -> list[tuple[QuestionLog, QuestionLog]]:
    """Return the requests that were made with and without speculation, as (speculative, plain)."""
    # `run.questions` holds only the speculative requests. A failed request has no `turn_totals`.
    answered = [log for log in run.questions.values() if log.turn_totals]
    speculative = {log.request_digest: log for log in answered}
    return [
        (speculative[plain.request_digest], plain)
        for plain in _answered_plain_requests(run)
        if plain.request_digest in speculative
    ]
