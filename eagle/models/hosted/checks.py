"""Tell whether a server runs our target, although its replies name no weights and no layers."""

from collections.abc import Sequence

import torch
from torch import Tensor

MIN_AGREEMENT = 0.75
"""At least this share of a server's greedy tokens must be the best under our output layer.

Not all need be, because the server may round differently, or apply a repetition penalty.
"""
# A token counts as the best one if its logit is within this many standard deviations of the best.
_TIE_MARGIN = 0.1
# A token counts as unlikely if it lies in a tail of the distribution with only this probability.
_UNLIKELY_TAIL = 0.002
_SKETCH_NUMBERS = 96  # A sketch keeps this many numbers of each of at most `_SKETCH_TAPS` taps.
_SKETCH_TAPS = 4

Sketch = list[list[float]]
"""A few numbers from the hidden states of a fixed text, for each tap. An answer file stores one."""


def count_best_tokens(logits: Tensor, tokens: Sequence[int]) -> int:
    """Count the `tokens` that are the best of their row of `logits`, or that tie with the best."""
    logits = logits.float().cpu()
    # Another model may have a larger vocabulary, so its ids are clamped to ours.
    ids = torch.tensor(tokens).clamp(0, logits.shape[1] - 1)
    gaps_to_best = logits.amax(1) - logits.gather(1, ids[:, None])[:, 0]
    return int((gaps_to_best <= _TIE_MARGIN * logits.std(1)).sum())


def count_unlikely_tokens(logits: Tensor, tokens: Sequence[int], temperature: float) -> int:
    """Count the `tokens` that sampling from their row of `logits` would hardly ever draw."""
    logits = logits.float().cpu()
    chosen = logits.gather(1, torch.tensor(tokens)[:, None])
    # The margin allows for the server's rounding, which a low temperature would magnify.
    is_in_tail = logits <= chosen + _TIE_MARGIN * logits.std(1, keepdim=True)
    tails = ((logits / temperature).softmax(1) * is_in_tail).sum(1)
    return int((tails < _UNLIKELY_TAIL).sum())


def sketch_of(states: Tensor) -> Sketch:
    """Sample the last taps of `states` [tokens, taps, hidden] at fixed places."""
    # Each token is scaled to the same size, because a text's first token has huge states.
    scaled = torch.nn.functional.rms_norm(states.float(), states.shape[-1:])
    tokens, _, hidden_size = states.shape
    numbers = torch.arange(_SKETCH_NUMBERS)
    sampled = scaled[numbers % tokens, -_SKETCH_TAPS:, numbers * hidden_size // _SKETCH_NUMBERS]
    return [[float(f"{number:.3g}") for number in tap] for tap in sampled.T.tolist()]


def sketches_agree(first: Sketch, second: Sketch, tolerance: float) -> bool:
    """Say whether two sketches differ by at most this share of their size."""
    if [len(tap) for tap in first] != [len(tap) for tap in second]:
        return False
    reference = torch.tensor(first)
    distances = (torch.tensor(second) - reference).norm(dim=1)
    return bool((distances <= tolerance * reference.norm(dim=1)).all())
