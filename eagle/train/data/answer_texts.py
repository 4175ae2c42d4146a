"""Work out the text that the target wrote after its prompt, from a stored answer.

Training needs an answer exactly as it was decoded, but a chat template renders the answer as
history for later turns. The template may drop the *thought*, which is the reasoning before the
content. It may also close a thought that was cut off.

The *marks* are the texts that a template puts around an answer, such as <think>. Two of them matter
most here. The prompt already ends with `marks.given`, so the target does not write that text again.
`marks.lead` is what the template puts before the content of an answer that has no thought.
"""

from collections.abc import Sequence
from typing import NamedTuple

from eagle.conversations.script import Message, text_of
from eagle.text.chat import Chat
from eagle.text.control_tokens import unescaped
from eagle.text.pieces import first_piece
from eagle.text.rendering import CONTENT, Variables
from eagle.text.template import Marks

_TAIL_CHARACTERS = 64  # Tokenizing this much of a text's end is enough to find its last token.


class WrittenAnswer(NamedTuple):
    """What the target wrote in one turn."""

    text: str
    closing: str
    """The text that ends the turn. It is empty if the answer was cut off inside its thought."""


def written_answer(
    chat: Chat, messages: Sequence[Message], variables: Variables, prompt_text: str
) -> WrittenAnswer:
    """Return the last of `messages` as the target wrote it after `prompt_text`.

    `prompt_text` is the prompt that the template makes from the other messages.
    """
    # The marks are taken to be the same with any tools. If no other variable is set, leaving the
    # tools out lets `marks_with` return cached marks instead of finding them again.
    variables_without_tools = {name: value for name, value in variables.items() if name != "tools"}
    marks = chat.marks_with(variables_without_tools)
    answer = messages[-1]
    thought = answer.get("reasoning_content")
    content = text_of(answer)
    has_calls = bool(answer.get("tool_calls"))
    is_plain_text = not thought and not has_calls

    # An answer that is only a thought was cut off while the target was thinking.
    if thought and marks.thought_opening and not content and not has_calls:
        text = _without_given_start(marks.thought_opening + thought, marks)
        return WrittenAnswer(text, closing="")
    if is_plain_text and _holds_template_marks(content, marks):
        return _from_raw_content(chat, content, prompt_text, marks)

    turn = _rendered_turn(chat, messages, variables, prompt_text, marks)
    turn = _with_thought_restored(turn, thought, marks)
    if is_plain_text and isinstance(answer["content"], str):
        template_cuts_content = without_whitespace(content) not in without_whitespace(turn)
        if template_cuts_content:
            return _from_raw_content(chat, content, prompt_text, marks)
    return _split_off_closing(chat, _without_given_start(turn, marks), marks)


def without_whitespace(text: str) -> str:
    """Return `text` without whitespace or escapes, to compare texts that a template has touched."""
    return "".join(unescaped(text).split())


def _rendered_turn(
    chat: Chat, messages: Sequence[Message], variables: Variables, prompt_text: str, marks: Marks
) -> str:
    """Return the template's text for the last message, from just after the turn's header."""
    conversation_text = chat.template.render(messages, variables)
    if conversation_text.startswith(prompt_text):
        return marks.given + conversation_text[len(prompt_text) :]

    # The template renders the earlier messages differently once an answer follows them. So the
    # turn's start is found by rendering a placeholder in place of the answer.
    placeholder_answer = {"role": "assistant", "content": CONTENT}
    with_placeholder = chat.template.render([*messages[:-1], placeholder_answer], variables)
    turn_start = max(with_placeholder.rfind(CONTENT) - len(marks.lead), 0)
    return conversation_text[turn_start:]


def _with_thought_restored(turn: str, thought: str | None, marks: Marks) -> str:
    """Put a thought at the start of a rendered turn, if the target wrote one that is not there.

    That happens in two cases. The template may have no field for a stored thought, and so drop it.
    Or the prompt opens a thought, and then the target must at least have written the mark that
    closes it.
    """
    template_drops_thought = thought and not marks.thought_field and marks.thought_closing
    opened_thought_is_missing = marks.prompt_opens_thought and not _opens_thought(turn, marks)
    if not template_drops_thought and not opened_thought_is_missing:
        return turn
    thinking = marks.thought_opening + (thought or "") + marks.thought_closing
    return thinking + turn.removeprefix(marks.lead)


def _from_raw_content(chat: Chat, content: str, prompt_text: str, marks: Marks) -> WrittenAnswer:
    """Treat `content` as exactly the text that the target decoded, without rendering it."""
    text = _without_given_start(content, marks)
    ends_in_thought = chat.response_format().ends_in_thought(prompt_text, text)
    # An answer that was cut off inside its thought never ended its turn, so it has no closing text.
    return WrittenAnswer(text, closing="" if ends_in_thought else marks.closing)


def _holds_template_marks(content: str, marks: Marks) -> bool:
    """Say whether a message's content has marks such as <think> in it, as raw output does."""
    if _opens_thought(content, marks):
        return True
    # The content may start with the same tag or word that the template would put before it.
    if marks.lead.strip() and first_piece(content) == first_piece(marks.lead):
        return True
    return marks.prompt_opens_thought and marks.thought_closing.strip() in content


def _opens_thought(text: str, marks: Marks) -> bool:
    opening = marks.thought_opening.strip()
    return bool(opening) and text.lstrip().startswith(opening)


def _without_given_start(text: str, marks: Marks) -> str:
    """Remove `marks.given` from the start of `text`, because the prompt already ends with it."""
    if text.startswith(marks.given):
        return text[len(marks.given) :]
    # The text may have the same start, but with other whitespace around it.
    return text.lstrip().removeprefix(marks.given.strip()).lstrip()


def _split_off_closing(chat: Chat, text: str, marks: Marks) -> WrittenAnswer:
    """Divide a rendered turn into the answer and the text that ends the turn."""
    if text.endswith(marks.closing):
        return WrittenAnswer(text.removesuffix(marks.closing), marks.closing)

    # A turn with a tool call may end with a special token instead of `marks.closing`.
    stripped = text.rstrip()
    tail = stripped[-_TAIL_CHARACTERS:]
    tokens, starts = chat.encode_with_starts(tail)
    if tokens and tokens[-1] in chat.special_ids:
        closing_start = len(stripped) - len(tail) + starts[-1]
        return WrittenAnswer(text[:closing_start], text[closing_start:])
    return WrittenAnswer(text, closing="")
