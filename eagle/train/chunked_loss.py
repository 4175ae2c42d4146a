"""Apply token losses to chunks of tokens, so that the logits of a whole batch never exist.

At 128,000 tokens and 2,048 positions, one tensor of logits takes a gigabyte, and autograd would
keep several for each level. Here each chunk is differentiated at once, and its logits are freed.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from eagle.core.ranking import first_largest
from eagle.heads.base import of_level
from eagle.train.losses import Loss, cross_entropy, total_variation

# The logits in a chunk. Small chunks save memory on a CPU, but would leave a GPU waiting.
CHUNK_LOGITS = {"cpu": 2**21, "other": 2**23}


class ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        readouts: Tensor,  # [levels, n, hidden]
        lm_heads: Tensor,  # [1 or levels, vocab, hidden]
        features: Tensor,  # [n, hidden] The target's last hidden states.
        teacher: Callable[[Tensor], Tensor],  # It gives the target's logits from those.
        weights: Tensor,  # [levels, n] Each token's weight.
        losses: Sequence[Loss],
        factors: Sequence[Sequence[float]],  # For each level, the weight of each loss.
        is_sparse: bool = False,  # Most weights are 0, so those tokens are left out.
    ) -> tuple[Tensor, Tensor]:
        """Return the total loss, and weighted sums [losses + 1, levels].

        The last sum counts the tokens at which the draft's best token is the target's.
        """
        learns, learns_lm_head = any(context.needs_input_grad), context.needs_input_grad[1]
        sums = weights.new_zeros(len(losses) + 1, len(readouts))
        to_readouts = torch.zeros_like(readouts, dtype=torch.float32)
        to_lm_heads = torch.zeros_like(lm_heads, dtype=torch.float32) if learns_lm_head else None
        most = max(1, CHUNK_LOGITS["cpu" if features.is_cpu else "other"] // lm_heads.shape[1])
        # The default loss has a gradient in closed form, which is faster than autograd.
        is_default = list(losses) == [cross_entropy, total_variation]
        has_closed_form = is_default and not any(variation for _, variation in factors)
        for chunk in _even_chunks(len(features), most):
            targets = teacher(features[chunk]).float()
            bests = first_largest(targets, may_read=True)
            targets = targets.softmax(-1) if has_closed_form else targets
            for level, level_factors in enumerate(factors):
                own = weights[level, chunk] > 0 if is_sparse else slice(None)
                readout, weight = readouts[level, chunk][own], weights[level, chunk][own]
                target, best = targets[own], bests[own]
                if not len(weight):
                    continue
                lm_head = of_level(lm_heads, level)
                draft = F.linear(readout, lm_head).float()
                agrees = first_largest(draft, may_read=True) == best
                sums[-1, level] += agrees.float() @ weight
                # A loss of weight 0 is only reported, and only for the first level.
                used = [n for n, factor in enumerate(level_factors) if factor or level == 0]
                terms = [(losses[n], level_factors[n] * learns) for n in used]
                differentiate = _closed_form if has_closed_form else _differentiate
                values, gradient = differentiate(terms, draft, target)
                for number, value in zip(used, values, strict=True):
                    sums[number, level] += value.float() @ weight
                if gradient is None:
                    continue
                # The weights come after the products, because in half precision they underflow.
                gradient = gradient.to(lm_head.dtype)
                to_readouts[level, chunk][own] = (gradient @ lm_head) * weight[:, None]
                if to_lm_heads is not None:
                    largest = weight.max().clamp(min=1e-30)
                    weighted = (readout * (weight / largest)[:, None]).to(gradient.dtype)
                    of_level(to_lm_heads, level).addcmul_(gradient.T @ weighted, largest)
        context.gradients = to_readouts, to_lm_heads
        context.mark_non_differentiable(sums)
        return (sums.new_tensor(factors).T * sums[:-1]).sum(), sums

    @staticmethod
    def backward(context: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        own = (None if each is None else each * outer[0] for each in context.gradients)
        return *own, None, None, None, None, None, None


def _even_chunks(tokens: int, most: int) -> list[slice]:
    """A short last chunk would make its matrix products slow, so all have about the same size."""
    count = math.ceil(tokens / most)
    return [slice(tokens * n // count, tokens * (n + 1) // count) for n in range(count)]


def _closed_form(
    terms: Sequence[tuple[Loss, float]], draft: Tensor, target: Tensor
) -> tuple[list[Tensor], Tensor | None]:
    """Do what `_differentiate` does for the default losses. `target` holds probabilities here."""
    if not terms:
        return [], None
    scores, factor = draft.log_softmax(-1), terms[0][1]
    values = [-torch.mul(scores, target, out=draft).sum(-1)]
    difference = scores.exp_().sub_(target)
    if len(terms) > 1:
        values.append(torch.abs(difference, out=draft).sum(-1) / 2)
    return values, difference.mul_(factor) if factor else None


def _differentiate(
    terms: Sequence[tuple[Loss, float]], draft: Tensor, target: Tensor
) -> tuple[list[Tensor], Tensor | None]:
    """Return each loss's values, and the gradient of their weighted sum with respect to `draft`."""
    draft.requires_grad_()
    values = []
    for loss, factor in terms:
        with torch.set_grad_enabled(factor != 0):
            values.append(loss(draft, target))
    trained = [(value, factor) for value, (_, factor) in zip(values, terms, strict=True) if factor]
    if not trained:
        return values, None
    scales = [torch.full_like(value, factor) for value, factor in trained]
    (gradient,) = torch.autograd.grad([value for value, _ in trained], draft, scales)
    return [value.detach() for value in values], gradient
