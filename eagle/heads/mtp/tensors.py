"""The MTP head inside a target's checkpoint, under our names."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from eagle.errors import require
from eagle.heads.base import Fields, Tensors
from eagle.heads.mtp.families import Family, family_of, text_fields
from eagle.nn.architecture import read_config
from eagle.nn.checkpoint import Checkpoint

_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")
_SCALES = "_scale_inv"  # An FP8 matrix has one such factor for each block of its weights.


class MtpTensors(Checkpoint):
    """It joins experts that are stored one by one, and widens FP8 weights."""

    def __init__(self, whole: Checkpoint, family: Family, config: Fields) -> None:
        self.folder, self._whole = whole.folder, whole
        self._block = (config.get("quantization_config") or {}).get("weight_block_size")
        depth = text_fields(config).get("num_hidden_layers", 0)
        found = defaultdict[str, list[tuple[tuple[int, bool], str]]](list)
        for stored in whole.shapes:
            if (name := family.our_name(stored, depth)) and not self._is_scale(stored):
                joined, order = _joined_name(name)
                found[joined].append((order, stored))
        self.parts = {name: [stored for _, stored in sorted(own)] for name, own in found.items()}
        self.shapes = {name: self._shape(name) for name in self.parts}
        self._files = {name: whole._files[parts[0]] for name, parts in self.parts.items()}

    def read(self, name: str, rows: int | None = None) -> Tensor:
        first, *others = self.parts[name]
        if not others:
            return self._widened(first)[:rows]
        count = len(self.parts[name]) // self.shapes[name][0] * rows if rows else None
        joined = torch.cat([self._widened(each) for each in self.parts[name][:count]])
        return joined.view(-1, *self.shapes[name][1:])

    def require_floating(self, names: Iterable[str]) -> None:
        parts = (each for name in names for each in self.parts[name])
        self._whole.require_floating(each for each in parts if not self._is_scale(each + _SCALES))

    def _is_scale(self, stored: str) -> bool:
        return bool(self._block) and stored.endswith(_SCALES) and stored in self._whole.shapes

    def _shape(self, name: str) -> tuple[int, ...]:
        parts = self.parts[name]
        first = self._whole.shapes[parts[0]]
        if len(parts) == 1:
            return first
        each = 2 if name.endswith("gate_up_proj") else 1
        is_even = len(parts) % each == 0 and {self._whole.shapes[n] for n in parts} == {first}
        require(is_even, f"{self.folder}: the experts of its MTP head's {name} do not match")
        return len(parts) // each, each * first[0], *first[1:]

    def _widened(self, stored: str) -> Tensor:
        weight = self._whole.read(stored)
        if not self._is_scale(stored + _SCALES):
            return weight
        scales = self._whole.read(stored + _SCALES).float()
        for axis, size in enumerate(self._block or (), -2):
            scales = scales.repeat_interleave(size, axis).narrow(axis, 0, weight.shape[axis])
        return (weight.float() * scales).bfloat16()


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
