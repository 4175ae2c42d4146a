"""Check a plug-in policy's trees, so that a mistake is reported at its cause."""

from dataclasses import replace

import torch
from torch import Tensor

from eagle.core.frontier import Frontier, MergedFrontier
from eagle.core.policy import Limits, TreePolicy, TreeShape, Workload
from eagle.core.tensors import describe
from eagle.core.tree import Tree
from eagle.errors import require
from eagle.options import MAX_LEVELS, MAX_NODES
from eagle.tree.wrapper import PolicyWrapper


class CheckedTree(PolicyWrapper):
    """It also applies the limits of a schedule, in case the policy ignores them."""

    def __init__(self, name: str, inner: TreePolicy) -> None:
        for size, most in (("levels", MAX_LEVELS), ("nodes", MAX_NODES)):
            value = getattr(inner, size, None)
            require(
                type(value) is int and 1 <= value <= most,
                f"{name}: {size} must be an integer from 1 to {most}, not {value!r}",
            )
        super().__init__(inner)
        self._name, self.varies_depth = name, inner.varies_depth

    @property
    def runs_ahead(self) -> bool:
        return self.inner.runs_ahead

    @property
    def shape(self) -> TreeShape:
        shape = self.inner.shape
        is_own = type(self.inner).__module__.startswith("eagle.")
        return shape if is_own else replace(shape, kind=str(self._name))

    def plan(self, workload: Workload) -> TreePolicy:
        super().plan(workload)
        require(isinstance(self.planned, TreePolicy), f"{self._name}: plan() must return a policy")
        # The checks read from the device, which a CUDA graph cannot do.
        return self.planned if workload.replayed and self.planned.capturable else self

    def grow(self, frontier: Frontier, limits: Limits | None = None) -> Tree:
        tree = self.planned.grow(_CheckedFrontier(self._name, frontier, self.expansions), limits)
        self._check(tree, frontier.roots)
        if limits is None:
            return tree
        require(tree.scores is not None, f"{self._name}: grow() must set the tree's scores")
        # Subtracting two path scores rounds, so a node at the very threshold gets some slack.
        may_grow = limits.let_grow(tree.depths, tree.own_scores() + 1e-4) | (tree.depths == 0)
        return replace(tree, valid=tree.valid & tree.reached(tree.of_parents(may_grow)))

    def _check(self, tree: Tree, roots: Tensor) -> None:
        label = f"{self._name}: grow()"
        require(isinstance(tree, Tree), f"{label} must return a Tree")
        rows, nodes = len(roots), tree.tokens.shape[-1]
        types = {"tokens": torch.long, "parents": torch.long, "valid": torch.bool}
        for name, dtype in (
            types | ({} if tree.scores is None else {"scores": torch.float32})
        ).items():
            value = getattr(tree, name)
            require(
                value.shape == (rows, nodes) and value.dtype == dtype,
                f"{label} returned {describe(value)} for {name}, but it must be "
                f"[{rows}, {nodes}] of {str(dtype).removeprefix('torch.')}",
            )
        require(
            nodes - 1 <= self.nodes and tree.levels <= self.levels,
            f"{label} returned {nodes - 1} drafted nodes on {tree.levels} levels, but the policy "
            f"declares nodes = {self.nodes} and levels = {self.levels}",
        )
        numbers = torch.arange(nodes, device=roots.device)
        conditions = {
            "node 0 must be the valid root": (tree.tokens[:, 0] == roots) & tree.valid[:, 0],
            "a parent must come before its children": tree.parents < numbers.clamp(min=1),
            "a valid node must have a valid parent": tree.of_parents(tree.valid) | ~tree.valid,
            "no node may be deeper than its levels": tree.ancestors[:, :, 0],
        }
        for rule, holds in conditions.items():
            require(holds.all(), f"{label} returned a wrong tree: {rule}")


class _CheckedFrontier(Frontier):
    def __init__(self, name: str, frontier: Frontier, expansions: int) -> None:
        self._name, self._frontier, self._room = name, frontier, expansions
        self.roots, self.abstains, self._nodes = frontier.roots, frontier.abstains, 1

    def children(self, count: int) -> tuple[Tensor, Tensor]:
        return self._frontier.children(count)

    def descend(self, parents: Tensor, tokens: Tensor) -> None:
        label = f"{self._name}: grow() called descend()"
        require(
            parents.shape == tokens.shape and tokens.dim() == 2 and len(tokens) == len(self.roots),
            f"{label} with {describe(parents)} and {describe(tokens)}, but both must be "
            f"[{len(self.roots)}, nodes]",
        )
        require(
            tokens.numel() and ((parents >= 0) & (parents < self._nodes)).all(),
            f"{label} with parents outside the frontier of {self._nodes} nodes",
        )
        self._nodes, self._room = tokens.shape[1], self._room - tokens.shape[1]
        require(self._room >= 0, f"{label} on more nodes than the policy's expansions")
        self._frontier.descend(parents, tokens)

    def by_drafter(self) -> MergedFrontier:
        return self._frontier.by_drafter()
