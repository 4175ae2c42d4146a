"""Write a copy of a target that holds another MTP head. vLLM and SGLang look for it there."""

import json
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from eagle.errors import EagleError, require
from eagle.heads.base import HeadFiles, Tensors
from eagle.heads.mtp.families import family_of, layer_config
from eagle.heads.mtp.head import MtpHead
from eagle.heads.mtp.tensors import as_stored, mtp_tensors
from eagle.nn.architecture import quantization_of, text_fields
from eagle.nn.checkpoint import INDEX, Checkpoint, weight_files
from eagle.nn.weights import check_shapes, float32_tensors, stored_shapes
from eagle.utils.files import atomic, atomic_folder
from eagle.utils.records import read_config

_OTHER_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".gguf")  # They would hold the old head.


def write_into_target(
    head: HeadFiles,
    target: Path,
    folder: Path,
    dtype: torch.dtype,  # The type of a head that the target did not have.
    copies: Sequence[Callable[[], Tensor]],  # They read its embeddings and its output layer.
) -> None:
    config, shards = read_config(target / "config.json"), weight_files(target)
    text = text_fields(config)
    if not (family := family_of(text)):
        raise EagleError(f"no engine reads an MTP head in a model of the type {text['model_type']}")
    require(
        not quantization_of(config) and shards[0].suffix == ".safetensors",
        f"{target} must hold unquantized safetensors; export first, and quantize the result",
    )
    require(
        not folder.exists() or (folder.is_dir() and not any(folder.iterdir())),
        f"{folder} exists and is not an empty folder; choose another --output-dir",
    )
    with torch.device("meta"):
        own = MtpHead(MtpHead.parse_config({"layer_config": layer_config(text)}, target))
    shapes = {name: tuple(each.shape) for name, each in head.weights.items()}
    check_shapes(stored_shapes(own), shapes, f"the head, as a part of {target},")
    old, depth = mtp_tensors(config, Checkpoint(target)), text["num_hidden_layers"]
    is_joined = old is not None and all(len(parts) == 1 for parts in old.parts.values())
    new = as_stored(head.weights, family, depth, joins_experts=is_joined)
    if old is None:
        new |= {
            name.format(n=depth): read() for name, read in zip(family.copies, copies, strict=False)
        }
        text[family.count_key] = 1
        routers = {family.stored_name(name, depth) for name in float32_tensors(own)}
        new |= {name: tensor.to(dtype) for name, tensor in new.items() if name not in routers}
    with atomic_folder(folder) as copy:
        for file in target.iterdir():
            if file.is_file() and file.suffix not in _OTHER_WEIGHTS and ".bin." not in file.name:
                shutil.copyfile(file, copy / file.name)
        for shard in shards:
            added = new if old is None and shard == shards[-1] else {}
            _copy_shard(shard, copy / shard.name, new, added)
        if old is None:
            _list_new_tensors(copy, config, dict.fromkeys(new, shards[-1].name))


def _copy_shard(source: Path, copy: Path, new: Tensors, added: Tensors) -> None:
    with safe_open(source, "pt") as file:
        changed, metadata = new.keys() & file.keys(), file.metadata()
    if not (changed or added):
        shutil.copyfile(source, copy)
        return
    tensors = load_file(source)
    replaced = {name: new[name].to(tensors[name].dtype) for name in changed} | added
    with atomic(copy) as scratch:
        own = {
            name: each.clone(memory_format=torch.contiguous_format)
            for name, each in replaced.items()
        }
        save_file(tensors | own, scratch, metadata)


def _list_new_tensors(copy: Path, config: dict[str, object], shards: dict[str, str]) -> None:
    (copy / "config.json").write_text(json.dumps(config, indent=2) + "\n", "utf-8")
    if (copy / INDEX).exists():
        index = read_config(copy / INDEX)
        index["weight_map"] |= shards
        (copy / INDEX).write_text(json.dumps(index, indent=2) + "\n", "utf-8")
