"""The parts of an OpenAI-compatible server's chat completion that distillation reads."""

from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, Field

from eagle.conversations.script import Message


class _Message(BaseModel):
    content: str | None = None
    reasoning_content: str | None = Field(
        None, validation_alias=AliasChoices("reasoning_content", "reasoning")
    )
    tool_calls: list[dict[str, Any]] | None = None

    def as_stored(self) -> Message:
        """Return the message as the output stores it, where `content` is never missing."""
        nonempty_parts = {name: value for name, value in vars(self).items() if value}
        content = self.content.strip() if self.content else ""
        return {"role": "assistant", **nonempty_parts, "content": content}


class _Choice(BaseModel):
    message: _Message
    finish_reason: str | None = None
    stop_reason: Any = None  # vLLM and `eagle serve` give the stop string here.
    token_ids: list[Annotated[int, Field(ge=0, lt=2**31)]] | None = None


class _Usage(BaseModel):
    completion_tokens: int | None = None


class Completion(BaseModel):
    """A reply to /v1/chat/completions."""

    choices: list[_Choice] = Field(min_length=1)
    usage: _Usage | None = None

    @property
    def choice(self) -> _Choice:
        """The only answer that was asked for."""
        return self.choices[0]

    @property
    def token_count(self) -> int | None:
        """The number of tokens in the answer, or None if the server did not report it."""
        return self.usage.completion_tokens if self.usage else None
