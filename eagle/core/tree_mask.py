"""The tree attention mask: a node attends to the text so far, to its ancestors and to itself.

A node's position is the length of the text plus its depth, so siblings share a position. The
target therefore scores every path of a tree in one forward pass, as if each path ran alone.

    root -+- a --- c                root  a  b  c    position
          +- b               root    x                length
                             a       x    x           length + 1
                             b       x       x        length + 1
                             c       x    x     x     length + 2

Plain text is the special case of a chain, whose mask is the usual causal one.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from eagle.core.tensors import take


@dataclass(frozen=True)
class TreeMask:
    """The positions and the attention mask of the tokens in one forward pass.

    In the cache, each row's committed text is followed by scratch slots for the tree. The tokens of
    this pass go into the last of those slots. The target verifies a whole tree at once, so its
    tokens fill all of them. A drafter runs one level at a time, so the earlier slots hold the
    levels above. Every token sees the whole committed text, which this mask therefore leaves out.
    """

    depths: Tensor
    """`[rows, slots]` Each scratch slot's position, counted from the end of the committed text."""
    visible: Tensor
    """`[rows, tokens, slots]` Whether each token of this pass attends to each scratch slot."""
    is_causal: bool = False
    """Whether the tokens are known to form a chain, which allows faster attention kernels."""

    @staticmethod
    def of_tree(parents: Tensor, levels: int) -> "TreeMask":
        """Return the mask of whole trees, given each node's parent `[rows, nodes]`."""
        itself = _each_node_sees_itself(parents)
        visible = itself
        # A node sees itself and whatever its parent sees. Each iteration adds one more level of
        # ancestors.
        for _ in range(levels):
            visible = itself | take(visible, parents)
        depths = visible.sum(2) - 1
        return TreeMask(depths, visible, is_causal=parents.shape[1] == 1)

    @staticmethod
    def causal(rows: int, tokens: int, device: torch.device) -> "TreeMask":
        """Return the mask of plain text, in which each token sees those before it."""
        depths = torch.arange(tokens, device=device)
        visible = depths[:, None] >= depths
        return TreeMask(depths.expand(rows, -1), visible.expand(rows, -1, -1), is_causal=True)

    @staticmethod
    def empty(rows: int, device: torch.device) -> "TreeMask":
        """Return the mask of a tree without drafts. The method `below` adds one level at a time.

        The mask has one token, the root, but no scratch slots, because the root is already in the
        drafter's committed text. So `visible` is `[rows, 1, 0]`. `depths` has an entry for each
        scratch slot, not for each token, so it is `[rows, 0]`.
        """
        depths = torch.empty(rows, 0, dtype=torch.long, device=device)
        visible = torch.empty(rows, 1, 0, dtype=torch.bool, device=device)
        return TreeMask(depths, visible)

    def below(self, parents: Tensor, depth: int) -> "TreeMask":
        """Return the mask of the next level, whose nodes are at `depth`.

        `parents` `[rows, nodes]` gives each new node's parent, as an index into this mask's tokens.

        The new mask's tokens are only the new nodes. Its scratch slots are the earlier levels'
        slots, followed by one for each new node.
        """
        depths = torch.cat([self.depths, torch.full_like(parents, depth)], 1)  # [rows, slots]
        # A new node sees the earlier slots that its parent sees, and its own slot.
        visible = torch.cat([take(self.visible, parents), _each_node_sees_itself(parents)], 2)
        return TreeMask(depths, visible)

    def positions(self, lengths: Tensor) -> Tensor:
        """Return each token's position `[rows, tokens]`, given the texts' `lengths` `[rows]`."""
        # `depths` begins with any nodes that earlier passes ran. This pass's tokens come last.
        token_count = self.visible.shape[1]
        return lengths[:, None] + self.depths[:, -token_count:]

    def key_positions(self, lengths: Tensor, span: int) -> Tensor:
        """Return the position of each of the cache's first `span` slots: `[rows, span]`.

        A committed token's position equals its slot number. A tree node's position is the text's
        length plus its depth.
        """
        slots = torch.arange(span, device=lengths.device).repeat(len(lengths), 1)
        scratch_slots = lengths[:, None] + slots[:, : self.depths.shape[1]]
        return slots.scatter_(1, scratch_slots, lengths[:, None] + self.depths)

    def dense(self, lengths: Tensor, span: int, window: int | None = None) -> Tensor:
        """Return the full mask `[rows, tokens, span]` over the cache's first `span` slots.

        With a sliding `window`, a token sees only keys that are fewer than `window` positions back.
        """
        # The scratch slots follow a row's committed text, and hold the tree. They outnumber this
        # pass's tokens if earlier passes ran the tree's upper levels.
        _, token_count, scratch_count = self.visible.shape
        slots = torch.arange(span, device=lengths.device)
        is_committed = slots < lengths[:, None]
        visible = is_committed[:, None].repeat(1, token_count, 1)
        scratch_slots = lengths[:, None] + slots[:scratch_count]
        visible.scatter_(2, scratch_slots[:, None].expand(-1, token_count, -1), self.visible)
        if window is None:
            return visible
        distances = self.positions(lengths)[:, :, None] - self.key_positions(lengths, span)[:, None]
        return visible & (distances < window)


def _each_node_sees_itself(parents: Tensor) -> Tensor:
    """Return the mask [rows, nodes, nodes] in which each node sees only itself."""
    rows, nodes = parents.shape
    return torch.eye(nodes, dtype=torch.bool, device=parents.device).expand(rows, -1, -1)
