"""The formulas of docs/reference/metrics.md. Counts are added up first, and ratios are never
averaged.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from itertools import accumulate, zip_longest
from operator import attrgetter
from typing import Any, get_args

import numpy as np

from eagle.core.records import Ending, Generation
from eagle.evaluation.answers.schema import Turn
from eagle.evaluation.answers.turns import turn_of

# An amount is a number, or None if the file does not record it. In a bootstrap it is an array with
# a value for each resample.
Amount = Any
ENDINGS: tuple[str, ...] = get_args(Ending)
_NOTHING = 1e-100  # A smaller denominator, as in a damaged file, could overflow a ratio.


@dataclass(frozen=True, slots=True)
class Totals:
    """The counts and times of one turn, or the sums over many turns."""

    new_tokens: Amount
    wall_time: Amount
    rounds: Amount
    round_tokens: Amount  # All the new tokens except the prefill's.
    alpha: Sequence[Amount] = ()
    alpha_num: Sequence[Amount] = ()
    alpha_rounds: Amount = 0  # The rounds that the alpha counts cover.
    lengths: Sequence[Amount] | None = None  # How many rounds emitted 1, 2, ... tokens.
    endings: Sequence[Amount] | None = None  # How many rounds had each of ENDINGS.
    drafted: Amount = None
    passed: Amount = None
    most_tokens: Amount = None  # The tokens that accepting every level would give.
    log_probability: Amount = None  # The target's log-probability of the new tokens.
    prefill_time: Amount = None
    encoder_time: Amount = None  # It is a part of the prefill's time.
    draft_time: Amount = None
    verify_time: Amount = None
    experts: Amount = None  # The sum over the rounds of the distinct experts that a layer read.
    # These three are in plain steps. Only a replay that measured its costs has them.
    round_steps: Amount = None
    prefill_steps: Amount = None
    plain_steps: Amount = None  # What plain decoding would take for the same text.
    question_rates: Amount = 0.0  # The sum of each question's own tokens per second.
    questions: Amount = 0
    # These are a scorer's points, and the turns that it judged.
    earned: Amount = 0.0
    possible: Amount = 0.0
    scored_turns: Amount = 0
    cut_turns: Amount = 0  # The judged turns that a limit on tokens ended.
    learning_time: Amount = 0.0
    prompt_tokens: Amount = None
    reused_tokens: Amount = 0  # The prompt's tokens that were found in the cache.
    undrafted_rounds: Amount = 0  # The rounds in which no drafter proposed anything.

    @staticmethod
    def of(generation: Generation, levels: int) -> "Totals":
        return Totals.of_turn(turn_of(generation, levels), generation.wall_time, levels)

    @staticmethod
    def of_turn(turn: Turn, seconds: float | None, levels: int) -> "Totals":
        """`levels` is the depth of every tree, if the turn does not record each one's."""
        rounds, count = turn.rounds, len(turn.accept_lengths)
        endings = Counter[str](rounds.ended_by)
        sizes_and_endings = list(zip(rounds.nodes, rounds.ended_by or (), strict=False))
        return Totals(
            new_tokens=len(turn.token_ids),
            wall_time=seconds,
            rounds=count,
            round_tokens=sum(turn.accept_lengths),
            alpha=turn.alpha,
            alpha_num=turn.alpha_num,
            alpha_rounds=count,
            lengths=count_lengths(turn.accept_lengths),
            endings=None if rounds.ended_by is None else [endings[name] for name in ENDINGS],
            drafted=sum(rounds.nodes),
            passed=None if rounds.passed is None else sum(rounds.passed),
            most_tokens=count + sum(rounds.levels or [levels] * count),
            log_probability=turn.log_probability,
            prefill_time=turn.prefill_time,
            encoder_time=turn.encoder_time,
            learning_time=turn.learning_time or 0.0,
            draft_time=None if rounds.draft_time is None else sum(rounds.draft_time),
            verify_time=None if rounds.verify_time is None else sum(rounds.verify_time),
            experts=None if rounds.experts is None else sum(rounds.experts),
            prompt_tokens=turn.prompt_tokens,
            reused_tokens=turn.reused_tokens or 0,
            undrafted_rounds=sizes_and_endings.count((0, "tree_ended")),
        )

    @property
    def tau(self) -> Amount:
        return ratio(self.round_tokens, self.rounds)

    @property
    def accuracy(self) -> Amount:
        return ratio(self.earned, self.possible)

    def accuracies(self, base: "Totals | None") -> dict[str, Amount]:
        """Return the accuracy, and its difference from a baseline that was scored too."""
        if base is None or base.accuracy is None:
            return {"accuracy": self.accuracy}
        paired = {
            "base_accuracy": base.accuracy,
            "accuracy_difference": self.accuracy - base.accuracy,
        }
        return {"accuracy": self.accuracy, **paired}

    @property
    def n_alpha(self) -> list[Amount]:
        return [ratio(*counts) for counts in zip(self.alpha, self.alpha_num, strict=True)]

    @property
    def per_position_rate(self) -> list[Amount] | None:
        if self.alpha or self.drafted is not None:
            return [ratio(count, self.alpha_rounds) for count in self.alpha]
        if self.lengths is None:
            return None
        longer = list(accumulate(reversed(self.lengths[1:])))
        return [ratio(count, self.rounds) for count in reversed(longer)]

    @property
    def draft_acceptance_rate(self) -> Amount:
        return ratio(sum(self.alpha), self.drafted)

    @property
    def draft_acceptance_rate_v0(self) -> Amount:
        return ratio(self.passed, self.drafted)

    @property
    def system_efficiency(self) -> Amount:
        return ratio(self.round_tokens, self.most_tokens)

    @property
    def nodes_per_round(self) -> Amount:
        return ratio(self.drafted, self.rounds)

    @property
    def mean_log_probability(self) -> Amount:
        return ratio(self.log_probability, self.new_tokens)

    def drift(self, base: "Totals") -> Amount:
        """A positive drift means that the output is likelier than the target's own samples."""
        ours, theirs = self.mean_log_probability, base.mean_log_probability
        return None if ours is None or theirs is None else ours - theirs

    @property
    def prefilled_tokens(self) -> Amount:
        """The prompt's tokens that the target had to read."""
        return self.prompt_tokens - self.reused_tokens

    @property
    def cached_share(self) -> Amount:
        return ratio(self.reused_tokens, self.prompt_tokens)

    @property
    def tokens_per_second(self) -> Amount:
        return ratio(self.new_tokens, self.wall_time)

    @property
    def spec_bench_tokens_per_second(self) -> Amount:
        return ratio(self.question_rates, self.questions)

    @property
    def phase_times(self) -> dict[str, Amount] | None:
        """Return the seconds that the rounds spent in each phase."""
        if None in (self.wall_time, self.prefill_time, self.draft_time, self.verify_time):
            return None
        other = self.wall_time - self.prefill_time - self.draft_time - self.verify_time
        return {"draft": self.draft_time, "verify": self.verify_time, "other": max(other, 0.0)}

    def speedup(self, base: "Totals") -> Amount:
        return ratio(self.tokens_per_second, base.tokens_per_second)

    @property
    def predicted_speedup(self) -> Amount:
        if self.round_steps is None:
            return None
        return ratio(self.plain_steps, self.round_steps + self.prefill_steps)

    @property
    def predicted_break_even_tau(self) -> Amount:
        return ratio(self.round_steps, self.rounds)

    @property
    def decoding_tokens_per_second(self) -> Amount:
        """The speed without the time of the target's encoder. A drafter's encoder stays in."""
        if self.encoder_time is None or self.wall_time is None:
            return None
        return ratio(self.new_tokens, self.wall_time - self.encoder_time)

    @property
    def prompt_times(self) -> dict[str, Amount]:
        """Return the seconds before the first round, with any encoder's apart."""
        if self.encoder_time is None:
            return {"prefill": self.prefill_time}
        return {"encoder": self.encoder_time, "prefill": self.prefill_time - self.encoder_time}

    def spec_bench_speedup(self, base: "Totals") -> Amount:
        return ratio(self.spec_bench_tokens_per_second, base.spec_bench_tokens_per_second)

    def round_and_step_seconds(self, base: "Totals") -> tuple[Amount, Amount]:
        """Return the seconds of one round, and of one baseline token.

        The prefill is left out if both files time it.
        """
        times = self.wall_time, self.prefill_time, base.wall_time, base.prefill_time
        if any(each is None for each in times):
            return ratio(self.wall_time, self.rounds), ratio(base.wall_time, base.new_tokens)
        return (
            ratio(self.wall_time - self.prefill_time, self.rounds),
            ratio(base.wall_time - base.prefill_time, base.round_tokens),
        )

    def break_even_tau(self, base: "Totals") -> Amount:
        """Return a round's cost in baseline tokens. A tau above this gives a speedup."""
        return ratio(*self.round_and_step_seconds(base))

    def as_question(self, first_choice: "Totals") -> "Totals":
        """Add one question's rate. Spec-Bench averages the rates of the first choices."""
        rate = first_choice.tokens_per_second
        return replace(self, question_rates=rate or 0.0, questions=int(rate is not None))


FIELDS = tuple(each.name for each in fields(Totals))
PER_LEVEL = frozenset({"alpha", "alpha_num", "lengths", "endings"})


def pool(tallies: Iterable[Totals]) -> Totals:
    """Add up totals. A value that is None in any of them is None in the sum."""
    parts = list(tallies)
    if len(parts) == 1:
        return parts[0]
    sums: dict[str, Any] = {}
    for name in FIELDS:
        values = list(map(attrgetter(name), parts))
        if None in values:
            sums[name] = None
        elif name in PER_LEVEL:
            sums[name] = [sum(level) for level in zip_longest(*values, fillvalue=0)]
        else:
            sums[name] = sum(values)
    return Totals(**sums)


def count_lengths(accept_lengths: Sequence[int]) -> list[int]:
    counts = Counter(accept_lengths)
    return [counts[length] for length in range(1, max(counts, default=0) + 1)]


def shares(parts: dict[str, Amount]) -> dict[str, Amount]:
    whole = sum(parts.values())
    return {name: ratio(part, whole) for name, part in parts.items()}


def ratio(numerator: Amount, denominator: Amount) -> Amount:
    if numerator is None or denominator is None:
        return None
    if isinstance(denominator, np.ndarray):
        return numerator / np.where(denominator == 0, np.nan, denominator)
    return numerator / denominator if abs(denominator) > _NOTHING else None
