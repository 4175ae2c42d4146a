"""Keep a message's text from becoming the control tokens that open and close turns.

A tokenizer finds its control tokens anywhere in a rendered prompt. So a `BREAK` is put inside each
one that a message spells, and `Chat.encode` tokenizes the two sides of a break apart.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from eagle.errors import require
from eagle.utils.files import is_unicode

BREAK = "\ud800"  # It is a lone surrogate, which no valid text contains.


class ControlTokens:
    def __init__(self, names: Iterable[str]) -> None:
        spelled = "|".join(re.escape(name) for name in sorted(names) if len(name) > 1)
        self._starts = re.compile(f"(?={spelled})" if spelled else "(?!)")

    def escaped(self, value: Any) -> Any:
        """Return `value` with a break in each control token, in all the texts that it holds."""
        if isinstance(value, str):
            return self._escaped_parts([value])[0]
        if isinstance(value, Mapping):
            return {self.escaped(key): self.escaped(each) for key, each in value.items()}
        if not isinstance(value, list | tuple):
            return value
        if all(isinstance(part, Mapping) and type(part.get("text")) is str for part in value):
            texts = self._escaped_parts([part["text"] for part in value])
            return [{**part, "text": text} for part, text in zip(value, texts, strict=True)]
        return [self.escaped(each) for each in value]

    def _escaped_parts(self, texts: list[str]) -> list[str]:
        """A template may join a message's parts, so a control token may span several of them."""
        whole = "".join(texts)
        require(is_unicode(whole), "the text is not valid Unicode; give it as UTF-8")
        starts = {match.start() for match in self._starts.finditer(whole)}
        if not starts:
            return texts
        characters = (char + BREAK if n in starts else char for n, char in enumerate(whole))
        return ["".join(next(characters) for _ in text) for text in texts]


def unescaped(text: str) -> str:
    return text.replace(BREAK, "")
