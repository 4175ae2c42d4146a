"""The tree attention mask: a node attends to the text so far, to its ancestors and to itself.

A node's position is the length of the text plus its depth, so siblings share a position. The
target therefore scores every path of a tree in one forward pass, as if each path ran alone.
Plain text is the special case of a chain, whose mask is the usual causal one.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from eagle.core.tensors import take


@dataclass(frozen=True)
class TreeMask:
    """The positions and the attention mask of the tokens of one forward pass.

    A cache holds each row's committed prefix, and then scratch slots for the tree. The forward's
    tokens fill the last scratch slots. Any earlier ones hold the upper levels of a growing tree.
    """

    depths: Tensor  # [rows, slots] Each scratch slot's position, counted from the prefix's end.
    visible: Tensor  # [rows, tokens, slots] The scratch slots that each token attends to.
    is_causal: bool = False  # The tokens are known to be a chain.

    @staticmethod
    def of_tree(parents: Tensor, levels: int) -> "TreeMask":
        """Return the mask of whole trees, given each node's parent [rows, nodes]."""
        visible = itself = _identity(parents)
        for _ in range(levels):
            visible = itself | take(visible, parents)
        return TreeMask(visible.sum(2) - 1, visible, is_causal=parents.shape[1] == 1)

    @staticmethod
    def causal(rows: int, tokens: int, device: torch.device) -> "TreeMask":
        depths = torch.arange(tokens, device=device)
        visible = depths[:, None] >= depths
        return TreeMask(depths.expand(rows, -1), visible.expand(rows, -1, -1), is_causal=True)

    @staticmethod
    def empty(rows: int, device: torch.device) -> "TreeMask":
        """Start a tree whose root is the last token of the prefix."""
        visible = torch.empty(rows, 1, 0, dtype=torch.bool, device=device)
        return TreeMask(torch.empty(rows, 0, dtype=torch.long, device=device), visible)

    def below(self, parents: Tensor, depth: int) -> "TreeMask":
        """Return the mask of the next level. `parents` [rows, nodes] index this mask's tokens."""
        return TreeMask(
            torch.cat([self.depths, torch.full_like(parents, depth)], 1),
            torch.cat([take(self.visible, parents), _identity(parents)], 2),
        )

    def positions(self, lengths: Tensor) -> Tensor:
        """Return the tokens' positions [rows, tokens] after prefixes of `lengths` [rows]."""
        return lengths[:, None] + self.depths[:, -self.visible.shape[1] :]

    def key_positions(self, lengths: Tensor, span: int) -> Tensor:
        """Return each slot's position [rows, span]. A node's is the row's length plus its depth."""
        slots = torch.arange(span, device=lengths.device).repeat(len(lengths), 1)
        scratch = lengths[:, None] + slots[:, : self.depths.shape[1]]
        return slots.scatter_(1, scratch, lengths[:, None] + self.depths)

    def dense(self, lengths: Tensor, span: int, window: int | None = None) -> Tensor:
        """Return which of the cache's first `span` slots each token sees: [rows, tokens, span]."""
        _, tokens, scratch_slots = self.visible.shape
        slots = torch.arange(span, device=lengths.device)
        scratch = lengths[:, None] + slots[:scratch_slots]
        seen = (slots < lengths[:, None])[:, None].repeat(1, tokens, 1)
        seen.scatter_(2, scratch[:, None].expand(-1, tokens, -1), self.visible)
        if window is None:
            return seen
        keys = self.key_positions(lengths, span)
        return seen & (self.positions(lengths)[:, :, None] - keys[:, None] < window)


def _identity(parents: Tensor) -> Tensor:
    rows, nodes = parents.shape
    return torch.eye(nodes, dtype=torch.bool, device=parents.device).expand(rows, -1, -1)
