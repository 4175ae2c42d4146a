"""Write a head's two files, config.json and model.safetensors. `storage.py` reads them back."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from eagle.errors import require
from eagle.heads.base import Head
from eagle.heads.files import OWN_KEY, Fields, HeadFiles, Tensors
from eagle.heads.kind import HeadKind
from eagle.heads.storage import FORMAT_VERSION
from eagle.nn.weights import float32_tensors, stored_tensors
from eagle.utils.files import atomic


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
    """Write `head` to `folder`, with the config `fields` and a record of `provenance`.

    `vocabulary` holds the target id of each logit, if the head has a draft vocabulary.
    """
    record = {"format_version": FORMAT_VERSION, **provenance}
    if kind.is_plugin:
        record["head"] = f"{kind.cls.__module__}:{kind.cls.__name__}"
    weights = rounded_weights(head, dtype)
    files = HeadFiles(head.config, fields | {OWN_KEY: record}, weights, vocabulary)
    write_head(folder, kind, files)


def rounded_weights(head: Head, dtype: torch.dtype) -> Tensors:
    """Return a copy of a head's weights on the CPU, in `dtype`.

    Buffers, integers and the routers of experts keep their own types.
    """
    unrounded_names = {name for name, _ in head.named_buffers()} | float32_tensors(head)
    weights = {}
    for name, tensor in stored_tensors(head).items():
        is_rounded = tensor.is_floating_point() and name not in unrounded_names
        weights[name] = tensor.to("cpu", dtype if is_rounded else tensor.dtype, copy=True)
    return weights


def file_tensors(kind: HeadKind, files: HeadFiles) -> Tensors:
    """Return the contents of a head's model.safetensors. Refuse weights that are not finite."""
    for name, tensor in files.weights.items():
        require(
            tensor.isfinite().all(), f"{name} is not finite in {tensor.dtype}; no head was written"
        )
    if files.vocabulary is None:
        vocabulary = torch.arange(files.config.draft_vocab_size)
    else:
        vocabulary = files.vocabulary.cpu()
    return kind.cls.file_tensors(files.config, files.weights, vocabulary)


def write_head(folder: Path, kind: HeadKind, files: HeadFiles) -> None:
    """Write a head's two files. The config comes last, so a folder that has one is complete."""
    tensors = {name: tensor.contiguous() for name, tensor in file_tensors(kind, files).items()}
    with atomic(folder / "model.safetensors") as scratch:
        save_file(tensors, scratch, metadata={"format": "pt"})
    with atomic(folder / "config.json") as scratch:
        scratch.write_text(json.dumps(files.fields, indent=2) + "\n", encoding="utf-8")
