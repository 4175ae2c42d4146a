"""A conversation or a prompt, in the form of OpenAI, ShareGPT, MT-bench or SpecForge."""

import json
from contextlib import suppress
from itertools import cycle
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
from eagle.conversations.media import refuse_media, refuse_media_part, texts_of_parts
from eagle.conversations.script import PART_SEPARATOR, Message, Script
from eagle.errors import require
from eagle.utils.records import from_text

DISTILLED_FORMAT_VERSION = 2
MESSAGE_KEYS = ("messages", "conversations", "conversation")
PROMPT_KEYS = ("turns", "prompt")
TOKEN_KEYS = ("input_ids", "loss_mask", "assistant_masks", "labels")
_ANSWER_KEYS = ("completion", "output", "response")
_INSTRUCTION_KEYS = ("instruction", "input", "context")  # Dolly calls Alpaca's input a context.
# Some data sets keep a part of the question in these, and others only repeat it there.
_POSSIBLE_INPUT_KEYS = (
    "input",
    "context",
    "passage",
    "documents",
    "choices",
    "options",
    "functions",
)
_UNLABELLED = -100  # transformers gives this label to the tokens that it does not train on.
_PLACEHOLDER = "FULL BENCHMARK DATA SHOULD BE FETCHED"
_ROLES = {"human": "user", "developer": "system"}
_ROLES |= dict.fromkeys(["gpt", "chatgpt", "bing", "bard", "model", "function_call"], "assistant")
_ROLES |= dict.fromkeys(["function", "function_response", "observation", "ipython"], "tool")


def is_recording(record: Any) -> bool:
    """Say whether a record has `audio` in place of a prompt or of messages."""
    has_audio = isinstance(record, dict) and isinstance(record.get(AUDIO), str)
    return has_audio and not any(record.get(key) for key in (*MESSAGE_KEYS, *PROMPT_KEYS))


def unread_inputs(record: Any) -> list[str]:
    """Return the fields of a record that look like a part of its question, but are not read."""
    if not isinstance(record, dict):
        return []
    has_a_prompt = any(record.get(key) for key in (*MESSAGE_KEYS, *PROMPT_KEYS, "text"))
    read_keys = () if has_a_prompt else _INSTRUCTION_KEYS
    return [key for key in _POSSIBLE_INPUT_KEYS if key not in read_keys and record.get(key)]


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
        refuse_media_part(fields)
        if fields.get("from", fields.get("role")) == "function_call":
            calls = _decoded(fields.get("value", fields.get("content")))
            return {"role": "assistant", "tool_calls": calls if type(calls) is list else [calls]}
        call = fields.get("function_call")
        return fields | {"tool_calls": [_decoded(call)]} if call else fields

    @field_validator("content", mode="before")
    @classmethod
    def _text_parts(cls, content: Any) -> Any:
        if isinstance(content, dict):
            refuse_media_part(content)
        if not isinstance(content, list):
            return content
        return [{"type": "text", "text": text} for text in texts_of_parts(content)]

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


def _with_messages(fields: dict[str, Any]) -> dict[str, Any]:
    """Rewrite Alpaca's rows, a prompt with its answer, and messages that are stored as a text."""
    for key in MESSAGE_KEYS:
        if isinstance(fields.get(key), str) and isinstance(messages := _decoded(fields[key]), list):
            return fields | {key: messages, "rewritten": True}
    if any(fields.get(key) for key in (*MESSAGE_KEYS, "turns")):
        return fields
    asked, answer = fields.get("prompt"), next(filter(None, map(fields.get, _ANSWER_KEYS)), None)
    # A row that also has the whole `text` in a template is read as that text.
    if not asked and not fields.get("text") and isinstance(fields.get("instruction"), str):
        asked = "\n\n".join(str(fields[key]) for key in _INSTRUCTION_KEYS if fields.get(key))
    elif not (asked and answer) or fields.get("text"):
        return fields
    earlier = [text for pair in _pairs(fields.get("history")) for text in pair]
    roles = cycle(["user", "assistant"])
    messages = [{"role": next(roles), "content": text} for text in earlier]
    for role, part in (("user", asked), ("assistant", answer)):
        is_messages = isinstance(part, list) and all(isinstance(each, dict) for each in part)
        if not (is_messages or isinstance(part, str | None)):
            return fields
        messages += (
            part if isinstance(part, list) else [{"role": role, "content": part}] if part else []
        )
    return fields | {"messages": messages, "prompt": None, "rewritten": True}


def _pairs(history: Any) -> list[list[Any]]:
    """Alpaca's rows may hold earlier turns, as pairs of a question and an answer."""
    pairs = _decoded(history) or []
    if not isinstance(pairs, list) or not all(isinstance(p, list) and len(p) == 2 for p in pairs):
        raise ValueError("history must be a list of [question, answer] pairs")
    return pairs


class Conversation(_Fields):
    stored: list[StoredMessage] = Field([], validation_alias=AliasChoices(*MESSAGE_KEYS))
    asked: list[str] = Field([], validation_alias=AliasChoices(*PROMPT_KEYS))
    system: Any = Field(None, validation_alias=AliasChoices("system", "system_prompt"))
    tools: Annotated[list[dict[str, Any]] | None, BeforeValidator(_decoded)] = None
    chat_template_kwargs: dict[str, Any] = {}
    text: Any = None  # This text is already in a chat template.
    decoded: list[Decoded] = []
    input_ids: Any = None  # These tokens are already in a chat template.
    loss_mask: Any = Field(None, validation_alias=AliasChoices("loss_mask", "assistant_masks"))
    labels: Any = None
    rewritten: bool = False  # Its messages were stored in another form.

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
            refuse_media(fields | {AUDIO: None})
            variables = {AUDIO: fields[AUDIO]}
            return fields | {"turns": Path(fields[AUDIO]).name, "chat_template_kwargs": variables}
        refuse_media(fields)
        fields = _with_messages(fields | {"rewritten": False})
        prompt = fields.get("prompt")
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], dict):
            fields = {"messages": prompt} | fields
        if not any(fields.get(key) for key in MESSAGE_KEYS):
            return fields
        return {key: value for key, value in fields.items() if key not in PROMPT_KEYS}

    @field_validator("asked", mode="before")
    @classmethod
    def _from_one_turn(cls, turns: Any) -> Any:
        for turn in turns if isinstance(turns, list) else ():
            for part in turn if isinstance(turn, list) else [turn]:
                if isinstance(part, dict):
                    refuse_media_part(part)
        return [turns] if isinstance(turns, str) else turns

    @field_validator("system", mode="before")
    @classmethod
    def _from_parts(cls, system: Any) -> Any:
        """Anthropic's requests give the system prompt as a list of parts."""
        return PART_SEPARATOR.join(texts_of_parts(system)) if isinstance(system, list) else system

    @field_validator("asked")
    @classmethod
    def _none_is_blank(cls, turns: list[str]) -> list[str]:
        if not all(turn.strip() for turn in turns):
            raise ValueError("a turn is blank")
        return turns

    def tokenized(self, vocab_size: int) -> tuple[list[int], list[bool]] | None:
        """Return the row's own tokens and the marks of its answers, if it has nothing else."""
        ids, mask = self.input_ids, self.loss_mask
        if ids is None or self.stored or isinstance(self.text, str):
            return None
        require(
            isinstance(ids, list) and all(type(n) is int and 0 <= n < vocab_size for n in ids),
            f"its input_ids must be a list of ids from the target's vocabulary of {vocab_size}",
        )
        if mask is None and isinstance(self.labels, list):
            mask = [label != _UNLABELLED for label in self.labels]
        require(
            isinstance(mask, list) and len(mask) == len(ids) and all(m in (0, 1) for m in mask),
            "it needs a loss_mask that has a 0 or a 1 for each of its input_ids",
        )
        return ids, list(map(bool, mask))

    @property
    def is_new_form(self) -> bool:
        """Whether the row is in a form that the runs of formats 1 and 2 skipped."""
        return self.rewritten or not (self.kept or isinstance(self.text, str))

    def refuse_placeholders(self) -> None:
        require(
            not any(turn.lstrip().startswith(_PLACEHOLDER) for turn in self.script.turns),
            "it is a placeholder of SPEED-Bench, not a question; fetch the full data with that "
            "benchmark's own script",
        )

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
