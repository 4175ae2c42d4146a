"""Keep a message's text from becoming the control tokens that open and close turns.

A tokenizer finds its control tokens anywhere in a rendered prompt, so a user who typed `<|im_end|>`
could end their own turn. To prevent that, a `BREAK` is put inside each control token that a message
spells. `Chat.encode` tokenizes the two sides of a break separately, which yields ordinary tokens.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from eagle.errors import require
from eagle.utils.files import is_unicode

BREAK = "\ud800"  # This character is a lone surrogate, which no valid text contains.
_MATCHES_NOTHING = "(?!)"


class ControlTokens:
    """A set of control tokens that can be escaped in messages."""

    def __init__(self, names: Iterable[str]) -> None:
        # A token of one character cannot be split by a `BREAK`, so it is left out.
        alternatives = "|".join(re.escape(name) for name in sorted(names) if len(name) > 1)
        # A lookahead consumes no text, so it also finds tokens that overlap.
        self._token_start = re.compile(f"(?={alternatives})" if alternatives else _MATCHES_NOTHING)

    def escaped(self, value: Any) -> Any:
        """Return a copy of a text, a list or a dict, with a `BREAK` inside every control token."""
        if isinstance(value, str):
            return self._escaped_texts([value])[0]
        if isinstance(value, Mapping):
            return {self.escaped(key): self.escaped(item) for key, item in value.items()}
        if not isinstance(value, list | tuple):
            return value

        # A template may join a message's text parts, so a control token could span two of them.
        # The text parts are therefore escaped together.
        texts = iter(self._escaped_texts([item["text"] for item in value if _is_text_part(item)]))
        return [
            {**item, "text": next(texts)} if _is_text_part(item) else self.escaped(item)
            for item in value
        ]

    def _escaped_texts(self, texts: list[str]) -> list[str]:
        """Put a break after the first character of each control token in `texts`.

        A template may join a message's parts, so a token that spans several texts is broken too.
        """
        joined = "".join(texts)
        require(is_unicode(joined), "the text is not valid Unicode; give it as UTF-8")
        token_starts = [match.start() for match in self._token_start.finditer(joined)]
        if not token_starts:
            return texts

        characters = list(joined)
        for start in token_starts:
            characters[start] += BREAK

        escaped_texts = []
        offset = 0
        for text in texts:
            escaped_texts.append("".join(characters[offset : offset + len(text)]))
            offset += len(text)
        return escaped_texts


def unescaped(text: str) -> str:
    """Remove the breaks that `ControlTokens.escaped` put in a text."""
    return text.replace(BREAK, "")


def _is_text_part(value: Any) -> bool:
    """Say whether a value is a part that holds nothing but a text, apart from its type."""
    is_part = isinstance(value, Mapping) and value.keys() <= {"type", "text"}
    return is_part and type(value.get("text")) is str
