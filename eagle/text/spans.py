"""Label each part of a growing answer as thought, content, call or mark.

The *thought* is the model's reasoning, the *content* is its reply, and a *call* is a tool call.
Each of those is a *region* of the text, delimited by *marks* such as `<think>`.

A response template has a *field* for each kind of region, which gives the region's marks. The
*default field* has no opening mark, and takes all the text outside the other regions. Usually that
field is the content. If the content has an opening mark too, such text is labelled *unclaimed*.

transformers' parser decides where each region opens and closes. Its events hold a region's text,
but neither its offset nor the marks around it. The offset is needed to cut the text at a stop
string. The marks are needed to return a malformed call as ordinary text. So `SpanReader` tracks its
own position in the text as it follows the events.
"""

import json
import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from eagle.text.pieces import TAG
from eagle.text.response_parser import Event, RegionParser, ResponseTemplate

Kind = Literal["thought", "content", "call", "mark", "unclaimed"]

THOUGHT_FIELDS = ("reasoning_content", "thinking", "reasoning")
CALLS_FIELD = "tool_calls"
_UNCLAIMED_FIELD = "unclaimed"
_DELIMITER_KEYS = ("open", "open_pattern", "close", "close_pattern")
# `tags_in` searches regular expressions for bracketed marks, such as <think> or [TOOL_CALLS].
# Lookbehinds, named groups and character classes have such brackets too. This pattern finds that
# regex syntax, so that it can be removed before the search.
_REGEX_SYNTAX = re.compile(r"\(\?<[=!]|\(\?P<\w+>|(?<!\\)\[[^\]]*[\^\\][^\]]*\]")


class Span(NamedTuple):
    """A labelled part of the answer's text. The marks around a call count as a part of the call."""

    kind: Kind
    start: int
    text: str

    @property
    def end(self) -> int:
        return self.start + len(self.text)


class CallRegion(NamedTuple):
    """The text between the marks of one call, or of one list of calls."""

    body: str
    is_closed: bool
    """False if the answer ended before the closing mark."""


class SpanReader:
    """Labels the text of one answer. The labels do not depend on how the text is cut up."""

    def __init__(self, template: ResponseTemplate, prompt: str) -> None:
        self.call_regions: list[CallRegion] = []
        self._parser = RegionParser(_with_only_delimiters(template))
        self._call_tags = tags_in(template["fields"].get(CALLS_FIELD, {}))

        # This is the text of the assistant's turn, including any start of it that was in the
        # prompt. The offsets below are positions in `_turn_text`.
        self._turn_text = ""
        self._cursor = 0  # All the text before the cursor has been labelled.
        self._answer_end: int | None = None  # `finish` sets this.
        self._body_start = 0  # The open region's text starts here, just after its opening mark.
        self._open_field: str | None = None  # This names the field whose region is open.
        # If the cursor is just after a mark, any whitespace there counts as a part of that mark.
        self._follows_mark = False
        self._new_spans: list[Span] = []

        # The prompt may have begun the answer's turn, for example by opening a thought.
        turn_start = self._parser.turn_start_in(prompt)
        self._answer_start = len(turn_start)
        self.feed(turn_start)

    @property
    def turn(self) -> str:
        """All that the parser has read: the end of the prompt, the answer, and any end token."""
        return self._turn_text

    @property
    def answer(self) -> str:
        """The answer's text so far."""
        return self._turn_text[self._answer_start : self._answer_end]

    @property
    def labelled_length(self) -> int:
        """The number of the answer's characters that are labelled. The rest may begin a mark."""
        return max(0, self._cursor - self._answer_start)

    @property
    def is_in_thought(self) -> bool:
        return self._open_field in THOUGHT_FIELDS

    def feed(self, text: str) -> list[Span]:
        """Append `text` to the answer, and return the new spans whose labels are now final."""
        self._turn_text += text
        self._new_spans = []
        self._follow(self._parser.feed(text))
        return self._new_spans

    def finish(self, end_token: str = "") -> list[Span]:
        """End the answer, and return its last spans.

        `end_token` is the text of the token that ended the answer. In some formats, that token is
        also the closing mark of a call.
        """
        # The end token is parsed, but is not a part of the answer, so the answer ends before it.
        self._answer_end = len(self._turn_text)
        self.feed(end_token if end_token in self._call_tags else "")
        self._follow(self._parser.finish())
        # The parser drops some marks without an event. Any text still unlabelled is such a mark.
        # `_label_up_to` leaves the end token out of the span.
        self._label_up_to(len(self._turn_text), "mark")
        return self._new_spans

    def _follow(self, events: list[Event]) -> None:
        """Move the cursor over the text that the parser's events stand for."""
        for event in events:
            field = event["field"]
            is_default_field = field == self._parser.default_field
            if event["type"] == "region_chunk":
                if is_default_field:
                    self._skip_marks_between_regions()
                self._label_text(event["text"], _kind_of(field))
            elif is_default_field:
                # The default field has no opening mark, and `_skip_marks_between_regions` handles
                # its closing marks.
                continue
            elif event["type"] == "region_open":
                self._open_region(field)
            else:
                self._close_region(field)

    def _skip_marks_between_regions(self) -> None:
        """Move the cursor past any closing marks of the default field, which is usually content.

        The parser drops those marks without an event, so the cursor would otherwise fall behind.
        """
        pattern = self._parser.closing_pattern(self._parser.default_field)
        if pattern is None:
            return
        while True:
            mark = pattern.match(self._turn_text, self._cursor)
            if not mark or mark.end() == self._cursor:
                return
            self._label_up_to(mark.end(), "mark")

    def _open_region(self, field: str) -> None:
        mark = self._parser.opening_pattern(field).search(self._turn_text, self._cursor)
        self._label_up_to(mark.start(), "mark")
        self._label_up_to(mark.end(), _kind_of_marks(field))
        self._open_field = field
        self._body_start = self._cursor

    def _close_region(self, field: str) -> None:
        """Move the cursor past a region's closing mark.

        The mark may be missing, because the parser also closes a region when the answer ends.
        `_open_field` then stays set, so that `is_in_thought` still shows an unfinished thought.
        """
        pattern = self._parser.closing_pattern(field)
        mark = pattern.match(self._turn_text, self._cursor) if pattern else None
        if field == CALLS_FIELD:
            body = self._turn_text[self._body_start : self._cursor]
            is_closed = mark is not None or pattern is None
            self.call_regions.append(CallRegion(body, is_closed))
        if mark:
            self._label_up_to(mark.end(), _kind_of_marks(field))
            self._open_field = None

    def _label_text(self, text: str, kind: Kind) -> None:
        """Label `text`, which is at the cursor. Whitespace after a mark belongs to that mark.

        A call is the exception. All of it is labelled "call", including its marks and whitespace.
        """
        end = self._cursor + len(text)
        if self._follows_mark and kind != "call":
            self._label_up_to(end - len(text.lstrip()), "mark")
        self._label_up_to(end, kind)

    def _label_up_to(self, end: int, kind: Kind) -> None:
        """Move the cursor to `end`, and record the text that it passes as a span of `kind`.

        Text that belongs to the prompt or to the end token is left out of the span.
        """
        if end <= self._cursor:
            return
        span_start = max(self._cursor, self._answer_start)
        span_end = end if self._answer_end is None else min(end, self._answer_end)
        if span_start < span_end:
            text = self._turn_text[span_start:span_end]
            self._new_spans.append(Span(kind, span_start - self._answer_start, text))

        self._cursor = end
        # A call's marks are labelled "call" too, so the text after a call also follows a mark.
        self._follows_mark = kind in ("mark", "call")


def tags_in(fields: Mapping[str, Any]) -> frozenset[str]:
    """Return the tags, such as </think>, that occur in the patterns of a response template."""
    as_json = json.dumps(fields, ensure_ascii=False)
    patterns = as_json.replace("\\\\", "\\")  # JSON has doubled each backslash.
    literal_text = _REGEX_SYNTAX.sub(" ", patterns).replace("\\", "")
    return frozenset(TAG.findall(literal_text))


def _kind_of(field: str) -> Kind:
    """Return the label of the text inside a field's region."""
    if field in THOUGHT_FIELDS:
        return "thought"
    if field == CALLS_FIELD:
        return "call"
    if field == _UNCLAIMED_FIELD:  # This field takes the text that lies outside all marks.
        return "unclaimed"
    return "content"


def _kind_of_marks(field: str) -> Kind:
    """Return the label of the marks that open and close a field's region."""
    return "call" if field == CALLS_FIELD else "mark"


def _with_only_delimiters(template: ResponseTemplate) -> dict[str, Any]:
    """Return a template that finds the same regions, but does not parse their text.

    No region can then fail to parse. If every field has an opening mark, an "unclaimed" field is
    added to catch the text outside all regions.
    """
    fields = {}
    for name, field in template["fields"].items():
        delimiters = {key: field[key] for key in _DELIMITER_KEYS if key in field}
        # transformers allows a pattern's named groups only in a field that has a transform.
        fields[name] = delimiters | {"transform": "{content}"}

    if all("open" in field or "open_pattern" in field for field in fields.values()):
        fields[_UNCLAIMED_FIELD] = {}
    return {**template, "fields": fields}
