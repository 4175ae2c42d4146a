"""A proposer and a verifier that replay the steps of a round from CUDA graphs.

A round replays four graphs: one grows the tree, one verifies it, one accepts a path, and one lets
the head read that path. Each graph holds the same function that the plain `Proposer` or `Verifier`
runs. A step whose shapes or control flow vary from round to round runs without a graph.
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
from eagle.engine.round_inputs import RoundInputs, SamplingInputs
from eagle.engine.stopwatch import Stopwatch, timed
from eagle.engine.verifier import Verifier


class GraphProposer(Proposer):
    """A proposer that replays CUDA graphs. It needs exactly one drafter, which is `capturable`."""

    def __init__(
        self,
        speculation: Speculation | None,
        rows: int,
        max_row_tokens: int,
        stopwatch: Stopwatch,
        graphs: Graphs,
    ) -> None:
        super().__init__(speculation, rows, max_row_tokens, stopwatch)
        (self._drafter,) = self.speculation.drafters.values()
        (self._drafting,) = cast(list[StaticDrafting], self._draftings.values())
        self._graphs = graphs
        self._grows_in_graph = False
        self._root_states: Tensor | None = None

    def plan(self, workload: Workload) -> None:
        self._grows_in_graph = self.can_run_ahead(workload.answers)
        super().plan(workload._replace(replayed=self._grows_in_graph))

    def can_run_ahead(self, answers: Sequence[Generation]) -> bool:
        """Say whether the tree can grow on the device alone, without the host reading from it.

        It cannot if a request has a JSON schema. Nor can it if the tree's children are sampled at
        random, which happens only for a request with a temperature above 0.
        """
        samples_children = self.speculation.children == "sampled"
        for answer in answers:
            sampling = answer.request.sampling
            if sampling.json_schema or (samples_children and sampling.temperature):
                return False
        return True

    @timed("draft")
    def start_advancing(self, accepted: Accepted, features: Tensor) -> None:
        """Run the head over the whole accepted path, before the host has checked for any stop."""
        drafting = self._drafting

        def read_path(tokens: Tensor, features: Tensor, path: Tensor, last: Tensor) -> Tensor:
            return drafting.root_states(tokens, take(features, path), last)

        # `accepted.depth` serves as `last`, because a path's node at depth d is its entry d.
        inputs = (accepted.emitted, features, accepted.path, accepted.depth)
        # The head writes each node of the path into an uncommitted slot of its cache.
        slot_count = accepted.path.shape[1]
        key = "advance"
        graph_owner = self._drafter  # The graph is freed together with its owner.
        self._root_states = self._graphs.run(
            graph_owner, key, read_path, inputs, self.stopwatch, drafting.cache, slot_count
        )

    @timed("draft")
    def advance(
        self, tree: Tree, output: ForwardOutput, accepted: Accepted, counts: Sequence[int]
    ) -> None:
        if self._drafting.cache:
            self._drafting.cache.commit(path=None, counts=counts)
        self._start_at_new_roots()

    def advance_ahead(self, ahead: Ahead) -> None:
        if self._drafting.cache:
            self._drafting.cache.commit_ahead(path=None, ahead=ahead)
        self._start_at_new_roots()

    def settle(self, counts: Sequence[int], max_count: int) -> None:
        if self._drafting.cache:
            self._drafting.cache.settle(counts, max_count)

    def _start_at_new_roots(self) -> None:
        """Make the next tree grow from the head's states at the end of the accepted paths.

        `start_advancing` has computed those states, in `self._root_states`.
        """
        assert self._root_states is not None
        # The states lie in a graph's output buffer, which its next replay overwrites.
        self._drafting.start_at(self._root_states.clone())

    def _start(self, drafter: Drafter, rows: int, capacity: int, scratch: int) -> Drafting:
        """Start the drafter without the `LazyDrafting` wrapper that `Proposer` may add.

        With CUDA graphs the head reads every round's tokens, even if the round drafted nothing.
        """
        return drafter.start(rows, capacity)

    def _grow(self, inputs: RoundInputs) -> Tree:
        grow_eagerly = super()._grow
        if not (self._grows_in_graph and self.policy.capturable):
            return grow_eagerly(inputs)
        drafting = self._drafting

        def grow(roots: Tensor, states: Tensor, sampling: SamplingInputs | None) -> Tree:
            drafting.start_at(states)  # `states` are the head's hidden states at the roots.
            tree = grow_eagerly(inputs.for_graph(roots, sampling))
            # The flag tells the verifier that trees of exactly this size recur.
            return replace(tree, is_static=True)

        key = ("grow", _ByIdentity(self.policy), self.speculation.children)
        tensors = (inputs.roots, drafting.states, inputs.sampling(depths=self.policy.levels))
        # The head writes to uncommitted slots of its cache while it drafts. `scratch` computes how
        # many it needs from `expansions`, the number of nodes that get children.
        slot_count = drafting.scratch(self.policy.expansions)
        graph_owner = self._drafter  # The graph is freed together with its owner.
        return self._graphs.run(
            graph_owner, key, grow, tensors, self.stopwatch, drafting.cache, slot_count
        )


@dataclass(frozen=True, eq=False)
class _ByIdentity:
    """Wraps an object for use in a dictionary key, because a user's class may be unhashable."""

    value: object

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and other.value is self.value


@dataclass(kw_only=True)
class GraphVerifier(Verifier):
    """Runs the target and the acceptance rule from graphs."""

    graphs: Graphs

    @timed("verify")
    def verify(self, tree: Tree) -> ForwardOutput:
        if _has_static_size(tree):
            return self._replay(tree.tokens, tree.mask())
        return self._forward(tree.tokens, tree.mask())

    def accept(
        self, tree: Tree, logits: Tensor, inputs: RoundInputs, dtype: torch.dtype
    ) -> Accepted:
        samplers = [group.sampler for group in inputs.groups]
        rule = self._capturable_rule(tree.levels, samplers)
        if rule is None or not _has_static_size(tree):
            return self.accept_eagerly(tree, logits, inputs, dtype)

        def accept(tree: Tree, logits: Tensor, sampling: SamplingInputs | None) -> Accepted:
            # Inside a graph, one sampler holds every row's settings, so the rows form one group.
            (group,) = inputs.for_graph(roots=tree.tokens[:, 0], sampling=sampling).groups
            verdict = rule(tree, logits, group.sampler, group.noise)
            return accepted_paths(tree, logits, verdict, dtype)

        key = ("accept", _ByIdentity(rule), dtype)
        # The target samples a token after the root, and after each level of drafts.
        tensors = (tree, logits, inputs.sampling(depths=tree.levels + 1))
        graph_owner = self.target  # The graph is freed together with its owner.
        return self.graphs.run(graph_owner, key, accept, tensors, self.stopwatch)

    def can_run_ahead(self, answers: Sequence[Generation], levels: int) -> bool:
        """Say whether a round may be verified before the host has read the previous round."""
        # The host may then find out late that an answer has ended, and a recurrent state cannot be
        # rolled back to that point.
        recurrent_state_size = self.target.state_tokens
        if self.graphs.fault or recurrent_state_size > 0:
            return False
        samplers = {Sampler.of(answer.request.sampling) for answer in answers}
        return self._capturable_rule(levels, samplers) is not None

    def _capturable_rule(self, levels: int, samplers: Iterable[Sampler]) -> AcceptRule | None:
        """Return the acceptance rule, if all `samplers` use the same one and it is `capturable`."""
        first_rule, *other_rules = [self._rule_for(levels, sampler) for sampler in samplers]
        if first_rule.capturable and all(rule is first_rule for rule in other_rules):
            return first_rule
        return None

    def _forward(self, tokens: Tensor, mask: TreeMask) -> ForwardOutput:
        """Pad a tree of arbitrary size up to a bucket, so that a few graphs serve every size."""
        count = tokens.shape[1]
        padding = bucket(count) - count
        # Each padding node attends to itself, so that its softmax is not over an empty set.
        itself = torch.eye(count + padding, dtype=torch.bool, device=tokens.device)
        visible = F.pad(mask.visible, (0, padding, 0, padding)) | itself
        padded_mask = TreeMask(F.pad(mask.depths, (0, padding)), visible)

        output = self._replay(F.pad(tokens, (0, padding)), padded_mask)
        return output._replace(features=output.features[:, :count], logits=output.logits[:, :count])

    def _replay(self, tokens: Tensor, mask: TreeMask) -> ForwardOutput:
        """Run the target's forward pass from a CUDA graph, which is captured on first use."""
        key = ("verify", self.wants_keys_and_values, *self.taps)
        cache = cast(StaticCache, self.cache)
        slot_count = tokens.shape[1]  # Each node takes one uncommitted slot of the cache.
        graph_owner = self.target  # The graph is freed together with its owner.
        return self.graphs.run(
            graph_owner, key, super()._forward, (tokens, mask), self.stopwatch, cache, slot_count
        )


def _has_static_size(tree: Tree) -> bool:
    """Say whether the tree's size recurs, so that it is worth a graph of exactly that size.

    That holds for the lone root of plain decoding (`is_plain`), and for a tree that a graph grew
    (`is_static`). Any other tree is padded up to one of a few sizes for verification.
    """
    return tree.is_plain or tree.is_static
