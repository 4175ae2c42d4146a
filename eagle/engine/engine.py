"""The engine's loop. Requests join and leave its running batch between two steps.

Each call of `Engine.step` does one of two things. If waiting requests can start, it prefills them.
Otherwise it runs one round of speculative decoding for the running requests. The `Scheduler`
decides which requests start, and the `Runner` runs the models.
"""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from itertools import count

import torch

from eagle.backends.devices import hardware_of
from eagle.core.forks import use_one_thread_if_forked
from eagle.core.policy import Clock
from eagle.core.records import Generation, Request
from eagle.core.rule import AcceptRule
from eagle.core.sampling import Sampler
from eagle.core.seeds import SampleSeeds
from eagle.core.target import Decoder
from eagle.engine.graphs import Graphs
from eagle.engine.pool import CachePool, PoolLimits
from eagle.engine.proposer import Speculation
from eagle.engine.runner import Runner
from eagle.engine.scheduler import Scheduler, SchedulerSettings
from eagle.engine.stops import Stops
from eagle.engine.stopwatch import Stopwatch
from eagle.engine.teaching import Teaching, When
from eagle.errors import BadImage, EagleError, cause_of, on_out_of_memory, require
from eagle.logits.processors import Prepared, Processors
from eagle.options import SamplingParams
from eagle.utils.terminal import printable

# These are the errors of a failing device or kernel, torch's out-of-memory errors among them.
BREAKDOWNS = (RuntimeError, MemoryError)
_LESS_MEMORY = "lower --batch-size, --cache-tokens, --max-new-tokens, --context-length or --nodes"


@dataclass(eq=False)
class Engine:
    """Answers requests a step at a time, with continuous batching.

    Queue prompts with `add_request`, and call `step` while `has_unfinished_requests` is true.
    `dataclasses.replace(engine)` gives a new, idle engine that runs the same loaded models.
    """

    target: Decoder
    speculation: Speculation | None
    """How to draft. None means plain decoding."""
    rule: AcceptRule
    stops: Stops
    sampling: SamplingParams = field(default_factory=SamplingParams)
    """The default for the `sampling` argument of `add_request`."""
    processors: Processors = field(default_factory=Processors)
    limits: PoolLimits = field(default_factory=PoolLimits)
    max_rows: int | None = None
    """At most this many requests run at once. Further ones wait."""
    prefill_chunk: int | None = None
    """An approximate limit on the number of prompt tokens that are prefilled between two rounds."""
    retries: tuple[type[Exception], ...] = BREAKDOWNS
    """If a batch raises one of these errors, each of its requests is tried again by itself."""
    records_failures: bool = False
    """If true, a failure of a single request is stored in `Generation.failure`, and not raised."""
    traces: bool = False
    """Whether to record each round's tree. Recording is left out of the logged times."""
    scores: bool = False
    """Whether to compute each answer's log-probability. That is left out of the logged times."""
    taps: Sequence[int] | None = None
    """If set, plain decoding stores these layers' hidden states in `Generation.features`."""
    learns: When = "between_answers"
    """The moments at which a drafter that learns from answers may be trained."""
    graphs: Graphs | None = None
    clock: Clock = time.perf_counter
    cores: Callable[[], AbstractContextManager[object]] = nullcontext
    """Returns a context that sets the number of CPU threads for one step."""
    lock: AbstractContextManager[object] = field(default_factory=threading.RLock)
    """Engines that share models also share this lock, so they may run on different threads."""

    def __post_init__(self) -> None:
        self._request_ids = count()
        self._seeds = SampleSeeds(self.sampling.seed)
        self._unfinished: dict[int, Generation] = {}
        self._last_step_was_prefill = False
        self._weights_version = self.target.weights_version
        # Successive requests often have the same sampling options, so the last result of
        # `Processors.prepare` is kept for reuse.
        self._last_prepared: Prepared | None = None
        # Aborted requests are collected here, and leave their batches together at the next step.
        self._aborted_rows: list[Generation] = []
        # A step that raises an error for one request cannot return the answers that it changed.
        # They wait here, and the next step returns them.
        self._unreported: list[Generation] = []

        # Enforcing a memory limit means preempting requests. That is impossible if they must all
        # stay in one batch, so the pool then has no limit.
        limits = PoolLimits() if self._needs_whole_batch else self.limits
        self.pool = CachePool(limits, self.target.device, self.target.state_tokens)
        # A round needs a cache slot for each node of its tree. Plain decoding has only the root.
        slots_per_round = self.speculation.scratch if self.speculation else 1
        settings = SchedulerSettings(
            max_rows=self.max_rows,
            chunk=self.prefill_chunk,
            scratch=slots_per_round,
            drafters_join=self.can_join,  # This says whether requests can join a running batch.
            shares_prefixes=self.target.shares_prefixes,
        )
        self.scheduler = Scheduler(self.pool, settings)
        # A learner improves a drafter with the finished answers, and `Teaching` runs the learners.
        learners = self.speculation.learners if self.speculation else ()
        self.teaching = Teaching(learners, when=self.learns)
        self._runner = Runner(
            target=self.target,
            speculation=self.speculation,
            rule=self.rule,
            processors=self.processors,
            stops=self.stops,
            traces=self.traces,
            scores=self.scores,
            taps=self.taps,
            gives_features=self.taps is not None or self.teaching.reads_features,
            graphs=self.graphs,
            pool=self.pool,
            stopwatch=Stopwatch(self.target.device, self.clock),
        )

    def add_request(self, prompt: Sequence[int], sampling: SamplingParams | None = None) -> int:
        """Queue the token ids `prompt`, and return the request's id. A later step starts it.

        If `sampling` has no seed, the engine gives the request one, so two requests with the same
        prompt get different samples. Those seeds follow from the engine's own seed, if it has one.
        """
        sampling = sampling or self.sampling.with_seed(None)
        return self.submit(Request.of(prompt, sampling)).request_id

    def submit(self, request: Request) -> Generation:
        """Check a request and queue it. Return its answer, which the steps will fill."""
        vocab_size = self.target.vocab_size
        sampling = self.processors.resolved(request.sampling)
        request = replace(request, sampling=sampling)
        self.stops.check(request, vocab_size)
        # `prepare` converts the logit biases, banned words and JSON schema, which is slow. It
        # reuses an earlier result, even another request's, if that was made from the same options.
        earlier_result = request.prepared or self._last_prepared
        self._last_prepared = self.processors.prepare(sampling, vocab_size, earlier_result)
        if self.speculation:
            self.speculation.check(Sampler.of(sampling))
        return self.submit_checked(replace(request, prepared=self._last_prepared))

    def submit_checked(self, request: Request) -> Generation:
        """Queue a request that has passed the checks of `submit` elsewhere.

        The checks take time in proportion to the request, so a server makes them on another thread.
        """
        sampling = request.sampling
        if sampling.seed is None:
            # Drawing a seed may advance torch's generator, so a greedy request draws none.
            seed = self._seeds.next_for(request.token_prompt) if sampling.temperature else 0
            sampling = sampling.with_seed(seed)
        speculates = request.speculates and not request.scores_prompt
        request = replace(request, sampling=sampling, speculates=speculates)
        answer = Generation(self.stops.with_turn_ends(request), next(self._request_ids))
        self.teaching.pause()  # Any background training of a drafter waits while requests run.
        self._unfinished[answer.request_id] = answer
        self.scheduler.add(answer)
        return answer

    @torch.inference_mode()
    def step(self) -> list[Generation]:
        """Prefill the waiting requests that have room, or else run one round of the batch.

        Return the answers that changed. One that has ended has a `stop_reason`, and is not
        returned again.

        A request may fail through its own fault, such as a JSON schema that is too complex. The
        step then ends that request, and raises an `EagleError` unless `records_failures` is set.
        The other requests go on. After such an error, the next step returns this step's answers.
        Any other error that this method raises aborts all the requests that had started.
        """
        if self._unreported:
            unreported = self._unreported
            self._unreported = []
            return unreported
        use_one_thread_if_forked()
        hardware_of(self.target.device).make_current()
        try:
            # `self.cores()` sets the number of CPU threads for this step.
            with self.lock, self.cores(), on_out_of_memory(_LESS_MEMORY):
                self._drop_aborted_rows()
                self._follow_weights()
                # This does nothing unless a drafter was replaced, or a text has grown too long for
                # the head.
                self._runner.restart_drafters()
                changed = self._run_prefills()
                if changed is None:
                    changed = self._run_rounds()
        except BaseException as error:
            changed = self._recover(error)

        ended = [answer for answer in changed if answer.stop_reason]
        if ended:
            self._end(*ended)
        for answer in ended:
            if answer.request_is_at_fault and not self.records_failures:
                self._unreported = changed
                raise EagleError(answer.failure)
        return changed

    @torch.inference_mode()
    def abort(self, request_id: int) -> Generation | None:
        """End a request now, and return its answer so far. Return None if it has already ended."""
        answer = self._unfinished.get(request_id)
        if answer is None:
            return None
        answer.stop_reason = "abort"
        if answer in self.scheduler.started:
            self._aborted_rows.append(answer)
            if len(self.scheduler.started) == 1:
                # This was the last running request, so there may be no next step to free its pages.
                with self.lock:
                    self._drop_aborted_rows()
        self._end(answer)
        return answer

    @property
    def has_unfinished_requests(self) -> bool:
        """Whether `step` still has work to do, or answers to return."""
        return bool(self._unfinished or self._unreported)

    @property
    def can_join(self) -> bool:
        """Whether requests can join a running batch. If not, they wait until it is empty."""
        drafters_allow_it = self.speculation is None or self.speculation.joins
        return drafters_allow_it and not self._needs_whole_batch

    def stream(self, requests: Sequence[Request]) -> Generator[list[Generation], None, None]:
        """Yield the growing answers after every step. Closing the stream aborts them."""
        answers: list[Generation] = []
        try:
            for request in requests:
                answers.append(self.submit(request))
            unfinished = deque(answers)
            while unfinished:
                self.step()
                yield answers
                while unfinished and unfinished[0].stop_reason:
                    unfinished.popleft()
        finally:
            for answer in answers:
                if answer.stop_reason is None:
                    self.abort(answer.request_id)

    def generate(
        self, requests: Sequence[Request], on_step: Callable[[], object] = lambda: None
    ) -> list[Generation]:
        """Answer `requests` completely, and call `on_step` after every step."""
        answers: list[Generation] = []
        # Every step yields the list of all the answers, so the last list is the result.
        for answers in self.stream(requests):  # noqa: B007
            on_step()
        return answers

    @property
    def _needs_whole_batch(self) -> bool:
        """Whether all the requests must start together, and none may be preempted."""
        return any(part.needs_whole_batch for part in (self.target, self.rule, self.processors))

    def _drop_aborted_rows(self) -> None:
        """Remove all the aborted rows at once, because each removal rebuilds the whole batch."""
        if self._aborted_rows:
            self._runner.drop(self._aborted_rows, keep_prefixes=True)
            self._aborted_rows = []

    def _follow_weights(self) -> None:
        """If the target's weights have been updated, drop all that was computed with the old ones.

        Running requests keep their tokens. They are prefilled again, as if they had been preempted.
        """
        require(
            not self.target.has_mixed_weights,
            "an update of the target's weights was interrupted; call update_weights again",
        )
        if self._weights_version == self.target.weights_version:
            return
        self._weights_version = self.target.weights_version
        self._runner.clear()
        self.scheduler.preempt(list(self.scheduler.started))

    def _run_prefills(self) -> list[Generation] | None:
        """Prefill the requests that can start, and return the answers that got a first token.

        Return None if nothing was prefilled, in which case this step should run a round.
        """
        runner = self._runner
        chunk = self.prefill_chunk
        if chunk and self._last_step_was_prefill and runner.batches:
            return None  # Prefills alternate with rounds, so that running answers never stall.

        changed = []
        has_prefilled = False
        if runner.chunked_prefill:
            changed += runner.run_prefill(runner.chunked_prefill, chunk)
            has_prefilled = True

        token_budget = chunk or math.inf
        while token_budget > 0:
            partly_prefilled = None
            if runner.chunked_prefill:  # A prefill that runs in chunks has exactly one request.
                partly_prefilled = runner.chunked_prefill.batch.answers[0]
            admitted = self.scheduler.admit(runner.held_pages(), token_budget, partly_prefilled)
            if not admitted:
                break
            for group in self.scheduler.groups(admitted):
                # A long prompt is prefilled in chunks, and is always alone in its group.
                max_tokens = chunk if self.scheduler.is_long(group[0]) else None
                changed += runner.run_prefill(runner.begin_prefill(group), max_tokens)
            token_budget -= sum(request.num_new_tokens for request in admitted)
            has_prefilled = True

        self._last_step_was_prefill = has_prefilled
        return changed if has_prefilled else None

    def _run_rounds(self) -> list[Generation]:
        """Run one round of each running batch, and return the answers that got tokens.

        If the pool has no room for these rounds, the youngest requests are preempted first.
        """
        self._last_step_was_prefill = False
        started = self.scheduler.started
        while not self._runner.make_room() and len(started) > 1:
            youngest = next(reversed(started))
            self._runner.drop([youngest], keep_prefixes=False)
            self.scheduler.preempt([youngest])
        return self._runner.run_rounds()

    def _recover(self, error: BaseException) -> list[Generation]:
        """Handle an error that a step raised, and return the answers that changed.

        For an error of a type in `self.retries`: if several requests were running, any one may be
        the cause, so each is queued again to run alone. A request that fails alone is aborted, and
        the error is raised again unless `records_failures` is set.

        Any other error aborts all the running requests and is raised again. So does every error if
        the requests must stay in one batch.
        """
        self._runner.clear()
        self._aborted_rows = []
        started = list(self.scheduler.started)
        for answer in started:
            answer.rewind()
        unfinished = [answer for answer in started if not answer.stop_reason]

        # An image's file may have changed since its prompt was made. Only that request must fail.
        may_retry = isinstance(error, (*self.retries, BadImage)) and not self._needs_whole_batch
        if may_retry and len(unfinished) > 1:
            message = "a batch failed, so its rows are run one at a time (%s)"
            logging.getLogger(__name__).warning(message, printable(cause_of(error)))
            self.scheduler.preempt(unfinished, suspected=True)
            return [answer for answer in started if answer.tokens]

        for answer in unfinished:
            answer.stop_reason = "abort"
            answer.failure = cause_of(error)
        if may_retry and self.records_failures:
            return started
        self._end(*started)
        raise error

    def _end(self, *answers: Generation) -> None:
        """Forget requests that have ended, and pass their answers to any drafter that learns."""
        for answer in answers:
            self.scheduler.remove(answer)
            del self._unfinished[answer.request_id]
            answer.processors = ()  # The caller may keep the answer, so free its logits processors.
        with self.lock:
            self.teaching.after_step(answers, is_idle=not self._unfinished)
