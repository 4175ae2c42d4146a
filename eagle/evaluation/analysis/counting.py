"""Count each turn of an answer into `Totals`, whichever program wrote the answer file.

An answer file has one or more choices for each question. A choice is one sampled answer to all the
question's turns.

This project's files record every round. Upstream EAGLE's and Spec-Bench's record less, and the
totals hold None for whatever a file lacks.
"""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise, repeat

from eagle.evaluation.analysis.metrics import Amount, Totals, count_lengths
from eagle.evaluation.answers.schema import AnswerLine, Choice, RoundCosts, Turn


def count_turns(choice: Choice, answer: AnswerLine) -> dict[int, Totals]:
    """Return the totals of each of a choice's turns, by turn index. Failed turns are left out."""
    if choice.per_turn is None:
        return _count_foreign_turns(choice)
    # Only this project writes `per_turn`, and it never lists a failed turn there.
    return {
        index: _count_logged_turn(turn, choice.seconds(index), answer)
        for index, turn in enumerate(choice.per_turn)
    }


def accept_lengths(choice: Choice) -> list[list[int]] | None:
    """Return the accept length of each round, turn by turn, or None if the file has none."""
    if choice.per_turn is not None:
        return [turn.accept_lengths for turn in choice.per_turn]

    # Spec-Bench writes one list for all the turns, which has to be split.
    all_lengths = choice.accept_lengths
    if not all_lengths or not choice.turns:
        return None
    rounds_per_turn = _rounds_per_turn(choice)
    if rounds_per_turn and sum(rounds_per_turn) == len(all_lengths):
        turn_ends = list(accumulate(rounds_per_turn))
    else:
        # The rounds per turn are missing or do not add up, so the list is split by each turn's
        # number of tokens.
        emitted = list(accumulate(all_lengths, initial=0))
        turn_ends = [bisect_left(emitted, tokens) for tokens in accumulate(choice.new_tokens)]
    boundaries = [0, *turn_ends[:-1], len(all_lengths)]
    return [all_lengths[start:end] for start, end in pairwise(boundaries)]


def round_texts(turn: Turn) -> list[list[str]]:
    """Return the texts of the tokens that each round emitted, or [] if the file has no texts."""
    if not turn.token_texts:
        return []
    boundaries = accumulate(turn.accept_lengths, initial=1)  # The prefill emitted the first token.
    return [turn.token_texts[start:end] for start, end in pairwise(boundaries)]


def predicted_cost_fields(
    costs: RoundCosts, sizes: Iterable[tuple[int, int]], prompt_tokens: int, round_tokens: int
) -> dict[str, Amount]:
    """Predict the cost of a replayed turn, and return it as fields of `Totals`.

    The unit of cost is one step of plain decoding. `round_tokens` is the number of tokens that all
    the rounds emitted. `sizes` holds each round's numbers of drafted nodes and of levels.

    A round costs

        verifying[nodes] + per_level * (1 + levels)

    but never less than one plain step. The 1 stands for the tree's root, which is charged like a
    level.
    """
    max_nodes = len(costs.verifying) - 1
    round_costs = []
    for nodes, levels in sizes:
        cost = costs.verifying[min(nodes, max_nodes)] + costs.per_level * (1 + levels)
        round_costs.append(max(1.0, cost))
    return {
        "round_steps": sum(round_costs),
        "prefill_steps": costs.prefill * prompt_tokens,
        "plain_steps": costs.plain_prefill * prompt_tokens + round_tokens,
    }


def _count_logged_turn(turn: Turn, wall_time: float | None, answer: AnswerLine) -> Totals:
    """Count a turn from an answer file that this project wrote.

    A replayed turn has no times, because its rounds were worked out from a finished answer. If the
    replay recorded what a round costs (`RoundCosts`), the totals hold predicted costs instead.
    """
    totals = Totals.of_turn(turn, wall_time, answer.levels)
    if answer.replay is None or answer.replay.costs is None:
        return totals

    prefilled_tokens = (turn.prompt_tokens or 0) - (turn.reused_tokens or 0)
    tree_depths = turn.rounds.levels or repeat(answer.levels)
    sizes = zip(turn.rounds.nodes, tree_depths, strict=False)
    cost_fields = predicted_cost_fields(
        answer.replay.costs, sizes, prefilled_tokens, totals.round_tokens
    )
    return replace(totals, **cost_fields)


def _count_foreign_turns(choice: Choice) -> dict[int, Totals]:
    """Count the turns of a choice that upstream EAGLE or Spec-Bench wrote."""
    lengths_per_turn = accept_lengths(choice)
    rounds_per_turn = _rounds_per_turn(choice)
    last_turn = len(choice.turns) - 1

    turn_totals = {}
    for turn in choice.answered():
        rounds = rounds_per_turn[turn] if rounds_per_turn else None
        # Upstream's older baselines record 0 new tokens. They emit one token in each round, so the
        # number of rounds is used instead.
        new_tokens = choice.new_tokens[turn] or rounds or 0
        # `round_tokens` counts the tokens that the rounds emitted. These programs count no separate
        # token for the prefill, so that is all the new tokens.
        totals = Totals(
            new_tokens=new_tokens,
            wall_time=choice.seconds(turn),
            rounds=rounds,
            round_tokens=None if rounds is None else new_tokens,
        )
        if lengths_per_turn:
            lengths = lengths_per_turn[turn]
            totals = replace(
                totals,
                rounds=len(lengths),
                round_tokens=sum(lengths),
                lengths=count_lengths(lengths),
            )
        # At each draft depth, `alpha` counts the accepted drafts and `alpha_num` the drafts tried.
        # Upstream records both counts for the last turn only. `alpha_rounds` counts the rounds they
        # cover.
        if choice.alpha and turn == last_turn:
            totals = replace(
                totals, alpha=choice.alpha, alpha_num=choice.alpha_num, alpha_rounds=totals.rounds
            )
        turn_totals[turn] = totals
    return turn_totals


def _rounds_per_turn(choice: Choice) -> Sequence[int]:
    """Return each turn's number of rounds, from Spec-Bench's field or from upstream's."""
    if choice.decoding_steps:
        return choice.decoding_steps
    return [last_round_index + 1 for last_round_index in choice.idxs or []]
