"""Open, check, load and save a head of any kind. docs/reference/formats.md describes the files."""

import copy
import json
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from eagle import registry
from eagle.errors import EagleError, require, some_of
from eagle.heads.base import EMBEDDINGS, MEMBERS, OFFSETS, OWN_KEY, Fields, Head, HeadFiles, Tensors
from eagle.heads.changes import with_changes
from eagle.heads.kind import HeadKind
from eagle.heads.layouts.base import Folder, Layout
from eagle.heads.layouts.table import read_layout
from eagle.nn.architecture import Architecture, config_digest
from eagle.nn.checkpoint import Checkpoint
from eagle.nn.hub import locate
from eagle.nn.weights import (
    Placement,
    check_shapes,
    float32_tensors,
    load_frozen,
    stored_shapes,
    stored_tensors,
)
from eagle.utils.files import atomic
from eagle.utils.records import read_config

FORMAT_VERSION = 1
BUNDLED_HEAD = Path(__file__).parent / "bundled" / "smollm2-135m-instruct"
_SHORTEST = 512  # Under a smaller window than this, a head would lose more than it gains.
_log = logging.getLogger(__name__)


class StoredHead:
    """A head's folder. Opening it checks its tensors against its config and against the target."""

    def __init__(
        self,
        name: str,
        target: Architecture | None,
        taps: Sequence[int] = (),
        kind: str | None = None,  # The value of --head, which a plug-in's folder needs.
    ) -> None:
        self.name, self._folder = name, locate(name)
        self._stamp = self._modification_times()
        fields = read_config(self._folder / "config.json")
        own = fields.get(OWN_KEY, {"format_version": FORMAT_VERSION})
        require(
            isinstance(own, dict) and own.get("format_version") == FORMAT_VERSION,
            f"{name} is in a head format that this version cannot read; upgrade eagle-tree",
        )
        self._config_digest = config_digest(fields | {OWN_KEY: None})
        self.provenance: Fields = own if OWN_KEY in fields else {}
        self.target_fingerprint: str | None = own.get("target_fingerprint")
        self._checkpoint, self._target = Checkpoint(self._folder), target
        folder = Folder(name, fields, self._checkpoint, taps, target)
        self.kind, self._layout = self._find_layout(folder, own.get("head"), kind)
        self._checkpoint = self._layout.checkpoint or self._checkpoint
        self.reading: Fields = {}  # How it differs from the usual reading of its config.
        self.embedding_multiplier: float = 1
        try:
            self._parse(self._layout.fields)
        except EagleError:  # The usual reading may name a layer that the target lacks.
            self.fields = self._layout.fields
            if not (other := next(filter(None, map(self._read_as, self._layout.readings)), None)):
                raise
            rest = [each for each in self._layout.readings if other.fields | each != other.fields]
            self._layout = replace(self._layout, readings=rest)
            self._parse(other.fields)
        self._shapes = stored_shapes(self.kind.empty(self.config))
        self._check_tensors()
        # It holds the target id of each logit, in ascending order. None stands for every token.
        self.vocabulary = self._read_offsets() if self._needs_offsets else self._layout.vocabulary

    @property
    def readings(self) -> list["StoredHead"]:
        """Return the head in each way that its config can be meant. The usual way comes first."""
        if not self._layout.readings:
            return [self]
        return list(filter(None, map(self._read_as, [{}, *self._layout.readings])))

    def changed(self, changes: Fields) -> "StoredHead":
        """Return the head with some keys of its config replaced. Its tensors must still fit."""
        other, changes = copy.copy(self), dict(changes)
        other._layout = replace(self._layout, readings=())
        other.embedding_multiplier = factor = changes.pop("embedding_multiplier", 1)
        require(
            type(factor) in (int, float) and 0 < factor < math.inf,
            "--head-config: embedding_multiplier must be a positive number",
        )
        if changes.get("draft_vocab_size", ...) is None and not self.has_output_layers:
            names = {k: v for k, v in self._layout.names.items() if k not in (OFFSETS, MEMBERS)}
            other._layout, other.vocabulary = replace(other._layout, names=names), None
        rope = self.config.rope_parameters
        other._parse(with_changes(self.fields, changes, rope))
        for key in changes.keys() - self.fields.keys():
            without = with_changes(
                self.fields, {k: changes[k] for k in changes.keys() - {key}}, rope
            )
            is_read = self.kind.parse_config(without, self.name) != other.config
            if not (is_read or hasattr(other.config, key)):
                _log.warning("--head-config: %s changes nothing in %s", key, self.name)
        other._shapes = stored_shapes(self.kind.empty(other.config))
        other._check_tensors()
        return other

    @property
    def trained_length(self) -> int | None:
        """A head that does not record it is taken at its config's word."""
        shape, training = getattr(self.config, "shape", None), self.provenance.get("training")
        length = training.get("max_length") if isinstance(training, dict) else None
        return shape and max(length if type(length) is int else shape.rope.positions, _SHORTEST)

    @property
    def has_output_layers(self) -> bool:
        return bool(self.kind.empty(self.config).output_layers())

    def _read_as(self, changes: Fields) -> "StoredHead | None":
        other = copy.copy(self)
        other.reading, other._layout = changes, replace(self._layout, readings=())
        try:
            other._parse(self.fields | changes)
        except EagleError:
            return None
        return other

    def _parse(self, fields: Fields) -> None:
        self.fields, self.config = fields, self.kind.parse_config(fields, self.name)
        if self._target:
            self._check_fit(self._target)

    @property
    def has_changed(self) -> bool:
        """Whether the folder now holds other files than when it was opened."""
        return self._modification_times() not in ({}, self._stamp)

    @cached_property
    def identity(self) -> dict[str, str]:
        """Return the hashes by which a resumed run knows that the head is the same."""
        return {
            "head_fingerprint": self._checkpoint.fingerprint(),
            "head_weights": self._checkpoint.digest(*self._layout.tensors.values()),
            "head_config": self._config_digest,
        }

    def embeddings(self) -> Tensor | None:
        """Return the embeddings that the file holds to replace the target's, if it has any."""
        stored = EMBEDDINGS in self._layout.names and EMBEDDINGS not in self._shapes
        return self._read(EMBEDDINGS) if stored else None

    def require_embeddings(self, of_target: Callable[[], Tensor]) -> None:
        """Refuse to train a head whose own embeddings are not the target's."""
        if (table := self.embeddings()) is not None:
            theirs = of_target().to(table)
            require(
                table.shape == theirs.shape and torch.allclose(table, theirs, 1e-2, 1e-6),
                f"{self.name} has other embeddings than the target's, which training uses",
            )

    def weights(self) -> Tensors:
        return {name: self._read(name) for name in self._shapes}

    def files(self) -> HeadFiles:
        """Return all that the folder holds, including any embeddings of its own."""
        weights = self.weights()
        if (embeddings := self.embeddings()) is not None:
            weights[EMBEDDINGS] = embeddings
        return HeadFiles(self.config, self.fields, weights, self.vocabulary)

    def load(self, placement: Placement) -> Head:
        head = self.kind.empty(self.config)
        load_frozen(head, self._read, placement, pack=head.packs_linear_layers)
        return head.eval()

    def _find_layout(
        self, folder: Folder, plugin: object, asked: str | None
    ) -> tuple[HeadKind, Layout]:
        """A config never imports code by itself, so a plug-in must be named again."""
        given = HeadKind.named(asked) if asked else None
        if plugin:
            if not (given and given.is_plugin):
                raise EagleError(
                    f"{self.name} holds a plug-in head; if you trust its code, add --head {plugin}"
                )
            require(
                given.cls.__name__ == str(plugin).partition(":")[2],
                f"{self.name} was trained with --head {plugin}, not with --head {given.name}",
            )
        # A plug-in that extends a built-in kind is stored as that kind is.
        if given and given.is_plugin and not any(map(given.extends, registry.REGISTRY["head"])):
            folder.refuse_taps()
            return given, Layout(
                given.name, folder.fields, {n: n for n in folder.checkpoint.shapes}
            )
        if (layout := read_layout(folder)) is None:
            raise EagleError(
                f"{self.name} is a head in an unknown layout "
                f"({some_of(folder.architectures) or 'its config names no architecture'}); "
                "docs/how-to/interchange.md lists the known ones"
            )
        return given if given and given.is_plugin else HeadKind.named(layout.kind), layout

    def _read(self, name: str) -> Tensor:
        layout = self._layout
        if name in layout.tensors:
            return layout.tensors[name]
        tensor = self._checkpoint.read(layout.names[name])
        tensor = tensor[layout.rows[name]] if name in layout.rows else tensor
        return tensor * layout.factors[name] if name in layout.factors else tensor

    def _modification_times(self) -> dict[str, tuple[int, int]]:
        files = {file.name: file.stat() for file in self._folder.glob("*.*") if file.is_file()}
        return {name: (each.st_mtime_ns, each.st_ino) for name, each in files.items()}

    def _check_fit(self, target: Architecture) -> None:
        sizes = {
            "hidden_size": self.config.target_hidden_size,
            "vocab_size": self.config.vocab_size,
        }
        for size, ours in sizes.items():
            require(
                ours == getattr(target, size),
                f"the head {self.name} does not fit this target: its {size} is {ours} and the "
                f"target's is {getattr(target, size)}; give the --base-model-path that it was "
                "trained for",
            )
        self.config.taps_in(target)

    @property
    def _needs_offsets(self) -> bool:
        is_reduced = self.config.draft_vocab_size < self.config.vocab_size
        return is_reduced and self._layout.vocabulary is None

    def _check_tensors(self) -> None:
        config, names, expected = self.config, self._layout.names, dict(self._shapes)
        if EMBEDDINGS in names or config.embedding_size != config.target_hidden_size:
            expected.setdefault(EMBEDDINGS, (config.vocab_size, config.embedding_size))
        if OFFSETS in names or self._needs_offsets:
            expected[OFFSETS] = (config.draft_vocab_size,)
        if MEMBERS in names:
            expected[MEMBERS] = (config.vocab_size,)
        found = {stored: self._checkpoint.shapes[stored] for stored in names.values()}
        for name, rows in self._layout.rows.items():
            found[names[name]] = (len(rows), *found[names[name]][1:])
        found |= {name: tuple(tensor.shape) for name, tensor in self._layout.tensors.items()}
        as_stored = {names.get(name, name): shape for name, shape in expected.items()}
        check_shapes(as_stored, found, self.name)
        floating = stored_tensors(self.kind.empty(config))
        weights = [name for name, each in floating.items() if each.is_floating_point()]
        self._checkpoint.require_floating(names[n] for n in (*weights, EMBEDDINGS) if n in names)

    def _read_offsets(self) -> Tensor:
        offsets = self._read(OFFSETS).long()
        ids = torch.arange(len(offsets)) + offsets
        require(
            ids[0] >= 0 and ids[-1] < self.config.vocab_size and (ids.diff() > 0).all(),
            f"{self.name}: {OFFSETS} must hold offsets to ascending ids of the vocabulary",
        )
        require(
            MEMBERS not in self._layout.names
            or torch.equal(self._read(MEMBERS).nonzero()[:, 0], ids),
            f"{self.name}: {OFFSETS} and {MEMBERS} name different tokens, so one of them is stale",
        )
        return ids


def save_head(
    folder: Path,
    kind: HeadKind,
    head: Head,
    fields: Fields,
    *,
    provenance: dict[str, Any],
    vocabulary: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
) -> None:
    weights = rounded_weights(head, dtype)
    own = {"format_version": FORMAT_VERSION, **provenance}
    if kind.is_plugin:
        own["head"] = f"{kind.cls.__module__}:{kind.cls.__name__}"
    write_head(folder, kind, HeadFiles(head.config, fields | {OWN_KEY: own}, weights, vocabulary))


def rounded_weights(head: Head, dtype: torch.dtype) -> Tensors:
    """Return a copy of a head's weights on the CPU. Buffers and routers are not rounded."""
    unrounded = {name for name, _ in head.named_buffers()} | float32_tensors(head)
    weights = {}
    for name, tensor in stored_tensors(head).items():
        is_rounded = tensor.is_floating_point() and name not in unrounded
        weights[name] = tensor.to("cpu", dtype if is_rounded else tensor.dtype, copy=True)
    return weights


def file_tensors(kind: HeadKind, files: HeadFiles) -> Tensors:
    config, _, weights, vocabulary = files
    for name, tensor in weights.items():
        require(
            tensor.isfinite().all(), f"{name} is not finite in {tensor.dtype}; no head was written"
        )
    ids = torch.arange(config.draft_vocab_size) if vocabulary is None else vocabulary.cpu()
    return kind.cls.file_tensors(config, weights, ids)


def write_head(folder: Path, kind: HeadKind, files: HeadFiles) -> None:
    """The config is written last, so a folder that has a config holds a whole head."""
    tensors = file_tensors(kind, files)
    with atomic(folder / "model.safetensors") as scratch:
        save_file({n: each.contiguous() for n, each in tensors.items()}, scratch, {"format": "pt"})
    with atomic(folder / "config.json") as scratch:
        scratch.write_text(json.dumps(files.fields, indent=2) + "\n", encoding="utf-8")


def head_path(name: str) -> str:
    """The name `bundled` means the bundled head, unless a local path has that name."""
    return str(BUNDLED_HEAD) if name == "bundled" and not Path(name).exists() else name


def plugin_of(name: str) -> object:
    """Return the plug-in class that a head's config names, if it names one."""
    own = read_config(locate(name) / "config.json").get(OWN_KEY)
    return own.get("head") if isinstance(own, dict) else None
