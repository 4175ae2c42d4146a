"""Compare texts and token lists."""

from collections.abc import Sequence


def common_prefix_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Return the number of leading items that are equal in the two sequences."""
    for index, (first_item, second_item) in enumerate(zip(first, second, strict=False)):
        if first_item != second_item:
            return index
    return min(len(first), len(second))
