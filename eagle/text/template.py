"""A chat template, and what rendering a few probes shows about how it marks thoughts and calls."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from eagle.conversations.script import Message, text_of
from eagle.text.control_tokens import ControlTokens
from eagle.text.derived_calls import CALL_ID, FIRST_CALL
from eagle.text.formats import ResponseFormat
from eagle.text.pieces import first_piece, pieces_of, shared_pieces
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

_THOUGHT = "\ue001"  # Like `CONTENT`, it is a placeholder that no template contains.
# A special token with such a name is a mark, even if no probe shows it.
_NAME_OF_A_MARK = re.compile(r"think|thought|reason|tool.?call", re.IGNORECASE)
_OPENING_PIECES = 3  # This many pieces identify the end of a prompt, as in <|open|>think<|sep|>.
_LITERAL = re.compile(r"""(?<=(['"]))[^'"\s]{2,40}(?=\1)""")


@dataclass(frozen=True)
class Marks:
    """The text around the last answer of a conversation. The examples are from Qwen3's template."""

    given: str  # A prompt adds this after the turn's header: <think></think> if thinking is off.
    lead: str  # An answer without a thought has this between that header and its content.
    closing: str  # It ends the turn: <|im_end|>.
    thought_field: str | None = None  # The key of a message that the template reads a thought from.
    thought_opening: str = ""  # <think>
    thought_closing: str = ""  # </think>

    @property
    def prompt_opens_thought(self) -> bool:
        opening, closing = self.thought_opening.strip(), self.thought_closing.strip()
        return bool(opening) and opening in self.given and closing not in self.given


class Template(Renderer):
    def __init__(self, tokenizer: Any, name: str, *, escapes: bool = True) -> None:
        """Without `escapes`, a message's text may become control tokens."""
        super().__init__(tokenizer, name)
        self._escapes = escapes

    def prompt(self, messages: Sequence[Message], variables: Variables | None = None) -> str:
        """Return the text that prompts the assistant's next answer."""
        return self._apply(*self._prepared(messages, variables), prompts=True)

    def render(self, messages: Sequence[Message], variables: Variables | None = None) -> str:
        return self._apply(*self._prepared(messages, variables))

    @cached_property
    def marks(self) -> Marks:
        """A template that cannot render the probes has no marks."""
        return self.marks_with({})

    def marks_with(self, variables: Variables) -> Marks:
        """A variable such as `enable_thinking` may change the marks."""

        def turn(*after: Message, **fields: str) -> str:
            answer = {"role": "assistant", "content": CONTENT, **fields}
            return self.probe([QUESTION, answer, *after], variables)

        prompt = self.probe([QUESTION], variables, prompts=True)
        plain = turn()
        if CONTENT not in plain:
            return Marks("", "", "")
        # The turn starts where the prompt, the last answer and an earlier answer begin to differ.
        start = min(shared_pieces(prompt, text or plain) for text in (plain, turn(QUESTION)))
        lead, _, closing = plain[start:].partition(CONTENT)
        marks = Marks(prompt[start:], lead, closing)
        for name in THOUGHT_FIELDS:
            opening, found, rest = turn(**{name: _THOUGHT})[start:].partition(_THOUGHT)
            if found and CONTENT in rest:
                return Marks(prompt[start:], lead, closing, name, opening, rest.split(CONTENT)[0])
        # Other templates know a thought only by the text at which they cut it from an answer.
        literals = (match[0] for match in _LITERAL.finditer(str(self._tokenizer.chat_template)))
        # A longer literal may hold the mark, as <|Assistant|></think> does, so short ones go first.
        for literal in sorted(dict.fromkeys(literals), key=len):
            earlier = turn(QUESTION, content=_THOUGHT + literal + CONTENT)
            if CONTENT in earlier and _THOUGHT not in earlier:
                opening = _opening_for(literal, marks)
                return replace(marks, thought_opening=opening, thought_closing=literal)
        return marks

    @cached_property
    def response_format(self) -> ResponseFormat:
        """How the model marks the thought and the calls in its answers."""
        source = str(self._tokenizer.chat_template or "")
        vocabulary = " ".join(self.added_tokens.values())
        thoughts = (
            ResponseFormat.known(source)
            or self._format_of_shown_thoughts()
            or ResponseFormat.known(vocabulary)
            or ResponseFormat.with_marks(lead=self.marks.lead, turn_closing=self.marks.closing)
        )
        # The template's own closing also has the whitespace that the model is used to.
        closing = self.marks.thought_closing or thoughts.thought_closing
        if shipped := getattr(self._tokenizer, "response_template", None):
            return ResponseFormat.shipped(shipped, closing, self.name)
        return replace(thoughts, thought_closing=closing).with_calls(source, self._written_calls)

    def _format_of_shown_thoughts(self) -> ResponseFormat | None:
        marks = self.marks
        if not marks.thought_closing.strip():
            return None
        return ResponseFormat.with_marks(
            marks.thought_opening.strip() or self._opening_in_the_header(),
            marks.thought_closing,
            lead=marks.lead,
            turn_closing=marks.closing,
        )

    def _opening_in_the_header(self) -> str:
        """If every turn opens a thought, the probes take that mark for the end of the header."""
        closing_tag = first_piece(self.marks.thought_closing)
        if "/" in closing_tag:
            return closing_tag.replace("/", "")
        prompt = self.probe([QUESTION], prompts=True)
        return "".join(pieces_of(prompt.rstrip())[-_OPENING_PIECES:])

    def content_opening(self, prompt: str) -> str:
        """Return the text that takes an answer from the end of `prompt` to its content."""
        if self.response_format.ends_in_thought(prompt):
            return self.response_format.thought_closing
        lead = self.marks.lead
        if not lead.strip() or prompt.rstrip().endswith(pieces_of(lead.strip())[-1]):
            return ""
        return "" if self.response_format.ends_in_thought(prompt + lead) else lead

    @cached_property
    def added_tokens(self) -> dict[int, str]:
        """The text of each token that the tokenizer never splits, by its id."""
        added = self._tokenizer.added_tokens_decoder
        return {number: token.content for number, token in added.items()}

    @cached_property
    def special_marks(self) -> frozenset[int]:
        """Return the special tokens that mark thoughts and calls inside an answer."""
        marks = self.marks
        calls = self._written_calls([FIRST_CALL], CALL_ID) if marks.closing else ""
        shown = marks.lead + marks.thought_opening + marks.thought_closing + calls
        tags = self.response_format.tags - set(pieces_of(marks.closing))
        return frozenset(
            number
            for number, token in self._tokenizer.added_tokens_decoder.items()
            if token.special
            and (
                token.content in shown
                or token.content in tags
                or _NAME_OF_A_MARK.search(token.content)
            )
        )

    def _written_calls(self, calls: Sequence[Call], call_id: str) -> str:
        """Return what a model writes, after any thought, to make `calls`. It has no end token."""
        text = self.turn_with_calls(calls, call_id)
        if text.endswith(self.marks.closing):
            return text.removesuffix(self.marks.closing)
        return text.rstrip().removesuffix("".join(pieces_of(text.rstrip())[-1:]))

    def turn_with_calls(self, calls: Sequence[Call], call_id: str) -> str:
        """Return an answer that makes `calls`, or "" if the template does not render calls."""
        text = self.probe(conversation_with(calls, call_id), WITH_A_TOOL)
        plain = self.probe([QUESTION, {"role": "assistant", "content": CONTENT}], WITH_A_TOOL)
        start = shared_pieces(text, plain)
        if start < (content_start := plain.find(CONTENT)):  # A call's header replaces the lead.
            start = min(start, content_start - len(self.marks.lead))
        turn = text[start:]
        return turn if all(key in turn for key in calls[0].arguments) else ""

    @cached_property
    def _controls(self) -> tuple[ControlTokens, ControlTokens]:
        """Return the tokens that a user may not write, and those that an answer may not."""
        added = self._tokenizer.added_tokens_decoder if self._escapes else {}
        marks, answer = self.marks, {"role": "assistant", "content": CONTENT}
        # Some models, such as DeepSeek's, do not call the tokens that open their turns special.
        turns = self.probe([QUESTION, answer, QUESTION], prompts=True)
        thoughts = marks.thought_opening + marks.thought_closing
        names = {
            number: token.content
            for number, token in added.items()
            if token.special or _opens_turns(token.content, turns, thoughts)
        }
        in_answers = (name for number, name in names.items() if number not in self.special_marks)
        return ControlTokens(names.values()), ControlTokens(in_answers)

    def _prepared(
        self, messages: Sequence[Message], variables: Variables | None
    ) -> tuple[list[Message], Variables]:
        """Put the messages in the form that the template reads, and keep their texts text."""
        of_users, of_answers = self._controls
        prepared = [
            of_answers.escaped(self._in_form(self._with_thought_apart(message)))
            if message["role"] == "assistant"
            else of_users.escaped(self._in_form(message))
            for message in messages
        ]
        given = dict(variables or {})
        texts = {name: given[name] for name in given.keys() & {"tools", "documents"}}
        return prepared, given | of_users.escaped(texts)

    def _with_thought_apart(self, answer: Message) -> Message:
        """Give a template an answer's thought in its own field, even if the content holds it.

        Some templates would show such a thought as content, and others refuse its marks.
        """
        marks = self.marks
        if not marks.thought_field:
            return answer
        if thought := answer.get("reasoning_content"):
            return answer | {marks.thought_field: thought}
        text = text_of(answer)
        # A content that never closes the prompt's thought has had its thought taken out already.
        prompt = marks.given if first_piece(marks.thought_closing) in text else ""
        if text.lstrip().startswith(marks.thought_opening.strip() or CONTENT):
            prompt = ""
        parts = self.response_format.message_reader(prompt).finish(text)
        if parts.content == text or not (parts.content or self.special_marks):
            return answer
        with_thought = {marks.thought_field: parts.thought} if parts.thought else {}
        return answer | with_thought | {"content": parts.content}


def _opening_for(closing: str, marks: Marks) -> str:
    """Return the mark that opens a thought, for a template that shows only its `closing`."""
    if marks.given.strip() and closing not in marks.given:  # The prompt itself opens the thought.
        return marks.given
    if "/" in closing:
        return closing.replace("/", "")
    return (marks.given + marks.lead).partition(closing)[0]


def _opens_turns(token: str, turns: str, thoughts: str) -> bool:
    """A tokenizer may also add runs of spaces or plain words, and those are no control tokens."""
    return token[0] in "<[" and token in turns and token not in thoughts
