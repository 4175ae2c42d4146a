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
    return loss
