"""How the target's next token is chosen from its logits."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from eagle.core._block import take

_NUCLEUS_GUESS = 512


@dataclass(frozen=True)
class Sampler:
    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token
    suppressed: tuple[int, ...] = ()

    def noise(
        self, seeds: Sequence[int], positions: Sequence[int], depths: int, logits: Tensor
    ) -> Tensor | None:
        """Gumbel noise [rows, depths, vocab] for each row's next positions; None when greedy.

        It depends on the seed and the position alone, so the token drawn at a position is the same
        however the text was drafted or batched. One uniform number and a cumulative sum would be
        cheaper, but a rounding error would then change the token at each of many tiny intervals.
        """
        if self.temperature == 0:
            return None
        uniform = torch.empty(len(seeds), depths, logits.shape[-1], device=logits.device)
        generator = torch.Generator(logits.device)
        for row, (seed, position) in enumerate(zip(seeds, positions, strict=True)):
            for depth in range(depths):
                generator.manual_seed(derive_seed(seed, position + depth))
                uniform[row, depth].uniform_(generator=generator)
        return uniform.clamp_(min=1e-10).log_().neg_().log_().neg_()

    def draw(self, logits: Tensor, depths: Tensor, noise: Tensor | None) -> Tensor:
        """One token for each of `logits` [rows, nodes, vocab], with the noise of its depth."""
        if self.suppressed:
            banned = torch.tensor(self.suppressed, device=logits.device)
            logits = logits.index_fill(-1, banned, -torch.inf)
        if noise is None:
            return logits.max(-1).indices
        return (self._filtered(logits) + take(noise, depths)).max(-1).indices

    def _filtered(self, logits: Tensor) -> Tensor:
        """Temperature, then top-k, then top-p, as in transformers."""
        scores = logits.float()
        scores = (scores - scores.amax(-1, keepdim=True)) / max(self.temperature, 1e-30)
        if 0 < self.top_k < scores.shape[-1]:
            lowest = scores.topk(self.top_k).values[..., -1:]
            scores = scores.masked_fill(scores < lowest, -torch.inf)
        if self.top_p < 1:
            scores = scores.masked_fill(~_nucleus(scores.softmax(-1), self.top_p), -torch.inf)
        return scores


def _nucleus(probabilities: Tensor, mass: float) -> Tensor:
    """Mark the fewest likeliest tokens that hold `mass`."""
    vocab = probabilities.shape[-1]
    # On a CPU a full sort costs as much as a node's forward, and the nucleus is usually small.
    best = probabilities.topk(min(_NUCLEUS_GUESS, vocab)) if probabilities.is_cpu else None
    if best is None or (best.values.sum(-1) < mass).any():
        best = probabilities.topk(vocab)
    needed = best.values.cumsum(-1) - best.values < mass
    return torch.zeros_like(probabilities, dtype=torch.bool).scatter_(-1, best.indices, needed)


def derive_seed(*keys: int | str) -> int:
    """Unrelated seeds for related keys, the same on every machine."""
    return int.from_bytes(hashlib.blake2b(repr(keys).encode(), digest_size=7).digest(), "little")
