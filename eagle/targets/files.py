"""The files of a target: its config, its weights, its tokenizer and any LoRA adapter."""

import hashlib
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import transformers

from eagle.errors import EagleError, require
from eagle.nn.architecture import config_digest, read_config
from eagle.nn.checkpoint import ADAPTER_CONFIG, Checkpoint, weight_files
from eagle.nn.hub import locate
from eagle.targets.lora import Lora

_TOKENIZER_FILES = ("tokenizer*", "vocab.*", "*.model", "*.spm", "tekken.json")


class TargetFiles:
    def __init__(self, name: str, only: Callable[[str], bool] | None = None) -> None:
        """With `only`, just the tensors whose names it accepts need to be there."""
        self.name, self.folder, self.is_partial = name, locate(name, only), bool(only)
        self.lora = Lora(self.folder, name) if (self.folder / ADAPTER_CONFIG).exists() else None
        self.base = self.folder  # The folder of the config and the weights.
        if self.lora:
            require(
                not weight_files(self.folder),
                f"{name} holds both a whole model and an adapter, so it is unclear whether the "
                "adapter is already merged; keep each in its own folder",
            )
            try:
                self.base = locate(self.lora.base, only)
            except EagleError as error:
                raise EagleError(f"{name} is a LoRA adapter, and needs its base: {error}") from None
        self.config = read_config(self.base / "config.json")
        require(
            not (self.lora and self.config.get("quantization_config")),
            f"{name} is a LoRA adapter, which cannot be merged into a quantized base; name the "
            f"unquantized model as base_model_name_or_path in its {ADAPTER_CONFIG}",
        )

    @cached_property
    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self.base, is_partial=self.is_partial)

    @property
    def tokenizer_folder(self) -> Path | None:
        """An adapter may bring its own tokenizer and template."""
        found = (f for f in (self.folder, self.base) for n in _TOKENIZER_FILES if any(f.glob(n)))
        return next(found, None)

    @property
    def generation_config(self) -> dict[str, Any] | None:
        paths = (folder / "generation_config.json" for folder in (self.folder, self.base))
        return next((read_config(path) for path in paths if path.exists()), None)

    def transformers_config(self) -> Any:
        """transformers reads the file itself, because it has its own spellings, as of infinity."""
        return transformers.AutoConfig.from_pretrained(self.base, trust_remote_code=False)

    def fingerprint(self) -> str:
        return self._with_adapter(self.checkpoint.fingerprint())

    def digest(self) -> str:
        return self._with_adapter(self.checkpoint.digest())

    def _with_adapter(self, digest: str) -> str:
        if self.lora is None:
            return digest
        settings = self.lora.config | {"base_model_name_or_path": None}
        parts = digest, self.lora.checkpoint.digest(), config_digest(settings)
        return hashlib.sha256(" ".join(parts).encode()).hexdigest()[:16]
