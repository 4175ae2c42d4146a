"""Open and load a trained head of any kind, such as EAGLE, Medusa, DFlash or MTP.

A head is a small network that predicts the next tokens from the target's hidden states. The
networks and their drafting are in `eagle.heads`. This file finds a head's files, checks them
against the target, and connects the head to the parts of the target that it borrows: the
embeddings, the output layer and the fast kernels.

Without --ea-model-path, the head is the MTP head in the target's checkpoint if there is one.
Otherwise it is the head that is bundled with this package, which suits only the default target.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from eagle.core.step_downs import StepDowns
from eagle.drafters.following import HeadFollower
from eagle.drafters.loader import DrafterLoader
from eagle.drafters.readings import best_reading
from eagle.drafters.tree_trial import grow_trial_tree
from eagle.errors import EagleError, Unsupported, require
from eagle.heads.base import HeadDrafter, Layer
from eagle.heads.compiled import CompiledHead
from eagle.heads.files import OWN_KEY, Fields
from eagle.heads.mtp.tensors import holds_mtp_head
from eagle.heads.storage import BUNDLED_HEAD, StoredHead, head_path
from eagle.models.decoder import LoadedDecoder
from eagle.models.loaded import Models
from eagle.models.placement import Placement
from eagle.models.target import Target
from eagle.nn.cache import AttentionLayers
from eagle.nn.elementwise import use_ops
from eagle.options import DEFAULT_TARGET, MAX_LEVELS, DraftOptions, Precision, json_object
from eagle.utils.records import read_config


class HeadLoader(DrafterLoader):
    """The loader of every trained head. `--drafter head` accepts whichever kind the files hold."""

    # These are the names of the options that say where the drafter is, and how to read it.
    reads = ("ea_model_path", "head", "taps", "head_config", "adapt")
    quantizes = True  # --quantize-drafter applies to this drafter.

    def __init__(self, name: str, models: Models, options: DraftOptions) -> None:
        super().__init__(name, models, options)
        self._config_overrides = options.head_config
        changes = None
        if options.head_config is not None:
            changes = json_object(options.head_config, "head_config")
        self.head = open_head(models, options.ea_model_path, options.taps, options.head, changes)

        self.name = self.head.kind.cls.drafter_name
        self.vocab_size = self.head.config.draft_vocab_size
        self.levels = self.head.config.levels or MAX_LEVELS
        self.trained_length = self.head.trained_length
        self._choose_precision(fastest="int8")

    @classmethod
    def open(cls, name: str, models: Models, options: DraftOptions) -> Self:
        """Open the head, and check that it is of the kind that --drafter `name` asks for."""
        path = options.ea_model_path
        if not path:
            default_drafter = "mtp" if own_head(models.target) else "eagle"
            require(
                name in ("head", default_drafter),
                f"--drafter {name} needs --ea-model-path; `eagle train --head {name}` makes a head",
            )

        loader = super().open(name, models, options)
        require(name in ("head", loader.name), f"{path} needs --drafter {loader.name}")
        return loader

    @property
    def record(self) -> dict[str, Any]:
        """The fields that identify the head in a run's answer file."""
        is_bundled = self.head.name == str(BUNDLED_HEAD)
        record = {
            "ea_model_path": "bundled" if is_bundled else self.head.name,
            **self.head.identity,
            "taps": self.head.config.taps_in(self._models.target.shape),
        }
        # If the head's config is ambiguous, `reading` says which meaning was chosen. It is empty
        # for the default meaning.
        if self.head.reading:
            record["head_reading"] = self.head.reading
        # With these options, `eagle stats --pool-seeds` finds the heads that share a recipe.
        # They no longer describe a head that has since learnt under --adapt.
        if "training" in self.head.provenance and "adapted" not in self.head.provenance:
            record["head_training"] = self.head.provenance["training"]
        if "images" in self.head.provenance:
            record["head_images"] = self.head.provenance["images"]
        record["head_changes"] = self._config_overrides  # This is the value of --head-config.
        return record

    @property
    def is_stale(self) -> bool:
        return self.head.has_changed

    def load(self) -> HeadDrafter:
        return load_head(self._models, self.head, self.precision)


def open_head(
    models: Models,
    path: str | None,
    taps: Sequence[int] = (),
    kind: str | None = None,
    changes: Fields | None = None,
) -> StoredHead:
    """Open the head at `path`, or the target's default head, and check it against the target.

    `changes` comes from --head-config, and overrides the same keys in the head's config. Some
    configs have several possible meanings, called *readings*. Without `changes`, the head drafts a
    short text under each reading, and the best reading is kept. That test loads the target's
    weights.
    """
    target = models.target
    folder = head_path(path) if path else _default_head(target)
    if folder == str(BUNDLED_HEAD):
        _check_bundled_head_fits(target, was_asked_for=bool(path))

    try:
        head = StoredHead(folder, target.shape, taps, kind)
    except EagleError as error:
        if kind and not path:
            raise EagleError(
                f"--head {kind} cannot open the target's default head; give your head's folder as "
                f"--ea-model-path ({error})"
            ) from None
        raise
    head.take_mtp_tensors_of(target)
    if target.fingerprint and head.target_fingerprint not in (None, *target.ancestors):
        logging.getLogger(__name__).warning(
            "%s was trained on other weights than %s: the output stays exact, "
            "but acceptance may be low",
            path,
            target.name,
        )

    if changes is not None:
        return head.changed(changes)
    return best_reading(models, head, load=partial(load_head, models))


def own_head(target: Target) -> str | None:
    """Return the target's folder if its checkpoint holds an MTP head, and otherwise None."""
    folder = target.weights_folder
    if folder and holds_mtp_head(folder):
        return str(folder)
    return None


def _default_head(target: Target) -> str:
    """Return the target's folder if it holds an MTP head, or else the bundled head's folder."""
    mtp_folder = own_head(target)
    return str(BUNDLED_HEAD) if mtp_folder is None else mtp_folder


def has_default_head(target: Target) -> bool:
    """Return whether a head can draft for `target` without --ea-model-path."""
    return own_head(target) is not None or _is_target_of_bundled_head(target)


def _is_target_of_bundled_head(target: Target) -> bool:
    """Return whether `target` has, or began with, the weights that the bundled head is for."""
    config = read_config(BUNDLED_HEAD / "config.json")
    return config[OWN_KEY]["target_fingerprint"] in target.ancestors


def _check_bundled_head_fits(target: Target, *, was_asked_for: bool) -> None:
    """Raise `EagleError` unless the bundled head may draft for `target`.

    A target can have the right sizes without being a fine-tune of the model that the head was
    trained for. So unless the target has exactly that model's weights, the user must ask for the
    head with `--ea-model-path bundled`.
    """
    config = read_config(BUNDLED_HEAD / "config.json")
    alternatives = (
        "another --ea-model-path or --drafter-path, train a head, or use --drafter lookup or none"
    )
    require(
        config["hidden_size"] == target.hidden_size and config["vocab_size"] == target.vocab_size,
        f"the bundled head fits only {DEFAULT_TARGET} and its fine-tunes; for {target.name} give "
        f"{alternatives}",
    )
    require(
        was_asked_for or _is_target_of_bundled_head(target),
        f"{target.name} has other weights than {DEFAULT_TARGET}. If it is a fine-tune of that, "
        f"or a quantized form, give --ea-model-path bundled. Otherwise give {alternatives}",
    )


def load_head(
    models: Models, stored: StoredHead, precision: Precision | None = None
) -> HeadDrafter:
    """Read a head's weights, and return it as a drafter for the target in `models`."""
    placement = replace(models.draft_placement, precision=precision or "none")
    decoder = models.decoder
    head = stored.load(placement)
    embed = _embedding_layer(stored, decoder, placement)

    # A head without output layers of its own uses the target's, cut down to the head's vocabulary.
    draft_ids = stored.vocabulary
    output_layers: Sequence[Layer] | None = head.output_layers()
    if not output_layers:
        output_layers = [models.draft_lm_head(draft_ids, precision)]
    if draft_ids is not None:
        draft_ids = draft_ids.to(placement.device)

    # This empty tensor only tells the drafter which device and type its cache should have.
    like = torch.empty(0, device=placement.device, dtype=placement.dtype)
    taps = stored.config.taps_in(models.target.shape)
    drafter = HeadDrafter(head, embed, output_layers, draft_ids, like, taps)
    drafter.skips_images = stored.skips_images

    # A head with attention has a cache, which counts towards the engine's memory.
    attention_shape = getattr(stored.config, "shape", None)
    if attention_shape:
        numbers_per_token = AttentionLayers.of(attention_shape).numbers_per_token
        models.add_drafter_cache(drafter.pages, numbers_per_token * placement.dtype.itemsize)

    # Test the kernels that grow trees, and record any fallback to slower code (a "step down").
    # The result is cached. `attach_to_target` asks for it again, and gives the drafter the kernels.
    _tree_ops, fallbacks = placement.backend.checked_tree_ops(grow_trial_tree)
    models.drafter_step_downs += fallbacks
    attach_to_target(decoder, drafter, placement)
    follower = HeadFollower(drafter, stored, models.target)
    drafter.follower = follower  # `models` refers to it only weakly.
    models.followers.add(follower)

    # `vars` looks only at the head's own class, because `compiles_levels` is not inherited.
    if placement.can_fuse and vars(type(head)).get("compiles_levels"):
        try:
            follower.compiled = CompiledHead(drafter, placement.backend)
            drafter.start_compiled = follower.compiled.start
        except Unsupported as error:
            fallbacks = StepDowns("the head")
            fallbacks.add(without="compiled levels", cause=str(error))
            models.drafter_step_downs += fallbacks
    return drafter


def attach_to_target(
    decoder: LoadedDecoder, drafter: HeadDrafter, placement: Placement
) -> HeadDrafter:
    """Give `drafter` the embeddings and kernels that it shares with the target, and return it.

    The head looks up any embeddings that it needs in advance, such as a mask token's. It also gets
    the fast kernels that have passed their self-checks.
    """
    embed = drafter.embed
    drafter.head.read_embeddings(lambda tokens: embed(tokens.to(placement.device)))
    use_ops(drafter.head, decoder.ops)
    drafter.attention = decoder.attention
    # These are the fastest tree operations that grow a small test tree correctly.
    tree_ops, _fallbacks = placement.backend.checked_tree_ops(grow_trial_tree)
    drafter.tree_ops = tree_ops
    return drafter


def _embedding_layer(stored: StoredHead, decoder: LoadedDecoder, placement: Placement) -> Layer:
    """Return the head's embedding lookup. It uses the head's stored table, or else the target's."""
    embed: Layer = decoder.embed
    table = stored.embeddings()
    if table is not None:
        embed = partial(_look_up, table.to(placement.device), placement.dtype)
    if stored.embedding_multiplier != 1:
        embed = partial(_scaled, embed, stored.embedding_multiplier)
    return embed


def _look_up(table: Tensor, dtype: torch.dtype, tokens: Tensor) -> Tensor:
    return table[tokens].to(dtype)


def _scaled(embed: Layer, factor: float, tokens: Tensor) -> Tensor:
    return embed(tokens) * factor
