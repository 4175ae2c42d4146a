"""The bodies of OpenAI's two requests. No parameter that changes the output is ignored."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import BaseModel, Field, StrictBool, StrictInt, ValidationError

from eagle.conversations.schema import StoredMessage
from eagle.conversations.script import text_of
from eagle.serve.errors import ApiError
from eagle.serve.options import (
    MAX_ANSWERS,
    MAX_BAD_WORDS,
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
# A request's fields that `SamplingParams` has under the same names.
_SAMPLING = """temperature top_p stop stop_token_ids presence_penalty frequency_penalty logit_bias
    repetition_penalty min_p no_repeat_ngram_size bad_words""".split()  # noqa: SIM905
# These are not implemented. Each is accepted with the values that change nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("length_penalty", "best_of"), (1,)),
    **dict.fromkeys(("echo", "use_beam_search", "continue_final_message"), (False,)),
    "include_stop_str_in_output": (False,),
    **dict.fromkeys(("skip_special_tokens", "add_generation_prompt"), (True,)),
    **dict.fromkeys(("tools", "functions"), ([],)),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    "top_logprobs": (0,),
    "suffix": ("",),
    "modalities": (["text"],),
}
# These cannot change the output. There is one model, so its name selects nothing.
_WITHOUT_EFFECT = """model user metadata store service_tier prediction priority
    prompt_cache_key prompt_cache_retention safety_identifier request_id""".split()  # noqa: SIM905


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


# A schema in the wrong place would not be enforced, so these two refuse a key that they lack.
class _NamedSchema(BaseModel, extra="forbid"):
    name: str | None = None
    description: str | None = None
    strict: bool | None = None
    definition: dict[str, Any] = Field(alias="schema")


class _ResponseFormat(BaseModel, extra="forbid"):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None


class Prompt(NamedTuple):
    ids: TokenPrompt
    asked: str  # The text that the answer file shows as the question, and that `echo` repeats.
    new_reader: Callable[[], MessageReader] | None = None  # It reads one of a chat's answers.


class Body(BaseModel, extra="allow", allow_inf_nan=False):
    is_raw: ClassVar[bool] = True  # The answer continues the prompt, and is not a chat message.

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
    no_repeat_ngram_size: Annotated[StrictInt, Field(ge=0, le=64)] | None = None  # transformers'.
    # These are vLLM's.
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
    # These two are ours, and the page uses them.
    speculate: bool = True
    trace: bool = False

    @classmethod
    def parse(cls, data: bytes) -> Self:
        try:
            body = cls.model_validate_json(data)
        except ValidationError as error:
            # An unknown key may be a misplaced schema, which also explains a missing one.
            first = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
            place = ".".join(str(part) for part in first["loc"] if "[" not in str(part))
            cause = first["msg"].removeprefix("Value error, ")
            if first["type"] == "extra_forbidden":
                cause = "this key is unknown; a schema belongs in json_schema.schema"
            param = str(first["loc"][0]) if first["loc"] else None
            raise ApiError(400, f"{place or 'the body'}: {cause}", param) from None
        for name, value in (body.model_extra or {}).items():
            if not (value is None or value in _NEUTRAL.get(name, ()) or name in _WITHOUT_EFFECT):
                raise ApiError(400, f"{name[:80]} is not supported; leave it out", name[:80])
        if body.sampling().get("max_new_tokens") == 0 and not body.echoes:
            raise ApiError(400, "max_tokens: it must be at least 1, without echo", "max_tokens")
        return body

    @property
    def echoes(self) -> bool:
        return False

    @property
    def callable_tools(self) -> Tools:
        """The tools that an answer may call."""
        return {}

    @property
    def max_calls(self) -> int | None:
        """The most tool calls that one reply may hold, or None if there is no limit."""
        return 1 if self.parallel_tool_calls is False else None

    @property
    def likeliest(self) -> int | None:
        """How many of the likeliest tokens are scored. None asks for no log-probabilities."""
        raise NotImplementedError

    def sampling(self) -> dict[str, Any]:
        """Return the fields of `SamplingParams` that the request gives, apart from the seed."""
        given = {name: getattr(self, name) for name in _SAMPLING}
        most = self.max_completion_tokens
        given["max_new_tokens"] = self.max_tokens if most is None else most
        given["min_new_tokens"] = self.min_tokens
        given["sample_top_k"] = self.top_k and max(self.top_k, 0)
        given["json_schema"] = self._schema()
        return {name: value for name, value in given.items() if value is not None}

    def prompts(self, chat: Chat, *, has_schema: bool) -> list[Prompt]:
        """`has_schema` says that this request, or the server's flag, makes the answers JSON."""
        raise NotImplementedError

    def _schema(self) -> dict[str, Any] | None:
        wanted = self.response_format
        if wanted and wanted.json_schema and wanted.type != "json_schema":
            message = "response_format: a json_schema needs the type json_schema"
            raise ApiError(400, message, "response_format")
        if wanted is None or wanted.type == "text":
            return None
        if wanted.type == "json_object":
            return {"type": "object"}
        if wanted.json_schema is None:
            raise ApiError(400, "response_format: json_schema is missing", "response_format")
        return wanted.json_schema.definition


class CompletionBody(Body):
    prompt: str | list[StrictInt] | list[str] | list[list[StrictInt]]
    echo: bool | None = None
    logprobs: _Logprobs | Literal[False] | None = None

    @property
    def echoes(self) -> bool:
        return bool(self.echo)

    @property
    def likeliest(self) -> int | None:
        return None if self.logprobs is False else self.logprobs

    def prompts(self, chat: Chat, *, has_schema: bool) -> list[Prompt]:
        is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        listed: list[Any] = [self.prompt] if is_one else list(self.prompt)
        if len(listed) * (self.n or 1) > MAX_ANSWERS:
            raise ApiError(400, f"a request may ask for {MAX_ANSWERS} answers at most", "prompt")
        adds_special = self.add_special_tokens is not False
        return [
            Prompt(chat.raw_prompt(each, add_special_tokens=adds_special), each)
            if isinstance(each, str)
            else Prompt(chat.from_ids(each), chat.decode_given(each))
            for each in listed
        ]


class ChatBody(Body):
    is_raw = False

    messages: list[StoredMessage] = Field(min_length=1)
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: Annotated[str, Field(pattern="^[a-z]{1,16}$")] | None = None
    logprobs: StrictBool | None = None
    top_logprobs: _Logprobs | None = None
    tools: list[Tool] | None = None
    tool_choice: ToolChoice | None = None

    @property
    def likeliest(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        return (self.top_logprobs or 0) if self.logprobs else None

    def prompts(self, chat: Chat, *, has_schema: bool) -> list[Prompt]:
        tools = self.callable_tools
        # A forced call replaces the server's own --json-schema, but not the request's schema.
        has_another_schema = super()._schema() is not None if self._forces_a_call else has_schema
        if tools and has_another_schema:
            raise ApiError(
                400,
                "an answer that must follow response_format or --json-schema cannot call tools; "
                "set tool_choice to none, or leave one of the two out",
                "tools",
            )
        messages = [message.standard() for message in self.messages]
        variables = self._variables()
        if tools:
            variables["tools"] = [tool.model_dump(exclude_none=True) for tool in self.tools or ()]
        ids = chat.prompt(messages, variables)
        if self.add_special_tokens:
            ids = chat.with_start_tokens(ids)
        if has_schema:
            ids = chat.at_content(ids)
        # The page colours every token, so a traced answer stays whole, as JSON does.
        response_format = chat.response_format(is_json=has_schema or (self.trace and not tools))
        new_reader = partial(response_format.message_reader, chat.decode_given(ids.tokens), tools)
        return [Prompt(ids, text_of(messages[-1]), new_reader)]

    @property
    def callable_tools(self) -> Tools:
        return callable_tools(self.tools or (), self.tool_choice or "auto")

    @property
    def _forces_a_call(self) -> bool:
        return self.tool_choice not in (None, "none", "auto")

    def _schema(self) -> dict[str, Any] | None:
        return call_schema(self.callable_tools) if self._forces_a_call else super()._schema()

    def _variables(self) -> dict[str, Any]:
        """Templates that know no efforts may still have a switch for thinking."""
        effort = self.reasoning_effort
        implied = (
            {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
        )
        return implied | (self.chat_template_kwargs or {})
