"""The layout of a cache: which slot holds each token, and which slots each token attends to."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

import torch
from torch import Tensor

from eagle.core.drafter import Committed
from eagle.core.pages import PAGE, PageTable
from eagle.core.static_shapes import FixedRows
from eagle.core.tree_mask import TreeMask

CHUNK = 512  # A long text runs this many tokens at a time, which limits the memory.


class SlotCache(PageTable):
    """The pages of a model's keys and values."""

    fixed_rows: FixedRows | None = None  # It is set while a CUDA graph is captured.

    @property
    def chunk(self) -> int:
        return CHUNK

    @property
    def row_numbers(self) -> tuple[Tensor, ...]:
        """The tensors [rows] that a forward pass reads. The first holds the lengths."""
        return self.fixed_rows.numbers if self.fixed_rows else (self.lengths,)

    def make_fixed_room(self, rows: int, scratch: int) -> None:
        self.make_room(scratch)

    def chunks(self, counts: Sequence[int]) -> Iterator[tuple[slice, TreeMask]]:
        """Append `counts[row]` tokens of a right-padded text to each row, a chunk at a time.

        The caller runs the model on the yielded columns; the chunk is committed afterwards.
        """
        for start in range(0, max(counts), self.chunk):
            width = min(self.chunk, max(counts) - start)
            yield slice(start, start + width), TreeMask.causal(len(counts), width, self.device)
            self.commit(None, [min(max(count - start, 0), width) for count in counts])

    def resume(self, committed: Committed) -> list[int]:
        """Start a drafter's rows from what they share. Return the tokens that each may skip."""
        skipped = [0] * len(committed.counts)
        for row, shared in enumerate(committed.shared):
            if shared:
                skipped[row] = shared.saved.reusable(shared.length)
                self.restore(row, shared.saved, shared.length)
        return skipped

    @contextmanager
    def fixed(self, rows: FixedRows) -> Iterator[None]:
        self.fixed_rows = rows
        try:
            yield
        finally:
            self.fixed_rows = None


class CacheLayout:
    """One forward's positions, slots and masks. They are computed once for all the layers."""

    def __init__(self, cache: SlotCache, mask: TreeMask) -> None:
        self.mask, scratch = mask, mask.depths.shape[1]
        if cache.fixed_rows:
            (self.lengths, *_), self.table, self.span = cache.fixed_rows
        else:
            cache.make_room(scratch)
            self.span = cache.longest + scratch  # The slots in use.
            self.lengths, self.table = cache.lengths, cache.table(self.span)
        self._blocks: dict[Hashable, Tensor] = {}

    @cached_property
    def scratch(self) -> Tensor:
        """The scratch slots in use: [rows, slots]."""
        count = self.mask.depths.shape[1]
        return self.lengths[:, None] + torch.arange(count, device=self.lengths.device)

    @cached_property
    def slots(self) -> Tensor:
        """The slots that this forward writes: [rows, tokens]."""
        return self.scratch[:, -self.mask.visible.shape[1] :]

    @cached_property
    def positions(self) -> Tensor:
        return self.mask.positions(self.lengths)

    @cached_property
    def key_positions(self) -> Tensor:
        return self.mask.key_positions(self.lengths, self.span)

    def additive_mask(
        self, window: int | None, dtype: torch.dtype, hidden: float = -torch.inf
    ) -> Tensor:
        """Return [rows, 1, tokens, span], with 0 for a visible slot and `hidden` for the others."""
        seen = self.mask.dense(self.lengths, self.span, window)
        return torch.full_like(seen, hidden, dtype=dtype).masked_fill_(seen, 0.0)[:, None]

    def write(self, tensor: Tensor, plane: int, new: Tensor) -> None:
        """Put `new` [rows, heads, tokens, width] in this forward's slots of a store's tensor."""
        pages, places = (each.to(tensor.device) for each in self._located)
        tensor[:, plane][pages, :, places] = new.transpose(1, 2)

    def read(self, tensor: Tensor, plane: int) -> Tensor:
        """Gather the slots in use from a store's tensor: [rows, heads, span, width]."""
        _, planes, heads, _, width = tensor.shape
        if (key := (planes, heads, tensor.device)) not in self._blocks:
            firsts = self.table.to(tensor.device)[:, None] * (planes * heads)
            self._blocks[key] = firsts + torch.arange(heads, device=tensor.device)[:, None]
        # A block is one head's part of a page. index_select copies each block whole.
        blocks = tensor.view(-1, PAGE * width)[plane * heads :]
        found = blocks.index_select(0, self._blocks[key].flatten())
        return found.view(len(self.table), heads, -1, width)[:, :, : self.span]

    def update(self, tensor: Tensor, plane: int, new: Tensor) -> Tensor:
        self.write(tensor, plane, new)
        return self.read(tensor, plane)

    @cached_property
    def _located(self) -> tuple[Tensor, Tensor]:
        return self.table.gather(1, self.slots // PAGE), self.slots % PAGE
