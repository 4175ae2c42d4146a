"""Open, check and load a head of any kind. docs/reference/formats.md describes the files.

Opening a folder has three steps. An adapter from `layouts/` recognizes it, and translates its
config and the names of its tensors into ours. The head's kind parses that config. Then the stored
tensors are compared with the tensors of an empty head. No weight is read until the head is loaded.

A *layout* is one project's way of naming a head's tensors and config keys. Some projects' configs
are ambiguous, and each possible meaning of such a config is called a *reading*. A head's *taps* are
the target's layers whose hidden states it reads.

A head may draft only some of the target's tokens, its *draft vocabulary*. Two tensors of its file
then say which. `d2t` (draft to target) holds the offset from each draft id to its target id. `t2d`
is a mask of the target ids that the head can draft. The constants `OFFSETS` and `MEMBERS` are the
strings "d2t" and "t2d".
"""

import copy
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from eagle import registry
from eagle.errors import EagleError, require, some_of
from eagle.heads.base import Head
from eagle.heads.changes import with_changes
from eagle.heads.files import EMBEDDINGS, MEMBERS, OFFSETS, OWN_KEY, Fields, HeadFiles, Tensors
from eagle.heads.kind import HeadKind
from eagle.heads.layouts.base import Folder, Layout
from eagle.heads.layouts.table import read_layout
from eagle.heads.mtp.tensors import mtp_tensors
from eagle.models.frozen import load_frozen
from eagle.models.placement import Placement
from eagle.models.target import Target
from eagle.nn.architecture import Architecture, config_digest
from eagle.nn.checkpoint import Checkpoint
from eagle.nn.hub import locate
from eagle.nn.weights import check_shapes, stored_shapes, stored_tensors
from eagle.utils.records import read_config

FORMAT_VERSION = 1
BUNDLED_HEAD = Path(__file__).parent / "bundled" / "smollm2-135m-instruct"

# The engine may limit a head's context to the length of the texts that the head was trained on.
# The limit is never below this many tokens. Cutting the context further would lower acceptance more
# than running on longer texts than in training does.
_MIN_TRAINED_LENGTH = 512
_log = logging.getLogger(__name__)


class StoredHead:
    """A head's folder. Opening it checks its tensors against its config and against the target."""

    name: str
    """The folder's path or Hub id."""
    kind: HeadKind
    """The kind of head that the folder holds."""
    fields: Fields
    """The head's config.json, translated into our layout."""
    config: Any
    """The `HeadConfig` that `fields` describe."""
    vocabulary: Tensor | None
    """The target id of each of the head's logits, ascending. None means the whole vocabulary."""
    provenance: Fields
    """What this project recorded about the head. It is empty for another project's head."""
    target_fingerprint: str | None
    """The hash of the target's weights that the head was trained on, if that was recorded."""
    reading: Fields
    """The config keys that this reading changes. It is empty for the default reading."""
    embedding_multiplier: float
    """A factor on the head's input embeddings, which only --head-config sets."""

    def __init__(
        self,
        name: str,
        target: Architecture | None,
        taps: Sequence[int] = (),
        kind: str | None = None,
    ) -> None:
        """Open the folder or Hub id `name`. If `target` is given, check that the head fits it.

        `taps` is the value of --taps. `kind` is the value of --head, which is needed only to open a
        plug-in head.
        """
        self.name = name
        self.reading = {}
        self.embedding_multiplier = 1
        self._target = target
        self._folder = locate(name)
        self._stamps_at_opening = self._file_stamps()

        stored_fields = read_config(self._folder / "config.json")
        self.provenance = _checked_provenance(stored_fields, name)
        self.target_fingerprint = self.provenance.get("target_fingerprint")
        # The provenance does not affect what the head computes, so the hash leaves it out.
        fields_without_provenance = stored_fields | {OWN_KEY: None}
        self._config_digest = config_digest(fields_without_provenance)

        folder = Folder(name, stored_fields, Checkpoint(self._folder), taps, target)
        self._config_name = folder.config_name
        self.kind, self._layout = _recognize(folder, self.provenance.get("head"), kind)
        self._checkpoint = folder.checkpoint
        if self._layout.checkpoint is not None:
            self._checkpoint = self._layout.checkpoint

        self._parse_first_valid_reading()
        self._check_tensors()
        self.vocabulary = self._layout.vocabulary
        if self._needs_d2t:  # The draft vocabulary must still be read from the file.
            self.vocabulary = self._read_vocabulary()

    # What is known of the head without loading it.

    @property
    def skips_images(self) -> bool:
        """Whether the head was trained without the positions of images (`--head-images skip`)."""
        return self.provenance.get("images") == "skip"

    @property
    def trained_length(self) -> int | None:
        """The length of the texts that the head was trained on, or None if it has no attention.

        If the head does not record that length, its max_position_embeddings is used.
        """
        shape = getattr(self.config, "shape", None)
        if shape is None:
            return None

        length = shape.rope.positions
        training = self.provenance.get("training")
        if isinstance(training, dict) and type(training.get("max_length")) is int:
            length = training["max_length"]
        return max(length, _MIN_TRAINED_LENGTH)

    @property
    def has_output_layers(self) -> bool:
        """Whether the head has its own output layers, and does not use the target's."""
        return bool(self.kind.empty(self.config).output_layers())

    @property
    def has_changed(self) -> bool:
        """Whether the folder's files have changed since it was opened.

        A folder that has been removed or emptied does not count, as it offers nothing newer.
        """
        stamps = self._file_stamps()
        return bool(stamps) and stamps != self._stamps_at_opening

    @cached_property
    def identity(self) -> dict[str, str]:
        """The hashes by which a resumed run knows that the head is the same.

        `head_fingerprint` hashes only each tensor's first row. `head_weights` hashes every weight.
        """
        tensors_in_other_files = self._layout.tensors.values()
        return {
            "head_fingerprint": self._checkpoint.fingerprint(),
            "head_weights": self._checkpoint.digest(*tensors_in_other_files),
            "head_config": self._config_digest,
        }

    # Variants of the head with another config.

    @property
    def readings(self) -> list["StoredHead"]:
        """The head under each meaning that its config may have, with the default one first.

        Most configs have only one. A reading that does not fit the target is left out.
        """
        if not self._layout.readings:
            return [self]
        candidates = [self._read_as(reading) for reading in [{}, *self._layout.readings]]
        return [head for head in candidates if head is not None]

    def changed(self, changes: Fields) -> "StoredHead":
        """Return the head with the keys of --head-config applied. Its tensors must still fit."""
        changes = dict(changes)
        head = self._copy_without_readings()

        multiplier = changes.pop("embedding_multiplier", 1)
        require(
            type(multiplier) in (int, float) and 0 < multiplier < math.inf,
            "--head-config: embedding_multiplier must be a positive number",
        )
        head.embedding_multiplier = multiplier

        # A head that uses the target's output layer can simply drop its draft vocabulary.
        drops_vocabulary = "draft_vocab_size" in changes and changes["draft_vocab_size"] is None
        if drops_vocabulary and not self.has_output_layers:
            head._drop_draft_vocabulary()

        head._parse(with_changes(self.fields, changes, self.config.rope_parameters))
        self._warn_of_ineffective_keys(changes, head.config)
        head._check_tensors()
        return head

    # Reading the weights.

    @property
    def num_weights(self) -> int:
        """The number of weights in the head's files."""
        return sum(math.prod(shape) for shape in self._checkpoint.shapes.values())

    def take_mtp_tensors_of(self, target: Target) -> bool:
        """If this is the target's own MTP head, read it from the target's last update from now on.

        Return whether it is, and whether an update has brought any tensors of it.
        """
        updated_tensors = target.updated_mtp_tensors
        if updated_tensors is None or self._folder != target.weights_folder:
            return False
        tensors = mtp_tensors(read_config(self._folder / "config.json"), updated_tensors)
        assert tensors is not None
        self._checkpoint = tensors
        vars(self).pop("identity", None)  # The cached hashes are those of the earlier tensors.
        return True

    def load(self, placement: Placement) -> Head:
        """Return the head's `nn.Module` with its weights, frozen and ready to draft."""
        head = self.kind.empty(self.config)
        load_frozen(head, self._read_tensor, placement, pack=head.packs_linear_layers)
        return head.eval()

    def weights(self) -> Tensors:
        """Read all the head's tensors, named as in its `nn.Module` and not as in the file."""
        return {name: self._read_tensor(name) for name in self._module_shapes}

    def embeddings(self) -> Tensor | None:
        """Read the embeddings that the file holds to replace the target's, if it has any.

        A table that is a part of the head's `nn.Module` does not count.
        """
        if EMBEDDINGS not in self._layout.names or EMBEDDINGS in self._module_shapes:
            return None
        return self._read_tensor(EMBEDDINGS)

    def files(self) -> HeadFiles:
        """Read the whole head into memory, including any embedding table that its file holds."""
        weights = self.weights()
        embeddings = self.embeddings()
        if embeddings is not None:
            weights[EMBEDDINGS] = embeddings
        return HeadFiles(self.config, self.fields, weights, self.vocabulary)

    def require_embeddings(self, read_target_embeddings: Callable[[], Tensor]) -> None:
        """Refuse to train a head whose file holds other embeddings than the target's."""
        embeddings = self.embeddings()
        if embeddings is None:
            return
        target_embeddings = read_target_embeddings().to(embeddings)
        # The tolerance allows for a copy that was rounded to 16 bits.
        require(
            embeddings.shape == target_embeddings.shape
            and torch.allclose(embeddings, target_embeddings, rtol=1e-2, atol=1e-6),
            f"{self.name} has other embeddings than the target's, which training uses",
        )

    def _read_tensor(self, name: str) -> Tensor:
        """Read the tensor `name` of the head's `nn.Module`, converted as the layout says."""
        layout = self._layout
        if name in layout.tensors:
            return layout.tensors[name]

        tensor = self._checkpoint.read(layout.names[name])
        if name in layout.rows:
            tensor = tensor[layout.rows[name]]
        if name in layout.factors:
            tensor = tensor * layout.factors[name]
        return tensor

    def _read_vocabulary(self) -> Tensor:
        """Return the target id of each logit, from the offsets in d2t. Check them against t2d."""
        offsets = self._read_tensor(OFFSETS).long()
        ids = torch.arange(len(offsets)) + offsets
        require(
            ids[0] >= 0 and ids[-1] < self.config.vocab_size and (ids.diff() > 0).all(),
            f"{self.name}: {OFFSETS} must hold offsets to ascending ids of the vocabulary",
        )
        if MEMBERS in self._layout.names:
            member_ids = self._read_tensor(MEMBERS).nonzero()[:, 0]
            require(
                torch.equal(member_ids, ids),
                f"{self.name}: {OFFSETS} and {MEMBERS} name different tokens, "
                "so one of them is stale",
            )
        return ids

    # Parsing and checking.

    def _parse(self, fields: Fields) -> None:
        """Make `fields` the head's config, after checking them and their fit to the target."""
        self.fields = fields
        self.config = self.kind.parse_config(fields, self._config_name)
        if self._target is not None:
            self._check_fit(self._target)

    def _parse_first_valid_reading(self) -> None:
        """Parse the config under its default reading, or else under the first valid alternative.

        The default reading can be invalid, for example if it names a layer that the target lacks.
        Each alternative is a dict of the config keys that it changes.
        """
        try:
            self._parse(self._layout.fields)
        except EagleError:
            candidates = (self._read_as(reading) for reading in self._layout.readings)
            valid = next((head for head in candidates if head is not None), None)
            if valid is None:
                raise
            self._parse(valid.fields)

            # The valid reading is now the default. Keep only the alternatives that differ from it.
            remaining = [
                reading
                for reading in self._layout.readings
                if (self.fields | reading) != self.fields
            ]
            self._layout = replace(self._layout, readings=remaining)

    def _read_as(self, changes: Fields) -> "StoredHead | None":
        """Return the head under the reading that `changes` give, or None if that is invalid."""
        head = self._copy_without_readings()
        head.reading = changes
        try:
            head._parse(self.fields | changes)
        except EagleError:
            return None
        return head

    def _copy_without_readings(self) -> "StoredHead":
        """Return a copy whose config counts as settled, so that no other reading is tried."""
        head = copy.copy(self)
        head._layout = replace(self._layout, readings=())
        return head

    def _drop_draft_vocabulary(self) -> None:
        names = dict(self._layout.names)
        names.pop(OFFSETS, None)
        names.pop(MEMBERS, None)
        self._layout = replace(self._layout, names=names)
        self.vocabulary = None

    def _warn_of_ineffective_keys(self, changes: Fields, changed_config: object) -> None:
        """Warn of each new key in `changes` that has no effect, because it may be misspelt."""
        for key in changes.keys() - self.fields.keys():
            other_changes = {name: value for name, value in changes.items() if name != key}
            fields = with_changes(self.fields, other_changes, self.config.rope_parameters)
            has_effect = self.kind.parse_config(fields, self._config_name) != changed_config
            # Setting a real field to its default also has no effect, but deserves no warning.
            if not has_effect and not hasattr(changed_config, key):
                _log.warning("--head-config: %s changes nothing in %s", key, self.name)

    def _check_fit(self, target: Architecture) -> None:
        """Refuse a head whose sizes or taps do not fit the target."""
        head_sizes = {
            "hidden_size": self.config.target_hidden_size,
            "vocab_size": self.config.vocab_size,
        }
        for size_name, head_size in head_sizes.items():
            target_size = getattr(target, size_name)
            require(
                head_size == target_size,
                f"the head {self.name} does not fit this target: its {size_name} is {head_size} "
                f"and the target's is {target_size}; give the --base-model-path that it was "
                "trained for",
            )
        self.config.taps_in(target)  # This raises an error if a tap is not a layer of the target.

    @property
    def _needs_d2t(self) -> bool:
        """Whether the head has a draft vocabulary, and the adapter has not supplied its ids."""
        has_draft_vocabulary = self.config.draft_vocab_size < self.config.vocab_size
        return has_draft_vocabulary and self._layout.vocabulary is None

    def _check_tensors(self) -> None:
        """Note the shapes of the tensors that the head needs, and refuse a file that differs."""
        empty_head = self.kind.empty(self.config)
        self._module_shapes = stored_shapes(empty_head)
        check_shapes(self._expected_shapes(), self._shapes_as_read(), self.name)

        module_tensors = stored_tensors(empty_head)
        weights = [name for name, tensor in module_tensors.items() if tensor.is_floating_point()]
        weights.append(EMBEDDINGS)
        names = self._layout.names
        self._checkpoint.require_floating(names[name] for name in weights if name in names)

    def _expected_shapes(self) -> dict[str, tuple[int, ...]]:
        """Return the shape of each tensor that the file should hold, by its name in the file."""
        config = self.config
        names = self._layout.names
        shapes = dict(self._module_shapes)

        # If the head's width differs from the target's, the file must hold its own embeddings.
        if EMBEDDINGS in names or config.embedding_size != config.target_hidden_size:
            shapes.setdefault(EMBEDDINGS, (config.vocab_size, config.embedding_size))
        # A draft vocabulary has an offset for each draft id, and a mask entry for each target id.
        if OFFSETS in names or self._needs_d2t:
            shapes[OFFSETS] = (config.draft_vocab_size,)
        if MEMBERS in names:
            shapes[MEMBERS] = (config.vocab_size,)
        return {names.get(name, name): shape for name, shape in shapes.items()}

    def _shapes_as_read(self) -> dict[str, tuple[int, ...]]:
        """Return the shape that `_read_tensor` would give each tensor, by its name in the file."""
        layout = self._layout
        shapes = {}
        for name, stored_name in layout.names.items():
            shape = self._checkpoint.shapes[stored_name]
            if name in layout.rows:  # Only the listed rows of this tensor are read.
                shape = (len(layout.rows[name]), *shape[1:])
            shapes[stored_name] = shape
        # These tensors come from separate files. The checkpoint has no name for them, so use ours.
        for name, tensor in layout.tensors.items():
            shapes[name] = tuple(tensor.shape)
        return shapes

    def _file_stamps(self) -> dict[str, tuple[int, int]]:
        """Return each file's modification time and inode, which change when it is rewritten."""
        stamps = {}
        for file in self._folder.glob("*.*"):
            if file.is_file():
                status = file.stat()
                stamps[file.name] = (status.st_mtime_ns, status.st_ino)
        return stamps


def _checked_provenance(fields: Fields, name: str) -> Fields:
    """Return what this project recorded in a config.json. Refuse a format that we cannot read."""
    if OWN_KEY not in fields:
        return {}
    provenance = fields[OWN_KEY]
    require(
        isinstance(provenance, dict) and provenance.get("format_version") == FORMAT_VERSION,
        f"{name} is in a head format that this version cannot read; upgrade eagle-tree",
    )
    return provenance


def _recognize(
    folder: Folder, stored_plugin: object, kind_name: str | None
) -> tuple[HeadKind, Layout]:
    """Return the kind and the layout of the head in `folder`.

    `stored_plugin` is the plug-in class that the head's config names. `kind_name` is the value of
    --head.
    """
    plugin = _requested_plugin(folder, stored_plugin, kind_name)

    # A plug-in that extends a built-in kind is stored in that kind's layout. Any other plug-in is
    # stored with the tensor names of its `nn.Module`.
    if plugin is not None and not any(plugin.extends(name) for name in registry.REGISTRY["head"]):
        folder.refuse_taps()
        names = {name: name for name in folder.checkpoint.shapes}
        return plugin, Layout(plugin.name, folder.fields, names)

    layout = read_layout(folder)
    if layout is None:
        detail = "its config names no architecture"
        if folder.architectures:
            detail = some_of(folder.architectures)
        raise EagleError(
            f"{folder.name} is a head in an unknown layout ({detail}); "
            "docs/how-to/interchange.md lists the known ones"
        )
    kind = HeadKind.named(layout.kind) if plugin is None else plugin
    return kind, layout


def _requested_plugin(
    folder: Folder, stored_plugin: object, kind_name: str | None
) -> HeadKind | None:
    """Return the plug-in that --head names, or None if it names none.

    For safety, no code is imported just because a config names it. So if the config records a
    plug-in class, the user must also name that class in --head.
    """
    kind = HeadKind.named(kind_name) if kind_name else None
    if kind is None or not kind.is_plugin:
        require(
            not stored_plugin,
            f"{folder.name} holds a plug-in head; "
            f"if you trust its code, add --head {stored_plugin}",
        )
        return None

    if stored_plugin:
        # Only the class's name must match, because its module may have been moved.
        _, _, stored_class_name = str(stored_plugin).partition(":")
        require(
            kind.cls.__name__ == stored_class_name,
            f"{folder.name} was trained with --head {stored_plugin}, not with --head {kind.name}",
        )
    return kind


def head_path(name: str) -> str:
    """Turn the name `bundled` into the bundled head's folder, unless such a local path exists."""
    if name == "bundled" and not Path(name).exists():
        return str(BUNDLED_HEAD)
    return name


def plugin_of(name: str) -> object:
    """Return the string `module:Class` by which a head's config names its plug-in, or None."""
    provenance = read_config(locate(name) / "config.json").get(OWN_KEY)
    return provenance.get("head") if isinstance(provenance, dict) else None
