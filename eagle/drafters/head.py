"""Draft with a trained head of any kind."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from eagle.drafters.fused_trees import checked_tree_ops
from eagle.drafters.loader import DrafterLoader
from eagle.drafters.readings import best_reading
from eagle.errors import require
from eagle.heads.base import OWN_KEY, Fields, HeadDrafter, Layer
from eagle.heads.mtp.tensors import holds_mtp_head
from eagle.heads.storage import (
    BUNDLED_HEAD,
    StoredHead,
    head_path,
)
from eagle.models.loaded import Models
from eagle.models.target import AnyDecoder, Target
from eagle.nn.cache import AttentionLayers
from eagle.nn.elementwise import use_ops
from eagle.nn.weights import Placement
from eagle.options import DEFAULT_TARGET, MAX_LEVELS, DraftOptions, Precision, json_object
from eagle.utils.records import read_config

# These values of --drafter need no path, for the bundled head and for a target's own.
_BUNDLED_NAMES, _OWN_NAMES = ("head", "eagle"), ("head", "mtp")


class HeadLoader(DrafterLoader):
    reads = ("ea_model_path", "head", "taps", "head_config", "adapt")
    quantizes = True

    def __init__(self, name: str, models: Models, options: DraftOptions) -> None:
        super().__init__(name, models, options)
        self._changes = options.head_config
        changes = None if self._changes is None else json_object(self._changes, "head_config")
        head = open_head(models, options.ea_model_path, options.taps, options.head, changes)
        self.head = head
        self.name, config = head.kind.cls.drafter_name, head.config
        self.vocab_size, self.levels = config.draft_vocab_size, config.levels or MAX_LEVELS
        self.trained_length = head.trained_length
        self._choose_precision("int8")

    @property
    def record(self) -> dict[str, Any]:
        head = self.head
        return {
            "ea_model_path": "bundled" if head.name == str(BUNDLED_HEAD) else head.name,
            **head.identity,
            "taps": head.config.taps_in(self._models.target.shape),
            **({"head_reading": head.reading} if head.reading else {}),
            "head_changes": self._changes,
        }

    @classmethod
    def open(cls, name: str, models: Models, options: DraftOptions) -> Self:
        path = options.ea_model_path
        may_default = _BUNDLED_NAMES if path or not own_head(models.target) else _OWN_NAMES
        require(
            path or name in may_default,
            f"--drafter {name} needs --ea-model-path; `eagle train --head {name}` makes a head",
        )
        loader = super().open(name, models, options)
        require(name in ("head", loader.name), f"{path} needs --drafter {loader.name}")
        return loader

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
    changes: Fields | None = None,  # They settle how its config is read.
) -> StoredHead:
    """Open the head at `path`, or else the target's own or the bundled one, and check it."""
    target = models.target
    folder = head_path(path) if path else own_head(target) or str(BUNDLED_HEAD)
    if folder == str(BUNDLED_HEAD):
        _check_bundled(target, is_named=bool(path))
    head = StoredHead(folder, target.shape, taps, kind)
    if target.fingerprint and head.target_fingerprint not in (None, target.fingerprint):
        logging.getLogger(__name__).warning(
            "%s was trained on other weights than %s: the output stays exact, "
            "but acceptance may be low",
            path,
            target.name,
        )
    if changes is not None:
        return head.changed(changes)
    return best_reading(models, head, partial(load_head, models))


def own_head(target: Target) -> str | None:
    """Return the target's folder, if its checkpoint holds an MTP head."""
    folder = target.weights_folder
    return str(folder) if folder and holds_mtp_head(folder) else None


def has_default_head(target: Target) -> bool:
    bundled = read_config(BUNDLED_HEAD / "config.json")[OWN_KEY]["target_fingerprint"]
    return bool(own_head(target)) or target.fingerprint == bundled


def _check_bundled(target: Target, *, is_named: bool) -> None:
    """It is the default only for its own target, and a fine-tune must name it."""
    config = read_config(BUNDLED_HEAD / "config.json")
    fits = all(
        config[size] == getattr(target.shape, size) for size in ("hidden_size", "vocab_size")
    )
    others = (
        "another --ea-model-path or --drafter-path, train a head, or use --drafter lookup or none"
    )
    require(
        fits,
        f"the bundled head fits only {DEFAULT_TARGET} and its fine-tunes; for {target.name} give "
        + others,
    )
    require(
        is_named or target.fingerprint == config[OWN_KEY]["target_fingerprint"],
        f"{target.name} has other weights than {DEFAULT_TARGET}. If it is a fine-tune of that, "
        f"give --ea-model-path bundled. Otherwise give {others}",
    )


def load_head(
    models: Models, stored: StoredHead, precision: Precision | None = None
) -> HeadDrafter:
    placement = replace(models.draft_placement, precision=precision or "none")
    decoder, ids = models.decoder, stored.vocabulary
    head, like = (
        stored.load(placement),
        torch.empty(0, device=placement.device, dtype=placement.dtype),
    )
    embed: Layer = decoder.embed
    if (embeddings := stored.embeddings()) is not None:
        embed = partial(_look_up, embeddings.to(placement.device), placement.dtype)
    if stored.embedding_multiplier != 1:
        embed = partial(_scaled, embed, stored.embedding_multiplier)
    layers: Sequence[Layer] = head.output_layers() or [models.draft_lm_head(ids, precision)]
    ids = None if ids is None else ids.to(placement.device)
    drafter = HeadDrafter(
        head, embed, layers, ids, like, stored.config.taps_in(models.target.shape)
    )
    if shape := getattr(stored.config, "shape", None):  # Only a head with attention has a cache.
        numbers_per_token = AttentionLayers.of(shape).numbers_per_token
        models.add_drafter_cache(drafter.pages, numbers_per_token * like.itemsize)
    if placement.triton:
        _, step_downs = checked_tree_ops(placement.device)
        models.drafter_step_downs += step_downs
    return beside(decoder, drafter, placement)


def beside(decoder: AnyDecoder, drafter: HeadDrafter, placement: Placement) -> HeadDrafter:
    """Give a head the target's embeddings, and the fast paths that passed the target's check."""
    embed = drafter.embed
    drafter.head.read_embeddings(lambda tokens: embed(tokens.to(placement.device)))
    use_ops(drafter.head, decoder.ops)
    drafter.attention = decoder.attention
    if placement.triton:
        drafter.tree_ops, _ = checked_tree_ops(placement.device)
    return drafter


def _look_up(table: Tensor, dtype: torch.dtype, tokens: Tensor) -> Tensor:
    return table[tokens].to(dtype)


def _scaled(embed: Layer, factor: float, tokens: Tensor) -> Tensor:
    return embed(tokens) * factor
