"""Keep drafts within their rows' grammars, so that no forbidden draft is verified."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from eagle.core.frontier import TokenPath
from eagle.core.processor import paths_of
from eagle.core.tree import Tree
from eagle.logits.grammar import Grammar


class GrammarFrontier:
    """Follows one drafter's frontier, in the rows that have a grammar."""

    def __init__(self, grammars: Mapping[int, Grammar]) -> None:
        self._grammars = grammars
        self._paths: dict[int, list[TokenPath]] = {row: [()] for row in grammars}

    def descend(self, parents: Tensor, tokens: Tensor) -> None:
        for row, paths in self._paths.items():
            level = zip(parents[row].tolist(), tokens[row].tolist(), strict=True)
            self._paths[row] = [(*paths[parent], token) for parent, token in level]

    def masked(self, scores: Tensor, ids: Tensor, *, normalize: bool) -> Tensor:
        """Give -inf to the forbidden `ids`. Both tensors are [rows, nodes, k]."""
        scores = scores.clone()
        for row, paths in self._paths.items():
            for node, path in enumerate(paths):
                if allowed := self._grammars[row].drafts_after(path):
                    forbidden = allowed.forbidden.to(ids.device).index_select(0, ids[row, node])
                    scores[row, node].masked_fill_(forbidden, -torch.inf)
                else:
                    scores[row, node] = -torch.inf
            if normalize:
                scores[row] = scores[row].log_softmax(-1).nan_to_num_(-torch.inf, 0.0, -torch.inf)
        return scores

    def force(self, tokens: Tensor, scores: Tensor, sampled_from: Tensor | None) -> None:
        """Where a grammar leaves no choice, draft its token, even if the drafter lacks it."""
        for row, paths in self._paths.items():
            for node, path in enumerate(paths):
                allowed = self._grammars[row].drafts_after(path)
                if allowed and allowed.only is not None:
                    scores[row, node] = -torch.inf
                    tokens[row, node, 0], scores[row, node, 0] = allowed.only, 0.0
                    if sampled_from is not None:
                        sampled_from[row, node] = 0.0
                        sampled_from[row, node, allowed.only] = 1.0


def without_forbidden(tree: Tree, grammars: Mapping[int, Grammar]) -> Tree:
    """Turn forbidden nodes into padding. A tree policy may have drafted tokens of its own."""
    forbidden = [
        (row, node)
        for row, grammar in grammars.items()
        for node, path in paths_of(tree, row).items()
        if path and not grammar.permits(path)
    ]
    if not forbidden:
        return tree
    valid = tree.valid.clone()
    valid[tree.tokens.new_tensor(forbidden).unbind(1)] = False
    return replace(tree, valid=valid)
