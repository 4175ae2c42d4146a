"""The built-in token losses, which --loss names.

A loss takes the draft's and the target's logits, both [tokens, vocab] in float32, and returns the
loss of each token. Autograd differentiates it. A loss must not change its arguments.

In the formulas, q is the draft's distribution and p is the target's.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from eagle import registry
from eagle.core.tensors import describe
from eagle.errors import EagleError, require

Loss = Callable[[Tensor, Tensor], Tensor]

# This is eta in `lk`. A higher value moves that loss from KL to total variation sooner.
_LK_ETA = 3.0


def cross_entropy(draft_logits: Tensor, target_logits: Tensor) -> Tensor:
    """Return -sum(p log q), which is the forward divergence KL(p || q) plus a constant."""
    return -torch.linalg.vecdot(target_logits.softmax(-1), draft_logits.log_softmax(-1))


def total_variation(draft_logits: Tensor, target_logits: Tensor) -> Tensor:
    """Return sum(|q - p|) / 2, the probability that rejection sampling rejects a sampled draft."""
    difference = draft_logits.softmax(-1) - target_logits.softmax(-1)
    return torch.linalg.vector_norm(difference, ord=1, dim=-1) / 2


def reverse_kl(draft_logits: Tensor, target_logits: Tensor) -> Tensor:
    """Return KL(q || p), with which --on-policy trains the drafts that the target rejects."""
    log_q = draft_logits.log_softmax(-1)
    return torch.linalg.vecdot(log_q.exp(), log_q - target_logits.log_softmax(-1))


def lk(draft_logits: Tensor, target_logits: Tensor) -> Tensor:
    """Return the LK loss (Samarin et al., 2026): lambda KL(p || q) + (1 - lambda) TV(q, p).

    lambda is exp(-eta * acceptance), where the acceptance is 1 - TV. The loss therefore moves from
    KL to total variation as the drafts improve. No gradient flows through lambda.
    """
    variation = total_variation(draft_logits, target_logits)
    target_entropy = cross_entropy(target_logits, target_logits)
    divergence = cross_entropy(draft_logits, target_logits) - target_entropy

    acceptance = 1 - variation.detach()
    divergence_share = (-_LK_ETA * acceptance).exp()
    return variation.lerp(divergence, divergence_share)


class ChainedTotalVariation:
    """The share of a chain of sampled drafts that is expected to be rejected.

    With a_i = 1 - TV(q, p) at level i, the first j drafts are all accepted with the probability
    a_1 ... a_j. The loss is 1 less the mean of those products over j. A deep level thus counts only
    as far as the draft is likely to reach it, so the loss needs no level weights.
    """

    def __call__(self, draft_logits: Tensor, target_logits: Tensor) -> Tensor:
        return total_variation(draft_logits, target_logits)

    def over_levels(self, losses: Tensor) -> Tensor:
        """Turn the total variations [levels, drafts] into each level's share of the loss."""
        chance_of_acceptance = (1 - losses).cumprod(0)
        return (1 - chance_of_acceptance) / len(losses)


def over_levels_of(loss: Loss) -> Callable[[Tensor], Tensor] | None:
    """Return the method with which a loss combines the levels of a draft, if it has one."""
    return getattr(loss, "over_levels", None)


def find_loss(name: str) -> Loss:
    """Return the loss that --loss names, after trying it on three tokens with five logits each."""
    loss = registry.build_function("loss", name, "draft_logits", "target_logits")

    trial_logits = torch.linspace(-1, 1, 2 * 3 * 5).square()
    draft_logits, target_logits = trial_logits.view(2, 3, 5).unbind()
    with torch.enable_grad():
        result = loss(draft_logits.clone().requires_grad_(), target_logits)

    if not isinstance(result, Tensor) or result.shape != (3,):
        raise EagleError(
            f"--loss {name} returned {describe(result)} for logits of [3, 5], but it must return "
            "one loss for each token: [3]"
        )
    require(result.requires_grad, f"--loss {name} has no gradient with respect to draft_logits")

    over_levels = over_levels_of(loss)
    if over_levels:
        combined = over_levels(torch.full((2, 3), 0.5))
        require(
            isinstance(combined, Tensor) and combined.shape == (2, 3),
            f"--loss {name}: over_levels() returned {describe(combined)} for losses of [2, 3], "
            "but it must keep that shape",
        )
    return loss
