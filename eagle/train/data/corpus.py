"""The tokenized training data, which is kept in a temporary file and not in memory."""

import copy
import hashlib
import os
import pickle
import tempfile
import weakref
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from eagle.core.noise import derive_seed
from eagle.errors import EagleError, require
from eagle.text.prompt_images import PromptImage, cache_keys, image_across, text_positions
from eagle.text.token_prompt import Inputs, TokenPrompt

MAX_HELD_OUT = 256  # At most this many conversations are held out for evaluation.


@dataclass(frozen=True)
class Sample:
    """One token sequence to train on. A conversation usually gives one, but may give several."""

    location: str
    """The file and line that the sample came from, for messages."""
    tokens: Tensor
    """The token ids: [length]."""
    answered: Tensor
    """True at the tokens that the assistant wrote: [length]."""
    feature_file: Path | None = None
    """The file that holds the sample's features, if the data came with features."""
    index: int = 0
    """The sample's position in the whole corpus, from which its random noise is seeded."""
    inputs: Inputs | None = None
    """What the target reads besides the tokens, such as a source text or audio, if anything."""
    cut_tokens: int = 0
    """The number of answer tokens that --max-length cut off."""
    images: tuple[PromptImage, ...] = ()
    """The images whose placeholders are among `tokens`."""

    @property
    def cache_key(self) -> Tensor:
        """The key to the sample's cached features: a hash of any `inputs`, and then `tokens`.

        A hash of each image stands in the place of that image's tokens.
        """
        if self.images:
            return torch.tensor(cache_keys(self.tokens.tolist(), self.images))
        if self.inputs is None:
            return self.tokens
        # The hash is made negative, so that it cannot be mistaken for a token.
        inputs_hash = -1 - derive_seed(*self.inputs.key)
        return torch.cat([torch.tensor([inputs_hash]), self.tokens])

    @property
    def first_answer_start(self) -> int:
        """The position of the first answer token.

        Position 0 is skipped, because there is no feature before it to draft from.
        """
        return 1 + int(self.answered[1:].nonzero()[0])

    def digest(self) -> str:
        return hashlib.sha256(self.cache_key.numpy().tobytes()).hexdigest()

    def prompt(self, length: int) -> TokenPrompt:
        """Return the first `length` tokens as a prompt, with any source text, audio or images."""
        start = self.truncated(length)
        return TokenPrompt(start.tokens.tolist(), self.inputs, start.images)

    def truncated(self, length: int) -> "Sample":
        """Return a copy that is cut to `length` tokens, or before an image that would be split."""
        if split_image := image_across(length, self.images):
            length = split_image.start
        images = tuple(image for image in self.images if image.stop <= length)
        return replace(
            self, tokens=self.tokens[:length], answered=self.answered[:length], images=images
        )

    def with_text_tokens(self, count: int) -> "Sample":
        """Return the start of the sample that has `count` tokens besides those of its images."""
        return self.truncated(self.text_positions[:count][-1] + 1)

    @property
    def text_positions(self) -> list[int]:
        """The positions that lie outside every image."""
        return text_positions(len(self.tokens), self.images)

    def without_images(self) -> "Sample":
        """Return the sample as a head reads it that skips images: only its `text_positions`."""
        if not self.images:
            return self
        kept = self.text_positions
        return replace(self, tokens=self.tokens[kept], answered=self.answered[kept], images=())


class AnswerBeyondMaxLength(EagleError):
    """No answer of a conversation begins within --max-length.

    `cut_tokens` is the number of answer tokens that are lost.
    """

    def __init__(self, max_length: int, cut_tokens: int) -> None:
        super().__init__(f"its first answer starts after {max_length} tokens; raise --max-length")
        self.cut_tokens = cut_tokens


def cut_to_length(sample: Sample, max_length: int) -> Sample:
    """Return the first `max_length` tokens of `sample`, or raise if they hold nothing to learn."""
    # The first token does not count, because there is no feature before it to draft from.
    require(sample.answered[1:].any(), "it has no assistant's answer")
    cut_tokens = int(sample.answered[max_length:].sum())
    if not sample.answered[1:max_length].any():
        raise AnswerBeyondMaxLength(max_length, cut_tokens)
    return replace(sample.truncated(max_length), cut_tokens=cut_tokens)


class Corpus:
    """A list of samples on disk. The parts that `split` returns are views of the same file."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (It stays open while the corpus lives.)
        weakref.finalize(self, self._file.close)
        self._digest = hashlib.sha256()
        self.has_images = False

        # Each of these arrays has an entry for every sample in the file.
        self._offsets = array("q")
        self._lengths = array("q")
        self._conversation_ids = array("q")
        self._conversation_hashes = array("Q")

        # `_members` lists which of the file's samples this corpus holds. A view from `split` holds
        # only some. Its `_owner` is the original corpus, which must stay alive to keep the file
        # open.
        self._members: np.ndarray | range = range(0)
        self._owner: Corpus | None = None

    def append(self, *samples: Sample) -> None:
        """Add the samples of one conversation, which `split` will keep together."""
        conversation_id = len(self._offsets)
        conversation_hash = int(samples[0].digest()[:16], 16)
        for sample in samples:
            self.has_images |= bool(sample.images)
            tokens = sample.tokens.int().numpy()
            answered = sample.answered.numpy()
            self._offsets.append(self._file.seek(0, os.SEEK_END))
            self._lengths.append(len(tokens))
            self._conversation_ids.append(conversation_id)
            self._conversation_hashes.append(conversation_hash)

            self._digest.update(tokens.tobytes() + answered.tobytes())
            # A source text, audio or an image must change the corpus's hash too. `sample.digest`
            # covers it.
            if sample.inputs or sample.images:
                self._digest.update(sample.digest().encode())
            record = (
                sample.location,
                tokens,
                answered,
                sample.feature_file,
                sample.inputs,
                sample.images,
            )
            pickle.dump(record, self._file)
        self._members = range(len(self._offsets))

    @property
    def num_conversations(self) -> int:
        return len(np.unique(np.array(self._conversation_ids)[self._members]))

    @property
    def lengths(self) -> np.ndarray:
        """The number of tokens in each sample."""
        return np.array(self._lengths)[self._members]

    def __len__(self) -> int:
        return len(self._members)

    def __getitem__(self, position: int) -> Sample:
        index = int(self._members[position])
        self._file.seek(self._offsets[index])
        # This process wrote the file, so it is safe to unpickle.
        location, tokens, answered, feature_file, inputs, images = pickle.load(self._file)
        return Sample(
            location=location,
            tokens=torch.tensor(tokens).long(),
            answered=torch.tensor(answered),
            feature_file=feature_file,
            index=index,
            inputs=inputs,
            images=images,
        )

    def __iter__(self) -> Iterator[Sample]:
        return (self[position] for position in range(len(self)))

    def digest(self) -> str:
        """Return a hash of every sample in the file, by which a resumed run knows its data."""
        return self._digest.hexdigest()[:16]

    def spaced(self, max_count: int) -> list[Sample]:
        """Return at most `max_count` samples, spread evenly over the corpus."""
        count = min(max_count, len(self))
        return [self[number * len(self) // count] for number in range(count)]

    def split(self, held_out_share: float, test_start: int | None = None) -> tuple[Self, Self]:
        """Return the training part and the held-out part, which share no conversation.

        If `test_start` is given, the samples from that position on are held out. Otherwise the
        conversations with the lowest hashes are. Choosing by hash makes the split independent of
        the seed, and puts duplicates in the same part.
        """
        hashes = np.array(self._conversation_hashes)
        if test_start is None:
            distinct_hashes = np.unique(hashes)  # They come sorted.
            count = _held_out_count(len(distinct_hashes), held_out_share)
            is_held_out = np.isin(hashes, distinct_hashes[:count])
        else:
            is_held_out = np.arange(len(hashes)) >= test_start
        # Comparing hashes also keeps duplicates of the held-out conversations out of training.
        is_for_training = ~np.isin(hashes, hashes[is_held_out])
        return self._view(is_for_training), self._view(is_held_out)

    def _view(self, is_member: np.ndarray) -> Self:
        view = copy.copy(self)
        view._owner = self
        view._members = is_member.nonzero()[0]
        return view


def _held_out_count(num_conversations: int, share: float) -> int:
    """Return how many conversations to hold out.

    Unless `share` is 0, that is at least one. It is never all of them, nor above `MAX_HELD_OUT`.
    """
    if share == 0:
        return 0
    count = max(1, int(num_conversations * share))
    return min(count, num_conversations - 1, MAX_HELD_OUT)
