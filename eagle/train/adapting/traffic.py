"""Keep the recent answers and their features for --adapt, within a budget of tokens.

Each answer is first used to *test* the heads, that is, to compare a newly trained head with the
head in use. Until then the answer is *unseen*. Afterwards it is *seen*, and may be trained on.
"""

import threading
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from eagle.core.records import Generation
from eagle.text.prompt_images import text_positions
from eagle.train.data.corpus import Sample

MIN_UNSEEN_ANSWERS = 8  # A new version of the head is tested on at least this many answers.
_MAX_TEXT_TOKENS = 2048  # Only the end of a longer text is kept.
_MIN_ANSWER_TOKENS = 3  # A shorter answer is not kept.


class Example(NamedTuple):
    """One answer with its prompt, and the target's features of that text."""

    sample: Sample
    features: Tensor
    """The target's hidden states [length, width], in bfloat16 on the CPU."""


class Traffic:
    """The recent answers, in two queues that together hold at most `max_tokens`.

    An answer is `unseen` until it has been used to test the head. Only then does it move to `seen`
    and get trained on, so a test never uses training data. The oldest answers are dropped first.
    """

    def __init__(self, max_tokens: int, *, skips_images: bool = False) -> None:
        self._skips_images = skips_images
        self.unseen = deque[Example]()
        self.seen = deque[Example]()
        self._max_tokens = max_tokens
        self._max_unseen_tokens = max_tokens // 2
        # Comparing heads needs `MIN_UNSEEN_ANSWERS` answers that none has trained on. Texts are cut
        # so that this many always fit in `unseen`.
        self._max_text_tokens = min(_MAX_TEXT_TOKENS, self._max_unseen_tokens // MIN_UNSEEN_ANSWERS)
        self._num_added = 0
        self._lock = threading.Lock()  # The engine adds answers while another thread learns.

    def add(self, answer: Generation) -> None:
        """Queue a finished answer in `unseen`, where it waits until the heads are tested on it.

        An answer is dropped if it is too short, or if its features are not finite. Older answers
        are dropped as needed to stay within the budget of tokens.
        """
        example = self._example_of(answer)
        if example is None or not example.features.isfinite().all():
            return
        with self._lock:
            self._num_added += 1
            self.unseen.append(example)
            _drop_oldest(self.unseen, self._max_unseen_tokens)
            self._trim_seen()

    def take_unseen(self) -> list[Example]:
        """Remove and return the answers that no head has been tested or trained on."""
        with self._lock:
            examples = list(self.unseen)
            self.unseen.clear()
        return examples

    def mark_as_seen(self, examples: list[Example]) -> list[Example]:
        """Add `examples` to `seen`, once the heads have been compared on them.

        Return every answer in `seen`. All of those may be trained on.
        """
        with self._lock:
            self.seen += examples
            self._trim_seen()
            return list(self.seen)

    def _example_of(self, answer: Generation) -> Example | None:
        # The target never read the answer's last token, so `answer.context` ends before it.
        context = answer.context
        skipped_images = answer.request.images if self._skips_images else ()
        positions = text_positions(len(context), skipped_images)[-self._max_text_tokens :]
        tokens = [context[position] for position in positions]
        num_answer_tokens = len(answer.tokens) - 1
        if min(num_answer_tokens, len(tokens)) < _MIN_ANSWER_TOKENS:
            return None

        # The engine runs in inference mode, whose tensors autograd cannot use.
        with torch.inference_mode(False):
            features = answer.features[positions]
            features = features.to("cpu", torch.bfloat16, copy=True)
            is_answer_token = torch.arange(len(tokens)) >= len(tokens) - num_answer_tokens
            sample = Sample(
                location="an answer",
                tokens=torch.tensor(tokens),
                answered=is_answer_token,
                index=self._num_added,
            )
        return Example(sample, features)

    def _trim_seen(self) -> None:
        _drop_oldest(self.seen, self._max_tokens - _count_tokens(self.unseen))


def _count_tokens(examples: Iterable[Example]) -> int:
    return sum(len(example.features) for example in examples)


def _drop_oldest(examples: deque[Example], max_tokens: int) -> None:
    """Drop the oldest of `examples` until the others hold at most `max_tokens`."""
    excess_tokens = _count_tokens(examples) - max_tokens
    while excess_tokens > 0:
        excess_tokens -= len(examples.popleft().features)
