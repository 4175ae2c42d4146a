"""A target's tokenizer and chat template, which turn conversations into token ids and back."""

import copy
import hashlib
import logging
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

from tokenizers import Tokenizer
from tokenizers.decoders import Decoder
from tokenizers.models import WordLevel
from transformers import AutoTokenizer

from eagle.conversations.audio import AUDIO
from eagle.conversations.script import Message
from eagle.errors import EagleError, PromptTooLong, require
from eagle.text.chat_templates import for_tokenizer, guess_template, read_template
from eagle.text.control_tokens import BREAK
from eagle.text.detokenizer import Detokenizer, TokenTable
from eagle.text.formats import JSON_FORMAT, ResponseFormat
from eagle.text.rendering import CONTENT, Variables
from eagle.text.template import Marks, Template
from eagle.text.token_prompt import TokenPrompt
from eagle.text.turns import answer_header, has_only_marks
from eagle.utils.files import is_unicode

_LONG_TEXT = 32_000  # A text of fewer characters is always tokenized whole.
_CHARACTERS_PER_TOKEN = 8  # Most texts have half as many.
_SPARE_TOKENS = 256  # Cutting a text changes only its last few tokens.
_HEADER_TOKENS = 128  # The header of an answer's turn is shorter than this.
_NOT_UNICODE = "the text is not valid Unicode; give it as UTF-8"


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
        self._name, self._most_tokens = name, context_length
        try:
            self.tokenizer: Any = AutoTokenizer.from_pretrained(folder)
        except Exception as error:  # The tokenizers library raises plain Exception.
            raise EagleError(f"cannot load the tokenizer of {name}: {error}") from None
        # Without its files, transformers makes a tokenizer that reads every word as <unk>.
        require(
            len(self.tokenizer) - len(self.tokenizer.added_tokens_decoder) > 1,
            f"the tokenizer of {name} has no vocabulary; its folder lacks a file such as "
            "tokenizer.json or spiece.model",
        )
        fallback = fallback or guess_template(name)
        if template is None and fallback and not self.tokenizer.chat_template:
            logging.getLogger(__name__).info("%s ships no chat template; using %s", name, fallback)
            template = read_template(Path(fallback))
        template = template and for_tokenizer(template, folder)
        self.given_template = template  # It is None if the model's own template is used.
        if template is not None:
            self.tokenizer.chat_template = template
            self.tokenizer.response_template = None  # It describes the model's own template.
        self.template = Template(self.tokenizer, name)

    def prompt(
        self, messages: Sequence[Message], variables: Variables | None = None
    ) -> TokenPrompt:
        """Return the prompt for the assistant's next answer."""
        self.refuse_audio(variables)
        text = self._fitting(self.template.prompt(messages, variables))
        return TokenPrompt(self.encode(text))

    def raw_prompt(self, text: str, *, add_special_tokens: bool = True) -> TokenPrompt:
        """Return the ids of a text to continue, with any start token that the tokenizer adds."""
        require(is_unicode(text), _NOT_UNICODE)
        settings = {"add_special_tokens": add_special_tokens, "verbose": False}
        return TokenPrompt(list(self.tokenizer.encode(self._fitting(text), **settings)))

    def with_start_tokens(self, prompt: TokenPrompt) -> TokenPrompt:
        """Add the tokens that the tokenizer puts before a raw text."""
        whole = self.tokenizer.encode("a")
        start_tokens = whole[: whole.index(self.encode("a")[0])]
        return TokenPrompt([*start_tokens, *prompt.tokens], prompt.inputs)

    def marks_with(self, variables: Variables) -> Marks:
        return self.template.marks_with(variables) if variables else self.template.marks

    def response_format(self, *, is_json: bool = False) -> ResponseFormat:
        """Return how an answer is marked. One that follows a JSON schema has no marks."""
        return JSON_FORMAT if is_json else self.template.response_format

    def at_content(self, prompt: TokenPrompt) -> TokenPrompt:
        """Continue a chat's prompt to where the content starts, past any thought and header."""
        opening = self.template.content_opening(self.decode_given(prompt.tokens))
        if not opening:
            return prompt
        return TokenPrompt(prompt.tokens + self._continuing(opening)[0], prompt.inputs)

    def ends_as_a_prompt(self, ids: Sequence[int]) -> bool:
        """Say whether raw ids ask for an assistant's answer, as the chat template's prompts do."""
        text = self.decode_given(ids[-_HEADER_TOKENS:])
        header = self._answer_header
        if not header or header not in text:
            return False
        return has_only_marks(self.template, text.rpartition(header)[2])

    @cached_property
    def _answer_header(self) -> str:
        return answer_header(self.template)

    def names_a_mark(self, text: str) -> bool:
        """Say whether a text holds a special token, or a mark of a thought or a call."""
        return any(mark in text for mark in self._marks)

    @cached_property
    def _marks(self) -> frozenset[str]:
        added = self.tokenizer.added_tokens_decoder.values()
        special = {token.content for token in added if token.special}
        return self.template.response_format.tags | special

    def limited_to(self, tokens: int) -> Self:
        """Return a copy that refuses a far longer prompt without tokenizing all of it."""
        _ = self.token_table  # The copies share it, and do not each make one.
        other = copy.copy(self)
        other._most_tokens = min(tokens, self._most_tokens)
        return other

    @cached_property
    def without_escapes(self) -> Self:
        """A copy in which a message may spell control tokens, as stored runs may have done."""
        other = copy.copy(self)
        other.template = Template(self.tokenizer, self._name, escapes=False)
        return other

    def from_ids(self, ids: Sequence[int]) -> TokenPrompt:
        """Return the prompt for token ids that a caller gave."""
        return TokenPrompt(list(ids))

    def require_template(self) -> None:
        self.template.require()

    def refuse_audio(self, variables: Variables | None) -> None:
        require(AUDIO not in (variables or {}), f"{self._name} reads text, not speech")

    def _fitting(self, text: str) -> str:
        """Tokenizing a huge text takes gigabytes, so its start alone may rule it out."""
        require(
            len(self.clipped(text, self._most_tokens)) == len(text),
            f"the prompt has {len(text):,} characters, which cannot fit in a context of "
            f"{self._most_tokens} tokens; shorten it",
            PromptTooLong,
        )
        return text

    def clipped(self, text: str, tokens: int) -> str:
        """Cut a very long text at a point that lies well beyond its first `tokens` tokens."""
        size = max(_LONG_TEXT, _CHARACTERS_PER_TOKEN * tokens)
        while size < len(text) and len(self.encode(text[:size])) < tokens + _SPARE_TOKENS:
            size *= 2
        return text[:size]

    def count_tokens(self, text: str) -> int:
        """The count for a very long text is estimated from its start."""
        start = text[:_LONG_TEXT]
        return round(len(self.encode(start)) * len(text) / max(1, len(start)))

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
        """Return the tokenizer's own decoding. An answer's text comes from `AnswerText`."""
        hidden = () if keep_special else self.token_table.hidden
        shown = [token for token in tokens if token not in hidden]
        return str(self.tokenizer.decode(shown, clean_up_tokenization_spaces=False))

    def decode_given(self, tokens: Sequence[int]) -> str:
        """Return the text of a caller's ids, which have not been checked yet."""
        size = len(self.tokenizer)
        return self.decode([token for token in tokens if 0 <= token < size], keep_special=True)

    def is_text_of(
        self, tokens: Sequence[int], stop_reason: str | None, text: str, prompt: Sequence[int] = ()
    ) -> bool:
        """Say whether an answer's stored ids give its stored text, apart from outer whitespace."""
        tokens = tokens[:-1] if stop_reason == "eos" else tokens
        text = self._without_marks(text)

        def fits(decoded: str) -> bool:
            decoded = self._without_marks(decoded)
            return decoded.startswith(text) if stop_reason == "stop_string" else decoded == text

        if fits(self.decode(tokens)):
            return True
        # Around a broken character, the tokenizer's own decoding loses more than an answer does.
        detokenizer, hidden = Detokenizer(self.token_table, prompt), self.token_table.hidden
        pieces = [detokenizer.step(token) for token in tokens if token not in hidden]
        return fits("".join(pieces) + detokenizer.finish())

    def _without_marks(self, text: str) -> str:
        """A stored text may lack the special tokens that mark a thought or a call."""
        for token in self.template.special_marks:
            text = text.replace(self.tokenizer.convert_ids_to_tokens(token), "")
        return text.strip()

    def encode(self, text: str) -> list[int]:
        first, *rest = text.split(BREAK)
        ids = self._tokenized(first)["input_ids"]
        return [*ids, *(token for part in rest for token in self._continuing(part)[0])]

    def encode_with_starts(self, text: str) -> tuple[list[int], list[int]]:
        """Return the ids of a text, and the place in the text at which each token starts."""
        first, *rest = text.split(BREAK)
        encoded, place = self._tokenized(first, offsets=True), len(first) + 1
        ids, starts = encoded["input_ids"], [start for start, _ in encoded["offset_mapping"]]
        for part in rest:
            own, own_starts = self._continuing(part)
            ids, starts = ids + own, starts + [place + start for start in own_starts]
            place += len(part) + 1
        return ids, starts

    def _tokenized(self, text: str, *, offsets: bool = False) -> Any:
        require(is_unicode(text), _NOT_UNICODE)
        return self.tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=offsets, verbose=False
        )

    def _continuing(self, text: str) -> tuple[list[int], list[int]]:
        """Alone, a text could gain a leading space. So it is tokenized after a placeholder."""
        encoded = self._tokenized(CONTENT + text, offsets=self.tokenizer.is_fast)
        skipped = len(self._placeholder)
        starts = [start - len(CONTENT) for start, _ in encoded.get("offset_mapping", ())]
        return encoded["input_ids"][skipped:], starts[skipped:]

    @cached_property
    def _placeholder(self) -> list[int]:
        return self.encode(CONTENT)

    @cached_property
    def token_table(self) -> TokenTable:
        """The special tokens that mark thoughts and calls are part of an answer's text."""
        tokenizer = self.tokenizer
        hidden = {  # Whisper also hides its timestamps, which it does not call special.
            number
            for number, token in tokenizer.added_tokens_decoder.items()
            if token.special
            or (
                token.content[0] == "<" and not tokenizer.decode([number], skip_special_tokens=True)
            )
        }
        backend = tokenizer.backend_tokenizer if tokenizer.is_fast else _as_backend(tokenizer)
        return TokenTable(backend, hidden - self.template.special_marks, self.encode("a"))

    @cached_property
    def special_ids(self) -> frozenset[int]:
        added = self.tokenizer.added_tokens_decoder.items()
        return frozenset(number for number, token in added if token.special)

    @cached_property
    def digest(self) -> str:
        """Hash the template and the vocabulary, which together turn a question into a prompt."""
        parts = self.tokenizer.chat_template, sorted(self.tokenizer.get_vocab().items())
        return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]


def _as_backend(tokenizer: Any) -> Tokenizer:
    """Give a tokenizer that is written in Python, such as ByT5's, the type that a stream needs."""
    backend = Tokenizer(WordLevel(tokenizer.get_vocab(), tokenizer.unk_token))
    joined = SimpleNamespace(decode_chain=lambda names: [tokenizer.convert_tokens_to_string(names)])
    backend.decoder = Decoder.custom(joined)
    return backend
