"""Speculative sampling, which accepts or rejects one draft at a time from the root downwards.

Let p be the target's distribution at a node, and q the drafter's. A child x that was sampled from
q is kept with probability

    min(1, p(x) / q(x))

If x is kept, the walk moves down to it. If x is rejected, its next sibling is tried with

    p <- normalize(max(p - q, 0))
    q <- normalize(q without x)

where q loses x because siblings are sampled without replacement. When no sibling is left, the
round's last token is drawn from the current p. A child that was picked rather than sampled was
certain to be drafted, so it has q(x) = 1.

The output follows the target's distribution, but plain sampling draws different tokens with the
same seed.
"""

import torch
from torch import Tensor

from eagle.core.noise import Noise
from eagle.core.rule import AcceptRule, Verdict
from eagle.core.sampling import Sampler
from eagle.core.tensors import take
from eagle.core.tree import Tree


class RejectionRule(AcceptRule):
    """Speculative sampling on a chain or a tree. All the rows walk their trees together."""

    lossless = True
    children = "sampled"

    def is_exact(self, sampler: Sampler) -> bool:
        return sampler.is_greedy

    def __call__(self, tree: Tree, logits: Tensor, sampler: Sampler, noise: Noise) -> Verdict:
        target_probs = sampler.scores(logits).softmax(-1)  # [rows, nodes, vocab]
        draft_probs = tree.sampled_from  # This is None if the children were not sampled.
        rows = torch.arange(len(logits), device=logits.device)
        uniforms = uniform_per_node(tree, noise)
        # This mask is only for the statistic `Verdict.passed`, and decides nothing. A draft
        # *passes* if it would be accepted when tested alone, whatever happens to its ancestors.
        passes = passes_as_only_child(tree, target_probs, uniforms)

        # `node` is each row's last accepted node. `p` and `q` [rows, vocab] belong to that node.
        node = torch.zeros_like(rows)
        p = target_probs[:, 0]
        q = None if draft_probs is None else draft_probs[:, 0]
        untried = tree.drafted()  # This mask starts as every node but the root and the padding.

        while True:
            untried_children = untried & (tree.parents == node[:, None])
            if not untried_children.any():
                break

            # Test each row's first untried child. A row that has none left stays as it is.
            has_child, child = untried_children.max(1)
            token = tree.tokens[rows, child]
            one_hot = torch.zeros_like(p).scatter_(1, token[:, None], 1.0)
            proposal = one_hot if q is None else q
            is_accepted = has_child & (
                uniforms[rows, child] * proposal[rows, token] < p[rows, token]
            )
            is_rejected = has_child & ~is_accepted
            untried[rows, child] &= ~has_child
            passes[rows, child] |= is_accepted

            # A row that rejects its child goes on with the residual p and q. A row that accepts it
            # moves down, and takes the child's p and q.
            node = torch.where(is_accepted, child, node)
            p = torch.where(is_rejected[:, None], residual(p, proposal), p)
            p = torch.where(is_accepted[:, None], target_probs[rows, child], p)
            if draft_probs is not None:
                q_without_token = residual(proposal, one_hot)
                q = torch.where(is_accepted[:, None], draft_probs[rows, child], q_without_token)

        next_token = draw_after(tree, node, p, noise)
        return Verdict(last=node, next_token=next_token, passed=passes.sum(1))


def uniform_per_node(tree: Tree, noise: Noise) -> Tensor:
    """Return a uniform random number for each node's acceptance test: [rows, nodes].

    The n-th valid node gets the n-th number, so padding uses up none. A row's padding depends on
    the other rows of the batch, and must not change the row's random numbers.
    """
    uniforms = noise.independent("accept").uniform(tree.valid.shape[1])
    index_among_valid = tree.valid.cumsum(1) - 1
    return take(uniforms, index_among_valid)


def passes_as_only_child(tree: Tree, target_probs: Tensor, uniforms: Tensor) -> Tensor:
    """Return a mask [rows, nodes] of the drafts that would be accepted if each were tested alone.

    The mask is for the statistic `Verdict.passed`. That statistic includes drafts below a rejected
    node, which the walk from the root never tests.
    """
    # Look up p(x) and q(x) for each node's token x, in the distributions at the node's parent.
    p_of_token = tree.of_tokens(target_probs)
    q_of_token = 1.0 if tree.sampled_from is None else tree.of_tokens(tree.sampled_from)
    return tree.drafted(among=uniforms * q_of_token < p_of_token)


def residual(p: Tensor, q: Tensor) -> Tensor:
    """Return max(p - q, 0), normalized over the last axis, or p if rounding leaves no mass."""
    excess = (p - q).clamp_(min=0)
    mass = excess.sum(-1, keepdim=True)
    return torch.where(mass > 0, excess / mass, p)


def draw_after(tree: Tree, node: Tensor, probs: Tensor, noise: Noise) -> Tensor:
    """Sample the token after each row's `node` [rows] from `probs` [rows, vocab], by Gumbel-max."""
    depths = take(tree.depths, node[:, None])
    # The noise [rows, vocab] depends on the token's position in the text, and so on `node`'s depth.
    gumbel = noise.after_each(depths, deepest=int(depths.max()))[:, 0]
    return (probs.log() + gumbel).argmax(1)
