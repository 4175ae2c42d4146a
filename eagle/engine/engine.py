"""The step-based engine. Requests join and leave its running batch between steps."""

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
from eagle.errors import EagleError, cause_of, on_out_of_memory
from eagle.logits.processors import Prepared, Processors
from eagle.options import SamplingParams
from eagle.utils.terminal import printable

BREAKDOWNS = (RuntimeError, MemoryError)  # These include torch's out-of-memory errors.
_LESS_MEMORY = "lower --batch-size, --cache-tokens, --max-new-tokens, --context-length or --nodes"


@dataclass(eq=False)
class Engine:
    """`dataclasses.replace(engine)` gives an idle engine that shares only this one's models."""

    target: Decoder
    speculation: Speculation | None  # None is plain decoding.
    rule: AcceptRule
    stops: Stops
    sampling: SamplingParams = field(default_factory=SamplingParams)  # The default for a request.
    processors: Processors = field(default_factory=Processors)
    limits: PoolLimits = field(default_factory=PoolLimits)
    max_rows: int | None = None  # Further requests wait until a row is free.
    prefill_chunk: int | None = None  # The most prompt tokens that are read between two rounds.
    # If a batch raises one of these errors, each of its requests goes on alone.
    retries: tuple[type[Exception], ...] = BREAKDOWNS
    records_failures: bool = False  # One that fails alone gets a `failure`, and nothing is raised.
    traces: bool = False  # Record each round's tree. Recording is not timed.
    scores: bool = False  # Sum each answer's log-probability under the target, also untimed.
    taps: Sequence[int] | None = None  # Plain decoding then gives each answer its `features`.
    learns: When = "between_answers"  # When a drafter that learns does so.
    graphs: Graphs | None = None
    clock: Clock = time.perf_counter
    cores: Callable[[], AbstractContextManager[object]] = nullcontext  # It sets a step's threads.
    # Engines that share models and trees hold one lock, so each may be driven by its own thread.
    lock: AbstractContextManager[object] = field(default_factory=threading.RLock)

    def __post_init__(self) -> None:
        self._ids = count()
        self._has_just_read = False
        self._seeds = SampleSeeds(self.sampling.seed)
        self._last_prepared: Prepared | None = None  # Requests often repeat one sampling.
        self._unfinished: dict[int, Generation] = {}  # By the request's id.
        self._aborted_rows: list[Generation] = []  # They leave their batches together.
        self._unreported: list[Generation] = []  # They changed in a step that raised an error.
        limits = PoolLimits() if self._is_whole else self.limits
        self.pool = CachePool(limits, self.target.device, self.target.state_tokens)
        settings = SchedulerSettings(
            max_rows=self.max_rows,
            chunk=self.prefill_chunk,
            scratch=self.speculation.scratch if self.speculation else 1,
            drafters_join=self.can_join,
            shares_prefixes=self.target.shares_prefixes,
        )
        self.scheduler = Scheduler(self.pool, settings)
        self.teaching = Teaching(self.speculation.learners if self.speculation else (), self.learns)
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

        Unless `sampling` has a seed, the request is a sample of its own. If the engine has a seed,
        those samples are reproducible.
        """
        sampling = sampling or self.sampling.with_seed(None)
        return self.submit(Request.of(prompt, sampling)).request_id

    def submit(self, request: Request) -> Generation:
        """Check a request and queue it. Return its answer, which the steps will fill."""
        vocab_size = self.target.vocab_size
        sampling = self.processors.resolved(request.sampling)
        request = replace(request, sampling=sampling)
        self.stops.check(request, vocab_size)
        earlier = request.prepared or self._last_prepared
        self._last_prepared = self.processors.prepare(sampling, vocab_size, earlier)
        if self.speculation:
            self.speculation.check(Sampler.of(sampling))
        return self.submit_checked(replace(request, prepared=self._last_prepared))

    def submit_checked(self, request: Request) -> Generation:
        """Queue a request that has passed the checks of `submit` elsewhere.

        The checks take time in proportion to the request, so a server makes them on another thread.
        """
        sampling = request.sampling
        if sampling.seed is None:
            # A greedy request needs no seed, and so leaves the caller's random state alone.
            seed = self._seeds.next_for(request.token_prompt) if sampling.temperature else 0
            sampling = sampling.with_seed(seed)
        speculates = request.speculates and not request.scores_prompt
        request = replace(request, sampling=sampling, speculates=speculates)
        answer = Generation(self.stops.with_turn_ends(request), next(self._ids))
        self.teaching.pause()
        self._unfinished[answer.request_id] = answer
        self.scheduler.add(answer)
        return answer

    @torch.inference_mode()
    def step(self) -> list[Generation]:
        """Prefill the waiting requests that have room, or else run one round of the batch.

        Return the answers that changed. One that has ended has a `stop_reason`, and is not
        returned again.

        If a request cannot go on because of what it asks for, such as its schema, the step ends it
        and raises an `EagleError`. The other requests go on, and the next step returns this step's
        answers. After any other error, all the requests that had started are aborted.
        """
        if self._unreported:
            unreported = self._unreported
            self._unreported = []
            return unreported
        use_one_thread_if_forked()
        if self.target.device.type == "cuda":  # Each thread has a current device of its own.
            torch.cuda.set_device(self.target.device.index or 0)
        try:
            with self.lock, self.cores(), on_out_of_memory(_LESS_MEMORY):
                self._drop_aborted_rows()
                self._runner.restart_drafters()
                changed = self._read_prompts()
                changed = self._run_rounds() if changed is None else changed
        except BaseException as error:
            changed = self._recover(error)
        if ended := [answer for answer in changed if answer.stop_reason]:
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
            if len(self.scheduler.started) == 1:  # No further step may come to free their pages.
                with self.lock:
                    self._drop_aborted_rows()
        self._end(answer)
        return answer

    @property
    def has_unfinished_requests(self) -> bool:
        return bool(self._unfinished or self._unreported)

    @property
    def can_join(self) -> bool:
        """Whether requests can join a running batch. If not, they wait until it is empty."""
        return (self.speculation is None or self.speculation.joins) and not self._is_whole

    def stream(self, requests: Sequence[Request]) -> Generator[list[Generation], None, None]:
        """Yield the growing answers after every step. Closing the stream aborts them."""
        answers: list[Generation] = []
        try:
            answers.extend(map(self.submit, requests))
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
        """Answer `requests` to their ends."""
        answers: list[Generation] = []
        for answers in self.stream(requests):  # noqa: B007
            on_step()
        return answers

    @property
    def _is_whole(self) -> bool:
        """Whether all the requests must start together, and none may be interrupted."""
        return any(part.needs_whole_batch for part in (self.target, self.rule, self.processors))

    def _drop_aborted_rows(self) -> None:
        """Taking rows out rebuilds a batch, so doing it for each abort would be quadratic."""
        if self._aborted_rows:
            self._runner.drop(self._aborted_rows, keep_prefixes=True)
            self._aborted_rows = []

    def _read_prompts(self) -> list[Generation] | None:
        """Return None if there is nothing to read, or if it is the turn of a round."""
        runner, scheduler, chunk = self._runner, self.scheduler, self.prefill_chunk
        if chunk and self._has_just_read and runner.batches:
            return None
        has_read = runner.reading is not None
        changed = runner.read(runner.reading, chunk) if runner.reading else []
        budget = chunk or math.inf
        while budget > 0:
            reading = runner.reading.batch.answers[0] if runner.reading else None
            if not (admitted := scheduler.admit(runner.held_pages(), budget, reading)):
                break
            for group in scheduler.groups(admitted):
                most = chunk if scheduler.is_long(group[0]) else None
                changed += runner.read(runner.begin(group), most)
            budget, has_read = budget - sum(each.fresh for each in admitted), True
        self._has_just_read = has_read
        return changed if has_read else None

    def _run_rounds(self) -> list[Generation]:
        self._has_just_read, started = False, self.scheduler.started
        while not self._runner.make_room() and len(started) > 1:
            youngest = next(reversed(started))
            self._runner.drop([youngest], keep_prefixes=False)
            self.scheduler.interrupt([youngest])
        return self._runner.run_rounds()

    def _recover(self, error: BaseException) -> list[Generation]:
        """Let the requests of a failed step go on alone, or end them. Return those that changed."""
        self._runner.clear()
        self._aborted_rows = []
        started = list(self.scheduler.started)
        for answer in started:
            answer.rewind()
        broken = [answer for answer in started if not answer.stop_reason]
        may_retry = isinstance(error, self.retries) and not self._is_whole
        if may_retry and len(broken) > 1:
            message = "a batch failed, so its rows are run one at a time (%s)"
            logging.getLogger(__name__).warning(message, printable(cause_of(error)))
            self.scheduler.interrupt(broken, suspected=True)
            return [answer for answer in started if answer.tokens]
        for answer in broken:
            answer.stop_reason, answer.failure = "abort", cause_of(error)
        if may_retry and self.records_failures:
            return started
        self._end(*started)
        raise error

    def _end(self, *answers: Generation) -> None:
        for answer in answers:
            self.scheduler.remove(answer)
            del self._unfinished[answer.request_id]
            answer.processors = ()
        with self.lock:
            self.teaching.after_step(answers, is_idle=not self._unfinished)
