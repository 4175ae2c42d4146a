"""The one file that imports transformers' parser of response templates.

A response template describes how to split a model's answer into reasoning, reply and tool calls.
The public API of transformers offers the parser only through a tokenizer, but answer files are also
read without one. `SpanReader` also needs the parser's compiled patterns, which are private. So this
file imports the parser directly, and wraps all that the rest of the package needs of it.
"""

from collections.abc import Mapping
from typing import Any

from eagle.errors import EagleError

try:
    from transformers.utils.chat_parsing import ResponseParser, parse_response
    from transformers.utils.chat_parsing.response_templates import load_response_template
except ImportError as error:
    raise EagleError(
        f"reading answers needs transformers.utils.chat_parsing, which failed to import ({error}); "
        "install the release of transformers that pyproject.toml names"
    ) from error

# A response template has `fields`, such as the thought and the content. Each field has patterns
# that open and close it. The text between the two is called a region.
ResponseTemplate = Mapping[str, Any]
# An event has a `field` and a `type`, which is region_open, region_chunk or region_close. A chunk
# also has its `text`.
Event = dict[str, Any]


def validate_template(template: ResponseTemplate) -> None:
    """Raise a ValueError if transformers does not accept a response template."""
    load_response_template(template)


def parse_turn(turn: str, template: ResponseTemplate, tools: list[Any]) -> dict[str, Any]:
    """Parse an assistant's whole turn into a message. `tools` give the calls' argument types."""
    return parse_response(turn, template, prefix="", tools=tools)


class RegionParser:
    """Reads one turn piece by piece, and reports where each region opens and closes.

    A region is one part of the turn: the reasoning, the reply or a tool call. The response template
    has a *field* for each kind of region, with the patterns that open and close it.
    """

    def __init__(self, template: ResponseTemplate) -> None:
        self._compiled = load_response_template(template)
        self._parser = ResponseParser(self._compiled, prefix="")
        # The default field has no opening pattern. It takes all the text that lies outside the
        # regions of the other fields.
        self.default_field: str = self._compiled.implicit

    def turn_start_in(self, prompt: str) -> str:
        """Return the end of a prompt that already belongs to the answer, such as `<think>`."""
        if not self._compiled.start_anchor_re.search(prompt):
            return ""
        return self._compiled.truncate_past_last_anchor(prompt)

    def opening_pattern(self, field: str) -> Any:
        """Return the compiled regular expression that opens a field's region."""
        return self._compiled.fields[field].open_re

    def closing_pattern(self, field: str) -> Any:
        """Return the compiled regular expression that closes a field's region, or None."""
        return self._compiled.fields[field].close_re

    def feed(self, text: str) -> list[Event]:
        """Read more text, and return the new events that later text cannot change."""
        return self._parser.feed(text)

    def finish(self) -> list[Event]:
        """End the turn, and return the remaining events."""
        _, events = self._parser.finalize()
        return events
