"""Read conversations as earlier formats did, to recognize the data of the runs that they began.

Format 1 rendered a whole conversation once, from the messages' roles and texts alone. Format 2 let
a message spell control tokens, and read recordings with libsndfile.
"""

import copy
from pathlib import Path
from typing import Any

from eagle.conversations.schema import Conversation
from eagle.conversations.script import Message
from eagle.errors import EagleError, import_extra, require
from eagle.models.hf.seq2seq.prompts import SpeechChat
from eagle.models.target import Target
from eagle.text.rendering import CONTENT
from eagle.train.data.masks import Masked, Masker, masked_spans
from eagle.train.data.source_masks import SourceMasker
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


def masker_of(version: int, target: Target, max_length: int) -> Masker:
    chat = copy.copy(target.chat.without_escapes)
    if isinstance(chat, SpeechChat):
        chat.read_audio = _audio_of_format_2
    usual = MaskerOfFormat1 if version == 1 else Masker
    return (SourceMasker if target.needs_inputs else usual)(chat, max_length)


def _audio_of_format_2(path: Path, rate: int, most_seconds: float) -> Any:
    soundfile, soxr = (import_extra(name, "audio") for name in ("soundfile", "soxr"))
    try:
        samples, own_rate = soundfile.read(path, dtype="float32", always_2d=True)
    except soundfile.SoundFileError:
        raise EagleError(f"{path} could not be read") from None
    require(0 < len(samples) <= most_seconds * own_rate, f"{path} was empty or too long")
    return soxr.resample(samples.mean(1), own_rate, rate)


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
