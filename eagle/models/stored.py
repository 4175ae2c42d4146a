"""The base of the targets that are read from a folder."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch

from eagle.errors import require
from eagle.models.description import Description
from eagle.models.files import TargetFiles
from eagle.models.hf.loading import load_model
from eagle.models.target import Target
from eagle.nn.architecture import Architecture, config_digest, text_fields
from eagle.text.chat import Chat
from eagle.text.image_processor import ImageProcessor

# This advice ends the error when a target's weights do not fit in memory.
LESS_MEMORY = "use --dtype bfloat16, --device-map auto or a smaller target"


class PromptOptions(NamedTuple):
    """What the user and the caller say about how a model's prompts are made."""

    override: str | None = None  # This template is used even if the model has a template.
    fallback: str | None = None  # This template is used if the model has none.
    processor_options: dict[str, Any] | None = None  # This is the value of --processor-kwargs.


class StoredTarget(Target):
    """A target whose config, tokenizer and weights are in `files`."""

    def __init__(
        self,
        files: TargetFiles,
        description: Description | Architecture,
        prompt_options: PromptOptions,
    ) -> None:
        super().__init__(files.name, description)
        self.files = files
        self._prompt_options = prompt_options
        if not files.is_partial:
            _ = files.checkpoint  # Opening the checkpoint now reports missing weights early.

    @property
    def folder(self) -> Path:
        return self.files.folder

    @property
    def weights_folder(self) -> Path | None:
        return self.files.weights_folder

    @property
    def is_adapter(self) -> bool:
        return self.files.lora is not None

    @property
    def has_tokenizer(self) -> bool:
        return self.files.tokenizer_folder is not None

    @cached_property
    def chat(self) -> Chat:
        return Chat(
            self._chat_folder,
            self.name,
            self._prompt_options.override,
            self._prompt_options.fallback,
            self.context_length,
            self.image_processor,
        )

    @cached_property
    def image_processor(self) -> ImageProcessor | None:
        folder = self.files.processor_folder
        if folder is None:
            return None
        options = self._prompt_options.processor_options or {}
        return ImageProcessor(folder, self.name, options, self.vocab_size)

    @property
    def _chat_folder(self) -> Path:
        """The tokenizer's folder.

        If there is no tokenizer, this is the model's folder, so that `Chat`'s error can name it.
        """
        folder = self.files.tokenizer_folder
        return self.folder if folder is None else folder

    @cached_property
    def fingerprint(self) -> str:
        return self.files.fingerprint()

    @cached_property
    def identity(self) -> dict[str, str]:
        return {"target_weights": self.files.digest(), **self._settings_identity}

    @property
    def _settings_identity(self) -> dict[str, str]:
        """Hashes of the config and of the tokenizer."""
        config = self.files.config | {"eos_token_id": sorted(self.eos_token_ids)}
        identity = {"target_config": config_digest(config)}
        if self.has_tokenizer:
            identity["tokenizer_or_chat_template"] = self.chat.digest
        return identity

    @property
    def generation_config(self) -> Mapping[str, Any]:
        if self.files.generation_config is None:  # An older model has its settings in config.json.
            return self.files.config
        return self.files.generation_config

    @cached_property
    def eos_token_ids(self) -> frozenset[int]:
        stated = self._stated_eos()
        if stated is None:
            return frozenset()

        ids = stated if isinstance(stated, list) else [stated]
        require(
            all(type(token) is int for token in ids),
            f"{self.name}: eos_token_id must be an integer or a list of integers",
        )
        return frozenset(ids)

    def _stated_eos(self) -> Any:
        """Return `eos_token_id` from generation_config.json, or without that file, config.json."""
        if self.files.generation_config is not None:
            return self.files.generation_config.get("eos_token_id")
        if self.files.config.get("eos_token_id") is not None:
            return self.files.config["eos_token_id"]
        return text_fields(self.files.config).get("eos_token_id")

    @property
    def stored_dtype(self) -> torch.dtype:
        """The type of the embeddings, or bfloat16 if even they are quantized."""
        shapes = self.files.checkpoint.shapes

        def likeness_to_embeddings(name: str) -> tuple[bool, bool, int]:
            has_row_per_token = shapes[name][:1] == (self.vocab_size,)
            return has_row_per_token, "emb" in name, len(shapes[name])

        embeddings_name = max(shapes, key=likeness_to_embeddings)
        if self.files.checkpoint.is_quantized(embeddings_name):
            return torch.bfloat16
        return self.files.checkpoint.read(embeddings_name, rows=1).dtype

    def load_hf_model(
        self, device: torch.device, dtype: torch.dtype, device_map: str | None = None
    ) -> Any:
        return load_model(self.files, device, dtype, device_map)
