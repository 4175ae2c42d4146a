"""Typical acceptance, from Medusa: keep any draft that the target finds plausible enough.

With the target's distribution p and its entropy H(p), a draft x passes if

    p(x) > min(posterior_threshold, posterior_alpha * exp(-H(p)))

so the cutoff is lower where the target is unsure. The longest path of passing drafts is accepted.
The rule is lossy when sampling, because the output drifts towards the drafter's preferences.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from eagle.core.noise import Noise
from eagle.core.rule import AcceptRule, Verdict
from eagle.core.sampling import Sampler
from eagle.core.tensors import take
from eagle.core.tree import Tree
from eagle.options import SamplingOptions


@dataclass(frozen=True)
class TypicalRule(AcceptRule):
    """A lossy rule that keeps every draft whose probability under the target is above a cutoff."""

    posterior_threshold: float = SamplingOptions.posterior_threshold
    posterior_alpha: float = SamplingOptions.posterior_alpha

    def is_exact(self, sampler: Sampler) -> bool:
        return sampler.is_greedy

    def cutoff(self, probabilities: Tensor) -> Tensor:
        """Return the probability that a draft must exceed, for each distribution [..., vocab]."""
        entropy = torch.special.entr(probabilities).sum(-1)
        entropy_cutoff = self.posterior_alpha * torch.exp(-entropy)
        return entropy_cutoff.clamp(max=self.posterior_threshold)

    def __call__(self, tree: Tree, logits: Tensor, sampler: Sampler, noise: Noise) -> Verdict:
        scores = sampler.scores(logits)
        target_probs = scores.softmax(-1)  # [rows, nodes, vocab]
        token_probs = tree.of_tokens(target_probs)  # [rows, nodes] p(x) for each node's token x.
        cutoffs = tree.of_parents(self.cutoff(target_probs))
        passes = tree.drafted(among=token_probs > cutoffs)

        # Find the length of each row's longest path on which every draft passes.
        path_lengths = torch.where(tree.reached(passes), tree.depths, -1)
        max_length = path_lengths.amax(1, keepdim=True)

        # If several paths tie at `max_length`, accept the path that the target finds likeliest.
        token_log_probs = torch.where(passes, token_probs, 1.0).log()
        path_log_probs = (tree.ancestors * token_log_probs[:, None]).sum(2)
        last = torch.where(path_lengths == max_length, path_log_probs, -torch.inf).argmax(1)

        # Sample the target's own token after that path, by Gumbel-max. `after_each` gives each row
        # the noise for the token that follows a node at the depth `max_length`.
        gumbel = noise.after_each(max_length, deepest=int(max_length.max()))
        noisy_scores = take(scores, last[:, None]) + gumbel  # [rows, 1, vocab]
        next_token = noisy_scores[:, 0].argmax(1)
        return Verdict(last=last, next_token=next_token, passed=passes.sum(1))
