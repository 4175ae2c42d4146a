"""A proposer and a verifier that replay their steps from CUDA graphs.

A round replays four graphs: one grows the tree, one verifies it, one accepts a path, and one lets
the head read that path. A step whose shapes or control flow vary runs eagerly instead.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from eagle.core.drafter import Drafter, Drafting
from eagle.core.policy import Workload
from eagle.core.sampling import Sampler
from eagle.core.static_shapes import StaticCache, StaticDrafting, bucket
from eagle.core.target import TargetOutput
from eagle.core.tensors import take
from eagle.core.tree import Tree
from eagle.core.tree_mask import TreeMask
from eagle.engine.accepted import Accepted
from eagle.engine.graphs import Graphs
from eagle.engine.proposer import Proposer, Speculation
from eagle.engine.rows import Rows
from eagle.engine.stopwatch import Stopwatch, timed
from eagle.engine.verifier import Verifier


class GraphProposer(Proposer):
    """It needs a speculation that is `capturable`, which has exactly one drafter."""

    def __init__(
        self,
        speculation: Speculation | None,
        rows: int,
        longest: int,
        stopwatch: Stopwatch,
        graphs: Graphs,
    ) -> None:
        super().__init__(speculation, rows, longest, stopwatch)
        (self._drafter,) = self.speculation.drafters.values()
        (self._drafting,) = cast(list[StaticDrafting], self._draftings.values())
        self._graphs, self._replayed = graphs, False
        self._root_states: Tensor | None = None

    def plan(self, workload: Workload) -> None:
        sampler, *others = {Sampler.of(each.request.sampling) for each in workload.answers}
        has_grammar = any(each.request.sampling.json_schema for each in workload.answers)
        samples_children = not sampler.is_greedy and self.speculation.children == "sampled"
        self._replayed = not (others or has_grammar or samples_children)
        super().plan(workload._replace(replayed=self._replayed))

    @timed("draft")
    def start_advancing(self, accepted: Accepted, features: Tensor) -> None:
        """The GPU runs the head on the accepted path while the host applies the stops."""
        drafting = self._drafting

        def read_path(tokens: Tensor, features: Tensor, path: Tensor, last: Tensor) -> Tensor:
            return drafting.root_states(tokens, take(features, path), last)

        inputs = accepted.emitted, features, accepted.path, accepted.depth
        cache, slots = drafting.cache, accepted.path.shape[1]
        self._root_states = self._graphs.run(
            self._drafter, "advance", read_path, inputs, self.stopwatch, cache, slots
        )

    @timed("draft")
    def advance(
        self, tree: Tree, output: TargetOutput, accepted: Accepted, counts: Sequence[int]
    ) -> None:
        assert self._root_states is not None
        if self._drafting.cache:
            self._drafting.cache.commit(None, counts)
        self._drafting.start_at(self._root_states.clone())

    def _start(self, drafter: Drafter, rows: int, capacity: int, scratch: int) -> Drafting:
        """The head reads every round's tokens, even while nothing is drafted."""
        return drafter.start(rows, capacity)

    def _grow(self, rows: Rows) -> Tree:
        policy, drafting, grow_eagerly = self.policy, self._drafting, super()._grow
        if not (self._replayed and policy.capturable):
            return grow_eagerly(rows)

        def grow(roots: Tensor, states: Tensor, noise_keys: Tensor | None) -> Tree:
            drafting.start_at(states)
            return replace(grow_eagerly(rows.for_graph(roots, noise_keys)), is_static=True)

        key = "grow", _ByIdentity(policy), rows.groups[0].sampler, self.speculation.children
        inputs = rows.roots, drafting.states, rows.noise_keys(policy.levels)
        return self._graphs.run(
            self._drafter, key, grow, inputs, self.stopwatch, drafting.cache, policy.expansions
        )


@dataclass(frozen=True, eq=False)
class _ByIdentity:
    """A dictionary key for a plug-in, which may be unhashable."""

    value: object

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and other.value is self.value


@dataclass
class GraphVerifier(Verifier):
    graphs: Graphs

    @timed("verify")
    def verify(self, tree: Tree) -> TargetOutput:
        tokens, mask = tree.tokens, tree.mask()
        return self._replay(tokens, mask) if self._is_static(tree) else self._forward(tokens, mask)

    def accept(self, tree: Tree, logits: Tensor, rows: Rows, dtype: torch.dtype) -> Accepted:
        sampler = rows.groups[0].sampler
        rule = self._rule_for(tree, sampler)
        if not (len(rows.groups) == 1 and rule.capturable and self._is_static(tree)):
            return self.accept_eagerly(tree, logits, rows, dtype)

        def accept(tree: Tree, logits: Tensor, noise_keys: Tensor | None) -> Accepted:
            fixed = rows.for_graph(tree.tokens[:, 0], noise_keys)
            return self.accept_eagerly(tree, logits, fixed, dtype)

        inputs = tree, logits, rows.noise_keys(tree.levels + 1)
        key = "accept", _ByIdentity(rule), sampler
        return self.graphs.run(self.target, key, accept, inputs, self.stopwatch)

    def _is_static(self, tree: Tree) -> bool:
        """Only a few shapes are static, so each of them can have graphs of its own."""
        return tree.is_plain or tree.is_static

    def _forward(self, tokens: Tensor, mask: TreeMask) -> TargetOutput:
        """Pad a tree of varying size up to a bucket, so that few graphs are needed."""
        count = tokens.shape[1]
        padding = bucket(count) - count
        itself = torch.eye(count + padding, dtype=torch.bool, device=tokens.device)
        visible = F.pad(mask.visible, (0, padding, 0, padding)) | itself
        mask = TreeMask(F.pad(mask.depths, (0, padding)), visible)
        features, logits = self._replay(F.pad(tokens, (0, padding)), mask)
        return TargetOutput(features[:, :count], logits[:, :count])

    def _replay(self, tokens: Tensor, mask: TreeMask) -> TargetOutput:
        key, forward = ("verify", *self.taps), super()._forward
        cache, slots = cast(StaticCache, self.cache), tokens.shape[1]
        return self.graphs.run(
            self.target, key, forward, (tokens, mask), self.stopwatch, cache, slots
        )
