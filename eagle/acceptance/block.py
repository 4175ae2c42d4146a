"""Block verification on a chain, and traversal verification, which extends it to a tree.

Speculative sampling judges each draft by itself. This rule judges a whole path at once, from the
leaf upwards, so a draft that the target finds likely can make up for a less likely draft earlier on
the path. The output follows the target's distribution, and on average no fewer drafts are accepted.

Each node has a weight w, which is the probability that its path is accepted. The root has w = 1.
With the target's distribution p and the drafter's q at a node, its child x has the weight

    w(x) = min(1, w * p(x) / q(x))

The tree is walked depth first. If nothing is accepted at or below x, the parent of x updates its p,
q and w before it tries its next child:

    mass = sum(max(w * p - q, 0))
    p   <- max(w * p - q, 0) / mass
    q   <- normalize(q without x)
    w   <- mass / (mass + 1 - w)

A node with no child left is accepted with probability w, and the round's last token is then drawn
from that node's p.

The papers are Sun et al. (arXiv 2403.10444) and Weng et al. (arXiv 2505.12398).
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from eagle.acceptance.rejection import draw_after, passes_as_only_child, residual, uniform_per_node
from eagle.core.noise import Noise
from eagle.core.rule import AcceptRule, Verdict
from eagle.core.sampling import Sampler
from eagle.core.tensors import take, to_device
from eagle.core.tree import Tree


class BlockRule(AcceptRule):
    """Block or traversal verification. Each row's tree is walked by itself, on the host."""

    lossless = True
    children = "sampled"

    def is_exact(self, sampler: Sampler) -> bool:
        return sampler.is_greedy

    def __call__(self, tree: Tree, logits: Tensor, sampler: Sampler, noise: Noise) -> Verdict:
        target_probs = sampler.scores(logits).softmax(-1)  # [rows, nodes, vocab]
        uniforms = uniform_per_node(tree, noise)
        # This mask is only for the statistic `Verdict.passed`, and decides nothing. A draft
        # *passes* if it would be accepted when judged alone, whatever happens to its ancestors.
        passes = passes_as_only_child(tree, target_probs, uniforms)

        path_ends = []
        for traversal in _traversals(tree, target_probs, uniforms):
            path_end = traversal.visit(node=0, weight=1.0)
            assert path_end is not None  # The root's weight stays 1, so the root is never rejected.
            path_ends.append(path_end)

        last = to_device([path_end.node for path_end in path_ends], logits.device)
        next_token_probs = torch.stack([path_end.next_token_probs for path_end in path_ends])
        next_token = draw_after(tree, last, next_token_probs, noise)

        # An accepted draft always counts as passed, even if it would have been rejected when judged
        # alone. The root is on the path too, but is not a draft.
        is_on_accepted_path = take(tree.ancestors, last[:, None])[:, 0]
        passes |= tree.drafted(among=is_on_accepted_path)
        return Verdict(last=last, next_token=next_token, passed=passes.sum(1))


class _PathEnd(NamedTuple):
    """The last accepted node of one row, and the distribution [vocab] of the token after it."""

    node: int
    next_token_probs: Tensor


@dataclass
class _Traversal:
    """The depth-first walk through one row's tree. Every field is indexed by node."""

    tokens: list[int]
    children: dict[int, list[int]]  # Siblings are in the order in which they were sampled.
    uniforms: list[float]
    target_probs: Tensor  # [nodes, vocab]
    draft_probs: Tensor | None  # [nodes, vocab], or None if the children were not sampled.

    def visit(self, node: int, weight: float) -> _PathEnd | None:
        """Try to accept a path that ends at `node` or below it, and return None if none is.

        The probability of accepting a path is `weight`, on average over all the subtrees that the
        drafter could have sampled below `node`.
        """
        p = self.target_probs[node]
        q = None if self.draft_probs is None else self.draft_probs[node]

        for child in self.children[node]:
            if weight == 0:
                return None

            # A child that was not sampled was certain to be drafted, so its q is one-hot.
            token = self.tokens[child]
            one_hot = torch.zeros_like(p)
            one_hot[token] = 1.0
            proposal = one_hot if q is None else q

            child_weight = min(1.0, weight * float(p[token] / proposal[token]))
            path_end = self.visit(child, child_weight)
            if path_end is not None:
                return path_end

            # The child's whole subtree was rejected. Update p, q and the weight for the next
            # sibling, by the formulas at the top of this file.
            weighted_p = weight * p
            residual_mass = float((weighted_p - proposal).clamp_(min=0).sum())
            p = residual(weighted_p, proposal)
            if q is not None:
                q = residual(q, one_hot)
            if weight < 1:  # A weight of 1 stays 1. The formula could give 0 / 0 for it.
                weight = residual_mass / (residual_mass + 1 - weight)

        if self.uniforms[node] < weight:
            return _PathEnd(node, p)
        return None


def _traversals(tree: Tree, target_probs: Tensor, uniforms: Tensor) -> list[_Traversal]:
    """Copy the trees' structure to the host, and return a traversal for each row."""
    tokens = tree.tokens.tolist()
    parents = tree.parents.tolist()
    is_draft = tree.drafted().tolist()
    host_uniforms = uniforms.tolist()

    traversals = []
    for row in range(len(tokens)):
        children: dict[int, list[int]] = defaultdict(list)
        for node, parent in enumerate(parents[row]):
            if is_draft[row][node]:
                children[parent].append(node)

        traversal = _Traversal(
            tokens=tokens[row],
            children=children,
            uniforms=host_uniforms[row],
            target_probs=target_probs[row],
            draft_probs=None if tree.sampled_from is None else tree.sampled_from[row],
        )
        traversals.append(traversal)
    return traversals
