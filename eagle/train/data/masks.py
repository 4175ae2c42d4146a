"""Turn a conversation into the token sequences that training reads.

Each answer is trained once, on the tokens that follow its own prompt in decoding. Turns share a
sequence for as long as each prompt continues the answer before it. A template that drops earlier
thoughts breaks that, and the next turn then starts a new sequence.
"""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from eagle.conversations.script import Message, text_of
from eagle.errors import require
from eagle.text.chat import Chat
from eagle.text.rendering import CONTENT
from eagle.text.token_prompt import Inputs
from eagle.text.tool_calls import tools_by_name
from eagle.train.data.answer_texts import Written, squeezed, written
from eagle.train.data.corpus import LateAnswer
from eagle.utils.sequences import common_prefix_length

if TYPE_CHECKING:
    from eagle.conversations.schema import Conversation, Decoded


class Masked(NamedTuple):
    tokens: list[int]
    answered: list[bool]  # It marks the tokens that the target wrote, except a closing EOS.
    inputs: Inputs | None = None


@dataclass(frozen=True)
class _Turn:
    prompt: list[int]
    answer: list[int]
    closing: list[int]


class Masker:
    def __init__(self, chat: Chat, max_length: int) -> None:
        self.chat, self.max_length = chat, max_length
        self.omissions = Counter[str]()  # What the data holds but training cannot use, how often.
        self.unread = 0  # The answers' tokens that lie so far out that no sequence holds them.

    def sequences(self, conversation: Conversation) -> list[Masked]:
        """A sequence may be longer than `max_length`, but no answer after that point is read."""
        if not conversation.stored and isinstance(conversation.text, str):
            return [preformatted(self.chat, conversation.text)]
        sequences: list[Masked] = []
        tokens: list[int] = []
        answered: list[bool] = []  # It ends with the last answer so far.
        for turn in self._turns(conversation):
            if turn.prompt[: len(answered)] != tokens[: len(answered)]:
                sequences.append(_padded(tokens, answered))
                answered = []
            answered += [False] * (len(turn.prompt) - len(answered))
            answered += [True] * len(turn.answer)
            tokens = turn.prompt + turn.answer + turn.closing
        sequences.append(_padded(tokens, answered))
        return [sequence for sequence in sequences if True in sequence.answered] or sequences[:1]

    def _turns(self, conversation: Conversation) -> Iterator[_Turn]:
        chat, messages, variables = self.chat, conversation.messages, conversation.variables
        places = [n for n, message in enumerate(messages) if message["role"] == "assistant"]
        decoded = dict(zip(places, conversation.decoded, strict=False))
        for place in places:
            text = chat.clipped(chat.template.prompt(messages[:place], variables), self.max_length)
            prompt, answer = chat.encode(text), messages[place]
            if len(prompt) >= self.max_length:
                late = sum(chat.count_tokens(_said(messages[n])) for n in places if n >= place)
                if place == places[0]:
                    raise LateAnswer(self.max_length, late)
                self.unread += late
                yield _Turn(prompt, [], [])
                self.omissions["conversations have answers that start after --max-length"] += 1
                return
            tools = variables.get("tools") or ()
            if place in decoded and self._still_holds(decoded[place], answer, text, tools):
                tokens = decoded[place].token_ids
                end = len(tokens) - (decoded[place].stop_reason == "eos")
                yield _Turn(prompt, tokens[:end], tokens[end:])
            elif _is_answer(answer):
                found = written(chat, messages[: place + 1], variables, text)
                self._note_omissions(answer, found.text, tools, text)
                yield _Turn(prompt, *self._tokens_after(text, prompt, found))
        if not _is_answer(messages[-1]):
            rest = chat.clipped(chat.template.render(messages, variables), self.max_length)
            yield _Turn(chat.encode(rest), [], [])

    def _tokens_after(
        self, text: str, prompt: list[int], answer: Written
    ) -> tuple[list[int], list[int]]:
        """Tokenize an answer and its closing. No token may join the answer to its prompt.

        Alone, the answer could gain a leading space. So it follows its prompt or a placeholder.
        """
        body = self.chat.clipped(answer.text, self.max_length)
        self.unread += self.chat.count_tokens(answer.text[len(body) :])
        for before in (text, CONTENT, ""):
            head = prompt if before is text else self.chat.encode(before)
            tokens, starts = self.chat.encode_with_starts(before + body + answer.closing)
            if tokens[: len(head)] == head:
                break
        end = max(len(head), sum(start < len(before) + len(body) for start in starts))
        return tokens[len(head) : end], tokens[end:]

    def _still_holds(
        self, decoded: Decoded, answer: Message, prompt: str = "", tools: Sequence[Message] = ()
    ) -> bool:
        """Stored ids are not used if the text was edited, or if they are another tokenizer's."""
        if max(decoded.token_ids) < len(self.chat.tokenizer) and (
            self._is_whole_text(decoded, answer) or self._is_message(decoded, answer, prompt, tools)
        ):
            return True
        self.omissions["answers differ from their decoded ids, so their text is used"] += 1
        return False

    def _is_whole_text(self, decoded: Decoded, answer: Message) -> bool:
        if answer.get("reasoning_content") or answer.get("tool_calls"):
            return False
        return self.chat.is_text_of(decoded.token_ids, decoded.stop_reason, text_of(answer))

    def _is_message(
        self, decoded: Decoded, answer: Message, prompt: str, tools: Sequence[Message]
    ) -> bool:
        """Say whether the ids read as this thought, content and calls, whitespace aside."""
        tokens = decoded.token_ids
        end = len(tokens) - (decoded.stop_reason == "eos")
        end_token = self.chat.decode(tokens[end:], keep_special=True)
        reader = self.chat.response_format().message_reader(prompt, tools_by_name(tools))
        parts = reader.finish(self.chat.decode(tokens[:end]), end_token)
        content = squeezed(parts.content)
        stored_content = squeezed(text_of(answer))
        if decoded.stop_reason == "stop_string":  # The ids go on into the stop string.
            content = content[: len(stored_content)]
        functions = [call["function"] for call in answer.get("tool_calls", ())]
        return (
            content == stored_content
            and squeezed(parts.thought) == squeezed(answer.get("reasoning_content", ""))
            and [call._asdict() for call in parts.calls] == functions
        )

    def _note_omissions(
        self, answer: Message, text: str, tools: Sequence[Message], prompt: str
    ) -> None:
        calls = [call["function"]["name"] for call in answer.get("tool_calls", ())]
        offered = [str((tool.get("function") or tool).get("name", "")) for tool in tools]
        omitted = {
            "thought": squeezed(answer.get("reasoning_content", "")) not in squeezed(text),
            "tool call": any(name not in text for name in calls),
            "text beside a call": bool(calls) and squeezed(text_of(answer)) not in squeezed(text),
            "list of tools": any(name not in prompt for name in offered),
        }
        for name in filter(omitted.get, omitted):
            self.omissions[f"answers have a {name} that the chat template leaves out"] += 1


def preformatted(chat: Chat, text: str) -> Masked:
    """Find the answers in a text that is already in the target's template."""
    roles, fault = ("user", "assistant") * 2, f"the template of {chat.template.name} does not mark"
    between = chat.template.render([{"role": r, "content": CONTENT} for r in roles]).split(CONTENT)
    require(len(between) == 5, f"{fault} its answers")
    _, opening, after_answer, _, ending = between
    closing = ending[: common_prefix_length(after_answer, ending)].strip() or after_answer.strip()
    require(opening.strip() and closing, f"{fault} its answers")
    answers = re.compile(f"{re.escape(opening)}(.*?)(?:{re.escape(closing)}|\\Z)", re.DOTALL)
    spans = [match.span(1) for match in answers.finditer(text)]
    require(spans, f"its text has no {opening!r}, so it is not in this model's template")
    return masked_spans(chat, text, spans)


def masked_spans(chat: Chat, text: str, spans: Sequence[tuple[int, int]]) -> Masked:
    """Tokenize a text, and mark the tokens that overlap the spans."""
    inside = bytearray(len(text))
    for first, last in spans:
        inside[first:last] = b"\1" * (last - first)
    encoded = chat.tokenizer(
        text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
    )
    return Masked(encoded["input_ids"], [1 in inside[a:b] for a, b in encoded["offset_mapping"]])


def _is_answer(message: Message) -> bool:
    parts = text_of(message), message.get("reasoning_content"), message.get("tool_calls")
    return message["role"] == "assistant" and any(parts)


def _said(answer: Message) -> str:
    calls = json.dumps(answer["tool_calls"]) if answer.get("tool_calls") else ""
    return str(answer.get("reasoning_content", "")) + text_of(answer) + calls


def _padded(tokens: list[int], answered: list[bool]) -> Masked:
    return Masked(tokens, answered + [False] * (len(tokens) - len(answered)))
