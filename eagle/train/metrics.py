"""The metrics that training logs, by name.

Each value is a sum over tokens, weighted as the loss is. So a metric's value for a step is its sum
over the step's forward passes, on all ranks. The values stay on the device until `add_up` has
formed that sum, so the host waits for the device only once in a step.

The shape [] means a scalar, and [levels, tokens] means one value for each pair of a draft level and
a token of the batch.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Metrics:
    """The metrics of one forward pass, or their sum over several."""

    loss: Tensor
    """The whole loss, over all levels and terms: []."""
    terms: dict[str, Tensor]
    """Each term of the loss by name, at the first draft level and before its coefficient: []."""
    correct_weight: Tensor
    """The summed loss weight of the tokens whose top-1 draft matches the target's: [levels]."""
    total_weight: Tensor
    """The summed loss weight of all drafted tokens: [levels]."""

    @staticmethod
    @torch.no_grad()
    def of_batch(
        loss: Tensor, terms: dict[str, Tensor], is_correct: Tensor, weights: Tensor
    ) -> "Metrics":
        """Sum a batch's values over its tokens.

        `terms` holds the parts of the loss by name. The log shows them only at the first level.
        Each term is [levels, tokens], as are `is_correct` and `weights`. `loss` is a scalar.
        """
        first_level_terms = torch.stack(list(terms.values()))[:, 0]
        term_sums = first_level_terms @ weights[0]
        return Metrics(
            loss=loss.detach(),
            terms=dict(zip(terms, term_sums, strict=True)),
            correct_weight=(is_correct * weights).sum(1),
            total_weight=weights.sum(1),
        )

    @staticmethod
    def add_up(
        passes: Sequence["Metrics"], all_reduce: Callable[[Tensor], Tensor] | None = None
    ) -> "Metrics":
        """Return the sum over forward passes, on the CPU. `all_reduce` also sums over the ranks."""
        # The values travel as one vector, so that a step needs one all-reduce and one copy.
        vector = torch.stack([metrics._flattened() for metrics in passes]).sum(0)
        if all_reduce is not None:
            vector = all_reduce(vector)
        return passes[0]._filled_from(vector.cpu())

    def is_finite(self) -> bool:
        return bool(self._flattened().isfinite().all())

    def as_log(self) -> dict[str, Any]:
        """Return the fields of a line of metrics.jsonl.

        They are `loss`, `NAME_loss` for each term, and the top-1 `accuracy` of each level. A level
        that no draft has reached has the accuracy None.
        """
        fields: dict[str, Any] = {"loss": self.loss.item()}
        for name, value in self.terms.items():
            fields[f"{name}_loss"] = value.item()
        levels = zip(self.correct_weight.tolist(), self.total_weight.tolist(), strict=True)
        fields["accuracy"] = [correct / total if total else None for correct, total in levels]
        return fields

    def _flattened(self) -> Tensor:
        """Return all the values as one vector."""
        values = [self.loss, *self.terms.values(), self.correct_weight, self.total_weight]
        return torch.hstack(values)

    def _filled_from(self, vector: Tensor) -> "Metrics":
        """Undo `_flattened`: unpack `vector` into metrics that have the same layout as `self`."""
        levels = len(self.total_weight)
        loss, terms, correct, total = vector.split([1, len(self.terms), levels, levels])
        return Metrics(
            loss=loss[0],
            terms=dict(zip(self.terms, terms, strict=True)),
            correct_weight=correct,
            total_weight=total,
        )
