"""The interface of an acceptance rule, and the steps that rules have in common."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from eagle.core.noise import Noise
from eagle.core.ranking import first_largest
from eagle.core.sampling import Sampler
from eagle.core.tensors import take
from eagle.core.tree import Tree

# A node's children are the drafter's likeliest tokens, its likeliest tokens after the target's
# sampling noise is added, or a sample from its distribution.
ChildSelection = Literal["likeliest", "shared_noise", "sampled"]


@dataclass(frozen=True)
class Verdict:
    last: Tensor  # [rows] The deepest accepted node. It is 0 if every draft was rejected.
    next_token: Tensor  # [rows] The target's own token after that node.
    passed: Tensor  # [rows] How many drafts pass the rule, even below a rejected parent.


class AcceptRule(ABC):
    """A pure function that picks the accepted path of a verified tree."""

    lossless: bool = False  # The output always follows the target's distribution.
    children: ChildSelection = "likeliest"  # How the drafts are chosen when sampling.
    reads_q: bool = False  # It needs `Tree.q`, however the children are chosen.
    capturable: bool = False  # It never reads a tensor from the host, so a CUDA graph can hold it.
    needs_whole_batch: bool = False  # It must choose every token, for all the rows at once.

    def is_exact(self, sampler: Sampler) -> bool:
        """Say whether the output equals plain decoding's, token for token, under `sampler`.

        Where it does, the engine runs the exact rule in place of this one.
        """
        return False

    @abstractmethod
    def __call__(self, tree: Tree, logits: Tensor, sampler: Sampler, noise: Noise) -> Verdict:
        """`logits` [rows, nodes, vocab] are the target's, after each node of `tree`."""


def target_tokens(tree: Tree, logits: Tensor, sampler: Sampler, noise: Noise) -> Tensor:
    """Return the token that plain decoding would emit after each node: [rows, nodes]."""
    scores = sampler.scores(logits)
    if not sampler.is_greedy:
        scores += noise.after_each(tree.depths, tree.levels)
    return first_largest(scores, may_read=sampler.may_read)


def longest_path(tree: Tree, passes: Tensor, next_tokens: Tensor) -> Verdict:
    """Accept the longest path on which every draft `passes` [rows, nodes].

    Of several such paths, the one that comes first in the tree wins. `next_tokens` [rows, nodes]
    gives the token to emit after each node.
    """
    passes = tree.drafted(passes)
    last = (tree.depths * tree.reached(passes)).argmax(1)
    return Verdict(last, take(next_tokens, last[:, None])[:, 0], passed=passes.sum(1))
