"""Read the MTP head inside a target's checkpoint as if the head were a separate checkpoint.

The stored tensors differ from `MtpHead`'s tensors in three ways, which `MtpTensors` hides:

- They are named as the target's model family names them.
- Each expert's matrices may be stored apart, while `MtpHead` stacks all experts in one tensor.
- A matrix may be stored in 8 bits with scales. It is then dequantized to bfloat16.
"""

from collections import defaultdict
from pathlib import Path

import torch
from torch import Tensor

from eagle.errors import require, some_of
from eagle.heads.files import Fields
from eagle.heads.mtp.families import Family, mtp_family_of
from eagle.models.hf.mtp_layer import matrices_per_expert, stacked_place
from eagle.nn.architecture import quantization_of, text_fields
from eagle.nn.checkpoint import Checkpoint, CheckpointView
from eagle.nn.scales import scaled
from eagle.utils.records import read_config

# A weight's scales are stored under the weight's name with one of these endings. DeepSeek and Qwen
# use `_scale_inv`, and compressed-tensors uses `_scale`. The weight is multiplied by either kind,
# despite the "inv".
_SCALE_ENDINGS = ("_scale_inv", "_scale")
# Tensors with these endings tell an engine how to round its activations and its cache. We round
# neither, so we skip them.
_ACTIVATION_SCALE_ENDINGS = (".input_scale", ".activation_scale", ".k_scale", ".v_scale")
# Tensors with these endings belong to formats that pack several weights in a byte, or have a zero
# point.
_PACKED_FORMAT_ENDINGS = (
    ".qweight",
    ".weight_packed",
    ".weight_scale_2",
    ".weight_zero_point",
    ".absmax",
)


class MtpTensors(CheckpointView):
    """The first MTP layer of a target's `checkpoint`, with `MtpHead`'s names and shapes."""

    def __init__(self, checkpoint: Checkpoint, family: Family, target_config: Fields) -> None:
        self._quantization = quantization_of(target_config)
        self._scale_names: dict[str, str] = {}
        weight_names = list(checkpoint.shapes)
        if self._quantization:
            self._scale_names = _scale_names(checkpoint)
            all_scales = set(self._scale_names.values())
            weight_names = [
                name
                for name in weight_names
                if name not in all_scales and not name.endswith(_ACTIVATION_SCALE_ENDINGS)
            ]

        num_target_layers = text_fields(target_config).get("num_hidden_layers", 0)
        self.parts = _group_parts(weight_names, family, num_target_layers)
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
        """Return whether `read` gives unquantized floats. 8-bit weights with scales count too."""
        parts = self.parts[name]
        return all(part in self._scale_names or self._stored.is_floating(part) for part in parts)

    def refuse_packed_formats(self) -> None:
        """Raise an error if the head is quantized in a format that `read` cannot undo."""
        packed = [name for name in self.shapes if name.endswith(_PACKED_FORMAT_ENDINGS)]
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
        """Read a stored tensor, and multiply it by its scales if it has any."""
        weight = self._stored.read(stored_name)
        if stored_name not in self._scale_names:
            return weight
        scales = self._stored.read(self._scale_names[stored_name])
        return scaled(weight, scales, _block_size(self._quantization), stored_name).bfloat16()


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


def _scale_names(checkpoint: Checkpoint) -> dict[str, str]:
    """Map the name of each weight that has scales to the name of those scales."""
    scale_names = {}
    for name in checkpoint.shapes:
        for ending in _SCALE_ENDINGS:
            if name + ending in checkpoint.shapes:
                scale_names[name] = name + ending
    return scale_names


def _block_size(quantization: Fields) -> list[int]:
    """Return the rows and columns that share one scale, or an empty list if the config has none."""
    # compressed-tensors gives a block size for each group of layers. DeepSeek and Qwen give one for
    # the whole model.
    groups = quantization.get("config_groups") or {}
    for group in groups.values():
        weights = group.get("weights") or {}
        if weights.get("block_structure"):
            return weights["block_structure"]
    return quantization.get("weight_block_size") or []
