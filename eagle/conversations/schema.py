"""A conversation or a prompt, in the form of OpenAI, ShareGPT, MT-bench or SpecForge."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    Field,
    StrictInt,
    field_validator,
    model_validator,
)

from eagle.conversations.audio import AUDIO
from eagle.conversations.script import Message, Script
from eagle.utils.records import from_text

DISTILLED_FORMAT_VERSION = 2
MESSAGE_KEYS = ("messages", "conversations", "conversation")
PROMPT_KEYS = ("turns", "prompt")
_ROLES = {"human": "user", "developer": "system"}
_ROLES |= dict.fromkeys(["gpt", "chatgpt", "bing", "bard", "model", "function_call"], "assistant")
_ROLES |= dict.fromkeys(["function", "function_response", "observation", "ipython"], "tool")


def is_recording(record: Any) -> bool:
    """Say whether a record has `audio` in place of a prompt or of messages."""
    has_audio = isinstance(record, dict) and isinstance(record.get(AUDIO), str)
    return has_audio and not any(record.get(key) for key in (*MESSAGE_KEYS, *PROMPT_KEYS))


def _standard_role(role: object) -> object:
    if not isinstance(role, str):
        return role
    return _ROLES.get(name := role.strip().lower(), name)


def _decoded(value: Any) -> Any:
    """Tools and arguments are often stored as JSON text. Templates expect the objects."""
    if isinstance(value, str):
        with suppress(json.JSONDecodeError):
            return from_text(value) if value else None
    return value or None


def _standard_call(call: Any) -> Any:
    function = call.get("function") or call if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError("a tool call has no name")
    named = {"name": function["name"], "arguments": _decoded(function.get("arguments")) or {}}
    return {"type": "function", "function": named} | ({"id": call["id"]} if call.get("id") else {})


class _Fields(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _standardized(cls, fields: Any) -> Any:
        """Drop the nulls that a table puts in the columns that a row does not use."""
        fields = cls._expanded(fields)
        if not isinstance(fields, dict):
            raise ValueError("not a JSON object")
        return {key: value for key, value in fields.items() if value is not None}

    @classmethod
    def _expanded(cls, fields: Any) -> Any:
        """Rewrite a short or an older form of the record."""
        return fields


class StoredMessage(_Fields):
    role: Annotated[
        Literal["system", "user", "assistant", "tool"], BeforeValidator(_standard_role)
    ] = Field(validation_alias=AliasChoices("role", "from"))
    content: str | list[dict[str, str]] | None = Field(
        None, validation_alias=AliasChoices("content", "value")
    )
    reasoning_content: str | None = Field(
        None, validation_alias=AliasChoices("reasoning_content", "reasoning", "thinking")
    )
    tool_calls: Annotated[
        list[Annotated[dict[str, Any], BeforeValidator(_standard_call)]] | None,
        BeforeValidator(_decoded),
    ] = None
    tool_call_id: Any = None
    name: Any = None

    @classmethod
    def _expanded(cls, fields: Any) -> Any:
        """ShareGPT gives calls a role of their own, and OpenAI once had a field for one call."""
        if not isinstance(fields, dict):
            return fields
        if fields.get("from", fields.get("role")) == "function_call":
            calls = _decoded(fields.get("value", fields.get("content")))
            return {"role": "assistant", "tool_calls": calls if type(calls) is list else [calls]}
        call = fields.get("function_call")
        return fields | {"tool_calls": [_decoded(call)]} if call else fields

    @field_validator("content", mode="before")
    @classmethod
    def _text_parts(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        if not all(isinstance(part, dict) and type(part.get("text")) is str for part in content):
            raise ValueError("a part is not text")
        return [{"type": "text", "text": part["text"]} for part in content]

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if self.content is None and not (self.tool_calls or self.reasoning_content):
            raise ValueError("it has no content")
        return self

    def standard(self) -> Message:
        given = {name: value for name, value in vars(self).items() if value}
        return {"role": self.role, "content": "", **given}


class Decoded(BaseModel):
    """The tokens of one answer, as `eagle distill` decoded them."""

    token_ids: list[Annotated[StrictInt, Field(ge=0, lt=2**31)]] = Field(min_length=1)
    stop_reason: str
    # These are the decoder's first tokens. Only an encoder-decoder target stores them.
    prompt_ids: list[Annotated[StrictInt, Field(ge=0, lt=2**31)]] | None = None


class Conversation(_Fields):
    stored: list[StoredMessage] = Field([], validation_alias=AliasChoices(*MESSAGE_KEYS))
    asked: list[str] = Field([], validation_alias=AliasChoices(*PROMPT_KEYS))
    system: Any = Field(None, validation_alias=AliasChoices("system", "system_prompt"))
    tools: Annotated[list[dict[str, Any]] | None, BeforeValidator(_decoded)] = None
    chat_template_kwargs: dict[str, Any] = {}
    text: Any = None  # This text is already in a chat template.
    decoded: list[Decoded] = []

    @classmethod
    def _expanded(cls, fields: Any) -> Any:
        """A record may be a bare prompt. With messages, `prompt` and `turns` mean other things."""
        if not isinstance(fields, dict):
            return {"turns": fields} if isinstance(fields, str) else fields
        version = fields.get("format_version") if "made_with" in fields else None
        if type(version) is int and version > DISTILLED_FORMAT_VERSION:
            raise ValueError(f"this version cannot read format {version}; upgrade eagle-tree")
        fields = {key: value for key, value in fields.items() if key != "decoded" or version}
        if is_recording(fields):  # The file's name stands for the question's text.
            variables = {AUDIO: fields[AUDIO]}
            return fields | {"turns": Path(fields[AUDIO]).name, "chat_template_kwargs": variables}
        prompt = fields.get("prompt")
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], dict):
            fields = {"messages": prompt} | fields
        if not any(fields.get(key) for key in MESSAGE_KEYS):
            return fields
        return {key: value for key, value in fields.items() if key not in PROMPT_KEYS}

    @field_validator("asked", mode="before")
    @classmethod
    def _from_one_turn(cls, turns: Any) -> Any:
        return [turns] if isinstance(turns, str) else turns

    @field_validator("asked")
    @classmethod
    def _none_is_blank(cls, turns: list[str]) -> list[str]:
        if not all(turn.strip() for turn in turns):
            raise ValueError("a turn is blank")
        return turns

    @property
    def kept(self) -> list[StoredMessage]:
        """A piece of a long ShareGPT chat may start with an answer. That answer is dropped."""
        stored = self.stored or list(
            map(StoredMessage.model_validate, Script.of(self.asked).messages)
        )
        roles = [message.role for message in stored]
        first = roles.index("user") if "user" in roles else len(roles)
        return [each for n, each in enumerate(stored) if n >= first or each.role == "system"]

    @property
    def messages(self) -> list[Message]:
        messages = [message.standard() for message in self.kept]
        has_system = isinstance(self.system, str) and self.system.strip()
        if has_system and messages and messages[0]["role"] != "system":
            return [{"role": "system", "content": self.system}, *messages]
        return messages

    @property
    def variables(self) -> dict[str, Any]:
        """Return what the chat template gets beside the messages."""
        given = self.chat_template_kwargs | {"tools": self.tools or None}
        return {name: value for name, value in given.items() if value is not None}

    @property
    def script(self) -> Script:
        """The answers are left out, with the replies to the tools that they called."""
        asking = [message for message in self.messages if message["role"] in ("system", "user")]
        return Script(asking, self.variables)
