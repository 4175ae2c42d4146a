"""Check a conversation's loss masks against the prompts that decoding would build.

Chat templates vary widely, and a wrong mask raises no error. So this check works backwards from the
finished masks: every stretch of trained tokens must follow exactly one answer's prompt, and must
hold that answer's text.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from eagle.conversations.schema import Conversation
from eagle.conversations.script import Message
from eagle.text.chat import Chat
from eagle.train.data.answer_texts import without_whitespace
from eagle.train.data.masked_sequence import MaskedSequence
from eagle.train.data.masks import assistant_positions

# An error message quotes at most this much of a wrong stretch of tokens.
_QUOTED_TOKENS = 20
_QUOTED_CHARACTERS = 60


class _Stretch(NamedTuple):
    """Consecutive trained tokens, with all the tokens of their sequence that come before them."""

    context: list[int]
    trained: list[int]


def audit_masks(
    chat: Chat, conversation: Conversation, sequences: Sequence[MaskedSequence], max_length: int
) -> str | None:
    """Describe the first way in which training would differ from decoding, or return None."""
    answers, prompts = _answers_and_prompts(chat, conversation, max_length)
    unmatched: list[_Stretch] = []
    for sequence in sequences:
        unmatched.extend(_trained_stretches(sequence, prompts))

    for number, (answer, prompt) in enumerate(zip(answers, prompts, strict=True), start=1):
        stretch = _take_stretch_after(prompt, unmatched)
        if answer.get("tool_calls"):
            # A template may drop the text that comes with a tool call. `Masker` already reports
            # that, so the text is not checked here.
            continue
        fault = _fault_in_text(chat, answer, stretch, max_length)
        if fault:
            return f"answer {number} {fault}"

    # A row that is one preformatted text has no `stored` messages to match its stretches with. So
    # unmatched stretches are a fault only in the other rows.
    if unmatched and conversation.stored:
        quote = chat.decode(unmatched[0].trained[:_QUOTED_TOKENS])
        return f"{quote!r} is trained twice, or without its prompt"
    return None


def _answers_and_prompts(
    chat: Chat, conversation: Conversation, max_length: int
) -> tuple[list[Message], list[list[int]]]:
    """Return the answers that begin within `max_length`, and the prompts that lead to them.

    Each prompt is the list of tokens that decoding would build before that answer.
    """
    messages = conversation.messages
    answers = []
    prompts = []
    for position in assistant_positions(messages):
        prompt_text = chat.template.prompt(messages[:position], conversation.variables)
        # A huge text is cut well beyond `max_length` tokens, only to save time in tokenizing it.
        prompt = chat.prompt_in(chat.clipped(prompt_text, max_length), messages[:position]).tokens
        if len(prompt) >= max_length:
            break
        answers.append(messages[position])
        prompts.append(prompt)
    return answers, prompts


def _trained_stretches(
    sequence: MaskedSequence, prompts: Sequence[list[int]]
) -> Iterator[_Stretch]:
    tokens = sequence.tokens
    answered = sequence.answered
    boundaries = {0, len(tokens)}
    for position in range(1, len(tokens)):
        if answered[position] != answered[position - 1]:
            boundaries.add(position)
    # A template may put nothing between two answers, so the end of a prompt is a boundary too.
    for prompt in prompts:
        if tokens[: len(prompt)] == prompt:
            boundaries.add(len(prompt))

    for start, end in pairwise(sorted(boundaries)):
        if answered[start]:
            yield _Stretch(context=tokens[:start], trained=tokens[start:end])


def _take_stretch_after(prompt: list[int], stretches: list[_Stretch]) -> _Stretch | None:
    """Remove and return the first of `stretches` that follows exactly `prompt`, if there is one."""
    for index, stretch in enumerate(stretches):
        if stretch.context == prompt:
            return stretches.pop(index)
    return None


def _fault_in_text(
    chat: Chat, answer: Message, stretch: _Stretch | None, max_length: int
) -> str | None:
    """Say how the trained `stretch` fails to hold the content of `answer`, or return None."""
    if stretch and len(stretch.context) + len(stretch.trained) >= max_length:
        return None  # The answer reaches `max_length`, so it may rightly be cut short.
    trained = stretch.trained if stretch else []

    # The content may begin with a mark such as <think>, which the prompt already holds.
    given_tokens = chat.encode(chat.template.marks.given)
    seen_text = _comparable_text(chat, given_tokens) + _comparable_text(chat, trained)
    content = answer["content"]
    parts = content if isinstance(content, list) else [{"text": content}]
    texts = [part["text"] for part in parts if "text" in part]
    if all(_comparable_text(chat, chat.encode(text)) in seen_text for text in texts):
        return None

    if stretch is None:
        return "is not trained after its own prompt"
    quote = chat.decode(trained)[:_QUOTED_CHARACTERS]
    return f"is trained as {quote!r}, which lacks some of its text"


def _comparable_text(chat: Chat, tokens: list[int]) -> str:
    """Decode `tokens`, and remove whitespace and broken characters so that texts compare equal."""
    return without_whitespace(chat.decode(tokens).replace("\N{REPLACEMENT CHARACTER}", ""))
