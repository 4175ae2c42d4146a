"""The bodies of OpenAI's two requests, for a completion and for a chat completion.

A parameter that would change the output is either obeyed or refused by name. It is never ignored.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import BaseModel, Field, StrictBool, StrictInt, ValidationError, field_validator

from eagle.conversations.image_parts import sources_in
from eagle.conversations.images import is_path
from eagle.conversations.schema import StoredMessage
from eagle.conversations.script import text_of
from eagle.serve.errors import ApiError
from eagle.serve.options import (
    MAX_ANSWERS,
    MAX_BAD_WORDS,
    MAX_BODY_BYTES,
    MAX_CHOICES,
    MAX_LOGPROBS,
    MAX_STOP_LENGTH,
    MAX_STOPS,
)
from eagle.serve.tools import Tool, ToolChoice, call_schema, callable_tools
from eagle.text.chat import Chat
from eagle.text.messages import MessageReader
from eagle.text.token_prompt import TokenPrompt
from eagle.text.tool_calls import Tools

_Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]
_Count = Annotated[StrictInt, Field(ge=0, lt=2**31)]
_Logprobs = Annotated[StrictInt, Field(ge=0, le=MAX_LOGPROBS)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]

# These fields of a request are copied to the fields of `SamplingParams` with the same names.
_SAMPLING_FIELDS = (
    "temperature",
    "top_p",
    "stop",
    "stop_token_ids",
    "presence_penalty",
    "frequency_penalty",
    "logit_bias",
    "repetition_penalty",
    "min_p",
    "no_repeat_ngram_size",
    "bad_words",
)
# These parameters are either not implemented, or implemented for only one of the two kinds of
# request. Where one is not implemented, it is accepted only with a value listed here, which changes
# nothing.
_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "length_penalty": (1,),
    "best_of": (1,),
    "echo": (False,),
    "use_beam_search": (False,),
    "continue_final_message": (False,),
    "include_stop_str_in_output": (False,),
    "skip_special_tokens": (True,),
    "add_generation_prompt": (True,),
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "top_logprobs": (0,),
    "suffix": ("",),
    "modalities": (["text"],),
}
# These parameters cannot change the output, so any value is accepted.
_PARAMETERS_WITHOUT_EFFECT = (
    "model",  # The server has one model, so the name selects nothing.
    "user",
    "metadata",
    "store",
    "service_tier",
    "prediction",
    "priority",
    "prompt_cache_key",
    "prompt_cache_retention",
    "safety_identifier",
    "request_id",
)
_DATA_URL = re.compile(rb'"data:[^"]*+"')
_MAX_QUOTED_NAME = 80  # An error quotes at most this many characters of an unknown parameter.


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


# `_NamedSchema` and `_ResponseFormat` refuse unknown keys. Otherwise a JSON schema that a client
# put under the wrong key would be silently ignored.
class _NamedSchema(BaseModel, extra="forbid"):
    name: str | None = None
    description: str | None = None
    strict: bool | None = None
    definition: dict[str, Any] = Field(alias="schema")


class _ResponseFormat(BaseModel, extra="forbid"):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None


class Prompt(NamedTuple):
    """One tokenized prompt of a request."""

    ids: TokenPrompt
    text: str
    """The prompt's text, or a chat's last message. It is used for `echo` and in the request log."""
    new_reader: Callable[[], MessageReader] | None = None
    """For a chat, this makes a reader that splits one answer into thought, content and calls."""


class Body(BaseModel, extra="allow", allow_inf_nan=False):
    """The fields that the two kinds of request share."""

    # Whether the answer simply continues the prompt's text. If False, it is a chat message.
    is_raw: ClassVar[bool] = True

    # These fields are OpenAI's.
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    n: Annotated[StrictInt, Field(ge=1, le=MAX_CHOICES)] | None = None
    seed: StrictInt | None = None
    stop: _Stop | Annotated[list[_Stop], Field(max_length=MAX_STOPS)] | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] | None = None
    parallel_tool_calls: bool | None = None
    response_format: _ResponseFormat | None = None

    # This field is transformers'.
    no_repeat_ngram_size: Annotated[StrictInt, Field(ge=0, le=64)] | None = None

    # These fields are vLLM's.
    repetition_penalty: Annotated[float, Field(ge=0.001, le=1000)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    min_tokens: _Count | None = None
    bad_words: Annotated[list[_Stop], Field(max_length=MAX_BAD_WORDS)] | None = None
    add_special_tokens: bool | None = None
    cache_salt: Annotated[str, Field(max_length=MAX_STOP_LENGTH)] | None = None
    top_k: Annotated[StrictInt, Field(ge=-1, lt=2**31)] | None = None
    stop_token_ids: Annotated[list[StrictInt], Field(max_length=MAX_STOPS)] | None = None
    ignore_eos: bool | None = None
    return_token_ids: bool | None = None

    # Only this project has these two fields, which its web page uses. `speculate=false` asks for
    # plain decoding, and `trace` adds each round's tokens and tree to the reply.
    speculate: bool = True
    trace: bool = False

    @classmethod
    def parse(cls, data: bytes) -> Self:
        """Parse and check a request's JSON. A mistake raises an `ApiError` that names its field."""
        # The size is checked before parsing, with every `data:` string taken for an image. It is
        # checked again afterwards, when the real images are known.
        url_bytes = sum(match.end() - match.start() for match in _DATA_URL.finditer(data))
        _refuse_huge_text(len(data) - url_bytes)
        try:
            body = cls.model_validate_json(data)
        except ValidationError as error:
            raise _as_api_error(error) from None
        _refuse_huge_text(len(data) - body.image_bytes)

        for name, value in (body.model_extra or {}).items():
            is_neutral = value is None or value in _NEUTRAL_VALUES.get(name, ())
            if not is_neutral and name not in _PARAMETERS_WITHOUT_EFFECT:
                quoted = name[:_MAX_QUOTED_NAME]
                raise ApiError(400, f"{quoted} is not supported; leave it out", param=quoted)
        if body.sampling().get("max_new_tokens") == 0 and not body.echoes:
            raise ApiError(
                400, "max_tokens: it must be at least 1, without echo", param="max_tokens"
            )
        return body

    @property
    def image_urls(self) -> list[str]:
        """The `data:` URL of each of the request's images."""
        return []

    @property
    def image_bytes(self) -> int:
        # Some JSON writers put a backslash before each slash, which doubles its size in the body.
        return sum(len(url) + url.count("/") for url in self.image_urls)

    @property
    def answers_per_prompt(self) -> int:
        return 1 if self.n is None else self.n

    @property
    def echoes(self) -> bool:
        """Whether the reply repeats the prompt before the answer."""
        return False

    @property
    def scores_prompt(self) -> bool:
        """Whether the reply gives the log-probabilities of the prompt's tokens too."""
        return self.echoes and self.num_top_logprobs is not None

    @property
    def callable_tools(self) -> Tools:
        """The tools that an answer may call."""
        return {}

    @property
    def max_calls(self) -> int | None:
        """The most tool calls that one reply may hold, or None if there is no limit."""
        return 1 if self.parallel_tool_calls is False else None

    @property
    def num_top_logprobs(self) -> int | None:
        """How many of the likeliest tokens to report at each position, besides the chosen token.

        None means that the request asks for no log-probabilities at all.
        """
        raise NotImplementedError

    def sampling(self) -> dict[str, Any]:
        """Return the fields of `SamplingParams` that the request gives, apart from the seed."""
        values = {name: getattr(self, name) for name in _SAMPLING_FIELDS}
        values["max_new_tokens"] = self.max_tokens
        if self.max_completion_tokens is not None:
            values["max_new_tokens"] = self.max_completion_tokens
        values["min_new_tokens"] = self.min_tokens
        # vLLM accepts -1 as well as 0 to turn top-k off.
        values["sample_top_k"] = 0 if self.top_k == -1 else self.top_k
        values["json_schema"] = self._answer_schema()
        return {name: value for name, value in values.items() if value is not None}

    def prompts(self, chat: Chat, *, has_schema: bool) -> list[Prompt]:
        """Tokenize the request's prompts.

        `has_schema` says that the answers must be JSON, because of this request or --json-schema.
        """
        raise NotImplementedError

    def _answer_schema(self) -> dict[str, Any] | None:
        """Return the JSON schema that this request makes its answers follow, if there is one."""
        return self._response_format_schema()

    def _response_format_schema(self) -> dict[str, Any] | None:
        response_format = self.response_format
        if response_format is None:
            return None

        if response_format.type == "json_schema":
            if response_format.json_schema is None:
                raise ApiError(
                    400, "response_format: json_schema is missing", param="response_format"
                )
            return response_format.json_schema.definition
        if response_format.json_schema:
            message = "response_format: a json_schema needs the type json_schema"
            raise ApiError(400, message, param="response_format")
        return {"type": "object"} if response_format.type == "json_object" else None


class CompletionBody(Body):
    """A request to /v1/completions. `prompt` is a text, token ids, or a list of either."""

    prompt: str | list[StrictInt] | list[str] | list[list[StrictInt]]
    echo: bool | None = None
    logprobs: _Logprobs | Literal[False] | None = None

    @property
    def echoes(self) -> bool:
        return bool(self.echo)

    @property
    def num_top_logprobs(self) -> int | None:
        return None if self.logprobs is False else self.logprobs

    def prompts(self, chat: Chat, *, has_schema: bool) -> list[Prompt]:
        raw_prompts = self._as_list_of_prompts()
        if len(raw_prompts) * self.answers_per_prompt > MAX_ANSWERS:
            raise ApiError(
                400, f"a request may ask for {MAX_ANSWERS} answers at most", param="prompt"
            )

        adds_special_tokens = self.add_special_tokens is not False
        prompts = []
        for raw_prompt in raw_prompts:
            if isinstance(raw_prompt, str):
                token_prompt = chat.raw_prompt(raw_prompt, add_special_tokens=adds_special_tokens)
                prompts.append(Prompt(token_prompt, raw_prompt))
            else:
                prompts.append(
                    Prompt(chat.from_ids(raw_prompt), chat.decode_with_special_tokens(raw_prompt))
                )
        return prompts

    def _as_list_of_prompts(self) -> list[Any]:
        if isinstance(self.prompt, str):
            return [self.prompt]
        is_list_of_ids = not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if is_list_of_ids else list(self.prompt)


class ChatBody(Body):
    """A request to /v1/chat/completions."""

    is_raw = False  # The answer is a chat message, not a plain continuation of the prompt's text.

    messages: list[StoredMessage] = Field(min_length=1)
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: Annotated[str, Field(pattern="^[a-z]{1,16}$")] | None = None
    logprobs: StrictBool | None = None
    top_logprobs: _Logprobs | None = None
    tools: list[Tool] | None = None
    tool_choice: ToolChoice | None = None

    @field_validator("messages")
    @classmethod
    def _allow_only_data_urls(cls, messages: list[StoredMessage]) -> list[StoredMessage]:
        """Refuse an image's path, so that no client can have the server read one of its files."""
        sources = sources_in(message.standard() for message in messages)
        if any(is_path(source.location) for source in sources):
            raise ValueError(
                "an image must be sent as a data: URL, such as data:image/png;base64,..."
            )
        return messages

    @property
    def image_urls(self) -> list[str]:
        sources = sources_in(message.standard() for message in self.messages)
        return [source.location for source in sources]

    @property
    def num_top_logprobs(self) -> int | None:
        if self.logprobs:
            return 0 if self.top_logprobs is None else self.top_logprobs
        if self.top_logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", param="top_logprobs")
        return None

    @property
    def callable_tools(self) -> Tools:
        return callable_tools(self.tools or (), self.tool_choice or "auto")

    @property
    def tool_definitions(self) -> list[dict[str, Any]]:
        """The request's tools, in the form that a chat template takes."""
        if self.tools is None:
            return []
        return [tool.model_dump(exclude_none=True) for tool in self.tools]

    def prompts(self, chat: Chat, *, has_schema: bool) -> list[Prompt]:
        tools = self.callable_tools
        if tools:
            self._refuse_schema_beside_tools(has_schema=has_schema)
        template_messages = [message.standard() for message in self.messages]
        variables = self._template_variables()
        if tools:
            variables["tools"] = self.tool_definitions

        token_prompt = chat.prompt(template_messages, variables)
        if self.add_special_tokens:
            token_prompt = chat.with_start_tokens(token_prompt)
        if has_schema:
            # Extend the prompt so that the model skips its thought, and starts the JSON at once.
            token_prompt = chat.with_thought_skipped(token_prompt)

        # An answer that follows a JSON schema is all content, with no thought or tool calls to
        # split off. With `trace` and no tools, an answer is not split either, because the web page
        # colours every token, including the thought's tokens.
        is_all_content = has_schema or (self.trace and not tools)
        # `is_json` selects the format that splits nothing off, so it also suits a traced answer.
        response_format = chat.response_format(is_json=is_all_content)
        rendered_prompt = chat.decode_with_special_tokens(token_prompt.tokens)
        new_reader = partial(response_format.message_reader, rendered_prompt, tools)
        return [Prompt(token_prompt, text_of(template_messages[-1]), new_reader)]

    @property
    def _forces_a_call(self) -> bool:
        return self.tool_choice not in (None, "none", "auto")

    def _answer_schema(self) -> dict[str, Any] | None:
        if self._forces_a_call:
            return call_schema(self.callable_tools)
        return self._response_format_schema()

    def _refuse_schema_beside_tools(self, *, has_schema: bool) -> None:
        """Refuse a JSON schema that would keep the answer from calling its tools."""
        has_conflict = has_schema
        if self._forces_a_call:
            # The schema of a forced tool call replaces the server's --json-schema. So the call
            # conflicts only with a schema in this request's `response_format`.
            has_conflict = self._response_format_schema() is not None
        if has_conflict:
            raise ApiError(
                400,
                "an answer that must follow response_format or --json-schema cannot call tools; "
                "set tool_choice to none, or leave one of the two out",
                param="tools",
            )

    def _template_variables(self) -> dict[str, Any]:
        """Return the variables that the request gives the chat template, apart from its tools."""
        variables: dict[str, Any] = {}
        if self.reasoning_effort:
            variables["reasoning_effort"] = self.reasoning_effort
            # A template that does not know `reasoning_effort` may still have this switch.
            variables["enable_thinking"] = self.reasoning_effort != "none"
        if self.chat_template_kwargs:
            variables.update(self.chat_template_kwargs)
        return variables


def _refuse_huge_text(num_bytes: int) -> None:
    if num_bytes > MAX_BODY_BYTES:
        limit = f"{MAX_BODY_BYTES // 1024**2} MiB"
        raise ApiError(413, f"the body is over the limit of {limit}, not counting any images")


def _as_api_error(error: ValidationError) -> ApiError:
    """Turn the most informative of pydantic's validation errors into an `ApiError`."""
    # An unknown key is reported first. It may hold a misplaced JSON schema, and would then also be
    # the cause of an error about a missing schema.
    mistakes = error.errors()
    unknown_keys = [mistake for mistake in mistakes if mistake["type"] == "extra_forbidden"]
    if unknown_keys:
        mistake = unknown_keys[0]
        cause = "this key is unknown; a schema belongs in json_schema.schema"
    else:
        mistake = mistakes[0]
        cause = mistake["msg"].removeprefix("Value error, ")

    # pydantic's path to a mistake can include a type from a union, such as `list[str]`. Such parts
    # mean nothing to a client, so they are left out.
    path = [str(part) for part in mistake["loc"]]
    place = ".".join(part for part in path if "[" not in part)
    param = path[0] if path else None
    return ApiError(400, f"{place or 'the body'}: {cause}", param)
