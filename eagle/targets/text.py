"""Decode an answer's text, when it is complete or while it grows."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from eagle.core.records import Generation, Round
from eagle.targets.chat import Chat

_LONGEST_CHARACTER = 16  # At most this many tokens are held back to complete a character.


def answer_text(chat: Chat, generation: Generation) -> str:
    """Return the text that is certain so far, without the closing EOS or stop string.

    While the answer grows, each result starts with the previous one. Half a character is held back,
    and so is text that may become a stop string.
    """
    tokens = generation.tokens[:-1] if generation.stop_reason == "eos" else generation.tokens
    text, stop_strings = chat.decode(tokens), generation.request.sampling.stop
    ends = [text.find(string) for string in stop_strings if string in text]
    if generation.stop_reason is None:
        text = text.rstrip("\ufffd")
        ends += [
            len(text) - length
            for string in stop_strings
            for length in range(1, len(string))
            if text.endswith(string[:length])
        ]
    return text[: min(ends, default=None)]


class ShownRound(NamedTuple):
    number: int  # Rounds count from 1. The prefill is number 0, and has no record.
    record: Round | None
    tokens: list[int]
    pieces: list[tuple[str, str]]  # Each token's text, and its drafter's name or "target".


class TextStream:
    """Hands out a growing answer's text once, in pieces. No character is ever split."""

    def __init__(self, chat: Chat, drafter: str = "") -> None:
        """`drafter` names the source of accepted tokens, unless a round names its own."""
        self._chat, self._drafter = chat, drafter
        self._characters = self._tokens = 0

    def new_text(self, generation: Generation) -> str:
        piece = answer_text(self._chat, generation)[self._characters :]
        self._characters += len(piece)
        return piece

    def new_rounds(self, generation: Generation) -> list[ShownRound]:
        """Return the new text token by token, with who earned each."""
        steps = [None, *generation.rounds] if generation.tokens else []
        shown, start = [], 0
        for number, record in enumerate(steps):
            first, start = max(start, self._tokens), start + (record.accept_length if record else 1)
            if first < start:
                drafted = (record.sources or [self._drafter] * record.accepted) if record else []
                sources = [*drafted, "target"][: record.accept_length if record else 1]
                texts = [self._through(generation, end) for end in range(first + 1, start + 1)]
                pieces = list(zip(texts, sources[-len(texts) :], strict=True))
                shown.append(ShownRound(number, record, generation.tokens[first:start], pieces))
                self._tokens = start
        return shown

    def _through(self, generation: Generation, end: int) -> str:
        if end < len(generation.tokens):
            generation = replace(generation, tokens=generation.tokens[:end], stop_reason=None)
        return self.new_text(generation)


def token_texts(chat: Chat, tokens: Sequence[int]) -> list[str]:
    """Return each token's text. A character that spans tokens belongs to the last of them."""
    texts, start, done = [], 0, 0
    for end in range(1, len(tokens) + 1):
        # A token is decoded after the one before it, because alone it may lose a leading space.
        text = chat.decode(tokens[start:end], keep_special=True)
        if text.endswith("\ufffd") and end < min(len(tokens), done + _LONGEST_CHARACTER):
            texts.append("")
        else:
            texts.append(text[len(chat.decode(tokens[start:done], keep_special=True)) :])
            start, done = done, end
    return texts
