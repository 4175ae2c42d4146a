"""Turn a conversation into the token sequences that training reads.

Each answer is trained once, after exactly the prompt that it would have in decoding. Several turns
share one sequence for as long as each prompt starts with the previous prompt and answer. That fails
if the chat template drops the reasoning, or *thought*, of earlier answers. The next turn then
starts a new sequence.
"""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from eagle.conversations.schema import Conversation, Decoded
from eagle.conversations.script import Message, text_of
from eagle.text.chat import Chat
from eagle.text.prompt_images import PromptImage
from eagle.text.rendering import CONTENT
from eagle.text.token_prompt import TokenPrompt
from eagle.train.data.answer_texts import WrittenAnswer, without_whitespace, written_answer
from eagle.train.data.corpus import AnswerBeyondMaxLength
from eagle.train.data.masked_sequence import MaskedSequence
from eagle.train.data.preformatted import mask_preformatted
from eagle.train.data.stored_ids import ids_match_answer, split_off_eos


@dataclass(frozen=True)
class _Turn:
    """The tokens of one answer and of its prompt, as decoding would see them.

    The last turn may have only a `prompt`, as when a conversation ends with the user's message.
    Nothing in such a turn is trained.
    """

    prompt: TokenPrompt
    """The whole conversation before the answer, as the chat template renders it."""
    answer: list[int] = field(default_factory=list)
    closing: list[int] = field(default_factory=list)
    """The tokens that end the turn, which are not trained."""


class Masker:
    """Tokenizes conversations with a chat template, and marks the tokens of their answers."""

    needs_audit = True
    """Whether `audit_masks` should check this masker's sequences against what decoding reads."""

    def __init__(self, chat: Chat, max_length: int) -> None:
        self.chat = chat
        self.max_length = max_length
        self.omissions = Counter[str]()
        """Counts of what training cannot use. Each key is the phrase to print after its count."""
        self.unread_tokens = 0
        """The number of answer tokens left out of every sequence for lying past `max_length`."""

    def sequences(self, conversation: Conversation) -> list[MaskedSequence]:
        """Return the sequences that together train each answer of `conversation` once.

        A sequence may run past `max_length`, but it holds no answer that begins after that point.
        """
        # A row may have no messages, but one text to which a chat template has been applied.
        has_messages = bool(conversation.stored)
        if not has_messages and isinstance(conversation.text, str):
            return [mask_preformatted(self.chat, conversation.text)]

        sequences: list[MaskedSequence] = []
        tokens: list[int] = []
        answered: list[bool] = []  # This mask covers `tokens` up to the end of the latest answer.
        images: tuple[PromptImage, ...] = ()
        for turn in self._turns(conversation):
            continues_sequence = turn.prompt[: len(answered)] == tokens[: len(answered)]
            if not continues_sequence:
                sequences.append(_with_full_mask(tokens, answered, images))
                answered = []
            answered += [False] * (len(turn.prompt) - len(answered))
            answered += [True] * len(turn.answer)
            tokens = turn.prompt.tokens + turn.answer + turn.closing
            images = turn.prompt.images
        sequences.append(_with_full_mask(tokens, answered, images))

        with_answers = [sequence for sequence in sequences if any(sequence.answered)]
        # If there is no answer at all, one sequence is kept, so that the caller reports the row.
        return with_answers if with_answers else sequences[:1]

    def _turns(self, conversation: Conversation) -> Iterator[_Turn]:
        """Yield a turn for each answer, and one more for any messages after the last answer."""
        chat = self.chat
        messages = conversation.messages
        variables = conversation.variables
        tools = variables.get("tools", ())
        positions = assistant_positions(messages)
        # A row that `eagle distill` wrote also stores the token ids of its answers.
        stored_ids_at = dict(zip(positions, conversation.decoded, strict=False))

        for number, position in enumerate(positions):
            prompt_text = self._clipped(chat.template.prompt(messages[:position], variables))
            prompt = chat.prompt_in(prompt_text, messages[:position])
            if len(prompt) >= self.max_length:
                remaining_answers = [messages[index] for index in positions[number:]]
                self._note_answers_past_limit(remaining_answers, is_every_answer=number == 0)
                yield _Turn(prompt)
                return

            answer = messages[position]
            stored_ids = stored_ids_at.get(position)
            if stored_ids and self._can_use_ids(stored_ids, answer, prompt_text, tools):
                answer_tokens, eos = split_off_eos(stored_ids)
                yield _Turn(prompt, answer_tokens, eos)
            elif _is_nonempty_answer(answer):
                written = written_answer(chat, messages[: position + 1], variables, prompt_text)
                self._note_omissions(answer, written.text, tools, prompt_text)
                yield self._tokenize_turn(prompt_text, prompt, written)

        if not _is_nonempty_answer(messages[-1]):
            text = self._clipped(chat.template.render(messages, variables))
            yield _Turn(chat.prompt_in(text, messages))

    def _clipped(self, text: str) -> str:
        """Truncate a huge text at a point safely past `max_length` tokens, to save tokenizing."""
        return self.chat.clipped(text, self.max_length)

    def _tokenize_turn(
        self, prompt_text: str, prompt: TokenPrompt, written: WrittenAnswer
    ) -> _Turn:
        """Tokenize an answer and the text that closes it. No token may span prompt and answer."""
        answer_text = self._clipped(written.text)
        self.unread_tokens += self.chat.count_tokens(written.text[len(answer_text) :])

        # Tokenized alone, the answer could gain a leading space. So it is tokenized behind a
        # prefix: its prompt, or else the placeholder `CONTENT`, or else nothing. A prefix is usable
        # if appending the answer does not change the prefix's tokens, which is always true of the
        # empty one.
        for prefix in (prompt_text, CONTENT, ""):
            prefix_tokens = prompt.tokens if prefix == prompt_text else self.chat.encode(prefix)
            tokens, starts = self.chat.encode_with_starts(prefix + answer_text + written.closing)
            if tokens[: len(prefix_tokens)] == prefix_tokens:
                break

        closing_offset = len(prefix) + len(answer_text)
        tokens_before_closing = sum(1 for start in starts if start < closing_offset)
        answer_start = len(prefix_tokens)
        answer_end = max(answer_start, tokens_before_closing)
        return _Turn(prompt, tokens[answer_start:answer_end], tokens[answer_end:])

    def _can_use_ids(
        self,
        stored_ids: Decoded,
        answer: Message,
        prompt_text: str = "",
        tools: Sequence[Message] = (),
    ) -> bool:
        """Say whether an answer's stored ids still match its text. If not, add to `omissions`."""
        if ids_match_answer(self.chat, stored_ids, answer, prompt_text, tools):
            return True
        self.omissions["answers differ from their decoded ids, so their text is used"] += 1
        return False

    def _note_answers_past_limit(
        self, answers: Sequence[Message], *, is_every_answer: bool
    ) -> None:
        """Count answers that begin after `max_length`, or raise if that leaves nothing to train."""
        num_tokens = sum(self.chat.count_tokens(_all_text_of(answer)) for answer in answers)
        if is_every_answer:
            raise AnswerBeyondMaxLength(self.max_length, num_tokens)
        self.unread_tokens += num_tokens
        self.omissions["conversations have answers that start after --max-length"] += 1

    def _note_omissions(
        self, answer: Message, written_text: str, tools: Sequence[Message], prompt_text: str
    ) -> None:
        """Count in `omissions` each part of a stored turn that the chat template leaves out."""
        called_names = [call["function"]["name"] for call in answer.get("tool_calls", ())]
        thought = without_whitespace(answer.get("reasoning_content", ""))
        content = without_whitespace(text_of(answer))
        written = without_whitespace(written_text)

        is_left_out = {
            "thought": thought not in written,
            "tool call": any(name not in written_text for name in called_names),
            "text beside a call": bool(called_names) and content not in written,
            "list of tools": any(_name_of(tool) not in prompt_text for tool in tools),
        }
        for part, is_missing in is_left_out.items():
            if is_missing:
                self.omissions[f"answers have a {part} that the chat template leaves out"] += 1


def assistant_positions(messages: Sequence[Message]) -> list[int]:
    """Return the index of each of the assistant's messages."""
    return [index for index, message in enumerate(messages) if message["role"] == "assistant"]


def _is_nonempty_answer(message: Message) -> bool:
    parts = (text_of(message), message.get("reasoning_content"), message.get("tool_calls"))
    return message["role"] == "assistant" and any(parts)


def _all_text_of(answer: Message) -> str:
    """Return an answer's thought, content and calls as one text, to estimate its length."""
    calls = json.dumps(answer["tool_calls"]) if answer.get("tool_calls") else ""
    return str(answer.get("reasoning_content", "")) + text_of(answer) + calls


def _name_of(tool: Message) -> str:
    """Return a tool's name, which is either inside its `function` or at its top level."""
    function = tool["function"] if tool.get("function") else tool
    return str(function.get("name", ""))


def _with_full_mask(
    tokens: list[int], answered: list[bool], images: tuple[PromptImage, ...]
) -> MaskedSequence:
    """Return a `MaskedSequence`, with `answered` padded with False to the length of `tokens`."""
    full_mask = answered + [False] * (len(tokens) - len(answered))
    return MaskedSequence(tokens, full_mask, images=images)
