"""The decoding thread, and the queue through which the handlers reach it."""

import threading
from collections.abc import Callable
from functools import partial
from queue import Empty, SimpleQueue

from eagle.engine.engine import Engine
from eagle.serve.errors import ApiError
from eagle.serve.jobs import Job
from eagle.serve.metrics import Metrics
from eagle.serve.options import ServeOptions
from eagle.serve.relay import Relay
from eagle.serve.request_log import RequestLog

_RETRY_SECONDS = 1.0


class Worker:
    """`run` decodes until `close`. The other methods may be called from any thread."""

    def __init__(
        self, engine: Engine, options: ServeOptions, metrics: Metrics, log: RequestLog | None
    ) -> None:
        self._relay = Relay(engine, self._ended)
        self._metrics, self._log = metrics, log
        self._room = options.batch_size + options.max_queue
        self._inbox = SimpleQueue[Callable[[], object] | None]()
        self._answers_held = 0  # Those of all the jobs that have been submitted and have not ended.
        self._lock = threading.Lock()  # It guards that count, and `is_stopping`.
        self.is_stopping = False

    def submit(self, job: Job) -> None:
        with self._lock:
            if self.is_stopping:
                raise ApiError(503, "the server is shutting down")
            if len(job.choices) > self._room:
                raise ApiError(400, f"this server holds {self._room} answers at most", "n")
            if self._answers_held + len(job.choices) > self._room:
                raise ApiError(429, f"the queue is full, at {self._room} answers; try again soon")
            self._answers_held += len(job.choices)
            self._inbox.put(partial(self._relay.add, job))

    def cancel(self, job: Job) -> None:
        """It does nothing if the job has ended."""
        self._inbox.put(partial(self._relay.abort, job))

    def stop(self, then: Callable[[], object] = lambda: None) -> None:
        """End every answer where it is, and refuse new ones. Call `then` once all have ended."""
        with self._lock:
            self.is_stopping = True
            self._inbox.put(self._relay.abort_all)
            self._inbox.put(then)

    def close(self) -> None:
        self.stop()
        self._inbox.put(None)

    def run(self) -> None:
        while True:
            while not (self._inbox.empty() and self._relay.engine.has_unfinished_requests):
                if (task := self._next_task()) is None:
                    return
                task()
            self._relay.step()

    def _next_task(self) -> Callable[[], object] | None:
        """While the answer file cannot be written, an idle server keeps trying."""
        if not (self._log and self._log.fault):
            return self._inbox.get()
        try:
            return self._inbox.get(timeout=_RETRY_SECONDS)
        except Empty:
            return self._log.flush

    def _ended(self, job: Job) -> None:
        self._metrics.record(job)
        if self._log:
            self._log.record(job)
        with self._lock:
            self._answers_held -= len(job.choices)
        job.send(None)
