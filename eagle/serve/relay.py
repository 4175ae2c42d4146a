"""Submit jobs to the engine, and send each answer's new text to the job's HTTP handler.

A job is one HTTP request, which may ask for several answers. OpenAI's API calls each answer a
*choice*. All of this runs on the decoding thread.
"""

import logging
import time
from collections.abc import Callable

from eagle.core.records import Generation
from eagle.engine.engine import Engine
from eagle.serve.jobs import Job, ServedAnswer
from eagle.utils.terminal import printable

_log = logging.getLogger(__name__)


class Relay:
    """The link between the server's jobs and the engine's requests.

    `on_end` is called once for each job, after the last delta of its last answer has been sent.
    """

    def __init__(self, engine: Engine, on_end: Callable[[Job], object]) -> None:
        self.engine = engine
        self._on_end = on_end
        self._served_answer_of: dict[Generation, ServedAnswer] = {}
        self._unfinished_counts: dict[Job, int] = {}  # This counts each job's unfinished answers.

    def add(self, job: Job) -> None:
        """Submit each of the job's answers to the engine."""
        self._unfinished_counts[job] = len(job.choices)
        for choice in job.choices:
            choice.generation = self.engine.submit_checked(choice.request)
            self._served_answer_of[choice.generation] = choice

    def abort(self, job: Job) -> None:
        """End each of the job's unfinished answers where it is, and send its last delta."""
        for choice in job.choices:
            if choice.generation and not choice.is_over:
                self.engine.abort(choice.generation.request_id)
                self._send_delta(choice)

    def abort_all(self) -> None:
        for job in list(self._unfinished_counts):
            self.abort(job)

    def step(self) -> None:
        """Run one step of the engine, and send what is new in each answer that it changed."""
        changed_generations = self.engine.step()
        now = time.perf_counter()
        choices = [self._served_answer_of[generation] for generation in changed_generations]
        for choice in choices:
            if len(choice.tokens) > choice.sent_tokens:
                choice.arrivals.append(now)
            self._send_delta(choice)

        # One failed answer fails its whole job, so the job's other answers need not go on.
        for choice in choices:
            if choice.failure:
                _log.warning("%s: %s", choice.job.id, printable(choice.failure))
                self.abort(choice.job)

    def _send_delta(self, choice: ServedAnswer) -> None:
        """Send an answer's new output, if any. Call `on_end` if that ends the whole job."""
        job = choice.job
        if choice.generation and choice.generation.stop_reason:
            choice.is_over = True
            del self._served_answer_of[choice.generation]
            self._unfinished_counts[job] -= 1

        delta = choice.take_delta()
        has_requested_ids = job.body.return_token_ids and delta.token_ids
        if delta.text or delta.rounds or delta.scored or has_requested_ids or choice.is_over:
            job.send(delta)

        if self._unfinished_counts[job] == 0:
            del self._unfinished_counts[job]
            self._on_end(job)
