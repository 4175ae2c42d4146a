"""Read the tool calls in an answer. The template shows their form, by rendering a probe."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from eagle.targets.template import Template, first_piece, shared_pieces

Tools = Mapping[str, Mapping[str, Any]]  # The JSON schema of each tool's arguments, by its name.
_NAME, _ID = "zqname", "zqcallid1"  # Some templates insist on an id of nine characters.
_ARGUMENTS = {"zqkey": "zqvalue", "zqlater": "zqlast"}


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class CallFormat(ABC):
    opening: str  # The calls start here. If it is empty, an answer that starts with { is a call.

    def read(self, text: str, tools: Tools) -> list[Call]:
        """Return the calls in the text from `opening` on, or none if any is malformed."""
        with suppress(ValueError, RecursionError):
            calls = list(self._calls(text, tools))
            if all(name in tools and isinstance(given, dict) for name, given in calls):
                json.dumps(calls, allow_nan=False)
                return calls
        return []

    @abstractmethod
    def _calls(self, text: str, tools: Tools) -> Iterator[Call]: ...


@dataclass(frozen=True)
class JsonCalls(CallFormat):
    """Each call is one object, as in <tool_call>{"name": "f", "arguments": {}}</tool_call>."""

    name_key: str = "name"
    arguments_key: str = "arguments"

    def _calls(self, text: str, tools: Tools) -> Iterator[Call]:
        end = 0
        while (start := text.find("{", end)) >= 0:
            call, end = _json_at(text, start)
            yield Call(str(call.get(self.name_key)), call.get(self.arguments_key, {}))


@dataclass(frozen=True)
class NamedJsonCalls(CallFormat):
    """The name stands before its arguments, as in [TOOL_CALLS]f[ARGS]{"x": 1}."""

    after_name: str  # A regular expression.

    def _calls(self, text: str, tools: Tools) -> Iterator[Call]:
        head, end = re.compile(rf"{_any_name(tools)}{self.after_name}(?=\{{)"), 0
        while found := head.search(text, end):
            arguments, end = _json_at(text, found.end())
            yield Call(found[1], arguments)


@dataclass(frozen=True)
class TaggedCalls(CallFormat):
    """Each argument has tags, as in <function=f><parameter=x>1</parameter></function>."""

    argument: str  # A regular expression, whose groups are the key and the value.
    closing: str

    def _calls(self, text: str, tools: Tools) -> Iterator[Call]:
        head, end = re.compile(_any_name(tools)), len(self.opening)
        while found := head.search(text, end):
            end = text.index(self.closing, found.end())
            pairs = re.findall(self.argument, text[found.end() : end], re.DOTALL)
            schemas = tools[found[1]].get("properties")
            yield Call(found[1], {key: _typed(value, schemas, key) for key, value in pairs})


def call_format(template: Template) -> CallFormat | None:
    """Return None if the template renders no calls, or does so in another form."""
    text = template.calling(_ID, _NAME, _ARGUMENTS)
    before, found, after = text.partition(_NAME)
    if not found:
        return None
    for brace in re.finditer(r"\{", text):
        with suppress(ValueError):
            value, _ = _json_at(text, brace.start())
            if value == _ARGUMENTS and brace.start() > len(before):
                between = after[: brace.start() - len(before) - len(_NAME)]
                pattern = r"\s*".join(map(re.escape, between.split())).replace(_ID, r"[\w-]*")
                return NamedJsonCalls(first_piece(before), rf"\s*{pattern}\s*")
            keys = {json.dumps(part): key for key, part in value.items()}
            wanted = json.dumps(_NAME), json.dumps(_ARGUMENTS)
            if all(each in keys for each in wanted):
                opening = text[: brace.start()].rstrip(" \n[")
                return JsonCalls(first_piece(opening), keys[wanted[0]], keys[wanted[1]])
    return _tagged(before, after)


def _tagged(before: str, after: str) -> TaggedCalls | None:
    parts = re.split("|".join(each for pair in _ARGUMENTS.items() for each in pair), after)
    if len(parts) != 5 or not first_piece(before):
        return None
    _, middle, between, _, rest = parts
    shared = shared_pieces(between, rest)
    marks = between[shared:], middle, between[:shared]
    if not all(mark.strip() for mark in (*marks, rest[shared:])):
        return None
    key, value, end = (re.escape(mark).replace("\n", "\n?") for mark in marks)
    argument = rf"{key}([^\n]*?){value}(.*?){end}"
    return TaggedCalls(first_piece(before), argument, first_piece(rest[shared:]))


def _json_at(text: str, start: int) -> tuple[dict[str, Any], int]:
    return json.JSONDecoder(strict=False).raw_decode(text, start)


def _any_name(tools: Tools) -> str:
    return rf"(?<![\w-])({'|'.join(map(re.escape, tools))})(?![\w-])"


def _typed(text: str, schemas: Any, key: str) -> Any:
    """Between tags, only the tool's schema tells the string "1" from the number 1."""
    schema = schemas.get(key) if isinstance(schemas, dict) else None
    if isinstance(schema, dict) and schema.get("type") != "string":
        with suppress(ValueError):  # A template prints Python's True, and a model copies it.
            return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    return text
