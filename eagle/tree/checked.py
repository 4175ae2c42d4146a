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

# A node's log-probability is computed as the difference of two path scores, which has a rounding
# error. Adding this slack lets a node that is exactly at a schedule's threshold still pass.
_ROUNDING_SLACK = 1e-4


class CheckedTree(PolicyWrapper):
    """A wrapper that runs a plug-in policy, and raises `EagleError` if its tree is malformed.

    The wrapper also cuts each tree to a schedule's limits, in case the policy ignores them.
    """

    def __init__(self, name: str, inner: TreePolicy) -> None:
        for attribute, maximum in (("levels", MAX_LEVELS), ("nodes", MAX_NODES)):
            value = getattr(inner, attribute, None)
            require(
                type(value) is int and 1 <= value <= maximum,
                f"{name}: {attribute} must be an integer from 1 to {maximum}, not {value!r}",
            )
        super().__init__(inner)
        self._name = name
        self._label = f"{name}: grow()"  # Messages about a tree begin with this label.
        self.varies_depth = inner.varies_depth

    @property
    def runs_ahead(self) -> bool:
        return self.inner.runs_ahead

    @property
    def shape(self) -> TreeShape:
        """The policy's settings.

        For a plug-in, `kind` is the plug-in's name, and not the `kind` of its base class.
        """
        is_built_in = type(self.inner).__module__.startswith("eagle.")
        if is_built_in:
            return self.inner.shape
        return replace(self.inner.shape, kind=str(self._name))

    def plan(self, workload: Workload) -> TreePolicy:
        super().plan(workload)
        require(isinstance(self.planned, TreePolicy), f"{self._name}: plan() must return a policy")

        # The checks read from the device, which a CUDA graph cannot do. So a policy that a graph
        # will replay runs unchecked.
        if workload.replayed and self.planned.capturable:
            return self.planned
        return self

    def grow(self, frontier: Frontier, limits: Limits | None = None) -> Tree:
        checked_frontier = _CheckedFrontier(self._name, frontier, self.expansions)
        # `self.planned` is the policy that the plug-in's `plan` returned for this round.
        tree = self.planned.grow(checked_frontier, limits)

        require(isinstance(tree, Tree), f"{self._label} must return a Tree")
        self._check_sizes(tree, rows=len(frontier.roots))
        self._check_structure(tree, frontier.roots)

        if limits is None:
            return tree
        require(tree.scores is not None, f"{self._label} must set the tree's scores")
        return _cut_to_limits(tree, limits)

    def _check_sizes(self, tree: Tree, rows: int) -> None:
        """Check the tree's shapes and types, and that it is no larger than the policy declares."""
        num_nodes = tree.tokens.shape[-1]
        dtypes = {"tokens": torch.long, "parents": torch.long, "valid": torch.bool}
        if tree.scores is not None:
            dtypes["scores"] = torch.float32

        for field, dtype in dtypes.items():
            value = getattr(tree, field)
            dtype_name = str(dtype).removeprefix("torch.")
            require(
                value.shape == (rows, num_nodes) and value.dtype == dtype,
                f"{self._label} returned {describe(value)} for {field}, but it must be "
                f"[{rows}, {num_nodes}] of {dtype_name}",
            )

        num_drafts = num_nodes - 1
        require(
            num_drafts <= self.nodes and tree.levels <= self.levels,
            f"{self._label} returned {num_drafts} drafted nodes on {tree.levels} levels, but the "
            f"policy declares nodes = {self.nodes} and levels = {self.levels}",
        )

    def _check_structure(self, tree: Tree, roots: Tensor) -> None:
        """Check that each row's nodes form a tree below that row's root."""
        # A parent's index must be less than its child's. The root is its own parent, so the root's
        # bound is raised from 0 to 1.
        parent_bounds = torch.arange(tree.tokens.shape[-1], device=roots.device).clamp(min=1)
        # `tree.ancestors` follows the parents only `tree.levels` times. A node that is deeper than
        # that therefore lacks the root among its ancestors.
        reaches_root = tree.ancestors[:, :, 0]

        conditions = {
            "node 0 must be the valid root": (tree.tokens[:, 0] == roots) & tree.valid[:, 0],
            "a parent must come before its children": tree.parents < parent_bounds,
            "a valid node must have a valid parent": tree.of_parents(tree.valid) | ~tree.valid,
            "no node may be deeper than the tree's levels": reaches_root,
        }
        for description, holds in conditions.items():
            require(holds.all(), f"{self._label} returned a wrong tree: {description}")


def _cut_to_limits(tree: Tree, limits: Limits) -> Tree:
    """Wherever `limits` forbids a node to have children, turn its descendants into padding."""
    is_root = tree.depths == 0
    log_probs_given_parent = tree.own_scores()
    may_grow = is_root | limits.let_grow(tree.depths, log_probs_given_parent + _ROUNDING_SLACK)
    parent_may_grow = tree.of_parents(may_grow)
    # A node stays only if `parent_may_grow` holds for it and for all the drafts above it.
    is_within_limits = tree.reached(parent_may_grow)
    return replace(tree, valid=tree.valid & is_within_limits)


class _CheckedFrontier(Frontier):
    """A frontier that checks a policy's calls of `descend` before they reach the drafter."""

    def __init__(self, name: str, frontier: Frontier, max_expansions: int) -> None:
        self.roots = frontier.roots
        self.abstains = frontier.abstains
        self._name = name
        self._frontier = frontier
        self._frontier_size = 1
        self._expansions_left = max_expansions

    def children(self, count: int) -> tuple[Tensor, Tensor]:
        return self._frontier.children(count)

    def descend(self, parents: Tensor, tokens: Tensor) -> None:
        label = f"{self._name}: grow() called descend()"
        rows = len(self.roots)
        require(
            parents.shape == tokens.shape and tokens.dim() == 2 and len(tokens) == rows,
            f"{label} with {describe(parents)} and {describe(tokens)}, but both must be "
            f"[{rows}, nodes]",
        )

        is_in_frontier = (parents >= 0) & (parents < self._frontier_size)
        require(
            tokens.numel() > 0 and is_in_frontier.all(),
            f"{label} with parents outside the frontier of {self._frontier_size} nodes",
        )

        self._frontier_size = tokens.shape[1]
        self._expansions_left -= self._frontier_size
        require(
            self._expansions_left >= 0,
            f"{label} on more nodes than the policy declares in `expansions`",
        )
        self._frontier.descend(parents, tokens)

    def by_drafter(self) -> MergedFrontier:
        return self._frontier.by_drafter()
