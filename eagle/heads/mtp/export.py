"""Write a copy of a target's checkpoint with a multi-token prediction (MTP) head inside it.

vLLM and SGLang look for an MTP head only there. If the target already has one, the new head
replaces the first MTP layer, in the same shards and dtypes. Otherwise the head is added to the last
shard. Every other tensor keeps its bytes.
"""

import json
import shutil
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from eagle.errors import EagleError, require
from eagle.heads.files import Fields, HeadFiles, Tensors
from eagle.heads.mtp.families import layer_config, mtp_family_of
from eagle.heads.mtp.head import MtpHead
from eagle.heads.mtp.tensors import mtp_tensors
from eagle.models.hf.mtp_layer import unstack_experts
from eagle.nn.architecture import quantization_of, text_fields
from eagle.nn.checkpoint import INDEX, Checkpoint, weight_files
from eagle.nn.weights import check_shapes, float32_tensors, stored_shapes
from eagle.utils.files import atomic, atomic_folder
from eagle.utils.records import read_config

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf")


def write_into_target(
    head: HeadFiles,
    target: Path,
    folder: Path,
    dtype: torch.dtype,
    copies: Sequence[Callable[[], Tensor]],
) -> None:
    """Copy the model in `target` to `folder`, with `head` as its MTP head.

    Some families store copies of the target's embeddings and output layer inside the head. `copies`
    holds the two functions that read those tensors, in that order.

    If the target has no MTP head yet, the new one is stored in `dtype`, with any such copies.
    Otherwise `dtype` and `copies` are not used.
    """
    config = read_config(target / "config.json")
    text_config = text_fields(config)
    shards = weight_files(target)
    family = mtp_family_of(text_config)
    if family is None:
        model_type = text_config["model_type"]
        raise EagleError(f"no engine reads an MTP head in a model of the type {model_type}")
    require(
        not quantization_of(config) and shards[0].suffix == ".safetensors",
        f"{target} must hold unquantized safetensors; export first, and quantize the result",
    )
    require(
        not folder.exists() or (folder.is_dir() and not any(folder.iterdir())),
        f"{folder} exists and is not an empty folder; choose another --output-dir",
    )
    expected_head = _empty_head_of(text_config, target)
    shapes = {name: tuple(weight.shape) for name, weight in head.weights.items()}
    check_shapes(stored_shapes(expected_head), shapes, f"the head, as a part of {target},")

    num_target_layers = text_config["num_hidden_layers"]
    old_head = mtp_tensors(config, Checkpoint(target))
    tensors = {
        family.stored_name(name, num_target_layers): weight for name, weight in head.weights.items()
    }
    if old_head is None or old_head.stores_experts_apart:
        tensors = unstack_experts(tensors)

    added: Tensors = {}
    if old_head is None:
        names_of_copies = family.names_of_copies(num_target_layers)  # Some families have none.
        for name, read_target_tensor in zip(names_of_copies, copies, strict=False):
            tensors[name] = read_target_tensor()
        # The routers of experts keep their dtype, since rounding would change which experts run.
        routers = {
            family.stored_name(name, num_target_layers) for name in float32_tensors(expected_head)
        }
        for name, tensor in tensors.items():
            added[name] = tensor if name in routers else tensor.to(dtype)
        text_config[family.count_key] = 1  # `text_config` is part of `config`, so both change.

    with atomic_folder(folder) as copy:
        _copy_all_but_weights(target, copy)
        for shard in shards:
            added_here = added if shard == shards[-1] else {}
            _copy_shard(shard, copy / shard.name, replacements=tensors, added=added_here)
        if old_head is None:
            _write_json(copy / "config.json", config)
            _add_to_index(copy / INDEX, added, shards[-1].name)


def _empty_head_of(text_config: Fields, target: Path) -> MtpHead:
    """Return the MTP head that an engine would build for this target, on the meta device."""
    with torch.device("meta"):
        return MtpHead(MtpHead.parse_config({"layer_config": layer_config(text_config)}, target))


def _copy_all_but_weights(target: Path, copy: Path) -> None:
    """Copy every file of the target that holds no weights.

    Weights in other formats than safetensors are skipped too, as they would hold the old head.
    """
    for file in target.iterdir():
        holds_weights = file.suffix in _WEIGHT_SUFFIXES or ".bin." in file.name
        if file.is_file() and not holds_weights:
            shutil.copyfile(file, copy / file.name)


def _copy_shard(shard: Path, copy: Path, replacements: Tensors, added: Tensors) -> None:
    """Copy a shard. Any of its tensors in `replacements` is replaced, and `added` is appended."""
    with safe_open(shard, "pt") as file:
        replaced_names = replacements.keys() & file.keys()
        metadata = file.metadata()
    if not replaced_names and not added:
        shutil.copyfile(shard, copy)
        return

    tensors = load_file(shard)
    new_tensors = {name: replacements[name].to(tensors[name].dtype) for name in replaced_names}
    for name, tensor in (new_tensors | added).items():
        # safetensors refuses tensors that share memory, as the matrices of stacked experts do.
        tensors[name] = tensor.clone(memory_format=torch.contiguous_format)
    with atomic(copy) as scratch:
        save_file(tensors, scratch, metadata)


def _add_to_index(index_file: Path, names: Iterable[str], shard_name: str) -> None:
    """List new tensors in a sharded checkpoint's index. A checkpoint of one file has no index."""
    if index_file.exists():
        index = read_config(index_file)
        index["weight_map"] |= dict.fromkeys(names, shard_name)
        _write_json(index_file, index)


def _write_json(path: Path, fields: Fields) -> None:
    path.write_text(json.dumps(fields, indent=2) + "\n", "utf-8")
