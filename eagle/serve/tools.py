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
    """One entry of a request's `tools`, or the function that its `tool_choice` names."""

    type: Literal["function"]
    function: _Function


ToolChoice = Literal["none", "auto", "required"] | Tool


def callable_tools(tools: Sequence[Tool], choice: ToolChoice) -> Tools:
    """Map the name of each tool that an answer may call to the schema of its arguments."""
    no_arguments = {"type": "object", "properties": {}, "additionalProperties": False}
    schemas = {}
    for tool in tools:
        parameters = tool.function.parameters
        schemas[tool.function.name] = parameters if parameters else no_arguments

    if isinstance(choice, Tool):
        name = choice.function.name
        if name not in schemas:
            raise ApiError(
                400, f"tool_choice names {name}, which is not in tools", param="tool_choice"
            )
        return {name: schemas[name]}
    if choice == "required" and not schemas:
        raise ApiError(400, "tool_choice is required, but there are no tools", param="tool_choice")
    return {} if choice == "none" else schemas


def call_schema(tools: Tools) -> dict[str, Any]:
    """Return a JSON schema that matches one call of any of the tools."""
    call_schemas = []
    for index, (name, parameters) in enumerate(tools.items()):
        # A tool's schema may refer to its own parts, as in #/properties/a. Giving it an $id keeps
        # such references pointing at that schema, and not at the larger one around it.
        arguments = {"$id": f"urn:tool:{index}", "type": "object", **parameters}
        call = {
            "type": "object",
            "properties": {"name": {"const": name}, "arguments": arguments},
            "required": ["name", "arguments"],
            "additionalProperties": False,
        }
        call_schemas.append(call)
    return {"anyOf": call_schemas}
