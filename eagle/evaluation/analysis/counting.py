"""Turn an answer into totals, with None for what its file does not record
(docs/reference/metrics.md).
"""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise, repeat

from eagle.evaluation.analysis.metrics import Amount, Totals, count_lengths
from eagle.evaluation.answers.schema import AnswerLine, Choice, RoundCosts, Turn


def tally_turns(choice: Choice, answer: AnswerLine) -> dict[int, Totals]:
    """Return the totals of each turn that did not fail."""
    if choice.per_turn is not None:
        turns = enumerate(choice.per_turn)
        return {n: _own_turn(turn, choice.seconds(n), answer) for n, turn in turns}
    lengths, steps = accept_lengths(choice), _steps(choice)
    tallies = {}
    for turn in choice.answered():
        rounds = steps[turn] if steps else None
        # Upstream's older baselines record no token count. They emit one token in each step.
        tokens = choice.new_tokens[turn] or rounds or 0
        tally = Totals(tokens, choice.seconds(turn), rounds, None if rounds is None else tokens)
        if lengths:
            own = lengths[turn]
            tally = replace(
                tally, rounds=len(own), round_tokens=sum(own), lengths=count_lengths(own)
            )
        # Upstream records alpha for the last turn only.
        if choice.alpha and turn == len(choice.turns) - 1:
            counts = {"alpha": choice.alpha, "alpha_num": choice.alpha_num}
            tally = replace(tally, **counts, alpha_rounds=tally.rounds)
        tallies[turn] = tally
    return tallies


def accept_lengths(choice: Choice) -> list[list[int]] | None:
    """Return each turn's accept lengths. Spec-Bench's one list for all turns is split here."""
    if choice.per_turn is not None:
        return [turn.accept_lengths for turn in choice.per_turn]
    flat = choice.accept_lengths
    if not flat or not choice.turns:
        return None
    steps = _steps(choice)
    if steps and sum(steps) == len(flat):
        ends = list(accumulate(steps))
    else:  # The step counts are missing or do not fit, so the token counts split the list.
        emitted = list(accumulate(flat, initial=0))
        ends = [bisect_left(emitted, tokens) for tokens in accumulate(choice.new_tokens)]
    return [flat[start:end] for start, end in pairwise([0, *ends[:-1], len(flat)])]


def round_texts(turn: Turn) -> list[list[str]]:
    """Return the text of each round's tokens. It is empty if the file has no token texts."""
    ends = accumulate(turn.accept_lengths, initial=1)  # The first token comes from the prefill.
    return [turn.token_texts[a:b] for a, b in pairwise(ends)] if turn.token_texts else []


def _steps(choice: Choice) -> Sequence[int]:
    return choice.decoding_steps or [index + 1 for index in choice.idxs or []]


def predicted_steps(
    costs: RoundCosts, sizes: Iterable[tuple[int, int]], prompt_tokens: int, round_tokens: int
) -> dict[str, Amount]:
    """Return a turn's predicted fields of `Totals`. `sizes` has each round's nodes and levels."""
    largest = len(costs.verifying) - 1
    rounds = (costs.verifying[min(n, largest)] + costs.per_level * (1 + d) for n, d in sizes)
    return {
        "round_steps": sum(max(1.0, steps) for steps in rounds),
        "prefill_steps": costs.prefill * prompt_tokens,
        "plain_steps": costs.plain_prefill * prompt_tokens + round_tokens,
    }


def _own_turn(turn: Turn, seconds: float | None, answer: AnswerLine) -> Totals:
    totals = Totals.of_turn(turn, seconds, answer.levels)
    if not (answer.replay and answer.replay.costs):
        return totals
    fresh = (turn.prompt_tokens or 0) - (turn.reused_tokens or 0)
    sizes = zip(turn.rounds.nodes, turn.rounds.levels or repeat(answer.levels), strict=False)
    return replace(
        totals, **predicted_steps(answer.replay.costs, sizes, fresh, totals.round_tokens)
    )
