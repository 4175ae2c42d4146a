"""Read what an output file of `eagle distill` already holds, so that a run can add to it."""

from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel

from eagle.conversations.schema import DISTILLED_FORMAT_VERSION
from eagle.errors import require, some_of
from eagle.migrations import changed_options, distillation_options
from eagle.utils.appending import prepare_to_append
from eagle.utils.records import stream_records


class _StoredLine(BaseModel):
    """The fields of a line that are needed to resume a run."""

    format_version: int | None = None
    id: Any = None
    messages: Any = None
    asked: str | None = None
    """A hash of the prompt, or None if the target wrote the prompt itself."""
    ended_early: str | None = None
    """Why the conversation lacks its later turns, if it does."""
    made_with: dict[str, Any] | None = None
    """The settings that decided the text, such as the model and the sampling options."""


class WrittenConversation(NamedTuple):
    """What a resumed run remembers of a conversation that the file already holds."""

    id: int
    prompt_digest: str | None
    num_answers: int
    ended_early: str | None
    """Why the conversation lacks its later turns, if it does."""


def settings_of_first_conversation(path: Path) -> dict[str, Any]:
    """Return the settings of the file's first conversation, or an empty dict for a new file."""
    if not path.exists():
        return {}
    for _, line in stream_records(path, _StoredLine, lambda torn_line: None):
        return line.made_with or {}
    return {}


def open_for_appending(path: Path, made_with: dict[str, Any]) -> list[WrittenConversation]:
    """Return the file's conversations. Each must have been made with the settings `made_with`.

    This also removes a last line that a killed run left unfinished.
    """
    conversations = []
    torn_lines: list[str] = []
    if path.exists():
        for _, line in stream_records(path, _StoredLine, torn_lines.append):
            _check_line(line, made_with, path)
            answers = [message for message in line.messages if _is_answer(message)]
            conversations.append(
                WrittenConversation(line.id, line.asked, len(answers), line.ended_early)
            )
    prepare_to_append(path, torn=bool(torn_lines))
    return conversations


def _check_line(line: _StoredLine, made_with: dict[str, Any], path: Path) -> None:
    require(
        line.format_version in range(1, DISTILLED_FORMAT_VERSION + 1)
        and line.made_with
        and type(line.id) is int
        and isinstance(line.messages, list),
        f"{path} was not written by this version's eagle distill; choose another --output",
    )
    changed = changed_options(distillation_options(line.made_with or {}), made_with)
    require(
        not changed,
        f"{path} was made with a different {some_of(changed)}; choose another --output",
    )


def _is_answer(message: object) -> bool:
    return isinstance(message, dict) and message.get("role") == "assistant"
