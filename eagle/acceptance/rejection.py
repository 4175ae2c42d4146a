"""Speculative sampling: keep a child x with probability min(1, p(x) / q(x)).

p is the target's distribution and q is the drafter's. After a rejection, p becomes the normalized
max(p - q, 0), and the next sibling is tried against that. Siblings are sampled without
replacement, so q loses each rejected token too. A child that was not sampled has q(x) = 1.

The output follows the target's distribution, but its tokens differ from those that plain sampling
draws with the same seed.
"""

import torch
from torch import Tensor

from eagle.core.noise import Noise
from eagle.core.rule import AcceptRule, Verdict
from eagle.core.sampling import Sampler
from eagle.core.tensors import take
from eagle.core.tree import Tree


class RejectionRule(AcceptRule):
    lossless = True
    children = "sampled"

    def is_exact(self, sampler: Sampler) -> bool:
        return sampler.is_greedy

    def __call__(self, tree: Tree, logits: Tensor, sampler: Sampler, noise: Noise) -> Verdict:
        target = sampler.scores(logits).softmax(-1)  # [rows, nodes, vocab]
        draft = tree.sampled_from
        rows = torch.arange(len(logits), device=logits.device)
        uniform, passes = own_tests(tree, target, noise)

        node, untried = torch.zeros_like(rows), tree.drafted()
        p, q = target[:, 0], None if draft is None else draft[:, 0]
        while (children := untried & (tree.parents == node[:, None])).any():
            trying, child = children.max(1)  # The first child that has not been tried.
            token = tree.tokens[rows, child]
            one_hot = torch.zeros_like(p).scatter_(1, token[:, None], 1.0)
            source = one_hot if q is None else q
            kept = trying & (uniform[rows, child] * source[rows, token] < p[rows, token])
            untried[rows, child] &= ~trying
            passes[rows, child] |= kept
            node = child.where(kept, node)
            p = residual(p, source).where((trying & ~kept)[:, None], p)
            p = target[rows, child].where(kept[:, None], p)  # A new level starts from a fresh p.
            if draft is not None:
                q = draft[rows, child].where(kept[:, None], residual(source, one_hot))

        depths = take(tree.depths, node[:, None])
        drawn = (p.log() + noise.after_each(depths, int(depths.max()))[:, 0]).argmax(1)
        return Verdict(node, drawn, passes.sum(1))


def own_tests(tree: Tree, target: Tensor, noise: Noise) -> tuple[Tensor, Tensor]:
    """Return each node's random number, and whether it would pass as its parent's only child."""
    # Padding depends on the other rows, so it is skipped when the random numbers are assigned.
    uniform = noise.independent("accept").uniform(tree.valid.shape[1])
    uniform = take(uniform, tree.valid.cumsum(1) - 1)
    q = 1.0 if tree.sampled_from is None else tree.of_tokens(tree.sampled_from)
    return uniform, tree.drafted(uniform * q < tree.of_tokens(target))


def residual(whole: Tensor, part: Tensor) -> Tensor:
    """Return the normalized max(whole - part, 0), or `whole` if rounding leaves nothing."""
    rest = (whole - part).clamp_(min=0)
    mass = rest.sum(-1, keepdim=True)
    return (rest / mass).where(mass > 0, whole)
