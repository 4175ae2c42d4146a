"""Share jobs among the processes that torchrun starts. Only rank 0 touches the output."""

import json
import os
import signal
import sys
import uuid
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from itertools import chain, count
from typing import Any, TypeVar

import torch

from eagle.errors import EagleError
from eagle.utils.terminal import printable

Job = TypeVar("Job")
Result = TypeVar("Result")  # It must be serializable as JSON.

_PATIENCE = timedelta(days=7)  # torchrun notices a dead rank, so no short timeout is needed.
_PIECE = 2**22  # The store refuses a message of over 8 MiB.
_keys = count()  # Every rank takes these keys in the same order.


class Ranks:
    def __init__(self) -> None:
        self.rank, self.count = 0, 1
        if was_launched():
            distributed: Any = torch.distributed
            store, self.rank, self.count = next(distributed.rendezvous("env://", timeout=_PATIENCE))
            attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
            self._store = distributed.PrefixStore(f"eagle/{attempt}", store)

    def device(self, asked: str) -> str:
        """Give each rank its own GPU, unless --device names one by its number."""
        on_gpus = asked == "cuda" or (asked == "auto" and torch.cuda.is_available())
        return f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus and self.count > 1 else asked

    def agree(self, decide: Callable[[], Result]) -> Result:
        """Run `decide` on rank 0, and return its result on every rank."""
        if self.count == 1:
            return decide()
        key = f"agreed/{next(_keys)}"
        if self.rank == 0:
            self._send(key, decide())
        result = self._receive(key)
        self._store.set(f"{key}/seen/{self.rank}", "")
        if self.rank == 0:  # Rank 0 may host the store, so it must not exit first.
            self._store.wait([f"{key}/seen/{rank}" for rank in range(self.count)])
        return result

    def map(self, work: Callable[[Job], Result], jobs: Sequence[Job]) -> Iterator[Result]:
        """Each rank does its share of the jobs. Rank 0 yields all the results, in order."""
        return self.merge(map(work, jobs[self.rank :: self.count]))

    def merge(self, results: Iterator[Result]) -> Iterator[Result]:
        """Rank 0 yields a result of each rank in turn. The jobs must have been dealt out so."""
        if self.count == 1:
            yield from results
            return
        batch = next(_keys)
        # A result travels in a list, and an empty list says that a rank has no more.
        messages = chain(([result] for result in results), [[]])
        merged = 0
        for turn, message in enumerate(messages):
            self._send(f"result/{batch}/{turn * self.count + self.rank}", message)
            while self.rank == 0:
                key = f"result/{batch}/{merged}"
                if message and not self._store.check([key]):
                    break
                if not (received := self._receive(key)):
                    break
                self._store.delete_key(f"{key}/text")
                yield received[0]
                merged += 1
        self.agree(lambda: None)

    def _send(self, key: str, value: object) -> None:
        text = json.dumps(value)
        for start in range(0, len(text), _PIECE):
            self._store.append(f"{key}/text", text[start : start + _PIECE])
        self._store.set(key, "")

    def _receive(self, key: str) -> Any:
        self._store.wait([key])
        return json.loads(self._store.get(f"{key}/text"))


def was_launched() -> bool:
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
    threads = max(1, torch.get_num_threads() // processes)  # Ranks that share cores are very slow.
    stops = [each for each in signal.Signals if each.name[3:] in ("INT", "TERM", "HUP", "QUIT")]
    handlers = [signal.getsignal(each) for each in stops]
    try:
        return elastic_launch(config, _start_rank)(threads, main, *arguments)[0]
    except SignalException:
        raise KeyboardInterrupt from None
    except ChildFailedError as error:
        raise EagleError(
            f"rank {error.get_first_failure()[0]} failed (see above); what was written is kept"
        ) from None
    finally:
        for each, handler in zip(stops, handlers, strict=True):
            signal.signal(each, handler)  # The launcher leaves its own handlers installed.


def _start_rank(threads: int, main: Callable[..., object], *arguments: object) -> object:
    torch.set_num_threads(threads)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # The launcher already reports an interrupt.
    try:
        return main(*arguments)
    except (EagleError, OSError) as error:
        print(printable(f"error: {error}"), file=sys.stderr)
        sys.exit(2)
