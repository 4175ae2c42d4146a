"""Self-speculation: the target drafts for itself, with some of its layers left out.

The idea is that of Draft & Verify (arXiv 2309.08168) and SWIFT (arXiv 2410.06916). It needs no
training and no second model. The layers that remain read the keys and values that the whole target
has cached, so the drafter has no cache of its own either.

This file uses only the names that `eagle.drafters` offers to every plug-in. Copy it to try another
way of choosing the layers.
"""

import logging
from collections.abc import Callable, Sequence
from typing import Self

import torch
from torch import Tensor

from eagle.drafters import (
    Committed,
    DraftContext,
    Drafter,
    Drafting,
    DraftTarget,
    Guess,
    TargetCache,
)
from eagle.errors import EagleError

_CALIBRATION_TOKENS = 48
_LONGEST_CHAIN = 8
_MAX_SKIPPED_SHARE = 0.6

_log = logging.getLogger(__name__)


class SelfDrafter(Drafter):
    """Drafts with the target itself. Without `skip_layers`, it searches for the layers to skip."""

    runs_target = True
    joins = True

    def __init__(self, context: DraftContext, skip_layers: Sequence[int] = ()) -> None:
        self._target = context.target
        if not skip_layers:
            skip_layers = search_layers(context.target, context.layers)
            found = " ".join(map(str, skip_layers))
            _log.info("to draft in the same way without the search, give --skip-layers %s", found)
        self.skip_layers = sorted(set(skip_layers))

    def start(self, rows: int, capacity: int) -> Drafting:
        return SelfDrafting(self._target, self.skip_layers)


class SelfDrafting(Drafting):
    """All that this drafter knows of the texts is in the target's cache, so it keeps no state."""

    def __init__(self, target: DraftTarget, skip_layers: Sequence[int]) -> None:
        self._target = target
        self._skip_layers = skip_layers

    def begin_tree(self, cache: TargetCache) -> None:
        self._walk = self._target.walk(cache, skip_layers=self._skip_layers)

    def guess(self) -> Guess:
        return Guess(self._walk.logits.log_softmax(-1))

    def descend(self, parents: Tensor, tokens: Tensor) -> None:
        self._walk.descend(parents, tokens)

    def advance(self, committed: Committed) -> None:
        pass

    def keep_rows(self, rows: Sequence[int]) -> None:
        pass

    def join(self, other: Self) -> None:
        pass


def search_layers(target: DraftTarget, num_layers: int) -> list[int]:
    """Return the layers whose removal promises the fastest decoding.

    Layers are removed one at a time, each time the one whose loss costs the least acceptance. Of
    the sets on the way, the one with the best predicted speedup wins.
    """
    acceptance_without = _acceptance_measure(target)
    skipped: list[int] = []
    acceptance = 1.0
    # This holds the acceptance that removing each layer cost when that was last measured.
    costs = {layer: 1 - acceptance_without([layer]) for layer in range(num_layers)}

    candidates = []
    while len(skipped) < int(_MAX_SKIPPED_SHARE * num_layers):
        # A layer's cost rarely falls as others go. So only the cheapest is measured again, until a
        # layer is still the cheapest after its new measurement.
        measured = set() if skipped else set(costs)
        while (layer := min(costs, key=costs.__getitem__)) not in measured:
            costs[layer] = acceptance - acceptance_without([*skipped, layer])
            measured.add(layer)

        acceptance -= costs.pop(layer)
        if acceptance <= 0:
            break
        skipped.append(layer)
        draft_cost = 1 - len(skipped) / num_layers
        candidates.append((_predicted_speedup(acceptance, draft_cost), sorted(skipped)))

    if not candidates:
        raise EagleError("--drafter self found no layer that this target can do without")
    speedup, best_layers = max(candidates)
    if speedup <= 1:
        _log.warning("this target needs most of its layers, so expect --drafter self to be slower")
    return best_layers


def _acceptance_measure(target: DraftTarget) -> Callable[[Sequence[int]], float]:
    """Return a function that says how often a draft without some layers would be accepted.

    It is the overlap of the draft's and the target's distributions, along the target's own answer.
    """
    prompt, answer = target.sample_text()
    text = prompt + answer
    num_cached = max(len(text) - _CALIBRATION_TOKENS, 2)
    cache = target.read([text[:num_cached]])
    chain = torch.tensor([text[num_cached:]], dtype=torch.long)
    target_probabilities = target.walk(cache).logits_along(chain).softmax(-1)

    def acceptance_without(layers: Sequence[int]) -> float:
        try:
            draft_logits = target.walk(cache, skip_layers=layers).logits_along(chain)
        except EagleError:  # Other layers depend on one of these, for example on its keys.
            return 0.0
        overlap = draft_logits.softmax(-1).minimum(target_probabilities).sum(-1)
        return float(overlap.nan_to_num(0).mean())

    return acceptance_without


def _predicted_speedup(acceptance: float, draft_cost: float) -> float:
    """Return the speedup of the best chain, if a drafted token costs `draft_cost` plain steps."""
    speedups = []
    for length in range(1, _LONGEST_CHAIN + 1):
        tokens_per_round = sum(acceptance**level for level in range(length + 1))
        speedups.append(tokens_per_round / (1 + length * draft_cost))
    return max(speedups)
