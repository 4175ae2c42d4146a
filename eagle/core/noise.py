"""Sampling noise that is a hash of the seed, the position and the token.

A token is sampled with the Gumbel-max trick: add independent Gumbel noise g[t] to each token's
logit, and take the largest sum. The winner follows softmax(logits) exactly.

Here g[t] is not drawn from a generator. It is computed from the request's seed, the position in the
text, and t. The token that is sampled at a position is therefore the same whether that position was
drafted or decoded plainly, in any batch and on any device. A drafter can also add the same noise to
its own logits, which makes it more likely to propose the token that the target will sample.

One uniform number and a cumulative sum would be cheaper than noise for every token. But then a
small rounding error in the logits would change the sampled token far more often.
"""

import copy
import hashlib
import random
from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from eagle.core.pages import Ahead
from eagle.core.picking import Picker
from eagle.core.tensors import take, to_device

# These are the two multipliers of lowbias32, Chris Wellons's hash of a 32-bit integer.
FIRST_MULTIPLIER = 0x7FEB352D
SECOND_MULTIPLIER = 0x846CA68B


class Noise:
    """The random numbers of one round, for each row. They are computed when first needed."""

    def __init__(
        self,
        seeds: Sequence[int],
        positions: Sequence[int],
        vocab: int,
        device: torch.device,
        ahead: Ahead | None = None,
        picker: Picker | None = None,
    ) -> None:
        """`positions` holds the position of each row's next token, according to the host.

        A GPU may already have committed a round that the host has not read. `ahead.counts` then
        holds the number of tokens in that round, and is added to `positions`.

        `picker` is a kernel that can compute this noise and sample with it in one call.
        """
        self.seeds = seeds
        self.vocab = vocab
        self.picker = picker
        self._ahead = ahead
        self._device = device
        self._seeds_and_positions = list(zip(seeds, positions, strict=True))
        self._gumbel_by_depth: dict[int, Tensor] = {}

    def keys(self, depths: int, first: int = 0) -> Tensor:
        """Return `[rows, depths]` hashes of (seed, position), from which the noise is computed.

        `depths` is the number of tree depths to cover. Column i is for the token that follows a
        node at depth `first + i`.
        """
        # If `self._ahead` is set, the GPU has committed a round that the host has not read, so the
        # host does not know how many tokens each row gained. It makes enough keys for the largest
        # possible gain, and the device picks the right ones by `self._ahead.counts`.
        count = depths + self._ahead.max_count if self._ahead else depths
        table = [
            [_position_key(seed, position + first + offset) for offset in range(count)]
            for seed, position in self._seeds_and_positions
        ]
        keys = to_device(table, self._device, torch.int32)
        if self._ahead is None:
            return keys
        offsets = self._ahead.counts[:, None] + torch.arange(depths, device=self._device)
        return take(keys, offsets)

    def using(self, keys: Tensor, is_sampled: Tensor) -> "Noise":
        """Return a copy that computes its Gumbel noise from the given `keys`, inside a CUDA graph.

        `keys` `[rows, depths]` is an input of the graph. It holds the hashes of (seed, position)
        that `Noise.keys` returns. The rows in which `is_sampled` `[rows, 1, 1]` is false are
        greedy, and get zeros.
        """
        gumbel = _gumbel(keys, self.vocab).mul_(is_sampled)
        noise = copy.copy(self)
        noise._gumbel_by_depth = dict(enumerate(gumbel.unbind(1)))
        return noise

    def after(self, depth: int) -> Tensor:
        """Return the Gumbel noise `[rows, vocab]` for the token that follows a node at `depth`."""
        if depth not in self._gumbel_by_depth:
            position_hashes = self.keys(depths=1, first=depth)  # [rows, 1]
            compute_gumbel = _gumbel_in_numpy if position_hashes.is_cpu else _gumbel
            gumbel = compute_gumbel(position_hashes, self.vocab)  # [rows, 1, vocab]
            self._gumbel_by_depth[depth] = gumbel[:, 0]
        return self._gumbel_by_depth[depth]

    def after_each(self, depths: Tensor, deepest: int) -> Tensor:
        """Return the Gumbel noise for every node of a tree, given the `depths` `[rows, nodes]`.

        No depth is above `deepest`. The result broadcasts to `[rows, nodes, vocab]`.
        """
        if deepest == 0:
            return self.after(0)[:, None]
        by_depth = torch.stack([self.after(depth) for depth in range(deepest + 1)], 1)
        return take(by_depth, depths)

    def independent(self, purpose: str) -> "Noise":
        """Return a separate stream of noise for one `purpose`, such as "draft" or "accept".

        The stream is independent of this noise, of other purposes' streams and of other rounds.
        """
        seeds = [
            derive_seed(seed, position, purpose) for seed, position in self._seeds_and_positions
        ]
        return Noise(seeds, [0] * len(seeds), self.vocab, self._device)

    def uniform(self, count: int) -> Tensor:
        """Return `[rows, count]` uniform random numbers in [0, 1).

        A second call returns the same numbers. A larger `count` only appends more of them.
        """
        rows = []
        for seed, position in self._seeds_and_positions:
            generator = random.Random(derive_seed(seed, position, "uniform"))
            # float32 holds 24 bits exactly, so no number rounds up to 1.
            rows.append([generator.getrandbits(24) / 2**24 for _ in range(count)])
        return to_device(rows, self._device, torch.float32)


def derive_seed(*keys: int | str) -> int:
    """Hash `keys` into a seed. The result is the same on every machine."""
    digest = hashlib.blake2b(repr(keys).encode(), digest_size=7).digest()
    return int.from_bytes(digest, "little")


def _position_key(seed: int, position: int) -> int:
    """Hash a seed and a position into a signed 32-bit integer."""
    return derive_seed(seed, position) % 2**32 - 2**31


def _gumbel(keys: Tensor, vocab: int) -> Tensor:
    """Hash each of `keys` [rows, depths] with each token into Gumbel noise [rows, depths, vocab].

    The hash is lowbias32 without two of its shifts. Its first shift is not needed, because `keys`
    and the tokens' keys are already random. Its last shift is not needed, because only the high
    bits of the result are used.
    """
    bits = keys[:, :, None] ^ token_keys(vocab, keys.device)
    bits.mul_(FIRST_MULTIPLIER)
    # torch's int32 is signed, so `>>` fills the high bits with the sign bit. The mask clears those
    # bits, which gives the unsigned shift that the hash needs.
    bits ^= (bits >> 15).bitwise_and_(0x1FFFF)
    bits.mul_(SECOND_MULTIPLIER - 2**32)  # This is the same 32 bits, read as a signed integer.

    # This shift keeps the sign, so the top 23 bits give an integer in [-2**22, 2**22).
    top_bits = bits.bitwise_right_shift_(9)
    uniform = top_bits.float().add_(2**22 + 0.5).mul_(2**-23)  # This is strictly between 0 and 1.
    return uniform.log_().neg_().log_().neg_()  # Gumbel noise is -log(-log(uniform)).


def _gumbel_in_numpy(keys: Tensor, vocab: int) -> Tensor:
    """Compute the same noise as `_gumbel`. For one row, NumPy takes a third of torch's time.

    `keys` [rows, depths] holds hashes of (seed, position). Each is hashed with each token, and the
    result is [rows, depths, vocab].
    """
    bits = (keys.numpy()[:, :, None] ^ token_keys(vocab, keys.device).numpy()).view(np.uint32)
    bits *= np.uint32(FIRST_MULTIPLIER)
    bits ^= bits >> 15
    bits *= np.uint32(SECOND_MULTIPLIER)

    # The top 23 bits, read as a signed integer, lie in [-2**22, 2**22). Shifting and scaling that
    # range gives a uniform number strictly between 0 and 1.
    values = np.add(bits.view(np.int32) >> 9, np.float32(2**22 + 0.5), dtype=np.float32)
    values *= np.float32(2**-23)
    # Applying -log twice turns a uniform number into a Gumbel one.
    for _ in range(2):
        np.log(values, out=values)
        np.negative(values, out=values)
    return torch.from_numpy(values)


@cache
def token_keys(vocab: int, device: torch.device) -> Tensor:
    """Return a fixed, random-looking int32 for each token of the vocabulary."""
    digest = hashlib.shake_128(b"tokens").digest(4 * vocab)
    return torch.frombuffer(bytearray(digest), dtype=torch.int32).to(device, non_blocking=True)
