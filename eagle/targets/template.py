"""A chat template, and what rendering a few probes shows about how it marks thoughts and calls."""

import inspect
import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from eagle.conversations.script import Message, text_of
from eagle.errors import EagleError, require, some_of
from eagle.targets.control_tokens import ControlTokens, unescaped
from eagle.text.derived_calls import CALL_ID, FIRST_CALL
from eagle.text.formats import ResponseFormat
from eagle.text.pieces import first_piece, pieces_of, shared_pieces
from eagle.text.spans import THOUGHT_FIELDS
from eagle.text.tool_calls import Call

Variables = Mapping[str, Any]  # What a template gets beside the messages, such as `tools`.
CONTENT, _THOUGHT = "\ue000", "\ue001"  # These are placeholders, which no template contains.
_QUESTION = {"role": "user", "content": "Hello"}
_REFUSALS = (TemplateError, TypeError, ValueError, LookupError, AttributeError, RecursionError)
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
        for name in THOUGHT_FIELDS:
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
    def response_format(self) -> ResponseFormat:
        """How the model marks the thought and the calls in its answers."""
        source = str(self._tokenizer.chat_template or "")
        vocabulary = " ".join(self._added_tokens.values())
        thoughts = (
            ResponseFormat.known(source)
            or self._format_of_shown_thoughts()
            or ResponseFormat.known(vocabulary)
            or ResponseFormat.with_marks()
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
        # If every turn opens a thought, the probes take that mark for a part of the turn's header.
        opening = marks.thought_opening.strip() or marks.thought_closing.replace("/", "")
        return ResponseFormat.with_marks(opening, marks.thought_closing, marks.lead)

    def content_opening(self, prompt: str) -> str:
        """Return the text that takes an answer from the end of `prompt` to its content."""
        if self.response_format.ends_in_thought(prompt):
            return self.response_format.thought_closing
        lead = self.marks.lead
        if not lead.strip() or prompt.rstrip().endswith(pieces_of(lead.strip())[-1]):
            return ""
        return lead

    def ends_as_a_prompt(self, text: str) -> bool:
        """Say whether a text ends with the header of an assistant's turn, and any marks."""
        header = self._answer_header
        _, has_header, after_header = text.rpartition(header) if header else ("", "", "")
        tags = self.response_format.tags
        is_mark = [
            piece.isspace() or piece in tags or piece in self.marks.given + self.marks.lead
            for piece in pieces_of(after_header)
        ]
        return bool(has_header) and all(is_mark)

    @cached_property
    def _answer_header(self) -> str:
        """The text between a question and its answer, without the marks that a prompt may add."""
        prompt = self._probe([{"role": "user", "content": CONTENT}], prompts=True)
        return prompt.partition(CONTENT)[2].removesuffix(self.marks.given).strip()

    def turn_end_ids(self, eos_token_ids: Collection[int]) -> frozenset[int]:
        """Return the tokens with which the template ends an answer, if no EOS token does so."""
        answer = {"role": "assistant", "content": CONTENT}
        # A template may end the last answer, an earlier one, and one with calls differently.
        conversation = self._probe([_QUESTION, answer, {"role": "user", "content": _THOUGHT}])
        after_earlier = self._end_tokens_in(conversation.partition(CONTENT)[2].split(_THOUGHT)[0])
        after_last = self._end_tokens_in(self.marks.closing)
        ends = set()
        for tokens in (after_last, after_earlier):
            if tokens and not set(tokens) & set(after_earlier) & set(eos_token_ids):
                ends.add(tokens[0])
        calling = self._turn_with_calls([FIRST_CALL], CALL_ID)
        if after_last and not calling.endswith(self.marks.closing):
            last_tokens = self._end_tokens_in(calling)[-1:]
            ends |= {n for n in last_tokens if calling.rstrip().endswith(self._added_tokens[n])}
        return frozenset(ends) - set(eos_token_ids)

    def _end_tokens_in(self, text: str) -> list[int]:
        """Return a text's tags that are single tokens, except those that occur inside answers."""
        marks = self.marks
        inside = marks.lead + marks.thought_opening + marks.thought_closing
        places = {
            number: text.find(token)
            for number, token in self._added_tokens.items()
            if token[0] in "<[" and token in text and token not in inside
        }
        return sorted(places, key=places.__getitem__)

    @cached_property
    def _added_tokens(self) -> dict[int, str]:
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
            if token.special and (token.content in shown or token.content in tags)
        )

    def _written_calls(self, calls: Sequence[Call], call_id: str) -> str:
        """Return what a model writes, after any thought, to make `calls`. It has no end token."""
        text = self._turn_with_calls(calls, call_id)
        if text.endswith(self.marks.closing):
            return text.removesuffix(self.marks.closing)
        return text.rstrip().removesuffix("".join(pieces_of(text.rstrip())[-1:]))

    def _turn_with_calls(self, calls: Sequence[Call], call_id: str) -> str:
        """The result is empty if the template does not render calls."""
        text = self._probe(self._conversation_with(calls, call_id))
        plain = self._probe([_QUESTION, {"role": "assistant", "content": CONTENT}])
        start = shared_pieces(text, plain)
        if start < (content_start := plain.find(CONTENT)):  # A call's header replaces the lead.
            start = min(start, content_start - len(self.marks.lead))
        turn = text[start:]
        return turn if all(key in turn for key in calls[0].arguments) else ""

    def _conversation_with(self, calls: Sequence[Call], call_id: str) -> list[Message]:
        stored = [{"id": call_id, "type": "function", "function": c._asdict()} for c in calls]
        return [_QUESTION, {"role": "assistant", "content": "", "tool_calls": stored}]

    @cached_property
    def _wants_text_arguments(self) -> bool:
        """Whether it takes a call's arguments only as JSON text, as DeepSeek-V3's does."""
        messages = self._conversation_with([FIRST_CALL], CALL_ID)
        return not self._renders(messages) and self._renders(map(_with_text_arguments, messages))

    def _renders(self, messages: Iterable[Message]) -> bool:
        with suppress(EagleError):
            return bool(self.as_given(list(map(self._with_content_in_form, messages))))
        return False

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
        if message.get("tool_calls") and self._wants_text_arguments:
            message = _with_text_arguments(message)
        return self._with_content_in_form(message)

    def _with_content_in_form(self, message: Message) -> Message:
        message, role, content = dict(message), message["role"], message.get("content")
        if isinstance(content, list) and not self._takes(role, list):
            message["content"] = text_of(message)
        elif isinstance(content, str) and not self._takes(role, str) and self._takes(role, list):
            message["content"] = _as_parts(content)
        return message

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


def _with_text_arguments(message: Message) -> Message:
    calls = []
    for call in message.get("tool_calls", ()):
        arguments = call["function"]["arguments"]
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return message | {"tool_calls": calls} if calls else message


def _opens_turns(token: str, turns: str, thoughts: str) -> bool:
    """A tokenizer may also add runs of spaces or plain words, and those are no control tokens."""
    return token[0] in "<[" and token in turns and token not in thoughts


def _as_parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}]
