"""A run's checkpoint (docs/reference/formats.md). A new one takes effect when its main file is
replaced.
"""

import logging
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch

from eagle import migrations
from eagle.errors import EagleError, require, some_of
from eagle.heads.base import OWN_KEY
from eagle.nn.checkpoint import load_weights_only
from eagle.train.data.earlier_formats import masker_of
from eagle.train.data.order import Order
from eagle.train.data.reading import TrainingData
from eagle.train.data.skipped import Skipped
from eagle.train.optimizers.pytorch import Backend, require_whole
from eagle.train.setup import Setup
from eagle.utils.files import atomic
from eagle.utils.records import changed_keys, read_config

FORMAT_VERSION = 2
FILE = "checkpoint.pt"
LENGTH = ("epochs", "max_steps")  # A run may be resumed with higher values of these.
_DIVISION = ("ranks", "batch_size", "gradient_accumulation_steps")
# If these are not given, a resumed run keeps its own values.
_DEFAULTS_THAT_CHANGED = ("eval_prompts", "confidence_weight", "eval_text")
_log = logging.getLogger(__name__)


@dataclass
class Progress:
    best_step: int | None = None
    best_tau: float | None = None
    best_digest: str | None = None  # The hash of that head's file.
    first_tau: float | None = None  # These two describe the head of --init-from.
    first_rounds: list[int] | None = None
    wandb_id: str | None = None
    owes_evaluation: bool = False  # A server failed during the last one.


def identity_of(setup: Setup, backend: Backend) -> dict[str, Any]:
    """Return what must stay the same when a run is resumed."""
    return {
        **setup.models.identity,
        "data": setup.corpus.digest(),
        "backend": backend.name,
        "ranks": backend.ranks,
        "scheduler": backend.scheduler,
        **asdict(setup.options.shape),
        **asdict(setup.settings),
    }


def write_checkpoint(
    setup: Setup, step: int, passes: int, progress: Progress, backend: Backend
) -> None:
    state = backend.save(setup.work, step)
    if backend.rank == 0:
        header = {
            "format_version": FORMAT_VERSION,
            "identity": identity_of(setup, backend),
            "step": step,
            "passes": passes,
            "progress": asdict(progress),
            "fields": setup.fields,
            "vocabulary": setup.vocabulary.ids,
        }
        with atomic(setup.work / FILE) as scratch:
            torch.save(header | state, scratch)
    backend.tidy(setup.work, state)


def read_checkpoint(setup: Setup, backend: Backend) -> dict[str, Any] | None:
    """Return the stored state, and give `setup` the head's config and vocabulary from it."""
    path = setup.work / FILE
    if not path.exists():
        return None
    require_whole(path)
    state = load_weights_only(path)
    require(
        isinstance(state, dict) and state.get("format_version") in range(1, FORMAT_VERSION + 1),
        f"{path} is in a checkpoint format that this version cannot read; upgrade eagle-tree",
    )
    stored = migrations.training_options(state["identity"])
    for name in _DEFAULTS_THAT_CHANGED:
        is_possible = setup.options.runs_target or stored[name] != "decoded"
        if getattr(setup.options.training, name) is None and is_possible:
            setup.settings = replace(setup.settings, **{name: stored[name]})
    changed = changed_keys(stored, identity_of(setup, backend))
    if passes := _passes_of(setup, backend, stored, state):
        state["passes"], changed = passes, [key for key in changed if key not in _DIVISION]
        order = Order(setup.training, setup.settings, passes)
        before, now = (
            order.steps_of(*(own[key] for key in LENGTH)) for own in (stored, vars(setup.settings))
        )
        changed = [key for key in changed if key not in LENGTH or now < before]
    if state["format_version"] == 1:
        state |= {"fields": _fields_of_format_1(setup), "vocabulary": setup.vocabulary.ids}
    if changed == ["data"] and (first := _as_first_read(setup, state)):
        _log.warning(
            "this run began with a reading of its data that left out or misplaced parts of it, "
            "such as thoughts, tool calls or system prompts; it continues with the corrected masks"
        )
        state["masks_changed"], changed = True, []
        if state["format_version"] == 1:
            state["vocabulary"] = setup.vocabulary_of(first.training)
    require(
        not changed,
        f"{path} is from a run with a different {some_of(changed)}; "
        "give the same options to resume it, or another --output-dir",
    )
    setup.continue_with(state["fields"], state["vocabulary"])
    return dict(state)


def _passes_of(
    setup: Setup, backend: Backend, stored: dict[str, Any], state: dict[str, Any]
) -> int | None:
    """Return the forward passes that keep a step's global batch, if the options allow that.

    They allow it if they are the same as before, whatever the ranks are, or if they multiply to it.
    """
    settings = setup.settings
    before = int(state.get("passes") or stored["gradient_accumulation_steps"] * stored["ranks"])
    if all(getattr(settings, key) == stored[key] for key in _DIVISION[1:]):
        return before
    now = settings.gradient_accumulation_steps * backend.ranks
    if settings.batch_tokens:
        return now if now == before else None
    return now if now * settings.batch_size == before * stored["batch_size"] else None


def _fields_of_format_1(setup: Setup) -> dict[str, Any]:
    """Format 1 stored neither the head's config nor its vocabulary."""
    fields = setup.start.fields if setup.start else setup.fields
    with suppress(EagleError):
        fields = read_config(setup.work / "best" / "config.json")
        fields.pop(OWN_KEY, None)
    return fields


def _as_first_read(setup: Setup, state: dict[str, Any]) -> TrainingData | None:
    """Return the data as the checkpoint's format read it, if that is the data that it recorded."""
    try:
        masker = masker_of(state["format_version"], setup.target, setup.data.length)
        before = setup.read_data(audits=0, masker=masker, skipped=Skipped(shown=0))
    except EagleError:
        return None
    return before if before.corpus.digest() == state["identity"]["data"] else None
