"""Keep the prompt cache out of every comparison of speed.

A turn that finds its prompt in the cache skips most of its prefill. That saving has nothing to do
with speculation, and on a long chat it can be larger than all of the decoding. So before two runs'
times are divided, each turn is made alike in both:

- If neither run reused anything, or both read the same number of new tokens, nothing changes.
- Otherwise both are charged the prefill of the run that read fewer tokens, as if both had found
  the same part of the prompt in the cache.
- Another program's file does not time its prefill apart, so that cannot be done. Such programs read
  the whole conversation in every turn. A turn in which our run reused its cache is therefore left
  out of both speeds.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from eagle.evaluation.analysis.metrics import Totals
from eagle.evaluation.analysis.run_log import QuestionLog


def timed_alike(first: QuestionLog, second: QuestionLog) -> tuple[QuestionLog, QuestionLog]:
    """Return two runs' logs of one question, with times that may be compared."""
    turns = (first.turns & second.turns) - _incomparable_turns(first, second)
    first = first.only(turns)
    second = second.only(turns)
    return _charged_alike(first, second), _charged_alike(second, first)


def cache_notes(pairs: Iterable[Sequence[QuestionLog]]) -> list[str]:
    """Say how many turns `timed_alike` changes or leaves out."""
    recharged = 0
    left_out = 0
    for first, second in pairs:
        incomparable = _incomparable_turns(first, second)
        unlike = {
            turn
            for (choice, turn), totals in first.tallies.items()
            if _reuse_differs(totals, _counterpart(second, choice, turn))
        }
        left_out += len(incomparable)
        recharged += len(unlike - incomparable)
    notes = []
    if recharged:
        notes.append(
            "where one run found more of the prompt in its cache than the other, both speeds "
            f"count that run's prefill; such turns: {recharged}"
        )
    if left_out:
        notes.append(
            "where one run reused its prompt's cache and the other does not time its prefill, the "
            f"turn is left out of both speeds; such turns: {left_out}"
        )
    return notes


def _incomparable_turns(first: QuestionLog, second: QuestionLog) -> set[int]:
    tallies = [*first.tallies.items(), *second.tallies.items()]
    if any(totals.wall_time is None for _, totals in tallies):
        return set()  # A replay has no times, so no speeds are compared.
    cached = {turn for (_, turn), totals in tallies if totals.reused_tokens}
    without_prefill = {turn for (_, turn), totals in tallies if totals.prefill_time is None}
    return cached & without_prefill


def _charged_alike(log: QuestionLog, other: QuestionLog) -> QuestionLog:
    """Return `log` with the other run's prefill in each turn where that read fewer tokens."""
    tallies = dict(log.tallies)
    for (choice, turn), totals in log.tallies.items():
        theirs = _counterpart(other, choice, turn)
        if _reuse_differs(totals, theirs) and theirs.prefilled_tokens < totals.prefilled_tokens:
            tallies[choice, turn] = replace(
                totals,
                wall_time=totals.wall_time - totals.prefill_time + theirs.prefill_time,
                prefill_time=theirs.prefill_time,
            )
    return replace(log, tallies=tallies)


def _counterpart(log: QuestionLog, choice: int, turn: int) -> Totals:
    """Return a turn of `log`. If it lacks that choice, its first one stands for it."""
    choices = {number: totals for (number, at), totals in log.tallies.items() if at == turn}
    return choices.get(choice, choices[min(choices)])


def _reuse_differs(first: Totals, second: Totals) -> bool:
    needed = [first.prefill_time, first.prompt_tokens, second.prefill_time, second.prompt_tokens]
    if None in needed or not (first.reused_tokens or second.reused_tokens):
        return False
    return bool(first.prefilled_tokens != second.prefilled_tokens)
