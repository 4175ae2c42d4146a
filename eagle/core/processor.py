"""The interface of a logits processor, which changes the target's scores before the rule."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from eagle.core.frontier import TokenPath
from eagle.core.records import Generation
from eagle.core.tensors import to_device
from eagle.core.tree import Tree


@dataclass(frozen=True)
class Nodes:
    """One row's tree. Each node stands for a text: the answer so far, and the drafts down to it."""

    answer: Generation
    tree: Tree
    row: int

    @cached_property
    def positions(self) -> Tensor:
        """[nodes] The position of the token after each node."""
        return self.answer.length + self.tree.depths[self.row]

    @cached_property
    def paths(self) -> dict[int, TokenPath]:
        """The drafts from the root down to each valid node. Reading them waits for the device."""
        return paths_of(self.tree, self.row)

    def last_tokens(self, count: int) -> TokenPath:
        """Return up to `count` tokens of the text, which end with the root."""
        if count == 0:
            return ()
        return (*self.answer.request.prompt[-count:], *self.answer.tokens[-count:])[-count:]

    def counts(self, text: Sequence[int], vocab_size: int) -> tuple[Tensor, Tensor]:
        """Count tokens in `text` and a node's drafts. Return ids [k], and the counts [nodes, k].

        The ids may repeat. Every token that is not among them has a count of 0.
        """
        drafts = self.tree.tokens[self.row, 1:]
        known = to_device(text, drafts.device)
        ids = torch.cat([known, drafts])
        in_text = known.new_zeros(vocab_size).index_add_(0, known, torch.ones_like(known))
        on_path = self.tree.ancestors[self.row, :, 1:].float() @ (drafts[:, None] == ids).float()
        return ids, in_text[ids] + on_path


class LogitsProcessor(ABC):
    """It serves one answer. A node must get the scores that plain decoding gives its text."""

    @abstractmethod
    def __call__(self, nodes: Nodes, logits: Tensor) -> None:
        """Change `logits` [nodes, vocab] in place. They are float32 or wider."""


def paths_of(tree: Tree, row: int) -> dict[int, TokenPath]:
    paths: dict[int, TokenPath] = {0: ()}
    if tree.tokens.shape[1] > 1:
        columns = torch.stack([tree.tokens[row], tree.parents[row], tree.valid[row]], 1).tolist()
        for node, (token, parent, is_valid) in enumerate(columns[1:], 1):
            if is_valid:
                paths[node] = (*paths[parent], token)
    return paths
