"""Format statistics as text. A value that an answer file does not record is written as a dash."""

from collections.abc import Sequence

UNKNOWN = "-"
# With fewer questions than this, a bootstrapped confidence interval is misleadingly narrow.
FEW_QUESTIONS = 10
METRIC_NAMES = {
    "tau": "tau",
    "speedup": "speedup",
    "predicted_speedup": "predicted speedup",
    "tokens_per_second": "tokens/s",
    "first_turn_tokens_per_second": "first turns' tokens/s",
}
_MIN_SHOWN_LEVELS = 8


def number(value: float | None, digits: int = 2, unit: str = "") -> str:
    return UNKNOWN if value is None else f"{value:.{digits}f}{unit}"


def percent(share: float | None) -> str:
    return UNKNOWN if share is None else f"{share:.0%}"


def format_with_interval(
    value: float | None, interval: Sequence[float] | None, digits: int = 2
) -> str:
    """Format a statistic with its confidence interval, as in `2.51 [2.40, 2.63]`."""
    if value is None or not interval:
        return number(value, digits)
    low, high = interval
    return f"{number(value, digits)} [{low:.2f}, {high:.2f}]"


def rates(n_alpha: Sequence[float | None] | None) -> str:
    """Format the acceptance rate of each level on one line, as in `0.75 0.67 0.50`."""
    if not n_alpha:
        return UNKNOWN
    return " ".join(number(rate) for rate in n_alpha[: num_shown_levels(n_alpha)])


def num_shown_levels(n_alpha: Sequence[float | None]) -> int:
    """Return how many levels of n-alpha to show.

    A run whose depth varies may allow many deep levels that it never drafts, and those have no
    rate. So the count ends at the deepest level that has a rate, but is at least
    `_MIN_SHOWN_LEVELS`. If no level has a rate, the count is 1.
    """
    levels_with_rates = [level for level, rate in enumerate(n_alpha, start=1) if rate is not None]
    if not levels_with_rates:
        return 1
    return max(_MIN_SHOWN_LEVELS, levels_with_rates[-1])


def in_words(key: str) -> str:
    """Write a key such as `tokens_per_second` with spaces."""
    return key.replace("_", " ")
