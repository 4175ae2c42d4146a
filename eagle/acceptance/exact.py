"""The exact rule: draw the target's own token at every node, and follow the children that match.

The output equals plain decoding's, token for token, whatever the tree is and however it was
drafted. The rule never reads the drafter's probabilities.
"""

from torch import Tensor

from eagle.core.noise import Noise
from eagle.core.rule import AcceptRule, Verdict, longest_path, target_tokens
from eagle.core.sampling import Sampler
from eagle.core.tree import Tree


class ExactRule(AcceptRule):
    lossless = capturable = True
    children = "shared_noise"

    def is_exact(self, sampler: Sampler) -> bool:
        return True

    def __call__(self, tree: Tree, logits: Tensor, sampler: Sampler, noise: Noise) -> Verdict:
        return follow(tree, target_tokens(tree, logits, sampler, noise))


def follow(tree: Tree, drawn: Tensor) -> Verdict:
    """Accept the drafts that equal the token `drawn` [rows, nodes] after their parent."""
    return longest_path(tree, tree.tokens == tree.of_parents(drawn), drawn)
