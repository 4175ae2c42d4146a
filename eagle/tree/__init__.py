"""Tree policies, which decide what is drafted in each round.

A drafter only gives probabilities for the next token. A policy turns them into a tree, one level at
a time. It asks the `Frontier`, which is the tree's deepest level so far, for each node's best
children. The policy keeps some of these children, and chooses which of them to expand next. The
chosen children become the new frontier. A larger tree has more drafts accepted, but takes longer to
draft and to verify.

| `--tree`          | File         | The tree                                                |
|-------------------|--------------|---------------------------------------------------------|
| `chain`, `static` | `static.py`  | has the same shape in every round, as in EAGLE-1        |
| `dynamic`         | `dynamic.py` | follows the drafter's confidence, as in EAGLE-2         |
| `best`            | `best.py`    | holds the n likeliest paths                             |
| `auto`            | `auto/`      | is sized by measured costs, for the most tokens a second |

A schedule (`schedules/`) limits the depth of any policy's trees, separately for each answer.
This module exports the names for writing a policy or a schedule (docs/reference/plugins.md).
"""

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
