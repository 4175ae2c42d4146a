"""Merge a LoRA adapter, as PEFT saves it, into its base model's weights as they are read.

An adapter stores up to five *parts* for each tensor of its base that it changes. They are applied
in this order:

1. "replacement" takes the tensor's place. An adapter that added tokens stores its whole embedding
   table as this part, with more rows than the base's table has.
2. "A" and "B" add a product of low rank: W + (alpha / rank) * B @ A.
3. "magnitude" rescales each output's weights to a given length, as DoRA does.
4. "rows" replaces the rows of single tokens.
"""

import re
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from eagle.errors import EagleError, require, some_of
from eagle.nn.checkpoint import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Checkpoint, CheckpointView
from eagle.utils.records import read_config

_LOW_RANK_FACTOR = re.compile(r"(?P<module>.*)\.lora_(embedding_)?(?P<factor>[AB])(\.weight)?")
_MAGNITUDE = re.compile(r"(?P<module>.*)\.lora_magnitude_vector(\.weight)?")
_TOKEN_ROWS_SUFFIX = ".token_adapter.trainable_tokens_delta"
# PEFT wraps a layer in these modules, whose names then appear in the names of the layer's tensors.
_WRAPPERS = re.compile(r"\.(token_adapter\.)?base_layer(?=\.)")
# For a layer that was fine-tuned in full, PEFT may also store a duplicate and the untrained
# original. Both are ignored.
_DUPLICATE_OR_ORIGINAL = re.compile(r"\.(modules_to_save|original_module)\.")
# An adapter that sets any of these options cannot be merged by adding to the base's weights.
_UNMERGEABLE_OPTIONS = (
    "alora_invocation_tokens",
    "arrow_config",
    "layer_replication",
    "target_parameters",
    "use_bdlora",
    "use_qalora",
)
# These values of init_lora_weights leave the base as it is. The others, such as PiSSA, change it.
_INITIALIZATIONS_THAT_KEEP_THE_BASE = ("True", "False", "gaussian", "eva", "orthogonal")
_DEFAULT_ALPHA = 8  # This is PEFT's default.
_OUTPUT_LAYER = "lm_head.weight"
_OUTPUT_LAYERS = (_OUTPUT_LAYER, "embed_out.weight")
_EMBEDDINGS = re.compile(r"(.*\.)?(embed_tokens|embed_in|embeddings|word_embeddings|wte)\.weight")


class Lora:
    """A LoRA adapter, with its `config` as PEFT saves it. Error messages call it `name`."""

    def __init__(self, config: dict[str, Any], checkpoint: Checkpoint, name: str) -> None:
        self._name = name
        self.config = config
        self._refuse_other_methods()
        self._check_trained_tokens()
        self.checkpoint = checkpoint
        self.scales: dict[str, float] = {}
        """For a live model, each weight's present factor of B @ A. It overrides the config's."""

        # self._parts[tensor's name in the base][part] is that part's name in the adapter's file.
        self._parts: dict[str, dict[str, str]] = defaultdict(dict)
        for stored_name in self.checkpoint.shapes:
            # For a fully fine-tuned layer, PEFT may also store a duplicate and the untrained
            # original. Merging needs neither.
            if not _DUPLICATE_OR_ORIGINAL.search(stored_name):
                base_name, part = _base_name_and_part(stored_name)
                self._parts[base_name][part] = stored_name

    @staticmethod
    def read(folder: Path, name: str) -> "Lora":
        """Open the adapter in `folder`."""
        config = read_config(folder / ADAPTER_CONFIG)
        return Lora(config, Checkpoint(folder, ADAPTER_WEIGHTS), name)

    @property
    def base(self) -> str:
        """The base model's folder or Hub id."""
        base = self.config.get("base_model_name_or_path")
        if not base or not isinstance(base, str):
            raise EagleError(f"{self._name}: {ADAPTER_CONFIG} has no base_model_name_or_path")

        revision = self.config.get("revision")
        if revision and not Path(base).is_dir():
            return f"{base}@{revision}"
        return base

    @property
    def changed(self) -> list[str]:
        """The names of the base's tensors that the adapter changes."""
        return list(self._parts)

    @property
    def changes_embeddings(self) -> bool:
        return bool(self._embedding_parts)

    def resized_vocab(self, base_vocab_size: int, *, is_tied: bool) -> int | None:
        """Return the adapter's vocabulary size if it differs from the base's, and otherwise None.

        `is_tied` says whether the base uses its embeddings as its output layer.
        """
        if "replacement" not in self._embedding_parts:
            return None
        vocab_size = self.checkpoint.shapes[self._embedding_parts["replacement"]][0]
        if vocab_size == base_vocab_size:
            return None

        has_output_layer = any(
            "replacement" in self._parts.get(name, ()) for name in _OUTPUT_LAYERS
        )
        require(
            is_tied or has_output_layer,
            f"{self._name} has embeddings for {vocab_size} tokens and its base for "
            f"{base_vocab_size}, but it holds no output layer for them; save it with "
            'modules_to_save=["embed_tokens", "lm_head"]',
        )
        return vocab_size

    def resize(self, base: Checkpoint) -> Checkpoint:
        """Return a view of `base` in which a tensor with a "replacement" is read as that part."""
        replacements = {
            name: parts["replacement"]
            for name, parts in self._parts.items()
            if "replacement" in parts and name in base.shapes
        }
        return _Resized(base, self.checkpoint, replacements)

    def check_fit(self, names: Collection[str]) -> None:
        """Raise an error if the adapter changes a tensor that is not among the base's `names`."""
        unknown_names = self._parts.keys() - set(names)
        require(
            not unknown_names,
            f"{self._name} changes tensors that its base lacks: {some_of(unknown_names)}",
        )

    def tie_output_layer(self) -> None:
        """Make the adapter's changes of the embeddings apply to a tied output layer too."""
        embedding_parts = self._embedding_parts
        if "rows" in embedding_parts:
            # Rows that were trained for single tokens belong to both the embeddings and the output
            # layer, but PEFT stores them only once.
            self._parts[_OUTPUT_LAYER].setdefault("rows", embedding_parts["rows"])
        if "replacement" in embedding_parts and (
            "A" in embedding_parts or "rows" in embedding_parts
        ):
            # When the embeddings also have an "A" or a "rows" part, their "replacement" is just the
            # untrained table, extended by any added tokens. The output layer starts from that same
            # table.
            self._parts[_OUTPUT_LAYER].setdefault("replacement", embedding_parts["replacement"])

    def merged(self, name: str, weight: Tensor, *, is_transposed: bool = False) -> Tensor:
        """Return the base's tensor `weight`, whose name is `name`, with the adapter applied.

        A changed tensor is float32, because a narrower type would round much of the change away.
        `is_transposed` says that the weight is [inputs, outputs], as in GPT-2's layers. The
        config's `fan_in_fan_out` cannot tell that, as PEFT overwrites it for each layer in turn.
        """
        if name not in self._parts:
            return weight
        stored_names = self._parts[name]
        parts = {
            part: self.checkpoint.read(stored_name).to(weight.device).float()
            for part, stored_name in stored_names.items()
        }

        merged = parts["replacement"] if "replacement" in parts else weight.float()
        misfit = f"{self._name} does not fit {name} of its base model"
        try:
            if parts.keys() & {"A", "B", "magnitude"}:
                # A caller's mixed precision would round the product of A and B.
                with torch.autocast(weight.device.type, enabled=False):
                    merged = self._with_low_rank_change(name, merged, parts, is_transposed)
            if "rows" in parts:
                token_ids = self._trained_tokens(stored_names["rows"])
                indices = torch.tensor(token_ids, device=weight.device)
                merged = merged.index_copy(0, indices, parts["rows"])
        except (LookupError, RuntimeError, TypeError):
            raise EagleError(misfit) from None
        require(merged.shape == weight.shape, misfit)
        return merged

    @property
    def _embedding_parts(self) -> dict[str, str]:
        """The stored name of each part that changes the embeddings."""
        for name, parts in self._parts.items():
            if _EMBEDDINGS.fullmatch(name):
                return parts
        return {}

    def _refuse_other_methods(self) -> None:
        peft_type = self.config.get("peft_type")
        require(
            peft_type == "LORA",
            f"{self._name} is an adapter of the type {peft_type}, and only LORA is merged",
        )

        obstacles = [option for option in _UNMERGEABLE_OPTIONS if self.config.get(option)]
        initialization = str(self.config.get("init_lora_weights", True))
        if initialization not in _INITIALIZATIONS_THAT_KEEP_THE_BASE:
            obstacles.append(f"init_lora_weights {initialization}")
        require(
            not obstacles,
            f"{self._name} has {some_of(obstacles)}; merge it with PEFT's merge_and_unload",
        )

    def _check_trained_tokens(self) -> None:
        trained_tokens = self.config.get("trainable_token_indices")
        if not trained_tokens:
            return
        id_lists = trained_tokens.values() if isinstance(trained_tokens, dict) else [trained_tokens]
        for ids in id_lists:
            require(
                isinstance(ids, list) and all(type(token) is int for token in ids),
                f"{self._name}: trainable_token_indices must hold lists of integers",
            )

    def _with_low_rank_change(
        self, name: str, weight: Tensor, parts: dict[str, Tensor], is_transposed: bool
    ) -> Tensor:
        """Return `weight` plus the scaled product B @ A, rescaled if there is a "magnitude"."""
        # B @ A is [outputs, inputs]. Embeddings are stored the other way round.
        is_transposed |= self._parts[name]["A"].endswith("lora_embedding_A")
        if is_transposed:
            weight = weight.T

        scale = self._scale(name, rank=len(parts["A"]))
        merged = weight + parts["B"] @ parts["A"] * scale
        if "magnitude" in parts:
            row_factors = parts["magnitude"] / merged.norm(dim=1)
            merged = merged * row_factors[:, None]
        return merged.T.contiguous() if is_transposed else merged

    def _scale(self, name: str, rank: int) -> float:
        """Return the factor of B @ A: alpha / rank, or alpha / sqrt(rank) for rsLoRA."""
        if name in self.scales:
            return self.scales[name]
        module = name.removesuffix(".weight")
        alpha = self.config.get("lora_alpha", _DEFAULT_ALPHA)
        alpha_by_pattern = self.config.get("alpha_pattern") or {}
        for pattern, special_alpha in alpha_by_pattern.items():
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                alpha = special_alpha
                break

        divisor = rank**0.5 if self.config.get("use_rslora") else rank
        return float(alpha / divisor)

    def _trained_tokens(self, stored_name: str) -> list[int]:
        """Return the ids of the tokens whose rows the stored tensor `stored_name` holds."""
        # `trainable_token_indices` is either one list for all modules, or a dict of lists whose
        # keys are suffixes of the modules' names.
        trained_tokens = self.config["trainable_token_indices"]
        if not isinstance(trained_tokens, dict):
            return trained_tokens

        module = stored_name.removesuffix(_TOKEN_ROWS_SUFFIX)
        for ending, token_ids in trained_tokens.items():
            if module.endswith(ending):
                return token_ids
        raise KeyError(module)


class _Resized(CheckpointView):
    """A view of a base's checkpoint in which an adapter's tensors replace some of the base's.

    A replacement may have another shape than the tensor that it replaces.
    """

    def __init__(self, base: Checkpoint, adapter: Checkpoint, replacements: dict[str, str]) -> None:
        """`replacements` maps a name in the base to the name in the adapter."""
        # Every tensor has the same name in this view as in `base`.
        super().__init__(base, sources={name: name for name in base.shapes})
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


def _base_name_and_part(stored_name: str) -> tuple[str, str]:
    """Return which base tensor an adapter's tensor changes, and which part it is, such as "A"."""
    name = stored_name.removeprefix("base_model.model.")
    if name.endswith(_TOKEN_ROWS_SUFFIX):
        return f"{name.removesuffix(_TOKEN_ROWS_SUFFIX)}.weight", "rows"

    name = _WRAPPERS.sub("", name)
    if match := _LOW_RANK_FACTOR.fullmatch(name):
        return f"{match['module']}.weight", match["factor"]
    if match := _MAGNITUDE.fullmatch(name):
        return f"{match['module']}.weight", "magnitude"
    return name, "replacement"
