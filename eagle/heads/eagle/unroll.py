"""The attention of EAGLE-3's "training-time test", which trains a head on its own guesses."""

from collections.abc import Sequence

import torch
from torch import Tensor

from eagle.nn.packing import Packing
from eagle.nn.ranges import KeysAndValues


class UnrolledAttention:
    """Gives each draft what it would see at one level when decoding.

    Level 0 holds the whole texts. A deeper level holds one token for each start. That token sees
    the true features up to its start, and then its own draft's guess at each level.
    """

    def __init__(
        self,
        packing: Packing,
        starts: Tensor,  # The column at which each token's draft began, on the CPU.
        windows: Sequence[int | None],
        device: torch.device,
        above: Sequence[dict[int, KeysAndValues]] = (),  # What each earlier level has `seen`.
    ) -> None:
        self._packing, self._starts, self._windows, self._above = packing, starts, windows, above
        self._seen: dict[int, KeysAndValues] = {}  # By layer.
        positions = packing.positions[starts] + len(above)
        self.positions = positions[None].to(device, non_blocking=True)
        self.columns = (starts + len(above)).to(device, non_blocking=True)

    def below(self, starts: Tensor) -> "UnrolledAttention":
        above = [*self._above, self._seen]
        return UnrolledAttention(self._packing, starts, self._windows, self.columns.device, above)

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        self._seen.setdefault(layer, (key, value))  # Recomputing a level calls this again.
        context, *guesses = [*(level[layer] for level in self._above), (key, value)]
        window = self._windows[layer]
        ranges = self._packing.up_to(self._starts, len(guesses), window)
        return self._packing.attention(query, ranges, context, guesses[-window if window else 0 :])
