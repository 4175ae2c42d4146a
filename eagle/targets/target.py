"""A language model on disk. Opening it checks what it can, but reads no weights."""

import logging
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from eagle.errors import Unsupported, on_out_of_memory, require
from eagle.nn.architecture import config_digest, parse_architecture
from eagle.nn.weights import Placement, check_shapes, load_frozen, stored_shapes
from eagle.options import Backend
from eagle.targets.chat import Chat
from eagle.targets.fast_paths import speed_up
from eagle.targets.files import TargetFiles
from eagle.targets.hf.architecture import describe, empty_model, rope_of
from eagle.targets.hf.loading import load_model
from eagle.targets.hf.probe import AnyHfDecoder, probed_decoder
from eagle.targets.llama import LlamaDecoder

AnyDecoder = LlamaDecoder | AnyHfDecoder
_EMBEDDINGS = "embed_tokens.weight"
_LM_HEAD = "lm_head.weight"


class Target:
    has_encoder = hears = False  # A model that hears reads speech, and no text.
    speech: Mapping[str, str | None] = {}  # Its --task and --language.

    def __init__(
        self,
        name: str | TargetFiles,
        chat_template: str | None = None,
        fallback_template: str | None = None,
        backend: Backend = "auto",
    ) -> None:
        self.files = files = name if isinstance(name, TargetFiles) else TargetFiles(name)
        self.name, self._templates = files.name, (chat_template, fallback_template)
        self.backend: Backend = "transformers" if backend == "transformers" else "fast"
        try:
            self.shape = parse_architecture(files.config, self.name)
        except Unsupported as unsupported:
            require(backend != "fast", f"{unsupported}; or use --backend transformers")
            self.shape, self.backend = describe(empty_model(files), self.name), "transformers"
            if backend == "auto":
                logging.getLogger(__name__).info("using --backend transformers (%s)", unsupported)
        checkpoint = files.checkpoint  # Missing weights are reported now, on either back end.
        if self.backend == "fast":
            shapes = stored_shapes(self._empty_decoder())
            expected = {self._stored_name(name): shape for name, shape in shapes.items()}
            check_shapes(expected, checkpoint.shapes, self.name)
            checkpoint.require_floating(expected)
            if files.lora:
                files.lora.check_fit([*expected, _LM_HEAD])

    @property
    def folder(self) -> Path:
        return self.files.folder

    @cached_property
    def chat(self) -> Chat:
        folder = self.files.tokenizer_folder or self.folder
        return Chat(folder, self.name, *self._templates, self.shape.rope.positions)

    @cached_property
    def fingerprint(self) -> str:
        return self.files.fingerprint()

    @cached_property
    def identity(self) -> dict[str, str]:
        """Return hashes of all that decides the target's text. A resumed run compares them."""
        config = config_digest(self.files.config | {"eos_token_id": sorted(self.eos_token_ids)})
        identity = {"target_weights": self.files.digest(), "target_config": config}
        return identity | (
            {"tokenizer_or_chat_template": self.chat.digest} if self.has_tokenizer else {}
        )

    @property
    def rope_parameters(self) -> dict[str, Any]:
        """Return the target's own RoPE. That of `shape` is the nearest one that a head can have."""
        if self.backend == "fast":
            return self.shape.rope.parameters
        return (
            rope_of(self.files.transformers_config().get_text_config())
            or self.shape.rope.parameters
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
        shapes = self.files.checkpoint.shapes

        def likeness(name: str) -> tuple[bool, bool, int]:
            return shapes[name][:1] == (self.shape.vocab_size,), "emb" in name, len(shapes[name])

        return self.files.checkpoint.read(max(shapes, key=likeness), rows=1).dtype

    @property
    def is_probed(self) -> bool:
        """Whether only loading it shows which drafts it can verify."""
        return self.backend != "fast" and not self.has_encoder

    def short_prompt(self, prompt: list[int], tokens: int) -> list[int]:
        """Return a prompt of at most `tokens` tokens, for work whose text does not matter."""
        return prompt[-tokens:]

    @property
    def generation_config(self) -> Mapping[str, Any]:
        """An older model keeps these settings in its config.json."""
        own = self.files.generation_config
        return self.files.config if own is None else own

    def embeddings(self) -> Tensor:
        """Read the embeddings from the file. This and the next two need the fast back end."""
        return self._read(_EMBEDDINGS)

    def lm_head(self) -> Tensor:
        return self._read(_LM_HEAD)

    def layer_weight(self, layer: int, module: str) -> Tensor:
        return self._read(f"layers.{layer}.{module}.weight")

    def load(self, placement: Placement) -> AnyDecoder:
        with on_out_of_memory("use --dtype bfloat16, --device-map auto or a smaller target"):
            if self.backend == "transformers":
                model = self.load_hf_model(placement.device, placement.dtype, placement.device_map)
                return probed_decoder(model, self.shape.rope.positions, self.name)
            decoder = self._empty_decoder()
            load_frozen(decoder, self._read, placement, keep_int8=["lm_head"])
            speed_up(decoder, placement)
            return decoder

    def load_hf_model(
        self, device: torch.device, dtype: torch.dtype, device_map: str | None = None
    ) -> Any:
        """Load the weights into transformers' own model."""
        return load_model(self.files, device, dtype, device_map)

    def _empty_decoder(self) -> LlamaDecoder:
        with torch.device("meta"):
            return LlamaDecoder(self.shape)

    def _read(self, name: str) -> Tensor:
        weight, lora = self.files.checkpoint.read(self._stored_name(name)), self.files.lora
        return (
            lora.merged(name if name == _LM_HEAD else f"model.{name}", weight) if lora else weight
        )

    def _stored_name(self, name: str) -> str:
        if name != _LM_HEAD:
            return f"model.{name}"
        tied = self.shape.tied_embeddings and _LM_HEAD not in self.files.checkpoint.shapes
        return f"model.{_EMBEDDINGS}" if tied else _LM_HEAD
