"""The files of a target: its config, its weights, its tokenizer and any LoRA adapter.

A model's folder may be overwritten while the model is in use, for example by a trainer that saves
there. So each small file is read once and then kept, and `Checkpoint` refuses to read weights that
have changed.
"""

import hashlib
from collections.abc import Callable
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import Any

import transformers

from eagle.core.step_downs import StepDowns
from eagle.errors import EagleError, require
from eagle.models.lora import Lora
from eagle.nn.architecture import config_digest, quantization_of, text_fields
from eagle.nn.checkpoint import ADAPTER_CONFIG, Checkpoint, weight_files
from eagle.nn.hub import locate
from eagle.nn.memory_checkpoint import MemoryCheckpoint
from eagle.nn.quantized.checkpoint import readable_method, with_ordinary_names
from eagle.text.image_processor import PROCESSOR_FILES
from eagle.utils.records import read_config

_OLD_GPTQ_SETTINGS = "quantize_config.json"  # Early versions of AutoGPTQ wrote only this file.
_TOKENIZER_FILES = ("tokenizer*", "vocab.*", "*.model", "*.spm", "tekken.json")


class TargetFiles:
    """The files that a model's name stands for.

    For a LoRA adapter, `folder` holds the adapter and `base` holds the model that it adapts. For
    any other model the two folders are the same.
    """

    origin: "TargetFiles | None" = None
    """For a model object, the files that transformers loaded it from, if they can be read."""
    weights_in_memory: MemoryCheckpoint | None = None
    """The weights of a model object or of an update, which take the place of those in `base`."""

    def __init__(self, name: str, only: Callable[[str], bool] | None = None) -> None:
        """Find or download the files.

        If `only` is given, a tensor needs to be on disk only if `only(its name)` is true.
        """
        self.name = name
        self.folder = locate(name, only)
        self.is_partial = bool(only)
        self._is_needed = only
        # This records the optimizations that turn out to be unavailable while the weights load.
        self.step_downs = StepDowns(name)

        is_adapter = (self.folder / ADAPTER_CONFIG).exists()
        self.lora = Lora.read(self.folder, name) if is_adapter else None
        self.base = self._find_base(only)
        self.config = read_config(self.base / "config.json")
        self.generation_config = self._read_generation_config()
        self.tokenizer_folder = self._find_tokenizer()
        self.processor_folder = self._find_image_processor()
        require(
            not (self.lora and self.quantization),
            f"{name} is a LoRA adapter, which cannot be merged into a quantized base; name the "
            f"unquantized model as base_model_name_or_path in its {ADAPTER_CONFIG}",
        )
        require(
            self.quantization or not (self.base / _OLD_GPTQ_SETTINGS).exists(),
            f"{name} states its quantization only in {_OLD_GPTQ_SETTINGS}; copy that file's "
            'settings into config.json as "quantization_config", and add "quant_method": "gptq"',
        )

        # If an adapter has added tokens to its base's vocabulary, this is the new number of tokens.
        self.resized_vocab_size: int | None = None
        if self.lora and self.lora.changes_embeddings:
            self._fit_embeddings(self.lora)

    @property
    def checkpoint(self) -> Checkpoint:
        """The weights, before any adapter is merged into them."""
        return self.weights_in_memory or self._stored_checkpoint

    def use_weights(self, weights: MemoryCheckpoint) -> None:
        """Let `weights` stand for the model from now on. They include any adapter's changes."""
        self.weights_in_memory = weights
        self.lora = None

    @property
    def weights_folder(self) -> Path | None:
        """The folder of the whole checkpoint that the weights first came from, if there is one."""
        return self.base

    def shards_on_disk(self) -> list[bool]:
        """Say of each file of the base's weights whether it is on this machine."""
        return [shard.exists() for shard in weight_files(self.base)]

    @cached_property
    def _stored_checkpoint(self) -> Checkpoint:
        """The base's weights as floats, with rows for any tokens that an adapter added."""
        stored = self._base_checkpoint
        if self.lora and self.resized_vocab_size:
            return self.lora.resize(stored)
        if self._is_needed is None:
            return with_ordinary_names(stored, self.config)

        # The layers run elsewhere, so it does not matter whether their format can be read here.
        needed = stored.restricted(self._is_needed)
        if all(needed.is_floating(name) for name in needed.shapes):
            return stored
        return with_ordinary_names(needed, self.config)

    @property
    def is_read_here(self) -> bool:
        """Whether the weights are in a format that `checkpoint` reads in transformers' place."""
        return readable_method(self.config) is not None and self.weights_in_memory is None

    @property
    def plain_config(self) -> dict[str, Any]:
        """`config`, without the `quantization_config` if `checkpoint` has already applied that."""
        if not self.is_read_here:
            return self.config
        return {key: value for key, value in self.config.items() if key != "quantization_config"}

    @property
    def quantization(self) -> dict[str, Any]:
        """The config's `quantization_config`. It is empty for an unquantized model."""
        return quantization_of(self.config)

    @property
    def quant_method(self) -> str:
        """The name of the checkpoint's quantization, such as "fp8", or an empty string."""
        method = self.quantization.get("quant_method")
        return str(method).lower() if method else ""

    def base_config(self) -> Any:
        """Return transformers' config of the stored weights, which the caller may change."""
        return deepcopy(self._base_config)

    def transformers_config(self) -> Any:
        """Return transformers' config of the model, with any tokens that an adapter added."""
        config = self.base_config()
        if self.resized_vocab_size:
            config.get_text_config().vocab_size = self.resized_vocab_size
        return config

    def fingerprint(self) -> str:
        """Return a quick hash, of a sample of the base's weights and of any adapter."""
        if self.weights_in_memory:
            return self.weights_in_memory.fingerprint()
        return self._with_adapter(self._base_checkpoint.fingerprint())

    def digest(self) -> str:
        """Return a hash of all the base's weights and of any adapter."""
        if self.weights_in_memory:
            return self.weights_in_memory.digest()
        return self._with_adapter(self._base_checkpoint.digest())

    @cached_property
    def _base_checkpoint(self) -> Checkpoint:
        return Checkpoint(self.base, is_partial=self.is_partial)

    @cached_property
    def _base_config(self) -> Any:
        """The base's config, as transformers reads it.

        The file is read again, and `self.config` is not used, because transformers has its own JSON
        encoding for some values, such as infinity.
        """
        return transformers.AutoConfig.from_pretrained(self.base, trust_remote_code=False)

    def _find_base(self, needs_tensor: Callable[[str], bool] | None) -> Path:
        """Return the folder that holds config.json and the model's whole weights.

        If `needs_tensor` is given, only the tensors whose names it accepts must be downloaded.
        """
        if self.lora is None:
            return self.folder
        require(
            not weight_files(self.folder),
            f"{self.name} holds both a whole model and an adapter, so it is unclear whether the "
            "adapter is already merged; keep each in its own folder",
        )
        try:
            return locate(self.lora.base, needs_tensor)
        except EagleError as error:
            message = f"{self.name} is a LoRA adapter, and needs its base: {error}"
            raise EagleError(message) from None

    def _fit_embeddings(self, lora: Lora) -> None:
        """Adjust for an adapter that changes the embeddings.

        A tied output layer must change with them, and the vocabulary's size may differ from the
        base's.
        """
        config = self.base_config()
        is_tied = bool(getattr(config, "tie_word_embeddings", False))
        if is_tied and not config.is_encoder_decoder:
            lora.tie_output_layer()

        base_vocab_size = config.get_text_config().vocab_size
        self.resized_vocab_size = lora.resized_vocab(base_vocab_size, is_tied=is_tied)
        if self.resized_vocab_size:
            text_fields(self.config)["vocab_size"] = self.resized_vocab_size

    def _find_tokenizer(self) -> Path | None:
        """Return the tokenizer's folder, if any. An adapter's tokenizer replaces its base's."""
        for folder in (self.folder, self.base):
            for pattern in _TOKENIZER_FILES:
                if any(folder.glob(pattern)):
                    return folder
        return None

    def _find_image_processor(self) -> Path | None:
        """Return the folder of a vision-language model's processor, or None for any other model."""
        if not self.config.get("vision_config"):
            return None
        for folder in (self.folder, self.base):
            if any((folder / name).exists() for name in PROCESSOR_FILES):
                return folder
        return None

    def _read_generation_config(self) -> dict[str, Any] | None:
        for folder in (self.folder, self.base):
            path = folder / "generation_config.json"
            if path.exists():
                return read_config(path)
        return None

    def _with_adapter(self, base_digest: str) -> str:
        """Combine a hash of the base with the adapter's weights and settings, if there is one."""
        if self.lora is None:
            return base_digest
        # The base's path is left out, so that moving the base does not change the hash.
        settings = self.lora.config | {"base_model_name_or_path": None}
        digests = [base_digest, self.lora.checkpoint.digest(), config_digest(settings)]
        return hashlib.sha256(" ".join(digests).encode()).hexdigest()[:16]
