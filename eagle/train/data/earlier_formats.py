"""Tokenize conversations as earlier releases did, so that their training runs can be resumed.

A checkpoint stores a digest of its tokenized data. To check that an old run's data is unchanged,
that data must be tokenized in the old way. Checkpoint format 1 rendered a whole conversation once,
from the messages' roles and texts alone. Formats 1 and 2 both let text such as <|im_end|> inside a
message become a control token.
"""

from eagle.conversations.image_parts import sources_in
from eagle.conversations.schema import Conversation
from eagle.conversations.script import Message
from eagle.errors import require
from eagle.models.target import Target
from eagle.text.rendering import CONTENT
from eagle.train.data.masked_sequence import MaskedSequence, mask_spans
from eagle.train.data.masks import Masker, assistant_positions
from eagle.train.data.per_answer_masks import PerAnswerMasker
from eagle.utils.sequences import common_prefix_length


def masker_of_format(version: int, target: Target, max_length: int) -> Masker:
    """Return the `Masker` of the first release that wrote checkpoint format `version`.

    A masker tokenizes a conversation, and marks the tokens that are trained on.
    """
    chat = target.chat_of_earlier_formats()
    # A target that also reads a source text or audio has the same masker in both formats.
    if target.needs_inputs:
        return PerAnswerMasker(target, chat, max_length)
    if version == 1:
        return MaskerOfFormat1(chat, max_length)
    return Masker(chat, max_length)


def messages_of_format_1(conversation: Conversation) -> list[Message]:
    """Return each message's role and text, or an empty list for a row that format 1 skipped."""
    messages = []
    # `conversation.kept` leaves out any answers that come before the user's first message.
    for message in conversation.kept:
        content = message.content
        if content is None or sources_in([{"content": content}]):
            return []
        text = content if isinstance(content, str) else "".join(part["text"] for part in content)
        messages.append({"role": message.role, "content": text})
    return messages


class MaskerOfFormat1(Masker):
    """Renders a whole conversation as one sequence, and then looks for the answers in it."""

    def sequences(self, conversation: Conversation) -> list[MaskedSequence]:
        has_messages = bool(conversation.stored)  # These are the messages as the row stores them.
        if not has_messages:
            return super().sequences(conversation)
        messages = messages_of_format_1(conversation)
        require(messages, "a message has no content")

        # Format 1 rendered the messages without converting or escaping them.
        text = self.chat.template.as_given(messages)
        spans = [
            self._span_of_answer(text, messages, position)
            for position in assistant_positions(messages)
        ]
        return [mask_spans(self.chat, text, spans)]

    def _span_of_answer(self, text: str, messages: list[Message], position: int) -> tuple[int, int]:
        """Return the range of `text` that holds the answer `messages[position]`.

        `text` is the rendering of `messages`. They are rendered again with the placeholder
        `CONTENT` in place of that answer, and the range is the part of `text` that changes.
        """
        changed_messages = list(messages)
        changed_messages[position] = messages[position] | {"content": CONTENT}
        changed_text = self.chat.template.as_given(changed_messages)

        start = common_prefix_length(text, changed_text)
        common_suffix_length = common_prefix_length(text[start:][::-1], changed_text[start:][::-1])
        return start, len(text) - common_suffix_length
