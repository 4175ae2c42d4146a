"""Learn from a chat template where an assistant's turn starts, and which tokens end it.

A checkpoint's configs do not always list the token with which its answers end. The template shows
that token, because it writes it after every answer.
"""

from collections.abc import Collection

from eagle.text.derived_calls import CALL_ID, FIRST_CALL
from eagle.text.pieces import pieces_of
from eagle.text.rendering import CONTENT, QUESTION
from eagle.text.template import Template


def turn_end_ids(template: Template, eos_token_ids: Collection[int]) -> frozenset[int]:
    """Return the tokens, other than EOS, with which the template ends an answer.

    A template may end the last answer, an earlier answer and an answer with calls differently.
    """
    eos = set(eos_token_ids)
    after_last = _end_tokens_in(template, template.marks.closing)
    after_earlier = _end_tokens_in(template, _text_after_an_earlier_answer(template))
    ends = set()
    for tokens in (after_last, after_earlier):
        # If every answer goes on to an EOS, it is left to end there, as it does in transformers.
        reaches_eos = eos.intersection(tokens, after_earlier)
        if tokens and not reaches_eos:
            ends.add(tokens[0])
    calls = template.turn_with_calls([FIRST_CALL], CALL_ID)
    if after_last and not calls.endswith(template.marks.closing):
        last_tag = "".join(pieces_of(calls.rstrip())[-1:])
        ends.update(_end_tokens_in(template, last_tag))
    return frozenset(ends - eos)


def _text_after_an_earlier_answer(template: Template) -> str:
    """Return what the template writes between an answer and the next question."""
    messages = [{"role": role, "content": CONTENT} for role in ("assistant", "user")]
    around_placeholders = template.probe([QUESTION, *messages]).split(CONTENT)
    return around_placeholders[1] if len(around_placeholders) > 1 else ""


def _end_tokens_in(template: Template, text: str) -> list[int]:
    """Return a text's tags that are single tokens, except those that also occur inside answers."""
    marks = template.marks
    inside_answers = marks.lead + marks.thought_opening + marks.thought_closing
    places = {
        number: text.find(token)
        for number, token in template.added_tokens.items()
        if token[0] in "<[" and token in text and token not in inside_answers
    }
    return sorted(places, key=places.__getitem__)


def answer_header(template: Template) -> str:
    """Return the text between a question and its answer, without any marks that a prompt adds."""
    prompt = template.probe([{"role": "user", "content": CONTENT}], prompts=True)
    return prompt.partition(CONTENT)[2].removesuffix(template.marks.given).strip()


def has_only_marks(template: Template, text: str) -> bool:
    """Say whether a text has nothing but what a prompt may add after the header of an answer."""
    tags = template.response_format.tags
    usual_pieces = pieces_of(template.marks.given + template.marks.lead)
    return all(
        piece.isspace() or piece in tags or piece in usual_pieces for piece in pieces_of(text)
    )
