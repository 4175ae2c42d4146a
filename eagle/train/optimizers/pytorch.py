"""Train a head in one process, with plain PyTorch."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from eagle.errors import require
from eagle.train import schedule
from eagle.train.data.batches import TrainingBatch
from eagle.train.metrics import Metrics
from eagle.train.objective import Objective
from eagle.train.optimizers.muon import Muon
from eagle.train.optimizers.parameter_groups import group_parameters, make_adamw, set_learning_rate
from eagle.train.options import Hyperparameters
from eagle.train.schedule import RateSchedule


class TorchOptimizer:
    """The `HeadOptimizer` of a single rank. Muon or AdamW trains the matrices, and AdamW the rest.

    The weights and the optimizers' state are float32, also under --bf16.
    """

    name = "torch"
    rank = 0
    ranks = 1
    scheduler: dict[str, Any] | None = None

    def __init__(self) -> None:
        require(
            os.environ.get("WORLD_SIZE", "1") == "1",
            "several ranks were launched, but plain torch trains on one; add --deepspeed",
        )

    def schedule(self, settings: Hyperparameters, total_steps: int) -> RateSchedule:
        return lambda step: schedule.learning_rate(settings, step, total_steps)

    def prepare_checkpoint(self, folder: Path, state: dict[str, Any]) -> None:
        """Do nothing, because a run of this optimizer always has one rank and one file."""

    def start(self, objective: Objective, settings: Hyperparameters) -> None:
        self._objective = objective
        self._max_gradient_norm = settings.max_grad_norm if settings.max_grad_norm else torch.inf
        self._compute_dtype = torch.bfloat16 if settings.bf16 else torch.float32

        groups = group_parameters(objective)
        if settings.optimizer == "adamw":
            self._optimizers = [make_adamw(groups, settings)]
        else:
            muon = Muon(groups.matrices, settings.lr, settings.weight_decay, self._compute_dtype)
            self._optimizers = [muon, make_adamw(groups._replace(matrices=[]), settings)]

    def step(self, batches: Iterable[TrainingBatch], learning_rate: float) -> list[Metrics]:
        batch_metrics = []
        for batch in batches:
            # The forward pass uses the weights cast to `_compute_dtype`. Autograd carries the
            # gradients back to the float32 weights.
            cast_parameters = {
                name: parameter.to(self._compute_dtype)
                for name, parameter in self._objective.named_parameters()
            }
            loss, metrics = torch.func.functional_call(self._objective, cast_parameters, (batch,))
            loss.backward()
            batch_metrics.append(metrics)

        nn.utils.clip_grad_norm_(self._objective.parameters(), self._max_gradient_norm)
        for optimizer in self._optimizers:
            set_learning_rate(optimizer, learning_rate)
            optimizer.step()
            optimizer.zero_grad()
        return batch_metrics

    def all_reduce(self, values: Tensor) -> Tensor:
        return values

    def save(self, folder: Path, step: int) -> dict[str, Any]:
        optimizer_states = [optimizer.state_dict() for optimizer in self._optimizers]
        return {"head": self._objective.head.state_dict(), "optimizers": optimizer_states}

    def remove_older_states(self, folder: Path, state: dict[str, Any]) -> None:
        """Do nothing, because the checkpoint file holds the whole state."""

    def load(self, folder: Path, state: dict[str, Any]) -> None:
        self._objective.head.load_state_dict(state["head"])
        for optimizer, saved_state in zip(self._optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved_state)
