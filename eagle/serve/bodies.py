"""The bodies of OpenAI's two requests. No parameter that changes the output is ignored."""

from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, Field, StrictInt, ValidationError

from eagle.conversations.schema import StoredMessage
from eagle.conversations.script import text_of
from eagle.serve.errors import ApiError
from eagle.serve.options import MAX_CHOICES, MAX_STOP_LENGTH, MAX_STOPS
from eagle.targets.chat import Chat

_Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]
_Positive = Annotated[StrictInt, Field(ge=1, lt=2**31)]
# These are not implemented. Each is accepted with the values that change nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "min_p", "min_tokens"), (0,)),
    **dict.fromkeys(("repetition_penalty", "length_penalty", "best_of"), (1,)),
    **dict.fromkeys(("echo", "logprobs", "use_beam_search", "continue_final_message"), (False,)),
    "include_stop_str_in_output": (False,),
    **dict.fromkeys(("skip_special_tokens", "add_generation_prompt"), (True,)),
    **dict.fromkeys(("tools", "functions"), ([],)),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    "top_logprobs": (0,),
    "logit_bias": ({},),
    "suffix": ("",),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
}
# These cannot change the output. There is one model, so its name selects nothing.
_WITHOUT_EFFECT = """model user metadata store service_tier parallel_tool_calls prediction priority
    prompt_cache_key prompt_cache_retention safety_identifier request_id""".split()  # noqa: SIM905


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class Body(BaseModel, extra="allow", allow_inf_nan=False):
    is_raw: ClassVar[bool] = True  # The answer continues the prompt, and is not a chat message.

    max_tokens: _Positive | None = None
    max_completion_tokens: _Positive | None = None
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    n: Annotated[StrictInt, Field(ge=1, le=MAX_CHOICES)] | None = None
    seed: StrictInt | None = None
    stop: _Stop | Annotated[list[_Stop], Field(max_length=MAX_STOPS)] | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    # These three are vLLM's.
    top_k: Annotated[StrictInt, Field(ge=-1, lt=2**31)] | None = None
    stop_token_ids: Annotated[list[StrictInt], Field(max_length=MAX_STOPS)] | None = None
    ignore_eos: bool | None = None
    # These two are ours, and the page uses them.
    speculate: bool = True
    trace: bool = False

    @classmethod
    def parse(cls, data: bytes) -> Self:
        try:
            body = cls.model_validate_json(data)
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(str(part) for part in first["loc"] if "[" not in str(part))
            cause = first["msg"].removeprefix("Value error, ")
            param = str(first["loc"][0]) if first["loc"] else None
            raise ApiError(400, f"{place or 'the body'}: {cause}", param) from None
        for name, value in (body.model_extra or {}).items():
            # In a completion, logprobs is a count, and even 0 asks for the chosen token's.
            is_neutral = value in _NEUTRAL.get(name, ()) and (name != "logprobs" or value is False)
            if not (value is None or is_neutral or name in _WITHOUT_EFFECT):
                raise ApiError(400, f"{name[:80]} is not supported; leave it out", name[:80])
        return body

    def sampling(self) -> dict[str, Any]:
        """Return the fields of `SamplingParams` that the request gives, apart from the seed."""
        given = {name: getattr(self, name) for name in ("temperature", "top_p", "stop")}
        given["stop_token_ids"] = self.stop_token_ids
        given["max_new_tokens"] = self.max_completion_tokens or self.max_tokens
        given["sample_top_k"] = self.top_k and max(self.top_k, 0)
        return {name: value for name, value in given.items() if value is not None}

    def prompts(self, chat: Chat) -> list[list[int]]:
        raise NotImplementedError

    def asked(self, chat: Chat) -> list[str]:
        """Return the text that the answer file shows as each prompt's question."""
        raise NotImplementedError


class CompletionBody(Body):
    prompt: str | list[StrictInt] | list[str] | list[list[StrictInt]]

    def prompts(self, chat: Chat) -> list[list[int]]:
        if len(self._listed) * (self.n or 1) > MAX_CHOICES:
            raise ApiError(400, f"a request may ask for {MAX_CHOICES} answers at most", "prompt")
        return [
            chat.raw_prompt(each) if isinstance(each, str) else chat.from_ids(each)
            for each in self._listed
        ]

    def asked(self, chat: Chat) -> list[str]:
        return [
            each if isinstance(each, str) else chat.decode(each, keep_special=True)
            for each in self._listed
        ]

    @property
    def _listed(self) -> list[Any]:
        prompt = self.prompt
        is_one = isinstance(prompt, str) or not prompt or isinstance(prompt[0], int)
        return [prompt] if is_one else list(prompt)


class ChatBody(Body):
    is_raw = False

    messages: list[StoredMessage] = Field(min_length=1)
    chat_template_kwargs: dict[str, Any] | None = None

    def prompts(self, chat: Chat) -> list[list[int]]:
        return [chat.prompt([each.standard() for each in self.messages], self.chat_template_kwargs)]

    def asked(self, chat: Chat) -> list[str]:
        return [text_of(self.messages[-1].standard())]
