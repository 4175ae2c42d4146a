"""The interface of a logits processor, such as a repetition penalty or a JSON grammar.

A processor changes the target's logits before the acceptance rule sees them. In plain decoding it
looks at one text. In a tree, each node stands for a different text: the answer so far, followed by
the drafts on the path down to that node. `Nodes` describes all of those texts at once.
"""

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
    """One row's tree, together with the answer that it continues."""

    answer: Generation
    tree: Tree
    row: int

    @cached_property
    def positions(self) -> Tensor:
        """[nodes] The position in the text of the token that will follow each node."""
        return self.answer.length + self.tree.depths[self.row]

    @cached_property
    def paths(self) -> dict[int, TokenPath]:
        """The drafted tokens that lead to each valid node. Reading them waits for the device."""
        return paths_of(self.tree, self.row)

    def last_tokens(self, count: int) -> TokenPath:
        """Return the last `count` tokens of the prompt and the answer. The last is the root."""
        if count == 0:
            return ()
        recent = self.answer.request.prompt[-count:] + self.answer.tokens[-count:]
        return tuple(recent[-count:])

    def counts(self, text: Sequence[int], vocab_size: int) -> tuple[Tensor, Tensor]:
        """For each node, count how often each token occurs in `text` followed by the node's path.

        Return the token ids [ids], and their counts for each node [nodes, ids]. The ids are the
        tokens of `text` followed by all the tree's drafts, so an id may be listed more than once. A
        token that is not listed has a count of 0 at every node.
        """
        drafts = self.tree.tokens[self.row, 1:]
        text_tokens = to_device(text, drafts.device)
        ids = torch.cat([text_tokens, drafts])

        counts_in_text = text_tokens.new_zeros(vocab_size)
        counts_in_text.index_add_(0, text_tokens, torch.ones_like(text_tokens))

        is_on_path = self.tree.ancestors[self.row, :, 1:]  # [nodes, drafts]
        draft_has_id = drafts[:, None] == ids  # [drafts, ids]
        counts_on_path = is_on_path.float() @ draft_has_id.float()
        return ids, counts_in_text[ids] + counts_on_path


class LogitsProcessor(ABC):
    """Changes the logits of one answer.

    Each node must get the logits that plain decoding would get after that node's text. Otherwise
    speculation would change the output.
    """

    @abstractmethod
    def __call__(self, nodes: Nodes, logits: Tensor) -> None:
        """Change `logits` [nodes, vocab] in place. Their type is float32 or float64."""


def paths_of(tree: Tree, row: int) -> dict[int, TokenPath]:
    """Map each valid node of one row's tree to the drafted tokens that lead to it."""
    paths: dict[int, TokenPath] = {0: ()}
    if tree.tokens.shape[1] == 1:
        return paths
    # The three tensors are stacked, so that the host reads from the device only once.
    nodes = torch.stack([tree.tokens[row], tree.parents[row], tree.valid[row]], 1).tolist()
    for node, (token, parent, is_valid) in enumerate(nodes[1:], start=1):
        if is_valid:
            paths[node] = (*paths[parent], token)
    return paths
