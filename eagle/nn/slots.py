"""The layout of a cache: which slot holds each token, and which slots each token attends to.

A slot holds one token's keys and values. A row's first slots hold its committed text, which is
certain to stay. The scratch slots after them hold the tokens of the present round. The slots are
stored in pages, each of which has `PAGE` slots. A plane is the part of a page that holds one
layer's keys, or one layer's values. So a cache's tensor is [pages, planes, heads, PAGE, width].

Attention covers the same number of slots in every row, from slot 0 on. That number is the *span*.
"""

import copy
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from eagle.core.drafter import Committed
from eagle.core.pages import PAGE, PageTable
from eagle.core.static_shapes import FixedRows
from eagle.core.tree_mask import TreeMask

CHUNK = 512  # A prefill runs this many tokens of a row at a time, which limits its memory.


class SlotCache(PageTable):
    """A `PageTable` that also supports prefilling in chunks and the capture of CUDA graphs."""

    # This is set only while a CUDA graph is captured. A forward pass then reads the rows' lengths
    # and pages from these tensors, whose addresses never change.
    fixed_rows: FixedRows | None = None

    @property
    def chunk(self) -> int:
        """The number of tokens of each row that a prefill runs at a time."""
        return CHUNK

    @property
    def per_row_tensors(self) -> tuple[Tensor, ...]:
        """The tensors [rows] that describe each row to a forward pass.

        The first holds the rows' lengths, and a subclass may add more. While a CUDA graph is
        captured, the result is the graph's own copies of those tensors, from `fixed_rows`.
        """
        return self.fixed_rows.numbers if self.fixed_rows else (self.lengths,)

    def make_room_for_graph(self, rows: int, scratch: int) -> None:
        """Give each row room for `scratch` scratch slots, before a CUDA graph runs on the cache.

        `rows` is the graph's batch size. This class ignores it, because its scratch slots lie in
        ordinary pages. `StateCache` needs it to size the buffers whose addresses the graph holds.
        """
        self.make_room(scratch)

    def chunks(self, counts: Sequence[int]) -> Iterator[tuple[slice, TreeMask]]:
        """Append `counts[row]` tokens of a right-padded text to each row, a chunk at a time.

        Each item is a slice of the text's token axis, and a causal mask. The caller must run its
        model on that slice under that mask. A chunk is committed when the caller asks for the next
        one.
        """
        longest = max(counts)
        for start in range(0, longest, self.chunk):
            width = min(self.chunk, longest - start)
            yield slice(start, start + width), TreeMask.causal(len(counts), width, self.device)

            remaining = [max(count - start, 0) for count in counts]
            # Without a path, a commit takes each row's first scratch slots, in order.
            self.commit(path=None, counts=[min(count, width) for count in remaining])

    @contextmanager
    def rows_apart(self) -> Iterator[list[Self]]:
        """Give each row a cache of its own within this context, and join them again afterwards."""
        row_count = len(self.host_lengths)
        caches = [copy.copy(self) for _ in range(row_count)]
        for row, cache in enumerate(caches):
            cache.keep_rows([row])
        yield caches
        self.keep_rows([])
        for cache in caches:
            self.join(cache)

    def restore_shared_prefixes(self, committed: Committed) -> list[int]:
        """Fill the rows of a drafter's cache with any saved prefixes that match their prompts.

        Return how many tokens each row now has in the cache. The drafter need not run those again.
        The number may be less than the matching length, because a recurrent model can resume only
        at a length where it saved its state.
        """
        num_cached_tokens = [0] * len(committed.counts)
        # `shared` holds each row's saved prefix that matches its prompt, or None.
        for row, prefix in enumerate(committed.shared):
            if prefix:
                # `restore` also calls `reusable`, so it restores just this many tokens.
                num_cached_tokens[row] = prefix.saved.reusable(prefix.length)
                self.restore(row, prefix.saved, prefix.length)
        return num_cached_tokens

    @contextmanager
    def fixed(self, rows: FixedRows) -> Iterator[None]:
        """Within this context, forward passes use the tensors in `rows`, for graph capture."""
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
            # A CUDA graph is being captured, so the pass must read the graph's own input tensors.
            self.span = cache.fixed_rows.span
            self.lengths = cache.fixed_rows.numbers[0]  # The first per-row tensor has the lengths.
            self.table = cache.fixed_rows.table
        else:
            scratch_slots = mask.depths.shape[1]
            cache.make_room(scratch_slots)
            self.span = cache.longest + scratch_slots
            self.lengths = cache.lengths
            self.table = cache.table(self.span)
        # `read` caches its indices here, because all the layers that share a tensor can use them.
        self._read_indices: dict[Hashable, Tensor] = {}

    @cached_property
    def scratch(self) -> Tensor:
        """All the scratch slots [rows, slots], including the slots of a tree's upper levels."""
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
        """The text position of the token in each slot that attention covers: [rows, span]."""
        return self.mask.key_positions(self.lengths, self.span)

    def additive_mask(
        self, window: int | None, dtype: torch.dtype, masked_score: float = -torch.inf
    ) -> Tensor:
        """Return a mask [rows, 1, tokens, span]: 0 at visible slots, `masked_score` at the rest."""
        is_visible = self.mask.dense(self.lengths, self.span, window)
        mask = torch.full_like(is_visible, masked_score, dtype=dtype)
        return mask.masked_fill_(is_visible, 0.0)[:, None]

    def write(self, tensor: Tensor, plane: int, vectors: Tensor) -> None:
        """Write new keys or values to this pass's slots in one plane of a `PageStore`'s `tensor`.

        `vectors` is [rows, heads, tokens, width].
        """
        pages, offsets = self._pages_and_offsets
        # The layers of a model that is split over devices keep their tensors on those devices.
        pages = pages.to(tensor.device)
        offsets = offsets.to(tensor.device)
        tensor[:, plane][pages, :, offsets] = vectors.transpose(1, 2)

    def read(self, tensor: Tensor, plane: int) -> Tensor:
        """Return the rows' keys or values in a plane of `tensor`: [rows, heads, span, width]."""
        _, _, heads, _, width = tensor.shape
        # Flattening [pages, planes, heads] gives a list of blocks, each of which holds one head's
        # PAGE slots. A plane has `heads` blocks in a page. So after the first `plane * heads`
        # blocks are skipped, the indices of plane 0 point into `plane`.
        blocks = tensor.view(-1, PAGE * width)[plane * heads :]
        gathered = blocks.index_select(0, self._blocks_of_first_plane(tensor).flatten())
        return gathered.view(len(self.table), heads, -1, width)[:, :, : self.span]

    def update(self, tensor: Tensor, plane: int, vectors: Tensor) -> Tensor:
        """Write `vectors` to a plane, and return that plane's slots, as `read` does."""
        self.write(tensor, plane, vectors)
        return self.read(tensor, plane)

    def _blocks_of_first_plane(self, tensor: Tensor) -> Tensor:
        """Return the indices [rows, heads, pages] of the rows' blocks in plane 0 of `tensor`.

        A block is one `tensor[page, plane, head]`. The blocks are numbered as if those three axes
        were flattened into one.
        """
        _, planes, heads, _, _ = tensor.shape
        key = (planes, heads, tensor.device)
        if key not in self._read_indices:
            page_starts = self.table.to(tensor.device)[:, None] * (planes * heads)
            head_offsets = torch.arange(heads, device=tensor.device)[:, None]
            self._read_indices[key] = page_starts + head_offsets
        return self._read_indices[key]

    @cached_property
    def _pages_and_offsets(self) -> tuple[Tensor, Tensor]:
        """The page [rows, tokens] of each slot that this pass writes, and its offset there."""
        return self.table.gather(1, self.slots // PAGE), self.slots % PAGE
