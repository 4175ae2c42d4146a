"""Apply a chat template to messages, after converting them to the form that the template reads.

Templates disagree on whether a message's content is a text or a list of parts, and on whether a
tool call's arguments are a dictionary or JSON text. `Renderer` finds out which forms a template
reads by rendering probes: short made-up conversations with a placeholder for the text.
"""

import inspect
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from eagle.conversations.script import Message, text_of
from eagle.errors import EagleError, require, some_of
from eagle.text.control_tokens import unescaped
from eagle.text.derived_calls import CALL_ID, FIRST_CALL
from eagle.text.tool_calls import Call

Variables = Mapping[str, Any]  # A template gets variables, such as `tools`, besides the messages.

# A probe has this placeholder as a message's content. The character is from Unicode's private use
# area, so no template contains it.
CONTENT = "\ue000"
QUESTION = {"role": "user", "content": "Hello"}
_PROBE_TOOL = {
    "name": "zqtool",
    "description": "It does nothing.",
    "parameters": {"type": "object", "properties": {}, "required": []},
}
# These variables offer the template one dummy tool. Some probes need that, because a tokenizer may
# have a separate template for tools, and a template may refuse to render without a tool.
WITH_A_TOOL = {"tools": [{"type": "function", "function": _PROBE_TOOL}]}
# A template is a program, and may raise any of these errors for messages that it does not expect.
_REFUSALS = (TemplateError, TypeError, ValueError, LookupError, AttributeError, RecursionError)


class Renderer:
    """Applies a tokenizer's chat template. Error messages call the model `name`."""

    def __init__(self, tokenizer: Any, name: str) -> None:
        self.name = name
        self._tokenizer = tokenizer
        self._accepted_content_types: dict[tuple[str, type], bool] = {}

    def require(self) -> None:
        """Raise an error if the tokenizer has no chat template."""
        require(
            self._tokenizer.chat_template,
            f"{self.name} has no chat template; "
            "give --chat-template plain, vicuna, llama2 or a file",
        )

    def as_given(self, messages: Sequence[Message]) -> str:
        """Render messages as they are, without converting or escaping them."""
        return self._apply(list(messages), variables=None)

    def probe(
        self, messages: list[Message], variables: Variables | None = None, *, prompts: bool = False
    ) -> str:
        """Render a test conversation. Return "" if the template refuses it.

        If the first attempt fails, a second one offers the template a dummy tool. With `prompts`,
        the result ends with the prompt for an assistant's answer.
        """
        converted = [self._converted(message) for message in messages]
        for tool_variables in ({}, WITH_A_TOOL):
            all_variables = {**tool_variables, **(variables or {})}
            with suppress(EagleError):
                return self._apply(converted, all_variables, prompts=prompts)
        return ""

    @property
    def shows_images(self) -> bool:
        """Whether the template writes something in the place of a user's image."""
        text_parts = _as_parts(CONTENT)
        with_image = self.probe([{"role": "user", "content": [{"type": "image"}, *text_parts]}])
        without_image = self.probe([{"role": "user", "content": text_parts}])
        return bool(with_image) and with_image != without_image

    def _converted(self, message: Message) -> Message:
        """Return a message whose calls and content are in the form that the template reads."""
        if message.get("tool_calls") and self._needs_text_arguments:
            message = _with_text_arguments(message)
        return self._with_converted_content(message)

    def _with_converted_content(self, message: Message) -> Message:
        role = message["role"]
        content = message.get("content")
        if isinstance(content, list) and not self._accepts(role, list):
            return {**message, "content": text_of(message)}
        if isinstance(content, str) and not self._accepts(role, str) and self._accepts(role, list):
            return {**message, "content": _as_parts(content)}
        return dict(message)

    @cached_property
    def _needs_text_arguments(self) -> bool:
        """Whether the template takes arguments only as JSON text, as DeepSeek-V3's does."""
        with_dict_arguments = conversation_with([FIRST_CALL], CALL_ID)
        if self._can_render_calls(with_dict_arguments):
            return False
        with_text_arguments = [_with_text_arguments(message) for message in with_dict_arguments]
        return self._can_render_calls(with_text_arguments)

    def _can_render_calls(self, messages: list[Message]) -> bool:
        try:
            converted = [self._with_converted_content(message) for message in messages]
            return bool(self._apply(converted, WITH_A_TOOL))
        except EagleError:
            return False

    def _accepts(self, role: str, content_type: type) -> bool:
        """Say whether the template accepts content of `content_type`, str or list, from `role`."""
        key = (role, content_type)
        if key not in self._accepted_content_types:
            self._accepted_content_types[key] = self._probe_content_type(role, content_type)
        return self._accepted_content_types[key]

    def _probe_content_type(self, role: str, content_type: type) -> bool:
        content = CONTENT if content_type is str else _as_parts(CONTENT)
        message = {"role": role, "content": content}
        if role == "user":
            messages = [message]
        elif role == "system":
            messages = [message, self._converted(QUESTION)]
        else:
            messages = [self._converted(QUESTION), message]

        try:
            rendered = self.as_given(messages)
        except EagleError:
            return False
        # A template that does not understand the content may dump it as JSON, which quotes it.
        return CONTENT in rendered and f'"{CONTENT}"' not in rendered

    def _apply(
        self, messages: list[Message], variables: Variables | None, *, prompts: bool = False
    ) -> str:
        """Run the template on messages that are already converted.

        With `prompts`, the result ends with the prompt for an assistant's answer.
        """
        self.require()  # This fails if the tokenizer has no chat template.
        variables = variables or {}
        reserved = self._reserved_names & variables.keys()
        require(not reserved, f"{some_of(reserved)} cannot be among the chat_template_kwargs")

        try:
            rendered = self._tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=prompts, **variables
            )
        except _REFUSALS as error:
            cause = unescaped(str(error))
            raise EagleError(f"the chat template of {self.name} refuses this: {cause}") from None
        return str(rendered)

    @cached_property
    def _reserved_names(self) -> set[str]:
        """The names that a template's variables may not have.

        Variables are passed to `apply_chat_template` as keywords. One that had the name of a real
        parameter, such as `chat_template` or `tokenize`, would change what that method does. The
        parameters `tools` and `documents` are allowed, because they are meant for the template.
        """
        parameters = inspect.signature(self._tokenizer.apply_chat_template).parameters
        return {*parameters, "messages"} - {"tools", "documents"}


def conversation_with(calls: Sequence[Call], call_id: str) -> list[Message]:
    """Return a test conversation in which the assistant makes the tool calls `calls`."""
    tool_calls = [{"id": call_id, "type": "function", "function": call._asdict()} for call in calls]
    return [QUESTION, {"role": "assistant", "content": "", "tool_calls": tool_calls}]


def _with_text_arguments(message: Message) -> Message:
    """Return a message in which the arguments of every call are JSON text."""
    if not message.get("tool_calls"):
        return message

    calls = []
    for call in message["tool_calls"]:
        arguments = call["function"]["arguments"]
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        function = call["function"] | {"arguments": arguments}
        calls.append(call | {"function": function})
    return message | {"tool_calls": calls}


def _as_parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}]
