"""Read the tool calls in a finished answer, and convert each argument to its declared type.

transformers parses the calls and converts their arguments. Its parser is lenient, though, and skips
any text that it does not recognize. It also reads an argument's type only from the schema's keyword
`type`. This file checks that nothing was skipped, and works out the types that a schema gives in
other ways, such as `enum` or `$ref`.
"""

import ast
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import regex

from eagle.text.response_parser import ResponseTemplate, parse_turn
from eagle.text.spans import CALLS_FIELD, CallRegion

Tools = Mapping[str, Mapping[str, Any]]  # This maps a tool's name to its arguments' JSON schema.
_ArgumentTypes = dict[str, list[str]]  # This maps an argument's name to the JSON types to try.

# transformers converts a value to the first of its types that fits. The number types come before
# "boolean" here, because "1" would otherwise become true.
_TYPE_NAMES = {
    int: "integer",
    float: "number",
    bool: "boolean",
    type(None): "null",
    dict: "object",
    list: "array",
    str: "string",
}
_ALL_TYPES = tuple(_TYPE_NAMES.values())
_MAX_REFERENCES = 64  # A schema may refer to itself, so only this many references are followed.
# Parsing what a model wrote may raise any of these errors.
_MALFORMED = (ValueError, LookupError, TypeError, SyntaxError, RecursionError, MemoryError)


class Call(NamedTuple):
    """A model's call of a tool."""

    name: str
    arguments: dict[str, Any]


def tools_by_name(tools: Sequence[Mapping[str, Any]] | None) -> Tools:
    """Map each tool's name to its arguments' schema. `tools` is in a chat template's form."""
    schemas = {}
    for tool in tools or ():
        function = tool.get("function") or tool  # OpenAI's form wraps the tool in a `function`.
        schemas[str(function.get("name"))] = function.get("parameters") or {}
    return schemas


def read_calls(
    template: ResponseTemplate, turn: str, regions: Sequence[CallRegion], tools: Tools
) -> list[Call]:
    """Return the tool calls in `turn`, which is the text of an assistant's answer.

    `regions` are the calls' texts, as a `SpanReader` found them. The result is empty if any call is
    cut off, is malformed or names an unknown tool.
    """
    calls_field = template["fields"][CALLS_FIELD]
    if not all(_is_complete(region, calls_field) for region in regions):
        return []

    # The template's fields are the parts of an answer, such as its thought and its calls. With
    # "optional", a missing part is not an error. With "repeats", the parser keeps every call, not
    # only the last.
    fields = {name: {**field, "optional": True} for name, field in template["fields"].items()}
    fields[CALLS_FIELD]["repeats"] = True
    types_by_tool = {name: _argument_types(schema) for name, schema in tools.items()}

    try:
        message = parse_turn(turn, {**template, "fields": fields}, _declarations(types_by_tool))
        calls = [_checked_call(call, types_by_tool) for call in _flattened(message[CALLS_FIELD])]
        # A client gets the calls as JSON, so a NaN or a lone surrogate must raise an error here.
        json.dumps(calls, allow_nan=False, ensure_ascii=False).encode()
    except _MALFORMED:
        return []
    return calls


def _is_complete(region: CallRegion, field: Mapping[str, Any]) -> bool:
    """Say whether a call has its closing tag, and has no text that the parser would skip.

    In the "xml-inline" format, each argument has its own XML tag. The parser would skip any word
    outside those tags.
    """
    if field.get("content") != "xml-inline":
        return region.is_closed
    argument_pattern = field["content_args"]["tag_pattern"]
    outside_arguments = regex.sub(argument_pattern, "", region.body, flags=regex.DOTALL)
    return region.is_closed and not regex.search(r"\w", outside_arguments)


def _flattened(parsed_regions: list[Any]) -> list[Any]:
    """Join the parsed regions into one list of calls. Each region is a call or a list of calls."""
    calls = []
    for parsed in parsed_regions:
        if isinstance(parsed, list):
            calls += parsed
        else:
            calls.append(parsed)
    return calls


def _checked_call(parsed: Any, types_by_tool: Mapping[str, _ArgumentTypes]) -> Call:
    """Return a parsed call as a `Call`. An unknown tool or an unexpected key raises an error."""
    function = {"arguments": {}, **parsed["function"]}
    argument_types = types_by_tool[function["name"]]
    if function.keys() - {"name", "arguments", "id", "type"}:
        raise ValueError("The call has a key that would be dropped, and that may hold arguments.")

    arguments = {**function["arguments"]}
    for key, value in arguments.items():
        may_be_a_string = "string" in argument_types.get(key, _ALL_TYPES)
        if isinstance(value, str) and not may_be_a_string:
            arguments[key] = _read_python_container(value)
    return Call(function["name"], arguments)


def _read_python_container(text: str) -> Any:
    """If `text` is a list or a dict in Python's syntax, parse it. Otherwise return `text`.

    Some chat templates print arguments in that syntax, and their models learn to write it.
    """
    with suppress(*_MALFORMED):
        value = ast.literal_eval(text.strip())
        if isinstance(value, list | dict):
            return value
    return text


def _declarations(types_by_tool: Mapping[str, _ArgumentTypes]) -> list[Any]:
    """Describe the tools for transformers, with each argument's types under the keyword `type`."""
    declarations = []
    for name, argument_types in types_by_tool.items():
        properties = {key: {"type": types} for key, types in argument_types.items()}
        declarations.append({"name": name, "parameters": {"properties": properties}})
    return declarations


def _argument_types(parameters: Mapping[str, Any]) -> _ArgumentTypes:
    """Return the types to try for each argument of a tool whose schema is `parameters`."""
    argument_types = {}
    for alternative in _alternatives(parameters, root=parameters):
        properties = alternative.get("properties")
        if isinstance(properties, dict):
            for key, schema in properties.items():
                argument_types[key] = _types_to_try(_allowed_types(schema, root=parameters))
    return argument_types


def _types_to_try(allowed: set[str]) -> list[str]:
    """Return the JSON types that transformers should try for a value, in order.

    `allowed` holds the types that the schema allows. An empty set means any type.
    """
    if not allowed:
        return list(_ALL_TYPES)
    if "string" in allowed:  # As a number, a text such as 007 or 1.10 would lose digits.
        allowed = allowed - {"integer", "number", "boolean"}
    if "number" in allowed:  # As a float, a long integer would lose digits.
        allowed = allowed | {"integer"}
    return [name for name in _ALL_TYPES if name in allowed]


def _allowed_types(schema: Any, root: Mapping[str, Any]) -> set[str]:
    """Return the JSON types that a schema names or implies. An empty set means any type."""
    allowed: set[str] = set()
    for alternative in _alternatives(schema, root):
        declared = alternative.get("type")
        declared_types = declared if isinstance(declared, list) else [declared]
        allowed |= {name for name in _ALL_TYPES if name in declared_types}

        values = [alternative["const"]] if "const" in alternative else alternative.get("enum")
        if isinstance(values, list):
            allowed |= {_TYPE_NAMES[type(value)] for value in values}

        if alternative.get("nullable"):
            allowed.add("null")
    return allowed


def _alternatives(schema: Any, root: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """List `schema` and every schema reachable through anyOf, oneOf, allOf or `$ref`.

    References are resolved in `root`.
    """
    alternatives = []
    unvisited = [schema]
    references_followed = 0
    while unvisited:
        schema = unvisited.pop()
        if not isinstance(schema, Mapping):
            continue
        alternatives.append(schema)

        for keyword in ("anyOf", "oneOf", "allOf"):
            if isinstance(schema.get(keyword), list):
                unvisited += schema[keyword]
        if isinstance(schema.get("$ref"), str) and references_followed < _MAX_REFERENCES:
            unvisited.append(_referred_to(schema["$ref"], root))
            references_followed += 1
    return alternatives


def _referred_to(reference: str, root: Mapping[str, Any]) -> Any:
    """Return the schema that a reference such as "#/$defs/Item" names, or None if there is none."""
    schema: Any = root
    for key in reference.split("/")[1:]:
        schema = schema.get(key) if isinstance(schema, Mapping) else None
    return schema
