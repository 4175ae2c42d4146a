"""A target's tokenizer and chat template, which turn conversations into token ids and back."""

import hashlib
import logging
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from eagle.conversations.audio import AUDIO
from eagle.conversations.script import Message
from eagle.errors import EagleError, require
from eagle.targets.chat_templates import for_tokenizer, guess_template, read_template
from eagle.targets.template import CONTENT, Template, Variables
from eagle.utils.files import is_unicode

_LONG_PROMPT = 100_000  # In characters.


class Chat:
    def __init__(
        self,
        folder: Path,
        name: str,
        template: str | None = None,
        fallback: str | None = None,
        context_length: int = 2**20,
    ) -> None:
        """`template` replaces the model's own. `fallback` is used if the model has none."""
        self._name, self._context_length = name, context_length
        try:
            self.tokenizer: Any = AutoTokenizer.from_pretrained(folder)
        except Exception as error:  # The tokenizers library raises plain Exception.
            raise EagleError(f"cannot load the tokenizer of {name}: {error}") from None
        fallback = fallback or guess_template(name)
        if template is None and fallback and not self.tokenizer.chat_template:
            logging.getLogger(__name__).info("%s ships no chat template; using %s", name, fallback)
            template = read_template(Path(fallback))
        template = template and for_tokenizer(template, folder)
        self.given_template = template  # It is None if the model's own template is used.
        if template is not None:
            self.tokenizer.chat_template = template
        self.template = Template(self.tokenizer, name)

    def prompt(self, messages: Sequence[Message], variables: Variables | None = None) -> list[int]:
        """Return the ids that prompt the assistant's next answer."""
        self.refuse_audio(variables)
        return self.encode(self._fitting(self.template.prompt(messages, variables)))

    def raw_prompt(self, text: str) -> list[int]:
        """Return the ids of a text to continue, with any start token that the tokenizer adds."""
        return self.encode(self._fitting(text), add_special=True)

    def from_ids(self, ids: Sequence[int]) -> list[int]:
        """Return the prompt for token ids that a caller gave."""
        return list(ids)

    def require_template(self) -> None:
        self.template.require()

    def refuse_audio(self, variables: Variables | None) -> None:
        require(AUDIO not in (variables or {}), f"{self._name} reads text, not speech")

    def _fitting(self, text: str) -> str:
        # Tokenizing a huge text takes gigabytes, so one that cannot fit is refused by its length.
        require(
            len(self.clipped(text, self._context_length)) == len(text),
            f"the prompt has {len(text):,} characters, which cannot fit in a context of "
            f"{self._context_length} tokens; shorten it",
        )
        return text

    def clipped(self, text: str, tokens: int) -> str:
        """Cut a very long text at a point that lies beyond its first `tokens` tokens."""
        if len(text) < _LONG_PROMPT:
            return text
        return text[: max(_LONG_PROMPT, tokens * self._longest_token)]

    def user_turn(self) -> tuple[list[int], str]:
        """Return the ids that open a user's first turn, and the text that closes it."""
        turn = self.template.render([{"role": "user", "content": CONTENT}])
        before, _, after = turn.partition(CONTENT)
        opening = self.encode(before.rstrip(" "))  # A space belongs to the next word's token.
        require(
            opening,
            f"no text marks the start of a turn in the template of {self._name}; give --prompts",
        )
        return opening, after.strip()

    def decode(self, tokens: Sequence[int], *, keep_special: bool = False) -> str:
        """The special tokens that mark thoughts and calls are always kept."""
        if not keep_special and (marks := self.template.special_marks):
            hidden, keep_special = self.special_ids - marks, True
            tokens = [token for token in tokens if token not in hidden]
        return str(
            self.tokenizer.decode(
                list(tokens),
                skip_special_tokens=not keep_special,
                clean_up_tokenization_spaces=False,
            )
        )

    def encode(self, text: str, *, add_special: bool = False) -> list[int]:
        require(is_unicode(text), "the text is not valid Unicode; give it as UTF-8")
        return list(self.tokenizer.encode(text, add_special_tokens=add_special, verbose=False))

    def encode_with_starts(self, text: str) -> tuple[list[int], list[int]]:
        """Return the ids of a text, and the place in the text at which each token starts."""
        encoded = self.tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        return encoded["input_ids"], [start for start, _ in encoded["offset_mapping"]]

    @cached_property
    def special_ids(self) -> frozenset[int]:
        added = self.tokenizer.added_tokens_decoder.items()
        return frozenset(number for number, token in added if token.special)

    @cached_property
    def digest(self) -> str:
        """Hash the template and the vocabulary, which together turn a question into a prompt."""
        parts = self.tokenizer.chat_template, sorted(self.tokenizer.get_vocab().items())
        return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self.tokenizer.get_vocab()))
