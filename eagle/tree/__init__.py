"""Tree policies and schedules, and the names for writing your own (docs/reference/plugins.md)."""

from eagle.core.frontier import Frontier
from eagle.core.policy import Limits, RoundResult, TreePolicy, Workload
from eagle.core.tree import Tree
from eagle.core.tree_mask import TreeMask
from eagle.tree.builder import TreeBuilder
from eagle.tree.dynamic import DynamicTree
from eagle.tree.schedules.base import Outcome, Schedule
from eagle.tree.static import ChainTree, StaticTree

__all__ = [
    "ChainTree",
    "DynamicTree",
    "Frontier",
    "Limits",
    "Outcome",
    "RoundResult",
    "Schedule",
    "StaticTree",
    "Tree",
    "TreeBuilder",
    "TreeMask",
    "TreePolicy",
    "Workload",
]
