"""Give a GGUF file's tensors the names and the arrangement that transformers' model has.

The changes are written as transformers' own *weight transforms*. A `WeightRenaming` changes only a
name, and a `WeightConverter` also rearranges the values. transformers has such lists for its newest
families. It reads the older ones only whole and dequantized, so their lists are here.
"""

from collections import defaultdict
from collections.abc import Callable
from copy import deepcopy
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.core_model_loading import (
    Concatenate,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)
from transformers.integrations.gguf import gguf_conversion_mapping as theirs

from eagle.errors import EagleError, first_line, require
from eagle.models.hf.gguf.config import ROPE_DIVISORS
from eagle.nn.checkpoint import CheckpointView
from eagle.nn.quantized.gguf_file import GgufFile
from eagle.nn.quantized.tensor import dequantized

_NORMS = {
    r"^output_norm\.": "model.norm.",
    r"\.attn_norm\.": ".input_layernorm.",
    r"\.attn_q_norm\.": ".self_attn.q_norm.",
    r"\.attn_k_norm\.": ".self_attn.k_norm.",
}
# Each of Qwen3.5's joined tensors maps to its two parts, and to the setting that gives the rows of
# the second part.
_JOINED_TENSORS = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate", "ssm.inner_size"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha", "ssm.time_step_rank"),
}


def _renamings(new_names: dict[str, str]) -> list[Any]:
    own = [WeightRenaming(old, new) for old, new in new_names.items()]
    return deepcopy(theirs.DENSE_DECODER_RENAMINGS) + own


def _qwen(config: Any) -> list[Any]:
    return _renamings(_NORMS | {r"\.ffn_norm\.": ".post_attention_layernorm."})


def _llama(config: Any) -> list[Any]:
    """llama.cpp puts the two channels that RoPE rotates together side by side, in each head."""
    transforms = _qwen(config)
    heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
    for projection, count in heads.items():
        rows = torch.arange(count * config.head_dim).view(count, -1, 2).mT.flatten()
        for name in (f"{projection}.weight", f"{projection}.bias"):
            transforms.append(WeightConverter(name, name, [theirs.PermuteRows(rows)]))
    return transforms


def _qwen3_with_experts(config: Any) -> list[Any]:
    halves = [r"\.ffn_gate_exps\.weight", r"\.ffn_up_exps\.weight"]
    return [
        *_qwen(config),
        WeightRenaming(r"\.ffn_gate_inp\.", ".mlp.gate."),
        WeightRenaming(r"\.ffn_down_exps\.weight", ".mlp.experts.down_proj"),
        WeightConverter(halves, ".mlp.experts.gate_up_proj", [Concatenate(dim=1)]),
    ]


def _gemma3(config: Any) -> list[Any]:
    """Gemma adds 1 to the weight of each norm as it runs. llama.cpp stores the sum."""
    own_norms = {
        r"\.ffn_norm\.": ".pre_feedforward_layernorm.",
        r"\.post_attention_norm\.": ".post_attention_layernorm.",
        r"\.post_ffw_norm\.": ".post_feedforward_layernorm.",
    }
    without_one = WeightConverter("norm.weight", "norm.weight", [theirs.SubtractOne()])
    return [*_renamings(_NORMS | own_norms), without_one]


# For each architecture that can be read, this holds a function from the config to the transforms.
ARCHITECTURES: dict[str, Callable[[Any], list[Any]]] = {
    "llama": _llama,
    "qwen2": _qwen,
    "qwen3": _qwen,
    "qwen3moe": _qwen3_with_experts,
    "gemma3": _gemma3,
    **theirs.GGUF_ARCHS,
}


def require_known_architecture(file: GgufFile) -> None:
    path = file.path
    require(
        file.architecture in ARCHITECTURES,
        f"{path} holds a model of the architecture {file.architecture}, and GGUF can be read "
        f"only for {', '.join(ARCHITECTURES)}; use the model's original folder",
    )
    require(
        not (file.architecture == "llama" and file.setting("expert_count")),
        f"{path} holds a Mixtral, which cannot be read from GGUF; use the model's original folder",
    )
    require("token_embd.weight" in file.shapes, f"{path} holds no embeddings")


def split_joined_tensors(file: GgufFile) -> None:
    """Take apart the projections that llama.cpp's newer converters join."""
    for name in list(file.shapes):
        for joined, (first, second, rows_setting) in _JOINED_TENSORS.items():
            if name.endswith(f".{joined}.weight"):
                second_rows = file.setting(rows_setting) or 0
                file.split(
                    name, name.replace(joined, first), name.replace(joined, second), second_rows
                )


class _Recipe(NamedTuple):
    """How one of transformers' tensors is made."""

    sources: dict[str, str]  # Each of the converter's patterns maps to the tensor that matched it.
    converter: Any = None


class GgufTensors(CheckpointView):
    """A GGUF file as a checkpoint of transformers. Quantized tensors stay so wherever they can."""

    def __init__(self, file: GgufFile, config: Any) -> None:
        self._recipes = _recipes(file, config)
        first_sources = {
            name: next(iter(recipe.sources.values())) for name, recipe in self._recipes.items()
        }
        super().__init__(file, first_sources)
        self._first_sources = first_sources

        def without_values(stored_name: str) -> Tensor:
            return torch.empty(file.shapes[stored_name], device="meta")

        self.shapes = {
            name: tuple(self._make(name, without_values).shape) for name in self._recipes
        }

    def read(self, name: str, rows: int | None = None) -> Tensor:
        return dequantized(self.read_quantized(name)[:rows])

    def read_quantized(self, name: str) -> Tensor:
        return self._make(name, self._stored.read_quantized)

    def is_floating(self, name: str) -> bool:
        return True

    def is_quantized(self, name: str) -> bool:
        return self._stored.is_quantized(self._first_sources[name])

    def _make(self, name: str, read: Callable[[str], Tensor]) -> Tensor:
        sources, converter = self._recipes[name]
        tensors = {pattern: read(stored_name) for pattern, stored_name in sources.items()}
        num_weights = sum(tensor.numel() for tensor in tensors.values())
        misfit = f"{name} in {self.folder} does not fit the file's settings"
        try:
            for operation in converter.operations if converter else ():
                tensors = operation.convert(
                    tensors,
                    source_patterns=converter.source_patterns,
                    target_patterns=converter.target_patterns,
                )
        except (RuntimeError, IndexError) as error:
            raise EagleError(f"{misfit}: {first_line(error)}") from None
        (tensor,) = tensors.values()
        require(tensor.numel() == num_weights, misfit)  # A permutation may have dropped rows.
        return tensor


def _recipes(file: GgufFile, config: Any) -> dict[str, _Recipe]:
    transforms = ARCHITECTURES[file.architecture](config)
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    converter_of = {
        pattern: converter for converter in converters for pattern in converter.source_patterns
    }

    sources: dict[str, dict[str, str]] = defaultdict(dict)
    for stored_name in file.shapes:
        name, pattern = rename_source_key(stored_name, renamings, converters)
        # RoPE's divisors went into the config. An MTP head is not read from GGUF.
        if stored_name != ROPE_DIVISORS and not name.startswith("mtp."):
            sources[name][pattern or stored_name] = stored_name
    return {
        name: _Recipe(by_pattern, converter_of.get(next(iter(by_pattern))))
        for name, by_pattern in sources.items()
    }
