"""Keep the head with the best held-out tau, and copy it to the output folder when the run ends.

Tau is the mean number of tokens that a round of decoding emits. It can fall even while the loss
improves. So at each checkpoint the head is saved in its final format, and tau is measured on those
files. When a run fine-tunes a trained head, that *starting head* competes too, as step 0.
"""

import hashlib
import json
import logging
import shutil
import statistics
from pathlib import Path
from typing import Any

from eagle.errors import EagleError
from eagle.heads.base import Head
from eagle.heads.card import without_paths, write_card
from eagle.heads.files import OWN_KEY
from eagle.heads.storage import StoredHead
from eagle.train.checkpoint import Progress
from eagle.train.held_out_tau import Acceptance, measure_acceptance
from eagle.train.setup import Setup
from eagle.utils.files import atomic
from eagle.utils.records import read_config

# The config is always written after the weights, so its presence marks a finished head.
_WEIGHTS_FILE = "model.safetensors"
_CONFIG_FILE = "config.json"

_log = logging.getLogger(__name__)


class BestHead:
    """Looks after the folder `training/best`, and records in `progress` which head it holds.

    `identity` describes the run, and is written into each head's config.
    """

    def __init__(self, setup: Setup, progress: Progress, identity: dict[str, Any]) -> None:
        self._setup = setup
        self._progress = progress
        self._run_identity = identity
        self._folder = setup.work_dir / "best"
        self._measures_tau = bool(setup.held_out) and setup.settings.eval_prompts != 0

    def offer(self, head: Head, step: int) -> dict[str, Any]:
        """Keep `head` if it is the best so far, and return its held-out metrics for the log.

        The metrics are `tau`, and the acceptance rate at each level of the draft, `n_alpha`.
        If the run measures no tau, the latest head is always kept, and the result is empty.
        """
        setup = self._setup
        candidate = setup.work_dir / "latest"
        # The head's config records the run that trained it, and the step.
        run_identity = without_paths(self._run_identity)
        setup.save(candidate, head, setup.settings.save_dtype, training=run_identity, step=step)

        acceptance = measure_acceptance(setup, candidate) if self._measures_tau else None
        if acceptance and step == 0:
            self._progress.first_tau = acceptance.tau
            self._progress.first_rounds = acceptance.rounds
        if self._is_the_best(acceptance, step):
            self._keep(candidate, step, acceptance.tau if acceptance else None)
        shutil.rmtree(candidate)

        if acceptance is None:
            return {}
        return {"tau": acceptance.tau, "n_alpha": acceptance.n_alpha}

    def offer_start_head(self) -> None:
        """Offer the head that fine-tuning starts from, so that the result is never worse."""
        if self._setup.start_head is None:
            return
        if self._measures_tau:
            head, _ = self._setup.initial_head()
            self.offer(head, step=0)
        else:
            _log.warning("no held-out prompt is decoded, so the result may be worse than the start")

    def repair(self, head: Head, step: int) -> None:
        """If the kept head is damaged, choose again between the starting head and `head`."""
        progress = self._progress
        if progress.best_step is None or self._is_undamaged(step):
            return
        _log.warning(
            "%s, the head of step %d, is missing or damaged; the choice starts again from step %d",
            self._folder,
            progress.best_step,
            step,
        )
        progress.best_step = None
        progress.best_tau = None
        self.offer_start_head()
        self.offer(head, step)

    def measure_again(self) -> None:
        """Measure the kept head's tau again. Call this when the held-out text has changed."""
        if self._measures_tau and self._progress.best_step is not None:
            self._progress.best_tau = measure_acceptance(self._setup, self._folder).tau

    def deliver(self, output_dir: Path) -> None:
        """Copy the best head into `output_dir`, and write its model card."""
        fields = read_config(self._folder / _CONFIG_FILE)
        fields[OWN_KEY]["about"] = self._facts_for_the_card()
        with atomic(output_dir / _WEIGHTS_FILE) as scratch:
            shutil.copyfile(self._folder / _WEIGHTS_FILE, scratch)
        write_card(output_dir, fields)
        with atomic(output_dir / _CONFIG_FILE) as scratch:
            scratch.write_text(json.dumps(fields, indent=2) + "\n", encoding="utf-8")

        progress = self._progress
        if progress.best_step == 0:
            # The starting head is kept, because no gain in tau exceeded its own sampling error.
            _log.warning("no step beat the starting head's tau beyond the noise, so it is kept")
        if progress.first_tau and progress.best_tau:
            gain = progress.best_tau / progress.first_tau - 1
            message = "held-out tau: from %.2f to %.2f (a gain of %.1f%%)"
            _log.info(message, progress.first_tau, progress.best_tau, 100 * gain)
        message = "the head of step %s is ready: --ea-model-path %s"
        _log.info(message, progress.best_step, output_dir)

    def _is_the_best(self, acceptance: Acceptance | None, step: int) -> bool:
        """Say whether a head should replace the kept one. A tie goes to the later head."""
        if acceptance and step > 0 and not self._beats_start_head(acceptance.rounds):
            return False
        best_tau = self._progress.best_tau
        if best_tau is None:
            return True
        if acceptance is None or acceptance.tau is None:
            return False
        return acceptance.tau >= best_tau

    def _beats_start_head(self, rounds: list[int]) -> bool:
        """Say whether a head needs fewer rounds than the starting head, by more than noise.

        Both heads have drafted the same texts. The total saving must exceed its standard error.
        """
        start_rounds = self._progress.first_rounds  # The starting head's rounds on each text.
        if not start_rounds:  # No starting head was measured, so there is nothing to beat.
            return True
        savings = [before - after for before, after in zip(start_rounds, rounds, strict=True)]
        standard_error = statistics.pstdev(savings) * len(savings) ** 0.5
        return sum(savings) > standard_error

    def _keep(self, candidate: Path, step: int, tau: float | None) -> None:
        """Move the head in the folder `candidate` into the place of the best one."""
        self._progress.best_step = step
        self._progress.best_tau = tau
        self._progress.best_digest = _file_digest(candidate / _WEIGHTS_FILE)
        self._folder.mkdir(exist_ok=True)
        for name in (_WEIGHTS_FILE, _CONFIG_FILE):
            (candidate / name).replace(self._folder / name)

    def _facts_for_the_card(self) -> dict[str, Any]:
        """Return what the model card states besides the run's options."""
        setup = self._setup
        return {
            "target": without_paths(setup.target.name),
            "data": without_paths(setup.options.source.data),
            "conversations": len(setup.training),
            "tokens": int(setup.token_counts.total_tokens),
            "held_out_tau": self._progress.best_tau,
            "levels": setup.eval_levels,
        }

    def _is_undamaged(self, checkpoint_step: int) -> bool:
        """Say whether the kept head opens, and has the weights that the checkpoint recorded."""
        try:
            StoredHead(str(self._folder), self._setup.target.shape, kind=self._setup.kind.name)
            head_step = read_config(self._folder / _CONFIG_FILE)[OWN_KEY]["step"]
        except (EagleError, KeyError):
            return False

        # The digest cannot be compared in two cases. If a run kept a head after its last checkpoint
        # and was then killed, the checkpoint has the digest of an older head. And the checkpoints
        # of earlier releases have no digest.
        expected_digest = self._progress.best_digest
        if head_step > checkpoint_step or expected_digest is None:
            return True
        return expected_digest == _file_digest(self._folder / _WEIGHTS_FILE)


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
