"""Keep the prompt cache out of every comparison of speed.

A turn that finds its prompt in the cache skips most of its prefill. That saving has nothing to do
with speculation, and on a long chat it can be larger than all of the decoding. So before two runs'
times are divided, each turn is made comparable:

- If neither run reused anything, or both prefilled the same number of tokens, nothing changes.
- Otherwise both are charged the prefill of the run that prefilled fewer tokens, as if both had
  found the same part of the prompt in the cache.
- Another program's file does not time its prefill separately, so its prefill cannot be replaced.
  Such programs prefill the whole conversation in every turn. A turn in which our run reused its
  cache is therefore left out of both speeds.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from eagle.evaluation.analysis.metrics import Totals
from eagle.evaluation.analysis.run_log import QuestionLog


def with_comparable_times(
    first: QuestionLog, second: QuestionLog
) -> tuple[QuestionLog, QuestionLog]:
    """Return two runs' logs of one question, adjusted so that their speeds can be compared."""
    turns = (first.turns & second.turns) - _incomparable_turns(first, second)
    first = first.only_turns(turns)
    second = second.only_turns(turns)
    return _with_shorter_prefills(first, second), _with_shorter_prefills(second, first)


def cache_notes(pairs: Iterable[Sequence[QuestionLog]]) -> list[str]:
    """Return notes that say how many turns `with_comparable_times` adjusts or leaves out."""
    num_adjusted = 0
    num_left_out = 0
    for first, second in pairs:
        incomparable = _incomparable_turns(first, second)
        differently_cached = {
            turn
            for (choice, turn), totals in first.turn_totals.items()
            if _reuse_differs(totals, _counterpart(second, choice, turn))
        }
        num_left_out += len(incomparable)
        num_adjusted += len(differently_cached - incomparable)

    notes = []
    if num_adjusted:
        notes.append(
            "where one run found more of the prompt in its cache than the other, both speeds "
            f"count that run's prefill; such turns: {num_adjusted}"
        )
    if num_left_out:
        notes.append(
            "where one run reused its prompt's cache and the other does not time its prefill, the "
            f"turn is left out of both speeds; such turns: {num_left_out}"
        )
    return notes


def _incomparable_turns(first: QuestionLog, second: QuestionLog) -> set[int]:
    """Return the turns in which one run reused its cache and the other did not time its prefill."""
    entries = [*first.turn_totals.items(), *second.turn_totals.items()]
    if any(totals.wall_time is None for _, totals in entries):
        return set()  # A replayed run was never timed, so no speeds are compared.
    cached = {turn for (_, turn), totals in entries if totals.reused_tokens}
    untimed = {turn for (_, turn), totals in entries if totals.prefill_time is None}
    return cached & untimed


def _with_shorter_prefills(log: QuestionLog, other: QuestionLog) -> QuestionLog:
    """Give `log` the other run's prefill time in each turn where the other run prefilled less."""
    turn_totals = dict(log.turn_totals)
    for (choice, turn), totals in log.turn_totals.items():
        other_totals = _counterpart(other, choice, turn)
        if not _reuse_differs(totals, other_totals):
            continue
        if other_totals.prefilled_tokens < totals.prefilled_tokens:
            turn_totals[choice, turn] = replace(
                totals,
                wall_time=totals.wall_time - totals.prefill_time + other_totals.prefill_time,
                prefill_time=other_totals.prefill_time,
            )
    return replace(log, turn_totals=turn_totals)


def _counterpart(log: QuestionLog, choice: int, turn: int) -> Totals:
    """Return the totals of one turn of one choice, which is one sampled answer to the question.

    If `log` has no such choice for that turn, its first choice is used instead.
    """
    if (choice, turn) in log.turn_totals:
        return log.turn_totals[choice, turn]
    first_choice = min(index for index, logged_turn in log.turn_totals if logged_turn == turn)
    return log.turn_totals[first_choice, turn]


def _reuse_differs(first: Totals, second: Totals) -> bool:
    """Say whether the cache made two runs prefill different numbers of tokens in a turn."""
    needed = [first.prefill_time, first.prompt_tokens, second.prefill_time, second.prompt_tokens]
    if None in needed:
        return False
    if not first.reused_tokens and not second.reused_tokens:
        return False
    return bool(first.prefilled_tokens != second.prefilled_tokens)
