"""Split an answer's text into its thought (reasoning), its content (the reply) and tool calls.

The text may be given whole, or piece by piece as it is streamed. *Marks* are the delimiters between
the parts, such as `<think>`. In some formats the content has an opening mark too. Text outside all
marks then belongs to no part, and is called *unclaimed*.
"""

from dataclasses import dataclass, field
from typing import Any

from eagle.text.response_parser import ResponseTemplate
from eagle.text.spans import CALLS_FIELD, Span, SpanReader, tags_in
from eagle.text.tool_calls import Call, Tools, read_calls


@dataclass
class Parts:
    """A whole message or, when streaming, the new part of it that can no longer change."""

    thought: str = ""
    content: str = ""
    calls: list[Call] = field(default_factory=list)


class MessageReader:
    """Reads one answer as a message. The result does not depend on how the text is cut up.

    Calls are returned together, at the end. If any call cannot be parsed, no calls are returned,
    and all the text from the first call on becomes content.
    """

    def __init__(self, template: ResponseTemplate, prompt: str, tools: Tools) -> None:
        self._template = template if tools else without_calls(template)
        self._tools = tools
        self._reader = SpanReader(self._template, prompt)
        # Whitespace at the end of the thought or the content is held back until more text follows.
        # If only marks follow, it is dropped.
        self._held_whitespace = {"thought": "", "content": ""}
        # These spans are held back until it is known whether the calls parse.
        self._spans_from_first_call: list[Span] = []
        self._last_span: Span | None = None
        # This is the offset at which the answer's unclaimed text starts, if it has any.
        self._unclaimed_start: int | None = None
        self._has_content = False

    def feed(self, text: str) -> Parts:
        """Append `text` to the answer, and return the new parts that can no longer change."""
        parts = Parts()
        self._add_or_hold(self._reader.feed(text), parts)
        return parts

    def finish(self, text: str = "", end_token: str = "") -> Parts:
        """Add the answer's last `text`, and return all that has not been returned yet.

        `end_token` is the text of the token that ended the answer. It may be a call's closing mark.
        """
        parts = self.feed(text)
        self._add_or_hold(self._reader.finish(end_token), parts)

        # The spans from the first call on were held back. If the calls parse, only the thought and
        # the content among those spans are added. If not, all their text becomes content.
        if self._spans_from_first_call:
            parts.calls = self._read_calls()
        if parts.calls:
            for span in self._spans_from_first_call:
                self._add(span, parts)
        else:
            self._add_any_unparsed_text(parts)

        ends_in_content = self._last_span and self._last_span.kind == "content"
        if ends_in_content:
            parts.content += self._held_whitespace["content"]
        return parts

    def _add_or_hold(self, spans: list[Span], parts: Parts) -> None:
        for span in spans:
            if self._spans_from_first_call or span.kind == "call":
                self._spans_from_first_call.append(span)
            else:
                self._add(span, parts)

    def _add(self, span: Span, parts: Parts) -> None:
        """Append a span's text to the thought or the content of `parts`.

        A mark or a call appends nothing. For unclaimed text, only its start is noted. That text
        becomes the content if the answer ends without any.
        """
        self._last_span = span
        if span.kind == "thought":
            parts.thought += self._hold_back_whitespace(span)
            self._unclaimed_start = None  # Unclaimed text before the thought is never content.
        elif span.kind == "content":
            parts.content += self._hold_back_whitespace(span)
            self._has_content = True
        elif span.kind == "unclaimed" and self._unclaimed_start is None:
            self._unclaimed_start = span.start

    def _hold_back_whitespace(self, span: Span) -> str:
        """Return the held whitespace and the span's text, but hold back any trailing whitespace."""
        text = self._held_whitespace[span.kind] + span.text
        released = text.rstrip()
        self._held_whitespace[span.kind] = text[len(released) :]
        return released

    def _add_any_unparsed_text(self, parts: Parts) -> None:
        """Append any text that the template could not parse to the content, so it is not lost.

        If the answer has unclaimed text but no content, the appended text starts at the unclaimed
        text. Otherwise it starts at the first of the calls that failed to parse, if there are any.
        """
        if self._unclaimed_start is not None and not self._has_content:
            if self._reader.is_in_thought:
                return  # The answer was cut off inside its thought, so it has no content.
            start = self._unclaimed_start
        elif self._spans_from_first_call:
            start = self._spans_from_first_call[0].start
        else:
            return
        self._add(Span("content", start, self._reader.answer[start:]), parts)

    def _read_calls(self) -> list[Call]:
        """Return the answer's calls, or none if any of them is broken."""
        # If a tag such as </tool_call> appears in the content, a call was malformed or has closed
        # too early.
        content_spans = [span for span in self._spans_from_first_call if span.kind == "content"]
        content = "".join(span.text for span in content_spans)
        call_tags = tags_in(self._template["fields"][CALLS_FIELD])
        if any(tag in content for tag in call_tags):
            return []
        return read_calls(self._template, self._reader.turn, self._reader.call_regions, self._tools)


def without_calls(template: ResponseTemplate) -> ResponseTemplate:
    """Return a template that does not look for calls, for an answer that was offered no tools."""
    fields: dict[str, Any] = dict(template["fields"])
    fields.pop(CALLS_FIELD, None)
    if not fields:
        fields = {"content": {}}
    return {**template, "fields": fields}
