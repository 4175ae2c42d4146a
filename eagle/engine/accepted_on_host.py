"""Apply the exact rule to trees that are on the host, in plain Python.

The result equals that of `longest_matching_path` followed by `accepted_paths`, which are written
for a GPU. They take about fifty tensor operations. On a CPU, each of those costs more than a loop
over a whole small tree does.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from eagle.core.tree import Tree
from eagle.engine.accepted import FIRST_TOKEN_COLUMN, Accepted


class _Row(NamedTuple):
    """One row of a `Tree` as lists, together with the target's token after each node."""

    tokens: list[int]
    parents: list[int]
    valid: list[bool]
    depths: list[int]
    next_tokens: list[int]
    scores: list[float] | None
    candidate_parents: list[int] | None
    candidate_tokens: list[int] | None


def accept_matching_paths(tree: Tree, next_tokens: Tensor) -> Accepted:
    """Accept each row's longest path that agrees with the target's `next_tokens` [rows, nodes]."""
    fields = [tree.tokens, tree.parents, tree.valid, tree.depths, next_tokens, tree.scores]
    candidates = tree.candidates
    fields += [candidates.parents, candidates.tokens] if candidates else [None, None]
    missing = [None] * len(next_tokens)
    lists = [missing if field is None else field.tolist() for field in fields]

    # Each row of `results` is the padded path, followed by that row of `Accepted.table`.
    path_width = tree.levels + 1
    rows = [_path_and_table(_Row(*row), path_width) for row in zip(*lists, strict=True)]
    results = np.array(rows, np.int64)
    table = results[:, path_width:]
    return Accepted(
        depth=torch.from_numpy(table[:, :1]),
        path=torch.from_numpy(results[:, :path_width]),
        emitted=torch.from_numpy(table[:, FIRST_TOKEN_COLUMN : FIRST_TOKEN_COLUMN + path_width]),
        table=torch.from_numpy(table),
    )


def _path_and_table(row: _Row, path_width: int) -> list[int]:
    """Return a row's accepted nodes, padded with 0, and then its row of `Accepted.table`."""
    drafts = [node for node in range(1, len(row.tokens)) if row.valid[node]]
    passing = [node for node in drafts if row.tokens[node] == row.next_tokens[row.parents[node]]]

    # Parents come before their children, so one pass finds every path that passes as a whole.
    path_to = {0: [0]}
    for node in passing:
        if row.parents[node] in path_to:
            path_to[node] = [*path_to[row.parents[node]], node]
    path = max(path_to.values(), key=len)
    last = path[-1]
    target_token = row.next_tokens[last]

    child_tokens = [row.tokens[node] for node in drafts if row.parents[node] == last]
    proposed_tokens = child_tokens
    if row.candidate_parents is not None and row.candidate_tokens is not None:
        candidates = zip(row.candidate_parents, row.candidate_tokens, strict=True)
        proposed_tokens = [token for parent, token in candidates if parent == last]
    counts = [
        len(drafts),
        max((row.depths[node] for node in drafts), default=0),
        len(passing),
        bool(child_tokens),  # A draft was rejected.
        bool(proposed_tokens),  # The last node was expanded.
        target_token in proposed_tokens and target_token not in child_tokens,  # It was pruned.
    ]

    padding = [0] * (path_width - len(path))
    # The tensor version pads the emitted tokens with the root's token, and so does this.
    emitted = [row.next_tokens[node] for node in path] + [row.tokens[0]] * len(padding)
    ranks = []
    if row.scores is not None:
        for node in path[1:] + padding:
            ranks.append(sum(score > row.scores[node] for score in row.scores))
    return [*path, *padding, len(path) - 1, *counts, *emitted, *ranks]
