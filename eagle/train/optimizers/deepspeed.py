"""The DeepSpeed back end: ZeRO-1 and 2 on GPUs or CPU ranks, on one node or many."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from eagle.errors import EagleError, import_extra, require
from eagle.models.devices import find_device
from eagle.train.data.batches import TrainingBatch
from eagle.train.data.sharded_features import PATIENCE
from eagle.train.objective import Objective
from eagle.train.optimizers.deepspeed_config import adam_extras, engine_config, read_config
from eagle.train.optimizers.deepspeed_schedule import deepspeed_schedule
from eagle.train.optimizers.pytorch import adamw, require_whole, set_rate, split_parameters
from eagle.train.options import Hyperparameters, TrainOptions
from eagle.train.schedule import RateSchedule, learning_rate
from eagle.utils.ports import free_port

_FOLDER = "deepspeed"


class DeepSpeedOptimizer:
    def __init__(self, options: TrainOptions) -> None:
        require(
            options.training.optimizer != "muon",
            "ZeRO cuts matrices into pieces, which Muon cannot work on; use --optimizer adamw",
        )
        self.device = find_device(options.target.device)
        if "RANK" not in os.environ:  # Without a launcher, this process is the only rank.
            alone = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1"}
            os.environ.update(alone, MASTER_PORT=str(free_port()))
        elif self.device.type == "cuda":
            self.device = find_device(f"cuda:{os.environ['LOCAL_RANK']}")
        bf16 = self.device.type == "cuda" and torch.cuda.is_bf16_supported(False)
        config = read_config(options.deepspeed_config)
        self._config = engine_config(config, options.training, self.device.type, bf16)
        self._adam = adam_extras(config)
        section = config.get("scheduler", {})
        self.scheduler = section.get("params", {}) if section.get("type") else None
        self._deepspeed = self._import_deepspeed()
        self._deepspeed.init_distributed(timeout=PATIENCE)
        self.rank, self.ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()
        precision = next(
            (name for name in ("fp16", "bf16") if self._config[name]["enabled"]), "fp32"
        )
        self.name = (
            f"DeepSpeed ZeRO-{self._config['zero_optimization'].get('stage', 0)} {precision}"
        )

    def schedule(self, settings: Hyperparameters, steps: int) -> RateSchedule:
        if self.scheduler is None:
            return lambda step: learning_rate(settings, step, steps)
        return deepspeed_schedule(self.scheduler, settings, steps)

    def prepare(self, folder: Path, state: dict[str, Any]) -> None:
        """ZeRO's pieces fit one number of ranks. DeepSpeed's universal checkpoint fits any."""
        stored = folder / _FOLDER / state[_FOLDER]
        require(stored.is_dir(), f"{stored} is missing, so the run cannot resume")
        for file in sorted(stored.glob("*.pt"))[self.rank :: self.ranks]:
            require_whole(file)
        if state["identity"]["ranks"] == self.ranks or not any(stored.glob("*optim_states.pt")):
            return
        universal = stored.with_name(f"{stored.name}-universal")
        if self.rank == 0:
            _convert(stored, universal)
        torch.distributed.barrier()
        state[_FOLDER] = universal.name
        self._config["checkpoint"] = self._config.get("checkpoint", {}) | {"load_universal": True}

    def start(self, objective: Objective, settings: Hyperparameters) -> None:
        optimizer = adamw(*split_parameters(objective), settings)
        for group in optimizer.param_groups:
            group.update(self._adam)
        self._config["gradient_accumulation_steps"] = settings.gradient_accumulation_steps
        try:
            self.engine = self._deepspeed.initialize(
                model=objective, optimizer=optimizer, config=self._config
            )[0]
        except (AssertionError, ValueError) as error:  # DeepSpeed refuses a config with these.
            raise EagleError(f"DeepSpeed refuses this config: {error}") from None
        # DeepSpeed averages over ranks and forward passes. This undoes that, because the batches'
        # weights already add up to 1.
        self._parts = self.ranks * settings.gradient_accumulation_steps

    def step(self, batches: Iterable[TrainingBatch], rate: float) -> Tensor:
        set_rate(self.engine.optimizer, rate)
        parts = []
        for batch in batches:
            loss, sums = self.engine(batch)
            self.engine.backward(loss * self._parts)
            self.engine.step()  # DeepSpeed counts the calls, and updates after the last one.
            parts.append(sums)
        return torch.stack(parts).sum(0)

    def total(self, values: Tensor) -> Tensor:
        values = values.to(self.device, copy=True)
        torch.distributed.all_reduce(values)
        return values

    def save(self, folder: Path, step: int) -> dict[str, Any]:
        tag = f"step-{step}"
        self.engine.save_checkpoint(str(folder / _FOLDER), tag, save_latest=False)
        torch.distributed.barrier()
        return {_FOLDER: tag}

    def tidy(self, folder: Path, state: dict[str, Any]) -> None:
        if self.rank == 0:
            for old in (folder / _FOLDER).glob("step-*"):
                if old.name != state[_FOLDER]:
                    shutil.rmtree(old)
        torch.distributed.barrier()

    def load(self, folder: Path, state: dict[str, Any]) -> None:
        loaded, _ = self.engine.load_checkpoint(str(folder / _FOLDER), state[_FOLDER])
        require(loaded, f"{folder / _FOLDER / state[_FOLDER]} is missing, so the run cannot resume")

    def _import_deepspeed(self) -> Any:
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
            return import_extra("deepspeed", "train")
        os.environ.setdefault("DS_ACCELERATOR", "cpu")
        if "OMP_NUM_THREADS" not in os.environ:  # Ranks that share cores are very slow.
            neighbours = int(os.environ.get("LOCAL_SIZE", "1"))
            torch.set_num_threads(max(1, torch.get_num_threads() // neighbours))
        deepspeed = import_extra("deepspeed", "train")
        # Otherwise DeepSpeed spends minutes compiling an extension that leaves files in /dev/shm.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        return deepspeed


def _convert(stored: Path, universal: Path) -> None:
    shutil.rmtree(universal, ignore_errors=True)
    command = [
        sys.executable,
        "-m",
        "deepspeed.checkpoint.ds_to_universal",
        "--inject_missing_state",
    ]
    command += ["--input_folder", str(stored), "--output_folder", str(universal)]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    cause = result.stderr.strip().rpartition("\n")[2]
    require(not result.returncode, f"DeepSpeed cannot convert {stored} for other ranks: {cause}")
