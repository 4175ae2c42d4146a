"""Work out the text that the target wrote after its prompt, from a stored answer.

A template shows an answer as later turns read it, which may lack the thought. It also completes an
unfinished one. Training needs the answer as it was decoded.
"""

from collections.abc import Sequence
from typing import NamedTuple

from eagle.conversations.script import Message, text_of
from eagle.text.chat import Chat
from eagle.text.control_tokens import unescaped
from eagle.text.pieces import first_piece
from eagle.text.rendering import CONTENT, Variables
from eagle.text.template import Marks


class Written(NamedTuple):
    text: str
    closing: str  # The end of the turn. It is empty if the answer was cut off inside its thought.


def written(chat: Chat, messages: Sequence[Message], variables: Variables, prompt: str) -> Written:
    """Return the last of `messages` as it follows `prompt`, which the others make."""
    template, answer = chat.template, messages[-1]
    own = {name: value for name, value in variables.items() if name != "tools"}
    marks = template.marks_with(own) if own else template.marks
    thought, content = answer.get("reasoning_content"), text_of(answer)
    is_text = not (thought or answer.get("tool_calls"))
    if thought and marks.thought_opening and not (content or answer.get("tool_calls")):
        return Written(_after_given(marks.thought_opening + thought, marks), "")
    if is_text and _is_as_decoded(content, marks):
        return _as_decoded(chat, content, prompt, marks)
    whole = template.render(messages, variables)
    if whole.startswith(prompt):
        turn = marks.given + whole[len(prompt) :]
    else:  # The earlier messages are rendered differently once an answer follows them.
        plain = template.render(
            [*messages[:-1], {"role": "assistant", "content": CONTENT}], variables
        )
        turn = whole[max(plain.rfind(CONTENT) - len(marks.lead), 0) :]
    lacks_thought = thought and not marks.thought_field and marks.thought_closing
    if lacks_thought or (marks.prompt_opens_thought and not _opens_thought(turn, marks)):
        thinking = marks.thought_opening + (thought or "") + marks.thought_closing
        turn = thinking + turn.removeprefix(marks.lead)
    if is_text and isinstance(answer["content"], str) and squeezed(content) not in squeezed(turn):
        return _as_decoded(chat, content, prompt, marks)  # The template cuts something from it.
    return _without_closing(chat, _after_given(turn, marks), marks)


def squeezed(text: str) -> str:
    return "".join(unescaped(text).split())


def _as_decoded(chat: Chat, content: str, prompt: str, marks: Marks) -> Written:
    text = _after_given(content, marks)
    is_cut = chat.response_format().ends_in_thought(prompt, text)
    return Written(text, "" if is_cut else marks.closing)


def _is_as_decoded(content: str, marks: Marks) -> bool:
    """Say whether a content holds the template's marks itself, and so is the target's own text."""
    opens_with_mark = marks.lead.strip() and first_piece(content) == first_piece(marks.lead)
    closes_thought = marks.prompt_opens_thought and marks.thought_closing.strip() in content
    return bool(_opens_thought(content, marks) or opens_with_mark or closes_thought)


def _opens_thought(text: str, marks: Marks) -> bool:
    opening = marks.thought_opening.strip()
    return bool(opening) and text.lstrip().startswith(opening)


def _after_given(text: str, marks: Marks) -> str:
    """Remove the start of a turn that the generation prompt already holds."""
    if text.startswith(marks.given):
        return text[len(marks.given) :]
    return text.lstrip().removeprefix(marks.given.strip()).lstrip()


def _without_closing(chat: Chat, text: str, marks: Marks) -> Written:
    if text.endswith(marks.closing):
        return Written(text[: len(text) - len(marks.closing)], marks.closing)
    # A call may end with a special token of its own.
    tokens, starts = chat.encode_with_starts(tail := text.rstrip()[-64:])
    if tokens and tokens[-1] in chat.special_ids:
        end = len(text.rstrip()) - len(tail) + starts[-1]
        return Written(text[:end], text[end:])
    return Written(text, "")
