"""Every formula, once (docs/metrics.md). Counts are pooled; ratios are never averaged."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from eagle.core._records import Generation


@dataclass(frozen=True)
class Tally:
    """The counts of a turn, or of many. None is what a foreign file does not tell."""

    new_tokens: int
    wall_time: float
    rounds: int
    round_tokens: int  # emitted by rounds: all but the prefill's
    alpha: Sequence[int] = ()
    alpha_num: Sequence[int] = ()
    prefill_time: float | None = None

    @staticmethod
    def of(generation: Generation, levels: int) -> "Tally":
        rounds = generation.rounds
        return Tally(
            new_tokens=len(generation.tokens),
            wall_time=generation.wall_time,
            rounds=len(rounds),
            round_tokens=sum(each.accept_length for each in rounds),
            alpha=count_per_level([each.accepted for each in rounds], levels),
            alpha_num=count_per_level([each.offered for each in rounds], levels),
            prefill_time=generation.prefill_time,
        )

    @property
    def tau(self) -> float | None:
        return ratio(self.round_tokens, self.rounds)

    @property
    def n_alpha(self) -> list[float | None]:
        return [ratio(*counts) for counts in zip(self.alpha, self.alpha_num, strict=True)]

    @property
    def tokens_per_second(self) -> float | None:
        return ratio(self.new_tokens, self.wall_time)

    def speedup(self, base: "Tally") -> float | None:
        return ratio(self.tokens_per_second, base.tokens_per_second)

    def break_even_tau(self, base: "Tally") -> float | None:
        """What a round costs, in the baseline's time per token. Speculation pays above it."""
        own, theirs = self.wall_time, base.wall_time
        if self.prefill_time is not None and base.prefill_time is not None:
            own, theirs = own - self.prefill_time, theirs - base.prefill_time
            return ratio(ratio(own, self.rounds), ratio(theirs, base.round_tokens))
        return ratio(ratio(own, self.rounds), ratio(theirs, base.new_tokens))


def pool(tallies: Iterable[Tally]) -> Tally:
    parts = list(tallies)
    prefills = [part.prefill_time for part in parts if part.prefill_time is not None]
    return Tally(
        new_tokens=sum(part.new_tokens for part in parts),
        wall_time=sum(part.wall_time for part in parts),
        rounds=sum(part.rounds for part in parts),
        round_tokens=sum(part.round_tokens for part in parts),
        alpha=_add_levels(part.alpha for part in parts),
        alpha_num=_add_levels(part.alpha_num for part in parts),
        prefill_time=sum(prefills) if len(prefills) == len(parts) else None,
    )


def count_per_level(depths: Sequence[int], levels: int) -> list[int]:
    """For each level n, the rounds whose depth is over n."""
    return [sum(depth > level for depth in depths) for level in range(levels)]


def ratio(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator is not None and denominator else None


def _add_levels(counts: Iterable[Sequence[int]]) -> list[int]:
    return [sum(level) for level in zip_longest(*counts, fillvalue=0)]
