"""Write a head for another engine (docs/how-to/interchange.md)."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from eagle.errors import require
from eagle.heads.base import EMBEDDINGS, HeadFiles, Tensors, checked_taps
from eagle.heads.layouts.base import Export
from eagle.heads.layouts.table import write_layout
from eagle.heads.storage import StoredHead, file_tensors, write_head
from eagle.nn.architecture import Architecture
from eagle.utils.files import remove_partial_files

_GEMMA_VOCABULARY = 256_000  # The published families that scale their embeddings have this many.


def export(
    head: StoredHead,
    engine: str,
    folder: Path,
    target: Architecture | None,
    target_tensors: Mapping[str, Callable[[], Tensor]],
    write: Callable[[HeadFiles], None] | None = None,  # It replaces writing a head's own folder.
) -> None:
    """`target_tensors` reads the target's embeddings and output layer, if the target is given."""
    require(
        len(head.readings) == 1,
        f"the config of {head.name} can be read in several ways; give --base-model-path, and each "
        "is tried",
    )
    layers = head.provenance.get("target_layers") or head.fields.get("num_target_layers")
    checked_taps(getattr(head.config, "taps", None) or (), layers if type(layers) is int else None)
    files = _without_copies(head.files(), target_tensors)
    files = write_layout(Export(head.kind.name, files, engine, target, _scale(head, target)))
    tensors = file_tensors(head.kind, files)
    if write:
        write(files)
        return
    require(
        not folder.exists() or (folder.is_dir() and _is_unfinished(folder, tensors)),
        f"{folder} exists and is not an empty folder; choose another --output-dir",
    )
    remove_partial_files(folder)
    write_head(folder, head.kind, files)


def _scale(head: StoredHead, target: Architecture | None) -> float:
    """Return the scale of the embeddings that the head was opened for."""
    if target or not head.provenance:
        return target.embedding_scale if target else 1.0
    require(
        "embedding_scale" in head.provenance or head.config.vocab_size < _GEMMA_VOCABULARY,
        f"{head.name} does not record whether its target scales the embeddings; "
        "give --base-model-path",
    )
    return float(head.provenance.get("embedding_scale", 1.0))


def _without_copies(files: HeadFiles, target: Mapping[str, Callable[[], Tensor]]) -> HeadFiles:
    """An engine runs a block head on the target's own tensors, so exact copies can be dropped."""
    if not (target and getattr(files.config, "own_lm_head", False)):
        return files
    copies = {EMBEDDINGS, "lm_head.weight"} & files.weights.keys()
    if not all(torch.equal(files.weights[n], target[n]().to(files.weights[n])) for n in copies):
        return files
    weights = {name: tensor for name, tensor in files.weights.items() if name not in copies}
    return files._replace(config=replace(files.config, own_lm_head=False), weights=weights)


def _is_unfinished(folder: Path, tensors: Tensors) -> bool:
    """Say whether a folder holds nothing but what this very export leaves if it is killed."""
    others = {path.name for path in folder.iterdir() if not path.match(".*.partial")}
    if others != {"model.safetensors"}:
        return not others
    try:
        found = load_file(folder / "model.safetensors")
    except SafetensorError:
        return False
    return found.keys() == tensors.keys() and all(torch.equal(found[n], tensors[n]) for n in found)
