"""The accepted path of each row: first as tensors on the device, then as lists on the host."""

from typing import NamedTuple

import torch
from torch import Tensor

from eagle.core.records import AcceptedPath
from eagle.core.rule import Verdict
from eagle.core.tensors import take
from eagle.core.tree import Tree
from eagle.engine.host_copy import HostCopy
from eagle.errors import require

_COUNTS = 6  # The fields of an `AcceptedPath` from `nodes` on.


class Accepted(NamedTuple):
    depth: Tensor  # [rows, 1] The depth of the last accepted node.
    path: Tensor  # [rows, levels + 1] The nodes from the root down to it.
    emitted: Tensor  # [rows, levels + 1] The token after each node of the path.
    table: Tensor  # [rows, n] All that the host needs. A row is -1 if its logits overflowed.


def accepted_paths(tree: Tree, logits: Tensor, verdict: Verdict, dtype: torch.dtype) -> Accepted:
    """The target computed the logits in `dtype`. A processor may have widened them since."""
    last, token = verdict.last, verdict.next_token
    if tree.is_plain:  # The baseline must not pay for bookkeeping that it does not need.
        depth = path = tree.parents
        table = emitted = token[:, None]
    else:
        depth, path = take(tree.depths, last[:, None]), tree.path_to(last)
        emitted = take(tree.tokens, path).roll(-1, 1).scatter_(1, depth, token[:, None])
        counts = [tree.valid.sum(1) - 1, (tree.depths * tree.valid).amax(1), verdict.passed]
        counts += [tree.children_of(last).any(1), *tree.considered(last, token)]
        columns = [depth, torch.stack(counts, 1), emitted]
        if tree.scores is not None:
            columns.append((tree.scores[:, None] > take(tree.scores, path)[:, 1:, None]).sum(2))
        table = torch.cat(columns, 1)
    if dtype.itemsize < 4:
        table = table.where(take(logits, last[:, None]).amax(2).isfinite(), -1)
    return Accepted(depth, path, emitted, table)


class PathReader:
    """Makes the round's one read from the device."""

    def __init__(self, accepted: Accepted) -> None:
        self._width = accepted.path.shape[1]
        self._table = HostCopy(accepted.table, accepted.table.device)

    def read(self) -> list[AcceptedPath]:
        table = self._table.read().tolist()
        require(
            all(row[0] >= 0 for row in table),
            "the target overflowed, and its logits are not finite; use --dtype bfloat16 or float32",
        )
        if len(table[0]) == 1:
            return [AcceptedPath(tokens) for tokens in table]
        paths = []
        for depth, *rest in table:
            counts, tokens, ranks = rest[:_COUNTS], rest[_COUNTS:], rest[_COUNTS + self._width :]
            paths.append(AcceptedPath(tokens[: depth + 1], ranks[:depth], *counts))
        return paths
