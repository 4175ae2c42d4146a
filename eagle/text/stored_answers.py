"""Separate a stored answer's content (the reply) from its thought (the model's reasoning).

eagle-tree's answer files record where each answer's content lies. That position was found with the
real prompt and chat template. Files from other programs, and from earlier releases, hold only the
text. For such files, the format is guessed from marks such as `</think>` in the text.
"""

from eagle.text.known_formats import USUAL_THOUGHT_CLOSING, USUAL_THOUGHT_OPENING, formats_shown_by


def has_marks(text: str) -> bool:
    """Say whether a text has a mark of a thought, in any known form."""
    usual_marks = (USUAL_THOUGHT_OPENING, USUAL_THOUGHT_CLOSING)
    recognized_formats = formats_shown_by(text)
    is_in_a_format_with_thoughts = any(known.thought_closing for known in recognized_formats)
    return is_in_a_format_with_thoughts or any(mark in text for mark in usual_marks)


def shows_that_its_prompt_opened_a_thought(text: str) -> bool:
    """Say whether a text closes a thought that it has not opened."""
    before, is_closed, _ = text.partition(USUAL_THOUGHT_CLOSING)
    return bool(is_closed) and USUAL_THOUGHT_OPENING not in before


def without_thought(text: str, *, starts_in_thought: bool = False) -> str:
    """Return an answer without its thought. An answer that was cut off in its thought gives ""."""
    if not (starts_in_thought or has_marks(text)):
        return text

    # Importing `formats` imports transformers, which takes a second, so it is put off until needed.
    from eagle.text.formats import ResponseFormat

    # Use the known format that the text's marks reveal. If there is none, assume the usual marks.
    response_format = ResponseFormat.known(text)
    if response_format is None:
        response_format = ResponseFormat.with_marks(USUAL_THOUGHT_OPENING, USUAL_THOUGHT_CLOSING)

    prompt_opened_thought = starts_in_thought or shows_that_its_prompt_opened_a_thought(text)
    assumed_prompt = USUAL_THOUGHT_OPENING if prompt_opened_thought else ""
    start, end = response_format.content_span(assumed_prompt, text)
    return text[start:end]
