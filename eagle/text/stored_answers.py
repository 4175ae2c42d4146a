"""Find the content of an answer whose file does not say where that is.

Our answer files record each content's place, which was read with the real prompt. Other programs'
files, and our earlier ones, hold only the text. There the marks in the text choose the format.
"""

from eagle.text.known_formats import USUAL_THOUGHT_CLOSING, USUAL_THOUGHT_OPENING, formats_shown_by


def has_marks(text: str) -> bool:
    """Say whether a text has a mark of a thought, in any known form."""
    usual_marks = (USUAL_THOUGHT_OPENING, USUAL_THOUGHT_CLOSING)
    is_known = any(known.thought_closing for known in formats_shown_by(text))
    return is_known or any(mark in text for mark in usual_marks)


def shows_that_its_prompt_opened_a_thought(text: str) -> bool:
    """Say whether a text closes a thought that it has not opened."""
    before, is_closed, _ = text.partition(USUAL_THOUGHT_CLOSING)
    return bool(is_closed) and USUAL_THOUGHT_OPENING not in before


def stored_content(text: str, *, starts_in_thought: bool = False) -> str:
    """Return an answer without its thought. One that was cut off in its thought has no content."""
    if not (starts_in_thought or has_marks(text)):
        return text
    from eagle.text.formats import ResponseFormat  # It imports transformers, which takes a second.

    response_format = ResponseFormat.known(text) or ResponseFormat.with_marks()
    is_open = starts_in_thought or shows_that_its_prompt_opened_a_thought(text)
    start, end = response_format.content_span(USUAL_THOUGHT_OPENING if is_open else "", text)
    return text[start:end]
