"""The interface through which the training loop updates a head, on one rank or on many."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor

from eagle.train.data.batches import TrainingBatch
from eagle.train.metrics import Metrics
from eagle.train.objective import Objective
from eagle.train.options import Hyperparameters
from eagle.train.schedule import RateSchedule


class HeadOptimizer(Protocol):
    """Runs a step's forward and backward passes, updates the head, and connects the ranks.

    Every rank must call every method. To resume a run, call `prepare_checkpoint`, `start` and
    `load`, in that order.
    """

    name: str
    """A description such as "torch". Only an optimizer of the same name can resume a checkpoint."""
    rank: int
    """The number of this process, counting from 0."""
    ranks: int
    """The number of processes that train together."""
    scheduler: dict[str, Any] | None
    """The `params` of a DeepSpeed config's `scheduler`, if there is one."""

    def schedule(self, settings: Hyperparameters, total_steps: int) -> RateSchedule:
        """Return the function that gives each step's learning rate."""

    def prepare_checkpoint(self, folder: Path, state: dict[str, Any]) -> None:
        """Check the files of the saved `state`.

        If the number of ranks has changed, convert the files and update `state` to match.
        """

    def start(self, objective: Objective, settings: Hyperparameters) -> None:
        """Set up the optimizer to train the parameters of `objective`."""

    def step(self, batches: Iterable[TrainingBatch], learning_rate: float) -> list[Metrics]:
        """Update the head once, with the summed gradient of all ranks' batches.

        Return the metrics of each of this rank's batches.
        """

    def all_reduce(self, values: Tensor) -> Tensor:
        """Return the sum of `values` over all ranks. The ranks also wait for each other here."""

    def save(self, folder: Path, step: int) -> dict[str, Any]:
        """Return the state for the checkpoint file, and write any other files into `folder`."""

    def remove_older_states(self, folder: Path, state: dict[str, Any]) -> None:
        """Remove the files of earlier states. Call this only after `state` has been written."""

    def load(self, folder: Path, state: dict[str, Any]) -> None:
        """Restore the head's weights and the optimizer's state from what `save` gave."""
