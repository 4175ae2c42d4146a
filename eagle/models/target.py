"""The interface of a target. `opening.py` chooses which kind a model's folder holds."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from eagle.models.hf.probe import AnyHfDecoder
from eagle.models.llama import LlamaDecoder
from eagle.nn.architecture import Architecture
from eagle.nn.weights import Placement
from eagle.options import Backend
from eagle.text.chat import Chat
from eagle.text.token_prompt import TokenPrompt
from eagle.text.turns import turn_end_ids

AnyDecoder = LlamaDecoder | AnyHfDecoder
Loaded = Callable[[], Any]  # It returns the target's decoder, and loads that if it must.


class OutputLayer(NamedTuple):
    weight: Tensor  # [vocab, hidden]
    bias: Tensor | None = None
    soft_cap: float | None = None  # Gemma 2 has one.


class Target(ABC):
    """A language model. Opening it checks what it can, but reads no weights."""

    backend: ClassVar[Backend] = "transformers"  # As an answer file records it.
    is_probed: ClassVar[bool] = False  # Only loading it shows which drafts it can verify.
    is_tuned: ClassVar[bool] = False  # It may use our kernels, quantization and CUDA graphs.
    needs_inputs: ClassVar[bool] = False  # Each prompt has `Inputs`, so ids alone are no prompt.
    reads_speech = False
    speech: Mapping[str, str | None] = {}  # Its --task and --language.

    def __init__(self, name: str, shape: Architecture) -> None:
        self.name, self.shape = name, shape

    @abstractmethod
    def load(self, placement: Placement) -> AnyDecoder: ...

    @abstractmethod
    def load_hf_model(
        self, device: torch.device, dtype: torch.dtype, device_map: str | None = None
    ) -> Any:
        """Return transformers' own model."""

    @property
    @abstractmethod
    def folder(self) -> Path: ...

    @property
    @abstractmethod
    def weights_folder(self) -> Path | None:
        """It is the base model's for an adapter, and None if the weights have no files."""

    @property
    @abstractmethod
    def has_tokenizer(self) -> bool: ...

    @property
    @abstractmethod
    def chat(self) -> Chat: ...

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """A hash of the weights that a head records. It is empty if they have no files."""

    @property
    @abstractmethod
    def identity(self) -> dict[str, str]:
        """Hashes of all that decides the target's text. A resumed run compares them."""

    @property
    @abstractmethod
    def generation_config(self) -> Mapping[str, Any]: ...

    @property
    @abstractmethod
    def eos_token_ids(self) -> frozenset[int]: ...

    @cached_property
    def turn_end_ids(self) -> frozenset[int]:
        """The tokens with which the chat template ends an answer, if the configs leave them out."""
        if not self.has_tokenizer:
            return frozenset()
        ends = turn_end_ids(self.chat.template, self.eos_token_ids)
        return frozenset(token for token in ends if token < self.shape.vocab_size)

    @property
    @abstractmethod
    def stored_dtype(self) -> torch.dtype: ...

    @property
    def rope_parameters(self) -> dict[str, Any]:
        """The target's own RoPE. That of `shape` is the nearest one that a head can have."""
        return self.shape.rope.parameters

    def embeddings(self, loaded: Loaded) -> Tensor:
        """Return the embeddings [vocab, hidden] on the CPU, as the first layer receives them."""
        return loaded().embed(torch.arange(self.shape.vocab_size)).cpu()

    def output_layer(self, loaded: Loaded) -> OutputLayer:
        decoder = loaded()
        soft_cap = getattr(decoder.config, "final_logit_softcapping", None)
        return OutputLayer(decoder.output_weight, decoder.output_bias, soft_cap)

    def fast_paths(self, loaded: Loaded) -> list[str]:
        """Name the kernels and fast paths that are switched on, as an answer file records them."""
        return []

    def prompt_from_ids(self, ids: Sequence[int]) -> TokenPrompt:
        """Return the prompt for the token ids of a text that a caller has tokenized."""
        return TokenPrompt(list(ids))

    def short_prompt(self, prompt: TokenPrompt, tokens: int) -> TokenPrompt:
        """Return a prompt of at most `tokens` tokens, for work whose text does not matter."""
        return TokenPrompt(prompt.tokens[-tokens:])
