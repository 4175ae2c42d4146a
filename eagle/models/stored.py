"""What all the targets on disk have in common."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch

from eagle.errors import require
from eagle.models.files import TargetFiles
from eagle.models.hf.loading import load_model
from eagle.models.target import Target
from eagle.nn.architecture import Architecture, config_digest
from eagle.text.chat import Chat

LESS_MEMORY = "use --dtype bfloat16, --device-map auto or a smaller target"


class Templates(NamedTuple):
    given: str | None = None  # It replaces the model's own chat template.
    fallback: str | None = None  # It is used if the model has none.


class StoredTarget(Target):
    def __init__(self, files: TargetFiles, shape: Architecture, templates: Templates) -> None:
        super().__init__(files.name, shape)
        self.files, self._templates = files, templates
        if not files.is_partial:
            _ = files.checkpoint  # Missing weights are reported now.

    @property
    def folder(self) -> Path:
        return self.files.folder

    @property
    def weights_folder(self) -> Path:
        return self.files.base

    @cached_property
    def chat(self) -> Chat:
        folder = self.files.tokenizer_folder or self.folder
        return Chat(folder, self.name, *self._templates, self.shape.rope.positions)

    @cached_property
    def fingerprint(self) -> str:
        return self.files.fingerprint()

    @cached_property
    def identity(self) -> dict[str, str]:
        config = config_digest(self.files.config | {"eos_token_id": sorted(self.eos_token_ids)})
        identity = {"target_weights": self.files.digest(), "target_config": config}
        return identity | (
            {"tokenizer_or_chat_template": self.chat.digest} if self.has_tokenizer else {}
        )

    @cached_property
    def eos_token_ids(self) -> frozenset[int]:
        """Return the ids at which transformers' `generate` stops."""
        config, settings = self.files.config, self.files.generation_config
        configs = [config, config.get("text_config") or {}] if settings is None else [settings]
        ids = next((c["eos_token_id"] for c in configs if c.get("eos_token_id") is not None), None)
        listed = [] if ids is None else ids if isinstance(ids, list) else [ids]
        require(
            all(type(token) is int for token in listed),
            f"{self.name}: eos_token_id must be an integer or a list of integers",
        )
        return frozenset(listed)

    @property
    def has_tokenizer(self) -> bool:
        return self.files.tokenizer_folder is not None

    @property
    def stored_dtype(self) -> torch.dtype:
        """Return the embeddings' type, which is floating point even in a quantized checkpoint."""
        if self.files.quant_method == "awq":  # On a GPU, transformers runs it in no other type.
            return torch.float16
        shapes = self.files.checkpoint.shapes

        def likeness(name: str) -> tuple[bool, bool, int]:
            return shapes[name][:1] == (self.shape.vocab_size,), "emb" in name, len(shapes[name])

        return self.files.checkpoint.read(max(shapes, key=likeness), rows=1).dtype

    @property
    def generation_config(self) -> Mapping[str, Any]:
        """An older model keeps these settings in its config.json."""
        own = self.files.generation_config
        return self.files.config if own is None else own

    def load_hf_model(
        self, device: torch.device, dtype: torch.dtype, device_map: str | None = None
    ) -> Any:
        return load_model(self.files, device, dtype, device_map)
