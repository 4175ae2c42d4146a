"""The interface of an acceptance rule, and the two steps that most rules are made of.

After the target has scored a tree, a rule decides how much of the tree to keep. Most rules compute
a mask of the drafts that pass some test. They then give `longest_path` that mask and the result of
`target_tokens`.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from eagle.core.noise import Noise
from eagle.core.ranking import first_largest
from eagle.core.sampling import Sampler
from eagle.core.tensors import take
from eagle.core.tree import Tree

# There are three ways to choose a node's children from a drafter's distribution:
# - "likeliest" takes the tokens with the highest probabilities.
# - "shared_noise" first adds the noise with which the target will sample at that position.
# - "sampled" draws tokens at random, without replacement, as rejection sampling needs.
ChildSelection = Literal["likeliest", "shared_noise", "sampled"]


@dataclass(frozen=True)
class Verdict:
    """An acceptance rule's decision for each row."""

    last: Tensor
    """`[rows]` The deepest accepted node. It is the root, node 0, if no draft was accepted."""
    next_token: Tensor
    """`[rows]` The token that the target itself adds after that node."""
    passed: Tensor
    """`[rows]` How many drafts pass the rule, counting those below a rejected node."""


class AcceptRule(ABC):
    """Picks the accepted path of a verified tree. A rule keeps no state between rounds."""

    lossless: bool = False
    """Whether the output always follows the target's own distribution."""
    children: ChildSelection = "likeliest"
    """How the engine chooses each node's children when the temperature is above 0."""
    reads_q: bool = False
    """Whether the rule always needs the drafter's distributions, in `Tree.q`.

    Otherwise the engine records them only when the children are sampled.
    """
    capturable: bool = False
    """Whether a CUDA graph can replay the rule. For that, it must never read a tensor's values."""
    needs_whole_batch: bool = False
    """Whether the rule must see all the rows at once.

    Such a rule also runs when nothing was drafted, so it picks each answer's first token too.
    """

    def is_exact(self, sampler: Sampler) -> bool:
        """Say whether the output under `sampler` equals plain decoding's, token for token.

        If so, the engine runs the exact rule in place of this rule.
        """
        return False

    @abstractmethod
    def __call__(self, tree: Tree, logits: Tensor, sampler: Sampler, noise: Noise) -> Verdict:
        """Judge `tree`, given the target's `logits` `[rows, nodes, vocab]` after each node.

        Take all randomness from `noise`, so that a row's result does not depend on its batch.
        """


def target_tokens(tree: Tree, logits: Tensor, sampler: Sampler, noise: Noise) -> Tensor:
    """Return the token that plain decoding would emit after each node: `[rows, nodes]`."""
    if not sampler.is_greedy and sampler.may_read and noise.picker:
        # The picker computes the same as the lines below. It applies a temperature, but no filter.
        keys = take(noise.keys(depths=tree.levels + 1), tree.depths)
        if sampler.has_filters:
            return noise.picker.sample(sampler.filtered(logits), keys, temperature=1)
        return noise.picker.sample(logits.float(), keys, sampler.temperature)

    scores = sampler.scores(logits)
    if not sampler.is_greedy:
        # With Gumbel noise added, the argmax is a sample. Each node gets the noise that plain
        # decoding would use at the same position in the text.
        scores += noise.after_each(tree.depths, deepest=tree.levels)
    # This is an argmax. `may_read` is false in a CUDA graph, where the host cannot read values.
    return first_largest(scores, may_read=sampler.may_read)


def longest_path(tree: Tree, passes: Tensor, next_tokens: Tensor) -> Verdict:
    """Accept the longest path whose drafts are all true in the mask `passes` `[rows, nodes]`.

    If several paths are equally long, the one whose last node comes first in the tree wins.
    `next_tokens` `[rows, nodes]` holds, for each node, the token to emit if the path ends at that
    node.
    """
    passes = tree.drafted(among=passes)  # The root and the padding do not count as passing.
    whole_path_passes = tree.reached(passes)
    accepted_depths = tree.depths * whole_path_passes
    last = accepted_depths.argmax(1)
    next_token = take(next_tokens, last[:, None])[:, 0]
    return Verdict(last, next_token, passed=passes.sum(1))
