"""Prometheus metrics. They have vLLM's names, so that dashboards made for vLLM work with them."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from eagle.core.pages import PAGE
from eagle.engine.engine import Engine
from eagle.evaluation.answers.turns import count_per_level
from eagle.serve.history import History
from eagle.serve.jobs import Job, ServedAnswer

# The histograms' buckets run from a millisecond to ten minutes, with four in each power of ten.
_BUCKET_SECONDS = [base * 10**power for power in range(-3, 3) for base in (1, 2, 3.5, 6)]
# In these descriptions, "the pool" is the key-value cache, which also keeps earlier prompts.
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
    """The metrics of one server. An answer is counted only when its whole request has ended."""

    def __init__(self, model: str, levels: int) -> None:
        self.history = History()
        self._model = model
        self._levels = levels
        self._registry = CollectorRegistry()

        self._counters = {}
        for name, description in _COUNTERS.items():
            self._counters[name] = self._register(Counter, name, description).labels(model)
        self._accepted_by_level = self._register(
            Counter,
            "spec_decode_num_accepted_tokens_per_pos",
            "The accepted nodes of each level, from 0.",
            "position",
        )
        self._ended_answers = self._register(
            Counter, "request_success", "The ended answers.", "finished_reason"
        )
        self._histograms = {}
        for name, description in _HISTOGRAMS.items():
            histogram = self._register(
                Histogram, f"{name}_seconds", description, buckets=_BUCKET_SECONDS
            )
            self._histograms[name] = histogram.labels(model)

    def watch(self, engine: Engine) -> None:
        """Add gauges for the engine's queue and cache. They are read at each fetch of /metrics."""
        self._add_gauge(
            "num_requests_running", "The answers that run.", lambda: len(engine.scheduler.started)
        )
        self._add_gauge(
            "num_requests_waiting", "The answers that wait.", lambda: len(engine.scheduler.waiting)
        )
        # This is the share of the key-value cache that is in use, from 0 to 1. Prefixes that are
        # kept for later requests count as in use.
        self._add_gauge(
            "kv_cache_usage_perc",
            "The share of the pool that is held, with the kept prefixes. 1 is all.",
            lambda: engine.pool.tokens_held / (engine.pool.pages * PAGE),
        )

    def record(self, job: Job) -> None:
        """Count a job that has ended."""
        rounds = job.rounds
        accepted = [record.accepted for record in rounds]
        drafted = [record.nodes for record in rounds if record.nodes > 0]
        amounts = {
            "prompt_tokens": job.prompt_tokens,
            "prefix_cache_queries": job.prompt_tokens,
            "prefix_cache_hits": job.cached_tokens,
            "generation_tokens": job.completion_tokens,
            "spec_decode_num_drafts": len(drafted),
            "spec_decode_num_draft_tokens": sum(drafted),
            "spec_decode_num_accepted_tokens": sum(accepted),
        }
        for name, amount in amounts.items():
            self._counters[name].inc(amount)
        for level, count in enumerate(count_per_level(accepted, self._levels)):
            self._accepted_by_level.labels(self._model, level).inc(count)

        has_failed = bool(job.failure)
        for choice in job.choices:
            finish_reason = "error" if has_failed else choice.finish_reason
            self._ended_answers.labels(self._model, finish_reason).inc()
            self._record_times(choice)
            if choice.request.speculates and choice.generation and choice.generation.rounds:
                self.history.add(choice.generation.rounds)

    def text(self) -> bytes:
        """Return all the metrics in Prometheus's text format."""
        return generate_latest(self._registry)

    def _record_times(self, choice: ServedAnswer) -> None:
        token_times = choice.arrivals  # These are the times at which the answer got new tokens.
        if not token_times:
            return
        self._histograms["time_to_first_token"].observe(choice.ttft)
        if choice.tpot is not None:
            self._histograms["request_time_per_output_token"].observe(choice.tpot)
        for earlier, later in pairwise(token_times):
            self._histograms["inter_token_latency"].observe(later - earlier)
        self._histograms["e2e_request_latency"].observe(token_times[-1] - choice.job.arrived_at)

    def _add_gauge(self, name: str, description: str, read: Callable[[], float]) -> None:
        self._register(Gauge, name, description).labels(self._model).set_function(read)

    def _register(
        self, metric_class: Any, name: str, description: str, *labels: str, **settings: Any
    ) -> Any:
        """Make the metric `vllm:NAME`, whose labels are `model_name` and then `labels`."""
        label_names = ["model_name", *labels]
        return metric_class(
            f"vllm:{name}", description, label_names, registry=self._registry, **settings
        )
