"""Turn an engine's `Generation` into a `Turn`, the record that an answer file holds.

Statistics are computed from `Turn` records alone, so a live answer and a stored one give the same
figures.
"""

import math
from collections.abc import Sequence
from typing import Any

from eagle.core.records import Generation, TreeTrace
from eagle.evaluation.answers.schema import Rounds, Trace, Turn

_DECIMALS = 7  # This keeps a time in seconds to a tenth of a microsecond.


def turn_of(generation: Generation, levels: int) -> Turn:
    """Return the record of an answer, without any text. `levels` is the tree's maximum depth."""
    # `Rounds` stores the rounds as columns: each field lists one attribute of `Round` for every
    # round.
    columns = {
        name: [_as_stored(getattr(round_, name)) for round_ in generation.rounds]
        for name in Rounds.model_fields
    }
    # A column is left out if any round lacks its value.
    complete_columns = {name: values for name, values in columns.items() if None not in values}

    log_probability = generation.log_probability
    if log_probability is not None and not math.isfinite(log_probability):
        log_probability = None  # JSON cannot hold an infinity.

    # `model_construct` skips validation, which the engine's values do not need. Fields that are
    # never set are left out of the file.
    turn = Turn.model_construct(
        prompt_tokens=len(generation.request.prompt),
        reused_tokens=generation.reused_tokens,
        token_ids=generation.tokens,
        stop_reason=generation.stop_reason,
        prefill_time=generation.prefill_time,
        log_probability=log_probability,
        accept_lengths=[round_.accept_length for round_ in generation.rounds],
        alpha=count_per_level(columns["accepted"], levels),
        alpha_num=count_per_level(columns["offered"], levels),
        rounds=Rounds.model_construct(_fields_set=None, **complete_columns),
    )
    if generation.encoder_time is not None:
        turn.encoder_time = generation.encoder_time
    if generation.learning_time is not None:
        turn.learning_time = generation.learning_time
    # A schedule may set a confidence threshold in only some rounds. That column is kept anyway,
    # with 0 for the other rounds.
    if any(columns["threshold"]):
        turn.rounds.threshold = [threshold or 0.0 for threshold in columns["threshold"]]
    return turn


def trace_of(tree: TreeTrace, labels: Sequence[str]) -> Trace:
    """Return the record of one round's tree.

    `labels` holds the text of each node, followed by the text of the target's own token.
    """
    probabilities = tree.probabilities
    if probabilities:
        probabilities = [float(f"{probability:.6g}") for probability in probabilities]
    return Trace(
        tokens=tree.tokens,
        texts=list(labels[:-1]),
        parents=tree.parents,
        probabilities=probabilities,
        conditional=True,  # Each node's probability is conditional on its parent.
        path=tree.path,
        next_text=labels[-1],
    )


def count_per_level(depths: Sequence[int], levels: int) -> list[int]:
    """Return, for each level n from 0, how many of the rounds' `depths` are greater than n."""
    return [len([depth for depth in depths if depth > level]) for level in range(levels)]


def _as_stored(value: Any) -> Any:
    """Return a value as the file holds it: a float is rounded, and a tuple becomes a list."""
    if isinstance(value, float):
        return round(value, _DECIMALS)
    if isinstance(value, tuple):
        return list(value)
    return value
