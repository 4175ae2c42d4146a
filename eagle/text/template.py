"""Wrap a chat template, and find out how it delimits reasoning and tool calls in an answer.

An answer may hold a *thought* (the model's reasoning), its *content* (the reply itself) and tool
*calls*. The delimiters around these parts, such as `<think>`, are *marks*. No config lists the
marks, so they are found by rendering *probes*: short conversations whose thought and content are
placeholders. The text around the placeholders is the marks.

The *header* is the text that opens the assistant's turn, such as `<|im_start|>assistant`. In an
answer without a thought, the *lead* is any text between the header and the content. Texts are
compared in *pieces*. A piece is a tag such as `<think>`, a word, or any other single character.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from eagle.conversations.image_parts import map_image_parts, sources_in
from eagle.conversations.script import Message, text_of
from eagle.errors import BadImage
from eagle.text.control_tokens import ControlTokens
from eagle.text.derived_calls import CALL_ID, FIRST_CALL
from eagle.text.formats import ResponseFormat
from eagle.text.image_processor import ImageProcessor
from eagle.text.pieces import first_piece, last_piece, pieces_of, shared_prefix_characters
from eagle.text.rendering import (
    CONTENT,
    QUESTION,
    WITH_A_TOOL,
    Renderer,
    Variables,
    conversation_with,
)
from eagle.text.spans import THOUGHT_FIELDS
from eagle.text.tool_calls import Call

# In a probe, `_THOUGHT` is the placeholder for the thought, as `CONTENT` is for the content.
_THOUGHT = "\ue001"
_ANSWER = {"role": "assistant", "content": CONTENT}
# A special token whose name matches this pattern counts as a mark, even if no probe shows it.
_NAME_OF_A_MARK = re.compile(r"think|thought|reason|tool.?call", re.IGNORECASE)
# If the mark that opens a thought must be guessed from a prompt, it is taken to be this many pieces
# long. That fits a mark such as <|open|>think<|sep|>, which is a tag, a word and a tag.
_THOUGHT_OPENING_PIECES = 3
# This pattern finds the short string literals in a template's source, without their quotes.
_STRING_LITERAL = re.compile(r"""(?<=(['"]))[^'"\s]{2,40}(?=\1)""")


@dataclass(frozen=True)
class Marks:
    """The text that a template writes around the last answer of a conversation.

    All of it follows the turn's header, which is `<|im_start|>assistant` in Qwen3's template. The
    examples below are from that template too.
    """

    given: str
    """What a prompt adds after the header, such as `<think></think>` when thinking is off."""
    lead: str
    """What stands between the header and the content, in an answer that has no thought."""
    closing: str
    """What ends the turn: `<|im_end|>`."""
    thought_field: str | None = None
    """The key of a message from which the template reads a thought, if it reads one."""
    thought_opening: str = ""
    """What stands between the header and a thought: `<think>`."""
    thought_closing: str = ""
    """What stands between a thought and the content: `</think>`."""

    @property
    def prompt_opens_thought(self) -> bool:
        """Whether a prompt ends inside a thought, so that the model starts by thinking."""
        opening = self.thought_opening.strip()
        closing = self.thought_closing.strip()
        prompt_ending = self.given
        return bool(opening) and opening in prompt_ending and closing not in prompt_ending


class Template(Renderer):
    """A chat template that escapes control tokens, and knows how its answers are marked."""

    def __init__(
        self,
        tokenizer: Any,
        name: str,
        image_processor: ImageProcessor | None = None,
        *,
        escapes: bool = True,
    ) -> None:
        """Wrap the chat template of `tokenizer`. Error messages call the model `name`.

        With `escapes`, a text such as `<|im_end|>` that a user types stays ordinary text. Without
        it, that text is tokenized as the control token that ends a turn.
        """
        super().__init__(tokenizer, name)
        self._image_processor = image_processor
        self._escapes = escapes

    def prompt(self, messages: Sequence[Message], variables: Variables | None = None) -> str:
        """Return the text that prompts the assistant's next answer."""
        # `prompts` is transformers' `add_generation_prompt`, which appends the assistant's header.
        return self._text_of(messages, variables, prompts=True)

    def render(self, messages: Sequence[Message], variables: Variables | None = None) -> str:
        """Return the text of a conversation, with no prompt for a further answer."""
        return self._text_of(messages, variables, prompts=False)

    def _text_of(
        self, messages: Sequence[Message], variables: Variables | None, *, prompts: bool
    ) -> str:
        """Escape and render `messages`, and write each image as the text of its placeholders."""
        sources = sources_in(messages)
        if sources:
            if self._image_processor is None:
                raise BadImage(
                    f"the conversation holds {sources[0].name}, but {self.name} cannot read "
                    "images; use a vision-language model, or remove the image to use the text "
                    "alone"
                )
            # A template needs to know only where the images stand.
            messages = map_image_parts(messages, lambda part: {"type": "image"})

        prepared = [self._prepared_message(message) for message in messages]
        text = self._apply(prepared, self._escaped_variables(variables), prompts=prompts)
        if self._image_processor and sources:
            return self._image_processor.expand(text, sources)
        return text

    def _probe_prompt(self, messages: list[Message], variables: Variables | None = None) -> str:
        """Render a probe with `add_generation_prompt`, so that it asks for the next answer."""
        return self.probe(messages, variables, prompts=True)

    @cached_property
    def marks(self) -> Marks:
        """The marks under the template's default variables."""
        return self.marks_with({})

    def marks_with(self, variables: Variables) -> Marks:
        """Find the marks under `variables`, such as `enable_thinking`, by rendering probes.

        If the template cannot render an answer, all the marks are empty.
        """
        prompt = self._probe_prompt([QUESTION], variables)
        as_last_turn = self.probe([QUESTION, _ANSWER], variables)
        if CONTENT not in as_last_turn:
            return Marks(given="", lead="", closing="")

        # A turn's header, such as <|im_start|>assistant, is common to the prompt and to every
        # rendered answer. So it ends at the character offset where they first differ. A template
        # may render the last answer differently from an earlier answer, so the prompt is compared
        # with both renderings.
        header_end = shared_prefix_characters(prompt, as_last_turn)
        as_earlier_turn = self.probe([QUESTION, _ANSWER, QUESTION], variables)
        if as_earlier_turn:
            header_end = min(header_end, shared_prefix_characters(prompt, as_earlier_turn))
        lead, _, closing = as_last_turn[header_end:].partition(CONTENT)
        # `given` is the start of the answer that the prompt already gives, such as <think>.
        prompt_after_header = prompt[header_end:]
        marks = Marks(given=prompt_after_header, lead=lead, closing=closing)

        # Most templates that know of thoughts read them from a field of the message.
        for field in THOUGHT_FIELDS:
            with_thought = self.probe([QUESTION, _ANSWER | {field: _THOUGHT}], variables)
            before, shows_thought, after = with_thought[header_end:].partition(_THOUGHT)
            if shows_thought and CONTENT in after:
                between, _, _ = after.partition(CONTENT)
                return replace(
                    marks, thought_field=field, thought_opening=before, thought_closing=between
                )

        # Other templates have no field for a thought. They only remove the thought from an earlier
        # answer's content, by cutting at a mark such as </think>.
        thought_closing = self._mark_that_cuts_thoughts(variables)
        if thought_closing is None:
            return marks
        thought_opening = _guess_thought_opening(thought_closing, marks)
        return replace(marks, thought_opening=thought_opening, thought_closing=thought_closing)

    def _mark_that_cuts_thoughts(self, variables: Variables) -> str | None:
        """Find the mark, such as `</think>`, at which the template cuts off an earlier thought.

        Each string literal in the template's source is tried. The result is None if none has that
        effect.
        """
        jinja_source = str(self._tokenizer.chat_template)
        literals = dict.fromkeys(match[0] for match in _STRING_LITERAL.finditer(jinja_source))
        # A longer literal may hold the mark, as <|Assistant|></think> does, so short ones go first.
        for literal in sorted(literals, key=len):
            answer = _ANSWER | {"content": _THOUGHT + literal + CONTENT}
            rendered = self.probe([QUESTION, answer, QUESTION], variables)
            if CONTENT in rendered and _THOUGHT not in rendered:
                return literal
        return None

    @cached_property
    def response_format(self) -> ResponseFormat:
        """How the model marks the thought and the calls in its answers."""
        jinja_source = str(self._tokenizer.chat_template or "")
        thought_format = self._thought_format(jinja_source)
        # Prefer the `thought_closing` that the probes found, because it has the exact whitespace
        # that the model expects.
        thought_closing = self.marks.thought_closing or thought_format.thought_closing

        # Some tokenizers come with a `response_template`, which says how to parse their answers.
        if response_template := getattr(self._tokenizer, "response_template", None):
            return ResponseFormat.shipped(response_template, thought_closing, self.name)
        thought_format = replace(thought_format, thought_closing=thought_closing)
        return thought_format.with_calls(jinja_source, render=self._render_calls)

    def _thought_format(self, jinja_source: str) -> ResponseFormat:
        """Return a format that reads thoughts but no calls.

        These are tried in order: a known format that the template's source reveals, the marks that
        the probes found, and a known format that the added tokens reveal. The last resort is
        `<think>` and `</think>`.
        """
        if known_from_source := ResponseFormat.known(jinja_source):
            return known_from_source

        marks = self.marks
        if marks.thought_closing.strip():
            opening = marks.thought_opening.strip() or self._thought_opening_in_the_header()
            return ResponseFormat.with_marks(
                opening, marks.thought_closing, lead=marks.lead, turn_closing=marks.closing
            )

        vocabulary = " ".join(self.added_tokens.values())
        if known_from_vocabulary := ResponseFormat.known(vocabulary):
            return known_from_vocabulary
        return ResponseFormat.with_marks(lead=marks.lead, turn_closing=marks.closing)

    def _thought_opening_in_the_header(self) -> str:
        """Guess the mark that opens a thought, for a template in which every answer opens one.

        All the probes then share that mark, so `marks_with` mistakes it for the end of the turn's
        header.
        """
        closing_tag = first_piece(self.marks.thought_closing)
        if "/" in closing_tag:  # For example, </think> gives <think>.
            return closing_tag.replace("/", "")
        # Otherwise the mark is the last few pieces of a prompt, because a prompt opens the thought.
        prompt = self._probe_prompt([QUESTION])
        return "".join(pieces_of(prompt.rstrip())[-_THOUGHT_OPENING_PIECES:])

    def content_opening(self, prompt: str) -> str:
        """Return the text to add to `prompt` so that what the model writes next is content."""
        if self.response_format.ends_in_thought(prompt):
            return self.response_format.thought_closing

        # The template puts the lead before an answer's content. So the lead is added, unless the
        # prompt already ends with it, or adding it would open a thought.
        lead = self.marks.lead
        if not lead.strip():
            return ""
        prompt_has_the_lead = prompt.rstrip().endswith(last_piece(lead))
        if prompt_has_the_lead or self.response_format.ends_in_thought(prompt + lead):
            return ""
        return lead

    @cached_property
    def added_tokens(self) -> dict[int, str]:
        """The text of each token that the tokenizer never splits, by its id."""
        added_tokens = self._tokenizer.added_tokens_decoder
        return {token_id: token.content for token_id, token in added_tokens.items()}

    @cached_property
    def special_marks(self) -> frozenset[int]:
        """The ids of the special tokens that mark thoughts and calls inside an answer."""
        marks = self.marks
        probed_text = marks.lead + marks.thought_opening + marks.thought_closing
        # The tokens that end a turn are not inside the answer, so they must not count as marks.
        # `_render_calls` can cut them off a call only if `end_of_turn` is known.
        end_of_turn = marks.closing
        if end_of_turn:
            probed_text += self._render_calls([FIRST_CALL], CALL_ID)
        format_tags = self.response_format.tags - set(pieces_of(end_of_turn))

        mark_ids = set()
        for token_id, token in self._tokenizer.added_tokens_decoder.items():
            if not token.special:
                continue
            name = token.content
            if name in probed_text or name in format_tags or _NAME_OF_A_MARK.search(name):
                mark_ids.add(token_id)
        return frozenset(mark_ids)

    def _render_calls(self, calls: Sequence[Call], call_id: str) -> str:
        """Return what a model writes, after any thought, to make `calls`, without its end token."""
        turn = self.turn_with_calls(calls, call_id)
        if turn.endswith(self.marks.closing):
            return turn.removesuffix(self.marks.closing)
        # This template uses a different end token after tool calls, so drop the turn's last tag.
        return turn.rstrip().removesuffix(last_piece(turn))

    def turn_with_calls(self, calls: Sequence[Call], call_id: str) -> str:
        """Return the text after the header of an answer that makes `calls`.

        The result is "" if the template does not render calls.
        """
        with_calls = self.probe(conversation_with(calls, call_id), WITH_A_TOOL)
        with_content = self.probe([QUESTION, _ANSWER], WITH_A_TOOL)
        # The calls start at the character offset where the two renderings first differ.
        start = shared_prefix_characters(with_calls, with_content)

        # That offset may be too late if a call's marks replace the lead. For example, the mark
        # <|channel|>commentary and the lead <|channel|>final differ only after their first tag. In
        # that case the calls start where the lead does.
        content_start = with_content.find(CONTENT)
        if start < content_start:
            lead_start = content_start - len(self.marks.lead)
            start = min(start, lead_start)

        turn = with_calls[start:]
        shows_arguments = all(key in turn for key in calls[0].arguments)
        return turn if shows_arguments else ""

    @cached_property
    def _control_tokens(self) -> dict[int, str]:
        """The text of each token that a user's message must not be able to spell, by its id."""
        if not self._escapes:
            return {}
        conversation = self._probe_prompt([QUESTION, _ANSWER, QUESTION])
        thought_marks = self.marks.thought_opening + self.marks.thought_closing

        control_tokens = {}
        for token_id, token in self._tokenizer.added_tokens_decoder.items():
            # Some tokenizers, such as DeepSeek's, do not flag the tokens that open turns as
            # special. Such tokens are recognized by their opening bracket, which sets them apart
            # from other added tokens, such as words and runs of spaces.
            name = token.content
            is_tag = name.startswith(("<", "["))
            delimits_turns = is_tag and name in conversation and name not in thought_marks
            if token.special or delimits_turns:
                control_tokens[token_id] = name
        return control_tokens

    @cached_property
    def _forbidden_to_users(self) -> ControlTokens:
        return ControlTokens(self._control_tokens.values())

    @cached_property
    def _forbidden_in_answers(self) -> ControlTokens:
        """The control tokens, except for the marks that an answer's own text may hold."""
        tokens = self._control_tokens.items()
        names = [name for token_id, name in tokens if token_id not in self.special_marks]
        return ControlTokens(names)

    def _prepared_message(self, message: Message) -> Message:
        """Convert a message to the form that the template reads, and escape its control tokens."""
        if message["role"] == "assistant":
            answer = self._with_thought_in_its_field(message)
            return self._forbidden_in_answers.escaped(self._converted(answer))
        return self._forbidden_to_users.escaped(self._converted(message))

    def _escaped_variables(self, variables: Variables | None) -> Variables:
        """Escape the control tokens in the variables whose text a template puts in the prompt."""
        escaped = dict(variables or {})
        for name in ("tools", "documents"):
            if name in escaped:
                escaped[name] = self._forbidden_to_users.escaped(escaped[name])
        return escaped

    def _with_thought_in_its_field(self, answer: Message) -> Message:
        """Move an answer's thought to the field that the template reads it from.

        Data sets and clients often leave the thought inside the content. Some templates would show
        it there as content, and others refuse its marks.
        """
        marks = self.marks
        if not marks.thought_field:
            return answer
        if thought := answer.get("reasoning_content"):
            return answer | {marks.thought_field: thought}

        # If the text closes a thought without opening one, the prompt opened it. The parser must
        # then see the prompt's ending, `marks.given`. Any other text is parsed with no prompt,
        # because it either opens its thought itself or was stored without a thought.
        text = text_of(answer)
        opening = marks.thought_opening.strip()
        opens_thought = bool(opening) and text.lstrip().startswith(opening)
        closing_tag = first_piece(marks.thought_closing)
        closes_thought = closing_tag in text
        prompt = marks.given if closes_thought and not opens_thought else ""

        parts = self.response_format.message_reader(prompt).finish(text)
        has_no_marks = parts.content == text
        # If the answer is all thought, moving the thought would leave no content, so it stays. The
        # exception is a thought marked by special tokens, which a template may refuse in content.
        is_thought_in_ordinary_tokens = not parts.content and not self.special_marks
        if has_no_marks or is_thought_in_ordinary_tokens:
            return answer
        if parts.thought:
            answer = answer | {marks.thought_field: parts.thought}
        return answer | {"content": parts.content}


def _guess_thought_opening(closing: str, marks: Marks) -> str:
    """Guess the mark that opens a thought, when only the `closing` mark is known."""
    prompt_after_header = marks.given
    prompt_opens_thought = prompt_after_header.strip() and closing not in prompt_after_header
    if prompt_opens_thought:
        return prompt_after_header
    if "/" in closing:  # For example, </think> gives <think>.
        return closing.replace("/", "")
    # The template may write an empty thought, in the prompt or in the lead. The opening mark is
    # then the text before the closing mark.
    before_closing, _, _ = (prompt_after_header + marks.lead).partition(closing)
    return before_closing
