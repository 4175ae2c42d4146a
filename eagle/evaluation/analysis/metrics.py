"""The definition of every statistic, as a formula over counts and times.

A round drafts a tree and verifies it in one pass of the target. The prefill is not a round: it
emits the answer's first token. `Totals` holds the counts and times of some rounds, and its
properties are the statistics. The totals of many turns are added up with `pool` before any ratio is
taken, so a long answer weighs more than a short one. The one exception is Spec-Bench's speed, which
is a mean of the questions' speeds.

A plain step is the time that plain decoding takes for one token. A replay works out a method's
rounds from a finished answer, without decoding it again.

docs/reference/metrics.md works through an example of each formula.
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
# a value for each resample, so that the same formulas give the confidence intervals.
Amount = Any
ENDINGS: tuple[str, ...] = get_args(Ending)
# A denominator below this counts as zero. A damaged file could otherwise make a ratio overflow.
_MIN_DENOMINATOR = 1e-100


@dataclass(frozen=True, slots=True)
class Totals:
    """The counts and times of one turn, or their sums over many turns. Times are in seconds."""

    new_tokens: Amount
    """The tokens that were generated."""
    wall_time: Amount
    """The time of the prefills and the rounds together."""
    rounds: Amount
    """The number of rounds."""
    round_tokens: Amount
    """The tokens that rounds emitted. This omits each answer's first token, which the prefill
    emits."""

    alpha: Sequence[Amount] = ()
    """`alpha[n]` counts the rounds that accepted more than n drafted tokens."""
    alpha_num: Sequence[Amount] = ()
    """`alpha_num[n]` counts the rounds that tried a draft at level n + 1. Those are the rounds that
    accepted the first n levels and had a further draft to try."""
    alpha_rounds: Amount = 0
    """The number of rounds that `alpha` and `alpha_num` cover. It can be less than `rounds`,
    because upstream EAGLE records those counts only for a question's last turn."""
    lengths: Sequence[Amount] | None = None
    """`lengths[n]` counts the rounds that emitted n + 1 tokens."""
    endings: Sequence[Amount] | None = None
    """`endings[n]` counts the rounds that ended for the reason `ENDINGS[n]`."""
    drafted: Amount = None
    """The drafted nodes that the target verified."""
    passed: Amount = None
    """The drafted nodes that the target agreed with, including those below a rejected node."""
    max_round_tokens: Amount = None
    """The tokens that the rounds would have emitted if every level had been accepted."""
    undrafted_rounds: Amount = 0
    """The rounds in which no drafter proposed anything."""
    log_probability: Amount = None
    """The sum of the target's log-probabilities of the new tokens."""
    experts: Amount = None
    """For a mixture-of-experts target, the distinct experts that a layer used in a round, summed
    over the rounds."""

    prompt_tokens: Amount = None
    """The tokens of the prompts."""
    reused_tokens: Amount = 0
    """The prompts' tokens that were found in the cache, and so were not prefilled."""

    prefill_time: Amount = None
    """The time before the first round of each turn."""
    encoder_time: Amount = None
    """The part of `prefill_time` that the target's encoder took."""
    draft_time: Amount = None
    """The time that the rounds spent drafting."""
    verify_time: Amount = None
    """The time that the rounds spent in the target's forward pass."""
    learning_time: Amount = 0.0
    """The time that a drafter took to learn between answers. `wall_time` does not include it."""

    # A replay is not timed. If it has a cost model, it fills in the next three fields with
    # predicted costs instead. Their unit is the time of one step of plain decoding.
    round_steps: Amount = None
    """The predicted cost of the rounds."""
    prefill_steps: Amount = None
    """The predicted cost of the prefills."""
    plain_steps: Amount = None
    """The predicted cost of writing the same text with plain decoding, prefills included."""

    question_speed_sum: Amount = 0.0
    """The sum, over the questions, of each question's tokens per second."""
    timed_questions: Amount = 0
    """The number of questions in `question_speed_sum`."""

    points_earned: Amount = 0.0
    """The points that a scorer gave the answers."""
    points_possible: Amount = 0.0
    """The points that the scorer would have given to perfect answers."""
    scored_turns: Amount = 0
    """The turns that the scorer judged."""
    cut_turns: Amount = 0
    """The judged turns whose answer was cut off by a length limit."""

    @staticmethod
    def of(generation: Generation, levels: int) -> "Totals":
        """Return the totals of an engine's answer. `levels` is the maximum depth of its trees."""
        return Totals.of_turn(turn_of(generation, levels), generation.wall_time, levels)

    @staticmethod
    def of_turn(turn: Turn, wall_time: float | None, levels: int) -> "Totals":
        """Return the totals of a turn from an answer file.

        `levels` is taken as the depth of every tree, unless the turn records each tree's depth.
        """
        rounds = turn.rounds
        num_rounds = len(turn.accept_lengths)
        tree_depths = rounds.levels or [levels] * num_rounds

        endings = None
        undrafted_rounds = 0
        if rounds.ended_by is not None:
            ending_counts = Counter[str](rounds.ended_by)
            endings = [ending_counts[ending] for ending in ENDINGS]
            # A round in which no drafter proposed anything has 0 nodes and ends as "tree_ended".
            sizes_and_endings = list(zip(rounds.nodes, rounds.ended_by, strict=False))
            undrafted_rounds = sizes_and_endings.count((0, "tree_ended"))

        return Totals(
            new_tokens=len(turn.token_ids),
            wall_time=wall_time,
            rounds=num_rounds,
            round_tokens=sum(turn.accept_lengths),
            # At each level, `alpha` counts the accepted drafts and `alpha_num` counts the tried
            # drafts. Here those counts cover every round.
            alpha=turn.alpha,
            alpha_num=turn.alpha_num,
            alpha_rounds=num_rounds,
            lengths=count_lengths(turn.accept_lengths),
            endings=endings,
            drafted=sum(rounds.nodes),
            # A node has "passed" if the target agrees with it, even below a rejected node.
            passed=_sum_if_recorded(rounds.passed),
            # A round emits at most one draft for each level, plus one token from the target.
            max_round_tokens=sum(tree_depths) + num_rounds,
            undrafted_rounds=undrafted_rounds,
            log_probability=turn.log_probability,
            experts=_sum_if_recorded(rounds.experts),
            prompt_tokens=turn.prompt_tokens,
            reused_tokens=turn.reused_tokens or 0,
            prefill_time=turn.prefill_time,
            encoder_time=turn.encoder_time,
            draft_time=_sum_if_recorded(rounds.draft_time),
            verify_time=_sum_if_recorded(rounds.verify_time),
            learning_time=turn.learning_time or 0.0,
        )

    def with_question_speed(self, first_choice: "Totals") -> "Totals":
        """Return one question's totals, with the fields for Spec-Bench's mean speed filled in.

        If a question was answered several times, Spec-Bench takes its speed from the first answer
        alone. `first_choice` holds the totals of that answer.
        """
        speed = first_choice.tokens_per_second
        if speed is None:
            return replace(self, question_speed_sum=0.0, timed_questions=0)
        return replace(self, question_speed_sum=speed, timed_questions=1)

    @property
    def tau(self) -> Amount:
        """The mean number of tokens that a round emits, including the target's own token.

        tau = round_tokens / rounds

        Plain decoding has a tau of 1.
        """
        return ratio(self.round_tokens, self.rounds)

    @property
    def n_alpha(self) -> list[Amount]:
        """For each n, how often a draft is accepted after n drafts have been accepted before it.

        n_alpha[n] = alpha[n] / alpha_num[n]

        At each level, `alpha` counts the accepted drafts and `alpha_num` counts the tried drafts.

        On a chain this is the n-alpha of the EAGLE papers. On a tree it is higher, because any of
        a node's children may match.
        """
        counts = zip(self.alpha, self.alpha_num, strict=True)
        return [ratio(accepted, offered) for accepted, offered in counts]

    @property
    def per_position_rate(self) -> list[Amount] | None:
        """For each n, the share of all rounds that accept more than n drafts, as vLLM reports it.

        per_position_rate[n] = alpha[n] / alpha_rounds

        `alpha[n]` counts the rounds that accepted more than n drafts, out of `alpha_rounds` rounds.
        """
        # This project's files always record `alpha`, although it is empty for plain decoding. No
        # other program's file has a `drafted` count.
        records_alpha = self.alpha or self.drafted is not None
        if records_alpha:
            return [ratio(accepted, self.alpha_rounds) for accepted in self.alpha]
        if self.lengths is None:
            return None

        # Spec-Bench's files lack `alpha`, but it follows from `lengths`. `lengths[i]` counts the
        # rounds that accepted exactly i drafts, so alpha[n] is the sum of `lengths[n + 1 :]`.
        deepest_first = list(accumulate(reversed(self.lengths[1:])))
        return [ratio(accepted, self.rounds) for accepted in reversed(deepest_first)]

    @property
    def draft_acceptance_rate(self) -> Amount:
        """The share of the drafted nodes that are accepted, as vLLM V1 defines it.

        draft_acceptance_rate = sum(alpha) / drafted

        `alpha` holds the number of accepted drafts at each level.
        """
        return ratio(sum(self.alpha), self.drafted)

    @property
    def draft_acceptance_rate_v0(self) -> Amount:
        """The share of the drafted nodes that the target agrees with, as vLLM V0 defines it.

        draft_acceptance_rate_v0 = passed / drafted

        Unlike V1's rate, this one also counts the nodes that come after a rejection.
        """
        return ratio(self.passed, self.drafted)

    @property
    def system_efficiency(self) -> Amount:
        """The tokens emitted, as a share of what a perfect drafter would give, as in vLLM V0.

        system_efficiency = round_tokens / max_round_tokens

        For a tree of fixed depth, this equals tau / (levels + 1).
        """
        return ratio(self.round_tokens, self.max_round_tokens)

    @property
    def nodes_per_round(self) -> Amount:
        """The mean number of drafted nodes that a round verifies: drafted / rounds."""
        return ratio(self.drafted, self.rounds)

    @property
    def accuracy(self) -> Amount:
        """The task accuracy: points_earned / points_possible."""
        return ratio(self.points_earned, self.points_possible)

    @property
    def mean_log_probability(self) -> Amount:
        """The target's mean log-probability of a new token: log_probability / new_tokens."""
        return ratio(self.log_probability, self.new_tokens)

    def drift(self, base: "Totals") -> Amount:
        """Return how much likelier the output is, under the target, than the baseline's output.

        drift = mean_log_probability - the baseline's mean_log_probability

        A positive drift means that the output is more predictable than the target's own samples.
        """
        return subtract(self.mean_log_probability, base.mean_log_probability)

    @property
    def tokens_per_second(self) -> Amount:
        """The speed, with the prefills included: new_tokens / wall_time."""
        return ratio(self.new_tokens, self.wall_time)

    @property
    def spec_bench_tokens_per_second(self) -> Amount:
        """The mean of the questions' speeds, in which every question weighs the same.

        spec_bench_tokens_per_second = question_speed_sum / timed_questions
        """
        return ratio(self.question_speed_sum, self.timed_questions)

    @property
    def decoding_tokens_per_second(self) -> Amount:
        """The speed without the time of the target's encoder. A drafter's encoder still counts.

        decoding_tokens_per_second = new_tokens / (wall_time - encoder_time)
        """
        return ratio(self.new_tokens, subtract(self.wall_time, self.encoder_time))

    def speedup(self, base: "Totals") -> Amount:
        """Return the speedup over a baseline: tokens_per_second / the baseline's."""
        return ratio(self.tokens_per_second, base.tokens_per_second)

    def spec_bench_speedup(self, base: "Totals") -> Amount:
        """Return Spec-Bench's speedup: spec_bench_tokens_per_second / the baseline's."""
        return ratio(self.spec_bench_tokens_per_second, base.spec_bench_tokens_per_second)

    def break_even_tau(self, base: "Totals") -> Amount:
        """Return the tau at which this run would be exactly as fast as the baseline.

        break_even_tau = the time of a round / the baseline's time for a token

        This is also the cost of a round in plain steps. A tau above it gives a speedup.
        """
        round_seconds, step_seconds = self.round_and_step_seconds(base)
        return ratio(round_seconds, step_seconds)

    def round_and_step_seconds(self, base: "Totals") -> tuple[Amount, Amount]:
        """Return the mean time of one of this run's rounds, and of one of the baseline's tokens.

        If both files record their prefill times, both results leave out the prefills. Otherwise
        both results include the prefills.
        """
        decoding_time = subtract(self.wall_time, self.prefill_time)
        base_decoding_time = subtract(base.wall_time, base.prefill_time)
        if decoding_time is None or base_decoding_time is None:
            return ratio(self.wall_time, self.rounds), ratio(base.wall_time, base.new_tokens)
        return ratio(decoding_time, self.rounds), ratio(base_decoding_time, base.round_tokens)

    @property
    def predicted_speedup(self) -> Amount:
        """The speedup that a cost model predicts for a replay.

        predicted_speedup = plain_steps / (round_steps + prefill_steps)
        """
        if self.round_steps is None:
            return None
        return ratio(self.plain_steps, self.round_steps + self.prefill_steps)

    @property
    def predicted_break_even_tau(self) -> Amount:
        """The tau at which a replayed method is predicted to be as fast as plain decoding.

        It equals the predicted cost of one round in plain steps: round_steps / rounds.
        """
        return ratio(self.round_steps, self.rounds)

    @property
    def prefilled_tokens(self) -> Amount:
        """The prompts' tokens that the target had to compute: prompt_tokens - reused_tokens."""
        return self.prompt_tokens - self.reused_tokens

    @property
    def cached_share(self) -> Amount:
        """The share of the prompts that was found in the cache: reused_tokens / prompt_tokens."""
        return ratio(self.reused_tokens, self.prompt_tokens)

    @property
    def prompt_times(self) -> dict[str, Amount]:
        """The time before the first round, with the encoder's time as a separate entry."""
        if self.encoder_time is None:
            return {"prefill": self.prefill_time}
        return {"encoder": self.encoder_time, "prefill": self.prefill_time - self.encoder_time}

    @property
    def phase_times(self) -> dict[str, Amount] | None:
        """The rounds' time, split into `draft`, `verify` and `other`, if the file times them.

        `other` is what remains of the wall time. Most of it is sampling and committing.
        """
        if None in (self.wall_time, self.prefill_time, self.draft_time, self.verify_time):
            return None
        other = self.wall_time - self.prefill_time - self.draft_time - self.verify_time
        return {"draft": self.draft_time, "verify": self.verify_time, "other": max(other, 0.0)}


FIELDS = tuple(field.name for field in fields(Totals))
# These fields of `Totals` hold a list of counts. All the others hold a single amount.
LIST_FIELDS = frozenset({"alpha", "alpha_num", "lengths", "endings"})


def pool(totals: Iterable[Totals]) -> Totals:
    """Add up totals field by field. A field that is None in any of them is None in the sum."""
    parts = list(totals)
    if len(parts) == 1:
        return parts[0]

    sums: dict[str, Any] = {}
    for name in FIELDS:
        values = list(map(attrgetter(name), parts))
        if None in values:
            sums[name] = None
        elif name in LIST_FIELDS:
            sums[name] = [sum(counts) for counts in zip_longest(*values, fillvalue=0)]
        else:
            sums[name] = sum(values)
    return Totals(**sums)


def count_lengths(accept_lengths: Sequence[int]) -> list[int]:
    """Return how many rounds emitted 1 token, 2 tokens and so on, up to the longest round."""
    counts = Counter(accept_lengths)
    longest = max(counts, default=0)
    return [counts[length] for length in range(1, longest + 1)]


def shares(parts: dict[str, Amount]) -> dict[str, Amount]:
    """Return each part as a fraction of the sum of all the parts."""
    total = sum(parts.values())
    return {name: ratio(part, total) for name, part in parts.items()}


def ratio(numerator: Amount, denominator: Amount) -> Amount:
    """Divide two amounts. The result is None if either is unknown or the denominator is zero.

    In a bootstrap's arrays, a resample whose denominator is zero gives NaN.
    """
    if numerator is None or denominator is None:
        return None
    if isinstance(denominator, np.ndarray):
        return numerator / np.where(denominator == 0, np.nan, denominator)
    return numerator / denominator if abs(denominator) > _MIN_DENOMINATOR else None


def subtract(first: Amount, second: Amount) -> Amount:
    """Return `first - second`, or None if either amount is unknown."""
    if first is None or second is None:
        return None
    return first - second


def _sum_if_recorded(values: Sequence[float] | None) -> Amount:
    return None if values is None else sum(values)
