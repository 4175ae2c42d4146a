"""Find the response template that describes a model's answers.

A response template tells transformers' parser which marks open and close an answer's thought, its
content and its calls. A tokenizer's own is used if it ships one. Otherwise one is put together
here:

- The thought's marks are those of a known format, or else those that the chat template renders.
- For the calls, known and derived candidates are tried in turn. The first that correctly reads back
  a call that the chat template has rendered is kept.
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
# Such a function takes calls and their id, and returns the text that a model writes to make them.
# It returns "" if the chat template does not render calls.
RenderCalls = Callable[[Sequence[Call], str], str]

# A candidate for reading calls is tested on this call. It must read the 3 as a number, but not the
# 4.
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
        """Return the known format of thoughts whose sign is in `text`, if any.

        It reads no calls.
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

        The format reads no calls. `with_calls` adds those.
        """
        # The thought ends at the first tag of `closing`, because a call may replace what follows
        # it.
        first_of_closing = first_piece(closing)
        end_of_thought = first_of_closing if TAG.fullmatch(first_of_closing) else closing.strip()
        # A thought opens only at the start, so a mark that the content mentions stays content.
        thought_field = {
            "open_pattern": ANSWER_START + loose_pattern(opening),
            "close_pattern": loose_pattern(end_of_thought),
        }

        # All the other marks belong to neither the thought nor the content, and are skipped.
        skipped_patterns = _turn_ending_patterns(turn_closing)
        after_thought = closing.strip().removeprefix(end_of_thought)
        if after_thought.strip():
            skipped_patterns.append(_mark_after(loose_pattern(end_of_thought), after_thought))
        lead_is_an_empty_thought = opening.strip() in lead
        if lead.strip() and not lead_is_an_empty_thought:
            skipped_patterns.append(_mark_after(r"\A", lead))

        # The parser skips whatever closes the content, and then goes on reading content.
        content_field = {"close_pattern": "|".join(skipped_patterns)} if skipped_patterns else {}
        fields = {"reasoning_content": thought_field, "content": content_field}
        return cls(_template_of(fields), closing)

    def with_calls(self, chat_template: str, render: RenderCalls) -> "ResponseFormat":
        """Return this format, extended to read the calls that `render` writes.

        `chat_template` is the template's source, in which the signs of known formats are looked
        for. If no candidate can read the calls, the format is unchanged, and calls stay in the
        content.
        """
        renderings = [render([_TEST_CALL], call_id) for call_id in _TEST_CALL_IDS]
        # If the template renders no calls, only known candidates exist, and they cannot be tested.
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
        """Return a reader that labels the answer to `prompt`.

        Without `tools`, calls are content.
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
    """Make a whole response template from its fields, by adding an anchor.

    The parser ignores a prompt up to the anchor, and reads what follows as the start of the answer.
    That must be the mark that opens a thought if the prompt ends with one, and otherwise nothing,
    whatever marks the earlier messages hold.
    """
    thought_opening = fields.get("reasoning_content", {}).get("open_pattern", "")
    thought_opening = thought_opening.removeprefix(ANSWER_START)
    anchor = r"\Z"
    if thought_opening:
        # This anchor matches as little as it can, until only an opening is left, or nothing is.
        anchor = rf"\A(?>.*?(?=(?:{thought_opening}\s*)?\Z))"
    return {"start_anchor_pattern": anchor, "fields": {"content": {}} | fields}


def _mark_after(before: str, mark: str) -> str:
    """Return a pattern that matches `mark` only where the pattern `before` precedes it."""
    pattern = loose_pattern(mark)
    ends_in_a_word = mark.rstrip()[-1].isalnum()
    if ends_in_a_word:
        pattern += r"\b"
    return rf"(?={pattern})(?<=(?:{before})\s*){pattern}"


def _turn_ending_patterns(turn_closing: str) -> list[str]:
    """Return patterns that match `turn_closing`, up to any of its tags, at an answer's very end.

    A turn may close with several tags, of which only the last stops the model. The earlier ones
    then remain in the answer's text.
    """
    prefixes = [turn_closing[: tag.end()] for tag in TAG.finditer(turn_closing)]
    return [loose_pattern(prefix) + r"\Z" for prefix in prefixes]


def _call_candidates(known_formats: list[KnownFormat], render: RenderCalls) -> Iterator[Field]:
    """Yield the fields that might read a model's calls: the known ones, and then derived ones."""
    for known_format in known_formats:
        if CALLS_FIELD in known_format.fields:
            yield known_format.fields[CALLS_FIELD]

    one_call = render([FIRST_CALL], CALL_ID)
    two_calls = render([FIRST_CALL, SECOND_CALL], CALL_ID)
    yield from candidate_fields(one_call, two_calls)


_JSON_CALL: dict[str, Any] = {
    "open_pattern": r"\A(?=\{)",
    "content": "json",
    "transform": {"type": "function", "function": "{content}"},
}
# An answer that follows a JSON schema has no marks. All of it is content, or, if the request
# offered tools, all of it is one call.
JSON_FORMAT = ResponseFormat(_template_of({CALLS_FIELD: _JSON_CALL}))
