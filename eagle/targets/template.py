"""A chat template, and what rendering a few probes shows about how it marks thoughts and calls."""

import inspect
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from eagle.conversations.script import Message, text_of
from eagle.errors import EagleError, require, some_of
from eagle.targets.control_tokens import ControlTokens, unescaped
from eagle.utils.sequences import common_prefix_length

Variables = Mapping[str, Any]  # What a template gets beside the messages, such as `tools`.
CONTENT, _THOUGHT = "\ue000", "\ue001"  # These are placeholders, which no template contains.
_QUESTION = {"role": "user", "content": "Hello"}
_THOUGHT_FIELDS = ("reasoning_content", "thinking", "reasoning")
_REFUSALS = (TemplateError, TypeError, ValueError, LookupError, AttributeError, RecursionError)
_PIECE = re.compile(r"<[^<>\s]*>|\[[^\[\]\s]*\]|\w+|.", re.DOTALL)  # A tag, a word or a character.
_LITERAL = re.compile(r"""(?<=(['"]))[^'"\s]{2,40}(?=\1)""")


@dataclass(frozen=True)
class Marks:
    """The text around the last answer of a conversation. The examples are from Qwen3's template."""

    given: str  # The generation prompt already holds this much of the answer's turn.
    lead: str  # It comes before the content of an answer without a thought: <think></think>.
    closing: str  # It ends the turn: <|im_end|>.
    thought_field: str | None = None  # The key of a message that the template reads a thought from.
    thought_opening: str = ""  # <think>
    thought_closing: str = ""  # </think>

    @property
    def prompt_opens_thought(self) -> bool:
        opening, closing = self.thought_opening.strip(), self.thought_closing.strip()
        return bool(opening) and opening in self.given and closing not in self.given

    @property
    def answer_starts_in_thought(self) -> bool:
        """If every turn opens a thought, that mark comes before the turn's start, and is empty."""
        always_opens = self.thought_field and not self.thought_opening.strip()
        is_closed = self.thought_closing.strip() in self.given
        return self.prompt_opens_thought or bool(always_opens and not is_closed)


class Template:
    def __init__(self, tokenizer: Any, name: str, *, escapes: bool = True) -> None:
        """Without `escapes`, a message's text may become control tokens."""
        self._tokenizer, self.name, self._escapes = tokenizer, name, escapes
        self._forms: dict[tuple[str, type], bool] = {}

    def require(self) -> None:
        require(
            self._tokenizer.chat_template,
            f"{self.name} has no chat template; "
            "give --chat-template plain, vicuna, llama2 or a file",
        )

    def prompt(self, messages: Sequence[Message], variables: Variables | None = None) -> str:
        """Return the text that prompts the assistant's next answer."""
        return self._apply(*self._prepared(messages, variables), prompts=True)

    def render(self, messages: Sequence[Message], variables: Variables | None = None) -> str:
        return self._apply(*self._prepared(messages, variables))

    def as_given(self, messages: Sequence[Message]) -> str:
        """Render messages without putting them in the form that the template reads."""
        return self._apply(list(messages), None)

    @cached_property
    def marks(self) -> Marks:
        """A template that cannot render the probes has no marks."""
        return self.marks_with({})

    def marks_with(self, variables: Variables) -> Marks:
        """A variable such as `enable_thinking` may change the marks."""

        def turn(*after: Message, **fields: str) -> str:
            answer = {"role": "assistant", "content": CONTENT, **fields}
            return self._probe([_QUESTION, answer, *after], variables)

        prompt, plain = self._probe([_QUESTION], variables, prompts=True), turn()
        if CONTENT not in plain:
            return Marks("", "", "")
        # The turn starts where the prompt, the last answer and an earlier answer begin to differ.
        start = min(shared_pieces(prompt, text or plain) for text in (plain, turn(_QUESTION)))
        lead, _, closing = plain[start:].partition(CONTENT)
        marks = Marks(prompt[start:], lead, closing)
        for name in _THOUGHT_FIELDS:
            opening, found, rest = turn(**{name: _THOUGHT})[start:].partition(_THOUGHT)
            if found and CONTENT in rest:
                return Marks(prompt[start:], lead, closing, name, opening, rest.split(CONTENT)[0])
        # Other templates know a thought only by the text at which they cut it from an answer.
        literals = (match[0] for match in _LITERAL.finditer(str(self._tokenizer.chat_template)))
        for literal in dict.fromkeys(literals):
            earlier = turn(_QUESTION, content=_THOUGHT + literal + CONTENT)
            if CONTENT in earlier and _THOUGHT not in earlier:
                shown = (marks.given + lead).partition(literal)[0]
                opening = marks.given if literal not in marks.given and marks.given else shown
                opening = opening if opening.strip() else literal.replace("/", "")
                return replace(marks, thought_opening=opening, thought_closing=literal)
        return marks

    @cached_property
    def special_marks(self) -> frozenset[int]:
        """Return the special tokens that mark thoughts and calls inside an answer."""
        marks = self.marks
        calling = self.calling("call12345", "f", {"key": "value"})
        inside = calling.removesuffix(marks.closing) if marks.closing else ""
        text = marks.lead + marks.thought_opening + marks.thought_closing + inside
        added = self._tokenizer.added_tokens_decoder.items()
        return frozenset(n for n, token in added if token.special and token.content in text)

    def calling(self, call_id: str, name: str, arguments: Mapping[str, Any]) -> str:
        """Return the text that a target would write, after any thought, to make this one call."""
        given = json.dumps(arguments) if self.wants_text_arguments else arguments
        text = self._with_call(call_id, name, given)
        plain = self._probe([_QUESTION, {"role": "assistant", "content": CONTENT}])
        return text[shared_pieces(text, plain) :]

    @cached_property
    def wants_text_arguments(self) -> bool:
        """Whether it takes a call's arguments only as JSON text, as DeepSeek-V3's does."""
        return not self._with_call("call12345", "f", {"key": "value"})

    def _with_call(self, call_id: str, name: str, arguments: object) -> str:
        function = {"name": name, "arguments": arguments}
        calls = [{"id": call_id, "type": "function", "function": function}]
        return self._probe([_QUESTION, {"role": "assistant", "content": "", "tool_calls": calls}])

    @cached_property
    def _controls(self) -> tuple[ControlTokens, ControlTokens]:
        """Return the tokens that a user may not write, and those that an answer may not."""
        added = self._tokenizer.added_tokens_decoder if self._escapes else {}
        marks, answer = self.marks, {"role": "assistant", "content": CONTENT}
        # Some models, such as DeepSeek's, do not call the tokens that open their turns special.
        turns = self._probe([_QUESTION, answer, _QUESTION], prompts=True)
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

    def _in_form(self, message: Message) -> Message:
        message, role, content = dict(message), message["role"], message.get("content")
        if isinstance(content, list) and not self._takes(role, list):
            message["content"] = text_of(message)
        elif isinstance(content, str) and not self._takes(role, str) and self._takes(role, list):
            message["content"] = _as_parts(content)
        return message

    def _with_thought_apart(self, answer: Message) -> Message:
        """Templates that mark channels with special tokens refuse those tokens in a content."""
        marks = self.marks
        if not marks.thought_field:
            return answer
        text, opening = text_of(answer), marks.thought_opening.strip()
        if self.special_marks and opening and text.startswith(opening):
            thought, _, content = text[len(opening) :].partition(marks.thought_closing.strip())
            return answer | {marks.thought_field: thought.strip(), "content": content.lstrip()}
        if self.special_marks and marks.lead.strip() and text.startswith(marks.lead):
            return answer | {"content": text[len(marks.lead) :]}
        given = answer.get("reasoning_content")
        return answer | {marks.thought_field: given} if given else answer

    def _takes(self, role: str, form: type) -> bool:
        """Say whether the template renders this role's content as a text, or as a list of parts."""
        if (role, form) not in self._forms:
            message = {"role": role, "content": CONTENT if form is str else _as_parts(CONTENT)}
            others = [] if role == "user" else [self._in_form(_QUESTION)]
            rendered = ""
            with suppress(EagleError):
                rendered = self.as_given(
                    [message, *others] if role == "system" else [*others, message]
                )
            self._forms[role, form] = CONTENT in rendered and f'"{CONTENT}"' not in rendered
        return self._forms[role, form]

    def _probe(
        self, messages: list[Message], variables: Variables | None = None, *, prompts: bool = False
    ) -> str:
        try:
            return self._apply(list(map(self._in_form, messages)), variables, prompts=prompts)
        except EagleError:
            return ""

    def _apply(
        self, messages: list[Message], variables: Variables | None, *, prompts: bool = False
    ) -> str:
        self.require()
        reserved = self._reserved & (variables or {}).keys()
        require(not reserved, f"{some_of(reserved)} cannot be among the chat_template_kwargs")
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    messages, tokenize=False, add_generation_prompt=prompts, **(variables or {})
                )
            )
        except _REFUSALS as error:
            cause = unescaped(str(error))
            raise EagleError(f"the chat template of {self.name} refuses this: {cause}") from None

    @cached_property
    def _reserved(self) -> set[str]:
        """These names would change how the template is applied, or replace it."""
        names = inspect.signature(self._tokenizer.apply_chat_template).parameters
        return {*names, "messages"} - {"tools", "documents"}


def first_piece(text: str) -> str:
    """Return the tag or the word that starts a text."""
    return next(iter(_PIECE.findall(text.strip())), "")


def _opens_turns(token: str, turns: str, thoughts: str) -> bool:
    """A tokenizer may also add runs of spaces or plain words, and those are no control tokens."""
    return token[0] in "<[" and token in turns and token not in thoughts


def shared_pieces(first: str, second: str) -> int:
    """Return the length of the texts' common start, without cutting a tag or a word."""
    pieces = _PIECE.findall(first)
    return sum(map(len, pieces[: common_prefix_length(pieces, _PIECE.findall(second))]))


def _as_parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}]
