"""A script is the side of a conversation that the target does not write.

Evaluation and distillation follow a script: they give the target the messages up to the first
question, add its answer, go on to the next question, and so on.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

# A message has a role and a content, which is a text or a list of text and image parts. An answer
# may also have reasoning_content and tool_calls.
Message = dict[str, Any]
# Where a message's content must be one string, its parts are joined with this, as in vLLM.
PART_SEPARATOR = "\n"


def text_of(message: Mapping[str, Any]) -> str:
    """Return a message's text as one string, whether it is stored as a text or as parts."""
    content = message.get("content")
    if not content:
        return ""
    if isinstance(content, list):
        return PART_SEPARATOR.join(part["text"] for part in content if "text" in part)
    return str(content)


@dataclass(frozen=True)
class Script:
    """The system's and the user's messages. The target answers each message of the user."""

    messages: list[Message]
    variables: dict[str, Any] = field(default_factory=dict)
    """The variables that the chat template gets besides the messages, such as `tools`."""

    @classmethod
    def of(cls, turns: Sequence[str]) -> Self:
        """Return the script in which the user says each of `turns`."""
        return cls([{"role": "user", "content": text} for text in turns])

    @property
    def turns(self) -> list[str]:
        """The text of each of the user's messages."""
        return [text_of(message) for message in self.messages if message["role"] == "user"]

    def with_system(self, system_prompt: str | None) -> Self:
        """Return a copy that starts with `system_prompt`. It replaces a leading system message."""
        if not system_prompt:
            return self

        other_messages = self.messages
        if other_messages[0]["role"] == "system":
            other_messages = other_messages[1:]
        system_message = {"role": "system", "content": system_prompt}
        return replace(self, messages=[system_message, *other_messages])

    def history(self, answers: Sequence[str | Message]) -> list[Message]:
        """Return the conversation so far, given the target's `answers` to the first turns.

        The result ends with the first message of the user that has no answer yet, if there is one.
        """
        history = []
        unused_answers = iter(answers)
        for message in self.messages:
            history.append(message)
            if message["role"] != "user":
                continue

            answer = next(unused_answers, None)
            if answer is None:
                break
            if isinstance(answer, str):
                answer = {"role": "assistant", "content": answer}
            history.append(answer)
        return history
