"""Acceptance rules, which decide how much of a verified draft tree is kept.

The target scores every node of a tree in one forward pass. A rule then picks one path down from
the root. It also picks one more token from the target's distribution, to follow that path. So a
round always emits at least one token. Throughout this package, p is the target's distribution of
the next token, q is the drafter's, and x is a drafted token.

| Rule        | Keeps x                                              | Output when sampling    |
|-------------|------------------------------------------------------|-------------------------|
| `exact`     | if the target draws x itself                         | plain sampling's tokens |
| `rejection` | with probability min(1, p(x) / q(x))                 | distributed as p        |
| `block`     | like `rejection`, but judges a whole path at once    | distributed as p        |
| `typical`   | if p(x) is above a cutoff                            | lossy                   |

`rejection` and `block` keep the distribution of plain sampling, but give different tokens for the
same seed. Under greedy decoding, all four keep the drafts that equal the target's likeliest token.

This module exports the names that a rule of your own needs (docs/reference/plugins.md).
"""

from eagle.core.noise import Noise
from eagle.core.rule import AcceptRule, Verdict, longest_path, target_tokens
from eagle.core.sampling import Sampler
from eagle.core.tree import Tree

__all__ = ["AcceptRule", "Noise", "Sampler", "Tree", "Verdict", "longest_path", "target_tokens"]
