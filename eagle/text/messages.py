"""Turn an answer's text into a message with a thought, content and calls, whole or as a stream."""

from dataclasses import dataclass, field
from typing import Any

from eagle.text.spans import CALLS_FIELD, ResponseTemplate, Span, SpanReader, tags_in
from eagle.text.tool_calls import Call, Tools, read_calls


@dataclass
class Parts:
    """A message, or the part of one that a stream has just made certain."""

    thought: str = ""
    content: str = ""
    calls: list[Call] = field(default_factory=list)


class MessageReader:
    """Read one answer. The message does not depend on how the text is cut into pieces.

    Calls are given together, at the end. If any of them cannot be read, then none is made, and the
    text from the first call on is content.
    """

    def __init__(self, template: ResponseTemplate, prompt: str, tools: Tools) -> None:
        self._template = template if tools else without_calls(template)
        self._tools = tools
        self._reader = SpanReader(self._template, prompt)
        # Whitespace at the end of a part is held back, and is dropped if only marks follow it.
        self._held_whitespace = {"thought": "", "content": ""}
        self._held_spans: list[Span] = []  # These are the spans from the first call on.
        self._last_span: Span | None = None
        self._unclaimed_start: int | None = None
        self._has_content = False

    def feed(self, text: str) -> Parts:
        """Add to the answer, and return what has become certain."""
        parts = Parts()
        self._take(self._reader.feed(text), parts)
        return parts

    def finish(self, text: str = "", end_token: str = "") -> Parts:
        """Add the last of the answer, and return all that has not been returned yet."""
        parts = self.feed(text)
        self._take(self._reader.finish(end_token), parts)
        if self._held_spans:
            parts.calls = self._read_calls()
        if parts.calls:
            for span in self._held_spans:
                self._add(span, parts)
        elif (unread_start := self._unread_start()) is not None:
            self._add(Span("content", unread_start, self._reader.answer[unread_start:]), parts)
        if self._last_span and self._last_span.kind == "content":
            parts.content += self._held_whitespace["content"]
        return parts

    def _take(self, spans: list[Span], parts: Parts) -> None:
        for span in spans:
            if self._held_spans or span.kind == "call":
                self._held_spans.append(span)
            else:
                self._add(span, parts)

    def _add(self, span: Span, parts: Parts) -> None:
        self._last_span = span
        if span.kind == "thought":
            parts.thought += self._released(span)
            self._unclaimed_start = None
        elif span.kind == "content":
            parts.content += self._released(span)
            self._has_content = True
        elif span.kind == "unclaimed" and self._unclaimed_start is None:
            self._unclaimed_start = span.start

    def _released(self, span: Span) -> str:
        text = self._held_whitespace[span.kind] + span.text
        visible = text.rstrip()
        self._held_whitespace[span.kind] = text[len(visible) :]
        return visible

    def _unread_start(self) -> int | None:
        """Return where the text starts that could not be read, and that therefore is content."""
        if self._unclaimed_start is not None and not self._has_content:
            return None if self._reader.is_in_thought else self._unclaimed_start
        return self._held_spans[0].start if self._held_spans else None

    def _read_calls(self) -> list[Call]:
        # A call's mark among the content shows that a call was malformed, or has closed too early.
        content = "".join(span.text for span in self._held_spans if span.kind == "content")
        if any(tag in content for tag in tags_in(self._template["fields"][CALLS_FIELD])):
            return []
        return read_calls(self._template, self._reader.turn, self._reader.call_regions, self._tools)


def without_calls(template: ResponseTemplate) -> ResponseTemplate:
    """Return the template for an answer that was offered no tools."""
    fields: dict[str, Any] = dict(template["fields"])
    fields.pop(CALLS_FIELD, None)
    return {**template, "fields": fields or {"content": {}}}
