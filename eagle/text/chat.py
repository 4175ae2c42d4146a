"""A target's tokenizer and chat template, which turn conversations into token ids and back.

An answer may hold a *thought* (the model's reasoning), its *content* (the reply itself) and tool
*calls*. *Marks* are the delimiters between these parts, such as `<think>`.
"""

import copy
import hashlib
import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

import transformers
from tokenizers import Tokenizer
from tokenizers.decoders import Decoder
from tokenizers.models import WordLevel

from eagle.conversations.audio import AUDIO
from eagle.conversations.image_parts import sources_in
from eagle.conversations.script import Message
from eagle.errors import EagleError, PromptTooLong, require
from eagle.text.chat_templates import adapted_to_tokenizer, guess_template, read_template
from eagle.text.control_tokens import BREAK
from eagle.text.detokenizer import Detokenizer, TokenTable
from eagle.text.formats import JSON_FORMAT, ResponseFormat
from eagle.text.image_processor import ImageProcessor
from eagle.text.rendering import CONTENT, Renderer, Variables
from eagle.text.template import Marks, Template
from eagle.text.token_prompt import TokenPrompt
from eagle.text.turns import answer_header, has_only_marks
from eagle.utils.files import is_unicode
from eagle.utils.remembering import remembered

# Tokenizing a huge text could take gigabytes, so `Chat.clipped` first cuts it to a little more than
# a token limit can hold. The next three constants decide where it cuts.
_LONG_TEXT = 32_000  # A text of fewer characters is always tokenized whole.
_CHARACTERS_PER_TOKEN = 8  # This is a generous guess: most texts have about four.
_SPARE_TOKENS = 256  # This many more tokens are kept, because a cut may change the last few.

_MAX_HEADER_TOKENS = 128  # The header that starts an assistant's turn is shorter than this.
# This word is encoded where any ordinary text will do, for example to see which start tokens the
# tokenizer puts before a text.
_ANY_WORD = "a"
_NOT_UNICODE = "the text is not valid Unicode; give it as UTF-8"


class Chat:
    """Makes a target's prompts from messages, texts or ids, and decodes its tokens."""

    def __init__(
        self,
        folder: Path,
        name: str,
        template: str | None = None,
        fallback: str | None = None,
        context_length: int = 2**20,
        image_processor: ImageProcessor | None = None,
    ) -> None:
        """Load the tokenizer in `folder`. Error messages call the model `name`.

        `template` is Jinja source text that replaces the model's chat template. `fallback` names
        a built-in template, which is used only if the model has none. Without an `image_processor`,
        a conversation with an image is refused.
        """
        self._name = name
        self._max_prompt_tokens = context_length
        self.tokenizer: Any = _load_tokenizer(folder, name)
        self.image_processor = image_processor
        # Some models have a second template, which only their processor reads.
        processor_template = image_processor.chat_template if image_processor else None
        if processor_template and not Renderer(self.tokenizer, name).shows_images:
            self.tokenizer.chat_template = processor_template

        fallback = fallback or guess_template(name)
        if template is None and fallback and not self.tokenizer.chat_template:
            logging.getLogger(__name__).info("%s ships no chat template; using %s", name, fallback)
            template = read_template(Path(fallback))
        if template:
            # Vicuna's template is adapted to the tokenizer's spacing. Others stay as they are.
            template = adapted_to_tokenizer(template, folder)

        self.given_template = template  # This is None if the model's own template is used.
        if template is not None:
            self.tokenizer.chat_template = template
            # The tokenizer's `response_template` parses answers in the format of the original chat
            # template, so it no longer applies.
            self.tokenizer.response_template = None
        self.template = Template(self.tokenizer, name, image_processor)

    def prompt(
        self, messages: Sequence[Message], variables: Variables | None = None
    ) -> TokenPrompt:
        """Return the prompt for the assistant's next answer. The template also gets `variables`."""
        # A conversation carries any audio among its `variables`, but this model reads only text.
        self.refuse_audio(variables)
        text = self.template.prompt(messages, variables)
        self._refuse_huge_text(text)
        return self.prompt_in(text, messages)

    def prompt_in(self, text: str, messages: Sequence[Message]) -> TokenPrompt:
        """Tokenize the template's `text` for `messages`, and find their images among its tokens."""
        prompt = TokenPrompt(self.encode(text))
        # Unlike a tokenizer, transformers' processor adds BOS if the template has not written it.
        # LLaVA's templates rely on that.
        bos = self.tokenizer.bos_token
        if self.image_processor and bos and not text.startswith(bos):
            prompt = self.with_start_tokens(prompt)
        return self.with_images(prompt, messages)

    def with_images(self, prompt: TokenPrompt, messages: Sequence[Message]) -> TokenPrompt:
        """Add the images of `messages` to a prompt whose ids already hold their placeholders."""
        sources = sources_in(messages)
        if self.image_processor and sources:
            return self.image_processor.prompt(prompt.tokens, sources)
        return prompt

    def raw_prompt(self, text: str, *, add_special_tokens: bool = True) -> TokenPrompt:
        """Return the prompt that continues a text, with any start token that the tokenizer adds."""
        require(is_unicode(text), _NOT_UNICODE)
        self._refuse_huge_text(text)
        ids = self.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        return TokenPrompt(list(ids))

    def from_ids(self, ids: Sequence[int]) -> TokenPrompt:
        """Return the prompt for token ids that a caller gave."""
        return TokenPrompt(list(ids))

    def with_start_tokens(self, prompt: TokenPrompt) -> TokenPrompt:
        """Prepend the tokens, such as BOS, that the tokenizer puts before a raw text."""
        with_special_tokens = self.tokenizer.encode(_ANY_WORD)
        word_start = with_special_tokens.index(self.encode(_ANY_WORD)[0])
        start_tokens = with_special_tokens[:word_start]
        images = tuple(image.at(image.start + len(start_tokens)) for image in prompt.images)
        return replace(prompt, tokens=[*start_tokens, *prompt.tokens], images=images)

    def with_thought_skipped(self, prompt: TokenPrompt) -> TokenPrompt:
        """Extend a prompt so that the model skips any reasoning, and starts its reply at once."""
        extension = self.template.content_opening(self.decode_with_special_tokens(prompt.tokens))
        if not extension:
            return prompt
        extension_ids, _ = self._encode_continuation(extension)
        return replace(prompt, tokens=prompt.tokens + extension_ids)

    def marks_with(self, variables: Variables) -> Marks:
        """Return the template's marks under `variables`, such as `enable_thinking`."""
        if variables:
            return self.template.marks_with(variables)
        return self.template.marks

    def response_format(self, *, is_json: bool = False) -> ResponseFormat:
        """Return the format in which answers delimit their thought, content and calls.

        `is_json` is for an answer that follows a JSON schema. Such an answer has no delimiters.
        """
        return JSON_FORMAT if is_json else self.template.response_format

    def ends_as_a_prompt(self, ids: Sequence[int]) -> bool:
        """Say whether `ids` end with the header of an assistant's turn, as a chat's prompt does.

        Marks that the template adds after that header, such as `<think>`, are allowed.
        """
        ending = self.decode_with_special_tokens(ids[-_MAX_HEADER_TOKENS:])
        header = self._answer_header
        if not header or header not in ending:
            return False
        _, _, after_header = ending.rpartition(header)
        return has_only_marks(self.template, after_header)

    @cached_property
    def _answer_header(self) -> str:
        return answer_header(self.template)

    def names_a_mark(self, text: str) -> bool:
        """Say whether a text holds a special token, or a mark of a thought or a call."""
        return any(mark in text for mark in self._marks_and_special_tokens)

    @cached_property
    def _marks_and_special_tokens(self) -> frozenset[str]:
        added_tokens = self.tokenizer.added_tokens_decoder.values()
        special_tokens = {token.content for token in added_tokens if token.special}
        return self.template.response_format.tags | special_tokens

    def limited_to(self, tokens: int) -> Self:
        """Return a copy of this `Chat` that refuses prompts of far more than `tokens` tokens.

        The copy tokenizes only the start of such a prompt before it refuses.
        """
        _ = self.token_table  # Building the table first lets all the copies share it.
        limited = copy.copy(self)
        limited._max_prompt_tokens = min(tokens, self._max_prompt_tokens)
        return limited

    @cached_property
    def without_escapes(self) -> Self:
        """A copy that tokenizes text such as `<|im_end|>` in a message as a control token.

        Runs from earlier releases tokenized their messages that way, and need it to resume.
        """
        unescaped = copy.copy(self)
        unescaped.template = Template(
            self.tokenizer, self._name, self.image_processor, escapes=False
        )
        return unescaped

    def require_template(self) -> None:
        """Raise an error if there is no chat template with which to render messages."""
        self.template.require()

    def refuse_audio(self, variables: Variables | None) -> None:
        """Raise an error if a conversation's `variables` include an audio input."""
        has_audio = variables is not None and AUDIO in variables
        require(not has_audio, f"{self._name} reads text, not speech")

    def _refuse_huge_text(self, text: str) -> None:
        """Refuse a text that is far too long for the context, after tokenizing only its start.

        Tokenizing all of it could take gigabytes.
        """
        is_clipped = len(self.clipped(text, self._max_prompt_tokens)) < len(text)
        require(
            not is_clipped,
            f"the prompt has {len(text):,} characters, which cannot fit in a context of "
            f"{self._max_prompt_tokens} tokens; shorten it",
            PromptTooLong,
        )

    def clipped(self, text: str, tokens: int) -> str:
        """Cut a very long text at a point that lies well beyond its first `tokens` tokens."""
        length = max(_LONG_TEXT, _CHARACTERS_PER_TOKEN * tokens)
        while length < len(text) and len(self.encode(text[:length])) < tokens + _SPARE_TOKENS:
            length *= 2
        return text[:length]

    def count_tokens(self, text: str) -> int:
        """Count a text's tokens. For a very long text, estimate the count from its start."""
        sample = text[:_LONG_TEXT]
        return round(len(self.encode(sample)) * len(text) / max(1, len(sample)))

    def user_turn(self) -> tuple[list[int], str]:
        """Return the ids that open a user's first turn, and the text that closes that turn."""
        turn = self.template.render([{"role": "user", "content": CONTENT}])
        before, _, after = turn.partition(CONTENT)
        start_ids = self.encode(before.rstrip(" "))  # A space belongs to the next word's token.
        require(
            start_ids,
            f"no text marks the start of a turn in the template of {self._name}; give --prompts",
        )
        return start_ids, after.strip()

    def decode(self, tokens: Sequence[int], *, keep_special: bool = False) -> str:
        """Decode tokens all at once, with the tokenizer.

        For a model's answer, use `AnswerText` instead. It cuts the text at a stop string, and keeps
        the leading space of an answer that continues a raw prompt.
        """
        hidden = () if keep_special else self.token_table.hidden
        visible_tokens = [token for token in tokens if token not in hidden]
        return str(self.tokenizer.decode(visible_tokens, clean_up_tokenization_spaces=False))

    def decode_with_special_tokens(self, tokens: Sequence[int]) -> str:
        """Decode unchecked ids, keeping special tokens. Ids out of range are left out."""
        vocab_size = len(self.tokenizer)
        valid_tokens = [token for token in tokens if 0 <= token < vocab_size]
        return self.decode(valid_tokens, keep_special=True)

    def is_text_of(
        self, tokens: Sequence[int], stop_reason: str | None, text: str, prompt: Sequence[int] = ()
    ) -> bool:
        """Say whether an answer's stored ids give its stored text, apart from outer whitespace."""
        if stop_reason == "eos":
            tokens = tokens[:-1]
        expected = self._without_special_marks(text)

        def matches(decoded: str) -> bool:
            decoded = self._without_special_marks(decoded)
            if stop_reason == "stop_string":  # The stored text ends before its stop string.
                return decoded.startswith(expected)
            return decoded == expected

        if matches(self.decode(tokens)):
            return True

        # Around invalid UTF-8 bytes, `tokenizer.decode` loses more text than a `Detokenizer` does.
        # The stored text may have come from either, so try the `Detokenizer` too.
        detokenizer = Detokenizer(self.token_table, prompt)
        visible_tokens = [token for token in tokens if token not in self.token_table.hidden]
        pieces = [detokenizer.step(token) for token in visible_tokens]
        return matches("".join(pieces) + detokenizer.finish())

    def _without_special_marks(self, text: str) -> str:
        """Remove the special tokens that mark thoughts and calls, which a stored text may lack."""
        for token in self.template.special_marks:
            text = text.replace(self.tokenizer.convert_ids_to_tokens(token), "")
        return text.strip()

    def encode(self, text: str) -> list[int]:
        """Return a text's ids, with no start token.

        The text is split at each `BREAK`, and the parts are tokenized separately. That is how
        `control_tokens.py` keeps a message's text from becoming a control token.
        """
        first_part, *later_parts = text.split(BREAK)
        ids = list(self._tokenized(first_part)["input_ids"])
        for part in later_parts:
            part_ids, _ = self._encode_continuation(part)
            ids += part_ids
        return ids

    def encode_with_starts(self, text: str) -> tuple[list[int], list[int]]:
        """Return the ids that `encode` gives, and the offset in the text at which each starts.

        A `BREAK` in the text forces a boundary between tokens, so the parts between the breaks are
        tokenized separately.
        """
        first_part, *later_parts = text.split(BREAK)
        encoded = self._tokenized(first_part, offsets=True)
        ids = list(encoded["input_ids"])
        starts = [start for start, _ in encoded["offset_mapping"]]

        part_offset = len(first_part) + len(BREAK)
        for part in later_parts:
            part_ids, part_starts = self._encode_continuation(part)
            ids += part_ids
            starts += [part_offset + start for start in part_starts]
            part_offset += len(part) + len(BREAK)
        return ids, starts

    def _tokenized(self, text: str, *, offsets: bool = False) -> Any:
        require(is_unicode(text), _NOT_UNICODE)
        return self.tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=offsets, verbose=False
        )

    def _encode_continuation(self, text: str) -> tuple[list[int], list[int]]:
        """Return the ids of a text that follows other text, and the offset at which each starts.

        SentencePiece adds a space at the start of a text. To avoid that, the text is tokenized
        after a placeholder, whose tokens are then dropped.
        """
        encoded = self._tokenized(CONTENT + text, offsets=self.tokenizer.is_fast)
        starts = [start - len(CONTENT) for start, _ in encoded.get("offset_mapping", ())]
        dropped = len(self._placeholder_ids)
        return encoded["input_ids"][dropped:], starts[dropped:]

    @cached_property
    def _placeholder_ids(self) -> list[int]:
        return self.encode(CONTENT)

    @cached_property
    def token_table(self) -> TokenTable:
        """What a `Detokenizer` needs to know of this tokenizer."""
        # Special tokens are hidden from an answer's text, unless they mark a thought or a call.
        hidden = self._ids_that_decoding_skips() - self.template.special_marks
        if self.tokenizer.is_fast:
            backend = self.tokenizer.backend_tokenizer
        else:
            backend = _as_fast_tokenizer(self.tokenizer)
        # A decoder drops the leading space of a text's first token. Where that space must be kept,
        # a dummy word is decoded first.
        dummy_word_ids = self.encode(_ANY_WORD)
        return TokenTable(backend, hidden, word=dummy_word_ids)

    def _ids_that_decoding_skips(self) -> set[int]:
        """Return the ids that `skip_special_tokens=True` drops.

        Besides the special tokens, these include some tags, such as Whisper's timestamps.
        """
        skipped = set()
        for token_id, token in self.tokenizer.added_tokens_decoder.items():
            if token.special:
                skipped.add(token_id)
            elif token.content.startswith("<"):
                text = self.tokenizer.decode([token_id], skip_special_tokens=True)
                if not text:
                    skipped.add(token_id)
        return skipped

    @cached_property
    def special_ids(self) -> frozenset[int]:
        """The ids of the tokens that the tokenizer calls special."""
        added_tokens = self.tokenizer.added_tokens_decoder
        return frozenset(token_id for token_id, token in added_tokens.items() if token.special)

    @cached_property
    def digest(self) -> str:
        """A hash of the template and the vocabulary, which determine a prompt's token ids."""
        vocabulary = sorted(self.tokenizer.get_vocab().items())
        description = ascii((self.tokenizer.chat_template, vocabulary))
        return hashlib.sha256(description.encode()).hexdigest()[:16]


def _load_tokenizer(folder: Path, name: str) -> Any:
    try:
        tokenizer = _tokenizer_in(folder)
    except Exception as error:  # The tokenizers library raises plain Exception.
        raise EagleError(f"cannot load the tokenizer of {name}: {error}") from None

    # Without its files, transformers makes a tokenizer that reads every word as <unk>.
    ordinary_token_count = len(tokenizer) - len(tokenizer.added_tokens_decoder)
    require(
        ordinary_token_count > 1,
        f"the tokenizer of {name} has no vocabulary; its folder lacks a file such as "
        "tokenizer.json or spiece.model",
    )
    return tokenizer


def _tokenizer_in(folder: Path) -> Any:
    """Load the tokenizer that `AutoTokenizer` would.

    `AutoTokenizer` only chooses a class, but for that it imports much of transformers. So its
    choice is remembered for as long as the folder's files stay the same.
    """
    load_automatically = cache(lambda: transformers.AutoTokenizer.from_pretrained(folder))
    files = [(path.name, path.stat()) for path in sorted(folder.iterdir()) if path.is_file()]
    stamps = [(name, stat.st_size, stat.st_ctime_ns) for name, stat in files]
    key = (transformers.__version__, folder.resolve(), stamps)
    class_name = remembered("tokenizers", key, lambda: type(load_automatically()).__name__)

    has_just_loaded = load_automatically.cache_info().currsize > 0
    if has_just_loaded or not hasattr(transformers, class_name):
        return load_automatically()
    return getattr(transformers, class_name).from_pretrained(folder)


def _as_fast_tokenizer(tokenizer: Any) -> Tokenizer:
    """Wrap a tokenizer that is written in Python, such as ByT5's, so that a stream can decode it.

    `DecodeStream` takes only a `tokenizers.Tokenizer`. The result cannot be used for encoding.
    """

    def decode_chain(token_names: list[str]) -> list[str]:
        return [tokenizer.convert_tokens_to_string(token_names)]

    wrapper = Tokenizer(WordLevel(tokenizer.get_vocab(), tokenizer.unk_token))
    wrapper.decoder = Decoder.custom(SimpleNamespace(decode_chain=decode_chain))
    return wrapper
