"""Derive the part of a response template that reads calls, from the calls that a template renders.

The chat template renders one call, and then two, whose names and arguments are placeholders. The
text around the placeholders is the template's marks. Four layouts are tried, with any marks:

    object    <tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>, or a list of objects
    named     [TOOL_CALLS]f[ARGS]{"x": 1}
    tagged    <function=f><parameter=x>1</parameter></function>
    Python    <calls>[f(x=1), g()]</calls>

The results are only candidates. `formats.py` keeps the first that reads another rendering right.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from eagle.text.pieces import TAG, loose_pattern, shared_pieces
from eagle.text.tool_calls import Call

Field = dict[str, Any]  # It is one field of a response template.

CALL_ID = "zqcallid1"  # Some templates insist on an id of nine characters.
FIRST_CALL = Call("zqname", {"zqkey": "zqvalue", "zqlater": "zqlast"})
SECOND_CALL = Call("zqother", FIRST_CALL.arguments)

_SPACE = r"\s{0,16}"  # It is bounded for the same reason as in `ANSWER_START`.
_NAME = r"[\w.-]+"
_KEY = r'[^\n<>"]+?'
_JSON_STRING = r'"(?:[^"\\]|\\.)*?"'
_OUTSIDE_STRINGS = r'[^"\\]*?'
_NAME_AND_BODY = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}


class _Marks(NamedTuple):
    """The patterns around the bodies of calls. The examples are of <all><a>1</a><a>2</a></all>."""

    first_opening: str  # <all><a>
    later_opening: str  # <a>
    closing: str  # </a>
    last_closing: str  # </all>

    @classmethod
    def around(cls, before: str, between: str | None, after: str) -> "_Marks":
        """`between` lies between two bodies. It is None if the template renders only one call."""
        between = after + before if between is None else between
        shared = shared_pieces(between, after)
        texts = [before, between[shared:], after[:shared], after[shared:]]
        return cls(*map(_pattern, texts))

    @property
    def opening(self) -> str:
        first = self.first_opening or r"\A"  # Without a mark, only an answer's start is a call.
        if self.later_opening in ("", first):
            return first
        return rf"(?:{first}|(?={self.later_opening})(?<={self.closing}\s*){self.later_opening})"

    def closing_after(self, body: str) -> str:
        """Return a pattern that closes a call only where the text before it matches `body`.

        That keeps a mark inside an argument from closing the call. The mark is looked for first,
        because looking back over the body at every character would take quadratic time.
        """
        if self.closing:
            # The mark after the last call is a part of that call, so that it is not content.
            last = rf"(?:\s*{self.last_closing}|(?=\s*(?:{self.later_opening}|\Z)))"
            ending = self.closing + (last if self.last_closing else "")
            return rf"(?={self.closing})(?<={body}\s*){ending}"
        ends = [rf"(?={self.later_opening})(?<={body}\s*)"] if self.later_opening else []
        if self.last_closing:
            ends.append(rf"(?={self.last_closing})(?<={body}\s*){self.last_closing}")
        return "|".join([*ends, r"\Z"])


def candidate_fields(one_call: str, two_calls: str) -> Iterator[Field]:
    """Each text is what a model writes for its calls, without the end of its turn."""
    if FIRST_CALL.name in one_call:
        for derive in (_object_calls, _named_calls, _tagged_calls, _python_calls):
            if field := derive(one_call, two_calls):
                yield field


def _object_calls(one_call: str, two_calls: str) -> Field | None:
    documents = _json_documents(one_call)
    if not documents:
        return None
    start, end, document = documents[0]
    is_list = isinstance(document, list)
    keys = _name_and_arguments_keys(document[0] if is_list else document)
    if keys is None:
        return None
    between = None
    if len(both := _json_documents(two_calls)) == 2:
        between = two_calls[both[0].end : both[1].start]
    marks = _Marks.around(one_call[:start], between, one_call[end:])
    scope = "" if is_list else "content."
    function: Any = {"name": f"{{{scope}{keys[0]}}}", "arguments": f"{{{scope}{keys[1]}}}"}
    if not is_list and keys == ("name", "arguments"):
        function = "{content}"  # This also reads a call that leaves out its empty arguments.
    bracket = r"\[\s*\{" if is_list else r"\{"
    body = rf"{marks.opening}\s*{bracket}\s*(?:{_JSON_STRING}{_OUTSIDE_STRINGS})+?"
    return {
        "open_pattern": rf'{marks.opening}{_SPACE}(?={bracket}\s*")',
        "close_pattern": marks.closing_after(body),
        "content": "json",
        "transform": {"type": "function", "function": function},
        "transform_each": is_list,
    }


def _named_calls(one_call: str, two_calls: str) -> Field | None:
    before, _, after_name = one_call.partition(FIRST_CALL.name)
    documents = _json_documents(after_name)
    if not documents or documents[0].value != FIRST_CALL.arguments:
        return None
    start, end, _ = documents[0]
    between = _between(two_calls, after_name[start:end])
    marks = _Marks.around(before, between, after_name[end:])
    after = _pattern(after_name[:start])
    body = rf"{_NAME}\s*{after}\s*\{{{_OUTSIDE_STRINGS}(?:{_JSON_STRING}{_OUTSIDE_STRINGS})*?"
    return {
        "open_pattern": rf"{marks.opening}{_SPACE}(?P<name>{_NAME})\s*{after}\s*(?=\{{)",
        "close_pattern": marks.closing_after(rf"{marks.opening}\s*{body}"),
        "content": "json",
        "transform": _NAME_AND_BODY,
    }


def _tagged_calls(one_call: str, two_calls: str) -> Field | None:
    before, _, after_name = one_call.partition(FIRST_CALL.name)
    placeholders = [text for argument in FIRST_CALL.arguments.items() for text in argument]
    texts = re.split("|".join(placeholders), after_name)
    if len(texts) != len(placeholders) + 1:
        return None
    before_key, before_value, between_arguments, _, after_arguments = texts
    shared = shared_pieces(between_arguments, after_arguments)
    value_closing = between_arguments[:shared]
    key_opening = between_arguments[shared:]
    if not (value_closing.strip() and key_opening.strip() and before_key.endswith(key_opening)):
        return None
    between = _between(two_calls, placeholders[-1] + value_closing)
    marks = _Marks.around(before, between, after_arguments[shared:])
    after = _pattern(before_key.removesuffix(key_opening))
    first_tags = rf"{_pattern(key_opening)}|{marks.closing}"
    header = rf"{marks.opening}\s*{_NAME}\s*{after}"
    return {
        "open_pattern": rf"{marks.opening}{_SPACE}(?P<name>{_NAME})\s*{after}\s*(?={first_tags})",
        "close_pattern": marks.closing_after(rf"(?:{_pattern(value_closing)}|{header})"),
        "content": "xml-inline",
        "content_args": {"tag_pattern": _tag_pattern(key_opening, before_value, value_closing)},
        "transform": _NAME_AND_BODY,
    }


def _tag_pattern(key_opening: str, before_value: str, value_closing: str) -> str:
    """Return the pattern of one argument. Its value keeps all but the template's own newlines."""
    key_start = _pattern(key_opening)
    value_start = _pattern(before_value) + (r"\n?" if before_value.endswith("\n") else "")
    value_end = (r"\n?" if value_closing.startswith("\n") else "") + _pattern(value_closing)
    # A value that runs into the next argument has lost its closing tag, and must not match.
    line_break = r"\n" if value_closing.endswith("\n") else ""
    next_argument = f"{line_break}{key_start}{_KEY}{value_start}"
    value = rf"(?P<value>(?:(?!{next_argument}).)*?)"
    return rf"{key_start}(?P<key>{_KEY}){value_start}{value}{value_end}(?=\s*(?:{key_start}|\Z))"


def _python_calls(one_call: str, two_calls: str) -> Field | None:
    before, is_python, after_name = one_call.partition(f"[{FIRST_CALL.name}(")
    if not is_python:
        return None
    marks = _Marks.around(before, None, after_name.partition(")]")[2])
    function = {"name": "{name}", "arguments": "{arguments}"}
    return {
        "open_pattern": rf"{marks.opening}{_SPACE}(?=\[\s*{_NAME}\()",
        "close_pattern": marks.closing_after(r"\)\s*\]"),
        "content": "python-call-list",
        "transform": {"type": "function", "function": function},
        "transform_each": True,
    }


class _Document(NamedTuple):
    start: int
    end: int
    value: Any


def _json_documents(text: str) -> list[_Document]:
    """Return the outermost JSON objects, and lists of objects, in a text."""
    documents: list[_Document] = []
    for bracket in re.finditer(r"\{|\[(?=\s*\{)", text):
        if not documents or bracket.start() >= documents[-1].end:
            with suppress(ValueError):
                value, end = json.JSONDecoder().raw_decode(text, bracket.start())
                documents.append(_Document(bracket.start(), end, value))
    return documents


def _name_and_arguments_keys(call: dict[str, Any]) -> tuple[str, str] | None:
    names = [key for key, value in call.items() if value == FIRST_CALL.name]
    arguments = [key for key, value in call.items() if value == FIRST_CALL.arguments]
    return (names[0], arguments[0]) if names and arguments else None


def _between(two_calls: str, end_of_arguments: str) -> str | None:
    """Return the text from the first call's arguments to the second call's name."""
    before_name, has_second_call, _ = two_calls.partition(SECOND_CALL.name)
    return before_name.partition(end_of_arguments)[2] if has_second_call else None


def _pattern(mark: str) -> str:
    """A mark may hold the call's id or repeat its name, and the model chooses both."""
    pattern = loose_pattern(mark)
    if labelled_id := re.search(rf"(?:{TAG.pattern}){CALL_ID}", mark):  # A model may leave it out.
        id_pattern = loose_pattern(labelled_id[0])
        pattern = pattern.replace(id_pattern, f"(?:{id_pattern})?")
    pattern = pattern.replace(CALL_ID, r"[\w.:-]*")
    return pattern.replace(FIRST_CALL.name, _NAME).replace(SECOND_CALL.name, _NAME)
