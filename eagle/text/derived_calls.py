"""Work out how to parse a model's tool calls, from the way its chat template renders them.

The chat template renders one call, and then two, whose names and arguments are placeholders. The
delimiters around the placeholders, such as `<tool_call>`, are called *marks*. Four layouts are
tried. The marks in these examples may differ between models:

    object    <tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>, or a list of objects
    named     [TOOL_CALLS]f[ARGS]{"x": 1}
    tagged    <function=f><parameter=x>1</parameter></function>
    Python    <calls>[f(x=1), g()]</calls>

Each layout that fits gives one field of a response template, which is transformers' description of
how to parse an answer. The field has regular expressions that open and close a call, and says how
to parse the *body* between them. These fields are only candidates. `formats.py` keeps the first
that correctly parses a separate test call.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from eagle.text.pieces import TAG, loose_pattern, shared_prefix_characters
from eagle.text.tool_calls import Call

Field = dict[str, Any]  # A Field is one entry of a response template's `fields`.

# The placeholders start with "zq", so that they occur in no template's own text.
CALL_ID = "zqcallid1"  # Some templates insist on an id of nine characters.
FIRST_CALL = Call("zqname", {"zqkey": "zqvalue", "zqlater": "zqlast"})
SECOND_CALL = Call("zqother", FIRST_CALL.arguments)

_SOME_SPACE = r"\s{0,16}"  # Unbounded whitespace would make the parser take quadratic time.
_TOOL_NAME = r"[\w.-]+"
_ANY_CALL_ID = r"[\w.:-]*"
_ARGUMENT_KEY = r'[^\n<>"]+?'
_JSON_STRING = r'"(?:[^"\\]|\\.)*?"'
_OUTSIDE_STRINGS = r'[^"\\]*?'
# This `transform` tells transformers how to build a call. `{name}` is the group that `open_pattern`
# captured, and `{content}` is the parsed body.
_NAME_AND_BODY = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}


class _CallMarks(NamedTuple):
    """The patterns of the marks around the bodies of calls. Any of them may be empty.

    The examples are for a template that renders two calls as `<all><a>1</a><a>2</a></all>`.
    """

    first_opening: str
    """What stands before the first body: `<all><a>`."""
    later_opening: str
    """What opens each later body: `<a>`."""
    closing: str
    """What closes every body: `</a>`."""
    last_closing: str
    """What follows the last body's `closing`: `</all>`."""

    @classmethod
    def around(cls, before: str, between: str | None, after: str) -> "_CallMarks":
        """Make the marks from the text before the bodies, between two of them, and after them.

        `between` is None if the template renders only one call.
        """
        if between is None:
            between = after + before
        # Both `between` and `after` follow a body, so their common prefix is the closing mark.
        # `shared_prefix_characters` returns that prefix's length in characters.
        closing_length = shared_prefix_characters(between, after)
        return cls(
            first_opening=_mark_pattern(before),
            later_opening=_mark_pattern(between[closing_length:]),
            closing=_mark_pattern(after[:closing_length]),
            last_closing=_mark_pattern(after[closing_length:]),
        )

    @property
    def opening(self) -> str:
        """A pattern that opens the first call, or a call that directly follows another call."""
        # If no mark opens a call, a call is recognized only at the start of the answer.
        first = self.first_opening or r"\A"
        if self.later_opening in ("", first):
            return first
        later = _preceded_by(self.closing, self.later_opening) + self.later_opening
        return f"(?:{first}|{later})"

    def closing_after(self, before: str) -> str:
        """Return a pattern that closes a call only where the preceding text matches `before`.

        For example, `before` may match the `)]` that ends a list of calls in Python's syntax. A
        closing mark that an argument merely quotes then does not close the call.

        The code uses three marks. In `<all><a>1</a><a>2</a></all>`, the `closing` is `</a>`, the
        `later_opening` is `<a>`, and the `last_closing` is `</all>`.
        """
        if self.closing:
            # `_preceded_by` only tests the position, so the mark is repeated to consume it.
            pattern = _preceded_by(before, self.closing) + self.closing
            if self.last_closing:
                # The last call also consumes `last_closing`, which would otherwise be left in the
                # reply's text.
                pattern += rf"(?:\s*{self.last_closing}|(?=\s*(?:{self.later_opening}|\Z)))"
            return pattern

        # A call without a closing mark ends at the next call, at `last_closing`, or at the end of
        # the answer.
        endings = []
        if self.later_opening:
            endings.append(_preceded_by(before, self.later_opening))
        if self.last_closing:
            endings.append(_preceded_by(before, self.last_closing) + self.last_closing)
        endings.append(r"\Z")
        return "|".join(endings)


def _preceded_by(earlier: str, mark: str) -> str:
    """Return a zero-width pattern that matches just after `earlier` and just before `mark`.

    The mark is tested first, because looking back at every character would take quadratic time.
    """
    return rf"(?={mark})(?<={earlier}\s*)"


def candidate_fields(one_call: str, two_calls: str) -> Iterator[Field]:
    """Yield a field for each layout that fits the way in which a template renders calls.

    `one_call` is what a model writes to make FIRST_CALL, and `two_calls` adds SECOND_CALL. Neither
    includes the end of the turn.
    """
    if FIRST_CALL.name not in one_call:
        return
    for derive in (_object_calls, _named_calls, _tagged_calls, _python_calls):
        if field := derive(one_call, two_calls):
            yield field


def _object_calls(one_call: str, two_calls: str) -> Field | None:
    """Derive the layout in which a JSON object holds both the name and the arguments."""
    documents = _json_documents(one_call)
    if not documents:
        return None
    document = documents[0]
    is_list = isinstance(document.value, list)
    keys = _name_and_arguments_keys(document.value[0] if is_list else document.value)
    if keys is None:
        return None
    name_key, arguments_key = keys

    between = None
    both_documents = _json_documents(two_calls)
    if len(both_documents) == 2:
        between = two_calls[both_documents[0].end : both_documents[1].start]
    marks = _CallMarks.around(one_call[: document.start], between, one_call[document.end :])

    # In a `transform`, {content} stands for the parsed body, and {content.KEY} for one of its
    # values. If the body is a list, each item is transformed, and its values are just {KEY}.
    function: Any
    if is_list:
        function = {"name": f"{{{name_key}}}", "arguments": f"{{{arguments_key}}}"}
    elif keys == ("name", "arguments"):
        function = "{content}"  # Taking the whole object also reads a call that has no arguments.
    else:
        function = {"name": f"{{content.{name_key}}}", "arguments": f"{{content.{arguments_key}}}"}

    bracket = r"\[\s*\{" if is_list else r"\{"
    # This pattern matches a call from its opening mark to any point outside a JSON string. A
    # closing mark counts only at such a point.
    call_so_far = rf"{marks.opening}\s*{bracket}\s*(?:{_JSON_STRING}{_OUTSIDE_STRINGS})+?"
    return {
        "open_pattern": rf'{marks.opening}{_SOME_SPACE}(?={bracket}\s*")',
        "close_pattern": marks.closing_after(call_so_far),
        "content": "json",
        "transform": {"type": "function", "function": function},
        "transform_each": is_list,
    }


def _named_calls(one_call: str, two_calls: str) -> Field | None:
    """Derive the layout in which the tool's name comes before a JSON object of its arguments."""
    before_name, _, after_name = one_call.partition(FIRST_CALL.name)
    documents = _json_documents(after_name)
    if not documents or documents[0].value != FIRST_CALL.arguments:
        return None
    start, end, _ = documents[0]

    between = _text_between_calls(two_calls, end_of_arguments=after_name[start:end])
    marks = _CallMarks.around(before_name, between, after_name[end:])
    separator = _mark_pattern(after_name[:start])  # It lies between the name and the arguments.

    # `call_so_far` matches a call from its opening mark to any point in the arguments that is
    # outside a JSON string. A closing mark counts only at such a point.
    arguments_so_far = rf"\{{{_OUTSIDE_STRINGS}(?:{_JSON_STRING}{_OUTSIDE_STRINGS})*?"
    call_so_far = rf"{marks.opening}\s*{_TOOL_NAME}\s*{separator}\s*{arguments_so_far}"
    header = rf"{marks.opening}{_SOME_SPACE}(?P<name>{_TOOL_NAME})\s*{separator}\s*"
    return {
        "open_pattern": header + r"(?=\{)",
        "close_pattern": marks.closing_after(call_so_far),
        "content": "json",
        "transform": _NAME_AND_BODY,
    }


def _tagged_calls(one_call: str, two_calls: str) -> Field | None:
    """Derive the layout in which tags enclose each argument separately."""
    before_name, _, after_name = one_call.partition(FIRST_CALL.name)
    placeholders = []
    for key, value in FIRST_CALL.arguments.items():
        placeholders += [key, value]
    texts = re.split("|".join(placeholders), after_name)
    if len(texts) != len(placeholders) + 1:
        return None
    before_key, before_value, between_arguments, _, after_arguments = texts

    # The probe has two arguments, and the text after each value starts with the mark that closes a
    # value. `shared_prefix_characters` returns that common prefix's length in characters. The rest
    # of `between_arguments` is the mark that opens a key.
    closing_length = shared_prefix_characters(between_arguments, after_arguments)
    value_closing = between_arguments[:closing_length]
    key_opening = between_arguments[closing_length:]
    if not (value_closing.strip() and key_opening.strip() and before_key.endswith(key_opening)):
        return None

    between = _text_between_calls(two_calls, end_of_arguments=placeholders[-1] + value_closing)
    marks = _CallMarks.around(before_name, between, after_arguments[closing_length:])
    separator = _mark_pattern(before_key.removesuffix(key_opening))

    # A call's header is its opening mark, the tool's name, and the `separator` that follows the
    # name. A call may have no arguments, so its closing may follow either a value or the header.
    header = rf"{marks.opening}{_SOME_SPACE}(?P<name>{_TOOL_NAME})\s*{separator}\s*"
    key_or_closing = rf"{_mark_pattern(key_opening)}|{marks.closing}"
    bare_header = rf"{marks.opening}\s*{_TOOL_NAME}\s*{separator}"
    value_or_header = rf"(?:{_mark_pattern(value_closing)}|{bare_header})"
    return {
        "open_pattern": rf"{header}(?={key_or_closing})",
        "close_pattern": marks.closing_after(value_or_header),
        "content": "xml-inline",
        "content_args": {
            "tag_pattern": _argument_pattern(key_opening, before_value, value_closing)
        },
        "transform": _NAME_AND_BODY,
    }


def _argument_pattern(key_opening: str, before_value: str, value_closing: str) -> str:
    """Return the pattern of one tagged argument, which captures its `key` and its `value`.

    In `<parameter=x>1</parameter>`, the `key_opening` is `<parameter=`, `before_value` is `>`, and
    the `value_closing` is `</parameter>`.

    The value keeps all its whitespace, except for the newlines that the template itself adds.
    """
    key_start = _mark_pattern(key_opening)
    value_start = _mark_pattern(before_value)
    if before_value.endswith("\n"):
        value_start += r"\n?"
    value_end = _mark_pattern(value_closing)
    if value_closing.startswith("\n"):
        value_end = r"\n?" + value_end

    # A value must not contain the start of another argument. If it does, the model forgot to close
    # the value. Where the template puts each argument on its own line, only a tag at the start of
    # a line counts as another argument.
    line_break = r"\n" if value_closing.endswith("\n") else ""
    next_argument = f"{line_break}{key_start}{_ARGUMENT_KEY}{value_start}"
    key = rf"(?P<key>{_ARGUMENT_KEY})"
    value = rf"(?P<value>(?:(?!{next_argument}).)*?)"
    next_key_or_end = rf"(?=\s*(?:{key_start}|\Z))"
    return key_start + key + value_start + value + value_end + next_key_or_end


def _python_calls(one_call: str, two_calls: str) -> Field | None:
    """Derive the layout in which the calls are one list in Python's syntax.

    `two_calls` is not needed, because the marks surround the whole list and not each call.
    """
    before_list, is_python, after_name = one_call.partition(f"[{FIRST_CALL.name}(")
    if not is_python:
        return None
    _, _, after_list = after_name.partition(")]")
    marks = _CallMarks.around(before=before_list, between=None, after=after_list)

    function = {"name": "{name}", "arguments": "{arguments}"}
    return {
        "open_pattern": rf"{marks.opening}{_SOME_SPACE}(?=\[\s*{_TOOL_NAME}\()",
        "close_pattern": marks.closing_after(r"\)\s*\]"),
        "content": "python-call-list",
        "transform": {"type": "function", "function": function},
        "transform_each": True,
    }


class _Document(NamedTuple):
    """A JSON value, and where it lies in a longer text."""

    start: int
    end: int
    value: Any


def _json_documents(text: str) -> list[_Document]:
    """Return the outermost JSON objects, and lists of objects, in a text."""
    documents: list[_Document] = []
    for bracket in re.finditer(r"\{|\[(?=\s*\{)", text):
        start = bracket.start()
        is_nested = documents and start < documents[-1].end
        if is_nested:
            continue
        try:
            value, end = json.JSONDecoder().raw_decode(text, start)
        except ValueError:
            continue
        documents.append(_Document(start, end, value))
    return documents


def _name_and_arguments_keys(call: dict[str, Any]) -> tuple[str, str] | None:
    """Return the keys under which a rendering of FIRST_CALL holds its name and its arguments."""
    name_keys = [key for key, value in call.items() if value == FIRST_CALL.name]
    arguments_keys = [key for key, value in call.items() if value == FIRST_CALL.arguments]
    if not name_keys or not arguments_keys:
        return None
    return name_keys[0], arguments_keys[0]


def _text_between_calls(two_calls: str, end_of_arguments: str) -> str | None:
    """Return the text between the first call's arguments and the second call's name, if any."""
    before_second_name, has_second_call, _ = two_calls.partition(SECOND_CALL.name)
    if not has_second_call:
        return None
    _, _, between = before_second_name.partition(end_of_arguments)
    return between


def _mark_pattern(mark: str) -> str:
    """Turn a rendered mark into a pattern, with wildcards for the call's id and the tool's name."""
    pattern = loose_pattern(mark)

    # A model may leave out the id, together with the tag that introduces it.
    if tag_and_id := re.search(rf"(?:{TAG.pattern}){CALL_ID}", mark):
        id_pattern = loose_pattern(tag_and_id[0])
        pattern = pattern.replace(id_pattern, f"(?:{id_pattern})?")

    pattern = pattern.replace(CALL_ID, _ANY_CALL_ID)
    return pattern.replace(FIRST_CALL.name, _TOOL_NAME).replace(SECOND_CALL.name, _TOOL_NAME)
