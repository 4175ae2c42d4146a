"""Token sequences with their masks. They are kept in a temporary file, not in memory."""

import copy
import hashlib
import os
import pickle
import tempfile
import weakref
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from eagle.core.noise import derive_seed
from eagle.errors import EagleError, require
from eagle.text.token_prompt import Inputs, TokenPrompt

MAX_HELD_OUT = 256


@dataclass(frozen=True)
class Sample:
    where: str  # Its file and line.
    tokens: Tensor  # [length]
    answered: Tensor  # [length] It marks the tokens that the assistant wrote.
    file: Path | None = None  # The file of its features, if the data came with features.
    index: int = 0  # Its position in the whole corpus.
    inputs: Inputs | None = None  # What the target reads beside the tokens.
    cut: int = 0  # The answers' tokens that --max-length took from it.

    @property
    def key(self) -> Tensor:
        """What decides its features: its tokens, after a negative hash of any source."""
        if self.inputs is None:
            return self.tokens
        own = derive_seed(*self.inputs.key)
        return torch.cat([torch.tensor([-1 - own]), self.tokens])

    def digest(self) -> str:
        return hashlib.sha256(self.key.numpy().tobytes()).hexdigest()

    def prompt(self, length: int) -> TokenPrompt:
        return TokenPrompt(self.tokens[:length].tolist(), self.inputs)


def make_sample(
    where: str, tokens: Tensor, answered: Tensor, max_length: int, file: Path | None = None
) -> Sample:
    require(answered[1:].any(), "it has no assistant's answer")  # Token 0 has no feature before it.
    cut = int(answered[max_length:].sum())
    if not answered[1:max_length].any():
        raise LateAnswer(max_length, cut)
    return Sample(where, tokens[:max_length], answered[:max_length], file, cut=cut)


class LateAnswer(EagleError):
    def __init__(self, max_length: int, cut: int) -> None:
        super().__init__(f"its first answer starts after {max_length} tokens; raise --max-length")
        self.cut = cut  # The tokens of all its answers.


class Corpus:
    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the corpus)
        weakref.finalize(self, self._file.close)
        self._whole: Corpus | None = None  # A subset holds the whole corpus, to keep its file open.
        # Each sample has its place in the file, and the hash and the number of its conversation.
        self._offsets, self._keys, self._numbers = array("q"), array("Q"), array("q")
        self._lengths = array("q")
        self._members: np.ndarray | range = range(0)
        self._digest = hashlib.sha256()

    def append(self, *samples: Sample) -> None:
        """Add the sequences of one conversation, which a split keeps together."""
        key, number = int(samples[0].digest()[:16], 16), len(self._offsets)
        for sample in samples:
            tokens, answered = sample.tokens.int().numpy(), sample.answered.numpy()
            self._offsets.append(self._file.seek(0, os.SEEK_END))
            self._keys.append(key)
            self._numbers.append(number)
            self._lengths.append(len(tokens))
            self._digest.update(tokens.tobytes() + answered.tobytes())
            self._digest.update(sample.digest().encode() if sample.inputs else b"")
            pickle.dump((sample.where, tokens, answered, sample.file, sample.inputs), self._file)
        self._members = range(len(self._offsets))

    @property
    def conversations(self) -> int:
        return len(np.unique(np.array(self._numbers)[self._members]))

    @property
    def lengths(self) -> np.ndarray:
        return np.array(self._lengths)[self._members]

    def __len__(self) -> int:
        return len(self._members)

    def __getitem__(self, place: int) -> Sample:
        index = int(self._members[place])
        self._file.seek(self._offsets[index])
        # This process wrote the file, so it is safe to unpickle.
        where, tokens, answered, file, source = pickle.load(self._file)
        return Sample(
            where, torch.tensor(tokens).long(), torch.tensor(answered), file, index, source
        )

    def __iter__(self) -> Iterator[Sample]:
        return (self[place] for place in range(len(self)))

    def digest(self) -> str:
        return self._digest.hexdigest()[:16]

    def spaced(self, count: int) -> list[Sample]:
        """Return at most `count` samples, spread evenly from the first to the last."""
        count = min(count, len(self))
        return [self[n * len(self) // count] for n in range(count)]

    def split(self, share: float, test_from: int | None = None) -> tuple[Self, Self]:
        """Return the training part and the held-out part.

        The held-out part is the samples from `test_from` on, or else a `share` chosen by a hash of
        each text. Neither the seed nor a duplicate can then move a text between the parts.
        """
        keys = np.array(self._keys)
        if test_from is None:
            distinct = np.unique(keys)
            count = min(max(int(len(distinct) * share), share > 0), len(distinct) - 1)
            held = np.isin(keys, distinct[: min(count, MAX_HELD_OUT)])
            return self._part(~held), self._part(held)
        held = np.arange(len(keys)) >= test_from
        return self._part(~np.isin(keys, keys[held])), self._part(held)

    def _part(self, chosen: np.ndarray) -> Self:
        part = copy.copy(self)
        part._whole, part._members = self, chosen.nonzero()[0]
        return part
