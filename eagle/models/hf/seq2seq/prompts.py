"""Turn a question into an encoder's input, and the decoder's first tokens."""

import hashlib
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from eagle.conversations.audio import AUDIO, read_audio
from eagle.conversations.script import Message, text_of
from eagle.errors import EagleError, PromptTooLong, first_line, require, some_of
from eagle.text.chat import Chat
from eagle.text.rendering import Variables
from eagle.text.token_prompt import Inputs, TokenPrompt


class SourceChat(Chat):
    """The prompts of a model whose encoder reads text."""

    def __init__(
        self, folder: Path, name: str, template: str | None, settings: Any, limit: int
    ) -> None:
        """`settings` is the generation config, and `limit` the most tokens in a source."""
        super().__init__(folder, name, template, None, limit)
        self._settings, self._limit = settings, limit

    def prompt(
        self, messages: Sequence[Message], variables: Variables | None = None
    ) -> TokenPrompt:
        """Without a chat template, the messages are joined by newlines."""
        if self.tokenizer.chat_template:
            return self.from_ids(super().prompt(messages, variables).tokens)
        self.refuse_audio(variables)
        return self.raw_prompt("\n".join(map(text_of, messages)))

    def raw_prompt(self, text: str, *, add_special_tokens: bool = True) -> TokenPrompt:
        return self.from_ids(super().raw_prompt(text, add_special_tokens=add_special_tokens).tokens)

    def with_start_tokens(self, prompt: TokenPrompt) -> TokenPrompt:
        return prompt  # A source has its special tokens already.

    def at_content(self, prompt: TokenPrompt) -> TokenPrompt:
        return prompt  # The chat template shapes the source, and not the decoder's own prompt.

    def from_ids(self, ids: Sequence[int]) -> TokenPrompt:
        require(
            0 < len(ids) <= self._limit,
            f"the prompt has {len(ids)} tokens, but the encoder reads 1 to {self._limit}",
            PromptTooLong if ids else EagleError,
        )
        require(
            all(isinstance(token, int) and 0 <= token < len(self.tokenizer) for token in ids),
            f"the prompt must hold token ids from the vocabulary of {len(self.tokenizer)}",
        )
        return TokenPrompt([self._settings.decoder_start_token_id], Inputs(tuple(ids)))

    def blank_prompt(self) -> TokenPrompt:
        return self.from_ids([0] * min(16, self._limit))

    def encoder_inputs(self, source: Inputs) -> Tensor:
        return torch.tensor([source.source_tokens])

    def require_template(self) -> None:
        """An encoder needs none."""

    def user_turn(self) -> tuple[list[int], str]:
        raise EagleError(f"{self._name} has an encoder, so it cannot write prompts; give --prompts")


class SpeechChat(SourceChat):
    """The prompts of Whisper: the start token, the language, the task, and no timestamps."""

    def __init__(
        self, folder: Path, name: str, settings: Any, task: str | None, language: str | None
    ) -> None:
        super().__init__(folder, name, None, settings, 0)
        try:
            self._extractor = transformers.AutoFeatureExtractor.from_pretrained(folder)
        except OSError as error:
            raise EagleError(f"{name} has no feature extractor: {first_line(error)}") from None
        self.read_audio: Callable[[Path, int, float], np.ndarray] = read_audio
        self._tokens, self._detects = self._first_tokens(task, language)

    def prompt(
        self, messages: Sequence[Message], variables: Variables | None = None
    ) -> TokenPrompt:
        if not (given := (variables or {}).get(AUDIO)):
            return self.from_ids(())
        path = Path(str(given))
        digest = hashlib.sha256(self._samples(path).tobytes()).hexdigest()[:16]
        return TokenPrompt(list(self._tokens), Inputs((), path, digest, self._detects))

    def raw_prompt(self, text: str, *, add_special_tokens: bool = True) -> TokenPrompt:
        return self.from_ids(())

    def from_ids(self, ids: Sequence[int]) -> TokenPrompt:
        raise EagleError(
            f"{self._name} reads speech, not text; give --audio, or `audio` in a question file"
        )

    def blank_prompt(self) -> TokenPrompt:
        return TokenPrompt(list(self._tokens), Inputs())

    def encoder_inputs(self, source: Inputs) -> Tensor:
        samples = self._samples(source.audio) if source.audio else np.zeros(1, np.float32)
        rate = self._extractor.sampling_rate
        return self._extractor(samples, sampling_rate=rate, return_tensors="pt").input_features

    @cached_property
    def digest(self) -> str:
        parts = super().digest, self._tokens, self._detects
        return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]

    def _samples(self, path: Path) -> np.ndarray:
        return self.read_audio(path, self._extractor.sampling_rate, self._extractor.chunk_length)

    def _first_tokens(self, task: str | None, language: str | None) -> tuple[list[int], bool]:
        """Return the tokens that transformers starts from, and whether the language is open."""
        settings = self._settings
        languages, tasks = (getattr(settings, f"{n}_to_id", None) or {} for n in ("lang", "task"))
        require(
            languages or not (task or language),
            f"{self._name} only transcribes English, so it takes no --task or --language",
        )
        task = task or getattr(settings, "task", None)
        language = language or getattr(settings, "language", None)
        forced = [token for _, token in getattr(settings, "forced_decoder_ids", None) or ()]
        if task or language:
            require((task or "transcribe") in tasks, f"{self._name} cannot {task}")
            forced = [language and _language_id(language, languages), tasks[task or "transcribe"]]
        detects = bool(languages) and (not forced or forced[0] is None)
        forced = [min(languages.values()), *forced[1:]] if detects else forced
        last = getattr(settings, "no_timestamps_token_id", None)
        tokens = [settings.decoder_start_token_id, *forced]
        if last not in forced[-1:]:
            tokens.append(last)
        return [token for token in tokens if token is not None], detects


def _language_id(language: str, languages: dict[str, int]) -> int:
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    name = language.strip("<|> ").lower()
    token = f"<|{TO_LANGUAGE_CODE.get(name, name)}|>"
    codes = [each.strip("<|>") for each in languages]
    require(token in languages, f"--language {language} is not one of {some_of(codes, 120)}")
    return languages[token]
