"""Merge a LoRA adapter, as PEFT saves it, into its base model's weights as they are read.

An adapter changes a tensor of its base in up to three steps. It may replace the whole tensor. It
may add a product B @ A of low rank, which DoRA then rescales. And it may replace the rows of single
tokens. An adapter that added tokens holds whole embeddings, with more rows than its base has.
"""

import re
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

import torch
from torch import Tensor

from eagle.errors import EagleError, require, some_of
from eagle.nn.checkpoint import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Checkpoint, CheckpointView
from eagle.utils.records import read_config

_LOW_RANK_PART = re.compile(r"(.*)\.lora_(?:(?:embedding_)?([AB])|(magnitude)_vector)(?:\.weight)?")
_TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"
# PEFT stores a layer's own tensors under the names of the modules that it wrapped the layer in.
_WRAPPERS = re.compile(r"\.(token_adapter\.)?base_layer(?=\.)")
# Beside a layer that it trained whole, PEFT may store a second copy and the untrained original.
_SPARE_COPY = re.compile(r"\.(modules_to_save|original_module)\.")
# These make an adapter more than a sum onto the base's own weights.
_OTHER_METHODS = (
    "alora_invocation_tokens",
    "arrow_config",
    "layer_replication",
    "target_parameters",
    "use_bdlora",
    "use_qalora",
)
_KEEP_THE_BASE = ("True", "False", "gaussian", "eva", "orthogonal")  # Others change its weights.
_OUTPUT_LAYER = "lm_head.weight"
_OUTPUT_LAYERS = (_OUTPUT_LAYER, "embed_out.weight")
_EMBEDDINGS = re.compile(r"(.*\.)?(embed_tokens|embed_in|embeddings|word_embeddings|wte)\.weight")


class Lora:
    def __init__(self, folder: Path, name: str) -> None:
        self.folder = folder
        self._name = name
        self.config = read_config(folder / ADAPTER_CONFIG)
        self._refuse_other_methods()
        self._check_trained_tokens()
        self.checkpoint = Checkpoint(folder, ADAPTER_WEIGHTS)
        # For each tensor that changes, this holds the stored names of its parts. A part is "whole",
        # "A", "B", "magnitude" or "rows".
        self._parts: dict[str, dict[str, str]] = defaultdict(dict)
        for stored in self.checkpoint.shapes:
            if not _SPARE_COPY.search(stored):
                changed, part = _tensor_and_part(stored)
                self._parts[changed][part] = stored

    @property
    def base(self) -> str:
        """The base model's folder or Hub id."""
        base = self.config.get("base_model_name_or_path")
        revision = self.config.get("revision")
        if not (base and isinstance(base, str)):
            raise EagleError(f"{self._name}: {ADAPTER_CONFIG} has no base_model_name_or_path")
        return f"{base}@{revision}" if revision and not Path(base).is_dir() else base

    @property
    def changed(self) -> list[str]:
        return list(self._parts)

    @property
    def changes_embeddings(self) -> bool:
        return bool(self._embeddings)

    def resized_vocab(self, base_vocab_size: int, *, is_tied: bool) -> int | None:
        """Return the adapter's number of tokens, if that is not its base's."""
        if "whole" not in self._embeddings:
            return None
        vocab_size = self.checkpoint.shapes[self._embeddings["whole"]][0]
        if vocab_size == base_vocab_size:
            return None
        has_output_layer = any("whole" in self._parts.get(name, ()) for name in _OUTPUT_LAYERS)
        require(
            is_tied or has_output_layer,
            f"{self._name} has embeddings for {vocab_size} tokens and its base for "
            f"{base_vocab_size}, but it holds no output layer for them; save it with "
            'modules_to_save=["embed_tokens", "lm_head"]',
        )
        return vocab_size

    def resize(self, base: Checkpoint) -> Checkpoint:
        """Return the base's checkpoint, with the adapter's whole tensors in place of its own."""
        replacements = {
            name: parts["whole"]
            for name, parts in self._parts.items()
            if "whole" in parts and name in base.shapes
        }
        return _Resized(base, self.checkpoint, replacements)

    def check_fit(self, names: Collection[str]) -> None:
        """`names` are the base model's tensors."""
        extra = self._parts.keys() - {*names}
        require(not extra, f"{self._name} changes tensors that its base lacks: {some_of(extra)}")

    def tie_output_layer(self) -> None:
        """Call this if the base's output layer is its embeddings.

        Rows that were trained for single tokens then belong to both, and PEFT stores them once.
        """
        if "rows" in self._embeddings:
            self._parts[_OUTPUT_LAYER].setdefault("rows", self._embeddings["rows"])
        if "whole" in self._embeddings and self._embeddings.keys() & {"A", "rows"}:
            # This is the table before the adapter's change, with any rows that were added.
            self._parts[_OUTPUT_LAYER].setdefault("whole", self._embeddings["whole"])

    def merged(self, name: str, weight: Tensor) -> Tensor:
        """The sum is in float32, because a narrower type would round much of the change away."""
        if name not in self._parts:
            return weight
        stored = self._parts[name]
        parts = {
            part: self.checkpoint.read(stored_name).to(weight.device).float()
            for part, stored_name in stored.items()
        }
        merged = parts["whole"] if "whole" in parts else weight.float()
        try:
            if parts.keys() & {"A", "B", "magnitude"}:
                merged = self._with_low_rank_change(name, merged, parts)
            if "rows" in parts:
                tokens = torch.tensor(self._trained_tokens(stored["rows"]), device=weight.device)
                merged = merged.index_copy(0, tokens, parts["rows"])
            require(merged.shape == weight.shape, "its shape differs")
        except (LookupError, RuntimeError, TypeError, EagleError):
            raise EagleError(f"{self._name} does not fit {name} of its base model") from None
        return merged

    @property
    def _embeddings(self) -> dict[str, str]:
        """The stored names of the parts that change the embeddings."""
        tables = (parts for name, parts in self._parts.items() if _EMBEDDINGS.fullmatch(name))
        return next(tables, {})

    def _refuse_other_methods(self) -> None:
        kind = self.config.get("peft_type")
        require(
            kind == "LORA",
            f"{self._name} is an adapter of the type {kind}, and only LORA is merged",
        )
        methods = [key for key in _OTHER_METHODS if self.config.get(key)]
        if str(self.config.get("init_lora_weights", True)) not in _KEEP_THE_BASE:
            methods.append(f"init_lora_weights {self.config['init_lora_weights']}")
        require(
            not methods,
            f"{self._name} has {some_of(methods)}; merge it with PEFT's merge_and_unload",
        )

    def _check_trained_tokens(self) -> None:
        tokens = self.config.get("trainable_token_indices") or []
        lists = tokens.values() if isinstance(tokens, dict) else [tokens]
        require(
            all(isinstance(ids, list) and all(type(n) is int for n in ids) for ids in lists),
            f"{self._name}: trainable_token_indices must hold lists of integers",
        )

    def _with_low_rank_change(self, name: str, weight: Tensor, parts: dict[str, Tensor]) -> Tensor:
        is_embedding = "embedding" in self._parts[name]["A"].rpartition(".")[2]
        # GPT-2 stores its matrices as [inputs, outputs], all but its output layer.
        is_flipped = is_embedding or (self.config.get("fan_in_fan_out") and name != _OUTPUT_LAYER)
        change = parts["B"] @ parts["A"] * self._scale(name, rank=len(parts["A"]))
        rows = (weight.T if is_flipped else weight) + change
        if "magnitude" in parts:  # DoRA gives each output's weights a length of their own.
            rows = rows * (parts["magnitude"] / rows.norm(dim=1))[:, None]
        return rows.T.contiguous() if is_flipped else rows

    def _scale(self, name: str, rank: int) -> float:
        module = name.removesuffix(".weight")
        alpha = self.config.get("lora_alpha", 8)
        for pattern, modules_alpha in (self.config.get("alpha_pattern") or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                alpha = modules_alpha
                break
        return float(alpha / (rank**0.5 if self.config.get("use_rslora") else rank))

    def _trained_tokens(self, stored_rows: str) -> list[int]:
        """The config holds one list of tokens, or a list for the end of each module's name."""
        tokens = self.config["trainable_token_indices"]
        if not isinstance(tokens, dict):
            return tokens
        module = stored_rows.removesuffix(_TOKEN_ROWS)
        for ending, modules_tokens in tokens.items():
            if module.endswith(ending):
                return modules_tokens
        raise KeyError(module)


class _Resized(CheckpointView):
    def __init__(self, base: Checkpoint, adapter: Checkpoint, replacements: dict[str, str]) -> None:
        """`replacements` maps a name in the base to the name in the adapter."""
        super().__init__(base, {name: name for name in base.shapes})
        self._adapter = adapter
        self._replacements = replacements
        self._is_floating = {name: base.is_floating(name) for name in base.shapes}
        self.shapes = base.shapes | {
            name: adapter.shapes[stored] for name, stored in replacements.items()
        }

    def read(self, name: str, rows: int | None = None) -> Tensor:
        if name in self._replacements:
            return self._adapter.read(self._replacements[name], rows)
        return self._stored.read(name, rows)


def _tensor_and_part(stored: str) -> tuple[str, str]:
    """Return the name of the base's tensor that a stored one changes, and which part it is."""
    name = stored.removeprefix("base_model.model.")
    if name.endswith(_TOKEN_ROWS):
        return f"{name.removesuffix(_TOKEN_ROWS)}.weight", "rows"
    name = _WRAPPERS.sub("", name)
    if match := _LOW_RANK_PART.fullmatch(name):
        return f"{match[1]}.weight", match[2] or match[3]
    return name, "whole"
