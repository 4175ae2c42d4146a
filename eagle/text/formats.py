"""Find the response template that describes a model's answers.

An answer may hold a *thought* (the model's reasoning), its *content* (the reply itself) and tool
*calls*. A response template tells transformers' parser which *marks*, such as `<think>`, open and
close each of these three parts. The response template's entry for a part is called a *field*. A
response template that ships with the tokenizer is preferred. Otherwise this module builds the
response template:

- The thought's marks come from a format in `known_formats.toml`, or else from the text that the
  chat template renders.
- For the calls, candidates come from `known_formats.toml` and from `derived_calls.py`. The chat
  template renders a test call, and the first candidate that parses it correctly is kept.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from eagle.errors import EagleError
from eagle.text.derived_calls import CALL_ID, FIRST_CALL, SECOND_CALL, Field, candidate_fields
from eagle.text.known_formats import (
    USUAL_THOUGHT_CLOSING,
    USUAL_THOUGHT_OPENING,
    KnownFormat,
    formats_shown_by,
)
from eagle.text.messages import MessageReader, without_calls
from eagle.text.pieces import ANSWER_START, TAG, first_piece, loose_pattern
from eagle.text.response_parser import ResponseTemplate, validate_template
from eagle.text.spans import CALLS_FIELD, SpanReader, tags_in
from eagle.text.tool_calls import Call, Tools

Fields = dict[str, Field]
# A `RenderCalls` function takes calls and their id, and returns the text that a model writes to
# make them. It returns "" if the chat template does not render calls.
RenderCalls = Callable[[Sequence[Call], str], str]

# Each candidate parser of calls is tested on this call. It must return `count` as the integer 3,
# but keep `word` as the string "4".
_TEST_CALL = Call("zqcheck", {"count": 3, "text": "two words", "word": "4"})
_TEST_TOOLS = {"zqcheck": {"properties": {"count": {"type": "integer"}}}}
# Kimi's template shows a tool's name only inside the call's id, so an id of that form is tried too.
_TEST_CALL_IDS = (CALL_ID, "functions.zqcheck:0")


@dataclass(frozen=True)
class ResponseFormat:
    """How one model marks its thoughts and calls."""

    template: ResponseTemplate
    thought_closing: str = ""
    """The text that ends an open thought and starts the content."""

    @classmethod
    def shipped(cls, template: ResponseTemplate, thought_closing: str, model_name: str) -> Self:
        """Return the format of a tokenizer that ships its own response template."""
        try:
            validate_template(template)
        except ValueError as error:
            raise EagleError(
                f"the response_template in the tokenizer of {model_name} is invalid: {error}"
            ) from None
        return cls(template, thought_closing)

    @classmethod
    def known(cls, text: str) -> Self | None:
        """Return the format in `known_formats.toml` that has one of its `signs` in `text`, if any.

        Only formats that describe a thought are considered. The result does not parse tool calls.
        """
        for known_format in formats_shown_by(text):
            if known_format.thought_closing:
                template = without_calls(_template_of(known_format.fields))
                return cls(template, known_format.thought_closing)
        return None

    @classmethod
    def with_marks(
        cls,
        opening: str = USUAL_THOUGHT_OPENING,
        closing: str = USUAL_THOUGHT_CLOSING,
        *,
        lead: str = "",
        turn_closing: str = "",
    ) -> Self:
        """Return the format of answers that a chat template writes in either of these two ways:

            opening THOUGHT closing CONTENT turn_closing
            lead CONTENT turn_closing

        The format parses no tool calls. Use `with_calls` to add tool calls to it.
        """
        # `closing` may consist of several tags. Only the first is required to end the thought,
        # because the model may write a tool call in place of the others.
        first_of_closing = first_piece(closing)
        end_of_thought = first_of_closing if TAG.fullmatch(first_of_closing) else closing.strip()
        # A thought opens only at the start, so a mark that the content mentions stays content.
        thought_field = {
            "open_pattern": ANSWER_START + loose_pattern(opening),
            "close_pattern": loose_pattern(end_of_thought),
        }

        # All the other marks belong to neither the thought nor the content, and are skipped.
        skipped_patterns = _turn_ending_patterns(turn_closing)
        rest_of_closing = closing.strip().removeprefix(end_of_thought)
        if rest_of_closing.strip():
            skipped_patterns.append(
                _pattern_for(rest_of_closing, after=loose_pattern(end_of_thought))
            )
        # A lead such as `<think></think>` needs no pattern, because `thought_field` matches it.
        lead_is_an_empty_thought = opening.strip() in lead
        if lead.strip() and not lead_is_an_empty_thought:
            skipped_patterns.append(_pattern_for(lead, after=r"\A"))

        # The parser drops any text that matches the content's `close_pattern`, and then goes on
        # reading content. That is how these marks get skipped.
        content_field = {"close_pattern": "|".join(skipped_patterns)} if skipped_patterns else {}
        fields = {"reasoning_content": thought_field, "content": content_field}
        return cls(_template_of(fields), closing)

    def with_calls(self, chat_template: str, render: RenderCalls) -> "ResponseFormat":
        """Return this format, extended to read the calls that `render` writes.

        `chat_template` is the template's source. It is searched for the `signs` that identify a
        known format. If no candidate parser can read the calls, the format is unchanged, and calls
        stay in the content.
        """
        renderings = [render([_TEST_CALL], call_id) for call_id in _TEST_CALL_IDS]
        # If the chat template renders no calls, there is nothing to test with. The candidates then
        # all come from `known_formats.toml`, and the first is taken on trust.
        can_be_tested = any(renderings)

        for calls_field in _call_candidates(formats_shown_by(chat_template), render):
            fields = {**self.template["fields"], CALLS_FIELD: calls_field}
            template = {**self.template, "fields": fields}
            if not can_be_tested or any(_reads_test_call(template, text) for text in renderings):
                return ResponseFormat(template, self.thought_closing)
        return self

    def message_reader(self, prompt: str, tools: Tools | None = None) -> MessageReader:
        """Return a reader that turns the answer to `prompt` into a message."""
        return MessageReader(self.template, prompt, tools or {})

    def span_reader(self, prompt: str, tools: Tools | None = None) -> SpanReader:
        """Return a reader that splits the answer to `prompt` into thought, content and calls.

        Without `tools`, the text of a call counts as content.
        """
        template = self.template if tools else without_calls(self.template)
        return SpanReader(template, prompt)

    def ends_in_thought(self, prompt: str, answer: str = "") -> bool:
        """Say whether a thought is open after `prompt` and the start of its `answer`."""
        reader = self.span_reader(prompt)
        reader.feed(answer)
        reader.finish()
        return reader.is_in_thought

    def content_span(self, prompt: str, answer: str) -> tuple[int, int]:
        """Return where a whole answer's content starts and ends. Its calls count as content."""
        reader = self.span_reader(prompt)
        spans = [*reader.feed(answer), *reader.finish()]
        content_spans = [span for span in spans if span.kind == "content"]
        if not content_spans and not reader.is_in_thought:
            # A model may leave out the marks around its content. The unmarked text then counts.
            content_spans = [span for span in spans if span.kind == "unclaimed"]

        if not content_spans:
            return len(answer), len(answer)
        return content_spans[0].start, content_spans[-1].end

    @cached_property
    def tags(self) -> frozenset[str]:
        """The tags that the template looks for, such as </think>."""
        return tags_in(self.template["fields"])


def _reads_test_call(template: ResponseTemplate, rendering: str) -> bool:
    """Say whether a template reads `rendering` as the test call, with no text left over."""
    parts = MessageReader(template, prompt="", tools=_TEST_TOOLS).finish(rendering)
    return parts.calls == [_TEST_CALL] and not parts.content


def _template_of(fields: Fields) -> ResponseTemplate:
    """Make a whole response template from its fields, by adding a `start_anchor_pattern`.

    The parser ignores the prompt up to the end of that anchor, and reads the rest as the start of
    the answer. If the prompt ends with a mark such as `<think>`, the rest must be just that mark.
    Otherwise the rest must be empty, even if earlier messages contain such marks.
    """
    thought_opening = fields.get("reasoning_content", {}).get("open_pattern", "")
    thought_opening = thought_opening.removeprefix(ANSWER_START)
    anchor = r"\Z"
    if thought_opening:
        # This anchor consumes the whole prompt, except for a `thought_opening` at its very end.
        anchor = rf"\A(?>.*?(?=(?:{thought_opening}\s*)?\Z))"
    return {"start_anchor_pattern": anchor, "fields": {"content": {}} | fields}


def _pattern_for(mark: str, *, after: str) -> str:
    """Return a pattern that matches `mark` only where it follows a match of the pattern `after`."""
    pattern = loose_pattern(mark)
    ends_in_a_word = mark.rstrip()[-1].isalnum()
    if ends_in_a_word:
        pattern += r"\b"
    # The lookahead only saves time: the slow lookbehind then runs only where the mark stands.
    return rf"(?={pattern})(?<=(?:{after})\s*){pattern}"


def _turn_ending_patterns(turn_closing: str) -> list[str]:
    """Return a pattern for each prefix of `turn_closing` that ends with a tag.

    The patterns match only at the very end of an answer.

    A turn may close with several tags, of which only the last stops the model. The earlier ones
    then remain in the answer's text.
    """
    prefixes = [turn_closing[: tag.end()] for tag in TAG.finditer(turn_closing)]
    return [loose_pattern(prefix) + r"\Z" for prefix in prefixes]


def _call_candidates(known_formats: list[KnownFormat], render: RenderCalls) -> Iterator[Field]:
    """Yield the response-template entries that might parse a model's tool calls.

    Those of `known_formats` come first, and then those derived from the calls that `render` writes.
    """
    for known_format in known_formats:
        if CALLS_FIELD in known_format.fields:
            yield known_format.fields[CALLS_FIELD]

    one_call = render([FIRST_CALL], CALL_ID)
    two_calls = render([FIRST_CALL, SECOND_CALL], CALL_ID)
    yield from candidate_fields(one_call, two_calls)


# This field of a response template reads an answer that starts with `{` as one call in JSON. In
# transformers' syntax, "content" names the parser of the field's text. {content} is its result.
_JSON_CALL: dict[str, Any] = {
    "open_pattern": r"\A(?=\{)",
    "content": "json",
    "transform": {"type": "function", "function": "{content}"},
}
# An answer that follows a JSON schema has no marks. All of it is content, or, if the request
# offered tools, all of it is one call.
JSON_FORMAT = ResponseFormat(_template_of({CALLS_FIELD: _JSON_CALL}))
