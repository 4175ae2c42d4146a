"""Apply a chat template to messages, in the form that this template reads.

Templates disagree on whether a content is a text or a list of parts, and on whether a call's
arguments are a dictionary or JSON text. `Renderer` finds that out by rendering probes: short
conversations of its own, with a placeholder for the text.
"""

import inspect
import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from eagle.conversations.script import Message, text_of
from eagle.errors import EagleError, require, some_of
from eagle.text.control_tokens import unescaped
from eagle.text.derived_calls import CALL_ID, FIRST_CALL
from eagle.text.tool_calls import Call

Variables = Mapping[str, Any]  # What a template gets beside the messages, such as `tools`.
CONTENT = "\ue000"  # It is a placeholder, which no template contains.
QUESTION = {"role": "user", "content": "Hello"}
_PARAMETERS = {"type": "object", "properties": {}, "required": []}
_FUNCTION = {"name": "zqtool", "description": "It does nothing.", "parameters": _PARAMETERS}
# Some tokenizers have another template for tools, and some templates insist on having tools.
WITH_A_TOOL = {"tools": [{"type": "function", "function": _FUNCTION}]}
_REFUSALS = (TemplateError, TypeError, ValueError, LookupError, AttributeError, RecursionError)


class Renderer:
    def __init__(self, tokenizer: Any, name: str) -> None:
        self.name = name
        self._tokenizer = tokenizer
        self._forms: dict[tuple[str, type], bool] = {}

    def require(self) -> None:
        require(
            self._tokenizer.chat_template,
            f"{self.name} has no chat template; "
            "give --chat-template plain, vicuna, llama2 or a file",
        )

    def as_given(self, messages: Sequence[Message]) -> str:
        """Render messages without putting them in the form that the template reads."""
        return self._apply(list(messages), None)

    def _in_form(self, message: Message) -> Message:
        if message.get("tool_calls") and self._wants_text_arguments:
            message = _with_text_arguments(message)
        return self._with_content_in_form(message)

    def _with_content_in_form(self, message: Message) -> Message:
        message = dict(message)
        role = message["role"]
        content = message.get("content")
        if isinstance(content, list) and not self._takes(role, list):
            message["content"] = text_of(message)
        elif isinstance(content, str) and not self._takes(role, str) and self._takes(role, list):
            message["content"] = _as_parts(content)
        return message

    @cached_property
    def _wants_text_arguments(self) -> bool:
        """Whether it takes a call's arguments only as JSON text, as DeepSeek-V3's does."""
        messages = conversation_with([FIRST_CALL], CALL_ID)
        return not self._renders(messages) and self._renders(map(_with_text_arguments, messages))

    def _renders(self, messages: Iterable[Message]) -> bool:
        with suppress(EagleError):
            return bool(self._apply(list(map(self._with_content_in_form, messages)), WITH_A_TOOL))
        return False

    def _takes(self, role: str, form: type) -> bool:
        """Say whether the template renders this role's content as a text, or as a list of parts."""
        if (role, form) not in self._forms:
            message = {"role": role, "content": CONTENT if form is str else _as_parts(CONTENT)}
            others = [] if role == "user" else [self._in_form(QUESTION)]
            rendered = ""
            with suppress(EagleError):
                rendered = self.as_given(
                    [message, *others] if role == "system" else [*others, message]
                )
            self._forms[role, form] = CONTENT in rendered and f'"{CONTENT}"' not in rendered
        return self._forms[role, form]

    def probe(
        self, messages: list[Message], variables: Variables | None = None, *, prompts: bool = False
    ) -> str:
        """Render a conversation of our own making. The result is "" if the template refuses it."""
        messages = list(map(self._in_form, messages))
        for tools in ({}, WITH_A_TOOL):
            with suppress(EagleError):
                return self._apply(messages, {**tools, **(variables or {})}, prompts=prompts)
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


def _as_parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}]


def conversation_with(calls: Sequence[Call], call_id: str) -> list[Message]:
    """Return a probe whose answer makes `calls`."""
    stored = [{"id": call_id, "type": "function", "function": call._asdict()} for call in calls]
    return [QUESTION, {"role": "assistant", "content": "", "tool_calls": stored}]
