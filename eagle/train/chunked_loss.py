"""Apply token losses to chunks of tokens, so that the logits of a whole batch never exist.

At 128,000 tokens and 2,048 positions, one tensor of logits takes a gigabyte, and autograd would
keep several for each level. Here each chunk is differentiated at once, and its logits are freed.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from eagle.core.ranking import first_largest
from eagle.core.tensors import to_device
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
        active: Tensor | None = None,  # [levels, n] On the CPU. The other tokens are left out.
        reports_all: bool = False,  # If not, a loss of weight 0 is computed only at level 0.
    ) -> tuple[Tensor, Tensor]:
        """Return the total loss, and each token's values [losses + 1, levels, n].

        The last value says whether the draft's best token is the target's.
        """
        learns, learns_lm_head = any(context.needs_input_grad), context.needs_input_grad[1]
        found = weights.new_zeros(len(losses) + 1, *weights.shape)
        to_readouts = torch.zeros_like(readouts, dtype=torch.float32)
        to_lm_heads = torch.zeros_like(lm_heads, dtype=torch.float32) if learns_lm_head else None
        # The default loss has a gradient in closed form, which is faster than autograd.
        is_default = list(losses) == [cross_entropy, total_variation]
        has_closed_form = is_default and not any(variation for _, variation in factors)
        for chunk in _even_chunks(features, lm_heads):
            targets = teacher(features[chunk]).float()
            bests = first_largest(targets, may_read=True)
            targets = targets.softmax(-1) if has_closed_form else targets
            for level, own in _tokens_by_level(readouts, chunk, active):
                readout, weight = readouts[level, chunk][own], weights[level, chunk][own]
                lm_head = of_level(lm_heads, level)
                draft = F.linear(readout, lm_head).float()
                agrees = first_largest(draft, may_read=True) == bests[own]
                found[-1, level, chunk][own] = agrees.float()
                used = [
                    n for n, each in enumerate(factors[level]) if each or reports_all or not level
                ]
                terms = [(losses[n], factors[level][n] * learns) for n in used]
                differentiate = _closed_form if has_closed_form else _differentiate
                values, gradient = differentiate(terms, draft, targets[own])
                for number, value in zip(used, values, strict=True):
                    found[number, level, chunk][own] = value.float()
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
        context.mark_non_differentiable(found)
        mix = to_device(factors, weights.device, torch.float32).T
        return (mix * (found[:-1] * weights).sum(2)).sum(), found

    @staticmethod
    def backward(context: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        gradients, context.gradients = context.gradients, None
        own = [None if each is None else each.mul_(outer[0]) for each in gradients]
        return *own, *[None] * 7


@torch.no_grad()
def score_labels(
    readouts: Tensor, lm_heads: Tensor, labels: Tensor, active: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return each label's draft probability [levels, n], and whether it is the best token.

    `labels` [n] index the logits, and -1 stands for a token that cannot be drafted.
    """
    found = torch.zeros(2, *readouts.shape[:2], device=readouts.device)
    for chunk in _even_chunks(labels, lm_heads):
        for level, own in _tokens_by_level(readouts, chunk, active):
            draft = F.linear(readouts[level, chunk][own], of_level(lm_heads, level)).float()
            wanted = labels[chunk][own]
            found[1, level, chunk][own] = (first_largest(draft, may_read=True) == wanted).float()
            chances = draft.softmax(-1).gather(1, wanted.clamp(min=0)[:, None])[:, 0]
            found[0, level, chunk][own] = chances * (wanted >= 0)
    return found[0], found[1] > 0


def _even_chunks(tokens: Tensor, lm_heads: Tensor) -> list[slice]:
    """A short last chunk would make its matrix products slow, so all have about the same size."""
    most = max(1, CHUNK_LOGITS["cpu" if tokens.is_cpu else "other"] // lm_heads.shape[1])
    total, count = len(tokens), math.ceil(len(tokens) / most)
    return [slice(total * n // count, total * (n + 1) // count) for n in range(count)]


def _tokens_by_level(
    readouts: Tensor, chunk: slice, active: Tensor | None
) -> Iterator[tuple[int, Tensor | slice]]:
    for level in range(len(readouts)):
        if active is None:
            yield level, slice(None)
        elif len(own := active[level, chunk].nonzero()[:, 0]):
            yield level, own.to(readouts.device, non_blocking=True)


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
