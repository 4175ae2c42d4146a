"""Find the answers in a text that is already written in the target's chat template."""

import re

from eagle.errors import require
from eagle.text.chat import Chat
from eagle.text.rendering import CONTENT
from eagle.train.data.masked_sequence import MaskedSequence, mask_spans
from eagle.utils.sequences import common_prefix_length


def mask_preformatted(chat: Chat, text: str) -> MaskedSequence:
    """Tokenize `text`, and find its answers by the texts that the template puts around each."""
    opening, closing = _marks_around_answers(chat)
    # The last answer may have been cut off, so the end of the text (\Z) also closes one.
    pattern = f"{re.escape(opening)}(.*?)(?:{re.escape(closing)}|\\Z)"
    spans = [match.span(1) for match in re.finditer(pattern, text, re.DOTALL)]
    require(spans, f"its text has no {opening!r}, so it is not in this model's template")
    return mask_spans(chat, text, spans)


def _marks_around_answers(chat: Chat) -> tuple[str, str]:
    """Return the texts that the template puts before and after an answer.

    They are found by rendering two exchanges whose four messages are all a placeholder.
    """
    complaint = f"the template of {chat.template.name} does not mark its answers"
    roles = ("user", "assistant", "user", "assistant")
    rendered = chat.template.render([{"role": role, "content": CONTENT} for role in roles])
    gaps = rendered.split(CONTENT)
    require(len(gaps) == len(roles) + 1, complaint)
    _, opening, after_first_answer, _, after_last_answer = gaps

    # The text that closes an answer is the common start of what follows the two answers. After the
    # first answer, the rest of the gap opens the next question.
    shared_length = common_prefix_length(after_first_answer, after_last_answer)
    closing = after_last_answer[:shared_length].strip()
    if not closing:  # The template writes nothing in common after the two answers.
        closing = after_first_answer.strip()
    require(opening.strip() and closing, complaint)
    return opening, closing
