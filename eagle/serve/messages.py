"""Split a chat answer, as it streams, into its thought, its content and its tool calls."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from eagle.targets.template import Marks
from eagle.targets.tool_calls import Call, CallFormat, Tools


@dataclass
class Parts:
    reasoning: str = ""
    content: str = ""
    calls: list[Call] = field(default_factory=list)


class MessageParser(Protocol):
    def feed(self, text: str, *, is_last: bool) -> Parts:
        """Return what has become certain. The result does not depend on how the text is cut."""


class MarkParser:
    """It follows the marks that the chat template shows. Calls are given whole, at the end."""

    def __init__(self, marks: Marks, calls: CallFormat | None, tools: Tools) -> None:
        self._opening, self._closing = marks.thought_opening.strip(), marks.thought_closing.strip()
        self._lead = marks.lead.strip()
        self._calls, self._tools = calls if tools else None, tools
        self._state: Literal["start", "thought", "content", "calls"] = "start"
        self._may_think = True
        self._rest, self._strips = "", False  # The whitespace around a mark is not content.
        if marks.answer_starts_in_thought:
            self._state, self._strips = "thought", True

    def feed(self, text: str, *, is_last: bool) -> Parts:
        parts = Parts()
        self._rest += text
        while self._advance(parts, is_last):
            pass
        if is_last and self._state == "calls" and self._calls:
            parts.calls = self._calls.read(self._rest, self._tools)
            parts.content += "" if parts.calls else self._rest
        return parts

    def _advance(self, parts: Parts, is_last: bool) -> bool:
        """Read on in the present state. Return whether the state has changed."""
        if self._strips:
            self._rest = self._rest.lstrip()
            self._strips = not self._rest
        if self._state == "start":
            return self._start(is_last)
        if self._state == "calls":
            return False
        call = self._calls.opening if self._calls else ""
        is_thought = self._state == "thought"
        text, mark = self._until([self._closing if is_thought else "", call], is_last)
        if is_thought:
            parts.reasoning += text
        else:
            parts.content += text
        if mark == call and mark:
            self._state = "calls"
        elif mark:
            self._rest = self._rest.lstrip().removeprefix(mark)
            self._state, self._strips, self._may_think = "start", True, False
        return bool(mark)

    def _start(self, is_last: bool) -> bool:
        head, bare_calls = self._rest.lstrip(), self._calls and not self._calls.opening
        marks = [mark for mark in (self._opening, self._lead) if mark and self._may_think]
        found = next((mark for mark in marks if head.startswith(mark)), None)
        if not (found or is_last):
            is_open = any(mark.startswith(head) for mark in marks)
            if is_open or (not head and (bare_calls or self._strips)):
                return False
        if found:
            self._state = "thought" if found == self._opening else "start"
            self._rest, self._strips, self._may_think = head[len(found) :], True, False
        else:
            self._state = "calls" if bare_calls and head.startswith("{") else "content"
        return True

    def _until(self, marks: Sequence[str], is_last: bool) -> tuple[str, str | None]:
        """Take the text before the first mark, or all that cannot be the start of one."""
        marks, rest = [mark for mark in marks if mark], self._rest
        place, found = min(
            ((rest.find(m), m) for m in marks if m in rest), default=(len(rest), None)
        )
        if not (found or is_last):
            near = range(max(0, place - max(map(len, marks), default=0)), place)
            place = next((n for n in near if any(m.startswith(rest[n:]) for m in marks)), place)
        text = rest[:place].rstrip() if found or (marks and not is_last) else rest[:place]
        self._rest = rest[len(text) :]
        return text, found


class ResponseTemplateParser:
    """It follows the response template that a tokenizer ships, with transformers' own parser."""

    def __init__(self, tokenizer: Any, prompt: str, tools: Tools) -> None:
        declared = [{"name": name, "parameters": schema} for name, schema in tools.items()]
        self._parser = tokenizer.get_response_parser(prefix=prompt, tools=declared)
        self._tools, self._unsent, self._has_failed = tools, "", False

    def feed(self, text: str, *, is_last: bool) -> Parts:
        if self._has_failed:
            return Parts(content=text)
        parts = Parts()
        try:
            self._take(self._parser.feed(text), parts)
            if is_last:
                message, events = self._parser.finalize()
                self._take(events, parts)
                functions = [each["function"] for each in message.get("tool_calls") or ()]
                calls = [Call(each["name"], each["arguments"]) for each in functions]
                parts.calls = calls if all(each.name in self._tools for each in calls) else []
                parts.content += "" if parts.calls else self._unsent
        except (ValueError, LookupError, TypeError):  # The model wrote a malformed call.
            parts.content += self._unsent or text
            self._has_failed = True
        return parts

    def _take(self, events: Sequence[dict[str, Any]], parts: Parts) -> None:
        for event in (each for each in events if each["type"] == "region_chunk"):
            if event["field"] == "content":
                parts.content += event["text"]
            elif event["field"] == "tool_calls":
                self._unsent += event["text"]
            else:
                parts.reasoning += event["text"]
