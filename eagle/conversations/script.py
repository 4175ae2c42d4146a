"""The side of a conversation that the target does not write."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

# A message has a role and a content, which is a text or a list of text parts. An answer may also
# have reasoning_content and tool_calls.
Message = dict[str, Any]
PART_SEPARATOR = "\n"  # vLLM joins parts with this too, if the template does not take a list.


def text_of(message: Mapping[str, Any]) -> str:
    content = message.get("content") or ""
    if isinstance(content, list):
        return PART_SEPARATOR.join(part.get("text", "") for part in content)
    return str(content)


@dataclass(frozen=True)
class Script:
    """The system's and the user's messages. The target answers each message of the user."""

    messages: list[Message]
    variables: dict[str, Any] = field(default_factory=dict)  # For the template, such as `tools`.

    @classmethod
    def of(cls, turns: Sequence[str]) -> Self:
        return cls([{"role": "user", "content": text} for text in turns])

    @property
    def turns(self) -> list[str]:
        return [text_of(message) for message in self.messages if message["role"] == "user"]

    def with_system(self, system_prompt: str | None) -> Self:
        """A system prompt replaces the script's own opening one."""
        if not system_prompt:
            return self
        has_own = self.messages[0]["role"] == "system"
        system = {"role": "system", "content": system_prompt}
        return replace(self, messages=[system, *self.messages[has_own:]])

    def history(self, answers: Sequence[str | Message]) -> list[Message]:
        """Return the messages that prompt the next answer, after those that were given."""
        history, pending = [], iter(answers)
        for message in self.messages:
            history.append(message)
            if message["role"] == "user":
                if (answer := next(pending, None)) is None:
                    break
                history.append(
                    {"role": "assistant", "content": answer} if isinstance(answer, str) else answer
                )
        return history
