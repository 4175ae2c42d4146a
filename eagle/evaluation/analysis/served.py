"""The figures that only a server's log has: latencies, and its plain requests as a baseline."""

from collections.abc import Iterable
from typing import Any

import numpy as np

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
    plain = [each for each in run.plain_requests.values() if each.tallies]
    if not plain:
        return None
    drafted = {each.request: each for each in run.questions.values() if each.tallies}
    repeated = [each for each in plain if each.request in drafted]
    own = pool(drafted[each.request].tally() for each in repeated)
    whole = pool(each.tally() for each in plain)
    return {
        "questions": len(plain),
        "new_tokens": whole.new_tokens,
        "tokens_per_second": whole.tokens_per_second,
        "latency": latency(plain),
        "paired_questions": len(repeated),
        "speedup": own.speedup(pool(each.tally() for each in repeated)),
    }
