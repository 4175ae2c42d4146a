"""The built-in token losses.

A loss takes the draft's and the target's logits, both [tokens, vocab] in float32, and returns the
loss of each token. Autograd differentiates it. It must not change its arguments.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from eagle import registry
from eagle.core.tensors import describe
from eagle.errors import EagleError, require

Loss = Callable[[Tensor, Tensor], Tensor]
_LK_PACE = 3.0  # The paper's eta.


def cross_entropy(draft_logits: Tensor, target_logits: Tensor) -> Tensor:
    """Up to a constant, this is the forward KL divergence from the target to the draft."""
    return -torch.linalg.vecdot(target_logits.softmax(-1), draft_logits.log_softmax(-1))


def total_variation(draft_logits: Tensor, target_logits: Tensor) -> Tensor:
    """This is the probability that rejection sampling rejects a sampled draft."""
    difference = draft_logits.softmax(-1) - target_logits.softmax(-1)
    return torch.linalg.vector_norm(difference, 1, -1) / 2


def lk(draft_logits: Tensor, target_logits: Tensor) -> Tensor:
    """The LK loss (Samarin et al., 2026) moves from KL to total variation as drafts improve."""
    rejection = total_variation(draft_logits, target_logits)
    entropy = cross_entropy(target_logits, target_logits)
    divergence = cross_entropy(draft_logits, target_logits) - entropy
    return rejection.lerp(divergence, (-_LK_PACE * (1 - rejection.detach())).exp())


def find_loss(name: str) -> Loss:
    """Return the loss that --loss names, after trying it on a small input."""
    loss = registry.build_function("loss", name, "draft_logits", "target_logits")
    draft, target = torch.linspace(-1, 1, 30).square().view(2, 3, 5).unbind()
    with torch.enable_grad():
        result = loss(draft.clone().requires_grad_(), target)
    if not isinstance(result, Tensor) or result.shape != (3,):
        raise EagleError(
            f"--loss {name} returned {describe(result)} for logits of [3, 5], but it must return "
            "one loss for each token: [3]"
        )
    require(result.requires_grad, f"--loss {name} has no gradient with respect to draft_logits")
    return loss
