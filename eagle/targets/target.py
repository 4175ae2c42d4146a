"""A language model on disk. Opening it checks what it can, but reads no weights."""

import logging
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
import transformers
from torch import Tensor

from eagle.errors import EagleError, Unsupported, import_extra, on_out_of_memory, require, some_of
from eagle.nn.architecture import config_digest, parse_architecture, read_config
from eagle.nn.checkpoint import Checkpoint, locate
from eagle.nn.weights import Placement, check_shapes, load_frozen, stored_shapes
from eagle.options import Backend
from eagle.targets.chat import Chat
from eagle.targets.fast_paths import speed_up
from eagle.targets.hf.architecture import auto_class, describe, empty_model, text_rope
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
        name: str,
        chat_template: str | None = None,
        fallback_template: str | None = None,
        backend: Backend = "auto",
    ) -> None:
        self.name, self._templates = name, (chat_template, fallback_template)
        self.folder = locate(name)
        self._config = read_config(self.folder / "config.json")
        self.backend: Backend = "transformers" if backend == "transformers" else "fast"
        try:
            self.shape = parse_architecture(self._config, name)
        except Unsupported as unsupported:
            require(backend != "fast", f"{unsupported}; or use --backend transformers")
            self.shape, self.backend = (
                describe(empty_model(self._config, name), name),
                "transformers",
            )
            if backend == "auto":
                logging.getLogger(__name__).info("using --backend transformers (%s)", unsupported)
        self._checkpoint = Checkpoint(self.folder)
        if self.backend == "fast":
            expected = stored_shapes(self._empty_decoder())
            check_shapes(
                {self._stored_name(name): shape for name, shape in expected.items()},
                self._checkpoint.shapes,
                name,
            )

    @cached_property
    def chat(self) -> Chat:
        return Chat(self.folder, self.name, *self._templates, self.shape.rope.positions)

    @cached_property
    def fingerprint(self) -> str:
        return self._checkpoint.fingerprint()

    @cached_property
    def identity(self) -> dict[str, str]:
        """Return hashes of all that decides the target's text. A resumed run compares them."""
        config = config_digest(self._config | {"eos_token_id": sorted(self.eos_token_ids)})
        identity = {"target_weights": self._checkpoint.digest(), "target_config": config}
        return identity | (
            {"tokenizer_or_chat_template": self.chat.digest} if self.has_tokenizer else {}
        )

    @property
    def rope_parameters(self) -> dict[str, Any]:
        """Return the target's own RoPE. That of `shape` is the nearest one that a head can have."""
        if self.backend == "fast":
            return self.shape.rope.parameters
        config = transformers.AutoConfig.for_model(**self._config).get_text_config()
        return text_rope(config) or self.shape.rope.parameters

    @cached_property
    def eos_token_ids(self) -> frozenset[int]:
        """Return the ids at which transformers' `generate` stops."""
        path = self.folder / "generation_config.json"
        configs = [self._config, self._config.get("text_config") or {}]
        configs = [read_config(path)] if path.exists() else configs
        ids = next((c["eos_token_id"] for c in configs if c.get("eos_token_id") is not None), None)
        listed = [] if ids is None else ids if isinstance(ids, list) else [ids]
        require(
            all(type(token) is int for token in listed),
            f"{self.name}: eos_token_id must be an integer or a list of integers",
        )
        return frozenset(listed)

    @property
    def has_tokenizer(self) -> bool:
        return any(self.folder.glob("tokenizer*")) or any(self.folder.glob("vocab.*"))

    @property
    def stored_dtype(self) -> torch.dtype:
        """Return the embeddings' type, which is floating point even in a quantized checkpoint."""
        shapes = self._checkpoint.shapes
        name = max(
            shapes,
            key=lambda name: (shapes[name][:1] == (self.shape.vocab_size,), len(shapes[name])),
        )
        return self._checkpoint.read(name, rows=1).dtype

    @property
    def is_probed(self) -> bool:
        """Whether only loading it shows which drafts it can verify."""
        return self.backend != "fast" and not self.has_encoder

    def short_prompt(self, prompt: list[int], tokens: int) -> list[int]:
        """Return a prompt of at most `tokens` tokens, for work whose text does not matter."""
        return prompt[-tokens:]

    def warn_of_settings(self) -> None:
        """Name what the model's generation config asks for, and decoding does not do."""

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
            load_frozen(decoder, self._read, placement, delicate=["lm_head"])
            speed_up(decoder, placement)
            return decoder

    def load_hf_model(
        self, device: torch.device, dtype: torch.dtype, device_map: str | None = None
    ) -> Any:
        """Load the weights into transformers' own model."""
        transformers.logging.disable_progress_bar()
        if device_map:
            import_extra("accelerate", "split")
        try:
            model, report = auto_class(self._config["model_type"]).from_pretrained(
                self.folder,
                dtype=dtype,
                device_map=device_map,
                output_loading_info=True,
                trust_remote_code=False,
            )
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Each loader and quantizer has its own errors.
            raise EagleError(f"transformers cannot load {self.name}: {error}") from None
        require(  # transformers would fill missing weights with random numbers.
            not report["missing_keys"],
            f"{self.name} does not match its config.json; "
            f"missing tensors: {some_of(report['missing_keys'])}",
        )
        return (model if device_map else model.to(device)).requires_grad_(False)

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
