"""Turn a question into an encoder's input, and the decoder's first tokens.

What the user writes or says is the source, which goes to the encoder as the prompt's `Inputs`. The
prompt's own tokens are only those with which the decoder starts.
"""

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

_BLANK_SOURCE_TOKENS = 16
_MAX_LISTED_LANGUAGES = 120


class SourceChat(Chat):
    """The prompts of a model whose encoder reads text."""

    def __init__(
        self, folder: Path, name: str, template: str | None, settings: Any, max_source_tokens: int
    ) -> None:
        """Open the tokenizer in `folder`. `settings` is the model's generation config."""
        super().__init__(folder, name, template, fallback=None, context_length=max_source_tokens)
        self._settings = settings
        self._max_source_tokens = max_source_tokens

    def prompt(
        self, messages: Sequence[Message], variables: Variables | None = None
    ) -> TokenPrompt:
        """Return a prompt whose encoder input is the text of `messages`.

        Without a chat template, the messages are joined by newlines.
        """
        if self.tokenizer.chat_template:
            source = super().prompt(messages, variables)
            return self.from_ids(source.tokens)  # This makes the tokens the encoder's input.
        self.refuse_audio(variables)
        return self.raw_prompt("\n".join(map(text_of, messages)))

    def raw_prompt(self, text: str, *, add_special_tokens: bool = True) -> TokenPrompt:
        source = super().raw_prompt(text, add_special_tokens=add_special_tokens)
        return self.from_ids(source.tokens)

    def with_start_tokens(self, prompt: TokenPrompt) -> TokenPrompt:
        return prompt  # A source has its special tokens already.

    def with_thought_skipped(self, prompt: TokenPrompt) -> TokenPrompt:
        """Return `prompt` unchanged, because the decoder starts its reply at once anyway.

        `Chat.with_thought_skipped` appends the template's tokens that make a model skip its
        reasoning. Here the template formats only the encoder's input, so it has no such tokens for
        the decoder.
        """
        return prompt

    def from_ids(self, ids: Sequence[int]) -> TokenPrompt:
        """Return the prompt whose source is these token ids."""
        limit = self._max_source_tokens
        require(
            0 < len(ids) <= limit,
            f"the prompt has {len(ids)} tokens, but the encoder reads 1 to {limit}",
            PromptTooLong if ids else EagleError,
        )
        require(
            all(isinstance(token, int) and 0 <= token < len(self.tokenizer) for token in ids),
            f"the prompt must hold token ids from the vocabulary of {len(self.tokenizer)}",
        )
        return TokenPrompt([self._settings.decoder_start_token_id], Inputs(tuple(ids)))

    def blank_prompt(self) -> TokenPrompt:
        """Return a valid prompt without meaning, for warming up and for timing."""
        return self.from_ids([0] * min(_BLANK_SOURCE_TOKENS, self._max_source_tokens))

    def encoder_inputs(self, source: Inputs) -> Tensor:
        """Return the encoder's input: the token ids [1, length] of the source."""
        return torch.tensor([source.source_tokens])

    def require_template(self) -> None:
        """Accept a model without a chat template, because an encoder needs none."""

    def user_turn(self) -> tuple[list[int], str]:
        raise EagleError(f"{self._name} has an encoder, so it cannot write prompts; give --prompts")


class SpeechChat(SourceChat):
    """The prompts of Whisper, whose source is a recording.

    The decoder starts from the start token, the language, the task and the "no timestamps" token.
    """

    def __init__(
        self, folder: Path, name: str, settings: Any, task: str | None, language: str | None
    ) -> None:
        # The source is never text, so there is no chat template and no source token.
        super().__init__(folder, name, template=None, settings=settings, max_source_tokens=0)
        try:
            self._extractor = transformers.AutoFeatureExtractor.from_pretrained(folder)
        except OSError as error:
            raise EagleError(f"{name} has no feature extractor: {first_line(error)}") from None
        self.read_audio: Callable[[Path, int, float], np.ndarray] = read_audio
        self._start_tokens, self._detects_language = self._first_tokens(task, language)

    def prompt(
        self, messages: Sequence[Message], variables: Variables | None = None
    ) -> TokenPrompt:
        """Return the prompt for the recording that `variables` name. The messages are ignored."""
        audio = variables.get(AUDIO) if variables else None
        if not audio:
            raise self._needs_audio()
        path = Path(str(audio))
        digest = hashlib.sha256(self._samples(path).tobytes()).hexdigest()[:16]
        inputs = Inputs(audio=path, audio_digest=digest, detects_language=self._detects_language)
        return TokenPrompt(list(self._start_tokens), inputs)

    def raw_prompt(self, text: str, *, add_special_tokens: bool = True) -> TokenPrompt:
        raise self._needs_audio()

    def from_ids(self, ids: Sequence[int]) -> TokenPrompt:
        raise self._needs_audio()

    def _needs_audio(self) -> EagleError:
        return EagleError(
            f"{self._name} reads speech, not text; give --audio, or `audio` in a question file"
        )

    def blank_prompt(self) -> TokenPrompt:
        return TokenPrompt(list(self._start_tokens), Inputs())

    def encoder_inputs(self, source: Inputs) -> Tensor:
        """Return the spectrogram [1, bins, frames] of the recording, or of silence."""
        samples = self._samples(source.audio) if source.audio else np.zeros(1, np.float32)
        rate = self._extractor.sampling_rate
        return self._extractor(samples, sampling_rate=rate, return_tensors="pt").input_features

    @cached_property
    def digest(self) -> str:
        """A hash of the tokenizer, the task and the language."""
        parts = (super().digest, self._start_tokens, self._detects_language)
        return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]

    def _samples(self, path: Path) -> np.ndarray:
        return self.read_audio(path, self._extractor.sampling_rate, self._extractor.chunk_length)

    def _first_tokens(self, task: str | None, language: str | None) -> tuple[list[int], bool]:
        """Return the decoder's first tokens, and whether the language must still be detected.

        transformers' Whisper starts from the same tokens. If the language is not known yet, a
        placeholder stands for it. The decoder replaces that token after the encoder has run.
        """
        languages = self._token_table("lang_to_id")
        require(
            languages or not (task or language),
            f"{self._name} only transcribes English, so it takes no --task or --language",
        )
        forced = self._forced_tokens(task, language, languages)
        detects_language = bool(languages) and (not forced or forced[0] is None)
        if detects_language:
            placeholder = min(languages.values())
            forced = [placeholder, *forced[1:]]

        tokens = [self._settings.decoder_start_token_id, *forced]
        no_timestamps = getattr(self._settings, "no_timestamps_token_id", None)
        if not forced or forced[-1] != no_timestamps:
            tokens.append(no_timestamps)
        return [token for token in tokens if token is not None], detects_language

    def _forced_tokens(
        self, task: str | None, language: str | None, languages: dict[str, int]
    ) -> list[int | None]:
        """Return the tokens after the start token. None stands for a language yet to be detected.

        The arguments `task` and `language` have the highest priority. Next come the generation
        config's `task` and `language`, and last its `forced_decoder_ids`.
        """
        if not task:
            task = getattr(self._settings, "task", None)
        if not language:
            language = getattr(self._settings, "language", None)
        if not task and not language:
            positions_and_tokens = getattr(self._settings, "forced_decoder_ids", None)
            return [token for _, token in positions_and_tokens] if positions_and_tokens else []

        if not task:
            task = "transcribe"
        tasks = self._token_table("task_to_id")
        require(task in tasks, f"{self._name} cannot {task}")
        language_id = _language_id(language, languages) if language else None
        return [language_id, tasks[task]]

    def _token_table(self, name: str) -> dict[str, int]:
        """Return the generation config's token table `name`. An English-only model gives {}."""
        table = getattr(self._settings, name, None)
        return {} if table is None else table


def _language_id(language: str, languages: dict[str, int]) -> int:
    """Return the token of a language that is spelled as "french", "fr" or "<|fr|>"."""
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    name = language.strip("<|> ").lower()
    token = f"<|{TO_LANGUAGE_CODE.get(name, name)}|>"
    codes = [known.strip("<|>") for known in languages]
    require(
        token in languages,
        f"--language {language} is not one of {some_of(codes, _MAX_LISTED_LANGUAGES)}",
    )
    return languages[token]
