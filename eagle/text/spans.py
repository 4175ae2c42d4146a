"""Label each part of a growing answer as thought, content, call or mark.

transformers' `ResponseParser` decides where each region opens and closes. Its events hold a
region's text, but neither its place nor the marks around it. A stop string needs the place, and a
call that cannot be read needs its marks back. So `SpanReader` follows the events with a cursor.
"""

import json
import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from transformers.utils.chat_parsing import ResponseParser
from transformers.utils.chat_parsing.response_templates import load_response_template

from eagle.text.pieces import TAG

ResponseTemplate = Mapping[str, Any]  # It is a response template in transformers' format.
# A span is "unclaimed" if it lies outside every region, in a template whose content has a region.
Kind = Literal["thought", "content", "call", "mark", "unclaimed"]

THOUGHT_FIELDS = ("reasoning_content", "thinking", "reasoning")
CALLS_FIELD = "tool_calls"
_UNCLAIMED_FIELD = "unclaimed"
_DELIMITER_KEYS = ("open", "open_pattern", "close", "close_pattern")
# Lookbehinds, named groups and classes of characters look like tags, but are none.
_REGEX_SYNTAX = re.compile(r"\(\?<[=!]|\(\?P<\w+>|(?<!\\)\[[^\]]*[\^\\][^\]]*\]")


class Span(NamedTuple):
    """A part of the answer's text. A call's span includes its marks."""

    kind: Kind
    start: int
    text: str

    @property
    def end(self) -> int:
        return self.start + len(self.text)


class CallRegion(NamedTuple):
    body: str  # It is the text between the call's marks.
    is_closed: bool


class SpanReader:
    """Read one answer. The labels do not depend on how the text is cut into pieces."""

    def __init__(self, template: ResponseTemplate, prompt: str) -> None:
        regions = load_response_template(_without_parsing(template))
        self._regions = regions
        self._tags_of_calls = tags_in(template["fields"].get(CALLS_FIELD, {}))
        self._parser = ResponseParser(regions, prefix="")
        # The prompt may have begun the answer's turn, for example by opening a thought.
        has_anchor = regions.start_anchor_re.search(prompt)
        self._turn_start: str = regions.truncate_past_last_anchor(prompt) if has_anchor else ""
        self.call_regions: list[CallRegion] = []
        self._text = ""  # The cursor is a place in this text.
        self._cursor = 0
        self._answer_end: int | None = None
        self._open_field: str | None = None
        self._body_start = 0
        self._follows_mark = False
        self._spans: list[Span] = []
        self.feed(self._turn_start)

    @property
    def turn(self) -> str:
        """All that the parser has read: the prompt's part of the turn, the answer and its end."""
        return self._text

    @property
    def answer(self) -> str:
        """The answer's text so far."""
        return self._text[len(self._turn_start) : self._answer_end]

    @property
    def labelled_length(self) -> int:
        """This much of the answer has its labels. The text after it may yet become a mark."""
        return max(0, self._cursor - len(self._turn_start))

    @property
    def is_in_thought(self) -> bool:
        return self._open_field in THOUGHT_FIELDS

    def feed(self, text: str) -> list[Span]:
        """Add to the answer, and return the spans that have become certain."""
        self._text += text
        self._spans = []
        self._follow(self._parser.feed(text))
        return self._spans

    def finish(self, end_token: str = "") -> list[Span]:
        """Return the last spans. The token that ended the answer may close a call."""
        self._answer_end = len(self._text)
        self.feed(end_token if end_token in self._tags_of_calls else "")
        _, events = self._parser.finalize()
        self._follow(events)
        self._advance(len(self._text), "mark")
        return self._spans

    def _follow(self, events: list[dict[str, Any]]) -> None:
        for event in events:
            name = event["field"]
            if name == self._regions.implicit:
                if event["type"] == "region_chunk":
                    self._skip_marks_between_regions()
                    self._take_text(event["text"], _kind_of(name))
            elif event["type"] == "region_open":
                self._open(name)
            elif event["type"] == "region_chunk":
                self._take_text(event["text"], _kind_of(name))
            else:
                self._close(name)

    def _skip_marks_between_regions(self) -> None:
        """The parser drops these marks without an event."""
        pattern = self._regions.fields[self._regions.implicit].close_re
        while pattern and (mark := pattern.match(self._text, self._cursor)) and mark[0]:
            self._advance(mark.end(), "mark")

    def _open(self, name: str) -> None:
        mark = self._regions.fields[name].open_re.search(self._text, self._cursor)
        self._advance(mark.start(), "mark")
        self._advance(mark.end(), "call" if name == CALLS_FIELD else "mark")
        self._open_field = name
        self._body_start = self._cursor

    def _close(self, name: str) -> None:
        pattern = self._regions.fields[name].close_re
        mark = pattern and pattern.match(self._text, self._cursor)
        if name == CALLS_FIELD:
            body = self._text[self._body_start : self._cursor]
            self.call_regions.append(CallRegion(body, is_closed=bool(mark) or pattern is None))
        if mark:
            self._advance(mark.end(), "call" if name == CALLS_FIELD else "mark")
            self._open_field = None

    def _take_text(self, text: str, kind: Kind) -> None:
        end = self._cursor + len(text)
        if self._follows_mark and kind != "call":  # Whitespace after a mark belongs to the mark.
            self._advance(end - len(text.lstrip()), "mark")
        self._advance(end, kind)

    def _advance(self, end: int, kind: Kind) -> None:
        """Move the cursor, and label what it passes. The prompt and the end token get no span."""
        if end <= self._cursor:
            return
        start = max(self._cursor, len(self._turn_start))
        stop = end if self._answer_end is None else min(end, self._answer_end)
        if text := self._text[start:stop]:
            self._spans.append(Span(kind, start - len(self._turn_start), text))
        self._cursor = end
        self._follows_mark = kind in ("mark", "call")


def tags_in(fields: Mapping[str, Any]) -> frozenset[str]:
    """Return the tags, such as </think>, that some fields of a response template look for."""
    patterns = json.dumps(fields, ensure_ascii=False)
    literal = _REGEX_SYNTAX.sub(" ", patterns.replace("\\\\", "\\")).replace("\\", "")
    return frozenset(TAG.findall(literal))


def _kind_of(field: str) -> Kind:
    if field in THOUGHT_FIELDS:
        return "thought"
    if field == CALLS_FIELD:
        return "call"
    return "unclaimed" if field == _UNCLAIMED_FIELD else "content"


def _without_parsing(template: ResponseTemplate) -> dict[str, Any]:
    """Return a template with the same regions, in which no region can fail and no text is lost."""
    fields = {}
    for name, field in template["fields"].items():
        delimiters = {key: field[key] for key in _DELIMITER_KEYS if key in field}
        # transformers allows a pattern's named groups only in a field that has a transform.
        fields[name] = delimiters | {"transform": "{content}"}
    if all("open" in field or "open_pattern" in field for field in fields.values()):
        fields[_UNCLAIMED_FIELD] = {}
    return {**template, "fields": fields}
