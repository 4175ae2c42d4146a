"""Draw the target's own token at every node, and follow the children that match.

The output is plain decoding's, token for token, whatever the tree and however it was drafted. The
rule never uses the draft's probabilities, so it cannot use the wrong ones.
"""

from torch import Tensor

from eagle.core._block import take
from eagle.core._protocols import Verdict
from eagle.core._sampling import Sampler
from eagle.core._tree import Tree


def accept_exact(tree: Tree, logits: Tensor, sampler: Sampler, noise: Tensor | None) -> Verdict:
    drawn = sampler.draw(logits, tree.depths, noise)  # [rows, nodes] the token after each node
    wrong = (tree.tokens != take(drawn, tree.parents)) | ~tree.valid
    wrong[:, 0] = False
    reached = ~(tree.ancestors & wrong[:, None]).any(2)
    last = (tree.depths * reached).argmax(1)
    return Verdict(last, take(drawn, last[:, None])[:, 0], passed=(~wrong).sum(1) - 1)
