"""The inputs, results and shared steps of the adapters for other projects' head files.

A *layout* is one project's way of naming a head's tensors and config keys. A *reader* translates a
`Folder` into our layout, and a *writer* converts an `Export` for another engine. A head's *taps*
are the target's layers whose hidden states it reads.
"""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from eagle.errors import require, some_of
from eagle.heads.files import OWN_KEY, Fields, HeadFiles, Tensors
from eagle.nn.architecture import Architecture
from eagle.nn.checkpoint import Checkpoint

EXPORT_KEY = "exported_by"
"""The key of config.json that marks a head as exported by us.

Projects give some keys different meanings. With this mark, a reader need not guess which is meant.
"""

# A file that holds a target together with its head has the head's tensors under these prefixes.
_HEAD_PREFIXES = ("medusa_heads.", "medusa_head.", "speculator.")


@dataclass(frozen=True)
class Folder:
    """A head's folder as it was saved, which is what a reader is given."""

    name: str
    """The folder's path or Hub id, as errors show it."""
    fields: Fields
    """The contents of its config.json."""
    checkpoint: Checkpoint
    """The tensors in the folder."""
    taps: Sequence[int]
    """The value of --taps, which overrides the config's taps."""
    target: Architecture | None
    """The sizes of the target that the head is opened for, if there is one."""

    @property
    def config_name(self) -> str:
        """The path of the folder's config.json, as errors show it."""
        return f"{self.name}/config.json"

    @property
    def is_ours(self) -> bool:
        """Whether this project saved the head."""
        return OWN_KEY in self.fields

    @property
    def architectures(self) -> list[str]:
        """The class names that the config lists under `architectures`."""
        listed = self.fields.get("architectures")
        if not listed:
            return []
        if not isinstance(listed, list):
            return [str(listed)]
        return [str(name) for name in listed]

    @property
    def embedding_scale(self) -> float:
        """The ratio of our input embeddings to the embeddings that the head was trained on.

        Gemma multiplies its embeddings by a scale, and we feed a head the result. Other projects
        train their heads on the unscaled table, so a reader must divide the scale out again.
        """
        if self.target is None or self.is_ours:
            return 1.0
        return self.target.embedding_scale

    def refuse_taps(self) -> None:
        """Raise an error if --taps was given, for a head that reads only the last hidden state."""
        require(
            not self.taps,
            f"--taps is for heads that read several layers, and {self.name} reads one",
        )


@dataclass(frozen=True)
class Layout:
    """A reader's result, which says how to load a folder as one of our heads.

    Its dictionaries are keyed by the tensors' names in our head's `nn.Module`.
    """

    kind: str
    """The kind of head, as --head spells it."""
    fields: Fields
    """The head's config.json, translated into our layout."""
    names: dict[str, str]
    """Each tensor's name in the file."""
    vocabulary: Tensor | None = None
    """The target id of each logit, for a file that lists its draft vocabulary in its own way.

    It is None if the file uses our way, which is the tensor `d2t` of draft-to-target offsets.
    """
    rows: Tensors = field(default_factory=dict)
    """For some tensors, the indices of the stored rows to take, in the order to take them."""
    factors: Tensors = field(default_factory=dict)
    """For some tensors, a factor by which to multiply the stored values."""
    tensors: Tensors = field(default_factory=dict)
    """Tensors that come from a separate file in the folder, such as the mask's embedding."""
    checkpoint: Checkpoint | None = None
    """The head's tensors alone, if the folder's checkpoint also holds a whole target."""
    readings: Sequence[Fields] = ()
    """Other ways to understand the config, each given as the changes that it makes to `fields`.

    Projects give some keys different meanings, and a file does not always show which is meant.
    """


@dataclass(frozen=True)
class Export:
    """A head that is to be written for another engine, which is what a writer is given."""

    kind: str
    """The kind of head, as --head spells it."""
    files: HeadFiles
    """The head in our layout."""
    engine: str
    """The value of --to."""
    target: Architecture | None
    """The sizes of the head's target, if --base-model-path is given."""
    embedding_scale: float
    """The factor on the target's embeddings. We apply it for a head. Other engines do not."""
    read_embeddings: Callable[[], Tensor] | None = None
    """A function that reads the target's embedding table, if --base-model-path is given."""
    target_name: str | None = None
    """The target's Hub id or absolute path, if --base-model-path is given."""


def taps_from_outputs(output_layers: Sequence[int]) -> list[int]:
    """Convert another project's tap numbers into ours.

    That project numbers a hidden state by the layer that outputs it. We number it by the layer that
    reads it, which is the next one.
    """
    return [layer + 1 for layer in output_layers]


def taps_as_outputs(taps: Sequence[int]) -> list[int]:
    """Convert our tap numbers for a project that numbers a state by the layer that outputs it.

    Our tap i is the input of layer i, which is the output of layer i - 1.
    """
    return [tap - 1 for tap in taps]


def refuse_unknown_keys(fields: Fields, known: Collection[str], source: str) -> None:
    """Raise an error if a DFlash or DSpark config sets a key whose effect we do not know."""
    unknown = [key for key, value in fields.items() if key not in known and value is not None]
    require(not unknown, f"{source} has {some_of(unknown)}, which no block head here applies")


def present_traits(traits: Mapping[str, object]) -> list[str]:
    """Return the keys of `traits` whose value is true. Each describes a property of a head."""
    return [description for description, is_present in traits.items() if is_present]


def dtype_name(tensor: Tensor) -> str:
    """Return a tensor's type as config.json spells it, such as "bfloat16"."""
    return str(tensor.dtype).removeprefix("torch.")


def stored_names(folder: Folder, renames: Mapping[str, str]) -> dict[str, str]:
    """Return the name in the file of each of the head's tensors, keyed by our name for it.

    `renames` maps a regular expression for a stored name to the template of our name. A tensor
    that matches none of them keeps its name.
    """
    head_tensors = list(folder.checkpoint.shapes)
    # Some files hold the target too, whose tensors are under "model.". Keep only the head's.
    holds_target = any(name.startswith("model.") for name in head_tensors)
    if holds_target:
        head_tensors = [name for name in head_tensors if name.startswith(_HEAD_PREFIXES)]

    names = {_our_name(stored, renames): stored for stored in head_tensors}
    require(len(names) == len(head_tensors), f"{folder.name} holds a tensor under two names")
    return names


def _our_name(stored_name: str, renames: Mapping[str, str]) -> str:
    name = stored_name
    if name.startswith(_HEAD_PREFIXES):
        _, _, name = name.partition(".")
    for pattern, template in renames.items():
        match = re.fullmatch(pattern, name)
        if match:
            return match.expand(template)
    return name


def matrix_shape(shapes: Mapping[str, tuple[int, ...]], name: str, source: str) -> tuple[int, ...]:
    """Return the rows and columns of the tensor `name`, which must exist and be a matrix."""
    require(len(shapes.get(name, ())) == 2, f"{source} has no matrix for {name}")
    return shapes[name]
