"""Block verification on a chain, and traversal verification on a tree. A chain is a special case.

Speculative sampling judges each draft by itself. Here a whole path is judged at once, from the leaf
upwards, so a token that the target likes can make up for an earlier one that it likes less. The
output follows the target's distribution, and on average no fewer drafts are accepted.

The papers are Sun et al. (arXiv 2403.10444) and Weng et al. (arXiv 2505.12398).
"""

from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor

from eagle.acceptance.rejection import own_tests, residual
from eagle.core.noise import Noise
from eagle.core.rule import AcceptRule, Verdict
from eagle.core.sampling import Sampler
from eagle.core.tensors import take, to_device
from eagle.core.tree import Tree


class BlockRule(AcceptRule):
    lossless = True
    children = "sampled"

    def is_exact(self, sampler: Sampler) -> bool:
        return sampler.is_greedy

    def __call__(self, tree: Tree, logits: Tensor, sampler: Sampler, noise: Noise) -> Verdict:
        target, draft = sampler.scores(logits).softmax(-1), tree.sampled_from
        uniform, passes = own_tests(tree, target, noise)
        nodes = (each.tolist() for each in (tree.tokens, tree.parents, tree.drafted(), uniform))
        ends = []
        for row, (tokens, parents, drafted, numbers) in enumerate(zip(*nodes, strict=True)):
            children = defaultdict[int, list[int]](list)
            for node, parent in enumerate(parents):
                children[parent] += [node] * drafted[node]
            q = None if draft is None else draft[row]
            end = _Traversal(tokens, children, numbers, target[row], q).visit(0, 1.0)
            assert end is not None  # The root's chance stays 1.
            ends.append(end)
        last = to_device([node for node, _ in ends], logits.device)
        depths = take(tree.depths, last[:, None])
        gumbel = noise.after_each(depths, int(depths.max()))[:, 0]
        drawn = (torch.stack([p for _, p in ends]).log() + gumbel).argmax(1)
        passes |= tree.drafted(take(tree.ancestors, last[:, None])[:, 0])
        return Verdict(last, drawn, passes.sum(1))


@dataclass
class _Traversal:
    """One row's tree."""

    tokens: list[int]
    children: dict[int, list[int]]  # They are in the order in which they were sampled.
    uniform: list[float]
    target: Tensor  # [nodes, vocab]
    draft: Tensor | None  # A child that was not sampled has q(x) = 1.

    def visit(self, node: int, chance: float) -> tuple[int, Tensor] | None:
        """Accept `node` or a node below it. Over all their drafts, that happens with `chance`.

        Return that node, and the distribution of the token after it.
        """
        p, q = self.target[node], None if self.draft is None else self.draft[node]
        for child in self.children[node] if chance else ():
            token = self.tokens[child]
            one_hot = torch.zeros_like(p)
            one_hot[token] = 1.0
            source = one_hot if q is None else q
            if end := self.visit(child, min(1.0, chance * float(p[token] / source[token]))):
                return end
            left = float((chance * p - source).clamp_(min=0).sum())
            p, q = residual(chance * p, source), None if q is None else residual(q, one_hot)
            if not (chance := left / (left + 1 - chance) if chance < 1 else 1.0):
                break
        return (node, p) if self.uniform[node] < chance else None
