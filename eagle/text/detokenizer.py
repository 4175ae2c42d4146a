"""Turn tokens into text one at a time, in the context of the tokens before them.

A token's text depends on its context: alone, a SentencePiece token loses its leading space. The
`DecodeStream` of the tokenizers library keeps that context. But it raises an error after bytes that
form no character, and a model may write such bytes. So a *fragment*, which is a token that holds
only a part of a character, goes through Python's UTF-8 decoder instead.
"""

import codecs
import copy
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from tokenizers.decoders import DecodeStream

# A `Detokenizer` reads this many of the prompt's last tokens as context. That is enough, because a
# character spans at most four tokens.
_CONTEXT_TOKENS = 8
_REPLACEMENT_CHARACTER = "\ufffd"  # Decoders write this for bytes that form no character.
_SENTENCEPIECE_BYTE = re.compile(r"<0x([0-9A-F]{2})>")
# A byte-level vocabulary writes each unprintable byte as one of the characters from U+0100 on.
_UNPRINTABLE_BYTES = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTE_OF_CHARACTER = {0x100 + index: byte for index, byte in enumerate(_UNPRINTABLE_BYTES)}


@dataclass(frozen=True)
class TokenTable:
    """What a `Detokenizer` needs to know of a tokenizer. All of a target's answers share one."""

    tokenizer: Any
    """A `tokenizers.Tokenizer`."""
    hidden: Collection[int]
    """The special tokens that an answer's text leaves out."""
    word: list[int]
    """The ids of an arbitrary word. After them, a `DecodeStream` keeps a token's leading space."""
    _fragments: dict[int, bytes | None] = field(default_factory=dict)

    def fragment(self, token: int) -> bytes | None:
        """Return a token's bytes, or None if the token decodes to whole characters."""
        if token not in self._fragments:
            self._fragments[token] = self._read_fragment(token)
        return self._fragments[token]

    def _read_fragment(self, token: int) -> bytes | None:
        """Return a fragment's bytes, or None if the token decodes to whole characters.

        An id that the tokenizer does not know has no text, so it gives empty bytes.
        """
        name: str | None = self.tokenizer.id_to_token(token)
        if name is None:  # A model may have more logits than its tokenizer has tokens.
            return b""
        if _REPLACEMENT_CHARACTER not in self.tokenizer.decode([token], skip_special_tokens=False):
            return None

        if match := _SENTENCEPIECE_BYTE.fullmatch(name):
            return bytes.fromhex(match[1])
        if _REPLACEMENT_CHARACTER in name:  # This token really stands for that character.
            return name.replace("▁", " ").encode()
        # A byte-level BPE vocabulary spells each byte as one character. A printable byte is its own
        # Latin-1 character, and `_BYTE_OF_CHARACTER` translates the others back.
        return name.translate(_BYTE_OF_CHARACTER).encode("latin-1", "replace")


class Detokenizer:
    """Decodes one text token by token. The work for a token does not grow with the text."""

    def __init__(self, table: TokenTable, context: Sequence[int] = ()) -> None:
        """`context` holds the tokens that the text continues. Their own text is not returned."""
        self.table = table
        self.unfinished = b""  # These are the bytes of a character that has begun but not ended.
        self._stream = DecodeStream(skip_special_tokens=False)
        self._stream_has_context = False

        visible_from_the_end = (token for token in reversed(context) if token not in table.hidden)
        last_tokens = list(islice(visible_from_the_end, _CONTEXT_TOKENS))
        for token in reversed(last_tokens):
            self.step(token)

    def step(self, token: int) -> str:
        """Return the characters that `token` completes.

        A special token in `table.hidden` does not change the decoder's state. Its name, such as
        `<|im_end|>`, is returned so that the token can be labelled. The caller must leave that name
        out of the answer's text.
        """
        if token in self.table.hidden:
            return str(self.table.tokenizer.id_to_token(token))

        fragment = self.table.fragment(token)
        if fragment is None:
            self._stream_has_context = True
            # This token holds whole characters, so an unfinished one can no longer be completed.
            broken_character = self.finish()
            text = self._stream.step(self.table.tokenizer, token) or ""
            return broken_character + text

        if fragment and not self._stream_has_context:
            # Fragments bypass `_stream`, so it has seen no token yet. It would treat the next word
            # as the start of the text, and drop that word's leading space. To prevent that, start
            # it with a dummy word.
            dummy_word_ids = self.table.word
            self._stream = DecodeStream(dummy_word_ids, skip_special_tokens=False)
            self._stream_has_context = True

        pending_bytes = self.unfinished + fragment
        text, used_bytes = codecs.utf_8_decode(pending_bytes, "replace", False)
        self.unfinished = pending_bytes[used_bytes:]
        return text

    def finish(self) -> str:
        """Discard the bytes of an unfinished character. Return U+FFFD if there were any, or ""."""
        text = self.unfinished.decode(errors="replace")
        self.unfinished = b""
        return text

    def branch(self) -> "Detokenizer":
        """Return an independent copy, so that each branch of a draft tree is decoded separately."""
        branch = copy.copy(self)
        branch._stream = copy.copy(self._stream)
        return branch
