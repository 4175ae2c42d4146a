"""Train the cells of a sweep, and keep track of them in the sweep's folder.

Each cell is an ordinary `eagle train` in a process of its own. So a cell resumes as any run does,
and even a crash of one cannot stop the others. All that is known about a cell lies in files, which
lets several processes or machines work on one sweep:

    heads/CELL/         the head, which is finished once it has a config.json
    logs/CELL.log       the command and all that it printed, which is locked while it runs
    logs/CELL.json      the options with which the cell was last started
    logs/CELL.failure   the reason why its last attempt failed
    logs/VARIANT.steps  the number of steps that fills a variant's `minutes`
"""

import json
import logging
import math
import os
import shutil
import statistics
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

from eagle.errors import EagleError, import_extra, require, some_of
from eagle.train.sweeping.plan import TrainingCell, TrainingPlan, Values
from eagle.train.sweeping.process import locked_log, run_logged
from eagle.train.sweeping.records import describe_cell, describe_options
from eagle.utils.files import atomic, exclusive
from eagle.utils.option_files import as_flags
from eagle.utils.ports import free_port
from eagle.utils.records import changed_keys, read_config

_TIMED_STEPS = 6
_EVALUATIONS_OF_A_TIMED_RUN = 4
_MAX_WANDB_JOB_TYPE = 64

_log = logging.getLogger(__name__)


class CellTrainer:
    """Trains the cells of one plan. Creating it checks the heads that the folder already holds."""

    def __init__(self, plan: TrainingPlan) -> None:
        self._plan = plan
        self._logs = plan.folder / "logs"
        self.check_stored_heads()
        stored_heads = {config.parent.name for config in plan.folder.glob("heads/*/config.json")}
        if other_heads := stored_heads - {cell.name for cell in plan.cells}:
            message = "%s also holds heads that no cell has now, which are left out: %s"
            _log.warning(message, plan.folder, some_of(other_heads))
        for cell in plan.cells:
            if cell.options.uses_deepspeed and not is_finished(cell):
                require(_deepspeed_launcher().exists(), "DeepSpeed needs the `train` extra")
            if cell.options.wandb:
                import_extra("wandb", "train")

    def check_stored_heads(self) -> None:
        """Refuse a folder whose heads were trained under other options than the plan has now."""
        for cell in self._plan.cells:
            self._require_same_options(cell)

    def train(self, cells: Sequence[TrainingCell]) -> None:
        """Train those of `cells` that are not finished. A failure is logged and recorded."""
        unfinished = [cell for cell in cells if not is_finished(cell)]
        if unfinished and self._plan.distillation:
            self._distill(self._plan.distillation)
        for cell in unfinished:  # Other processes must not take these cells for failed any more.
            self._file_of(cell, "failure").unlink(missing_ok=True)
        for cell in unfinished:
            self._train_cell(cell)

    def failure_of(self, cell: TrainingCell) -> str | None:
        """Return why a cell's last attempt failed, or None if it has not failed."""
        file = self._file_of(cell, "failure")
        return file.read_text(encoding="utf-8") if file.exists() and not is_finished(cell) else None

    def state_of(self, cell: TrainingCell) -> str:
        if is_finished(cell):
            return "finished"
        if self.failure_of(cell):
            return "failed"
        return "started" if self._file_of(cell, "log").exists() else "not started"

    def _distill(self, values: Values) -> None:
        """Write the data, or finish it. If another process is doing so, wait for that instead."""
        record = self._logs / "distill.json"
        description = describe_options(values)
        with locked_log(self._logs / "distill.log", wait_for="the data") as log:
            is_written = record.exists() and values["output"].exists()
            if is_written and read_config(record) == description:
                return
            command = [sys.executable, "-m", "eagle", "distill", *as_flags(values)]
            run_logged(command, log, "distilling the data", {})
            _write_json(record, description)

    def _train_cell(self, cell: TrainingCell) -> None:
        number = self._plan.cells.index(cell)
        # Another process may be training this cell, or one that a killed sweep has left behind.
        with locked_log(self._file_of(cell, "log"), wait_for=cell.name) as log:
            self._require_same_options(cell)
            if is_finished(cell):
                return
            _write_json(self._file_of(cell, "json"), self._describe(cell))

            description = f"training cell {number}, {cell.name}"
            _log.info("%s (its log is %s)", description, log.name)
            try:
                command = _command(cell, cell.values | self._steps_for_minutes(cell, log))
                run_logged(command, log, description, self._wandb_names(cell))
                require(is_finished(cell), f"it ended without a head (see {log.name})")
            except EagleError as failure:
                _write_text(self._file_of(cell, "failure"), str(failure))
                _log.warning("cell %d, %s, failed: %s", number, cell.name, failure)

    def _steps_for_minutes(self, cell: TrainingCell, log: TextIO) -> dict[str, int]:
        """Return the options that make a cell train for its `minutes`, if it has any.

        A variant is timed once. Its seeds, and any resumed run, then all take the same steps.
        """
        if cell.minutes is None:
            return {}
        file = self._logs / f"{cell.variant_file_name}.steps"
        timed_options = self._describe(cell) | {"seed": None}
        with exclusive(file, wait_for=f"timing {cell.variant}"):
            if not file.exists() or changed_keys(read_config(file)["options"], timed_options):
                steps = max(1, round(60 * cell.minutes / self._seconds_per_step(cell, log)))
                _write_json(file, {"steps": steps, "options": timed_options})
            steps = read_config(file)["steps"]
        save_every = cell.values.get("save_every", math.ceil(steps / _EVALUATIONS_OF_A_TIMED_RUN))
        return {"max_steps": steps, "save_every": save_every}

    def _seconds_per_step(self, cell: TrainingCell, log: TextIO) -> float:
        """Train a head like the cell's for a few steps, time them, and throw the head away."""
        folder = self._file_of(cell, "timing")
        shutil.rmtree(folder, ignore_errors=True)
        trial = {"output_dir": folder, "max_steps": _TIMED_STEPS, "eval_prompts": 0, "wandb": False}
        run_logged(_command(cell, cell.values | trial), log, f"timing {cell.variant}", {})

        lines = (folder / "training" / "metrics.jsonl").read_text(encoding="utf-8").splitlines()
        shutil.rmtree(folder)
        # The first step is slow, because it warms up.
        return statistics.fmean(json.loads(line)["seconds"] for line in lines[1:])

    def _wandb_names(self, cell: TrainingCell) -> dict[str, str]:
        """Return the variables that make wandb group the sweep's runs, and each variant's seeds."""
        return {
            "WANDB_RUN_GROUP": os.environ.get("WANDB_RUN_GROUP", self._plan.folder.resolve().name),
            "WANDB_JOB_TYPE": cell.variant[:_MAX_WANDB_JOB_TYPE],
            "WANDB_NAME": cell.name,
        }

    def _require_same_options(self, cell: TrainingCell) -> None:
        """Refuse to report or to resume a head under other options than it was trained with."""
        has_checkpoint = (cell.folder / "training" / "checkpoint.pt").exists()
        if not is_finished(cell) and not has_checkpoint:
            return
        advice = "choose another --output-dir, or delete that head and its answer files"
        record = self._file_of(cell, "json")
        require(record.exists(), f"{cell.folder} holds a head from elsewhere; {advice}")
        changed = changed_keys(read_config(record), self._describe(cell))
        require(
            not changed, f"{some_of(changed)} changed after {cell.folder} was trained; {advice}"
        )

    def _describe(self, cell: TrainingCell) -> Values:
        return describe_cell(cell, self._plan.distillation)

    def _file_of(self, cell: TrainingCell, suffix: str) -> Path:
        return self._logs / f"{cell.name}.{suffix}"


def is_finished(cell: TrainingCell) -> bool:
    return (cell.folder / "config.json").exists()


def _write_json(path: Path, value: object) -> None:
    _write_text(path, json.dumps(value, indent=2) + "\n")


def _write_text(path: Path, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def _command(cell: TrainingCell, values: Values) -> list[str]:
    """Return the command that trains with `values`, on the ranks that `cell` asks for."""
    flags = as_flags(values)
    if not cell.options.uses_deepspeed:
        return [sys.executable, "-m", "eagle", "train", *flags]

    # Each launch gets a free port, because several cells may run on one machine.
    launch = [sys.executable, str(_deepspeed_launcher()), "--master_port", str(free_port())]
    launch += ["--hostfile", os.devnull]  # Otherwise /job/hostfile could add other machines.
    # With --num_gpus, the launcher would ignore the GPUs that a scheduler such as Slurm assigned.
    num_ranks = cell.options.num_gpus_total
    if num_ranks and not os.environ.get("CUDA_VISIBLE_DEVICES"):
        launch += ["--num_gpus", str(num_ranks)]
    return [*launch, "--module", "eagle.train.main_deepspeed", *flags]


def _deepspeed_launcher() -> Path:
    return Path(sysconfig.get_path("scripts")) / "deepspeed"
