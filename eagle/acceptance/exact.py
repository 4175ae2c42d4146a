"""The exact rule: draw the target's own token at every node, and follow the children that match.

After each node, the target draws

    argmax(logits / temperature + Gumbel noise)

which is a sample from its distribution. The noise depends only on the request's seed and on the
position in the text, so plain decoding would draw the same token after the same text. The output
therefore equals plain decoding's, token for token, whatever the tree is and however it was drafted.
The rule never reads the drafter's probabilities.
"""

from torch import Tensor

from eagle.core.noise import Noise
from eagle.core.rule import AcceptRule, Verdict, longest_path, target_tokens
from eagle.core.sampling import Sampler
from eagle.core.tree import Tree


class ExactRule(AcceptRule):
    """The default rule, which keeps a draft if the target draws the same token."""

    lossless = True
    capturable = True
    # The drafter ranks its tokens with the target's noise added, so that it guesses the token that
    # the target will draw, which is not always the likeliest one.
    children = "shared_noise"

    def is_exact(self, sampler: Sampler) -> bool:
        return True

    def __call__(self, tree: Tree, logits: Tensor, sampler: Sampler, noise: Noise) -> Verdict:
        next_tokens = target_tokens(tree, logits, sampler, noise)
        return longest_matching_path(tree, next_tokens)


def longest_matching_path(tree: Tree, next_tokens: Tensor) -> Verdict:
    """Walk down the tree for as long as a child equals the target's token.

    `next_tokens` [rows, nodes] holds the token that the target emits after each node.
    """
    if tree.tokens.shape[1] == 1:
        # Speedups are measured against plain decoding, so a tree without drafts skips the search.
        # Its `parents` is a single 0, which serves as both the last node and the count of passes.
        zeros = tree.parents[:, 0]
        return Verdict(last=zeros, next_token=next_tokens[:, 0], passed=zeros)

    matches_target = tree.tokens == tree.of_parents(next_tokens)
    return longest_path(tree, matches_target, next_tokens)
