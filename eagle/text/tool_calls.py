"""Read the calls of a finished answer, and give their arguments the types that the tools declare.

transformers parses the calls and converts their arguments. It is lenient, though: it skips what it
does not recognize, and it knows a type only by the keyword `type`. This file checks that nothing
was skipped, and tells it the types that a schema gives in other ways.
"""

import ast
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import regex
from transformers.utils.chat_parsing import parse_response

from eagle.text.spans import CALLS_FIELD, CallRegion, ResponseTemplate

Tools = Mapping[str, Mapping[str, Any]]  # The JSON schema of each tool's arguments, by its name.

# transformers tries a value's types in this order. It would read "1" as true, so numbers are first.
_TYPES = ("integer", "number", "boolean", "null", "object", "array", "string")
_TYPE_NAMES = dict(zip((int, float, bool, type(None), dict, list, str), _TYPES, strict=True))
_MAX_REFERENCES = 64  # A schema may refer to itself, so only this many references are followed.
_MALFORMED = (ValueError, LookupError, TypeError, SyntaxError, RecursionError, MemoryError)


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


def tools_by_name(tools: Sequence[Mapping[str, Any]] | None) -> Tools:
    """Convert the `tools` that a chat template takes."""
    functions = [tool.get("function") or tool for tool in tools or ()]
    return {str(function.get("name")): function.get("parameters") or {} for function in functions}


def read_calls(
    template: ResponseTemplate, turn: str, regions: Sequence[CallRegion], tools: Tools
) -> list[Call]:
    """Return the calls in `turn`, or none if one is cut off, malformed or of an unknown tool."""
    field = template["fields"][CALLS_FIELD]
    if not all(_is_whole(region, field) for region in regions):
        return []
    # The other fields must not fail the calls, and no call may replace the one before it.
    fields = {name: {**other, "optional": True} for name, other in template["fields"].items()}
    fields[CALLS_FIELD]["repeats"] = True
    types = {name: _argument_types(schema) for name, schema in tools.items()}
    try:
        message = parse_response(
            turn, {**template, "fields": fields}, prefix="", tools=_declarations(types)
        )
        calls = [_checked(call, types) for call in _flattened(message[CALLS_FIELD])]
        json.dumps(calls, allow_nan=False, ensure_ascii=False).encode()  # It must be valid JSON.
    except _MALFORMED:
        return []
    return calls


def _is_whole(region: CallRegion, field: Mapping[str, Any]) -> bool:
    """A call must be closed, and its tagged arguments must account for every word in it."""
    if field.get("content") != "xml-inline":
        return region.is_closed
    tag_pattern = field["content_args"]["tag_pattern"]
    outside_tags = regex.sub(tag_pattern, "", region.body, flags=regex.DOTALL)
    return region.is_closed and not regex.search(r"\w", outside_tags)


def _flattened(regions: list[Any]) -> list[Any]:
    """A region holds one call, or a list of calls."""
    return [call for held in regions for call in (held if isinstance(held, list) else [held])]


def _checked(parsed: Any, types: Mapping[str, Mapping[str, list[str]]]) -> Call:
    """Raise an error unless `parsed` calls a known tool with named arguments."""
    function = {"arguments": {}, **parsed["function"]}
    argument_types = types[function["name"]]
    if function.keys() - {"name", "arguments", "id", "type"}:
        raise ValueError("The call has a key that would be dropped, and that may hold arguments.")
    arguments = {**function["arguments"]}
    for key, value in arguments.items():
        if isinstance(value, str) and "string" not in argument_types.get(key, _TYPES):
            arguments[key] = _from_python(value)
    return Call(function["name"], arguments)


def _from_python(text: str) -> Any:
    """Some templates print lists and dictionaries in Python's syntax, and models copy that."""
    with suppress(*_MALFORMED):
        value = ast.literal_eval(text.strip())
        if isinstance(value, list | dict):
            return value
    return text


def _declarations(types: Mapping[str, Mapping[str, list[str]]]) -> list[Any]:
    declarations = []
    for name, argument_types in types.items():
        properties = {key: {"type": names} for key, names in argument_types.items()}
        declarations.append({"name": name, "parameters": {"properties": properties}})
    return declarations


def _argument_types(parameters: Mapping[str, Any]) -> dict[str, list[str]]:
    """Return the types to try for each argument of a tool."""
    types = {}
    for alternative in _alternatives(parameters, parameters):
        properties = alternative.get("properties")
        for key, schema in properties.items() if isinstance(properties, dict) else ():
            allowed = _allowed_types(schema, parameters)
            if "string" in allowed:  # As a number, a text such as 007 or 1.10 would lose digits.
                allowed -= {"integer", "number", "boolean"}
            if "number" in allowed:  # As a float, a long integer would lose digits.
                allowed.add("integer")
            types[key] = [name for name in _TYPES if name in allowed or not allowed]
    return types


def _allowed_types(schema: Any, root: Mapping[str, Any]) -> set[str]:
    """The result is empty if the schema allows any value."""
    allowed: set[str] = set()
    for alternative in _alternatives(schema, root):
        declared = alternative.get("type")
        listed = declared if isinstance(declared, list) else [declared]
        allowed |= {name for name in _TYPES if name in listed}
        values = [alternative["const"]] if "const" in alternative else alternative.get("enum")
        if isinstance(values, list):
            allowed |= {_TYPE_NAMES[type(value)] for value in values}
        if alternative.get("nullable"):
            allowed.add("null")
    return allowed


def _alternatives(schema: Any, root: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Return a schema, with all the schemas that it combines or refers to."""
    alternatives = []
    waiting = [schema]
    references = 0
    while waiting:
        schema = waiting.pop()
        if not isinstance(schema, Mapping):
            continue
        alternatives.append(schema)
        for keyword in ("anyOf", "oneOf", "allOf"):
            if isinstance(schema.get(keyword), list):
                waiting += schema[keyword]
        if isinstance(schema.get("$ref"), str) and references < _MAX_REFERENCES:
            waiting.append(_referred_to(schema["$ref"], root))
            references += 1
    return alternatives


def _referred_to(reference: str, root: Mapping[str, Any]) -> Any:
    schema: Any = root
    for key in reference.split("/")[1:]:
        schema = schema.get(key) if isinstance(schema, Mapping) else None
    return schema
