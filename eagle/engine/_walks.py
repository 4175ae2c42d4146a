"""What the host learns of each row's walk down its tree."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from eagle.core._block import take
from eagle.core._protocols import Outcome, Verdict
from eagle.core._records import Ending, TreeTrace
from eagle.core._tree import Tree


class Walk(NamedTuple):
    tokens: list[int]  # the accepted drafts, then the target's own token
    nodes: int = 0
    levels: int = 0
    passed: int = 0
    # The rest is about the last accepted node.
    rejected: int = 0  # 1 if it had a child in the tree
    expanded: int = 0  # 1 if the drafter weighed children for it
    pruned: int = 0  # 1 if the target's token was one of those, but is not in the tree

    @property
    def accepted(self) -> int:
        return len(self.tokens) - 1

    def ending(self, emitted: int, stopped: bool, can_draft: Callable[[int], bool]) -> Ending:
        if emitted <= self.accepted or (stopped and not self.rejected):
            return "stopped"
        if not self.expanded:
            return "tree_ended"
        if self.pruned:
            return "pruned"
        return "not_among_children" if can_draft(self.tokens[-1]) else "outside_vocabulary"


def read_walks(tree: Tree, verdict: Verdict, path: Tensor) -> tuple[Tensor, list[Walk]]:
    """The token after each node of `path`, and the walks: the round's one read from the device."""
    last, token = verdict.last, verdict.next_token
    if tree.levels == 0 and tree.candidates is None:  # the baseline pays for no bookkeeping
        return token[:, None], [Walk([each]) for each in token.tolist()]
    depth = take(tree.depths, last[:, None])
    emitted = take(tree.tokens, path).roll(-1, 1).scatter_(1, depth, token[:, None])
    facts = [tree.valid.sum(1) - 1, (tree.depths * tree.valid).amax(1), verdict.passed]
    facts += [tree.children_of(last).any(1), *tree.weighed(last, token)]
    table = torch.cat([depth, torch.stack(facts, 1), emitted], 1).tolist()
    return emitted, [
        Walk(rest[len(facts) :][: accepted + 1], *rest[: len(facts)]) for accepted, *rest in table
    ]


def read_outcomes(tree: Tree, path: Tensor, last: Tensor, walks: Sequence[Walk]) -> list[Outcome]:
    """Of several rejected siblings, the first stands for all."""
    assert tree.scores is not None
    own = (tree.scores - take(tree.scores, tree.parents)).exp()
    first_rejected = tree.children_of(last).max(1, keepdim=True).indices
    table = take(own, torch.cat([first_rejected, path[:, 1:]], 1)).tolist()
    return [
        Outcome(walk.levels, accepted[: walk.accepted], rejected if walk.rejected else None)
        for walk, (rejected, *accepted) in zip(walks, table, strict=True)
    ]


def trace(tree: Tree, row: int, path: Tensor) -> TreeTrace:
    valid = tree.valid[row]
    numbers = valid.cumsum(0) - 1
    return TreeTrace(
        tokens=tree.tokens[row, valid].tolist(),
        parents=numbers[tree.parents[row, valid]].tolist(),
        probabilities=None if tree.scores is None else tree.scores[row, valid].exp().tolist(),
        path=numbers[path].tolist(),
    )
