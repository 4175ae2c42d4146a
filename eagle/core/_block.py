"""The layout of a block of tokens that attends to a cached prefix."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Block:
    """Tokens written to a cache's scratch slots, which follow each row's committed prefix.

    Every token sees the whole prefix. The block fills the last of the scratch slots in use; any
    slots before it hold the earlier levels of a tree that is still growing.
    """

    depths: Tensor  # [rows, slots] position of each scratch slot, counted from the prefix's end
    visible: Tensor  # [rows, tokens, slots] the scratch slots that each token attends to
    is_causal: bool = False  # it is known to be a plain run of text

    @staticmethod
    def causal(rows: int, tokens: int, device: torch.device) -> "Block":
        depths = torch.arange(tokens, device=device)
        visible = depths[:, None] >= depths
        return Block(depths.expand(rows, -1), visible.expand(rows, -1, -1), is_causal=True)

    @staticmethod
    def empty(rows: int, device: torch.device) -> "Block":
        """The start of a tree whose root is the last token of the prefix."""
        visible = torch.empty(rows, 1, 0, dtype=torch.bool, device=device)
        return Block(torch.empty(rows, 0, dtype=torch.long, device=device), visible)

    def below(self, parents: Tensor, depth: int) -> "Block":
        """The tree's next level, whose `parents` [rows, nodes] index this block's tokens."""
        rows, nodes = parents.shape
        itself = torch.eye(nodes, dtype=torch.bool, device=parents.device).expand(rows, -1, -1)
        return Block(
            torch.cat([self.depths, torch.full_like(parents, depth)], 1),
            torch.cat([take(self.visible, parents), itself], 2),
        )


def uploaded(values: object, device: torch.device, dtype: torch.dtype = torch.long) -> Tensor:
    """Unlike `torch.tensor(values, device=device)`, this does not wait for the device."""
    return torch.tensor(values, dtype=dtype, device="cpu").to(device, non_blocking=True)


def take(values: Tensor, index: Tensor) -> Tensor:
    """Pick `index` [rows, k] along the second axis of `values` [rows, n, ...]."""
    if values.dim() == 2:
        return values.gather(1, index)
    rows, count, _ = values.shape  # whole vectors are copied, many times faster than by `gather`
    if rows > 1:
        index = index + torch.arange(0, rows * count, count, device=index.device)[:, None]
    return values.flatten(0, 1).index_select(0, index.flatten()).unflatten(0, index.shape)


def last_of(values: Tensor, counts: Sequence[int]) -> Tensor:
    """Each row's last entry before its padding, as [rows, 1, ...]."""
    return take(values, uploaded(counts, values.device)[:, None] - 1)
