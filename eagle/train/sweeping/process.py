"""Run one step of a sweep in a process of its own, and find out why it failed."""

import logging
import os
import shlex
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

import psutil

from eagle.errors import EagleError
from eagle.train.stopping import catching_stop_signals
from eagle.utils.progress import stage

_SECONDS_BETWEEN_POLLS = 0.1
_BYTES_OF_LAST_LINES = 8192


@contextmanager
def locked_log(path: Path, wait_for: str) -> Iterator[TextIO]:
    """Open a log for appending, after waiting until no other process is writing to it.

    The lock belongs to the open file, which a command inherits as its output. So even if the sweep
    is killed, the lock lasts as long as any process that the sweep has started.
    """
    import fcntl  # Windows lacks this module, and a sweep that only decodes must run there.

    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", encoding="utf-8") as log:
        try:
            fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            logging.getLogger(__name__).info("waiting for another process to finish %s", wait_for)
            fcntl.flock(log, fcntl.LOCK_EX)
        yield log


def run_logged(
    command: list[str],
    log: TextIO,
    description: str,
    variables: dict[str, str],
) -> None:
    """Run a command with its output appended to `log`, and raise an error if it fails.

    `variables` are added to its environment. Ctrl-C and SIGTERM are passed on to the command, which
    saves its work before the sweep ends.
    """
    print(shlex.join(command), file=log, flush=True)
    start_of_output = log.tell()
    with (
        catching_stop_signals() as stop_request,
        subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=os.environ | variables
        ) as process,
        stage(description),
    ):
        while process.poll() is None and not stop_request.has_arrived:
            with suppress(subprocess.TimeoutExpired):
                process.wait(_SECONDS_BETWEEN_POLLS)
        if stop_request.has_arrived:
            _ask_to_stop(process.pid)
            process.wait()
            stop_request.end_run()

    if process.returncode != 0:
        cause = _cause(process.returncode, Path(log.name), start_of_output)
        raise EagleError(f"{cause} (see {log.name})")


def _ask_to_stop(pid: int) -> None:
    """Send SIGTERM to the process that will end a command's work in good order.

    DeepSpeed's launcher would die at once, and leave the ranks running. Its child does pass the
    signal on to them, and the launcher then ends with that child.
    """
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        children = process.children()
        launchers = [child for child in children if "deepspeed.launcher.launch" in child.cmdline()]
        for recipient in launchers or [process]:
            recipient.terminate()


def _cause(status: int, log: Path, start_of_output: int) -> str:
    """Describe a failure by its signal, or by the last line of its output that reports an error."""
    if status < 0:
        return f"it was killed by signal {-status}"
    with log.open("rb") as file:
        file.seek(max(start_of_output, log.stat().st_size - _BYTES_OF_LAST_LINES))
        last_lines = file.read().decode(errors="replace").splitlines()
    errors = [line for line in last_lines if "error: " in line.lower()]
    return errors[-1].strip() if errors else f"it exited with status {status}"
