"""Randomness as an input, keyed by seed and position."""

import hashlib
import random
from collections.abc import Sequence

import torch
from torch import Tensor

from eagle.core._block import take


class Noise:
    """One round's random numbers, drawn when first asked for.

    They depend on a row's seed and the position alone, so the token drawn at a position is the same
    however the text was drafted or batched.
    """

    def __init__(
        self, seeds: Sequence[int], positions: Sequence[int], vocab: int, device: torch.device
    ) -> None:
        """`positions` are those of each row's next token."""
        self._keys = list(zip(seeds, positions, strict=True))
        self.vocab, self._device = vocab, device
        self._drawn: dict[int, Tensor] = {}

    def after(self, depth: int) -> Tensor:
        """Gumbel noise [rows, vocab] for the token that follows a node `depth` deep.

        One uniform number and a cumulative sum would be cheaper, but a rounding error would then
        change the token at each of many tiny intervals.
        """
        if depth not in self._drawn:
            uniform = torch.empty(len(self._keys), self.vocab, device=self._device)
            generator = torch.Generator(self._device)
            for row, (seed, position) in zip(uniform, self._keys, strict=True):
                row.uniform_(generator=generator.manual_seed(derive_seed(seed, position + depth)))
            self._drawn[depth] = uniform.clamp_(min=1e-10).log_().neg_().log_().neg_()
        return self._drawn[depth]

    def after_each(self, depths: Tensor, deepest: int) -> Tensor:
        """`after` for each of `depths` [rows, nodes], as [rows, nodes, vocab]."""
        if deepest == 0:
            return self.after(0)[:, None]
        return take(torch.stack([self.after(depth) for depth in range(deepest + 1)], 1), depths)

    def apart(self, purpose: str) -> "Noise":
        """Noise that is independent of this one, and of every other round's."""
        seeds = [derive_seed(seed, position, purpose) for seed, position in self._keys]
        return Noise(seeds, [0] * len(seeds), self.vocab, self._device)

    def uniform(self, count: int) -> Tensor:
        """[rows, count] in [0, 1). A larger `count` starts with the same numbers."""
        generators = [random.Random(derive_seed(*key, "uniform")) for key in self._keys]
        numbers = [[each.getrandbits(24) / 2**24 for _ in range(count)] for each in generators]
        return torch.tensor(numbers, device=self._device)


def derive_seed(*keys: int | str) -> int:
    """Unrelated seeds for related keys, the same on every machine."""
    return int.from_bytes(hashlib.blake2b(repr(keys).encode(), digest_size=7).digest(), "little")
