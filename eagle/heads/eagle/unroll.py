"""The attention of EAGLE-3's "training-time test", which trains a head on its own states.

In decoding, a node sees the text up to its root through keys that come from the target's features.
It sees the rest of its path through keys that come from the head's own states. Training must
reproduce that, for the drafts from all *columns* (positions in the training texts) at once. So the
query at level k of the draft that began at column t attends to

- the keys of level 0 at the columns up to t, and
- the one key of that same draft at each of the levels 1 to k.

The mask is therefore a causal triangle, followed by one diagonal for each deeper level.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from eagle.nn.packing import Packing
from eagle.nn.ranges import KeysAndValues


class UnrolledAttention:
    """The attention for one level of a training pass, in which each draft has one token."""

    def __init__(
        self,
        packing: Packing,
        starts: Tensor,
        windows: Sequence[int | None],
        device: torch.device,
        earlier_levels: Sequence[dict[int, KeysAndValues]] = (),
    ) -> None:
        """Prepare the attention for the level that follows `earlier_levels`.

        Each entry of `earlier_levels` maps a layer's index to its keys and values. `starts`
        [drafts] is on the CPU, and holds the column at which each draft began. `windows` holds each
        layer's sliding window, or None.
        """
        self._packing = packing
        self._start_columns = starts
        self._windows = windows
        self._earlier_levels = earlier_levels
        self._keys_and_values: dict[int, KeysAndValues] = {}

        level = len(earlier_levels)
        positions = packing.positions[starts] + level
        self.positions = positions[None].to(device, non_blocking=True)
        """Each token's position [1, drafts] in its own text."""
        self.columns = (starts + level).to(device, non_blocking=True)
        """The column [drafts] of the packed row that each draft has reached."""

    def next_level(self, starts: Tensor) -> "UnrolledAttention":
        """Return the attention of the level below, for the drafts that began at `starts`."""
        levels = [*self._earlier_levels, self._keys_and_values]
        return UnrolledAttention(self._packing, starts, self._windows, self.columns.device, levels)

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        # With --recompute, the backward pass calls this method again. `setdefault` keeps the keys
        # and values of the first call, which the deeper levels have used.
        self._keys_and_values.setdefault(layer, (key, value))

        kv_by_level = [level[layer] for level in self._earlier_levels]
        kv_by_level.append((key, value))
        text_kv = kv_by_level[0]
        draft_kv = kv_by_level[1:]

        window = self._windows[layer]
        # Each draft sees a range of its text, which ends at the column where the draft began. The
        # draft has since moved one position ahead for each level, which shifts a sliding window.
        visible_text = self._packing.ranges_up_to(
            self._start_columns, ahead=len(draft_kv), window=window
        )
        if window:
            draft_kv = draft_kv[-window:]
        return self._packing.attention(query, visible_text, text_kv, draft_kv)
