"""Keep a run from overwriting a model, or a head that it did not write itself."""

from pathlib import Path
from typing import Any

from eagle.errors import EagleError, require
from eagle.heads.card import without_paths
from eagle.heads.files import OWN_KEY
from eagle.train.checkpoint import CHECKPOINT_FILE, Checkpoint
from eagle.train.data.order import Order
from eagle.train.setup import Setup
from eagle.utils.records import read_config

_FILES_THAT_TRAINING_WRITES = ("config.json", "model.safetensors")
_FILES_OF_OTHER_MODELS = ("pytorch_model.bin", "model.safetensors.index.json")
# A finished head counts as written by a run if its config records the run's values for these keys.
_KEYS_THAT_IDENTIFY_A_RUN = ("target", "data", "head", "seed", "lr")


def check_output_folder(folder: Path) -> None:
    """Refuse an --output-dir that holds a model, or a head without a checkpoint beside it."""
    require(folder.is_dir() or not folder.exists(), f"--output-dir {folder} is a file")

    forbidden_files = list(_FILES_OF_OTHER_MODELS)
    # If the folder has a checkpoint, its head may come from the run that is being resumed.
    # `check_may_replace_head` decides that later.
    if not (folder / "training" / CHECKPOINT_FILE).exists():
        forbidden_files += _FILES_THAT_TRAINING_WRITES
    if any((folder / name).exists() for name in forbidden_files):
        raise _occupied_error(folder)


def check_may_replace_head(setup: Setup, checkpoint: Checkpoint) -> None:
    """Refuse to resume a run if it should not replace the finished head in the output folder.

    The run may replace that head only if it wrote the head and still has work to do. That work may
    be further steps, a missed evaluation, or copying a better head into the folder.
    """
    folder = setup.output_dir
    if not (folder / "config.json").exists():
        return
    provenance = read_config(folder / "config.json").get(OWN_KEY)
    if not isinstance(provenance, dict) or not _is_same_run(provenance.get("training"), checkpoint):
        raise _occupied_error(folder)

    settings = setup.settings
    order = Order(setup.training, settings, checkpoint.passes_per_step)
    has_steps_left = checkpoint.step < order.total_steps(settings.epochs, settings.max_steps)
    missed_an_evaluation = checkpoint.progress.owes_evaluation
    has_better_head_to_copy = provenance.get("step") != checkpoint.progress.best_step
    require(
        has_steps_left or missed_an_evaluation or has_better_head_to_copy,
        f"{folder} already holds the finished head of this run; raise --epochs or --max-steps to "
        "extend the run, or choose another --output-dir",
    )


def _is_same_run(head_identity: Any, checkpoint: Checkpoint) -> bool:
    """Say whether the `training` entry of a head's config describes the run of `checkpoint`."""
    if not isinstance(head_identity, dict):
        return False
    return all(
        without_paths(head_identity.get(key)) == without_paths(checkpoint.identity[key])
        for key in _KEYS_THAT_IDENTIFY_A_RUN
    )


def _occupied_error(folder: Path) -> EagleError:
    return EagleError(f"{folder} already holds a head or a model; choose another --output-dir")
