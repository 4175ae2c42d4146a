"""Keep drafts within their requests' JSON grammars.

The target can never accept a draft that the grammar forbids, so verifying one would be wasted work.
And where the grammar allows only one token, that token is certain to be accepted.
"""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from eagle.core.frontier import TokenPath
from eagle.core.processor import paths_of
from eagle.core.tree import Tree
from eagle.logits.grammar import Grammar


class GrammarFrontier:
    """Tracks the text of each node on a drafter's frontier, in the rows that have a grammar."""

    def __init__(self, grammars: Mapping[int, Grammar]) -> None:
        self._grammars = grammars
        self._paths_by_row: dict[int, list[TokenPath]] = {row: [()] for row in grammars}

    def descend(self, parents: Tensor, tokens: Tensor) -> None:
        for row, paths in self._paths_by_row.items():
            children = zip(parents[row].tolist(), tokens[row].tolist(), strict=True)
            self._paths_by_row[row] = [(*paths[parent], token) for parent, token in children]

    def masked(self, scores: Tensor, ids: Tensor, *, normalize: bool) -> Tensor:
        """Return `scores` with -inf for each token of `ids` that a grammar forbids.

        Both are [rows, nodes, guesses]. If `normalize` is true, the allowed tokens' probabilities
        are scaled up to sum to 1 again.
        """
        scores = scores.clone()
        for row, paths in self._paths_by_row.items():
            for node, path in enumerate(paths):
                token_mask = self._grammars[row].drafts_after(path)
                if token_mask is None:  # The path breaks the grammar, or the text must end here.
                    scores[row, node] = -torch.inf
                    continue
                is_forbidden = token_mask.forbidden.to(ids.device).index_select(0, ids[row, node])
                scores[row, node].masked_fill_(is_forbidden, -torch.inf)
            if normalize:
                # A node without any allowed token comes out as NaN, which is set back to -inf.
                normalized = scores[row].log_softmax(-1)
                scores[row] = normalized.nan_to_num_(nan=-torch.inf, posinf=0.0, neginf=-torch.inf)
        return scores

    def force(self, tokens: Tensor, scores: Tensor, sampled_from: Tensor | None) -> None:
        """Where a grammar allows exactly one token, make it the node's only child, in place.

        `tokens` and their log-probabilities `scores` are [rows, nodes, children]. `sampled_from`
        [rows, nodes, vocab] is the drafter's distribution, which becomes one-hot at such a node.
        This works even if the token is outside the drafter's vocabulary.
        """
        for row, paths in self._paths_by_row.items():
            for node, path in enumerate(paths):
                allowed = self._grammars[row].drafts_after(path)
                if allowed is None or allowed.only is None:
                    continue  # The grammar allows either no draft here, or several.
                tokens[row, node, 0] = allowed.only
                scores[row, node] = -torch.inf
                scores[row, node, 0] = 0.0
                if sampled_from is not None:
                    sampled_from[row, node] = 0.0
                    sampled_from[row, node, allowed.only] = 1.0


def without_forbidden(tree: Tree, grammars: Mapping[int, Grammar]) -> Tree:
    """Turn the nodes that a grammar forbids into padding.

    The drafters' guesses are masked already, but a tree policy may add tokens that no drafter
    proposed.
    """
    forbidden = []
    for row, grammar in grammars.items():
        for node, path in paths_of(tree, row).items():
            if path and not grammar.permits(path):
                forbidden.append((row, node))
    if not forbidden:
        return tree

    rows, nodes = tree.tokens.new_tensor(forbidden).unbind(1)
    valid = tree.valid.clone()
    valid[rows, nodes] = False
    return replace(tree, valid=valid)
