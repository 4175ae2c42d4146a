"""Keep the head with the best held-out tau, and deliver it when the run ends."""

import hashlib
import json
import logging
import shutil
import statistics
from pathlib import Path
from typing import Any

from eagle.errors import EagleError
from eagle.heads.base import OWN_KEY, Head
from eagle.heads.card import without_paths, write_card
from eagle.heads.storage import StoredHead
from eagle.options import PAPER_CHAIN
from eagle.train.checkpoint import Progress
from eagle.train.held_out_tau import measure_acceptance
from eagle.train.setup import Setup
from eagle.utils.files import atomic
from eagle.utils.records import read_config

# The config comes last, and marks a finished head.
_WEIGHTS, _CONFIG = _FILES = ("model.safetensors", "config.json")
_log = logging.getLogger(__name__)


class BestHead:
    def __init__(self, setup: Setup, progress: Progress, identity: dict[str, Any]) -> None:
        self._setup, self._progress, self._identity = setup, progress, identity
        self._folder = setup.work / "best"
        self.is_measured = bool(setup.held_out and setup.settings.eval_prompts != 0)

    def offer(self, head: Head, step: int) -> dict[str, Any]:
        """Measure a head as it is saved, and keep it if it is the best so far."""
        setup, progress, latest = self._setup, self._progress, self._setup.work / "latest"
        setup.save(
            latest,
            head,
            setup.settings.save_dtype,
            training=without_paths(self._identity),
            step=step,
        )
        measured = measure_acceptance(setup, latest) if self.is_measured else None
        if measured and step == 0:
            progress.first_tau, progress.first_rounds = measured.tau, measured.rounds
        tau = measured.tau if measured else None
        beats_start = not measured or step == 0 or self._beats_start(measured.rounds)
        if beats_start and (tau or 0) >= (progress.best_tau or 0):
            progress.best_step, progress.best_tau = step, tau
            progress.best_digest = _digest(latest / _WEIGHTS)
            self._folder.mkdir(exist_ok=True)
            for name in _FILES:
                (latest / name).replace(self._folder / name)
        shutil.rmtree(latest)
        return {"tau": tau, "n_alpha": measured.n_alpha} if measured else {}

    def offer_start(self) -> None:
        """The head of --init-from competes, so that fine-tuning never delivers a worse one."""
        if self._setup.start and self.is_measured:
            self.offer(self._setup.first_head()[0], 0)
        elif self._setup.start:
            _log.warning("no held-out prompt is decoded, so the result may be worse than the start")

    def repair(self, head: Head, step: int) -> None:
        """Choose again from the heads at hand, if the stored one has been damaged."""
        progress = self._progress
        if progress.best_step is None or self._is_whole(step):
            return
        _log.warning(
            "%s, the head of step %d, is missing or damaged; the choice starts again from step %d",
            self._folder,
            progress.best_step,
            step,
        )
        progress.best_step = progress.best_tau = None
        self.offer_start()
        self.offer(head, step)

    def measure_again(self) -> None:
        """Call this when the held-out text has changed."""
        if self.is_measured and self._progress.best_step is not None:
            self._progress.best_tau = measure_acceptance(self._setup, self._folder).tau

    def deliver(self, folder: Path) -> None:
        progress, fields = self._progress, read_config(self._folder / _CONFIG)
        fields[OWN_KEY]["about"] = self._about()
        with atomic(folder / _WEIGHTS) as scratch:
            shutil.copyfile(self._folder / _WEIGHTS, scratch)
        write_card(folder, fields)
        with atomic(folder / _CONFIG) as scratch:
            scratch.write_text(json.dumps(fields, indent=2) + "\n", encoding="utf-8")
        if progress.best_step == 0:
            _log.warning("no step beat the starting head's tau beyond the noise, so it is kept")
        if progress.first_tau and progress.best_tau:
            gain = progress.best_tau / progress.first_tau - 1
            change = f"from {progress.first_tau:.2f} to {progress.best_tau:.2f}"
            _log.info("held-out tau: %s (a gain of %s)", change, f"{gain:.1%}")
        _log.info("the head of step %s is ready: --ea-model-path %s", progress.best_step, folder)

    def _about(self) -> dict[str, Any]:
        """Return what the model card says beside the options."""
        setup = self._setup
        return {
            "target": without_paths(setup.target.name),
            "data": without_paths(setup.options.source.data),
            "conversations": len(setup.training),
            "tokens": int(setup.counts.total),
            "held_out_tau": self._progress.best_tau,
            "levels": min(PAPER_CHAIN, setup.config.levels or PAPER_CHAIN),
        }

    def _beats_start(self, rounds: list[int]) -> bool:
        """Both heads draft the same texts. The rounds saved must exceed their standard error."""
        if not (first := self._progress.first_rounds):
            return True
        saved = [before - now for before, now in zip(first, rounds, strict=True)]
        return sum(saved) > statistics.pstdev(saved) * len(saved) ** 0.5

    def _is_whole(self, step: int) -> bool:
        try:
            StoredHead(str(self._folder), self._setup.target.shape, kind=self._setup.kind.name)
            # A run that was killed may have kept a head after its last checkpoint.
            is_newer = read_config(self._folder / _CONFIG)[OWN_KEY]["step"] > step
            return is_newer or self._progress.best_digest in (
                None,
                _digest(self._folder / _WEIGHTS),
            )
        except (EagleError, KeyError):
            return False


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
