"""The accepted path of each row: first as tensors on the device, and then as lists on the host.

Reading from a GPU makes the host wait, so a round reads only once. `accepted_paths` packs all that
the host needs into one table of integers, and `PathReader` unpacks it. A row of the table is

    depth | nodes, levels, passed, rejected, expanded, pruned | emitted tokens | ranks

where `depth` is the number of accepted drafts, and the rest fills the fields of `AcceptedPath`. In
plain decoding a row is just the new token.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from eagle.core.records import AcceptedPath
from eagle.core.rule import Verdict
from eagle.core.tensors import take
from eagle.core.tree import Tree
from eagle.engine.host_copy import HostCopy
from eagle.errors import require

FIRST_TOKEN_COLUMN = 7  # The depth and six counts come before the tokens.


class Accepted(NamedTuple):
    """The accepted paths of a round, on the device."""

    depth: Tensor
    """[rows, 1] The depth of the last accepted node, which is the number of accepted drafts."""
    path: Tensor
    """[rows, levels + 1] The nodes from the root down to that node, padded with 0."""
    emitted: Tensor
    """[rows, levels + 1] The token that follows each node of the path."""
    table: Tensor
    """[rows, columns] The integers that the host reads, laid out as at the top of this file.

    A row is all -1 if its logits overflowed.
    """


def accepted_paths(tree: Tree, logits: Tensor, verdict: Verdict, dtype: torch.dtype) -> Accepted:
    """Turn a rule's verdict into paths and tokens.

    `dtype` is the type in which the target computed `logits`, before any processor widened them.
    Only a 16-bit type is checked for overflow.
    """
    if tree.is_plain:
        # Speedups are measured against plain decoding, so it skips the bookkeeping of trees. Its
        # `tree.parents` is [rows, 1] zeros, which is both the depth and the path.
        emitted = verdict.next_token[:, None]
        accepted = Accepted(depth=tree.parents, path=tree.parents, emitted=emitted, table=emitted)
    else:
        accepted = _accepted_in_tree(tree, verdict)

    if dtype.itemsize >= 4:
        return accepted
    is_finite = take(logits, verdict.last[:, None]).amax(2).isfinite()
    return accepted._replace(table=accepted.table.where(is_finite, -1))


def _accepted_in_tree(tree: Tree, verdict: Verdict) -> Accepted:
    depth = take(tree.depths, verdict.last[:, None])
    path = tree.path_to(verdict.last)
    # After each node, the next node's token is emitted. After the last node of the path, the token
    # that the target chose is emitted.
    emitted = take(tree.tokens, path).roll(-1, 1)
    emitted.scatter_(1, depth, verdict.next_token[:, None])

    # These are statistics for the log. `verdict.passed` counts the drafts that the rule would
    # accept if each were tested alone.
    nodes = tree.valid.sum(1) - 1
    levels = (tree.depths * tree.valid).amax(1)
    # `rejected` says whether the last accepted node had a child in the tree. `expanded` says
    # whether the drafter proposed any child for it. `pruned` says whether the target's token was
    # among those proposals, but was left out of the tree.
    rejected = tree.children_of(verdict.last).any(1)
    expanded, pruned = tree.considered(verdict.last, verdict.next_token)
    counts = torch.stack([nodes, levels, verdict.passed, rejected, expanded, pruned], 1)

    columns = [depth, counts, emitted]
    if tree.scores is not None:
        # A draft's rank is the number of nodes with a higher score. The root counts as one of them,
        # so ranks start at 1.
        draft_scores = take(tree.scores, path)[:, 1:]
        columns.append((tree.scores[:, None] > draft_scores[:, :, None]).sum(2))
    return Accepted(depth, path, emitted, table=torch.cat(columns, 1))


class PathReader:
    """Starts to copy a round's table to the host, and unpacks it when it is needed."""

    def __init__(self, accepted: Accepted) -> None:
        self._first_rank_column = FIRST_TOKEN_COLUMN + accepted.path.shape[1]
        self._table = HostCopy(accepted.table, accepted.table.device)

    def read(self) -> list[AcceptedPath]:
        """Wait for the copy, and return each row's path."""
        table = self._table.read().tolist()
        # `accepted_paths` fills a row with -1 if its logits overflowed.
        require(
            all(row[0] >= 0 for row in table),
            "the target overflowed, and its logits are not finite; use --dtype bfloat16 or float32",
        )
        is_plain = len(table[0]) == 1
        if is_plain:
            return [AcceptedPath(tokens=row) for row in table]

        paths = []
        for row in table:
            depth = row[0]
            counts = row[1:FIRST_TOKEN_COLUMN]
            tokens = row[FIRST_TOKEN_COLUMN:][: depth + 1]
            ranks = row[self._first_rank_column :][:depth]
            paths.append(AcceptedPath(tokens, ranks, *counts))
        return paths
