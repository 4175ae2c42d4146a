"""An image's place among a prompt's tokens.

A vision-language model reads an image as a run of *placeholder* tokens, whose embeddings come from
its vision encoder. Some models cut an image into tiles, and write a few ordinary tokens between the
tiles' placeholders. An image's *span* reaches from its first placeholder to its last.

Two images of one size have the same token ids. So whatever looks a text up by its ids must use
`cache_keys`, and nothing may cut a text inside a span.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from eagle.conversations.images import ImageSource

_KEY_DIGITS = 15  # This many hexadecimal digits of a digest fit in a signed 64-bit integer.


@dataclass(frozen=True)
class PromptImage:
    """One image of a prompt. It holds no pixels: they are read when the image is encoded."""

    source: ImageSource = field(compare=False, repr=False)
    digest: str
    """A hash of the image and of the processor's settings."""
    tokens: tuple[int, ...] = field(repr=False)
    """The ids of the span, as the model's processor writes them."""
    grid: tuple[int, ...] = ()
    """The numbers of frames, rows and columns of patches, if the model has three position axes."""
    start: int = 0
    """The position of the span's first token in the prompt."""

    @property
    def stop(self) -> int:
        """The position of the first token after the span."""
        return self.start + len(self.tokens)

    @property
    def placeholder(self) -> int:
        """The id of the placeholder token."""
        return self.tokens[0]

    def at(self, start: int) -> "PromptImage":
        return replace(self, start=start)


Images = Sequence[PromptImage]
"""The images of one text, in order."""


def cache_keys(tokens: list[int], images: Images) -> list[int]:
    """Return `tokens`, with a number that stands for the image at each position of its span."""
    if not images:
        return tokens
    keys = list(tokens)
    for image in images:
        key = -1 - int(image.digest[:_KEY_DIGITS], 16)  # No token's id is negative.
        keys[image.start : image.stop] = [key] * len(keys[image.start : image.stop])
    return keys


def image_across(position: int, images: Images) -> PromptImage | None:
    """Return the image whose span would be split if the text were cut before `position`."""
    return next((image for image in images if image.start < position < image.stop), None)


def count_image_tokens(images: Images) -> int:
    return sum(len(image.tokens) for image in images)


def text_positions(length: int, images: Images) -> list[int]:
    """Return the positions below `length` that lie outside every image's span."""
    positions: list[int] = []
    start = 0
    for image in images:
        positions += range(start, min(image.start, length))
        start = image.stop
    positions += range(start, length)
    return positions
