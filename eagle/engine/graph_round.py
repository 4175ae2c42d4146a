"""A proposer and a verifier that replay their steps from CUDA graphs.

A round replays four graphs: one grows the tree, one verifies it, one accepts a path, and one lets
the head read that path. A step whose shapes or control flow vary runs eagerly instead.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from eagle.core.drafter import Drafter, Drafting
from eagle.core.pages import Ahead
from eagle.core.policy import Workload
from eagle.core.records import Generation
from eagle.core.rule import AcceptRule
from eagle.core.sampling import Sampler
from eagle.core.static_shapes import StaticCache, StaticDrafting, bucket
from eagle.core.target import ForwardOutput
from eagle.core.tensors import take
from eagle.core.tree import Tree
from eagle.core.tree_mask import TreeMask
from eagle.engine.accepted import Accepted, accepted_paths
from eagle.engine.graphs import Graphs
from eagle.engine.proposer import Proposer, Speculation
from eagle.engine.rows import Rows, SamplingInputs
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
        self._replayed = self.replays(workload.answers)
        super().plan(workload._replace(replayed=self._replayed))

    def replays(self, answers: Sequence[Generation]) -> bool:
        sampling = [each.request.sampling for each in answers]
        samples_children = self.speculation.children == "sampled"
        return not any(s.json_schema or (samples_children and s.temperature) for s in sampling)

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
        self, tree: Tree, output: ForwardOutput, accepted: Accepted, counts: Sequence[int]
    ) -> None:
        assert self._root_states is not None
        if self._drafting.cache:
            self._drafting.cache.commit(None, counts)
        self._drafting.start_at(self._root_states.clone())

    def advance_ahead(self, ahead: Ahead) -> None:
        assert self._root_states is not None
        if self._drafting.cache:
            self._drafting.cache.commit_ahead(None, ahead)
        self._drafting.start_at(self._root_states.clone())

    def settle(self, counts: Sequence[int], most: int) -> None:
        if self._drafting.cache:
            self._drafting.cache.settle(counts, most)

    def _start(self, drafter: Drafter, rows: int, capacity: int, scratch: int) -> Drafting:
        """The head reads every round's tokens, even while nothing is drafted."""
        return drafter.start(rows, capacity)

    def _grow(self, rows: Rows) -> Tree:
        policy, drafting, grow_eagerly = self.policy, self._drafting, super()._grow
        if not (self._replayed and policy.capturable):
            return grow_eagerly(rows)

        def grow(roots: Tensor, states: Tensor, sampling: SamplingInputs | None) -> Tree:
            drafting.start_at(states)
            return replace(grow_eagerly(rows.for_graph(roots, sampling)), is_static=True)

        key = "grow", _ByIdentity(policy), self.speculation.children
        inputs = rows.roots, drafting.states, rows.sampling(policy.levels)
        slots = drafting.scratch(policy.expansions)
        return self._graphs.run(
            self._drafter, key, grow, inputs, self.stopwatch, drafting.cache, slots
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
    def verify(self, tree: Tree) -> ForwardOutput:
        tokens, mask = tree.tokens, tree.mask()
        return self._replay(tokens, mask) if self._is_static(tree) else self._forward(tokens, mask)

    def accept(self, tree: Tree, logits: Tensor, rows: Rows, dtype: torch.dtype) -> Accepted:
        rule = self._one_rule(tree.levels, [group.sampler for group in rows.groups])
        if not (rule and self._is_static(tree)):
            return self.accept_eagerly(tree, logits, rows, dtype)

        def accept(tree: Tree, logits: Tensor, sampling: SamplingInputs | None) -> Accepted:
            ((sampler, noise, _),) = rows.for_graph(tree.tokens[:, 0], sampling).groups
            return accepted_paths(tree, logits, rule(tree, logits, sampler, noise), dtype)

        inputs = tree, logits, rows.sampling(tree.levels + 1)
        key = "accept", _ByIdentity(rule), dtype
        return self.graphs.run(self.target, key, accept, inputs, self.stopwatch)

    def replays(self, answers: Sequence[Generation], levels: int) -> bool:
        """A recurrent state cannot be cut back to a stop that the host finds only later."""
        rule = self._one_rule(levels, {Sampler.of(each.request.sampling) for each in answers})
        return bool(rule) and not (self.graphs.fault or self.target.state_tokens)

    def _one_rule(self, levels: int, samplers: Iterable[Sampler]) -> AcceptRule | None:
        """Return the rule that judges every row, if there is one and a graph can hold it."""
        first, *others = (self._rule_for(levels, sampler) for sampler in samplers)
        return first if first.capturable and all(each is first for each in others) else None

    def _is_static(self, tree: Tree) -> bool:
        """Only a few shapes are static, so each of them can have graphs of its own."""
        return tree.is_plain or tree.is_static

    def _forward(self, tokens: Tensor, mask: TreeMask) -> ForwardOutput:
        """Pad a tree of varying size up to a bucket, so that few graphs are needed."""
        count = tokens.shape[1]
        padding = bucket(count) - count
        itself = torch.eye(count + padding, dtype=torch.bool, device=tokens.device)
        visible = F.pad(mask.visible, (0, padding, 0, padding)) | itself
        mask = TreeMask(F.pad(mask.depths, (0, padding)), visible)
        output = self._replay(F.pad(tokens, (0, padding)), mask)
        return output._replace(features=output.features[:, :count], logits=output.logits[:, :count])

    def _replay(self, tokens: Tensor, mask: TreeMask) -> ForwardOutput:
        key, forward = ("verify", self.wants_keys_and_values, *self.taps), super()._forward
        cache, slots = cast(StaticCache, self.cache), tokens.shape[1]
        return self.graphs.run(
            self.target, key, forward, (tokens, mask), self.stopwatch, cache, slots
        )
