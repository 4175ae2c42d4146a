"""Find the response template that describes a model's answers.

A tokenizer's own response template is used if it ships one. Otherwise one is put together here. The
thought's marks are a known format's, or else those that the chat template shows. The form of the
calls is the first, known or derived, that reads back what the chat template renders.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from transformers.utils.chat_parsing.response_templates import load_response_template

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
from eagle.text.spans import CALLS_FIELD, ResponseTemplate, SpanReader, tags_in
from eagle.text.tool_calls import Call, Tools

Fields = dict[str, Field]
# Given calls and their id, it returns what a model writes to make them, or "" if none can be made.
RenderCalls = Callable[[Sequence[Call], str], str]

_CHECKED_CALL = Call("zqcheck", {"count": 3, "text": "two words", "word": "4"})
_CHECKED_IDS = (CALL_ID, "functions.zqcheck:0")  # Kimi's template shows the name only in the id.
_CHECKED_TOOLS = {"zqcheck": {"properties": {"count": {"type": "integer"}}}}


@dataclass(frozen=True)
class ResponseFormat:
    """How one model marks its thoughts and calls."""

    template: ResponseTemplate
    thought_closing: str = ""  # This text ends an open thought and starts the content.

    @classmethod
    def shipped(cls, template: ResponseTemplate, thought_closing: str, model_name: str) -> Self:
        """Return the format of a tokenizer that ships its own response template."""
        try:
            load_response_template(template)
        except ValueError as error:
            raise EagleError(
                f"the response_template in the tokenizer of {model_name} is invalid: {error}"
            ) from None
        return cls(template, thought_closing)

    @classmethod
    def known(cls, signs: str) -> Self | None:
        """Return the known form of a thought whose sign is in the text `signs`, if there is one."""
        for known in formats_shown_by(signs):
            if known.thought_closing:
                return cls(without_calls(_template_of(known.fields)), known.thought_closing)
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
        """Return the format of answers that a template writes in these two ways:

            opening THOUGHT closing CONTENT turn_closing
            lead CONTENT turn_closing

        The thought ends at the first tag of `closing`, because calls may follow that tag too. Every
        other mark is skipped.
        """
        tag = first_piece(closing)
        end_of_thought = tag if TAG.fullmatch(tag) else closing.strip()
        # A thought opens only at the start, so a mark that the content mentions stays content.
        thought = {
            "open_pattern": ANSWER_START + loose_pattern(opening),
            "close_pattern": loose_pattern(end_of_thought),
        }
        skipped = _ends_of_a_turn(turn_closing)
        after_thought = closing.strip().removeprefix(end_of_thought)
        if after_thought.strip():
            skipped.append(_mark_after(loose_pattern(end_of_thought), after_thought))
        if lead.strip() and opening.strip() not in lead:  # Such a lead is read as an empty thought.
            skipped.append(_mark_after(r"\A", lead))
        # The parser skips whatever closes the content, and then reads content again.
        content = {"close_pattern": "|".join(skipped)} if skipped else {}
        return cls(_template_of({"reasoning_content": thought, "content": content}), closing)

    def with_calls(self, signs: str, render: RenderCalls) -> "ResponseFormat":
        """Add the form of the calls that `render` writes. Without one, calls stay content."""
        renderings = [render([_CHECKED_CALL], call_id) for call_id in _CHECKED_IDS]
        for field in _call_candidates(formats_shown_by(signs), render):
            template = {**self.template, "fields": {**self.template["fields"], CALLS_FIELD: field}}
            if not any(renderings):  # The candidate is a known one, and nothing can check it.
                return ResponseFormat(template, self.thought_closing)
            for rendered in renderings:
                parts = MessageReader(template, "", _CHECKED_TOOLS).finish(rendered)
                if parts.calls == [_CHECKED_CALL] and not parts.content:
                    return ResponseFormat(template, self.thought_closing)
        return self

    def message_reader(self, prompt: str, tools: Tools | None = None) -> MessageReader:
        return MessageReader(self.template, prompt, tools or {})

    def span_reader(self, prompt: str, tools: Tools | None = None) -> SpanReader:
        return SpanReader(self.template if tools else without_calls(self.template), prompt)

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
        content = [span for span in spans if span.kind == "content"]
        if not (content or reader.is_in_thought):
            content = [span for span in spans if span.kind == "unclaimed"]
        return (content[0].start, content[-1].end) if content else (len(answer), len(answer))

    @cached_property
    def tags(self) -> frozenset[str]:
        """The tags that the template looks for, such as </think>."""
        return tags_in(self.template["fields"])


def _template_of(fields: Fields) -> ResponseTemplate:
    """Complete a response template.

    The parser must see the end of the prompt only if that opens a thought. So the turn starts at
    such a mark, and otherwise at the prompt's end, whatever the earlier messages hold.
    """
    opening = fields.get("reasoning_content", {}).get("open_pattern", "")
    opening = opening.removeprefix(ANSWER_START)
    # It matches as little as it can, until only an opening and whitespace are left, or nothing.
    anchor = rf"\A(?>.*?(?=(?:{opening}\s*)?\Z))" if opening else r"\Z"
    return {"start_anchor_pattern": anchor, "fields": {"content": {}} | fields}


def _mark_after(before: str, mark: str) -> str:
    """Return a pattern for `mark`, wherever the pattern `before` precedes it."""
    pattern = loose_pattern(mark)
    ends_in_a_word = mark.rstrip()[-1].isalnum()
    pattern += r"\b" if ends_in_a_word else ""
    return rf"(?={pattern})(?<=(?:{before})\s*){pattern}"


def _ends_of_a_turn(turn_closing: str) -> list[str]:
    """Return patterns for the marks that an answer's text may end in."""
    tags = TAG.finditer(turn_closing)
    return [rf"{loose_pattern(turn_closing[: tag.end()])}\Z" for tag in tags]


def _call_candidates(known_formats: list[KnownFormat], render: RenderCalls) -> Iterator[Field]:
    for known in known_formats:
        if CALLS_FIELD in known.fields:
            yield known.fields[CALLS_FIELD]
    one_call = render([FIRST_CALL], CALL_ID)
    two_calls = render([FIRST_CALL, SECOND_CALL], CALL_ID)
    yield from candidate_fields(one_call, two_calls)


_JSON_CALL: dict[str, Any] = {
    "open_pattern": r"\A(?=\{)",
    "content": "json",
    "transform": {"type": "function", "function": "{content}"},
}
# Under a JSON schema, the whole answer is content. If it was offered tools, it is one call.
JSON_FORMAT = ResponseFormat(_template_of({CALLS_FIELD: _JSON_CALL}))
