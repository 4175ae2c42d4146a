"""Heads on disk, in upstream EAGLE's layout (format: docs/formats.md)."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from eagle._errors import require
from eagle._files import atomic
from eagle.heads._config import parse_config
from eagle.heads._eagle1 import Eagle1Head
from eagle.nn._architecture import Architecture, read_config
from eagle.nn._checkpoint import Checkpoint, locate
from eagle.nn._weights import Placement, check_shapes, load_frozen, stored_shapes, stored_tensors

FORMAT_VERSION = 1
BUNDLED_HEAD = Path(__file__).parent / "bundled" / "smollm2-135m-instruct"
_OWN_KEY = "eagle_tree"
_EMBEDDINGS = "embed_tokens.weight"
_VOCABULARY = "d2t"  # offsets, as in EAGLE-3: target id = draft id + d2t[draft id]


class StoredHead:
    """A head's folder. Opening it checks it against its config and the target's shape."""

    def __init__(self, name: str, target: Architecture) -> None:
        self.name = name
        folder = locate(name, allow_pickle=True)
        fields = read_config(folder / "config.json")
        own = fields.get(_OWN_KEY, {"format_version": FORMAT_VERSION})
        require(
            isinstance(own, dict) and own.get("format_version") == FORMAT_VERSION,
            f"{name} is in a head format that this version cannot read; upgrade eagle-tree",
        )
        self.target_fingerprint: str | None = own.get("target_fingerprint")
        self._checkpoint = Checkpoint(folder)
        found = self._checkpoint.shapes
        self._check_kind()
        self.config = parse_config(fields, name)
        for size in ("hidden_size", "vocab_size"):
            ours, theirs = getattr(self.config.shape, size), getattr(target, size)
            require(
                ours == theirs,
                f"the head {name} does not fit this target: its {size} is {ours} and the target's "
                f"is {theirs}; give the --base-model-path that it was trained for",
            )
        expected = stored_shapes(self._empty_head())
        if _EMBEDDINGS in found:
            expected[_EMBEDDINGS] = (target.vocab_size, target.hidden_size)
        if _OWN_KEY in fields and "draft_vocab_size" in fields:
            expected[_VOCABULARY] = (fields["draft_vocab_size"],)
        check_shapes(expected, found, name)
        self.vocabulary = self._read_vocabulary() if _VOCABULARY in found else None

    def fingerprint(self) -> str:
        return self._checkpoint.fingerprint()

    def embeddings(self) -> Tensor | None:
        """The head's own embeddings, which override the target's."""
        return (
            self._checkpoint.read(_EMBEDDINGS) if _EMBEDDINGS in self._checkpoint.shapes else None
        )

    def load(self, placement: Placement) -> Eagle1Head:
        head = self._empty_head()
        load_frozen(head, self._checkpoint.read, placement)
        return head

    def _check_kind(self) -> None:
        found = self._checkpoint.shapes
        require(
            "model.embed_tokens.weight" not in found,
            f"{self.name} is a language model, not a head; it belongs in --base-model-path",
        )
        require(
            not any(name.endswith("hidden_norm.weight") for name in found),
            f"{self.name} is an EAGLE-3 head; this version runs EAGLE-1 and EAGLE-2 heads",
        )

    def _empty_head(self) -> Eagle1Head:
        with torch.device("meta"):
            return Eagle1Head(self.config)

    def _read_vocabulary(self) -> Tensor:
        offsets = self._checkpoint.read(_VOCABULARY).long()
        ids = torch.arange(len(offsets)) + offsets
        in_range = len(ids) > 0 and ids[0] >= 0 and ids[-1] < self.config.shape.vocab_size
        require(
            in_range and (ids.diff() > 0).all(),
            f"{self.name}: {_VOCABULARY} must hold offsets to ascending ids of the vocabulary",
        )
        return ids


def save_head(
    folder: Path,
    head: Eagle1Head,
    fields: dict[str, Any],
    *,
    provenance: dict[str, Any],
    vocabulary: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
) -> None:
    """Write the weights, then config.json: a folder with a config is a finished head."""
    tensors = {
        name: tensor.to("cpu", dtype, copy=True) for name, tensor in stored_tensors(head).items()
    }
    for name, tensor in tensors.items():
        require(tensor.isfinite().all(), f"{name} is not finite in {dtype}; no head was written")
    fields = {**fields, _OWN_KEY: {"format_version": FORMAT_VERSION, **provenance}}
    if vocabulary is not None:
        tensors[_VOCABULARY] = vocabulary.cpu() - torch.arange(len(vocabulary))
        fields["draft_vocab_size"] = len(vocabulary)
    with atomic(folder / "model.safetensors") as scratch:
        save_file(tensors, scratch, {"format": "pt"})
    with atomic(folder / "config.json") as scratch:
        scratch.write_text(json.dumps(fields, indent=2) + "\n", encoding="utf-8")


def bundled_target_fingerprint() -> str:
    return str(read_config(BUNDLED_HEAD / "config.json")[_OWN_KEY]["target_fingerprint"])
