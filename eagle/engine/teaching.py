"""Give finished answers to the learners, which train drafters, and decide when they may train.

An engine that works through a list of questions learns between two answers. One that writes an RL
step's rollouts learns when the whole batch has ended. An engine that waits for people, such as a
server's, learns on a second thread whenever it has no request. That thread must pass a gate before
each of torch's operators, and an arriving request closes the gate. So a request waits for one
operator at most.

The thread keeps the process's normal priority. At a lower priority, the thread would get no time at
all on a machine where anything else runs.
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

When = Literal["never", "between_answers", "between_batches", "while_idle"]


class Teaching:
    """Drives an engine's learners. `when` says at which moments they may learn."""

    def __init__(self, learners: Sequence[Learner], when: When) -> None:
        self._learners = [] if when == "never" else learners
        self._when = when
        self.reads_features = any(learner.reads_features for learner in self._learners)
        self._gate = _Gate()
        self._thread = threading.Thread()

    def pause(self) -> None:
        """Stop the learning thread at its next operator, because a request has arrived."""
        self._gate.is_open.clear()

    def after_step(self, ended: Sequence[Generation], *, is_idle: bool) -> None:
        """Give the learners the `ended` answers, and let them learn now if `when` allows it."""
        start_time = time.perf_counter()
        finished = [answer for answer in ended if answer.stop_reason != "abort" and answer.tokens]
        for learner in self._learners:
            for answer in finished:
                if answer.request.speculates:
                    learner.add(answer)
        if self.reads_features:
            # The features are large, and were attached to the answers only for the learners.
            for answer in ended:
                answer.features = None

        is_between_batches = self._when == "between_batches" and is_idle
        may_learn_now = self._when == "between_answers" or is_between_batches
        if may_learn_now and self._learners and finished:
            self._learn()
            finished[-1].learning_time = time.perf_counter() - start_time
        elif self._when == "while_idle" and is_idle:
            self._resume_in_background()

    def wait(self) -> None:
        """Wait until the learning thread has finished. Call this only while the engine is idle."""
        if self._thread.is_alive():
            self._thread.join()

    def close(self) -> None:
        """Stop the learning thread and abandon its update. Earlier updates are already saved."""
        self._gate.is_shut_down = True
        self._gate.is_open.set()  # This wakes a waiting thread, which then sees the shutdown.
        self.wait()

    def _resume_in_background(self) -> None:
        self._gate.is_open.set()
        if not self._thread.is_alive() and any(learner.is_due for learner in self._learners):
            self._thread = threading.Thread(target=self._learn_behind_gate, daemon=True)
            self._thread.start()

    def _learn(self) -> None:
        """Run every update that is due. A failure only logs a warning, so that decoding goes on."""
        for learner in self._learners:
            try:
                with torch.inference_mode(False), torch.enable_grad():
                    while learner.is_due:
                        learner.learn()
            except (OSError, RuntimeError, MemoryError, ValueError) as error:
                message = "an update of the drafter was given up (%s)"
                logging.getLogger(__name__).warning(message, cause_of(error))

    def _learn_behind_gate(self) -> None:
        # Python crashes if it exits while a thread is inside torch, so stop this thread first.
        atexit.register(self.close)
        try:
            with self._gate:
                self._learn()
        finally:
            atexit.unregister(self.close)


class _Gate(TorchDispatchMode):
    """Within this context, a thread waits before each torch operator until `is_open` is set."""

    def __init__(self) -> None:
        super().__init__()
        self.is_open = threading.Event()
        self.is_shut_down = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.is_open.wait()
        if self.is_shut_down:
            raise SystemExit  # Outside the main thread, this ends only the thread that raises it.
        return func(*args, **(kwargs or {}))
