"""Log each step's metrics to a file, and optionally to Weights & Biases."""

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

_FEW_STEPS, _RECENT_STEPS = 5, 200


class Pace:
    """States the speed and the time left, after a few steps and then at each checkpoint."""

    def __init__(self) -> None:
        self._steps: deque[tuple[int, float]] = deque(maxlen=_RECENT_STEPS)
        self._count = 0

    def add(self, tokens: int, seconds: float, steps_left: int, *, is_due: bool) -> None:
        self._count += 1
        if self._count == 2:  # The first step is slow, because it warms up.
            self._steps.clear()
        self._steps.append((tokens, seconds))
        if is_due or self._count == _FEW_STEPS:
            recent_tokens, recent_seconds = map(sum, zip(*self._steps, strict=True))
            left = timedelta(seconds=round(steps_left * recent_seconds / len(self._steps)))
            speed = f"{recent_tokens / recent_seconds:,.0f} tokens/s"
            logging.getLogger(__name__).info("%s, and about %s left", speed, left)


class Tracker:
    def __init__(self, path: Path, step: int) -> None:
        """The lines after `step` are removed, because those steps will run again."""
        self._path = path
        self._run: Any = None
        path.touch()
        with path.open("rb") as old, atomic(path) as scratch, scratch.open("wb") as new:
            new.writelines(islice(old, step))

    def start_wandb(self, project: str | None, run_id: str | None, config: dict[str, Any]) -> str:
        """Start or continue a wandb run under the user's default entity, and return its id."""
        wandb = import_extra("wandb", "train")
        try:
            self._run = wandb.init(
                project=project or os.environ.get("WANDB_PROJECT", "eagle-tree"),
                id=run_id,
                resume="allow" if run_id else None,
                config=config,
                dir=os.environ.get("WANDB_DIR", self._path.parent),
            )
        except wandb.Error as error:
            raise EagleError(f"wandb: {error}; log in, or set WANDB_MODE=offline") from None
        return str(self._run.id)

    def log(self, step: int, metrics: dict[str, Any]) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"step": step, **metrics}) + "\n")
        if self._run:
            self._run.log(_flat(metrics), step=step)

    def close(self) -> None:
        if self._run:
            self._run.finish()


def _flat(metrics: dict[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten the metrics to keys such as held_out/accuracy/0, because wandb cannot plot lists."""
    flat: dict[str, Any] = {}
    for name, value in metrics.items():
        if isinstance(value, dict | list):
            parts = value if isinstance(value, dict) else dict(enumerate(value))
            flat |= _flat(parts, f"{prefix}{name}/")
        elif value is not None:
            flat[f"{prefix}{name}"] = value
    return flat
