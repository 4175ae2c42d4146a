"""Estimate what one more level from a drafter would cost, and how many tokens it would add.

Both estimates come from the drafter's recent levels. The cost comes from their timings. The gain
comes from their *confidences*: the probability that the drafter gave the best child of a node.

A drafter whose gain is under its cost is not asked, so it is *paused*, and its estimates stop
changing. Later text may suit the drafter better, so after 8 rounds the drafter gets a *trial*: it
is asked to draft regardless of the estimates. Each trial doubles the next pause, and each accepted
draft shortens that pause.

A paused drafter does not read the text. Its first level after a pause must therefore *catch up* on
the tokens that it missed. That time is kept apart from the time of an ordinary level.
"""

import statistics
from collections import deque
from collections.abc import Sequence

from eagle.tree.auto.calibration import Calibration

# These are the shortest and the longest pause of a drafter, in rounds.
_MIN_PAUSE = 8
_MAX_PAUSE = 128
_PAUSE_REWARD = 4  # Each accepted draft shortens the drafter's next pause by this many rounds.

# A paused drafter is not tried again until catching up on the missed tokens would take at most this
# share of the time that the pause has lasted.
_MAX_CATCH_UP_SHARE = 0.02

# A level's time is trusted only after this many timings, because the first may include compiling.
_MIN_TIMINGS = 3
# The timings of later levels are dropped after this many rounds without such a level.
_LATER_TIMINGS_LIFETIME = 32

# The estimates rest on this many recent samples.
_MAX_TIMINGS = 9
_MAX_CATCH_UP_TIMINGS = 3
_MAX_CONFIDENCES = 32
# When a paused drafter is tried again, only this many of its old confidences are kept, so that new
# samples soon outweigh them.
_CONFIDENCES_KEPT_AT_TRIAL = 3


class DrafterEstimates:
    """One drafter's recent timings and confidences, and the state of its pause."""

    def __init__(self, drafter: str, calibration: Calibration) -> None:
        self._drafter = drafter
        self._calibration = calibration

        # A round's first level has its own timings, because the drafter also reads the previous
        # round's tokens then.
        self._first_level_seconds: deque[float] = deque(maxlen=_MAX_TIMINGS)
        self._later_level_seconds: deque[float] = deque(maxlen=_MAX_TIMINGS)
        self._catch_up_seconds_per_token: deque[float] = deque(maxlen=_MAX_CATCH_UP_TIMINGS)

        # A confidence is the probability that the drafter gave its best child at a node.
        self._confidences: deque[float] = deque(maxlen=_MAX_CONFIDENCES)
        self._confidences_before_round: tuple[float, ...] = ()
        # `net_gain` calibrates those confidences into these chances, at its first call in a round.
        self._recent_best_child_chances: list[float] | None = None

        self._rounds_since_asked = 0
        self._rounds_since_later_level = 0
        self._missed_tokens = 0
        self._pause = _MIN_PAUSE
        self._trial_began_last_round = False

    def start_round(self, context: int, step_seconds: float) -> bool:
        """Begin a round. Return whether the drafter must be asked, because it is new or on trial.

        `context` is the length of the longest row, and `step_seconds` the time of a plain step.
        """
        # The drafter has missed about one token in each round, but no more than the text holds.
        self._missed_tokens = min(self._rounds_since_asked, context)

        begins_trial = self._is_trial_due(step_seconds)
        if begins_trial:
            self._pause = min(2 * self._pause, _MAX_PAUSE)
            # A trial gives the drafter a fresh start, so its old hits and confidences count less.
            self._calibration.forget(self._drafter)
            while len(self._confidences) > _CONFIDENCES_KEPT_AT_TRIAL:
                self._confidences.popleft()
            _keep_only_shortest(self._first_level_seconds)

        # A drafter that is asked only for first levels gets no trial, so its later levels need a
        # separate chance to be timed again.
        self._rounds_since_later_level += 1
        if begins_trial or self._rounds_since_later_level == _LATER_TIMINGS_LIFETIME:
            _keep_only_shortest(self._later_level_seconds)

        # A trial lasts two rounds, because the first one's time goes mostly to catching up.
        is_on_trial = begins_trial or self._trial_began_last_round
        self._trial_began_last_round = begins_trial

        self._rounds_since_asked += 1
        self._confidences_before_round = tuple(self._confidences)
        self._recent_best_child_chances = None
        is_new = len(self._first_level_seconds) < _MIN_TIMINGS
        return is_new or is_on_trial

    def skip_round(self) -> None:
        """Count a round that considers no drafter. Call this in place of `start_round`."""
        self._rounds_since_asked += 1

    def level_seconds(self, *, is_first_level: bool) -> float:
        """Return the usual time of one level. It is 0 until enough levels have been timed."""
        timings = self._first_level_seconds if is_first_level else self._later_level_seconds
        if len(timings) < _MIN_TIMINGS:
            return 0.0
        return statistics.median_low(timings)

    def net_gain(self, open_chances: Sequence[float], node_cost: float) -> float:
        """Return the tokens that one more level should add, minus the cost of verifying it.

        Only the best child of each node is counted.

        `open_chances` has an entry for each node of the frontier. The entry is the chance that the
        node is accepted, and that none of the children proposed for it so far is. `node_cost` is
        the cost of verifying one node, in tokens.
        """
        if self._recent_best_child_chances is None:
            self._recent_best_child_chances = self._calibration.chances_as_only_drafter(
                self._drafter, self._confidences_before_round
            )
        if not self._recent_best_child_chances:
            # A drafter without a history gets the highest possible estimate, so that it is tried.
            return sum(open_chances)

        # The gain is averaged over the best children of the drafter's recent levels. A child that
        # is worth less than its cost would not be verified, so it adds 0.
        total_gain = 0.0
        for open_chance in open_chances:
            for child_chance in self._recent_best_child_chances:
                gain = open_chance * child_chance - node_cost
                if gain > 0:
                    total_gain += gain
        return total_gain / len(self._recent_best_child_chances)

    def record_level(
        self, confidence: float, seconds: float | None, *, is_first_level: bool
    ) -> None:
        """Learn from a level that was drafted. `seconds` is None if its time was not typical."""
        if seconds is not None:
            self._record_time(seconds, is_first_level=is_first_level)
        self._confidences.append(confidence)
        self._rounds_since_asked = 0

    def record_accepted_draft(self) -> None:
        """Shorten the drafter's next pause, because one of its drafts was accepted."""
        self._pause = max(_MIN_PAUSE, self._pause - _PAUSE_REWARD)

    def _is_trial_due(self, step_seconds: float) -> bool:
        """Return whether the pause is over, and has been long enough to pay for catching up."""
        if self._rounds_since_asked < self._pause:
            return False
        seconds_per_token = min(self._catch_up_seconds_per_token, default=0.0)
        catch_up_seconds = seconds_per_token * self._missed_tokens
        return catch_up_seconds <= _MAX_CATCH_UP_SHARE * self._rounds_since_asked * step_seconds

    def _record_time(self, seconds: float, *, is_first_level: bool) -> None:
        """Add a level's time to the timings of later levels, of first levels, or of catch-ups.

        After a short pause, a first level's time is not recorded. It includes some catching up, so
        it is not an ordinary time. But the missed tokens are too few to give a reliable time per
        token.
        """
        was_asked_last_round = self._rounds_since_asked <= 1
        if not is_first_level:
            self._later_level_seconds.append(seconds)
            self._rounds_since_later_level = 0
        elif was_asked_last_round:
            self._first_level_seconds.append(seconds)
        elif self._missed_tokens >= _MIN_PAUSE:  # About one token is missed in each paused round.
            catch_up_seconds = seconds - self.level_seconds(is_first_level=True)
            self._catch_up_seconds_per_token.append(catch_up_seconds / self._missed_tokens)


def _keep_only_shortest(timings: deque[float]) -> None:
    """Forget all timings but the shortest, because the machine may have been busy during them.

    Fewer than `_MIN_TIMINGS` are then left, which causes the drafter to be timed again.
    """
    shortest = sorted(timings)[:1]
    timings.clear()
    timings.extend(shortest)
