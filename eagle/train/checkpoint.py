"""Write a run's checkpoint, and read it back if the options allow the run to resume.

A checkpoint records the run's identity: its target, its data and its options. A run resumes only
with the same identity, with two exceptions: it may get longer, and it may divide the same global
batch differently. A new checkpoint takes effect only when its main file is replaced, so killing a
run never damages the previous checkpoint. docs/reference/formats.md describes the file.
"""

import inspect
import logging
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch

from eagle import migrations
from eagle.errors import EagleError, require, some_of
from eagle.heads.files import OWN_KEY, Fields
from eagle.nn.checkpoint import load_weights_only
from eagle.registry import NamedObject
from eagle.train.data.earlier_formats import masker_of_format
from eagle.train.data.order import Order
from eagle.train.data.reading import TrainingData
from eagle.train.data.skipped import Skipped
from eagle.train.optimizers.base import HeadOptimizer
from eagle.train.optimizers.checksums import require_undamaged
from eagle.train.setup import Setup
from eagle.utils.files import atomic
from eagle.utils.records import changed_keys, read_config

FORMAT_VERSION = 2
CHECKPOINT_FILE = "checkpoint.pt"

_LENGTH_KEYS = ("epochs", "max_steps")
# These decide how a step's global batch is divided into forward passes.
_DIVISION_KEYS = ("ranks", "batch_size", "gradient_accumulation_steps")
# The defaults of these options differ between releases. Unless the user gives one of them, a
# resumed run keeps the value that it began with.
_OPTIONS_WITH_CHANGED_DEFAULTS = ("eval_prompts", "confidence_weight", "eval_text")

_log = logging.getLogger(__name__)


@dataclass
class Progress:
    """What a run remembers besides its weights. The checkpoint stores these fields by name."""

    best_step: int | None = None
    """The step of the best head so far, which is in the folder `best`."""
    best_tau: float | None = None
    """The best head's tau, or mean number of tokens per round, on held-out text."""
    best_digest: str | None = None
    """A hash of the best head's weights, by which damage to them is noticed."""
    first_tau: float | None = None
    """The held-out tau of the trained head that the run started from, if there is one."""
    first_rounds: list[int] | None = None
    """The rounds that the starting head took on each held-out text."""
    wandb_id: str | None = None
    """The id of the run in Weights & Biases."""
    owes_evaluation: bool = False
    """Whether the saved step may still need its evaluation, because the feature server failed."""


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint that has been found to fit the current options."""

    step: int
    """The number of steps that had been taken."""
    passes_per_step: int
    """How many forward passes a step needs, over all ranks, to keep the global batch size."""
    progress: Progress
    identity: dict[str, Any]
    """The result of `identity_of` when the checkpoint was written."""
    masks_changed: bool
    """Whether the run began under an earlier release that made other loss masks for this data."""
    contents: dict[str, Any]
    """Everything in the file, from which the optimizer takes its own state."""


def identity_of(setup: Setup, optimizer: HeadOptimizer) -> dict[str, Any]:
    """Return what must stay the same when a run is resumed."""
    identity = {
        **setup.models.identity,
        "data": setup.corpus.digest(),
        "backend": optimizer.name,
        "ranks": optimizer.ranks,
        "scheduler": optimizer.scheduler,
        **asdict(setup.options.shape),
        **asdict(setup.settings),
    }
    # A head or a loss may have been given as a Python object. Only its name is stored, because a
    # checkpoint is loaded without running any code.
    return {
        key: str(value) if isinstance(value, NamedObject) else value
        for key, value in identity.items()
    }


def write_checkpoint(
    setup: Setup, optimizer: HeadOptimizer, *, step: int, passes_per_step: int, progress: Progress
) -> None:
    """Replace the run's checkpoint. Every rank must call this."""
    optimizer_state = optimizer.save(setup.work_dir, step)
    if optimizer.rank == 0:
        header = {
            "format_version": FORMAT_VERSION,
            "identity": identity_of(setup, optimizer),
            "step": step,
            "passes": passes_per_step,
            "progress": asdict(progress),
            "fields": setup.fields,  # These are the fields of the head's config.json.
            "vocabulary": setup.vocabulary.ids,
        }
        with atomic(setup.work_dir / CHECKPOINT_FILE) as scratch:
            torch.save(header | optimizer_state, scratch)
    optimizer.remove_older_states(setup.work_dir, optimizer_state)


def read_checkpoint(setup: Setup, optimizer: HeadOptimizer) -> Checkpoint | None:
    """Return the run's checkpoint, or None for a new run. Raise if the options do not fit it.

    This also gives `setup` the head's config, draft vocabulary and defaults from the checkpoint.
    """
    path = setup.work_dir / CHECKPOINT_FILE
    if not path.exists():
        return None
    require_undamaged(path)
    # The file may refer to a head or a loss that was passed in as a Python object, not by name.
    with torch.serialization.safe_globals(_plugins_allowed_in_checkpoint(setup)):
        contents = load_weights_only(path)
    version = contents.get("format_version") if isinstance(contents, dict) else None
    require(
        version in range(1, FORMAT_VERSION + 1),
        f"{path} is in a checkpoint format that this version cannot read; upgrade eagle-tree",
    )

    stored_identity = migrations.training_options(contents["identity"])
    _keep_stored_defaults(setup, stored_identity)
    passes_per_step = _passes_for_the_same_batch(setup, optimizer, stored_identity, contents)
    changes = _forbidden_changes(setup, optimizer, stored_identity, passes_per_step)

    # The data's digest covers its loss masks, so the digest also changes if a release corrects the
    # masks. If the older release's way of reading gives the stored digest, the data itself has not
    # changed.
    original_data = _data_as_older_release_read_it(setup, contents) if changes == ["data"] else None
    if original_data:
        _log.warning(
            "this run began with a reading of its data that left out or misplaced parts of it, "
            "such as thoughts, tool calls or system prompts; it continues with the corrected masks"
        )
        changes = []
    if changes or passes_per_step is None:  # None means that the global batch size has changed.
        raise EagleError(
            f"{path} is from a run with a different {some_of(changes)}; "
            "give the same options to resume it, or another --output-dir"
        )

    if version == 1:
        _resume_format_1(setup, original_data)
    else:
        setup.resume_with(contents["fields"], contents["vocabulary"])
    return Checkpoint(
        step=contents["step"],
        passes_per_step=passes_per_step,
        progress=Progress(**contents["progress"]),
        identity=contents["identity"],
        masks_changed=original_data is not None,
        contents=dict(contents),
    )


def _keep_stored_defaults(setup: Setup, stored_identity: Mapping[str, Any]) -> None:
    """Give `setup` the run's stored value of each option whose default has changed."""
    for name in _OPTIONS_WITH_CHANGED_DEFAULTS:
        is_given = getattr(setup.options.training, name) is not None
        # `--eval-text decoded` needs the whole target in this process. So it cannot be kept if the
        # resumed run uses a server or a sharded target.
        is_impossible = stored_identity[name] == "decoded" and not setup.options.runs_target
        if not is_given and not is_impossible:
            setup.settings = replace(setup.settings, **{name: stored_identity[name]})


def _passes_for_the_same_batch(
    setup: Setup,
    optimizer: HeadOptimizer,
    stored_identity: Mapping[str, Any],
    checkpoint_contents: Mapping[str, Any],
) -> int | None:
    """Return the forward passes per step that keep the run's global batch size, or None.

    If --batch-size and --gradient-accumulation-steps are unchanged, a step keeps its stored number
    of passes, however many ranks now share them. If either has changed, they must still give the
    same global batch with the present ranks. Otherwise the result is None.
    """
    settings = setup.settings
    stored_passes = checkpoint_contents.get("passes")
    if stored_passes is None:  # Earlier releases did not store this number.
        stored_passes = stored_identity["gradient_accumulation_steps"] * stored_identity["ranks"]

    if (
        settings.batch_size == stored_identity["batch_size"]
        and settings.gradient_accumulation_steps == stored_identity["gradient_accumulation_steps"]
    ):
        return int(stored_passes)

    passes = settings.gradient_accumulation_steps * optimizer.ranks
    if settings.batch_tokens:  # Passes are then filled by tokens, so `batch_size` plays no part.
        is_same_batch = passes == stored_passes
    else:
        is_same_batch = (
            passes * settings.batch_size == stored_passes * stored_identity["batch_size"]
        )
    return passes if is_same_batch else None


def _plugins_allowed_in_checkpoint(setup: Setup) -> list[Any]:
    """List the classes and functions that a checkpoint of this run may refer to.

    Some checkpoints of formats 1 and 2 hold a reference to a head or a loss that was given as a
    Python object. Only the objects that the caller has given again are allowed in the file.
    """
    definitions: list[Any] = [NamedObject]
    for name in (setup.options.shape.head, setup.settings.loss):
        if isinstance(name, NamedObject):
            is_definition = inspect.isclass(name.value) or inspect.isfunction(name.value)
            definitions.append(name.value if is_definition else type(name.value))
    return definitions


def _forbidden_changes(
    setup: Setup,
    optimizer: HeadOptimizer,
    stored_identity: dict[str, Any],
    passes_per_step: int | None,
) -> list[str]:
    """Return the keys of the run's identity that have changed in a way that rules out resuming."""
    changes = list(changed_keys(stored_identity, identity_of(setup, optimizer)))
    if passes_per_step is None:  # The global batch has changed, so no change is excused.
        return changes

    allowed_keys = list(_DIVISION_KEYS)
    # The run's length may change too, but only if it does not get shorter.
    order = Order(setup.training, setup.settings, passes_per_step)
    stored_steps = order.total_steps(stored_identity["epochs"], stored_identity["max_steps"])
    if order.total_steps(setup.settings.epochs, setup.settings.max_steps) >= stored_steps:
        allowed_keys += _LENGTH_KEYS
    return [key for key in changes if key not in allowed_keys]


def _data_as_older_release_read_it(
    setup: Setup, contents: Mapping[str, Any]
) -> TrainingData | None:
    """Read the data in the way of the release that wrote the checkpoint.

    Return that data if its digest equals the checkpoint's, and None otherwise.
    """
    try:
        masker = masker_of_format(contents["format_version"], setup.target, setup.data.max_length)
        data = TrainingData(
            setup.options.source,
            setup.settings,
            setup.target,
            len(setup.taps),
            audits=0,  # Only the digest is needed, so no loss mask is checked.
            earlier_masker=masker,
            skipped=Skipped(max_logged=0),
        )
    except EagleError:
        return None
    return data if data.corpus.digest() == contents["identity"]["data"] else None


def _resume_format_1(setup: Setup, original_data: TrainingData | None) -> None:
    """Work out the head's config and draft vocabulary again, because format 1 stored neither.

    `original_data` is the data as the older release read it, from which the run chose its
    vocabulary. It is None if this release reads the data in the same way.
    """
    fields: Fields
    try:
        fields = read_config(setup.work_dir / "best" / "config.json")
        # This key holds our record of how the saved head was made, which is not part of its shape.
        fields.pop(OWN_KEY, None)
    except EagleError:  # The run has not kept a head yet.
        fields = setup.start_head.fields if setup.start_head else setup.fields

    if original_data is None:
        vocabulary = setup.vocabulary.ids
    else:
        vocabulary = setup.vocabulary_of(original_data.training)
    setup.resume_with(fields, vocabulary)
