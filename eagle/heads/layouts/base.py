"""What an adapter is given, what it returns, and the steps that several adapters share."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from eagle.errors import EagleError, require, some_of
from eagle.heads.base import OWN_KEY, Fields, HeadFiles, Tensors
from eagle.nn.architecture import Architecture
from eagle.nn.checkpoint import Checkpoint

EXPORT_KEY = "exported_by"  # It marks an export, whose keys can be read in only one way.
_SAVED_BESIDE_A_TARGET = ("medusa_heads.", "medusa_head.", "speculator.")


@dataclass(frozen=True)
class Folder:
    """A head's folder as it was saved."""

    name: str  # As errors show it.
    fields: Fields
    checkpoint: Checkpoint
    taps: Sequence[int]  # The value of --taps.
    target: Architecture | None

    @property
    def is_ours(self) -> bool:
        return OWN_KEY in self.fields

    @property
    def architectures(self) -> list[str]:
        listed = self.fields.get("architectures") or []
        return list(map(str, listed if isinstance(listed, list) else [listed]))

    @property
    def embedding_scale(self) -> float:
        """Gemma scales its embeddings, and our heads get the result. Others' get the bare table."""
        return self.target.embedding_scale if self.target and not self.is_ours else 1.0

    def refuse_taps(self) -> None:
        require(
            not self.taps,
            f"--taps is for heads that read several layers, and {self.name} reads one",
        )


@dataclass(frozen=True)
class Layout:
    """A head's files, translated from the layout that they were written in into ours."""

    kind: str  # As --head spells it.
    fields: Fields
    names: dict[str, str]  # It maps each tensor's name in our module to its name in the file.
    vocabulary: Tensor | None = None  # It is set if the file has no d2t, but another list of ids.
    rows: Tensors = field(default_factory=dict)  # The rows to take from some stored tensors.
    factors: Tensors = field(default_factory=dict)  # What some stored tensors are multiplied by.
    tensors: Tensors = field(default_factory=dict)  # These come from other files of the folder.
    checkpoint: Checkpoint | None = None  # It is set if the head is only a part of the files.
    # Projects give some keys different meanings. Each entry changes `fields` to another reading.
    readings: Sequence[Fields] = ()


@dataclass(frozen=True)
class Export:
    """A head that is to be written for another engine."""

    kind: str
    files: HeadFiles
    engine: str  # The value of --to.
    target: Architecture | None
    embedding_scale: float  # The target's, which the engine does not apply for a head.


def layer_inputs(outputs: Any, source: str) -> list[int]:
    """Some projects number a tap by the layer that outputs it, so their numbers are one lower."""
    require(
        isinstance(outputs, list) and outputs and all(type(each) is int for each in outputs),
        f"{source}: its taps must be a list of layer numbers",
    )
    return [layer + 1 for layer in outputs]


def refuse_unknown(fields: Fields, known: Collection[str], source: str) -> None:
    if unknown := [key for key, value in fields.items() if key not in known and value is not None]:
        raise EagleError(f"{source} has {some_of(unknown)}, which no block head here applies")


def renamed(folder: Folder, patterns: Mapping[str, str]) -> dict[str, str]:
    """Map our tensor names to a published file's. `patterns` maps theirs to ours."""
    stored = list(folder.checkpoint.shapes)
    if any(name.startswith("model.") for name in stored):  # The file holds the target too.
        stored = [name for name in stored if name.startswith(_SAVED_BESIDE_A_TARGET)]
    names = {}
    for name in stored:
        bare = name.partition(".")[2] if name.startswith(_SAVED_BESIDE_A_TARGET) else name
        matches = ((re.fullmatch(theirs, bare), ours) for theirs, ours in patterns.items())
        names[next((match.expand(ours) for match, ours in matches if match), bare)] = name
    require(len(names) == len(stored), f"{folder.name} holds a tensor under two names")
    return names


def matrix_shape(shapes: Mapping[str, tuple[int, ...]], name: str, source: str) -> tuple[int, ...]:
    require(len(shapes.get(name, ())) == 2, f"{source} has no matrix for {name}")
    return shapes[name]
