"""The target's side of a round: verify a tree, and accept a path of it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from eagle.acceptance.exact import ExactRule
from eagle.core.noise import Noise
from eagle.core.ranking import first_largest
from eagle.core.records import Generation
from eagle.core.rule import AcceptRule, Verdict
from eagle.core.sampling import Sampler
from eagle.core.target import Cache, Decoder, EncodedInputs, ForwardBatch, ForwardOutput
from eagle.core.tree import Tree
from eagle.core.tree_mask import TreeMask
from eagle.engine.accepted import Accepted, accepted_paths
from eagle.engine.rows import Rows
from eagle.engine.stopwatch import Stopwatch, timed

_EXACT = ExactRule()


@dataclass
class Verifier:
    target: Decoder
    cache: Cache
    taps: Sequence[int]
    wants_keys_and_values: bool
    rule: AcceptRule
    stopwatch: Stopwatch

    @timed("verify")
    def verify(self, tree: Tree) -> ForwardOutput:
        return self._forward(tree.tokens, tree.mask())

    def accept(self, tree: Tree, logits: Tensor, rows: Rows, dtype: torch.dtype) -> Accepted:
        return self.accept_eagerly(tree, logits, rows, dtype)

    def accept_eagerly(
        self, tree: Tree, logits: Tensor, rows: Rows, dtype: torch.dtype
    ) -> Accepted:
        return accepted_paths(tree, logits, rows.by_sampler(self._judge, tree, logits), dtype)

    def replays(self, answers: Sequence[Generation], levels: int) -> bool:
        """Say whether verifying and accepting need nothing that the host has yet to read."""
        return False

    def measure(self, rows: Rows, nodes: int) -> float:
        """Return the seconds that verifying `nodes` drafts takes. Only scratch slots change."""
        device, count = self.target.device, len(rows.roots)
        # The tokens differ, so that a mixture of experts does not use only one expert.
        steps = torch.arange(nodes + 1, device=device)
        tokens = (rows.roots[:, None] + steps) % self.target.vocab_size

        def verify() -> None:
            logits = self._forward(tokens, TreeMask.causal(count, nodes + 1, device)).logits
            rows.by_sampler(lambda sampler, _, part: _choose(sampler, part), logits)

        return self.stopwatch.measure(verify)

    def _forward(self, tokens: Tensor, mask: TreeMask) -> ForwardOutput:
        return self.run_target(tokens, mask=mask)

    def run_target(
        self,
        tokens: Tensor,
        *,
        counts: Sequence[int] = (),
        mask: TreeMask | None = None,
        inputs: Sequence[EncodedInputs] = (),
    ) -> ForwardOutput:
        """Run one forward pass on this batch's cache, and ask for what the drafters read.

        Any keys and values are put in front of the features, so that the engine has one tensor to
        store for each token. `Proposer.advance_drafters` takes the two apart again.
        """
        batch = ForwardBatch(
            tokens=tokens,
            cache=self.cache,
            counts=counts,
            mask=mask,
            inputs=inputs,
            taps=self.taps,
            wants_keys_and_values=self.wants_keys_and_values,
            wants_experts=mask is not None,
        )
        output = self.target.forward(batch)
        if output.keys_and_values is None:
            return output
        features = torch.cat([output.keys_and_values, output.features], -1)
        return output._replace(features=features, keys_and_values=None)

    def _judge(self, sampler: Sampler, noise: Noise, tree: Tree, logits: Tensor) -> Verdict:
        return self._rule_for(tree.levels, sampler)(tree, logits, sampler, noise)

    def _rule_for(self, levels: int, sampler: Sampler) -> AcceptRule:
        nothing_drafted = levels == 0 and not self.rule.needs_whole_batch
        return _EXACT if nothing_drafted or self.rule.is_exact(sampler) else self.rule


def _choose(sampler: Sampler, logits: Tensor) -> Tensor:
    return first_largest(sampler.scores(logits), may_read=True)
