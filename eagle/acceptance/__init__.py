"""Acceptance rules, one in each file, and the names for writing your own
(docs/reference/plugins.md).
"""

from eagle.core.noise import Noise
from eagle.core.rule import AcceptRule, Verdict, longest_path, target_tokens
from eagle.core.sampling import Sampler
from eagle.core.tree import Tree

__all__ = ["AcceptRule", "Noise", "Sampler", "Tree", "Verdict", "longest_path", "target_tokens"]
