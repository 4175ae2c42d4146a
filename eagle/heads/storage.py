"""Open, check, load and save a head of any kind. docs/formats.md describes the files."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from eagle import registry
from eagle.errors import EagleError, require
from eagle.heads.base import EMBEDDINGS, MEMBERS, OFFSETS, OWN_KEY, Fields, Head, HeadFiles, Tensors
from eagle.nn.architecture import Architecture, config_digest, read_config
from eagle.nn.checkpoint import Checkpoint, locate
from eagle.nn.weights import Placement, check_shapes, load_frozen, stored_shapes, stored_tensors
from eagle.utils.files import atomic

FORMAT_VERSION = 1
BUNDLED_HEAD = Path(__file__).parent / "bundled" / "smollm2-135m-instruct"


@dataclass(frozen=True)
class HeadKind:
    name: str  # As --head spells it.
    cls: type[Head]

    @staticmethod
    def named(name: str) -> "HeadKind":
        found = registry.find("head", name)
        registry.check_interface("head", name, found, Head)
        require(isinstance(found, type), f"--head {name} must be a class, not an instance of one")
        require(
            not registry.written_arguments("head", name),
            f"--head {name}: a head takes no arguments; give its Config class more fields",
        )
        for built_in, path in registry.REGISTRY["head"].items():
            if path == f"{found.__module__}:{found.__name__}":
                return HeadKind(built_in, found)
        return HeadKind(name, found)

    @property
    def is_plugin(self) -> bool:
        return not registry.is_built_in("head", self.name)

    def empty(self, config: Any) -> Head:
        with torch.device("meta"):
            return self.cls(config)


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
        self.target_fingerprint: str | None = own.get("target_fingerprint")
        self._checkpoint = Checkpoint(self._folder)
        self.kind = self._find_kind(fields, own.get("head"), kind)
        self._layout = layout = self.kind.cls.read_layout(fields, self._checkpoint, name, taps)
        self.fields, self.config = layout.fields, self.kind.cls.parse_config(layout.fields, name)
        self._shapes = stored_shapes(self.kind.empty(self.config))
        if target:
            self._check_fit(target)
        self._check_tensors()
        # It holds the target id of each logit, in ascending order. None stands for every token.
        self.vocabulary = self._read_offsets() if self._needs_offsets else layout.vocabulary

    @property
    def has_changed(self) -> bool:
        """Whether the folder now holds other files than when it was opened."""
        return self._modification_times() not in ({}, self._stamp)

    @cached_property
    def identity(self) -> dict[str, str]:
        """Return the hashes by which a resumed run knows that the head is the same."""
        return {
            "head_fingerprint": self._checkpoint.fingerprint(),
            "head_weights": self._checkpoint.digest(),
            "head_config": self._config_digest,
        }

    def embeddings(self) -> Tensor | None:
        """Return the embeddings that the file holds to replace the target's, if it has any."""
        stored = EMBEDDINGS in self._layout.names and EMBEDDINGS not in self._shapes
        return self._read(EMBEDDINGS) if stored else None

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

    def _find_kind(self, fields: Fields, plugin: object, asked: str | None) -> HeadKind:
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
        if given and given.is_plugin:
            return given
        kinds = map(HeadKind.named, reversed(registry.REGISTRY["head"]))
        return next(each for each in kinds if each.cls.recognizes(fields, self._checkpoint.shapes))

    def _read(self, name: str) -> Tensor:
        tensor, rows = self._checkpoint.read(self._layout.names[name]), self._layout.rows.get(name)
        return tensor if rows is None else tensor[rows]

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
        as_stored = {names.get(name, name): shape for name, shape in expected.items()}
        check_shapes(as_stored, found, self.name)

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
    weights = {
        name: each.to("cpu", dtype if each.is_floating_point() else each.dtype, copy=True)
        for name, each in stored_tensors(head).items()
    }
    for name, tensor in weights.items():
        require(tensor.isfinite().all(), f"{name} is not finite in {dtype}; no head was written")
    own = {"format_version": FORMAT_VERSION, **provenance}
    if kind.is_plugin:
        own["head"] = f"{kind.cls.__module__}:{kind.cls.__name__}"
    write_head(folder, kind, HeadFiles(head.config, fields | {OWN_KEY: own}, weights, vocabulary))


def write_head(folder: Path, kind: HeadKind, files: HeadFiles) -> None:
    """The config is written last, so a folder that has a config holds a whole head."""
    config, fields, weights, vocabulary = files
    ids = torch.arange(config.draft_vocab_size) if vocabulary is None else vocabulary.cpu()
    tensors = kind.cls.file_tensors(config, weights, ids)
    with atomic(folder / "model.safetensors") as scratch:
        save_file({n: each.contiguous() for n, each in tensors.items()}, scratch, {"format": "pt"})
    with atomic(folder / "config.json") as scratch:
        scratch.write_text(json.dumps(fields, indent=2) + "\n", encoding="utf-8")


def names_bundled_head(name: str | None) -> bool:
    """The name `bundled` means the bundled head, unless a local path has that name."""
    return name == "bundled" and not Path(name).exists()


def bundled_target_fingerprint() -> str:
    return str(read_config(BUNDLED_HEAD / "config.json")[OWN_KEY]["target_fingerprint"])
