"""Pass jobs to the engine, and its answers back to their handlers, on the decoding thread."""

import logging
import time
from collections.abc import Callable

from eagle.core.records import Generation
from eagle.engine.engine import Engine
from eagle.serve.jobs import Job, ServedAnswer
from eagle.utils.terminal import printable


class Relay:
    def __init__(self, engine: Engine, on_end: Callable[[Job], object]) -> None:
        self.engine, self._on_end = engine, on_end
        self._choices: dict[Generation, ServedAnswer] = {}
        self._open_choices: dict[Job, int] = {}  # How many of each job's answers have not ended.

    def add(self, job: Job) -> None:
        self._open_choices[job] = len(job.choices)
        for choice in job.choices:
            choice.generation = self.engine.submit_checked(choice.request)
            self._choices[choice.generation] = choice

    def abort(self, job: Job) -> None:
        for choice in job.choices:
            if choice.generation and not choice.is_over:
                self.engine.abort(choice.generation.request_id)
                self._send(choice)

    def abort_all(self) -> None:
        for job in list(self._open_choices):
            self.abort(job)

    def step(self) -> None:
        changed, now = self.engine.step(), time.perf_counter()
        choices = [self._choices[answer] for answer in changed]
        for choice in choices:
            if len(choice.tokens) > choice.sent_tokens:
                choice.arrivals.append(now)
            self._send(choice)
        for choice in choices:
            if failure := choice.failure:
                logging.getLogger(__name__).warning("%s: %s", choice.job.id, printable(failure))
                self.abort(choice.job)

    def _send(self, choice: ServedAnswer) -> None:
        if choice.generation and choice.generation.stop_reason:
            choice.is_over = True
            del self._choices[choice.generation]
            self._open_choices[choice.job] -= 1
        delta = choice.delta()
        has_ids = choice.job.body.return_token_ids and delta.token_ids
        if delta.text or delta.rounds or delta.scored or has_ids or choice.is_over:
            choice.job.send(delta)
        if self._open_choices[choice.job] == 0:
            del self._open_choices[choice.job]
            self._on_end(choice.job)
