"""Train the cells of a sweep, and keep track of them in the sweep's folder.

Each cell is an ordinary `eagle train` in a process of its own. So a cell resumes as any run does,
and even a crash of one cannot stop the others. All that is known about a cell lies in files, which
lets several processes or machines work on one sweep:

    heads/CELL/         the head, which is finished once it has a config.json
    logs/CELL.log       the command, and everything that it printed
    logs/CELL.json      the options with which the cell was last started, and why it failed
"""

import hashlib
import json
import logging
import os
import shlex
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from eagle.errors import EagleError, import_extra, require, some_of
from eagle.train.stopping import catching_stop_signals
from eagle.train.sweeping.plan import TrainingCell, TrainingPlan
from eagle.utils.files import atomic, exclusive
from eagle.utils.option_files import as_flags, flat_values
from eagle.utils.ports import free_port
from eagle.utils.progress import stage
from eagle.utils.records import changed_keys, read_config

# A finished head is still the right one if only these options have changed. The data is compared
# by its contents, if it is a file.
_OPTIONS_WITHOUT_EFFECT = (
    "device",
    "feature_dir",
    "num_gpus_total",
    "recompute",
    "wandb",
    "wandb_project",
)
_MAX_WANDB_JOB_TYPE = 64
_SECONDS_BETWEEN_POLLS = 0.1
_BYTES_OF_LAST_LINES = 4096

_log = logging.getLogger(__name__)


class CellTrainer:
    """Trains the cells of one plan. Creating it checks the heads that the folder already holds."""

    def __init__(self, plan: TrainingPlan) -> None:
        self._plan = plan
        self._logs = plan.folder / "logs"
        for cell in plan.cells:
            if is_finished(cell):
                self._require_same_options(cell)
            elif cell.options.uses_deepspeed:
                require(_deepspeed_launcher().exists(), "DeepSpeed needs the `train` extra")
            if cell.options.wandb:
                import_extra("wandb", "train")

    def train(self, cells: Sequence[TrainingCell]) -> None:
        """Train those of `cells` that are not finished. A failure is logged and recorded."""
        unfinished = [cell for cell in cells if not is_finished(cell)]
        if unfinished and self._plan.distillation:
            self._distill(self._plan.distillation)
        for cell in unfinished:
            self._record(cell, failure=None)  # An earlier failure no longer counts.
        for cell in unfinished:
            self._train_cell(cell)

    def failure_of(self, cell: TrainingCell) -> str | None:
        """Return why a cell's last attempt failed, or None if it has not failed."""
        if is_finished(cell) or not self._record_file(cell).exists():
            return None
        return read_config(self._record_file(cell)).get("failure")

    def state_of(self, cell: TrainingCell) -> str:
        if is_finished(cell):
            return "finished"
        if self.failure_of(cell):
            return "failed"
        return "started" if self._log_file(cell).exists() else "not started"

    def _distill(self, values: dict[str, Any]) -> None:
        """Write the data, or finish it. If another process is doing so, wait for that instead."""
        done = self._logs / "distill.json"
        # The path of the output is left out, so that the sweep's folder can be moved.
        description = json.dumps(values | {"output": None, "device": None}, default=str)
        with exclusive(done, wait_for="the data"):
            if done.exists() and done.read_text(encoding="utf-8") == description:
                return
            command = [sys.executable, "-m", "eagle", "distill", *as_flags(values)]
            failure = _run(command, self._logs / "distill.log", "distilling the data", {})
            require(failure is None, f"[distill] failed: {failure}")
            with atomic(done) as scratch:
                scratch.write_text(description, encoding="utf-8")

    def _train_cell(self, cell: TrainingCell) -> None:
        # Another process may be training this cell, or one that a killed sweep has left behind.
        with exclusive(self._log_file(cell), wait_for=cell.name):
            _wait_for_earlier_training(cell)
            if is_finished(cell):
                return
            number = self._plan.cells.index(cell)
            description = f"training cell {number}, {cell.name}"
            _log.info("%s (its log is %s)", description, self._log_file(cell))
            failure = _run(
                _command(cell), self._log_file(cell), description, self._wandb_names(cell)
            )
            if failure:
                # A process that a killed sweep had only just started may have got in first.
                _wait_for_earlier_training(cell)
            if not is_finished(cell):
                failure = failure or f"it ended without a head; see {self._log_file(cell)}"
                self._record(cell, failure)
                _log.warning("cell %d, %s, failed: %s", number, cell.name, failure)

    def _wandb_names(self, cell: TrainingCell) -> dict[str, str]:
        """Return the variables that make wandb group the sweep's runs, and each variant's seeds."""
        return {
            "WANDB_RUN_GROUP": os.environ.get("WANDB_RUN_GROUP", self._plan.folder.resolve().name),
            "WANDB_JOB_TYPE": cell.variant[:_MAX_WANDB_JOB_TYPE],
            "WANDB_NAME": cell.name,
        }

    def _record(self, cell: TrainingCell, failure: str | None) -> None:
        record = {"options": self._options_that_matter(cell), "failure": failure}
        with atomic(self._record_file(cell)) as scratch:
            scratch.write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")

    def _require_same_options(self, cell: TrainingCell) -> None:
        """Refuse to report a finished head under other options than it was trained with."""
        advice = "choose another --output-dir, or delete that head and its answer files"
        record_file = self._record_file(cell)
        require(record_file.exists(), f"{cell.folder} holds a head from elsewhere; {advice}")
        stored = read_config(record_file).get("options", {})
        changed = changed_keys(stored, self._options_that_matter(cell))
        require(not changed, f"{cell.folder} was trained with another {some_of(changed)}; {advice}")

    def _options_that_matter(self, cell: TrainingCell) -> dict[str, Any]:
        options = flat_values(cell.options)
        for name in _OPTIONS_WITHOUT_EFFECT:
            del options[name]
        distillation = self._plan.distillation
        if distillation:
            options["data"] = json.dumps(
                distillation | {"output": None, "device": None}, default=str
            )
        for name in ("data", "test_data", "deepspeed_config"):
            if options[name] and os.path.isfile(options[name]):
                options[name] = _digest(Path(options[name]), os.stat(options[name]).st_mtime_ns)
        return dict(json.loads(json.dumps(options, default=str)))

    def _log_file(self, cell: TrainingCell) -> Path:
        return self._logs / f"{cell.name}.log"

    def _record_file(self, cell: TrainingCell) -> Path:
        return self._logs / f"{cell.name}.json"


def is_finished(cell: TrainingCell) -> bool:
    return (cell.folder / "config.json").exists()


def _wait_for_earlier_training(cell: TrainingCell) -> None:
    """Wait until no process holds the lock that `eagle train` takes on a cell's checkpoint."""
    work_dir = cell.folder / "training"
    if work_dir.is_dir():
        with exclusive(work_dir / "checkpoint.pt", wait_for=cell.name):
            pass


def _command(cell: TrainingCell) -> list[str]:
    flags = as_flags(cell.values)
    if not cell.options.uses_deepspeed:
        return [sys.executable, "-m", "eagle", "train", *flags]

    # Each launch gets a free port, because several cells may run on one machine.
    launch = [sys.executable, str(_deepspeed_launcher()), "--master_port", str(free_port())]
    # With --num_gpus, the launcher would ignore the GPUs that a scheduler such as Slurm assigned.
    num_ranks = cell.options.num_gpus_total
    if num_ranks and not os.environ.get("CUDA_VISIBLE_DEVICES"):
        launch += ["--num_gpus", str(num_ranks)]
    return [*launch, "--module", "eagle.train.main_deepspeed", *flags]


def _deepspeed_launcher() -> Path:
    return Path(sysconfig.get_path("scripts")) / "deepspeed"


def _run(command: list[str], log: Path, description: str, variables: dict[str, str]) -> str | None:
    """Run a command with its output appended to `log`. Return why it failed, or None if it did not.

    Ctrl-C and SIGTERM are passed on to the command, which saves its work before the sweep ends.
    """
    with log.open("a", encoding="utf-8") as output, catching_stop_signals() as stop_request:
        print(shlex.join(command), file=output, flush=True)
        environment = os.environ | variables
        with (
            subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=environment
            ) as process,
            stage(description),
        ):
            while process.poll() is None and not stop_request.has_arrived:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_SECONDS_BETWEEN_POLLS)
            if stop_request.has_arrived:
                process.terminate()
                process.wait()
                stop_request.end_run()

    if process.returncode == 0:
        return None
    return f"{_cause(process.returncode, log)} (see {log})"


def _cause(status: int, log: Path) -> str:
    """Describe a failure by its signal, or by the last line of its log that reports an error."""
    if status < 0:
        return f"it was killed by signal {-status}"
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _BYTES_OF_LAST_LINES))
        last_lines = file.read().decode(errors="replace").splitlines()
    errors = [line for line in last_lines if "error: " in line.lower()]
    return errors[-1].strip() if errors else f"it exited with status {status}"


@cache
def _digest(path: Path, modification_time: int) -> str:
    """Hash a file once for all the cells. `modification_time` is only part of the cache's key."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise EagleError(f"cannot read {path}: {error.strerror}") from None
