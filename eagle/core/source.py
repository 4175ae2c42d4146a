"""What an encoder-decoder model reads beside its decoder's tokens: a source text, or speech."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class EncoderInput:
    tokens: tuple[int, ...] = ()
    audio: Path | None = None  # With neither tokens nor audio, a speech model gets silence.
    digest: str = ""  # A hash of the recording.
    detects_language: bool = False  # The prompt's language token is only a placeholder so far.


class SourcedPrompt(list[int]):
    """A decoder's first tokens, which carry the input of their encoder."""

    def __init__(self, tokens: Iterable[int], source: EncoderInput) -> None:
        super().__init__(tokens)
        self.source = source


@dataclass(frozen=True, eq=False)
class Encoded:
    """One request after its encoder has run."""

    prompt: SourcedPrompt  # Its language has been detected.
    states: Any  # [1, length, width] The encoder's output.
    encoder: Hashable  # Models with an equal value here have the same encoder.


def source_of(tokens: Sequence[int]) -> EncoderInput | None:
    return tokens.source if isinstance(tokens, SourcedPrompt) else None


def given_tokens(prompt: Sequence[int]) -> Sequence[int]:
    """Return the tokens that an encoder reads, or the prompt itself if there is no encoder."""
    source = source_of(prompt)
    return source.tokens if source else prompt


def with_source(tokens: Iterable[int], source: EncoderInput | None) -> list[int]:
    return SourcedPrompt(tokens, source) if source else list(tokens)
