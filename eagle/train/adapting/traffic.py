"""The recent answers and their features, within a number of tokens."""

import threading
from collections import deque
from typing import NamedTuple

import torch
from torch import Tensor

from eagle.core.records import Generation
from eagle.train.data.corpus import Sample

_LONGEST = 2048  # Only the end of a longer text is kept.
FRESH_ANSWERS = 8  # An update is judged on at least this many answers.


class Example(NamedTuple):
    sample: Sample
    features: Tensor  # [length, width] in bfloat16, on the CPU.


class Traffic:
    """An answer is fresh until it has judged an update. Only then is it trained on."""

    def __init__(self, most_tokens: int) -> None:
        self._most, self._count = most_tokens, 0
        self.fresh, self.seen = deque[Example](), deque[Example]()
        self._lock = threading.Lock()  # The engine adds answers while another thread learns.

    def add(self, answer: Generation) -> None:
        longest = min(_LONGEST, self._most // (2 * FRESH_ANSWERS))
        text, written = answer.context[-longest:], len(answer.tokens) - 1
        if min(written, len(text)) < 3:
            return
        with torch.inference_mode(False):
            features = answer.features[: len(answer.context)][-len(text) :]
            features = features.to("cpu", torch.bfloat16, copy=True)
            answered = torch.arange(len(text)) >= len(text) - written
            sample = Sample("an answer", torch.tensor(text), answered, index=self._count)
        if features.isfinite().all():
            with self._lock:
                self._count += 1
                self.fresh.append(Example(sample, features))
                _trim(self.fresh, self._most // 2)
                _trim(self.seen, self._most - _tokens(self.fresh))

    def take_fresh(self) -> list[Example]:
        with self._lock:
            taken, self.fresh = list(self.fresh), deque()
        return taken

    def keep(self, examples: list[Example]) -> list[Example]:
        """Add examples that have been judged on. Return all that may be trained on."""
        with self._lock:
            self.seen += examples
            _trim(self.seen, self._most - _tokens(self.fresh))
            return list(self.seen)


def _tokens(examples: deque[Example]) -> int:
    return sum(len(each.features) for each in examples)


def _trim(examples: deque[Example], most: int) -> None:
    excess = _tokens(examples) - most
    while excess > 0:
        excess -= len(examples.popleft().features)
