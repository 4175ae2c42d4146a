"""Run the target on short branches that leave a text, as on-policy training needs.

A stretch of the text and the branches that leave it form one tree, whose *trunk* is the text. The
target verifies that tree in one pass. The trunk is then committed to the cache, and the next
stretch follows. So each token of the text runs once, however many branches come after it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from eagle.core.target import Decoder, ForwardBatch, encoded_inputs_of
from eagle.core.tree_mask import TreeMask
from eagle.options import MAX_NODES
from eagle.train.data.corpus import Sample

_MAX_TRUNK_TOKENS = 32


class Branch(NamedTuple):
    """Some tokens that continue a text from one of its positions."""

    parent: int
    """The index of the text's token that the branch follows. It must be at least 1."""
    tokens: list[int]


@torch.no_grad()
def states_of_branches(target: Decoder, sample: Sample, branches: Sequence[Branch]) -> list[Tensor]:
    """Return the target's last hidden states [tokens, hidden] along each branch of a text."""
    if not branches:
        return []
    text = sample.tokens.to(target.device)
    first_parent = min(branch.parent for branch in branches)
    end = max(branch.parent for branch in branches) + 1

    cache = target.new_cache(1, len(text))
    # Some targets also read a source text or audio. The prompt is built only to pass that on.
    inputs = encoded_inputs_of(target, sample.prompt(length=1))
    prefix = text[None, :first_parent]
    target.forward(ForwardBatch(tokens=prefix, cache=cache, counts=[first_parent], inputs=inputs))

    longest_branch = max(len(branch.tokens) for branch in branches)
    trunk_length = min(_MAX_TRUNK_TOKENS, MAX_NODES // (1 + longest_branch))
    states: dict[int, Tensor] = {}
    for start in range(first_parent, end, trunk_length):
        trunk = text[start : min(start + trunk_length, end)].tolist()
        tokens = list(trunk)
        parents = [0, *range(len(trunk) - 1)]  # The root counts as its own parent.
        nodes_by_branch = {}
        for number, branch in enumerate(branches):
            if start <= branch.parent < start + len(trunk):
                first_node = len(tokens)
                parents.append(branch.parent - start)
                parents.extend(range(first_node, first_node + len(branch.tokens) - 1))
                tokens.extend(branch.tokens)
                nodes_by_branch[number] = list(range(first_node, len(tokens)))

        mask = TreeMask.of_tree(text.new_tensor([parents]), levels=len(trunk) + longest_branch)
        tree = ForwardBatch(tokens=text.new_tensor([tokens]), cache=cache, mask=mask)
        node_states = target.forward(tree).features[0]
        for number, nodes in nodes_by_branch.items():
            states[number] = node_states[nodes]
        cache.commit(torch.arange(len(trunk), device=target.device)[None], [len(trunk)])
    return [states[number] for number in range(len(branches))]
