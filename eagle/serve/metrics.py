"""Prometheus metrics, under vLLM's names so that its dashboards read them."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from eagle.core.pages import PAGE
from eagle.engine.engine import Engine
from eagle.evaluation.answers.turns import count_per_level
from eagle.serve.history import History
from eagle.serve.jobs import Job, ServedAnswer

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
        rounds = job.rounds
        accepted = [record.accepted for record in rounds]
        nodes = [record.nodes for record in rounds]
        amounts = {
            "prompt_tokens": job.prompt_tokens,
            "prefix_cache_queries": job.prompt_tokens,
            "prefix_cache_hits": job.cached_tokens,
            "generation_tokens": job.completion_tokens,
            "spec_decode_num_drafts": sum(count > 0 for count in nodes),
            "spec_decode_num_draft_tokens": sum(nodes),
            "spec_decode_num_accepted_tokens": sum(accepted),
        }
        for name, amount in amounts.items():
            self._counters[name].inc(amount)
        for position, count in enumerate(count_per_level(accepted, self._levels)):
            self._by_position.labels(self._model, position).inc(count)
        for choice in job.choices:
            self._ends.labels(self._model, "error" if job.failure else choice.finish_reason).inc()
            self._record_times(choice)
            if choice.request.speculates and choice.generation and choice.generation.rounds:
                self.history.add(choice.generation.rounds)

    def _record_times(self, choice: ServedAnswer) -> None:
        arrivals = choice.arrivals
        times: dict[str, Sequence[float | None]] = {
            "time_to_first_token": [choice.ttft],
            "request_time_per_output_token": [choice.tpot],
            "inter_token_latency": [later - earlier for earlier, later in pairwise(arrivals)],
            "e2e_request_latency": [arrivals[-1] - choice.job.arrived_at] if arrivals else [],
        }
        for name, values in times.items():
            for seconds in values:
                if seconds is not None:
                    self._histograms[name].observe(seconds)

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def _new(self, kind: Any, name: str, text: str, *labels: str, **settings: Any) -> Any:
        names = ["model_name", *labels]
        return kind(f"vllm:{name}", text, names, registry=self._registry, **settings)
