"""A chat request's tools, and the schema that forces a call of one."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from eagle.serve.errors import ApiError
from eagle.text.tool_calls import Tools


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
    """Return the JSON schema of one call of any of the tools."""
    calls = []
    for number, (name, parameters) in enumerate(tools.items()):
        # An $id makes a schema the root for its own references, such as #/properties/a.
        arguments = {"$id": f"urn:tool:{number}", "type": "object", **parameters}
        properties = {"name": {"const": name}, "arguments": arguments}
        call = {"type": "object", "properties": properties, "required": list(properties)}
        calls.append(call | {"additionalProperties": False})
    return {"anyOf": calls}
