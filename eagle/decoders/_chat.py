"""A target's tokenizer and chat template: conversations in, token ids out, and back."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from transformers import AutoTokenizer

from eagle._errors import EagleError, require

Message = dict[str, str]  # role and content


class Chat:
    def __init__(self, folder: Path, name: str) -> None:
        self._name = name
        try:
            self.tokenizer: Any = AutoTokenizer.from_pretrained(folder)
        except Exception as error:  # the tokenizers library raises bare Exceptions
            raise EagleError(f"cannot load the tokenizer of {name}: {error}") from None

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        """The ids that ask for the assistant's next answer."""
        text = self._render(messages, add_generation_prompt=True)
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def transcript(self, messages: Sequence[Message]) -> tuple[list[int], list[bool]]:
        """The ids of a whole conversation, and for each whether the assistant wrote it."""
        text = self._render(messages)
        spans = [
            self._span(messages, index, text)
            for index, message in enumerate(messages)
            if message["role"] == "assistant"
        ]
        encoded = self.tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        written = [
            any(max(start, first) < min(end, last) for first, last in spans)
            for start, end in encoded["offset_mapping"]
        ]
        return encoded["input_ids"], written

    def decode(self, tokens: Sequence[int], *, keep_special: bool = False) -> str:
        return str(
            self.tokenizer.decode(
                list(tokens),
                skip_special_tokens=not keep_special,
                clean_up_tokenization_spaces=False,
            )
        )

    def _span(self, messages: Sequence[Message], index: int, text: str) -> tuple[int, int]:
        """Find a message in `text` by what changes when it is replaced: no markers are assumed."""
        replaced = [*messages]
        replaced[index] = {**messages[index], "content": "\ue000"}
        other = self._render(replaced)
        start = _shared_start(text, other)
        shared_tail = _shared_start(text[start:][::-1], other[start:][::-1])
        return start, len(text) - shared_tail

    def _render(self, messages: Sequence[Message], *, add_generation_prompt: bool = False) -> str:
        require(
            self.tokenizer.chat_template,
            f"{self._name} has no chat template; add a chat_template.jinja to its folder",
        )
        try:
            return str(
                self.tokenizer.apply_chat_template(
                    list(messages), tokenize=False, add_generation_prompt=add_generation_prompt
                )
            )
        except TemplateError as error:
            raise EagleError(f"the chat template of {self._name} refuses this: {error}") from None


def _shared_start(text: str, other: str) -> int:
    differences = (n for n, (a, b) in enumerate(zip(text, other, strict=False)) if a != b)
    return next(differences, min(len(text), len(other)))
