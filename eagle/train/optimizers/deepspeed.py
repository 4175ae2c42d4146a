"""Train a head with DeepSpeed's ZeRO-1 or ZeRO-2, on GPUs or CPU ranks, on one node or many."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from eagle.backends.devices import device_of_rank, find_device, hardware_of
from eagle.errors import EagleError, import_extra, require
from eagle.train import schedule
from eagle.train.data.batches import TrainingBatch
from eagle.train.data.sharded_features import RANK_TIMEOUT
from eagle.train.metrics import Metrics
from eagle.train.objective import Objective
from eagle.train.optimizers.checksums import require_undamaged
from eagle.train.optimizers.deepspeed_config import (
    adam_extras,
    engine_config,
    precision_of,
    read_config,
    zero_stage,
)
from eagle.train.optimizers.deepspeed_schedule import deepspeed_schedule
from eagle.train.optimizers.parameter_groups import group_parameters, make_adamw, set_learning_rate
from eagle.train.options import Hyperparameters, TrainOptions
from eagle.train.schedule import RateSchedule
from eagle.utils.ports import free_port

# DeepSpeed writes each saved state to the folder `deepspeed/TAG/`, beside our checkpoint file. The
# checkpoint file stores TAG under `_TAG_KEY`.
_STATES_FOLDER = "deepspeed"
_TAG_KEY = "deepspeed"


class DeepSpeedOptimizer:
    """The `HeadOptimizer` that runs AdamW inside DeepSpeed's engine.

    Creating it joins this process to the other ranks, and chooses this rank's `device`.
    """

    def __init__(self, options: TrainOptions) -> None:
        require(
            options.training.optimizer != "muon",
            "ZeRO cuts matrices into pieces, which Muon cannot work on; use --optimizer adamw",
        )
        self.device = find_device(options.target.device)
        if "RANK" not in os.environ:
            _become_the_only_rank()
        else:
            local_rank = int(os.environ.get("LOCAL_RANK", "0"))
            self.device = find_device(device_of_rank(self.device.type, local_rank))

        hardware = hardware_of(self.device)
        user_config = read_config(options.deepspeed_config)
        self._config = engine_config(
            user_config, options.training, hardware, has_bfloat16=hardware.has_native_bfloat16()
        )
        self._adam_extras = adam_extras(user_config)
        scheduler_section = user_config.get("scheduler", {})
        self.scheduler: dict[str, Any] | None = None
        if scheduler_section.get("type"):
            self.scheduler = scheduler_section.get("params", {})
        self.name = f"DeepSpeed ZeRO-{zero_stage(self._config)} {precision_of(self._config)}"

        self._deepspeed = self._import_deepspeed()
        self._deepspeed.init_distributed(timeout=RANK_TIMEOUT)
        self.rank = torch.distributed.get_rank()
        self.ranks = torch.distributed.get_world_size()

    def schedule(self, settings: Hyperparameters, total_steps: int) -> RateSchedule:
        if self.scheduler is None:
            return lambda step: schedule.learning_rate(settings, step, total_steps)
        return deepspeed_schedule(self.scheduler, settings, total_steps)

    def prepare_checkpoint(self, folder: Path, state: dict[str, Any]) -> None:
        """Check the saved files, and convert them if the number of ranks has changed.

        ZeRO saves a piece of the optimizer's state for each rank. DeepSpeed's universal checkpoint
        joins those pieces, so that any number of ranks can load them.
        """
        saved = folder / _STATES_FOLDER / state[_TAG_KEY]
        require(saved.is_dir(), f"{saved} is missing, so the run cannot resume")
        for file in sorted(saved.glob("*.pt"))[self.rank :: self.ranks]:
            require_undamaged(file)

        has_zero_pieces = any(saved.glob("*optim_states.pt"))
        if state["identity"]["ranks"] == self.ranks or not has_zero_pieces:
            return

        universal = saved.with_name(f"{saved.name}-universal")
        if self.rank == 0:
            _convert_to_universal(saved, universal)
        torch.distributed.barrier()
        state[_TAG_KEY] = universal.name
        self._config["checkpoint"] = self._config.get("checkpoint", {}) | {"load_universal": True}

    def start(self, objective: Objective, settings: Hyperparameters) -> None:
        adamw = make_adamw(group_parameters(objective), settings)
        for group in adamw.param_groups:
            group.update(self._adam_extras)

        self._config["gradient_accumulation_steps"] = settings.gradient_accumulation_steps
        try:
            self.engine = self._deepspeed.initialize(
                model=objective, optimizer=adamw, config=self._config
            )[0]
        except (AssertionError, ValueError) as error:  # DeepSpeed raises these for a bad config.
            raise EagleError(f"DeepSpeed refuses this config: {error}") from None
        self._passes_per_step = self.ranks * settings.gradient_accumulation_steps

    def step(self, batches: Iterable[TrainingBatch], learning_rate: float) -> list[Metrics]:
        set_learning_rate(self.engine.optimizer, learning_rate)
        batch_metrics = []
        for batch in batches:
            loss, metrics = self.engine(batch)
            # DeepSpeed averages the gradient over all ranks' passes. The factor turns that into a
            # sum, because the weights of a step's batches already add up to 1.
            self.engine.backward(loss * self._passes_per_step)
            self.engine.step()  # DeepSpeed updates the weights only after the step's last batch.
            batch_metrics.append(metrics)
        return batch_metrics

    def all_reduce(self, values: Tensor) -> Tensor:
        total = values.to(self.device, copy=True)
        torch.distributed.all_reduce(total)
        return total

    def save(self, folder: Path, step: int) -> dict[str, Any]:
        tag = f"step-{step}"
        self.engine.save_checkpoint(str(folder / _STATES_FOLDER), tag, save_latest=False)
        torch.distributed.barrier()
        return {_TAG_KEY: tag}

    def remove_older_states(self, folder: Path, state: dict[str, Any]) -> None:
        if self.rank == 0:
            for saved in (folder / _STATES_FOLDER).glob("step-*"):
                if saved.name != state[_TAG_KEY]:
                    shutil.rmtree(saved)
        torch.distributed.barrier()

    def load(self, folder: Path, state: dict[str, Any]) -> None:
        states_folder = folder / _STATES_FOLDER
        tag = state[_TAG_KEY]
        loaded_path, _ = self.engine.load_checkpoint(str(states_folder), tag)
        require(loaded_path, f"{states_folder / tag} is missing, so the run cannot resume")

    def _import_deepspeed(self) -> Any:
        """Import DeepSpeed for this rank's device. A rank on the CPU needs further settings."""
        hardware = hardware_of(self.device)
        hardware.make_current()
        if not hardware.shares_host_cores:
            return import_extra("deepspeed", "train")

        os.environ.setdefault("DS_ACCELERATOR", "cpu")
        # The cores are divided among the node's ranks, because ranks that share cores are very
        # slow.
        if "OMP_NUM_THREADS" not in os.environ:
            neighbours = int(os.environ.get("LOCAL_SIZE", "1"))
            torch.set_num_threads(max(1, torch.get_num_threads() // neighbours))
        deepspeed = import_extra("deepspeed", "train")
        # This turns off DeepSpeed's shared-memory extension, which takes minutes to compile and
        # leaves files in /dev/shm.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        return deepspeed


def _become_the_only_rank() -> None:
    """Set the variables that a launcher would set, for a run in this process alone."""
    os.environ.update(
        RANK="0",
        LOCAL_RANK="0",
        WORLD_SIZE="1",
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(free_port()),
    )


def _convert_to_universal(saved: Path, universal: Path) -> None:
    """Run DeepSpeed's script that turns the folder `saved` into a universal checkpoint."""
    shutil.rmtree(universal, ignore_errors=True)
    command = [sys.executable, "-m", "deepspeed.checkpoint.ds_to_universal"]
    command += ["--inject_missing_state"]
    command += ["--input_folder", str(saved), "--output_folder", str(universal)]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)

    last_error_line = result.stderr.strip().rpartition("\n")[2]
    require(
        result.returncode == 0,
        f"DeepSpeed cannot convert {saved} for other ranks: {last_error_line}",
    )
