"""Turn tokens into text one at a time, in the context of the tokens before them.

A token's text depends on its context: alone, a SentencePiece token loses its leading space. The
`DecodeStream` of tokenizers keeps that context. It raises an error after bytes that form no
character, and a model may write such bytes. So a token that holds only a part of a character goes
through Python's UTF-8 decoder instead.
"""

import codecs
import copy
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from tokenizers.decoders import DecodeStream

_CONTEXT = 8  # This many tokens of a prompt are read. A character spans four tokens at most.
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
# A byte-level vocabulary writes each unprintable byte as one of the characters from U+0100 on.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_TO_BYTES = {0x100 + place: byte for place, byte in enumerate(_UNPRINTABLE)}


@dataclass(frozen=True)
class TokenTable:
    """What a `Detokenizer` needs to know of a tokenizer. All of a target's answers share it."""

    tokenizer: Any  # A `tokenizers.Tokenizer`.
    hidden: Collection[int]  # The special tokens that an answer's text leaves out.
    word: list[int]  # The ids of any word. They stand for a text whose tokens are not at hand.
    _fragments: dict[int, bytes | None] = field(default_factory=dict)

    def fragment(self, token: int) -> bytes | None:
        """Return a token's bytes, or None if the token decodes to whole characters."""
        if token not in self._fragments:
            self._fragments[token] = self._read_fragment(token)
        return self._fragments[token]

    def _read_fragment(self, token: int) -> bytes | None:
        name = self.tokenizer.id_to_token(token)
        if name is None:  # A model may have more logits than its tokenizer has tokens.
            return b""
        if "\ufffd" not in self.tokenizer.decode([token], False):
            return None
        if byte := _BYTE_TOKEN.fullmatch(name):
            return bytes.fromhex(byte[1])
        if "\ufffd" in name:  # The token is the replacement character itself.
            return str(name).replace("▁", " ").encode()
        return str(name).translate(_TO_BYTES).encode("latin-1", "replace")


class Detokenizer:
    """The work for a token does not grow with the text."""

    def __init__(self, table: TokenTable, context: Sequence[int] = ()) -> None:
        """`context` holds the tokens that the text continues. Their own text is not returned."""
        self.table = table
        self.unfinished = b""  # The bytes of a character that has begun.
        self._stream = DecodeStream(skip_special_tokens=False)
        self._has_begun = False
        shown = (token for token in reversed(context) if token not in table.hidden)
        for token in reversed([*islice(shown, _CONTEXT)]):
            self.step(token)

    def step(self, token: int) -> str:
        """Return the characters that `token` completes. A hidden token changes no other's text."""
        table = self.table
        if token in table.hidden:
            return str(table.tokenizer.id_to_token(token))
        if (fragment := table.fragment(token)) is None:
            self._has_begun = True
            return self.finish() + (self._stream.step(table.tokenizer, token) or "")
        if fragment and not self._has_begun:  # The next word must keep its leading space.
            self._stream, self._has_begun = DecodeStream(table.word, False), True
        data = self.unfinished + fragment
        text, used = codecs.utf_8_decode(data, "replace", False)
        self.unfinished = data[used:]
        return text

    def finish(self) -> str:
        """Return U+FFFD for a character that has begun, and forget that character."""
        data, self.unfinished = self.unfinished, b""
        return data.decode(errors="replace")

    def branch(self) -> "Detokenizer":
        """Return a copy that can take other tokens, as a node's siblings do."""
        other = copy.copy(self)
        other._stream = copy.copy(self._stream)
        return other
