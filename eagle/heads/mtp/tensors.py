"""Read the MTP head inside a target's checkpoint as if the head were a separate checkpoint.

The stored tensors differ from `MtpHead`'s tensors in three ways, which `MtpTensors` hides:

- They are named as the target's model family names them.
- Each expert's matrices may be stored apart, while `MtpHead` stacks all experts in one tensor.
- A matrix may be quantized. It is then dequantized to bfloat16.
"""

from collections import defaultdict
from pathlib import Path

import torch
from torch import Tensor

from eagle.errors import require, some_of
from eagle.heads.files import Fields
from eagle.heads.mtp.families import Family, mtp_family_of
from eagle.models.hf.mtp_layer import matrices_per_expert, stacked_place
from eagle.nn.architecture import text_fields
from eagle.nn.checkpoint import Checkpoint, CheckpointView
from eagle.nn.quantized.checkpoint import with_ordinary_names
from eagle.utils.records import read_config

# Tensors with these endings belong to quantized formats that `with_ordinary_names` does not read.
_UNREAD_FORMAT_ENDINGS = (".qweight", ".weight_packed", ".weight_scale", ".absmax")


class MtpTensors(CheckpointView):
    """The first MTP layer of a target's `checkpoint`, with `MtpHead`'s names and shapes."""

    def __init__(self, checkpoint: Checkpoint, family: Family, target_config: Fields) -> None:
        num_target_layers = text_fields(target_config).get("num_hidden_layers", 0)
        checkpoint = checkpoint.restricted(
            lambda name: family.our_name(name, num_target_layers) is not None
        )
        checkpoint = with_ordinary_names(checkpoint, target_config)
        self.parts = _group_parts(list(checkpoint.shapes), family, num_target_layers)
        """For each of our tensors, the names of the stored tensors that it is made of, in order."""
        # The base class takes one stored tensor for each of ours, only to note which file it is in.
        # `read` goes by `self.parts`, and stacks all of them.
        first_parts = {name: parts[0] for name, parts in self.parts.items()}
        super().__init__(checkpoint, sources=first_parts)
        self.shapes = {name: self._stacked_shape(name) for name in self.parts}

    @property
    def stores_experts_apart(self) -> bool:
        """Whether any tensor of `MtpHead` is stacked from several of the checkpoint's tensors."""
        return any(len(parts) > 1 for parts in self.parts.values())

    def read(self, name: str, rows: int | None = None) -> Tensor:
        """Read one of our tensors, or its first `rows`. A row of stacked experts is one expert."""
        parts = self.parts[name]
        if len(parts) == 1:
            return self._dequantized(parts[0])[:rows]

        if rows:
            parts = parts[: rows * matrices_per_expert(name)]
        expert_shape = self.shapes[name][1:]
        return torch.cat([self._dequantized(part) for part in parts]).view(-1, *expert_shape)

    def is_floating(self, name: str) -> bool:
        return all(self._stored.is_floating(part) for part in self.parts[name])

    def refuse_packed_formats(self) -> None:
        """Raise an error if the head is quantized in a format that `read` cannot undo."""
        packed = [name for name in self.shapes if name.endswith(_UNREAD_FORMAT_ENDINGS)]
        require(
            not packed,
            f"the MTP head in {self.folder} is quantized in a form that is not read here "
            f"({some_of(packed, limit=2)}); give --drafter lookup, or another --ea-model-path",
        )

    def _stacked_shape(self, name: str) -> tuple[int, ...]:
        """Return the shape of our tensor `name`. For experts it is [experts, rows, columns]."""
        part_shapes = [self._stored.shapes[part] for part in self.parts[name]]
        if len(part_shapes) == 1:
            return part_shapes[0]

        num_matrices = matrices_per_expert(name)
        num_experts, leftover = divmod(len(part_shapes), num_matrices)
        require(
            leftover == 0 and len(set(part_shapes)) == 1,
            f"{self.folder}: the experts of its MTP head's {name} do not match",
        )
        matrix_shape = part_shapes[0]
        return num_experts, num_matrices * matrix_shape[0], *matrix_shape[1:]

    def _dequantized(self, stored_name: str) -> Tensor:
        weight = self._stored.read(stored_name)
        return weight.bfloat16() if self._stored.is_quantized(stored_name) else weight


def mtp_tensors(config: Fields, checkpoint: Checkpoint) -> MtpTensors | None:
    """Return the MTP head in a target's checkpoint, or None if the checkpoint has no such head."""
    family = mtp_family_of(text_fields(config))
    if family is None:
        return None
    tensors = MtpTensors(checkpoint, family, config)
    return tensors if tensors.shapes else None


def holds_mtp_head(folder: Path) -> bool:
    """Return whether `folder` holds a target that ships with an MTP head."""
    config = read_config(folder / "config.json")
    if mtp_family_of(text_fields(config)) is None:
        return False  # The weights of other families need not be opened.
    return mtp_tensors(config, Checkpoint(folder)) is not None


def _group_parts(
    stored_names: list[str], family: Family, num_target_layers: int
) -> dict[str, list[str]]:
    """Pick the head's tensors from `stored_names`, and group them by the tensor that they form.

    `MtpHead` stacks all the experts' matrices in one tensor. So a group is sorted in the order of
    stacking: by expert, and then by the matrix within the expert.
    """
    sort_keys = {}
    parts = defaultdict(list)
    for stored_name in stored_names:
        name = family.our_name(stored_name, num_target_layers)
        if name is not None:
            place = stacked_place(name)  # This is (our tensor's name, expert, matrix).
            sort_keys[stored_name] = place
            parts[place.name].append(stored_name)
    return {name: sorted(group, key=sort_keys.__getitem__) for name, group in parts.items()}
