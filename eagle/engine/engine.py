"""The step-based engine. Requests join and leave its running batch between steps."""

import threading
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from itertools import count

import torch

from eagle.core.policy import Clock
from eagle.core.records import Generation, Request
from eagle.core.rule import AcceptRule
from eagle.core.sampling import Sampler
from eagle.core.source import Encoded, source_of, with_source
from eagle.core.target import Decoder
from eagle.engine.batch import Batch
from eagle.engine.graph_round import GraphProposer, GraphVerifier
from eagle.engine.graphs import Graphs
from eagle.engine.prefill import encode, group_by_length, reusable
from eagle.engine.proposer import Proposer, Speculation
from eagle.engine.round_log import log_round, score_tokens
from eagle.engine.stops import Stops
from eagle.engine.stopwatch import Stopwatch
from eagle.engine.verifier import Verifier
from eagle.errors import on_out_of_memory
from eagle.options import SamplingParams

_LESS_MEMORY = "lower --batch-size, --max-new-tokens, --context-length or --nodes"


@dataclass(eq=False)
class Engine:
    """`dataclasses.replace(engine)` gives an idle engine that shares this one's models."""

    target: Decoder
    speculation: Speculation | None  # None is plain decoding.
    rule: AcceptRule
    stops: Stops
    sampling: SamplingParams = field(default_factory=SamplingParams)  # The default for a request.
    max_rows: int | None = None  # Further requests wait until a row is free.
    traces: bool = False  # Record each round's tree. This is not timed.
    scores: bool = False  # Sum each answer's log-probability under the target. Nor is this.
    taps: Sequence[int] = ()  # The layers to keep in prefix caches during plain decoding.
    graphs: Graphs | None = None
    clock: Clock = time.perf_counter
    # Engines that share models and trees hold one lock, so each may be driven by its own thread.
    lock: AbstractContextManager[object] = field(default_factory=threading.RLock)

    def __post_init__(self) -> None:
        self._ids = count()
        self._waiting: list[Generation] = []
        self._batch: Batch | None = None
        self._stopwatch = Stopwatch(self.target.device, self.clock)

    def add_request(self, prompt: Sequence[int], sampling: SamplingParams | None = None) -> int:
        """Queue the token ids `prompt`, and return the request's id. A later step starts it."""
        return self.submit(
            Request(with_source(prompt, source_of(prompt)), sampling or self.sampling)
        ).request_id

    def submit(self, request: Request) -> Generation:
        """Queue a request, and return its answer, which the steps will fill."""
        self.stops.check(request, self.target.vocab_size)
        if self.speculation:
            self.speculation.check(Sampler.of(request.sampling))
        self._waiting.append(answer := Generation(request, next(self._ids)))
        return answer

    @torch.inference_mode()
    def step(self) -> list[Generation]:
        """Prefill the waiting requests that have room, or else run one round of the batch.

        Return the answers that changed. One that has ended has a `stop_reason`, and is not
        returned again. If the step raises, the requests that had started are aborted.
        """
        starting, running = self._admit(), self._running
        try:
            with self.lock, on_out_of_memory(_LESS_MEMORY):
                if starting:
                    self._prefill(starting)
                elif self._batch and running:
                    self._run_round(self._batch)
        except BaseException:
            for answer in starting + running:
                answer.stop_reason = answer.stop_reason or "abort"
            self._batch = None
            raise
        if not self._running:
            self._batch = None  # This frees the caches.
        return starting or running

    @torch.inference_mode()
    def abort(self, request_id: int) -> Generation | None:
        """End a request now, and return its answer so far. Return None if it has already ended."""
        unfinished = self._waiting + self._running
        answer = next((each for each in unfinished if each.request_id == request_id), None)
        if answer is None:
            return None
        answer.stop_reason = "abort"
        if answer in self._waiting:
            self._waiting.remove(answer)
        elif self._batch:
            with self.lock:
                self._batch.drop_finished()
            self._batch = self._batch if self._running else None
        return answer

    @property
    def has_unfinished_requests(self) -> bool:
        return bool(self._waiting or self._running)

    @property
    def can_join(self) -> bool:
        """Whether requests can join a running batch. If not, they wait until it is empty."""
        drafters_join = self.speculation is None or self.speculation.joins
        return drafters_join and not self.rule.needs_whole_batch

    def stream(self, requests: Sequence[Request]) -> Generator[list[Generation], None, None]:
        """Yield the growing answers after every step. Closing the stream aborts them."""
        answers: list[Generation] = []
        try:
            answers.extend(map(self.submit, requests))
            while any(answer.stop_reason is None for answer in answers):
                self.step()
                yield answers
        finally:
            for answer in answers:
                if answer.stop_reason is None:
                    self.abort(answer.request_id)

    def generate(
        self, requests: Sequence[Request], on_step: Callable[[], object] = lambda: None
    ) -> list[Generation]:
        """Answer `requests` to their ends."""
        answers: list[Generation] = []
        for answers in self.stream(requests):  # noqa: B007
            on_step()
        return answers

    @property
    def _running(self) -> list[Generation]:
        return list(self._batch.answers) if self._batch else []

    def _admit(self) -> list[Generation]:
        running = len(self._running)
        if running and not self.can_join:
            return []
        room = len(self._waiting) if self.max_rows is None else self.max_rows - running
        admitted, self._waiting = self._waiting[:room], self._waiting[room:]
        return admitted

    def _prefill(self, answers: list[Generation]) -> None:
        """Prefill each group of similar lengths as a new batch, and join it to the running one."""
        for answer in answers:
            if answer.request.sampling.max_new_tokens:
                answer.reused_tokens = reusable(answer.request)
            else:
                answer.stop_reason = "max_new_tokens"
        answers = [answer for answer in answers if answer.stop_reason is None]
        for group in group_by_length(answers) if self.can_join or not answers else [answers]:
            encoded = [each for answer in group for each in self._encode(answer)]
            with self._stopwatch.phase("other"):
                batch = self._new_batch(group)
                logits = batch.prefill(encoded)
                batch.drop_finished()
                if self._batch and self._running:
                    self._batch.join(batch)
                else:
                    self._batch = batch
            seconds = sum(self._stopwatch.read(wait=True).values())
            for answer in group:
                answer.prefill_time = seconds / len(group) + (answer.encoder_time or 0)
            if self.scores:
                score_tokens(group, logits, [1] * len(group))

    def _encode(self, answer: Generation) -> list[Encoded]:
        """The encoder may complete the prompt, as Whisper's does with the language."""
        request, encoded = answer.request, list[Encoded]()
        if source_of(request.prompt):
            answer.encoder_time = self._stopwatch.measure(
                lambda: encoded.extend(encode(self.target, request.prompt, request.last_position))
            )
            answer.request = replace(request, prompt=encoded[0].prompt)
        return encoded

    def _run_round(self, batch: Batch) -> None:
        stopwatch, proposer = self._stopwatch, batch.proposer
        proposer.plan(batch.workload())
        with stopwatch.phase("other"):
            result = batch.run_round()
            batch.drop_finished()
        seconds = stopwatch.read()
        log_round(result, seconds, proposer, traces=self.traces, scores=self.scores)
        if batch.answers:
            proposer.observe(result, seconds)

    def _new_batch(self, answers: list[Generation]) -> Batch:
        speculation, graphs, rows = self.speculation, self.graphs, len(answers)
        longest = max(answer.length + self.stops.room(answer) for answer in answers)
        cache = self.target.new_cache(rows)
        taps = speculation.taps if speculation else self.taps
        verifying = self.target, cache, taps, self.rule, self._stopwatch
        drafting = speculation, rows, longest, self._stopwatch
        replays_drafts = speculation is not None and speculation.capturable
        verifier = GraphVerifier(*verifying, graphs) if graphs else Verifier(*verifying)
        proposer = (
            GraphProposer(*drafting, graphs) if graphs and replays_drafts else Proposer(*drafting)
        )
        return Batch(answers, proposer, verifier, self.stops)
