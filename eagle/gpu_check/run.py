"""Run the parts of the check, and write down what passed, what failed and what was skipped.

Each part has a process of its own. So a crashed GPU or a stall costs only that part.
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

import torch
import transformers

from eagle.errors import first_line, require, some_of
from eagle.gpu_check.parts import PARTS, Check
from eagle.models.devices import find_device
from eagle.utils.files import atomic
from eagle.version import __version__

FORMAT_VERSION = 1
PART_SECONDS = 470.0  # With its start, a part then ends within eight minutes.
START_METHOD = "spawn"  # CUDA does not survive a fork.
Result = dict[str, Any]


def run_gpu_check(device_name: str, report_file: Path, parts: Sequence[str] = ()) -> bool:
    """Return whether nothing failed. A missed speed target is reported, but is not a failure."""
    unknown = set(parts) - PARTS.keys()
    require(not unknown, f"--part {some_of(unknown)} is not one of {', '.join(PARTS)}")
    require(not report_file.exists(), f"{report_file} exists; give another --report-file")
    device, checks = find_device(device_name), list[Result]()
    report = {
        "format_version": FORMAT_VERSION,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "versions": {
            "eagle-tree": __version__,
            "torch": str(torch.__version__),
            "transformers": transformers.__version__,
            "python": platform.python_version(),
        },
        "checks": checks,
    }
    for part in parts or PARTS:
        for result in _results_of(part, device_name):
            checks.append({"part": part, **result})
            shown = {key: value for key, value in result.items() if key not in _NOT_SHOWN}
            figures = ", ".join(f"{key} {value}" for key, value in shown.items())
            print(
                f"{result['status']:8}{part}: {result['name']} ({result['seconds']} s): {figures}",
                flush=True,
            )
            with atomic(report_file) as scratch:
                scratch.write_text(json.dumps(report, indent=2) + "\n")
    return all(each["status"] != "failed" for each in checks)


_NOT_SHOWN = ("name", "status", "seconds", "kernels")


def _results_of(part: str, device: str) -> Iterator[Result]:
    context: Any = multiprocessing.get_context(START_METHOD)
    ours, theirs = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as folder:
        process = context.Process(target=_run_part, args=(part, device, Path(folder), theirs))
        process.start()
        theirs.close()
        started, running = time.monotonic(), "its start"
        cause = f"it had not ended after {PART_SECONDS:g} s"
        try:
            while ours.poll(max(0, started + PART_SECONDS - time.monotonic())):
                if (message := ours.recv()) is None:
                    return
                if isinstance(message, str):
                    running = message
                else:
                    yield message
        except EOFError:
            cause = "its process died"
        finally:
            _kill_with_children(process)
        seconds = round(time.monotonic() - started, 1)
        yield {"name": running, "status": "failed", "seconds": seconds, "reason": cause}


def _run_part(part: str, device: str, work: Path, pipe: Connection) -> None:
    """Send each check's name and then its result, and None at the end."""
    transformers.logging.disable_progress_bar()
    if (index := torch.device(device).index) is not None:
        torch.cuda.set_device(index)
    for check in PARTS[part](device, work):
        pipe.send(check.name)
        pipe.send(_result_of(check))
    pipe.send(None)


def _result_of(check: Check) -> Result:
    started, missing = time.perf_counter(), [n for n in check.packages if not find_spec(n)]
    lacking = f"it needs {', '.join(missing)}" if missing else check.lacking
    try:
        status, found = ("skipped", {"reason": lacking}) if lacking else ("passed", check.run())
    except Exception as error:  # The remaining checks still run.
        status, found = "failed", {"reason": f"{type(error).__name__}: {first_line(error)}"}
    seconds = round(time.perf_counter() - started, 1)
    return {"name": check.name, "status": status, "seconds": seconds, **found}


def _kill_with_children(process: Any) -> None:
    """A part may have started a server or DeepSpeed's ranks."""
    if find_spec("psutil"):
        import psutil

        with suppress(psutil.Error):
            for child in psutil.Process(process.pid).children(recursive=True):
                child.kill()
    process.kill()
    process.join()
