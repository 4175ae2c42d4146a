"""Run the parts of the check, and write down what passed, what failed and what was skipped.

Each part runs in a separate process, so a crashed GPU or a stall costs only that part. The
process reports through a pipe. It sends a check's name before it starts that check, then the
check's result, and None when the part is done. If the process dies, the last name that it sent
tells which check was running.
"""

import json
import multiprocessing
import platform
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.util import find_spec
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers

from eagle.backends.devices import find_device, hardware_of
from eagle.errors import first_line, require, some_of
from eagle.gpu_check.parts import PARTS, Check
from eagle.utils.files import atomic
from eagle.version import __version__

FORMAT_VERSION = 1
# A part that is still running after this many seconds is killed, and counts as failed. So no part
# takes more than eight minutes, including the time to start its process.
PART_SECONDS = 470.0
START_METHOD = "spawn"  # CUDA does not survive a fork.

Result = dict[str, Any]
"""A check's `name`, `status` and `seconds`, with its figures or the `reason` why it has none."""

# These keys of a result are not printed among its figures. The first three are in the line's title,
# and "kernels" is too long.
_UNLISTED_KEYS = ("name", "status", "seconds", "kernels")


def run_gpu_check(device_name: str, report_file: Path, parts: Sequence[str] = ()) -> bool:
    """Run the named `parts`, or else all of them, and return whether no check failed.

    The report is rewritten after every check, so it survives an interruption. A missed speed
    target is reported, but is not a failure.
    """
    unknown = set(parts) - PARTS.keys()
    require(not unknown, f"--part {some_of(unknown)} is not one of {', '.join(PARTS)}")
    require(not report_file.exists(), f"{report_file} exists; give another --report-file")
    if not parts:
        parts = list(PARTS)

    header = _report_header(find_device(device_name))
    results = []
    for part in parts:
        for result in _run_in_own_process(part, device_name):
            results.append({"part": part, **result})
            _print_result(part, result)
            with atomic(report_file) as scratch:
                scratch.write_text(json.dumps(header | {"checks": results}, indent=2) + "\n")
    return all(result["status"] != "failed" for result in results)


def _report_header(device: torch.device) -> dict[str, Any]:
    """Return the part of the report that says what the checks ran on."""
    return {
        "format_version": FORMAT_VERSION,
        "device": hardware_of(device).gpu_name or "cpu",
        "versions": {
            "eagle-tree": __version__,
            "torch": str(torch.__version__),
            "transformers": transformers.__version__,
            "python": platform.python_version(),
        },
    }


def _print_result(part: str, result: Result) -> None:
    figures = [f"{key} {value}" for key, value in result.items() if key not in _UNLISTED_KEYS]
    title = f"{result['status']:8}{part}: {result['name']} ({result['seconds']} s)"
    print(f"{title}: {', '.join(figures)}", flush=True)


def _run_in_own_process(part: str, device: str) -> Iterator[Result]:
    """Yield a part's results as they come. If its process dies or stalls, end with a failure."""
    context: Any = multiprocessing.get_context(START_METHOD)
    receiver, sender = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as folder:
        process = context.Process(target=_run_part, args=(part, device, Path(folder), sender))
        process.start()
        sender.close()  # With our copy closed, `recv` raises EOFError as soon as the child dies.

        started = time.monotonic()
        deadline = started + PART_SECONDS
        current_check = "its start"
        try:
            while receiver.poll(max(0, deadline - time.monotonic())):
                message = receiver.recv()
                if message is None:
                    return
                if isinstance(message, str):
                    current_check = message
                else:
                    yield message
            reason = f"it had not ended after {PART_SECONDS:g} s"
        except EOFError:
            reason = "its process died"
        finally:
            _kill_with_children(process)

        seconds = round(time.monotonic() - started, 1)
        yield {"name": current_check, "status": "failed", "seconds": seconds, "reason": reason}


def _run_part(part: str, device: str, work: Path, pipe: Connection) -> None:
    """Run a part's checks in the child process, with `work` as their scratch folder."""
    transformers.logging.disable_progress_bar()
    hardware_of(torch.device(device)).make_current()

    make_checks = PARTS[part]
    for check in make_checks(device, work):
        pipe.send(check.name)
        pipe.send(_run_check(check))
    pipe.send(None)


def _run_check(check: Check) -> Result:
    """Run one check, unless it must be skipped. An exception gives a failed result."""
    started = time.perf_counter()
    skip_reason = check.skip_reason
    missing_packages = [name for name in check.packages if not find_spec(name)]
    if missing_packages:
        skip_reason = f"it needs {', '.join(missing_packages)}"

    if skip_reason:
        status = "skipped"
        details = {"reason": skip_reason}
    else:
        try:
            details = check.run()
            status = "passed"
        except Exception as error:  # Whatever went wrong, the remaining checks must still run.
            status = "failed"
            details = {"reason": f"{type(error).__name__}: {first_line(error)}"}

    seconds = round(time.perf_counter() - started, 1)
    return {"name": check.name, "status": status, "seconds": seconds, **details}


def _kill_with_children(process: Any) -> None:
    """End a part's process, and any server or DeepSpeed ranks that it has started."""
    with suppress(psutil.Error):
        for child in psutil.Process(process.pid).children(recursive=True):
            child.kill()
    process.kill()
    process.join()
