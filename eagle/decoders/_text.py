"""An answer's text, whole or as it grows."""

from collections.abc import Sequence

from eagle.core._records import Generation
from eagle.decoders._chat import Chat


def answer_text(chat: Chat, generation: Generation, stop_strings: Sequence[str]) -> str:
    """The text that is certain so far, without the closing EOS or stop string.

    While the answer grows, each result starts with the one before: half a character, or what may
    turn into a stop string, is held back.
    """
    tokens = generation.tokens[:-1] if generation.stop_reason == "eos" else generation.tokens
    text = chat.decode(tokens)
    ends = [text.find(string) for string in stop_strings if string in text]
    if generation.stop_reason is None:
        text = text.rstrip("\ufffd")
        ends += [
            len(text) - length
            for string in stop_strings
            for length in range(1, len(string))
            if text.endswith(string[:length])
        ]
    return text[: min(ends, default=None)]
