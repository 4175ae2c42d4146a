"""Match two files' answers to the same questions, by their ids or else by their order."""

from collections.abc import Mapping
from typing import TypeVar

from eagle.evaluation.answers.reader import AnswerReader

T = TypeVar("T")


def keyed_by_first_files_ids(
    first: Mapping[str, T], second: Mapping[str, T], readers: tuple[AnswerReader, AnswerReader]
) -> dict[str, T]:
    """Return the second file's records, keyed by the ids that their questions have in the first.

    `readers` are the two files' readers, which must have read their files to the end.
    """
    if are_paired_by_order(*readers):
        return dict(zip(first, second.values(), strict=True))
    return dict(second)


def are_paired_by_order(first: AnswerReader, second: AnswerReader) -> bool:
    """Say whether two files must be matched by line order instead of by question id.

    That is the case if at least one file has no ids, and both have the same number of lines.
    """
    both_have_ids = first.has_ids and second.has_ids
    return not both_have_ids and first.count == second.count
