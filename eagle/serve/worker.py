"""The loop of the decoding thread, and the queue through which the HTTP handlers reach it."""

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

_LOG_RETRY_SECONDS = 1.0

Task = Callable[[], object]


class Worker:
    """The owner of the engine. Only the thread that calls `run` ever touches the engine.

    The other methods may be called from any thread. They queue a task, which `run` carries out
    between two steps of the engine.
    """

    def __init__(
        self, engine: Engine, options: ServeOptions, metrics: Metrics, log: RequestLog | None
    ) -> None:
        self._relay = Relay(engine, on_end=self._finish_job)
        self._metrics = metrics
        self._log = log
        self._max_answers = options.batch_size + options.max_queue
        self._tasks = SimpleQueue[Task | None]()  # None tells `run` to return.

        self._lock = threading.Lock()  # This lock guards the two attributes below.
        self._answers_held = 0  # This counts the answers of all the jobs that have not ended.
        self.is_stopping = False

    def submit(self, job: Job) -> None:
        """Queue a job, or raise an `ApiError` if the server is stopping or has no room for it."""
        with self._lock:
            if self.is_stopping:
                raise ApiError(503, "the server is shutting down")
            if len(job.choices) > self._max_answers:
                raise ApiError(
                    400, f"this server holds {self._max_answers} answers at most", param="n"
                )
            if self._answers_held + len(job.choices) > self._max_answers:
                raise ApiError(
                    429, f"the queue is full, at {self._max_answers} answers; try again soon"
                )
            self._answers_held += len(job.choices)
            self._tasks.put(partial(self._relay.add, job))

    def cancel(self, job: Job) -> None:
        """Abort the job's unfinished answers. Nothing happens if the job has already ended."""
        self._tasks.put(partial(self._relay.abort, job))

    def stop(self, then: Task = lambda: None) -> None:
        """End every answer where it is, and refuse new ones. Call `then` once all have ended."""
        with self._lock:
            self.is_stopping = True
            self._tasks.put(self._relay.abort_all)
            self._tasks.put(then)

    def close(self) -> None:
        """End every answer, and then make `run` return."""
        self.stop()
        self._tasks.put(None)

    def run(self) -> None:
        """Carry out the queued tasks, and step the engine whenever none is waiting."""
        while True:
            if self._tasks.empty() and self._relay.engine.has_unfinished_requests:
                self._relay.step()
                continue
            task = self._wait_for_task()
            if task is None:
                return
            task()

    def _wait_for_task(self) -> Task | None:
        """Wait for the next task, and return it.

        While the request log cannot be written, this waits for at most `_LOG_RETRY_SECONDS`. If no
        task arrives by then, it returns a task that tries the write again.
        """
        if self._log is None or not self._log.fault:
            return self._tasks.get()
        try:
            return self._tasks.get(timeout=_LOG_RETRY_SECONDS)
        except Empty:
            return self._log.flush

    def _finish_job(self, job: Job) -> None:
        """Count and log a job whose answers have all ended, and only then tell its handler."""
        self._metrics.record(job)
        if self._log:
            self._log.record(job)
        with self._lock:
            self._answers_held -= len(job.choices)
        job.send(None)
