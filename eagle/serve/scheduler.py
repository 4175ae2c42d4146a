"""Batch requests continuously. Only the decoding thread uses a scheduler."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from eagle.core.records import PrefixCache
from eagle.engine.chunked_prefill import ChunkedPrefill
from eagle.engine.engine import Engine
from eagle.errors import cause_of
from eagle.serve.jobs import Choice, Delta, Job
from eagle.utils.terminal import printable


class Scheduler:
    def __init__(
        self, engine: Engine, rows: int, chunk: int, on_end: Callable[[Job], object]
    ) -> None:
        self._engines = {True: engine, False: replace(engine, speculation=None)}
        self._rows, self._chunk, self._on_end = rows, chunk, on_end
        self.waiting: list[Choice] = []
        self.running: list[Choice] = []
        self._reading: tuple[Choice, ChunkedPrefill] | None = None

    def add(self, job: Job) -> None:
        self.waiting += job.choices

    def abort(self, job: Job) -> None:
        for choice in job.choices:
            if not choice.is_over:
                if choice.engine and choice.generation:
                    choice.engine.abort(choice.generation.request_id)
                self._end(choice)

    def step(self) -> None:
        """Read about one chunk of prompts, and then run one round of every running answer."""
        self._read_a_long_prompt()
        for engine in dict.fromkeys(self._start_some()):
            self._step(engine)
        for engine in dict.fromkeys(choice.engine for choice in self.running if choice.engine):
            self._step(engine)

    def _read_a_long_prompt(self) -> None:
        """One prompt is read at a time. A long one keeps its place, but lets short ones pass."""
        if self._reading and self._reading[0] not in self.waiting:
            self._reading = None
        first = self.waiting[: self._rows - len(self.running)]
        choice = self._reading[0] if self._reading else next(filter(self._is_long, first), None)
        if choice is None or not self._is_long(choice):
            return
        started, request = time.perf_counter(), choice.request
        try:
            engine = self._engines[choice.job.speculates]
            self._reading = self._reading or (
                choice,
                ChunkedPrefill(engine, request.prompt, self._chunk),
            )
            self._reading[1].read_next()
        except Exception as error:
            self._fail(choice, error)
            return
        choice.chunk_seconds += time.perf_counter() - started
        if prefix := self._reading[1].prefix:
            self._reading = None
            for other in choice.job.choices:  # The answers to one prompt share the work.
                if other.request.prompt == request.prompt:
                    other.request = replace(other.request, prefix=prefix)

    def _is_long(self, choice: Choice) -> bool:
        return len(choice.request.prompt) > self._chunk and choice.request.prefix is None

    def _start_some(self) -> list[Engine]:
        """Submit the waiting answers that fit, and return their engines."""
        budget, engines = self._chunk, list[Engine]()
        for choice in self.waiting[: self._rows - len(self.running)]:
            prefix = choice.request.prefix or PrefixCache()
            fresh = len(choice.request.prompt) - len(prefix.tokens)
            if self._is_long(choice) or (engines and fresh > budget):
                continue
            budget -= fresh
            engine = self._engines[choice.job.speculates]
            choice.engine = engine = replace(engine) if choice.is_suspect else engine
            choice.generation = engine.submit(choice.request)
            self.waiting.remove(choice)
            self.running.append(choice)
            engines.append(engine)
        return engines

    def _step(self, engine: Engine) -> None:
        own = [choice for choice in self.running if choice.engine is engine]
        try:
            changed = engine.step()
        except Exception as error:
            self._recover([c for c in own if c.generation and c.generation.stop_reason], error)
            return
        now = time.perf_counter()
        for choice in own:
            if (generation := choice.generation) in changed and generation:
                choice.first_token_at, choice.last_token_at = choice.first_token_at or now, now
                if generation.request.prefix:  # It has been copied, so its memory can be freed.
                    choice.request = generation.request = replace(choice.request, prefix=None)
                    generation.reused_tokens = 0
                    generation.prefill_time += choice.chunk_seconds
                self._end(choice) if generation.stop_reason else self._send(choice)

    def _recover(self, broken: Sequence[Choice], error: Exception) -> None:
        """Start each answer again alone. Its seed gives the same text, which is sent only once."""
        if len(broken) == 1:
            self._fail(broken[0], error)
            return
        for choice in broken:
            choice.is_suspect, choice.engine = True, None
            self.running.remove(choice)
        self.waiting[:0] = broken

    def _fail(self, choice: Choice, error: Exception) -> None:
        choice.failure = f"decoding broke down ({cause_of(error)})"
        logging.getLogger(__name__).warning("%s: %s", choice.job.id, printable(choice.failure))
        self.abort(choice.job)

    def _end(self, choice: Choice) -> None:
        choice.is_over, choice.engine = True, None
        (self.running if choice in self.running else self.waiting).remove(choice)
        self._send(choice)
        if all(each.is_over for each in choice.job.choices):
            self._on_end(choice.job)

    def _send(self, choice: Choice) -> None:
        generation, stream = choice.generation, choice.stream
        rounds = stream.new_rounds(generation) if generation and choice.request.trace else []
        text = "".join(piece for each in rounds for piece, _ in each.pieces)
        text += stream.new_text(generation) if generation else ""
        if text or rounds or choice.is_over:
            choice.job.send(Delta(choice.index, text, choice.finish_reason, rounds))
