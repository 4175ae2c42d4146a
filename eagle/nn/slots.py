"""The layout of a cache: which slot holds each token, and which slots each token attends to.

A slot holds one token's keys and values. A row's first slots hold its committed text, and the
scratch slots after them hold the tokens of the present round. The slots lie in pages of `PAGE`.
"""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

import torch
from torch import Tensor

from eagle.core.drafter import Committed
from eagle.core.pages import PAGE, PageTable
from eagle.core.static_shapes import FixedRows
from eagle.core.tree_mask import TreeMask

CHUNK = 512  # A prefill runs this many tokens of a row at a time, which limits its memory.


class SlotCache(PageTable):
    """The pages of a batch's rows, with what a model needs to prefill them and to be captured."""

    # While a CUDA graph is captured, a forward pass finds the rows through these tensors, whose
    # addresses never change.
    fixed_rows: FixedRows | None = None

    @property
    def chunk(self) -> int:
        """The number of columns that a prefill runs at a time."""
        return CHUNK

    @property
    def row_numbers(self) -> tuple[Tensor, ...]:
        """The tensors [rows] that tell a forward pass about the rows. The first is the lengths."""
        return self.fixed_rows.numbers if self.fixed_rows else (self.lengths,)

    def make_fixed_room(self, rows: int, scratch: int) -> None:
        """Prepare `scratch` scratch slots in each row, for a graph that has `rows` rows."""
        self.make_room(scratch)

    def chunks(self, counts: Sequence[int]) -> Iterator[tuple[slice, TreeMask]]:
        """Append `counts[row]` tokens of a right-padded text to each row, a chunk at a time.

        The caller runs its model on the yielded columns of the text, under the yielded mask. Each
        chunk is committed when the caller asks for the next one.
        """
        longest = max(counts)
        for start in range(0, longest, self.chunk):
            width = min(self.chunk, longest - start)
            yield slice(start, start + width), TreeMask.causal(len(counts), width, self.device)

            remaining = [max(count - start, 0) for count in counts]
            self.commit(None, [min(count, width) for count in remaining])

    def resume(self, committed: Committed) -> list[int]:
        """Start a drafter's rows from the saved prefixes that their prompts share.

        Return the number of tokens that each row then has in the cache, and need not run again.
        """
        num_cached_tokens = [0] * len(committed.counts)
        for row, shared in enumerate(committed.shared):
            if shared:
                num_cached_tokens[row] = shared.saved.reusable(shared.length)
                self.restore(row, shared.saved, shared.length)
        return num_cached_tokens

    @contextmanager
    def fixed(self, rows: FixedRows) -> Iterator[None]:
        """Make forward passes within this context read `rows`, as a graph's capture requires."""
        self.fixed_rows = rows
        try:
            yield
        finally:
            self.fixed_rows = None


class CacheLayout:
    """The positions, slots and masks of one forward pass, computed once for all its layers.

    `lengths` [rows] holds the length of each row's committed text, and `table` [rows, pages] the
    row's pages. `span` is the number of slots that attention covers in every row.
    """

    def __init__(self, cache: SlotCache, mask: TreeMask) -> None:
        self.mask = mask
        if cache.fixed_rows:
            self.span = cache.fixed_rows.span
            self.lengths = cache.fixed_rows.numbers[0]
            self.table = cache.fixed_rows.table
        else:
            scratch_slots = mask.depths.shape[1]
            cache.make_room(scratch_slots)
            self.span = cache.longest + scratch_slots
            self.lengths = cache.lengths
            self.table = cache.table(self.span)
        self._block_indices: dict[Hashable, Tensor] = {}

    @cached_property
    def scratch(self) -> Tensor:
        """All the scratch slots [rows, slots], which include those of a tree's upper levels."""
        count = self.mask.depths.shape[1]
        return self.lengths[:, None] + torch.arange(count, device=self.lengths.device)

    @cached_property
    def slots(self) -> Tensor:
        """The scratch slots [rows, tokens] that this forward pass writes."""
        tokens = self.mask.visible.shape[1]
        return self.scratch[:, -tokens:]

    @cached_property
    def positions(self) -> Tensor:
        """The positions [rows, tokens] of this forward pass's tokens."""
        return self.mask.positions(self.lengths)

    @cached_property
    def key_positions(self) -> Tensor:
        """The position [rows, span] of the token in each slot."""
        return self.mask.key_positions(self.lengths, self.span)

    def additive_mask(
        self, window: int | None, dtype: torch.dtype, masked_score: float = -torch.inf
    ) -> Tensor:
        """Return a mask [rows, 1, tokens, span] of 0 for visible slots, and else `masked_score`."""
        is_visible = self.mask.dense(self.lengths, self.span, window)
        mask = torch.full_like(is_visible, masked_score, dtype=dtype)
        return mask.masked_fill_(is_visible, 0.0)[:, None]

    def write(self, tensor: Tensor, plane: int, vectors: Tensor) -> None:
        """Put `vectors` [rows, heads, tokens, width] in this pass's slots of a store's tensor."""
        pages, offsets = self._pages_and_offsets
        # The layers of a model that is split over devices keep their tensors on those devices.
        pages = pages.to(tensor.device)
        offsets = offsets.to(tensor.device)
        tensor[:, plane][pages, :, offsets] = vectors.transpose(1, 2)

    def read(self, tensor: Tensor, plane: int) -> Tensor:
        """Gather the rows' slots from one plane of a store's tensor: [rows, heads, span, width]."""
        _, _, heads, _, width = tensor.shape
        # A block is one head's part of one plane of a page. index_select copies each block whole.
        # Dropping the first planes' blocks lets every plane use the indices of plane 0.
        blocks = tensor.view(-1, PAGE * width)[plane * heads :]
        gathered = blocks.index_select(0, self._blocks_of_first_plane(tensor).flatten())
        return gathered.view(len(self.table), heads, -1, width)[:, :, : self.span]

    def update(self, tensor: Tensor, plane: int, vectors: Tensor) -> Tensor:
        """Write `vectors` to a plane, and return that plane's slots, as `read` does."""
        self.write(tensor, plane, vectors)
        return self.read(tensor, plane)

    def _blocks_of_first_plane(self, tensor: Tensor) -> Tensor:
        """Return the index [rows, heads, pages] of each block of the rows' pages in plane 0."""
        _, planes, heads, _, _ = tensor.shape
        key = (planes, heads, tensor.device)
        if key not in self._block_indices:
            page_starts = self.table.to(tensor.device)[:, None] * (planes * heads)
            head_offsets = torch.arange(heads, device=tensor.device)[:, None]
            self._block_indices[key] = page_starts + head_offsets
        return self._block_indices[key]

    @cached_property
    def _pages_and_offsets(self) -> tuple[Tensor, Tensor]:
        """The page [rows, tokens] of each slot that this pass writes, and its offset there."""
        return self.table.gather(1, self.slots // PAGE), self.slots % PAGE
