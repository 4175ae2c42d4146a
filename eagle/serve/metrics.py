"""Prometheus metrics, under vLLM's names so that its dashboards read them."""

from collections.abc import Callable
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from eagle.evaluation.analysis.metrics import count_per_level
from eagle.serve.jobs import Job

_BUCKETS = [base * 10**power for power in range(-3, 3) for base in (1, 2, 3.5, 6)]  # In seconds.
_COUNTERS = {
    "prompt_tokens": "The tokens of the prompts.",
    "generation_tokens": "The tokens of the answers.",
    "spec_decode_num_drafts": "The rounds that verified at least one drafted node.",
    "spec_decode_num_draft_tokens": "The drafted nodes that were verified.",
    "spec_decode_num_accepted_tokens": "The drafted nodes that were accepted.",
}


class Metrics:
    """An answer is counted when its request ends."""

    def __init__(self, model: str, levels: int) -> None:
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
        self._ttft, self._tpot = (
            self._new(Histogram, f"{name}_seconds", text, buckets=_BUCKETS).labels(model)
            for name, text in (
                ("time_to_first_token", "The time to an answer's first token."),
                ("request_time_per_output_token", "An answer's mean time for each later token."),
            )
        )

    def watch(self, state: str, count: Callable[[], int]) -> None:
        gauge = self._new(Gauge, f"num_requests_{state}", f"The answers that are {state}.")
        gauge.labels(self._model).set_function(count)

    def record(self, job: Job) -> None:
        rounds, tokens = job.rounds, job.completion_tokens
        accepted, nodes = [r.accepted for r in rounds], [r.nodes for r in rounds]
        amounts = job.prompt_tokens, tokens, sum(map(bool, nodes)), sum(nodes), sum(accepted)
        for counter, amount in zip(self._counters.values(), amounts, strict=True):
            counter.inc(amount)
        for position, count in enumerate(count_per_level(accepted, self._levels)):
            self._by_position.labels(self._model, position).inc(count)
        for choice in job.choices:
            self._ends.labels(self._model, "error" if job.failure else choice.finish_reason).inc()
            for histogram, seconds in ((self._ttft, choice.ttft), (self._tpot, choice.tpot)):
                if seconds is not None:
                    histogram.observe(seconds)

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def _new(self, kind: Any, name: str, text: str, *labels: str, **settings: Any) -> Any:
        names = ["model_name", *labels]
        return kind(f"vllm:{name}", text, names, registry=self._registry, **settings)
