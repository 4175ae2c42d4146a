"""A target model on disk. Opening it checks everything but reads no weights."""

from functools import cached_property
from typing import Any

import torch
import transformers
from torch import Tensor

from eagle._errors import require
from eagle.decoders._chat import Chat
from eagle.decoders._llama import LlamaDecoder
from eagle.nn._architecture import parse_architecture, read_config
from eagle.nn._checkpoint import Checkpoint, locate
from eagle.nn._weights import Placement, check_shapes, load_frozen, stored_shapes

_EMBEDDINGS = "embed_tokens.weight"
_LM_HEAD = "lm_head.weight"


class Target:
    def __init__(
        self, name: str, chat_template: str | None = None, fallback_template: str | None = None
    ) -> None:
        self.name, self._templates = name, (chat_template, fallback_template)
        self.folder = locate(name)
        self._config = read_config(self.folder / "config.json")
        self.shape = parse_architecture(self._config, name)
        self._checkpoint = Checkpoint(self.folder)
        expected = stored_shapes(self._empty_decoder())
        check_shapes(
            {self._stored_name(name): shape for name, shape in expected.items()},
            self._checkpoint.shapes,
            name,
        )

    @cached_property
    def chat(self) -> Chat:
        return Chat(self.folder, self.name, *self._templates)

    @cached_property
    def fingerprint(self) -> str:
        return self._checkpoint.fingerprint()

    @cached_property
    def eos_token_ids(self) -> frozenset[int]:
        """The ids at which stock `generate` stops."""
        path = self.folder / "generation_config.json"
        ids = (read_config(path) if path.exists() else self._config).get("eos_token_id")
        listed = [] if ids is None else ids if isinstance(ids, list) else [ids]
        require(
            all(type(token) is int for token in listed),
            f"{self.name}: eos_token_id must be an integer or a list of integers",
        )
        return frozenset(listed)

    @property
    def stored_dtype(self) -> torch.dtype:
        return self._checkpoint.read(self._stored_name(_EMBEDDINGS), rows=1).dtype

    def embeddings(self) -> Tensor:
        return self._read(_EMBEDDINGS)

    def lm_head(self) -> Tensor:
        return self._read(_LM_HEAD)

    def load(self, placement: Placement) -> LlamaDecoder:
        decoder = self._empty_decoder()
        load_frozen(decoder, self._read, placement)
        return decoder

    def load_stock(self, device: torch.device, dtype: torch.dtype) -> Any:
        """The same weights in transformers' own model, to compare with."""
        transformers.logging.disable_progress_bar()
        model = transformers.AutoModelForCausalLM.from_pretrained(self.folder, dtype=dtype)
        return model.to(device)

    def _empty_decoder(self) -> LlamaDecoder:
        with torch.device("meta"):
            return LlamaDecoder(self.shape)

    def _read(self, name: str) -> Tensor:
        return self._checkpoint.read(self._stored_name(name))

    def _stored_name(self, name: str) -> str:
        if name != _LM_HEAD:
            return f"model.{name}"
        tied = self.shape.tied_embeddings and _LM_HEAD not in self._checkpoint.shapes
        return f"model.{_EMBEDDINGS}" if tied else _LM_HEAD
