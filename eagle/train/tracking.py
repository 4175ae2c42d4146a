"""Report a run's speed, and log each step's metrics to a file and to Weights & Biases."""

import json
import logging
import os
from collections import deque
from datetime import timedelta
from itertools import islice
from pathlib import Path
from typing import Any

from eagle.errors import EagleError, import_extra
from eagle.utils.files import atomic

_STEPS_BEFORE_FIRST_ESTIMATE = 5
_STEPS_AVERAGED = 200

_log = logging.getLogger(__name__)


class SpeedReporter:
    """Estimates the tokens per second and the time left from a run's recent steps."""

    def __init__(self) -> None:
        self._recent_tokens = deque[int](maxlen=_STEPS_AVERAGED)
        self._recent_seconds = deque[float](maxlen=_STEPS_AVERAGED)
        self._steps_seen = 0

    @property
    def is_first_report_due(self) -> bool:
        """Whether exactly enough steps have been seen for the first report of the speed."""
        return self._steps_seen == _STEPS_BEFORE_FIRST_ESTIMATE

    def add_step(self, tokens: int, seconds: float) -> None:
        self._steps_seen += 1
        if self._steps_seen == 2:
            # The first step is slow because it warms up, so it is dropped once there is another.
            self._recent_tokens.clear()
            self._recent_seconds.clear()
        self._recent_tokens.append(tokens)
        self._recent_seconds.append(seconds)

    def report(self, steps_left: int) -> None:
        seconds = sum(self._recent_seconds)
        tokens_per_second = sum(self._recent_tokens) / seconds
        seconds_per_step = seconds / len(self._recent_seconds)
        time_left = timedelta(seconds=round(steps_left * seconds_per_step))
        _log.info("%s tokens/s, and about %s left", f"{tokens_per_second:,.0f}", time_left)


class Tracker:
    """Appends one JSON line for each step to the file at `path`.

    Only the first `steps_taken` lines of an existing file are kept, because a resumed run takes
    the steps after its checkpoint again.
    """

    def __init__(self, path: Path, steps_taken: int) -> None:
        self._path = path
        self._wandb_run: Any = None

        path.touch()
        with path.open("rb") as old_file, atomic(path) as scratch, scratch.open("wb") as new_file:
            new_file.writelines(islice(old_file, steps_taken))

    def start_wandb(self, project: str | None, run_id: str | None, config: dict[str, Any]) -> str:
        """Start or continue a wandb run under the user's default entity, and return its id."""
        wandb = import_extra("wandb", "train")
        if not project:
            project = os.environ.get("WANDB_PROJECT", "eagle-tree")
        try:
            self._wandb_run = wandb.init(
                project=project,
                id=run_id,
                resume="allow" if run_id else None,
                config=config,
                dir=os.environ.get("WANDB_DIR", self._path.parent),
            )
        except wandb.Error as error:
            raise EagleError(f"wandb: {error}; log in, or set WANDB_MODE=offline") from None
        return str(self._wandb_run.id)

    def log(self, step: int, metrics: dict[str, Any]) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"step": step, **metrics}) + "\n")
        if self._wandb_run:
            self._wandb_run.log(_flattened(metrics), step=step)

    def close(self) -> None:
        if self._wandb_run:
            self._wandb_run.finish()


def _flattened(metrics: dict[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten the metrics to keys such as held_out/accuracy/0, because wandb cannot plot lists."""
    flat: dict[str, Any] = {}
    for name, value in metrics.items():
        key = f"{prefix}{name}"
        if isinstance(value, dict):
            flat |= _flattened(value, f"{key}/")
        elif isinstance(value, list):
            flat |= _flattened(dict(enumerate(value)), f"{key}/")
        elif value is not None:
            flat[key] = value
    return flat
