"""Make the record of a turn. It is what an answer file holds, and what every figure is made of."""

import math
from collections.abc import Sequence
from typing import Any

from eagle.core.records import Generation, TreeTrace
from eagle.evaluation.answers.schema import Rounds, Trace, Turn

_DIGITS = 7  # A time is kept to a tenth of a microsecond.


def turn_of(generation: Generation, levels: int) -> Turn:
    """Each column of `Rounds` is the field of `Round` with that name. An empty one is left out."""
    rounds, total = generation.rounds, generation.log_probability
    columns = {name: [_stored(getattr(r, name)) for r in rounds] for name in Rounds.model_fields}
    filled = {name: values for name, values in columns.items() if None not in values}
    turn = Turn.model_construct(
        prompt_tokens=len(generation.request.prompt),
        reused_tokens=generation.reused_tokens,
        token_ids=generation.tokens,
        stop_reason=generation.stop_reason,
        prefill_time=generation.prefill_time,
        log_probability=total if total is not None and math.isfinite(total) else None,
        accept_lengths=[each.accept_length for each in rounds],
        alpha=count_per_level(columns["accepted"], levels),
        alpha_num=count_per_level(columns["offered"], levels),
        rounds=Rounds.model_construct(None, **filled),
    )
    if generation.encoder_time is not None:
        turn.encoder_time = generation.encoder_time
    if generation.learning_time is not None:
        turn.learning_time = generation.learning_time
    if any(columns["threshold"]):
        turn.rounds.threshold = [each or 0.0 for each in columns["threshold"]]
    return turn


def trace_of(tree: TreeTrace, labels: Sequence[str]) -> Trace:
    """`labels` is the result of `node_labels`."""
    *texts, own = labels
    return Trace(
        tokens=tree.tokens,
        texts=texts,
        parents=tree.parents,
        probabilities=tree.probabilities and [float(f"{p:.6g}") for p in tree.probabilities],
        conditional=True,
        path=tree.path,
        next_text=own,
    )


def count_per_level(depths: Sequence[int], levels: int) -> list[int]:
    """Return, for each level n, the number of rounds whose depth is over n."""
    return [sum(depth > level for depth in depths) for level in range(levels)]


def _stored(value: Any) -> Any:
    if isinstance(value, float):
        return round(value, _DIGITS)
    return list(value) if isinstance(value, tuple) else value
