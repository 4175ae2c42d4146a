"""Write a head for another engine, as `eagle export` does.

The writers in `layouts/` convert the head. This file prepares their input, and writes the result.
docs/how-to/interchange.md lists the engines.
"""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from eagle.errors import require
from eagle.heads.config import checked_taps
from eagle.heads.files import EMBEDDINGS, HeadFiles, Tensors
from eagle.heads.layouts.base import Export
from eagle.heads.layouts.table import write_layout
from eagle.heads.saving import file_tensors, write_head
from eagle.heads.storage import StoredHead
from eagle.nn.architecture import Architecture
from eagle.utils.files import remove_partial_files

# Every published model family that scales its embeddings, such as Gemma, has at least this many
# tokens. A target with a smaller vocabulary is therefore taken not to scale them.
_MIN_GEMMA_VOCAB_SIZE = 256_000

# These engines give a head the target's features at every position of an image. vLLM also serves
# speculators' layout, and an MTP head that is stored in its target. SGLang serves SpecForge's.
_ENGINES_WITH_IMAGES = ("sglang", "specforge", "speculators", "target", "vllm")


def export(
    head: StoredHead,
    engine: str,
    folder: Path,
    target: Architecture | None,
    target_tensors: Mapping[str, Callable[[], Tensor]],
    write: Callable[[HeadFiles], None] | None = None,
    target_name: str | None = None,
) -> None:
    """Convert `head` for `engine`, and write it to `folder`, which must be new or empty.

    If `target` is given, `target_tensors` holds a function that reads its embeddings and one that
    reads its output layer. They are keyed by the names that those tensors have in a head's file.
    `target_name` is the name by which another engine can load that target.

    If `write` is given, it is called with the converted head, and this function writes nothing
    itself.
    """
    # `readings` lists the possible meanings of the head's config. If the caller has a target, it
    # has already tried each meaning by drafting, and has kept only the best.
    require(
        len(head.readings) == 1,
        f"the config of {head.name} can be read in several ways; give --base-model-path, and each "
        "is tried",
    )
    _check_taps(head)

    files = _without_copies_of_target(head.files(), target_tensors)
    embedding_scale = _embedding_scale(head, target)
    read_embeddings = target_tensors.get(EMBEDDINGS)
    converted = write_layout(
        Export(head.kind.name, files, engine, target, embedding_scale, read_embeddings, target_name)
    )
    tensors = file_tensors(head.kind, converted)  # This also refuses weights that are not finite.
    _say_how_images_are_fed(head, engine)
    if write is not None:
        write(converted)
        return

    require(
        _is_free_to_write(folder, tensors),
        f"{folder} exists and is not an empty folder; choose another --output-dir",
    )
    remove_partial_files(folder)
    write_head(folder, head.kind, converted)


def _say_how_images_are_fed(head: StoredHead, engine: str) -> None:
    """Say whether `engine` gives a head the positions of an image as its training did."""
    if "images" not in head.provenance:
        return  # The head's target reads no images, or the head comes from another project.

    log = logging.getLogger(__name__)
    if engine not in _ENGINES_WITH_IMAGES:
        log.warning(
            "%s is not known to feed a head at images; expect it to serve text only", engine
        )
    elif head.skips_images:
        log.warning(
            "this head was trained to skip images, but %s feeds it their positions, so fewer of "
            "its drafts will be accepted there; train with --head-images keep for that engine",
            engine,
        )
    elif engine == "sglang" and head.kind.cls.reads_prompt_embeddings:
        log.warning(
            "this head was trained with the placeholder's embedding at an image's positions, but "
            "sglang feeds it the image's embeddings, so fewer of its drafts may be accepted there"
        )
    else:
        log.info("%s feeds this head the positions of an image as its training did", engine)


def _check_taps(head: StoredHead) -> None:
    """Check the numbers of the target layers that the head reads, without opening the target.

    They are checked against the target's number of layers only if the head's config records it.
    """
    taps = getattr(head.config, "taps", None)
    if not taps:
        return
    depth = head.provenance.get("target_layers")
    if not depth:
        depth = head.fields.get("num_target_layers")
    checked_taps(taps, depth if type(depth) is int else None)


def _embedding_scale(head: StoredHead, target: Architecture | None) -> float:
    """Return the factor by which `head` expects the raw embedding table to be multiplied."""
    if target is not None:
        return target.embedding_scale
    if not head.provenance:
        # Another project trained this head on unscaled embeddings. It was opened without a target,
        # so its weights have not been adjusted for any scale.
        return 1.0
    if "embedding_scale" in head.provenance:
        return float(head.provenance["embedding_scale"])
    # The scale was not recorded. Only targets with a vocabulary as large as Gemma's scale their
    # embeddings, so for a smaller one the scale must be 1.
    require(
        head.config.vocab_size < _MIN_GEMMA_VOCAB_SIZE,
        f"{head.name} does not record whether its target scales the embeddings; "
        "give --base-model-path",
    )
    return 1.0


def _without_copies_of_target(
    files: HeadFiles, target_tensors: Mapping[str, Callable[[], Tensor]]
) -> HeadFiles:
    """Drop a block head's embeddings and output layer, if both are exact copies of the target's.

    Engines run a block head on the target's own tensors, so the head stays the same.
    """
    if not target_tensors or not getattr(files.config, "own_lm_head", False):
        return files

    weights = dict(files.weights)
    for name in (EMBEDDINGS, "lm_head.weight"):
        if name in weights:
            stored_copy = weights.pop(name)
            original = target_tensors[name]().to(stored_copy)
            if not torch.equal(stored_copy, original):
                return files
    return files._replace(config=replace(files.config, own_lm_head=False), weights=weights)


def _is_free_to_write(folder: Path, tensors: Tensors) -> bool:
    """Return whether `folder` is new or empty, or holds an interrupted export of `tensors`."""
    if not folder.exists():
        return True
    if not folder.is_dir():
        return False
    finished_files = {path.name for path in folder.iterdir() if not path.match(".*.partial")}
    if not finished_files:
        return True
    if finished_files != {"model.safetensors"}:
        return False

    try:
        existing = load_file(folder / "model.safetensors")
    except SafetensorError:
        return False
    if existing.keys() != tensors.keys():
        return False
    return all(torch.equal(existing[name], tensors[name]) for name in tensors)
