"""Check a conversation's masks against the prompts that decoding would build."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING

from eagle.conversations.script import Message
from eagle.text.chat import Chat
from eagle.train.data.answer_texts import squeezed
from eagle.train.data.masks import Masked

if TYPE_CHECKING:
    from eagle.conversations.schema import Conversation

_Run = tuple[list[int], list[int]]  # The tokens before some trained tokens, and those tokens.


def audit(
    chat: Chat, conversation: "Conversation", sequences: Sequence[Masked], max_length: int
) -> str | None:
    """Return the first way in which training would differ from decoding, or None."""
    messages, prompts = conversation.messages, []
    for place, message in enumerate(messages):
        if message["role"] == "assistant":
            text = chat.template.prompt(messages[:place], conversation.variables)
            if len(prompt := chat.encode(chat.clipped(text, max_length))) >= max_length:
                break
            prompts.append((message, prompt))
    runs = [run for each in sequences for run in _runs(each, [prompt for _, prompt in prompts])]
    for number, (answer, prompt) in enumerate(prompts, 1):
        if run := next((run for run in runs if run[0] == prompt), None):
            runs.remove(run)
        if not answer.get("tool_calls") and (fault := _compare(chat, answer, run, max_length)):
            return f"answer {number} {fault}"
    if runs and conversation.stored:
        return f"{chat.decode(runs[0][1][:20])!r} is trained twice, or without its prompt"
    return None


def _runs(sequence: Masked, prompts: Sequence[list[int]]) -> Iterator[_Run]:
    """A run also ends where the next prompt does, since a template may put nothing between them."""
    tokens = sequence.tokens
    answered = sequence.answered
    edges = {n for n in range(1, len(tokens)) if answered[n] != answered[n - 1]}
    edges |= {len(prompt) for prompt in prompts if tokens[: len(prompt)] == prompt}
    for start, end in pairwise(sorted({0, *edges, len(tokens)})):
        if answered[start]:
            yield tokens[:start], tokens[start:end]


def _compare(chat: Chat, answer: Message, run: _Run | None, max_length: int) -> str | None:
    """The texts are compared as the tokenizer spells them, and without whitespace."""

    def decoded(tokens: list[int]) -> str:
        return squeezed(chat.decode(tokens).replace("\ufffd", ""))

    prompt, trained = run or ([], [])
    if len(prompt) + len(trained) >= max_length:
        return None
    # The prompt may already hold the mark that opens a thought.
    seen = decoded(chat.encode(chat.template.marks.given)) + decoded(trained)
    content = answer["content"]
    for text in [part["text"] for part in content] if isinstance(content, list) else [content]:
        if decoded(chat.encode(text)) not in seen:
            lacking = f"is trained as {chat.decode(trained)[:60]!r}, which lacks some of its text"
            return lacking if run else "is not trained after its own prompt"
    return None
