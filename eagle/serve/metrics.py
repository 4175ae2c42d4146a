"""Prometheus metrics, under vLLM's names so that its dashboards read them."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from eagle.core.pages import PAGE
from eagle.engine.engine import Engine
from eagle.evaluation.answers.turns import count_per_level
from eagle.serve.history import History
from eagle.serve.jobs import Job

_BUCKETS = [base * 10**power for power in range(-3, 3) for base in (1, 2, 3.5, 6)]  # In seconds.
_COUNTERS = {
    "prompt_tokens": "The tokens of the prompts.",
    "prefix_cache_queries": "The tokens of the prompts that were looked up in the pool.",
    "prefix_cache_hits": "The tokens of the prompts that the pool already held.",
    "generation_tokens": "The tokens of the answers.",
    "spec_decode_num_drafts": "The rounds that verified at least one drafted node.",
    "spec_decode_num_draft_tokens": "The drafted nodes that were verified.",
    "spec_decode_num_accepted_tokens": "The drafted nodes that were accepted.",
}
_HISTOGRAMS = {
    "time_to_first_token": "The time to an answer's first token.",
    "request_time_per_output_token": "An answer's mean time for each later token.",
    "inter_token_latency": "The time between two steps that gave an answer tokens.",
    "e2e_request_latency": "The time to an answer's last token.",
}


class Metrics:
    """An answer is counted when its request ends."""

    def __init__(self, model: str, levels: int) -> None:
        self.history = History()
        self._model, self._levels, self._registry = model, levels, CollectorRegistry()
        self._counters = {
            name: self._new(Counter, name, text).labels(model) for name, text in _COUNTERS.items()
        }
        self._by_position = self._new(
            Counter,
            "spec_decode_num_accepted_tokens_per_pos",
            "The accepted nodes of each level, from 0.",
            "position",
        )
        self._ends = self._new(Counter, "request_success", "The ended answers.", "finished_reason")
        self._histograms = {
            name: self._new(Histogram, f"{name}_seconds", text, buckets=_BUCKETS).labels(model)
            for name, text in _HISTOGRAMS.items()
        }

    def watch(self, engine: Engine) -> None:
        scheduler, pool = engine.scheduler, engine.pool
        gauges: list[tuple[str, str, Callable[[], float]]] = [
            ("num_requests_running", "The answers that run.", lambda: len(scheduler.started)),
            ("num_requests_waiting", "The answers that wait.", lambda: len(scheduler.waiting)),
            (
                "kv_cache_usage_perc",
                "The share of the pool that is held, with the kept prefixes. 1 is all.",
                lambda: pool.tokens_held / (pool.pages * PAGE),
            ),
        ]
        for name, text, read in gauges:
            self._new(Gauge, name, text).labels(self._model).set_function(read)

    def record(self, job: Job) -> None:
        rounds, tokens = job.rounds, job.completion_tokens
        if rounds and job.choices[0].request.speculates:
            self.history.add(sum(each.accept_length for each in rounds), len(rounds))
        accepted, nodes = [r.accepted for r in rounds], [r.nodes for r in rounds]
        amounts = [job.prompt_tokens, job.prompt_tokens, job.cached_tokens, tokens]
        amounts += [sum(map(bool, nodes)), sum(nodes), sum(accepted)]
        for counter, amount in zip(self._counters.values(), amounts, strict=True):
            counter.inc(amount)
        for position, count in enumerate(count_per_level(accepted, self._levels)):
            self._by_position.labels(self._model, position).inc(count)
        for choice in job.choices:
            self._ends.labels(self._model, "error" if job.failure else choice.finish_reason).inc()
            gaps = [later - earlier for earlier, later in pairwise(choice.arrivals)]
            whole = [each - job.arrived_at for each in choice.arrivals[-1:]]
            times: list[Sequence[float | None]] = [[choice.ttft], [choice.tpot], gaps, whole]
            for histogram, values in zip(self._histograms.values(), times, strict=True):
                for seconds in (each for each in values if each is not None):
                    histogram.observe(seconds)

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def _new(self, kind: Any, name: str, text: str, *labels: str, **settings: Any) -> Any:
        names = ["model_name", *labels]
        return kind(f"vllm:{name}", text, names, registry=self._registry, **settings)
