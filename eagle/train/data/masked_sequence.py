"""A token sequence with its loss mask, and how to make one from a text whose answers are known."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from eagle.text.chat import Chat
from eagle.text.prompt_images import PromptImage
from eagle.text.token_prompt import Inputs
from eagle.train.data.corpus import Sample


class MaskedSequence(NamedTuple):
    """The tokens of one or more turns, with a mask of the tokens that a head should learn."""

    tokens: list[int]
    answered: list[bool]
    """True at the tokens that the target wrote, except the EOS that closes an answer."""
    inputs: Inputs | None = None
    """What the target reads besides the tokens, such as a source text or audio, if anything."""
    images: tuple[PromptImage, ...] = ()

    def as_sample(self, location: str) -> Sample:
        tokens = torch.tensor(self.tokens)
        return Sample(
            location, tokens, torch.tensor(self.answered), inputs=self.inputs, images=self.images
        )


def mask_spans(chat: Chat, text: str, answer_spans: Sequence[tuple[int, int]]) -> MaskedSequence:
    """Tokenize `text`, and mark as answered each token that overlaps one of `answer_spans`.

    Each span is a range (start, end) of characters.
    """
    in_answer = bytearray(len(text))  # This has a 1 for each character of an answer.
    for start, end in answer_spans:
        in_answer[start:end] = b"\1" * (end - start)

    encoded = chat.tokenizer(
        text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
    )
    answered = [any(in_answer[start:end]) for start, end in encoded["offset_mapping"]]
    return MaskedSequence(encoded["input_ids"], answered)
