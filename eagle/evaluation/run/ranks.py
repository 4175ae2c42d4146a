"""Share jobs among the processes, or ranks, that torchrun starts.

The ranks exchange JSON through torch.distributed's key-value store, so no process group and no GPU
communication is needed. Every result goes to rank 0, which alone writes the output. Without
torchrun there is one rank, and the methods of `Ranks` simply do all the work in this process.
"""

import json
import os
import signal
import sys
import uuid
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from itertools import count
from typing import Any, TypeVar

import torch

from eagle.backends.devices import device_of_rank
from eagle.errors import EagleError
from eagle.utils.terminal import printable

Job = TypeVar("Job")
Result = TypeVar("Result")  # A result must be serializable as JSON.

_TIMEOUT = timedelta(days=7)  # torchrun notices a dead rank, so no short timeout is needed.
_MAX_PIECE_BYTES = 2**22  # The store refuses a message of over 8 MiB, so long ones go in pieces.
_STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT")
# This counter gives each call of `broadcast_from_rank_0` or `merge` its own keys in the store.
# Every rank makes the same calls in the same order, so all the ranks get the same number for a
# call.
_exchange_numbers = count()


class Ranks:
    """Shares work among the ranks. This process is number `rank`, and there are `count` in all."""

    def __init__(self) -> None:
        self.rank = 0
        self.count = 1
        if was_launched():
            distributed: Any = torch.distributed
            store, self.rank, self.count = next(distributed.rendezvous("env://", timeout=_TIMEOUT))
            # The store keeps its keys when the launcher restarts the ranks. So each attempt uses a
            # different key prefix.
            attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
            self._store = distributed.PrefixStore(f"eagle/{attempt}", store)

    def device(self, asked: str) -> str:
        """Return this rank's value of --device. Each rank gets its own GPU, unless one is named."""
        if self.count == 1:
            return asked
        return device_of_rank(asked, int(os.environ.get("LOCAL_RANK", "0")))

    def broadcast_from_rank_0(self, decide: Callable[[], Result]) -> Result:
        """Call `decide` on rank 0 only, and return its result on every rank."""
        if self.count == 1:
            return decide()

        key = f"agreed/{next(_exchange_numbers)}"
        if self.rank == 0:
            self._send(key, decide())
        result = self._receive(key)

        # Rank 0 may host the store, so it must not exit before every rank has read the result.
        self._store.set(f"{key}/seen/{self.rank}", "")
        if self.rank == 0:
            self._store.wait([f"{key}/seen/{rank}" for rank in range(self.count)])
        return result

    def map(self, work: Callable[[Job], Result], jobs: Sequence[Job]) -> Iterator[Result]:
        """Do this rank's share of the jobs. On rank 0, yield the results of all jobs in order."""
        jobs_of_this_rank = jobs[self.rank :: self.count]
        return self.merge(map(work, jobs_of_this_rank))

    def merge(self, results: Iterator[Result]) -> Iterator[Result]:
        """Send this rank's results to rank 0. On rank 0, yield all the ranks' results in order.

        Job n must have gone to rank `n % count`. Rank 0 has jobs too. After each of its own jobs,
        it yields the results that have already arrived, without waiting for the others.
        """
        if self.count == 1:
            yield from results
            return

        prefix = f"result/{next(_exchange_numbers)}"
        next_to_send = self.rank
        next_to_yield = 0
        # Each result travels in a list of one item. An empty list signals that the sender has no
        # more results.
        for result in results:
            self._send(f"{prefix}/{next_to_send}", [result])
            next_to_send += self.count
            if self.rank == 0:
                for arrived in self._collect(prefix, next_to_yield, wait=False):
                    yield arrived
                    next_to_yield += 1

        self._send(f"{prefix}/{next_to_send}", [])
        if self.rank == 0:
            yield from self._collect(prefix, next_to_yield, wait=True)
        self.broadcast_from_rank_0(lambda: None)  # No rank goes on until rank 0 has every result.

    def _collect(self, prefix: str, first_job: int, *, wait: bool) -> Iterator[Any]:
        """Yield the results from `first_job` on. Without `wait`, stop at the first missing one."""
        for job in count(first_job):
            key = f"{prefix}/{job}"
            if not wait and not self._store.check([key]):
                return
            message = self._receive(key)
            # A result arrives in a list of one item. An empty list marks the end of the jobs.
            if not message:
                return
            # `_send` stored the JSON under `key/text`. `key` itself is only an empty flag.
            self._store.delete_key(f"{key}/text")
            yield message[0]

    def _send(self, key: str, value: object) -> None:
        """Store a value under `key/text`, and then set `key` to show that the value is complete."""
        text = json.dumps(value)
        for start in range(0, len(text), _MAX_PIECE_BYTES):
            self._store.append(f"{key}/text", text[start : start + _MAX_PIECE_BYTES])
        self._store.set(key, "")

    def _receive(self, key: str) -> Any:
        """Wait until `_send` has stored a complete value for `key`, and return that value."""
        # `key` is an empty flag, which `_send` sets only after it has written all of `key/text`.
        self._store.wait([key])
        return json.loads(self._store.get(f"{key}/text"))


def was_launched() -> bool:
    """Say whether this process is a rank that torchrun, or `launch`, has started."""
    return "TORCHELASTIC_RUN_ID" in os.environ


def launch(processes: int, main: Callable[..., object], *arguments: object) -> Any:
    """Run `main` in several processes, as `torchrun --standalone` would. Return rank 0's result."""
    from torch.distributed.elastic.multiprocessing import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=processes,
        run_id=uuid.uuid4().hex,
        rdzv_backend="c10d",
        rdzv_endpoint="127.0.0.1:0",
        local_addr="127.0.0.1",
        max_restarts=0,
    )
    # The ranks divide the cores among them, because ranks that compete for cores are very slow.
    threads = max(1, torch.get_num_threads() // processes)
    original_handlers = {
        stop_signal: signal.getsignal(stop_signal)
        for stop_signal in signal.Signals
        if stop_signal.name in _STOP_SIGNALS
    }
    try:
        results_by_rank = elastic_launch(config, _start_rank)(threads, main, *arguments)
        return results_by_rank[0]
    except SignalException:
        raise KeyboardInterrupt from None
    except ChildFailedError as error:
        failed_rank, _ = error.get_first_failure()
        raise EagleError(
            f"rank {failed_rank} failed (see above); what was written is kept"
        ) from None
    finally:
        # The launcher leaves its own signal handlers installed.
        for stop_signal, handler in original_handlers.items():
            signal.signal(stop_signal, handler)


def _start_rank(threads: int, main: Callable[..., object], *arguments: object) -> object:
    """Run `main` in a newly started process. A user's mistake is printed without a traceback."""
    torch.set_num_threads(threads)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # The launcher already reports an interrupt.
    try:
        return main(*arguments)
    except (EagleError, OSError) as error:
        print(printable(f"error: {error}"), file=sys.stderr)
        sys.exit(2)
