"""A chat request's tools, and the schema that forces a call of one."""

import json
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from eagle.conversations.script import Message
from eagle.serve.errors import ApiError
from eagle.targets.tool_calls import Tools

_DEFINITIONS = ("$defs", "definitions")


class _Function(BaseModel, extra="allow"):
    name: Annotated[str, Field(min_length=1, max_length=256)]
    description: str | None = None
    parameters: dict[str, Any] | None = None


class Tool(BaseModel):
    type: Literal["function"]
    function: _Function


ToolChoice = Literal["none", "auto", "required"] | Tool


def callable_tools(tools: Sequence[Tool], choice: ToolChoice) -> Tools:
    """Return the tools that an answer may call."""
    nothing = {"type": "object", "properties": {}, "additionalProperties": False}
    schemas = {each.function.name: each.function.parameters or nothing for each in tools}
    if isinstance(choice, Tool):
        if (name := choice.function.name) not in schemas:
            raise ApiError(400, f"tool_choice names {name}, which is not in tools", "tool_choice")
        return {name: schemas[name]}
    if choice == "required" and not schemas:
        raise ApiError(400, "tool_choice is required, but there are no tools", "tool_choice")
    return {} if choice == "none" else schemas


def call_schema(tools: Tools) -> dict[str, Any]:
    """Return the schema of one call. References lead to the root, so definitions move there."""
    schema: dict[str, Any] = {"anyOf": []}
    for name, parameters in tools.items():
        for key in _DEFINITIONS:
            own, known = parameters.get(key) or {}, schema.setdefault(key, {})
            if not isinstance(own, dict) or any(known.setdefault(n, own[n]) != own[n] for n in own):
                raise ApiError(400, f"the {key} of {name} clash with another tool's", "tools")
        properties = {"name": {"const": name}, "arguments": {"type": "object", **parameters}}
        call = {"type": "object", "properties": properties, "required": list(properties)}
        schema["anyOf"].append(call | {"additionalProperties": False})
    return schema


def with_text_arguments(message: Message) -> Message:
    def as_text(call: dict[str, Any]) -> dict[str, Any]:
        function = call["function"]
        return call | {"function": function | {"arguments": json.dumps(function["arguments"])}}

    calls = list(map(as_text, message.get("tool_calls", ())))
    return message | {"tool_calls": calls} if calls else message
