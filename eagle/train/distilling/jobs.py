"""A `Job` is a conversation for `eagle distill` to write. An `Answerer` writes its answers."""

import hashlib
import itertools
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from eagle.conversations.image_parts import with_hashes_for_images
from eagle.conversations.schema import DISTILLED_FORMAT_VERSION, Decoded
from eagle.conversations.script import Message, Script
from eagle.errors import BadImage
from eagle.options import template_variables
from eagle.train.data.conversations import read_conversations
from eagle.train.data.earlier_formats import messages_of_format_1
from eagle.train.data.skipped import Skipped
from eagle.train.options import DistillOptions

_DEFAULT_COUNT_WITHOUT_PROMPTS = 1000


@dataclass(eq=False)
class Job:
    """One conversation to write. An `Answerer` fills in `answers` and the fields below it."""

    id: int
    """The conversation's number, from which its seeds are derived."""
    location: str
    """The file and line of its prompt, for messages."""
    script: Script
    """The user's side of the conversation. If it is empty, the target writes the prompt too."""
    prompt_digest: str | None = None
    """A hash of the user's prompt, by which a resumed run notices changed prompts."""
    format_1_digest: str | None = None
    """The prompt's hash as format 1 of the output file computed it, for resuming such a file."""
    answers: list[Message] = field(default_factory=list)
    decoded: list[Decoded] = field(default_factory=list)
    """The token ids of each answer. The list ends early if a server gave no ids for an answer."""
    stop_reasons: list[str] = field(default_factory=list)
    """Why each answer ended."""
    refusal: str | None = None
    """Why the conversation ended before its last turn. The answers so far are kept."""

    def history(self) -> list[Message]:
        """Return the messages that prompt the next answer."""
        return self.script.history(self.answers)

    def template_fields(self) -> dict[str, Any]:
        """Return the chat template's variables as fields for a server request or an output line."""
        variables = dict(self.script.variables)
        tools = variables.pop("tools", None)
        fields = {"tools": tools, "chat_template_kwargs": variables}
        return {name: value for name, value in fields.items() if value}

    def record(self, made_with: dict[str, Any]) -> dict[str, Any]:
        """Return this conversation as a line of the output file. It ends with the last answer."""
        *earlier_answers, last_answer = self.answers
        record = {
            "format_version": DISTILLED_FORMAT_VERSION,
            "id": self.id,
            "messages": [*self.script.history(earlier_answers), last_answer],
            **self.template_fields(),
            "decoded": [decoded.model_dump(exclude_none=True) for decoded in self.decoded],
            "stop_reason": self.stop_reasons[-1],
        }
        if self.refusal:
            record["ended_early"] = self.refusal
        return record | {"asked": self.prompt_digest, "made_with": made_with}


class Answerer(Protocol):
    """Writes the answers of conversations."""

    made_with: dict[str, Any]
    """Every setting that decides the text. A file can be resumed only with the same settings."""

    def answer(self, jobs: Iterator[Job], on_wait: Callable[[int], None]) -> Iterator[Job]:
        """Work on many jobs at once, and yield the finished jobs in their original order.

        `on_wait` is called often, with the number of finished jobs that have not been yielded yet.
        """


def count_jobs(options: DistillOptions) -> int | None:
    """Return the number of conversations to write, or None if that is all of --prompts."""
    if options.count:
        return options.count
    return _DEFAULT_COUNT_WITHOUT_PROMPTS if options.prompts is None else None


def read_jobs(options: DistillOptions, skipped: Skipped) -> Iterator[Job]:
    """Yield every job of a run, and add the prompts that cannot be used to `skipped`."""
    variables = template_variables(options.chat_template_kwargs)
    if options.prompts is None:
        jobs = _jobs_without_prompts(variables)
    else:
        jobs = _jobs_from_prompts(options.prompts, options, variables, skipped)
    return itertools.islice(jobs, count_jobs(options))


def _jobs_without_prompts(variables: dict[str, Any]) -> Iterator[Job]:
    for number in itertools.count():
        yield Job(number, f"conversation {number}", Script([], variables))


def _jobs_from_prompts(
    source: str, options: DistillOptions, variables: dict[str, Any], skipped: Skipped
) -> Iterator[Job]:
    rows = read_conversations(source, skipped, options.data_config, options.data_split)
    for number, (location, conversation) in enumerate(rows):
        script = conversation.script
        if not script.turns:
            skipped.add(location, "preformatted or tokenized text has no prompt to answer again")
            continue

        # A resumed run compares each prompt's hash with the hash stored in the output file. That
        # file may be in the older format 1, which hashed only roles and texts, so both hashes are
        # computed.
        format_1_prompt = [
            message
            for message in messages_of_format_1(conversation)
            if message["role"] in ("system", "user")
        ]
        # The present hash also covers the row's own template variables, if it has any.
        try:
            hashed_script = with_hashes_for_images(script)
        except BadImage as error:
            skipped.add(location, error)
            continue
        prompt = vars(hashed_script) if script.variables else hashed_script.messages
        yield Job(
            id=number,
            location=location,
            script=replace(script, variables=script.variables | variables),
            prompt_digest=_digest(prompt),
            format_1_digest=_digest(format_1_prompt),
        )


def _digest(prompt: object) -> str:
    return hashlib.sha256(json.dumps(prompt).encode()).hexdigest()[:16]
