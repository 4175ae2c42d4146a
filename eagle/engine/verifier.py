"""The target's side of a round: verify a tree in one forward pass, and accept a path of it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from eagle.acceptance.exact import ExactRule
from eagle.core.noise import Noise
from eagle.core.records import Generation
from eagle.core.rule import AcceptRule, Verdict, target_tokens
from eagle.core.sampling import Sampler
from eagle.core.target import (
    Cache,
    Decoder,
    EncodedImage,
    EncodedInputs,
    ForwardBatch,
    ForwardOutput,
)
from eagle.core.tree import Tree
from eagle.core.tree_mask import TreeMask
from eagle.engine.accepted import Accepted, accepted_paths
from eagle.engine.accepted_on_host import accept_matching_paths
from eagle.engine.round_inputs import RoundInputs
from eagle.engine.stopwatch import Stopwatch, timed

_EXACT_RULE = ExactRule()


@dataclass(kw_only=True)
class Verifier:
    """Runs the target and the acceptance rule for one batch, whose KV cache it holds."""

    target: Decoder
    cache: Cache
    taps: Sequence[int]
    """The layers whose input hidden states each forward pass returns, usually for a drafter."""
    wants_keys_and_values: bool
    """Whether each forward pass also returns keys and values, because a drafter reads them."""
    rule: AcceptRule
    stopwatch: Stopwatch

    @timed("verify")
    def verify(self, tree: Tree) -> ForwardOutput:
        """Score every node of the trees. The nodes stay in the cache's scratch slots."""
        return self._forward(tree.tokens, tree.mask())

    def accept(
        self, tree: Tree, logits: Tensor, inputs: RoundInputs, dtype: torch.dtype
    ) -> Accepted:
        """Choose each row's path. `dtype` is the type in which the target computed the logits."""
        return self.accept_eagerly(tree, logits, inputs, dtype)

    def accept_eagerly(
        self, tree: Tree, logits: Tensor, inputs: RoundInputs, dtype: torch.dtype
    ) -> Accepted:
        """Choose each row's path without a CUDA graph, even in a verifier that has graphs.

        `dtype` is the type in which the target computed the logits. It decides whether they are
        checked for overflow.
        """
        # 16-bit logits must also be checked for overflow, which only `accepted_paths` does.
        if logits.is_cpu and dtype.itemsize >= 4 and not tree.is_plain:
            samplers = [group.sampler for group in inputs.groups]
            if all(sampler.may_read and self.rule.is_exact(sampler) for sampler in samplers):
                next_tokens = inputs.call_per_sampler(_target_tokens, tree, logits)
                return accept_matching_paths(tree, next_tokens)

        # The rule runs once for each group of rows that have the same sampling settings.
        verdict = inputs.call_per_sampler(self._apply_rule, tree, logits)
        return accepted_paths(tree, logits, verdict, dtype)

    def can_run_ahead(self, answers: Sequence[Generation], levels: int) -> bool:
        """Say whether a round may be verified before the host has read the previous one's result.

        Only the subclass `GraphVerifier` can do that.
        """
        return False

    def measure(self, inputs: RoundInputs, nodes: int) -> float:
        """Return the seconds that it takes to verify `nodes` dummy drafts in every row.

        Only scratch slots are written, so the batch can go on as if nothing had happened.
        """
        device = self.target.device
        rows = len(inputs.roots)
        # The dummy tokens all differ, so that a mixture-of-experts target uses several experts.
        offsets = torch.arange(nodes + 1, device=device)
        tokens = (inputs.roots[:, None] + offsets) % self.target.vocab_size
        parents = (offsets - 1).clamp(min=0).expand(rows, -1)
        chain = Tree.build(tokens, parents, torch.ones_like(tokens, dtype=torch.bool), levels=nodes)
        mask = TreeMask.causal(rows, nodes + 1, device)

        with self.stopwatch.measuring() as measurement:
            logits = self._forward(tokens, mask).logits
            # A real round also chooses a token at each node, so that work is timed too.
            inputs.call_per_sampler(_target_tokens, chain, logits)
        return measurement.seconds

    def run_target(
        self,
        tokens: Tensor,
        *,
        counts: Sequence[int] = (),
        mask: TreeMask | None = None,
        inputs: Sequence[EncodedInputs] = (),
        images: Sequence[Sequence[EncodedImage]] = (),
    ) -> ForwardOutput:
        """Run one forward pass on this batch's cache, and ask for all that the drafters read.

        For a prefill, give `counts`, the number of tokens in each row. For a tree, give its `mask`.

        Some drafters read the target's attention keys and values as well as its features. Those are
        put in front of the features, so that the engine has one tensor to store for each token.
        `Proposer.advance_drafters` takes the two apart again.
        """
        batch = ForwardBatch(
            tokens=tokens,
            cache=self.cache,
            counts=counts,
            mask=mask,
            inputs=inputs,
            images=images,
            taps=self.taps,
            wants_keys_and_values=self.wants_keys_and_values,
            wants_experts=mask is not None,  # The use of experts is logged for rounds only.
        )
        output = self.target.forward(batch)
        if output.keys_and_values is None:
            return output
        features = torch.cat([output.keys_and_values, output.features], -1)
        return output._replace(features=features, keys_and_values=None)

    def _forward(self, tokens: Tensor, mask: TreeMask) -> ForwardOutput:
        return self.run_target(tokens, mask=mask)

    def _apply_rule(self, sampler: Sampler, noise: Noise, tree: Tree, logits: Tensor) -> Verdict:
        rule = self._rule_for(tree.levels, sampler)
        return rule(tree, logits, sampler, noise)

    def _rule_for(self, levels: int, sampler: Sampler) -> AcceptRule:
        """Return `self.rule`, or `ExactRule` where that can be used in its place.

        `ExactRule` is used if nothing was drafted, or if `self.rule` would give the same tokens
        anyway. A rule that `needs_whole_batch` must see all the rows for every token, so it runs
        even if nothing was drafted.
        """
        is_plain_step = levels == 0 and not self.rule.needs_whole_batch
        if is_plain_step or self.rule.is_exact(sampler):
            return _EXACT_RULE
        return self.rule


def _target_tokens(sampler: Sampler, noise: Noise, tree: Tree, logits: Tensor) -> Tensor:
    """Call `target_tokens`, with the arguments in the order that `call_per_sampler` gives them."""
    return target_tokens(tree, logits, sampler, noise)
