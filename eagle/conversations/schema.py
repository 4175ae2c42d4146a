"""Validate a row as a conversation or a prompt, whichever data set's form it is in.

The forms of OpenAI, ShareGPT, MT-bench, Alpaca and SpecForge are read. Fields that differ only in
their names are pydantic aliases. Forms that differ in shape are rewritten before validation, by
each class's `_expanded`. What comes out is `Conversation.messages`, in OpenAI's form.
"""

import json
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AliasChoices,
    AliasPath,
    BaseModel,
    BeforeValidator,
    Field,
    StrictInt,
    field_validator,
    model_validator,
)

from eagle.conversations.audio import AUDIO
from eagle.conversations.image_parts import (
    is_image_part,
    take_images,
    with_absolute_paths,
    with_images_placed,
    with_standard_images,
)
from eagle.conversations.media import refuse_media, refuse_media_part, texts_of_parts
from eagle.conversations.script import PART_SEPARATOR, Message, Script
from eagle.errors import require
from eagle.utils.records import from_text

DISTILLED_FORMAT_VERSION = 2
MESSAGE_KEYS = ("messages", "conversations", "conversation")
PROMPT_KEYS = ("turns", "prompt")
TOKEN_KEYS = ("input_ids", "loss_mask", "assistant_masks", "labels")
# The reader of a file adds this key to each row. Its value is the folder to which the paths of the
# row's images are relative.
FOLDER_KEY = "_folder"
_ANSWER_KEYS = ("completion", "output", "response")
_INSTRUCTION_KEYS = ("instruction", "input", "context")  # Dolly calls Alpaca's input a context.
# In some data sets these fields hold a part of the question, such as a passage to read. In others
# they only repeat the prompt. So a field that is left out of the prompt causes just a warning.
_POSSIBLE_INPUT_KEYS = (
    "input",
    "context",
    "passage",
    "documents",
    "choices",
    "options",
    "functions",
)
_IGNORED_LABEL = -100  # transformers gives this label to the tokens that it does not train on.
_SPEED_BENCH_PLACEHOLDER = "FULL BENCHMARK DATA SHOULD BE FETCHED"
_STANDARD_ROLES = {
    "human": "user",
    "developer": "system",
    **dict.fromkeys(["gpt", "chatgpt", "bing", "bard", "model", "function_call"], "assistant"),
    **dict.fromkeys(["function", "function_response", "observation", "ipython"], "tool"),
}

_TokenId = Annotated[StrictInt, Field(ge=0, lt=2**31)]


def is_recording(record: Any) -> bool:
    """Say whether a record has `audio` in place of a prompt or of messages."""
    has_audio = isinstance(record, dict) and isinstance(record.get(AUDIO), str)
    return has_audio and not _has_any(record, *MESSAGE_KEYS, *PROMPT_KEYS)


def unread_inputs(record: Any) -> list[str]:
    """Return the fields of a record that look like a part of its question, but are not read."""
    if not isinstance(record, dict):
        return []
    filled_keys = [key for key in _POSSIBLE_INPUT_KEYS if record.get(key)]
    if _has_any(record, *MESSAGE_KEYS, *PROMPT_KEYS, "text"):
        return filled_keys
    # A record without a prompt is read in Alpaca's form. Its `input` and `context` are then
    # appended to its `instruction`, so those two fields are read.
    return [key for key in filled_keys if key not in _INSTRUCTION_KEYS]


def _has_any(fields: dict[str, Any], *keys: str) -> bool:
    """Say whether any of `keys` has a value that is not empty."""
    return any(fields.get(key) for key in keys)


def _standard_role(role: object) -> object:
    """Translate a data set's name for a role, such as "human" or "gpt", into OpenAI's."""
    if not isinstance(role, str):
        return role
    name = role.strip().lower()
    return _STANDARD_ROLES.get(name, name)


def decode_if_json(value: Any) -> Any:
    """Decode a string that holds JSON, and turn an empty value into None. Keep any other value.

    Data sets often store tools and arguments as JSON text, but chat templates expect objects.
    """
    if not value:
        return None
    if isinstance(value, str):
        with suppress(json.JSONDecodeError):
            return from_text(value)
    return value


def _standard_call(call: Any) -> dict[str, Any]:
    """Return a tool call in OpenAI's form, with its arguments as an object."""
    function = call
    if isinstance(call, dict) and call.get("function"):
        function = call["function"]
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError("a tool call has no name")

    arguments = decode_if_json(function.get("arguments")) or {}
    standard = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    if call.get("id"):
        standard["id"] = call["id"]
    return standard


_Role = Annotated[Literal["system", "user", "assistant", "tool"], BeforeValidator(_standard_role)]
_ToolCall = Annotated[dict[str, Any], BeforeValidator(_standard_call)]


class _StoredRecord(BaseModel):
    """A pydantic model whose input is rewritten into one standard form before validation."""

    @model_validator(mode="before")
    @classmethod
    def _standardize(cls, fields: Any) -> Any:
        fields = cls._expanded(fields)
        if not isinstance(fields, dict):
            raise ValueError("not a JSON object")
        # A table puts nulls in the columns that a row does not use. They count as missing.
        return {key: value for key, value in fields.items() if value is not None}

    @classmethod
    def _expanded(cls, fields: Any) -> Any:
        """Return the record in the standard form. A subclass overrides this to convert it."""
        return fields


class StoredMessage(_StoredRecord):
    """One message as a data set stores it, under OpenAI's or ShareGPT's field names."""

    role: _Role = Field(validation_alias=AliasChoices("role", "from"))
    content: str | list[dict[str, Any]] | None = Field(
        None, validation_alias=AliasChoices("content", "value")
    )
    reasoning_content: str | None = Field(
        None, validation_alias=AliasChoices("reasoning_content", "reasoning", "thinking")
    )
    tool_calls: Annotated[list[_ToolCall] | None, BeforeValidator(decode_if_json)] = None
    tool_call_id: Any = None
    name: Any = None

    @classmethod
    def _expanded(cls, fields: Any) -> Any:
        """Move any images into the content, and calls in another form into `tool_calls`."""
        if not isinstance(fields, dict):
            return fields
        fields = with_standard_images(fields)

        # ShareGPT stores calls as the content of a message whose role is function_call.
        role = fields.get("from", fields.get("role"))
        if role == "function_call":
            content = fields.get("value", fields.get("content"))
            calls = decode_if_json(content)
            if not isinstance(calls, list):
                calls = [calls]
            return {"role": "assistant", "tool_calls": calls}

        # OpenAI's older form has a field for a single call.
        if call := fields.get("function_call"):
            return fields | {"tool_calls": [decode_if_json(call)]}
        return fields

    @model_validator(mode="after")
    def _require_content(self) -> Self:
        if self.content is None and not (self.tool_calls or self.reasoning_content):
            raise ValueError("it has no content")
        if self.role == "assistant" and self.has_image_parts:
            raise ValueError("an answer holds an image, but a target writes only text")
        return self

    @property
    def has_image_parts(self) -> bool:
        return isinstance(self.content, list) and any(map(is_image_part, self.content))

    def standard(self) -> Message:
        """Return the message as a chat template takes it, without its empty optional fields."""
        filled_fields = {name: value for name, value in vars(self).items() if value}
        return {"role": self.role, "content": "", **filled_fields}


class Decoded(BaseModel):
    """The tokens of one answer, as `eagle distill` decoded them."""

    token_ids: list[_TokenId] = Field(min_length=1)
    stop_reason: str
    prompt_ids: list[_TokenId] | None = None
    """The tokens of the prompt. They are stored only if the messages do not determine them."""


def _with_messages(fields: dict[str, Any]) -> dict[str, Any]:
    """Add a list of messages to a row that stores its conversation in another form.

    Three forms are converted: messages stored as JSON text, Alpaca's `instruction`, and a `prompt`
    with an answer such as `completion`. Any other row is returned unchanged.
    """
    for key in MESSAGE_KEYS:
        if isinstance(fields.get(key), str):
            decoded = decode_if_json(fields[key])
            if isinstance(decoded, list):
                return fields | {key: decoded, "rewritten": True}

    # These rows need no conversion. `text` holds a whole conversation, to which a chat template has
    # already been applied.
    if _has_any(fields, *MESSAGE_KEYS, "turns", "text"):
        return fields

    question = fields.get("prompt")
    answer = next((fields[key] for key in _ANSWER_KEYS if fields.get(key)), None)
    if not question and isinstance(fields.get("instruction"), str):
        question = "\n\n".join(str(fields[key]) for key in _INSTRUCTION_KEYS if fields.get(key))
    elif not (question and answer):
        return fields  # A `prompt` without an answer is read later, as the user's turn.

    earlier_messages = _history_messages(fields.get("history"))
    question_messages = _as_messages("user", question)
    answer_messages = _as_messages("assistant", answer)
    if question_messages is None or answer_messages is None:
        return fields
    messages = earlier_messages + question_messages + answer_messages
    return fields | {"messages": messages, "prompt": None, "rewritten": True}


def _with_question_as_prompt(fields: dict[str, Any]) -> dict[str, Any]:
    """Find the prompt and any answer of a row that has an image, under VQA's or LLaVA's names."""
    if _has_any(fields, *MESSAGE_KEYS, *PROMPT_KEYS, "instruction"):
        return fields
    # In LLaVA's question files, `text` is the question. In other rows it is a caption.
    llavas_question = fields.get("text") if "question_id" in fields else None
    renamed = {"prompt": fields.get("question") or llavas_question, "text": None}
    if isinstance(fields.get("answer"), str):
        renamed["response"] = fields["answer"]
    return fields | renamed


def _as_messages(role: str, value: Any) -> list[Message] | None:
    """Return a text, or a list of messages, as a list of messages. Other values give None."""
    if value is None or value == "":
        return []
    if isinstance(value, str):
        return [{"role": role, "content": value}]
    if isinstance(value, list) and all(isinstance(message, dict) for message in value):
        return value
    return None


def _history_messages(history: Any) -> list[Message]:
    """Convert Alpaca's `history`, a list of [question, answer] pairs, into messages."""
    pairs = decode_if_json(history) or []
    if not isinstance(pairs, list) or not all(_is_pair(pair) for pair in pairs):
        raise ValueError("history must be a list of [question, answer] pairs")

    messages = []
    for question, answer in pairs:
        messages.append({"role": "user", "content": question})
        messages.append({"role": "assistant", "content": answer})
    return messages


def _is_pair(value: object) -> bool:
    return isinstance(value, list) and len(value) == 2


def _without_unusable_tokens(fields: dict[str, Any]) -> dict[str, Any]:
    """Drop a row's `decoded` token ids, unless `eagle distill` wrote them in a known format.

    A format that is newer than `DISTILLED_FORMAT_VERSION` raises an error.
    """
    is_distilled = "made_with" in fields
    version = fields.get("format_version") if is_distilled else None
    if type(version) is int and version > DISTILLED_FORMAT_VERSION:
        raise ValueError(f"this version cannot read format {version}; upgrade eagle-tree")
    if version:
        return fields
    return {key: value for key, value in fields.items() if key != "decoded"}


class Conversation(_StoredRecord):
    """One row of a data set. It holds messages, user turns, a templated text or token ids."""

    stored: list[StoredMessage] = Field([], validation_alias=AliasChoices(*MESSAGE_KEYS))
    """The messages as the row stores them. Most code should read `messages` instead."""
    asked: list[str] = Field([], validation_alias=AliasChoices(*PROMPT_KEYS))
    """The user's turns, in a row that has no messages."""
    system: Any = Field(None, validation_alias=AliasChoices("system", "system_prompt"))
    tools: Annotated[list[dict[str, Any]] | None, BeforeValidator(decode_if_json)] = None
    chat_template_kwargs: dict[str, Any] = {}
    text: Any = None
    """The whole conversation as one text, to which a chat template has already been applied."""
    decoded: list[Decoded] = []
    """The tokens of each answer, in a row that `eagle distill` wrote."""
    input_ids: Any = None
    """The whole conversation as token ids, to which a chat template has already been applied."""
    loss_mask: Any = Field(None, validation_alias=AliasChoices("loss_mask", "assistant_masks"))
    labels: Any = None
    rewritten: bool = False
    """Whether the messages were made from another form, such as Alpaca's."""
    row_images: list[Any] = Field([], exclude=True)
    """The images in the row's own fields. Validation puts them into the messages."""
    folder: Any = Field(None, validation_alias=FOLDER_KEY, exclude=True)
    processor_kwargs: Any = Field(
        None, validation_alias=AliasPath("made_with", "processor_kwargs"), exclude=True
    )
    """The --processor-kwargs with which `eagle distill` wrote the row."""

    @classmethod
    def _expanded(cls, fields: Any) -> Any:
        """Rewrite a row so that it has either a list of messages or the user's turns."""
        if isinstance(fields, str):
            return {"turns": fields}
        if not isinstance(fields, dict):
            return fields
        fields = _without_unusable_tokens(fields)

        if is_recording(fields):
            refuse_media(fields | {AUDIO: None})  # Any media other than the recording is refused.
            recording = fields[AUDIO]
            question = Path(recording).name  # The file's name stands for the question's text.
            return fields | {"turns": question, "chat_template_kwargs": {AUDIO: recording}}

        fields, images = take_images(fields)
        refuse_media(fields)
        fields["row_images"] = images
        if images:
            fields = _with_question_as_prompt(fields)
        # `_with_messages` sets `rewritten` if it converts the row from a form such as Alpaca's. The
        # flag is cleared first, in case the data set has an unrelated column of that name.
        fields = _with_messages(fields | {"rewritten": False})
        prompt = fields.get("prompt")
        prompt_holds_messages = isinstance(prompt, list) and prompt and isinstance(prompt[0], dict)
        if prompt_holds_messages:
            fields = {"messages": prompt} | fields

        if _has_any(fields, *MESSAGE_KEYS):
            # In a row that has messages, `prompt` and `turns` are dropped. Data sets use them there
            # for other things, such as the number of turns.
            return {key: value for key, value in fields.items() if key not in PROMPT_KEYS}
        return fields

    @field_validator("asked", mode="before")
    @classmethod
    def _as_list_of_turns(cls, turns: Any) -> Any:
        """Accept a single text as one turn, and refuse a turn that holds media."""
        if isinstance(turns, str):
            return [turns]
        if not isinstance(turns, list):
            return turns

        for turn in turns:
            parts = turn if isinstance(turn, list) else [turn]
            for part in parts:
                if isinstance(part, dict):
                    refuse_media_part(part)
        return turns

    @field_validator("system", mode="before")
    @classmethod
    def _join_system_parts(cls, system: Any) -> Any:
        """Join a system prompt that is a list of parts, as it is in Anthropic's requests."""
        if isinstance(system, list):
            return PART_SEPARATOR.join(texts_of_parts(system))
        return system

    @field_validator("asked")
    @classmethod
    def _refuse_blank_turns(cls, turns: list[str]) -> list[str]:
        if not all(turn.strip() for turn in turns):
            raise ValueError("a turn is blank")
        return turns

    @model_validator(mode="after")
    def _place_images(self) -> Self:
        """Put the row's images into its messages, and make their paths absolute."""
        if not self.row_images and not any(message.has_image_parts for message in self.stored):
            return self
        if not self.kept:
            raise ValueError("it has an image, but no prompt, question or messages")

        messages = with_images_placed(
            [message.standard() for message in self.kept], self.row_images
        )
        if isinstance(self.folder, Path):
            messages = with_absolute_paths(messages, self.folder)
        self.stored = [StoredMessage.model_validate(message) for message in messages]
        self.asked = []
        self.row_images = []
        return self

    def tokenized(self, vocab_size: int) -> tuple[list[int], list[bool]] | None:
        """Return the row's token ids, and for each token whether it belongs to an answer.

        The result is None if the row has no `input_ids`. It is also None if the row has messages or
        a `text`, because those take precedence over the ids.
        """
        ids = self.input_ids
        has_messages = bool(self.stored)
        if ids is None or has_messages or isinstance(self.text, str):
            return None
        are_valid_ids = isinstance(ids, list) and all(
            type(token) is int and 0 <= token < vocab_size for token in ids
        )
        require(
            are_valid_ids,
            f"its input_ids must be a list of ids from the target's vocabulary of {vocab_size}",
        )

        mask = self.loss_mask
        if mask is None and isinstance(self.labels, list):
            mask = [label != _IGNORED_LABEL for label in self.labels]
        has_a_flag_per_token = isinstance(mask, list) and len(mask) == len(ids)
        require(
            has_a_flag_per_token and all(flag in (0, 1) for flag in mask),
            "it needs a loss_mask that has a 0 or a 1 for each of its input_ids",
        )
        return ids, [bool(flag) for flag in mask]

    @property
    def is_new_form(self) -> bool:
        """Whether a training run whose checkpoint has format 1 or 2 would have skipped this row.

        Those older runs read only rows that hold messages, turns or a `text` and need no rewriting.
        To resume such a run, training must skip the same rows as it did.
        """
        has_messages_or_turns = bool(self.kept)
        has_text = isinstance(self.text, str)
        return self.rewritten or not (has_messages_or_turns or has_text)

    def refuse_placeholders(self) -> None:
        """Refuse a row of SPEED-Bench whose question was left out of the published file."""
        turns = self.script.turns
        require(
            not any(turn.lstrip().startswith(_SPEED_BENCH_PLACEHOLDER) for turn in turns),
            "it is a placeholder of SPEED-Bench, not a question; fetch the full data with that "
            "benchmark's own script",
        )

    @property
    def kept(self) -> list[StoredMessage]:
        """The row's messages, without any answers that come before the user's first message.

        ShareGPT cuts long chats into pieces, so a row may start with an answer whose question is
        missing.

        A row without messages has only the texts of the user's turns, in `asked`. Each of those
        texts becomes a message.
        """
        messages = self.stored
        if not messages:
            user_messages = Script.of(turns=self.asked).messages
            messages = [StoredMessage.model_validate(message) for message in user_messages]

        result = []
        has_user_spoken = False
        for message in messages:
            if message.role == "user":
                has_user_spoken = True
            if has_user_spoken or message.role == "system":
                result.append(message)
        return result

    @property
    def messages(self) -> list[Message]:
        """The conversation as a chat template takes it, starting with any system prompt.

        Answers that come before the user's first message are left out.
        """
        messages = [message.standard() for message in self.kept]
        has_system_field = isinstance(self.system, str) and self.system.strip()
        if has_system_field and messages and messages[0]["role"] != "system":
            return [{"role": "system", "content": self.system}, *messages]
        return messages

    @property
    def variables(self) -> dict[str, Any]:
        """The variables that the chat template gets besides the messages, such as `tools`."""
        variables = self.chat_template_kwargs | {"tools": self.tools or None}
        return {name: value for name, value in variables.items() if value is not None}

    @property
    def script(self) -> Script:
        """The system's and the user's messages, without the answers and the tools' replies."""
        messages = [message for message in self.messages if message["role"] in ("system", "user")]
        return Script(messages, self.variables)
