"""A prompt in the form that the engine takes: token ids, and any inputs that are not tokens.

A causal language model needs only the ids. T5 also needs a source text, and Whisper a recording.
Those are the prompt's `Inputs`. The engine passes them on to the target without looking inside. A
vision-language model also needs the prompt's images, each of which stands at a place among the ids.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from eagle.text.prompt_images import PromptImage


@dataclass(frozen=True)
class Inputs:
    """What the target reads for one request, apart from the prompt's own tokens."""

    source_tokens: tuple[int, ...] = ()
    """The text that is to be translated, summarized or answered."""
    audio: Path | None = None
    """The recording to transcribe. A speech model that is given none hears silence."""
    audio_digest: str = ""
    """A hash of the recording's samples."""
    detects_language: bool = False
    """Whether the model detects the language, and replaces the prompt's language token with it."""

    @property
    def key(self) -> tuple[str | int, ...]:
        """A cache key, which is equal for any two `Inputs` with equal contents."""
        return (self.audio_digest, *self.source_tokens)


@dataclass(frozen=True)
class TokenPrompt(Sequence[int]):
    """A prompt's token ids together with its inputs. Indexing and `len` refer to the ids."""

    tokens: list[int]
    inputs: Inputs | None = None
    images: tuple[PromptImage, ...] = ()

    @staticmethod
    def of(prompt: Sequence[int]) -> "TokenPrompt":
        """Wrap plain token ids. A `TokenPrompt` is returned as it is."""
        if isinstance(prompt, TokenPrompt):
            return prompt
        return TokenPrompt(list(prompt))

    @property
    def user_tokens(self) -> Sequence[int]:
        """The tokens that the user gave. If there are `inputs`, they hold those tokens."""
        if self.inputs is None:
            return self.tokens
        return self.inputs.source_tokens

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, index: Any) -> Any:
        return self.tokens[index]
