"""Learn from a chat template where an assistant's turn starts, and which tokens end it.

A checkpoint's configs do not always list the token with which its answers end. The template shows
that token, because it writes it after every answer.

A *tag* is a text in brackets, such as `<think>` or `[INST]`. The *header* is the text that opens an
assistant's turn, such as `<|im_start|>assistant`. `template.marks` holds the rest of the turn's
markup, such as `<think>` before a thought and `<|im_end|>` after the answer. A *piece* is a tag, a
word or a character.
"""

from collections.abc import Collection

from eagle.text.derived_calls import CALL_ID, FIRST_CALL
from eagle.text.pieces import last_piece, pieces_of
from eagle.text.rendering import CONTENT, QUESTION
from eagle.text.template import Template


def turn_end_ids(template: Template, eos_token_ids: Collection[int]) -> frozenset[int]:
    """Return the tokens, other than EOS, with which the template ends an answer.

    A template may use different tokens after a conversation's last answer, after an earlier answer,
    and after an answer that calls tools.
    """
    eos_ids = set(eos_token_ids)
    usual_ending = template.marks.closing
    after_last_answer = _end_tokens_in(template, usual_ending)
    after_earlier_answer = _end_tokens_in(template, _text_after_an_earlier_answer(template))
    eos_after_earlier_answer = eos_ids.intersection(after_earlier_answer)

    end_ids = set()
    for following_tokens in (after_last_answer, after_earlier_answer):
        # The first of `following_tokens` normally ends the answer. But if they include an EOS, as
        # in `<|END_RESPONSE|><EOS>`, the model is left to write until that EOS, as in transformers.
        # An EOS that follows only the last answer does not count: it ends the whole conversation,
        # so the model may not write it after a turn.
        reaches_eos = eos_after_earlier_answer.intersection(following_tokens)
        if following_tokens and not reaches_eos:
            end_ids.add(following_tokens[0])

    # A turn that calls tools may end with a different tag from the other turns.
    turn_with_calls = template.turn_with_calls([FIRST_CALL], CALL_ID)
    if after_last_answer and not turn_with_calls.endswith(usual_ending):
        last_tag_or_word = last_piece(turn_with_calls)
        end_ids.update(_end_tokens_in(template, last_tag_or_word))
    return frozenset(end_ids - eos_ids)


def _text_after_an_earlier_answer(template: Template) -> str:
    """Return what the template writes between an answer and the next question."""
    answer = {"role": "assistant", "content": CONTENT}
    next_question = {"role": "user", "content": CONTENT}
    rendered = template.probe([QUESTION, answer, next_question])
    _, _, after_answer = rendered.partition(CONTENT)
    between, _, _ = after_answer.partition(CONTENT)
    return between


def _end_tokens_in(template: Template, text: str) -> list[int]:
    """Return the id of each tag in `text` that is a single token, in order of appearance.

    A tag that also occurs inside answers, such as `</think>`, is left out, because it cannot mean
    that the answer has ended.
    """
    marks = template.marks
    before_content = marks.lead  # This is written after the header, if an answer has no thought.
    inside_answers = before_content + marks.thought_opening + marks.thought_closing
    offsets = {}
    for token_id, name in template.added_tokens.items():
        is_tag = name.startswith(("<", "["))
        if is_tag and name in text and name not in inside_answers:
            offsets[token_id] = text.find(name)
    return sorted(offsets, key=lambda token_id: offsets[token_id])


def answer_header(template: Template) -> str:
    """Return the text that the template writes between a question and its answer.

    Whatever a prompt adds after the header, such as an empty `<think></think>`, is left out.
    """
    question = {"role": "user", "content": CONTENT}
    # `prompts` is transformers' `add_generation_prompt`, which makes the template write the header.
    prompt = template.probe([question], prompts=True)
    _, _, after_question = prompt.partition(CONTENT)
    added_after_header = template.marks.given
    return after_question.removesuffix(added_after_header).strip()


def has_only_marks(template: Template, text: str) -> bool:
    """Say whether `text` holds only whitespace and the template's markup, such as `<think>`.

    A prompt may end with such markup, after the header of the answer that it asks for.
    """
    after_header_in_prompt = template.marks.given
    after_header_in_answer = template.marks.lead
    allowed_pieces = set(template.response_format.tags)
    allowed_pieces.update(pieces_of(after_header_in_prompt + after_header_in_answer))
    return all(piece.isspace() or piece in allowed_pieces for piece in pieces_of(text))
