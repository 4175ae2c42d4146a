"""The adaptive schedule of transformers, which fits the confidence threshold to each answer.

The test "draft probability >= threshold" is a classifier that predicts whether a draft will be
accepted, and every round gives labelled samples for it. After each round, the threshold moves to
the point of the ROC curve that minimizes

    false positive rate + 3 * false negative rate

A false positive wastes some drafting. A false negative ends a path that would have been accepted.
"""

from collections import deque
from collections.abc import Collection
from itertools import groupby

from eagle.tree.schedules.base import Outcome, Schedule

WINDOW = 256  # Only this many samples are kept, so a round's cost does not grow with the answer.
_MIN_SAMPLES = 6  # The initial threshold stays until there are this many samples.
_FALSE_NEGATIVE_WEIGHT = 3

Sample = tuple[float, bool]  # A sample is a draft's probability, and whether it was accepted.


class AdaptiveSchedule(Schedule):
    """A schedule whose confidence threshold is refitted to the answer's recent drafts."""

    def __init__(self, max_levels: int, confidence_threshold: float) -> None:
        self.levels = max_levels
        self.threshold = confidence_threshold
        self._samples: deque[Sample] = deque(maxlen=WINDOW)

    def observe(self, outcome: Outcome) -> None:
        for probability in outcome.accepted:
            self._samples.append((probability, True))
        if outcome.rejected is not None:
            self._samples.append((outcome.rejected, False))

        labels = {was_accepted for _, was_accepted in self._samples}
        if len(self._samples) >= _MIN_SAMPLES and labels == {True, False}:
            self.threshold = roc_threshold(self._samples)


def roc_threshold(samples: Collection[Sample]) -> float:
    """Return the threshold that minimizes false positive rate + 3 * false negative rate.

    Of several such thresholds, the highest is returned. The samples must include both an accepted
    and a rejected draft.
    """
    num_accepted = sum(1 for _, was_accepted in samples if was_accepted)
    num_rejected = len(samples) - num_accepted

    # Try each sample's probability as the threshold, from the highest down. The counts start as
    # they would be for a threshold above every sample.
    false_positives = 0
    false_negatives = num_accepted
    cost_by_threshold = {}
    likeliest_first = sorted(samples, reverse=True)
    for threshold, tied_samples in groupby(likeliest_first, key=lambda sample: sample[0]):
        for _, was_accepted in tied_samples:
            if was_accepted:
                false_negatives -= 1
            else:
                false_positives += 1

        # Both rates are multiplied by num_accepted * num_rejected. That makes the cost an integer,
        # so that ties are exact.
        cost_by_threshold[threshold] = (
            false_positives * num_accepted + _FALSE_NEGATIVE_WEIGHT * false_negatives * num_rejected
        )

    return min(cost_by_threshold, key=lambda threshold: cost_by_threshold[threshold])
