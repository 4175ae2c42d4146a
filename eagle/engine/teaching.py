"""Give an engine's finished answers to its learners, and find them time to learn.

An engine that answers a list of questions learns between two answers. One that waits for people
learns on a second thread while it has no request. That thread passes a gate before each of torch's
operators, and an arriving request closes the gate. The thread keeps the process's own priority,
because at a lower one it would get no time on a machine where anything else runs.
"""

import atexit
import logging
import threading
import time
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from eagle.core.learning import Learner
from eagle.core.records import Generation
from eagle.errors import cause_of

When = Literal["never", "between_answers", "while_idle"]


class Teaching:
    def __init__(self, learners: Sequence[Learner], when: When) -> None:
        self._learners = [] if when == "never" else learners
        self._when = when
        self.reads_features = any(each.reads_features for each in self._learners)
        self._gate = _Gate()
        self._thread = threading.Thread()

    def pause(self) -> None:
        """A request has arrived."""
        self._gate.is_open.clear()

    def after_step(self, ended: Sequence[Generation], *, is_idle: bool) -> None:
        started = time.perf_counter()
        finished = [each for each in ended if each.stop_reason != "abort" and each.tokens]
        for learner in self._learners:
            for answer in finished:
                if answer.request.speculates:
                    learner.add(answer)
        for answer in ended if self.reads_features else ():
            answer.features = None
        if self._when == "between_answers" and self._learners and finished:
            self._learn()
            finished[-1].learning_time = time.perf_counter() - started
        elif self._when == "while_idle" and is_idle:
            self._gate.is_open.set()
            if not self._thread.is_alive() and any(each.is_due for each in self._learners):
                self._thread = threading.Thread(target=self._learn_while_open, daemon=True)
                self._thread.start()

    def wait(self) -> None:
        """Return once the work that is due has been done. The engine must be idle."""
        if self._thread.is_alive():
            self._thread.join()

    def close(self) -> None:
        """Give up the work in progress. What has been proven is already saved."""
        self._gate.has_closed = True
        self._gate.is_open.set()
        self.wait()

    def _learn(self) -> None:
        """A learner that fails leaves its drafter as it is, and never costs an answer."""
        for learner in self._learners:
            try:
                with torch.inference_mode(False), torch.enable_grad():
                    while learner.is_due:
                        learner.learn()
            except (OSError, RuntimeError, MemoryError, ValueError) as error:
                message = "an update of the drafter was given up (%s)"
                logging.getLogger(__name__).warning(message, cause_of(error))

    def _learn_while_open(self) -> None:
        atexit.register(self.close)  # Python must not end while torch computes.
        try:
            with self._gate:
                self._learn()
        finally:
            atexit.unregister(self.close)


class _Gate(TorchDispatchMode):
    """Its thread waits before each operator, for as long as the engine has work."""

    def __init__(self) -> None:
        super().__init__()
        self.is_open = threading.Event()
        self.has_closed = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.is_open.wait()
        if self.has_closed:
            raise SystemExit  # This ends only the thread.
        return func(*args, **(kwargs or {}))
