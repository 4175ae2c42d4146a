"""Read the tool calls in an answer. The template shows their form, by rendering a probe."""

import ast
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
_CHECK = {"count": 3, "text": "two words", "word": "4"}
_CHECK_SCHEMA = {"properties": {"count": {"type": "integer"}}}
# Calls start with a tag, or with their JSON. A plain word would also occur in other text.
_OPENING = re.compile(r"<[^<>]*>|\[[^\[\]{}\s]+\]|<\w+=|(?=\[?\s*\{)")


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class CallFormat(ABC):
    opening: str  # The calls start here. If it is empty, an answer that starts with { is a call.

    def read(self, text: str, tools: Tools) -> list[Call]:
        """Return the calls in the text from `opening` on, or none if any is malformed."""
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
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


@dataclass(frozen=True)
class PythonCalls(CallFormat):
    """The calls are Python's, as in <calls>[f(x=1), g()]</calls>. They are parsed, not run."""

    closing: str

    def _calls(self, text: str, tools: Tools) -> Iterator[Call]:
        source = text[len(self.opening) : text.index(self.closing)].strip()
        for statement in ast.parse(source).body:
            value = getattr(statement, "value", None)
            for call in value.elts if isinstance(value, ast.List) else [value]:
                if not isinstance(call, ast.Call) or call.args:
                    raise ValueError("it is not a call with keywords")
                arguments = {str(each.arg): _literal(each.value) for each in call.keywords}
                yield Call(ast.unparse(call.func), arguments)


def call_format(template: Template) -> CallFormat | None:
    """Return the first form that reads a second probe right. There may be none."""
    check = template.calling(_ID, _NAME, _CHECK).removesuffix(template.marks.closing)
    for form in _candidates(template.calling(_ID, _NAME, _ARGUMENTS)):
        calls = form.read(check[check.find(form.opening) :], {_NAME: _CHECK_SCHEMA})
        if calls == [Call(_NAME, _CHECK)]:
            return form
    return None


def _candidates(text: str) -> Iterator[CallFormat]:
    before, found, after = text.partition(_NAME)
    opening = _OPENING.match(before.lstrip())
    if not (found and opening):
        return
    for brace in re.finditer(r"\{", text):
        with suppress(ValueError):
            value, _ = _json_at(text, brace.start())
            keys = {json.dumps(part): key for key, part in value.items()}
            wanted = json.dumps(_NAME), json.dumps(_ARGUMENTS)
            if all(each in keys for each in wanted):
                yield JsonCalls(opening[0], keys[wanted[0]], keys[wanted[1]])
            if value == _ARGUMENTS and opening[0]:
                between = text[len(before) + len(_NAME) : brace.start()]
                pattern = r"\s*".join(map(re.escape, between.split())).replace(_ID, r"[\w-]*")
                yield NamedJsonCalls(opening[0], rf"\s*{pattern}\s*")
    if opening[0] and after.startswith("("):
        yield PythonCalls(opening[0], first_piece(after.partition(")")[2].lstrip(", ]")))
    if opening[0] and (tagged := _tagged(opening[0], after)):
        yield tagged


def _tagged(opening: str, after: str) -> TaggedCalls | None:
    parts = re.split("|".join(each for pair in _ARGUMENTS.items() for each in pair), after)
    if len(parts) != 5:
        return None
    _, middle, between, _, rest = parts
    shared = shared_pieces(between, rest)
    marks = between[shared:], middle, between[:shared]
    if not all(mark.strip() for mark in (*marks, rest[shared:])):
        return None
    key, value, end = (re.escape(mark).replace("\n", "\n?") for mark in marks)
    argument = rf"{key}([^\n]*?){value}(.*?){end}"
    return TaggedCalls(opening, argument, first_piece(rest[shared:]))


def _json_at(text: str, start: int) -> tuple[dict[str, Any], int]:
    return json.JSONDecoder(strict=False).raw_decode(text, start)


def _literal(node: ast.expr) -> Any:
    """A model may write JSON's true, false and null in Python's syntax."""
    return json.loads(node.id) if isinstance(node, ast.Name) else ast.literal_eval(node)


def _any_name(tools: Tools) -> str:
    return rf"(?<![\w-])({'|'.join(map(re.escape, tools))})(?![\w-])"


def _typed(text: str, schemas: Any, key: str) -> Any:
    """Between tags, only the tool's schema tells the string "1" from the number 1."""
    schema = schemas.get(key) if isinstance(schemas, dict) else None
    if isinstance(schema, dict) and schema.get("type") != "string":
        with suppress(ValueError):  # A template prints Python's True, and a model copies it.
            return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    return text
