"""Sampling noise, computed as a hash of the seed, the position and the token."""

import copy
import hashlib
import random
from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from eagle.core.pages import Ahead
from eagle.core.tensors import take, to_device


class Noise:
    """One round's random numbers. They are computed when they are first needed.

    They depend on a row's seed and the position alone, so the token drawn at a position is the same
    however the text was drafted or batched, and on any device.
    """

    def __init__(
        self,
        seeds: Sequence[int],
        positions: Sequence[int],
        vocab: int,
        device: torch.device,
        ahead: Ahead | None = None,
    ) -> None:
        """`positions` holds the position of each row's next token, unless the device is `ahead`."""
        self.seeds, self._ahead = seeds, ahead
        self._places = list(zip(seeds, positions, strict=True))
        self.vocab, self._device = vocab, device
        self._drawn: dict[int, Tensor] = {}

    def keys(self, depths: int, first: int = 0) -> Tensor:
        """Return the hash keys [rows, depths] that determine the noise at each depth."""
        span = depths + (self._ahead.most if self._ahead else 0)
        table = [
            [derive_seed(seed, position + first + n) % 2**32 - 2**31 for n in range(span)]
            for seed, position in self._places
        ]
        keys = to_device(table, self._device, torch.int32)
        if self._ahead is None:
            return keys
        return take(keys, self._ahead.counts[:, None] + torch.arange(depths, device=self._device))

    def using(self, keys: Tensor, is_sampled: Tensor) -> "Noise":
        """Return the same noise, computed from `keys` on the device, as a CUDA graph needs."""
        noise = copy.copy(self)
        noise._drawn = dict(enumerate(_gumbel(keys, self.vocab).mul_(is_sampled).unbind(1)))
        return noise

    def after(self, depth: int) -> Tensor:
        """Return Gumbel noise [rows, vocab] for the token after a node at `depth`.

        One uniform number and a cumulative sum would be cheaper, but a small rounding error
        in the logits would then change the drawn token far more often.
        """
        if depth not in self._drawn:
            keys = self.keys(1, depth)
            self._drawn[depth] = (_gumbel_in_numpy if keys.is_cpu else _gumbel)(keys, self.vocab)[
                :, 0
            ]
        return self._drawn[depth]

    def after_each(self, depths: Tensor, deepest: int) -> Tensor:
        """Return `after` for all `depths` [rows, nodes]. It broadcasts to [rows, nodes, vocab]."""
        if deepest == 0:
            return self.after(0)[:, None]
        return take(torch.stack([self.after(depth) for depth in range(deepest + 1)], 1), depths)

    def independent(self, purpose: str) -> "Noise":
        """Return noise that is independent of this noise, and of every other round's."""
        seeds = [derive_seed(seed, position, purpose) for seed, position in self._places]
        return Noise(seeds, [0] * len(seeds), self.vocab, self._device)

    def uniform(self, count: int) -> Tensor:
        """Return [rows, count] numbers in [0, 1). A larger `count` starts with the same numbers."""
        generators = [random.Random(derive_seed(*key, "uniform")) for key in self._places]
        numbers = [[each.getrandbits(24) / 2**24 for _ in range(count)] for each in generators]
        return to_device(numbers, self._device, torch.float32)


def derive_seed(*keys: int | str) -> int:
    """Hash `keys` into a seed. The result is the same on every machine."""
    return int.from_bytes(hashlib.blake2b(repr(keys).encode(), digest_size=7).digest(), "little")


def _gumbel(keys: Tensor, vocab: int) -> Tensor:
    """Hash each key with each token into Gumbel noise: [rows, depths, vocab].

    The hash is Wellons's lowbias32. Its first shift is left out because both inputs are already
    random, and its last shift because only the high bits are used.
    """
    bits = (keys[:, :, None] ^ _token_keys(vocab, keys.device)).mul_(0x7FEB352D)
    bits ^= (bits >> 15).bitwise_and_(0x1FFFF)
    uniform = bits.mul_(0x846CA68B - 2**32).bitwise_right_shift_(9).float().add_(2**22 + 0.5)
    return uniform.mul_(2**-23).log_().neg_().log_().neg_()


def _gumbel_in_numpy(keys: Tensor, vocab: int) -> Tensor:
    """Do what `_gumbel` does. At one row's size, NumPy takes a third of torch's time."""
    bits = (keys.numpy()[:, :, None] ^ _token_keys(vocab, keys.device).numpy()).view(np.uint32)
    bits *= np.uint32(0x7FEB352D)
    bits ^= bits >> 15
    bits *= np.uint32(0x846CA68B)
    values = np.add(bits.view(np.int32) >> 9, np.float32(2**22 + 0.5), dtype=np.float32)
    values *= np.float32(2**-23)
    for _ in range(2):
        np.negative(np.log(values, values), values)
    return torch.from_numpy(values)


@cache
def _token_keys(vocab: int, device: torch.device) -> Tensor:
    digest = hashlib.shake_128(b"tokens").digest(4 * vocab)
    return torch.frombuffer(bytearray(digest), dtype=torch.int32).to(device, non_blocking=True)
