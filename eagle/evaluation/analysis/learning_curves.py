"""Read how a run's head improved while it trained, from the log in the head's folder."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel

from eagle.errors import EagleError
from eagle.evaluation.analysis.variants import SeedRun, training_of
from eagle.utils.records import read_config, stream_records

Point = dict[str, Any]


class _HeldOut(BaseModel):
    loss: float | None = None
    accuracy: list[float | None] = []
    tau: float | None = None


class _LoggedStep(BaseModel):
    """A line of training's metrics.jsonl."""

    step: int
    seconds: float
    held_out: _HeldOut | None = None


def learning_curve(run: SeedRun) -> list[Point]:
    """Return a point for each evaluation in the training of a run's head.

    A point has the `step`, and the `seconds` that the steps so far took. It also has the held-out
    `loss`, `tau` and `accuracy`, which is the first level's. The result is empty if the head's
    folder has gone, or now holds another head.
    """
    folder = _folder_of_head(run)
    log = folder / "training" / "metrics.jsonl"
    if not training_of(run.options) or not log.is_file():
        return []
    try:
        provenance = read_config(folder / "config.json").get("eagle_tree")
        if not isinstance(provenance, dict) or provenance.get("training") != training_of(
            run.options
        ):
            return []
        return _read_points(log)
    except EagleError as error:
        run.notes.append(f"a learning curve is left out: {error}")
        return []


def _folder_of_head(run: SeedRun) -> Path:
    """A sweep records the folder relative to the answer file, so that the sweep can be moved."""
    record = run.log.reader.first.run
    if record and record.head_dir:
        return run.log.reader.path.parent / record.head_dir
    return Path(str(run.options.get("ea_model_path")))


def _read_points(log: Path) -> list[Point]:
    points = []
    seconds = 0.0
    for _, line in stream_records(log, _LoggedStep, on_torn=lambda report: None):
        seconds += line.seconds
        held_out = line.held_out
        if held_out and held_out.accuracy:
            figures = {"loss": held_out.loss, "tau": held_out.tau, "accuracy": held_out.accuracy[0]}
            points.append({"step": line.step, "seconds": seconds, **figures})
    return points
