"""Read conversations as format 1 did, to recognize the data of the runs that it began.

Format 1 rendered a whole conversation once, from the messages' roles and texts alone.
"""

from eagle.conversations.schema import Conversation
from eagle.conversations.script import Message
from eagle.errors import require
from eagle.targets.template import CONTENT
from eagle.train.data.masks import Masked, Masker, masked_spans
from eagle.utils.sequences import common_prefix_length


def messages_of_format_1(conversation: Conversation) -> list[Message]:
    """The list is empty for a row that format 1 skipped."""
    messages = []
    for message in conversation.kept:
        if (content := message.content) is None:
            return []
        text = content if isinstance(content, str) else "".join(part["text"] for part in content)
        messages.append({"role": message.role, "content": text})
    return messages


class MaskerOfFormat1(Masker):
    def sequences(self, conversation: Conversation) -> list[Masked]:
        if not conversation.stored:
            return super().sequences(conversation)
        messages, render = messages_of_format_1(conversation), self.chat.template.as_given
        require(messages, "a message has no content")
        text, spans = render(messages), []
        for place, message in enumerate(messages):
            if message["role"] == "assistant":  # An answer is what changes when it is replaced.
                replaced = [*messages[:place], message | {"content": CONTENT}]
                other = render(replaced + messages[place + 1 :])
                start = common_prefix_length(text, other)
                shared_tail = common_prefix_length(text[start:][::-1], other[start:][::-1])
                spans.append((start, len(text) - shared_tail))
        return [masked_spans(self.chat, text, spans)]
