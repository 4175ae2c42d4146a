"""The conversations to write, and the interface of what answers them."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, Protocol

from eagle.conversations.schema import DISTILLED_FORMAT_VERSION, Decoded
from eagle.conversations.script import Message, Script
from eagle.options import template_variables
from eagle.train.data.conversations import read_conversations
from eagle.train.data.earlier_formats import messages_of_format_1
from eagle.train.data.skipped import Skipped
from eagle.train.options import DistillOptions

OWN_PROMPTS = 1000


@dataclass(eq=False)
class Job:
    id: int
    where: str
    script: Script  # If it has no messages, the target writes the prompt too.
    asked: str | None = None  # A digest of the script, if the user gave it.
    asked_in_format_1: str | None = None
    answers: list[Message] = field(default_factory=list)
    decoded: list[Decoded] = field(default_factory=list)  # Of the first answers, or of all.
    stop_reasons: list[str] = field(default_factory=list)  # One for each answer.
    refusal: str | None = None  # Why it ended early. Any turns so far are kept.

    def history(self) -> list[Message]:
        """Return the messages that prompt the next answer."""
        return self.script.history(self.answers)

    def template_fields(self) -> dict[str, Any]:
        """Return the template's variables, as both a request and a stored line hold them."""
        variables = dict(self.script.variables)
        tools = variables.pop("tools", None)
        fields = {"tools": tools, "chat_template_kwargs": variables}
        return {name: value for name, value in fields.items() if value}

    def record(self, made_with: dict[str, Any]) -> dict[str, Any]:
        """Return the conversation up to its last answer, in the form that training reads."""
        return {
            "format_version": DISTILLED_FORMAT_VERSION,
            "id": self.id,
            "messages": [*self.script.history(self.answers[:-1]), self.answers[-1]],
            **self.template_fields(),
            "decoded": [each.model_dump(exclude_none=True) for each in self.decoded],
            "stop_reason": self.stop_reasons[-1],
            **({"ended_early": self.refusal} if self.refusal else {}),
            "asked": self.asked,
            "made_with": made_with,
        }


class Answerer(Protocol):
    made_with: dict[str, Any]  # All that decides the text. A resumed file must have the same.

    def answer(self, jobs: Iterator[Job]) -> Iterator[Job]:
        """Work on many jobs at once, and yield each when it has ended, in their order."""


def read_jobs(options: DistillOptions, skipped: Skipped) -> Iterator[Job]:
    variables = template_variables(options.chat_template_kwargs)
    if options.prompts is None:
        numbers = range(options.count or OWN_PROMPTS)
        return (Job(n, f"conversation {n}", Script([], variables)) for n in numbers)

    def given(prompts: str) -> Iterator[Job]:
        rows = read_conversations(prompts, skipped, options.data_config, options.data_split)
        for number, (where, conversation) in enumerate(rows):
            if not (script := conversation.script).turns:
                skipped.add(where, "preformatted or tokenized text has no prompt to answer again")
                continue
            before = messages_of_format_1(conversation)
            before = [each for each in before if each["role"] in ("system", "user")]
            asked = _digest(vars(script) if script.variables else script.messages)
            script = replace(script, variables=script.variables | variables)
            yield Job(number, where, script, asked, _digest(before))

    return islice(given(options.prompts), options.count)


def _digest(asked: object) -> str:
    return hashlib.sha256(json.dumps(asked).encode()).hexdigest()[:16]
