"""The MTP head inside a target's checkpoint, under our names.

A checkpoint may store each expert apart, where our module holds them all in one tensor. It may
also store 8-bit matrices with their scales. The view here joins the first and widens the second, so
that the head loads as any other does.
"""

import re
from collections import defaultdict
from pathlib import Path

import torch
from torch import Tensor

from eagle.errors import require, some_of
from eagle.heads.base import Fields, Tensors
from eagle.heads.mtp.families import Family, family_of
from eagle.nn.architecture import quantization_of, text_fields
from eagle.nn.checkpoint import Checkpoint, CheckpointView
from eagle.nn.scales import scaled
from eagle.utils.records import read_config

_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")
# A weight's scales are stored under its own name with one of these endings. The first is
# DeepSeek's and Qwen's, and the second is that of compressed-tensors. Both are factors.
_SCALE_ENDINGS = ("_scale_inv", "_scale")
# These say how an engine rounds activations and its cache. A widened head rounds neither.
_ACTIVATION_SCALES = (".input_scale", ".activation_scale", ".k_scale", ".v_scale")
# These belong to formats that pack several weights in a byte, or that shift them.
_OTHER_FORMATS = (".qweight", ".weight_packed", ".weight_scale_2", ".weight_zero_point", ".absmax")


class MtpTensors(CheckpointView):
    def __init__(self, whole: Checkpoint, family: Family, config: Fields) -> None:
        self._quantization = quantization_of(config)
        self._scales = _scales_in(whole) if self._quantization else {}
        skipped = set(self._scales.values())
        if self._quantization:
            skipped |= {name for name in whole.shapes if name.endswith(_ACTIVATION_SCALES)}
        depth = text_fields(config).get("num_hidden_layers", 0)
        ordered_parts = defaultdict[str, list[tuple[tuple[int, bool], str]]](list)
        for stored in whole.shapes:
            if stored not in skipped and (name := family.our_name(stored, depth)):
                joined, order = _joined_name(name)
                ordered_parts[joined].append((order, stored))
        # The stored names of the pieces of each of our tensors.
        self.parts = {
            name: [stored for _, stored in sorted(parts)] for name, parts in ordered_parts.items()
        }
        super().__init__(whole, {name: parts[0] for name, parts in self.parts.items()})
        self.shapes = {name: self._shape(name) for name in self.parts}

    def read(self, name: str, rows: int | None = None) -> Tensor:
        parts = self.parts[name]
        if len(parts) == 1:
            return self._widened(parts[0])[:rows]
        if rows:  # A row of the joined tensor is one expert.
            parts = parts[: len(parts) // self.shapes[name][0] * rows]
        return torch.cat([self._widened(part) for part in parts]).view(-1, *self.shapes[name][1:])

    def is_floating(self, name: str) -> bool:
        parts = self.parts[name]
        return all(part in self._scales or self._stored.is_floating(part) for part in parts)

    def refuse_other_formats(self) -> None:
        packed = [name for name in self.shapes if name.endswith(_OTHER_FORMATS)]
        require(
            not packed,
            f"the MTP head in {self.folder} is quantized in a form that is not read here "
            f"({some_of(packed, limit=2)}); give --drafter lookup, or another --ea-model-path",
        )

    def _shape(self, name: str) -> tuple[int, ...]:
        shapes = [self._stored.shapes[part] for part in self.parts[name]]
        if len(shapes) == 1:
            return shapes[0]
        per_expert = 2 if name.endswith("gate_up_proj") else 1
        is_even = len(shapes) % per_expert == 0 and len(set(shapes)) == 1
        require(is_even, f"{self.folder}: the experts of its MTP head's {name} do not match")
        outputs, *inputs = shapes[0]
        return len(shapes) // per_expert, per_expert * outputs, *inputs

    def _widened(self, stored: str) -> Tensor:
        weight = self._stored.read(stored)
        if stored not in self._scales:
            return weight
        scales = self._stored.read(self._scales[stored])
        return scaled(weight, scales, _block_size(self._quantization), stored).bfloat16()


def _scales_in(checkpoint: Checkpoint) -> dict[str, str]:
    """Return the name of the scales of each weight that has some."""
    return {
        name: name + ending
        for name in checkpoint.shapes
        for ending in _SCALE_ENDINGS
        if name + ending in checkpoint.shapes
    }


def _block_size(quantization: Fields) -> list[int]:
    """Return the rows and columns that share a scale, or nothing if the config names no block."""
    for group in (quantization.get("config_groups") or {}).values():
        if block := (group.get("weights") or {}).get("block_structure"):
            return block
    return quantization.get("weight_block_size") or []


def mtp_tensors(config: Fields, whole: Checkpoint) -> MtpTensors | None:
    """Return None unless the checkpoint is a target's, and holds an MTP head."""
    family = family_of(text_fields(config))
    tensors = MtpTensors(whole, family, config) if family else None
    return tensors if tensors and tensors.shapes else None


def holds_mtp_head(folder: Path) -> bool:
    config = read_config(folder / "config.json")
    return bool(family_of(text_fields(config)) and mtp_tensors(config, Checkpoint(folder)))


def as_stored(weights: Tensors, family: Family, depth: int, *, joins_experts: bool) -> Tensors:
    """Return a head's weights under the names of a target's checkpoint."""
    stored = {}
    for name, weight in weights.items():
        start, _, last = family.stored_name(name, depth).rpartition(".")
        if joins_experts or not start.endswith(".experts"):
            stored[f"{start}.{last}"] = weight
            continue
        kinds = last.split("_")[:-1]
        for number, expert in enumerate(weight):
            for kind, part in zip(kinds, expert.chunk(len(kinds)), strict=True):
                stored[f"{start}.{number}.{kind}_proj.weight"] = part
    return stored


def _joined_name(name: str) -> tuple[str, tuple[int, bool]]:
    """Return the tensor that this one is a part of, and its place among the parts."""
    if not (found := _EXPERT.fullmatch(name)):
        return name, (0, False)
    start, number, kind = found.groups()
    return f"{start}.{'down' if kind == 'down' else 'gate_up'}_proj", (int(number), kind == "up")
