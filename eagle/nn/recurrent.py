"""Recurrent layers on a tree: short convolutions, the gated delta rule and Mamba2.

A forward pass changes no row's state. It leaves each token's few inputs in a scratch slot, and a
commit applies those of the accepted path. So memory does not grow with nodes times states.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from eagle.core.tensors import take

_SLOTS_AT_ONCE = 256


class ConvolutionShape(NamedTuple):
    channels: int
    taps: int


class ScanShape(NamedTuple):
    heads: int
    key_heads: int
    key_dim: int
    value_dim: int

    @property
    def slot(self) -> list[int]:
        """The widths of a scratch slot's keys, updates and log decays."""
        return [self.key_heads * self.key_dim, self.heads * self.value_dim, self.heads]


class Recurrent(NamedTuple):
    """The tensors of a cache's recurrent layers."""

    windows: Tensor  # [pages, taps - 1, layers, channels] The last inputs of each convolution.
    inputs: Tensor  # [rows, slots, layers, channels] Those of the scratch slots.
    states: Tensor  # [pages, layers, heads, key_dim, value_dim]
    steps: Tensor  # [rows, slots, layers, width] What each scratch slot does to a state.

    def convolve(
        self, layer: int, pages: Tensor, visible: Tensor, inputs: Tensor, weight: Tensor
    ) -> Tensor:
        """Convolve `inputs` [rows, tokens, channels]. A node's window is its nearest ancestors."""
        (rows, tokens, slots), taps = visible.shape, weight.shape[1]
        scratch = self.inputs[:rows, :slots, layer]
        scratch[:, -tokens:] = inputs
        history = torch.cat([self.windows[:, :, layer][pages], scratch], 1)
        seen = F.pad(visible, (taps - 1, 0), value=True)
        nearest = (seen * torch.arange(seen.shape[2], device=seen.device)).topk(taps).values
        windows = take(history, nearest.flip(2).flatten(1)).unflatten(1, (tokens, taps))
        return (windows * weight.T).sum(2)

    def scan(
        self,
        layer: int,
        pages: Tensor,
        visible: Tensor,
        query: Tensor,  # [rows, tokens, key_heads, key_dim]
        key: Tensor,
        value: Tensor,  # [rows, tokens, heads, value_dim]
        log_decay: Tensor,  # [rows, tokens, heads]
        gate: Tensor | None,  # Without it, each value is its token's update, as in Mamba2.
    ) -> Tensor:
        """Return each token's output, in a closed form of these steps from its parent's state S:

        S = exp(log_decay) * S
        update = gate * (value - key @ S)
        S = S + outer(key, update)
        output = query @ S
        """
        (rows, tokens, slots), heads = visible.shape, value.shape[2]
        shape = ScanShape(heads, key.shape[2], key.shape[3], value.shape[3])
        keys, updates, decays = _parts(self.steps[:rows, :slots, layer], shape)
        keys[:, -tokens:], decays[:, -tokens:] = key, log_decay
        state, earlier = self.states[:, layer][pages], slots - tokens
        keys, updates = _by_head(keys, heads), updates.transpose(1, 2)
        whole, since = _decays(decays.transpose(1, 2)[:, :, None], visible[:, None])
        new = value.transpose(1, 2).to(state.dtype)
        if gate is not None:
            own, gate = keys[:, :, earlier:], gate.transpose(1, 2)[..., None]
            overlaps = gate * since * (own @ keys.mT)
            known = overlaps[..., :earlier] @ updates[:, :, :earlier]
            new = torch.linalg.solve_triangular(
                overlaps[..., earlier:],
                gate * (new - whole * (own @ state)) - known,
                upper=False,
                unitriangular=True,
            )
        updates[:, :, earlier:] = new
        queries = _by_head(query.to(state.dtype), heads)
        return (whole * (queries @ state) + (since * (queries @ keys.mT)) @ updates).transpose(1, 2)

    def advance(self, moves: Tensor, shape: ScanShape) -> None:
        """Each row of `moves` has a row of the scratch slots, a page, a count, and then a path.

        The first `count` slots of the path are applied to that page's windows and states.
        """
        rows, pages, counts, path = moves[:, :1], moves[:, 1], moves[:, 2:3], moves[:, 3:]
        if kept := self.windows.shape[1]:
            later = counts + torch.arange(kept, device=moves.device)
            old = self.windows[pages[:, None], later.clamp(max=kept - 1)]
            new = self.inputs[rows, path.gather(1, (later - kept).clamp(min=0))]
            self.windows[pages] = old.where((later < kept)[:, :, None, None], new)
        taken = (torch.arange(path.shape[1], device=moves.device) < counts)[:, None]
        # All layers go at once, unless their temporary tensors would be large.
        together = max(1, _SLOTS_AT_ONCE // path.numel())
        for first in range(0, self.states.shape[1], together):
            part = slice(first, first + together)
            states, steps = self.states[:, part], self.steps[:, :, part][rows, path]
            keys, updates, decays = _parts(steps.transpose(1, 2).flatten(0, 1), shape)
            seen = taken.repeat_interleave(states.shape[1], 0)
            whole, since = _decays(decays.transpose(1, 2), seen)
            added = (_by_head(keys, shape.heads) * since[..., None]).mT @ updates.transpose(1, 2)
            new = whole[..., None] * states[pages].flatten(0, 1) + added
            states[pages] = new.view(len(pages), *states.shape[1:])


def _parts(steps: Tensor, shape: ScanShape) -> tuple[Tensor, Tensor, Tensor]:
    keys, updates, decays = steps.split(shape.slot, -1)
    return (
        keys.unflatten(-1, (shape.key_heads, shape.key_dim)),
        updates.unflatten(-1, (shape.heads, shape.value_dim)),
        decays,
    )


def _by_head(vectors: Tensor, heads: int) -> Tensor:
    """Turn [rows, tokens, key_heads, width] into [rows, heads, tokens, width]."""
    return vectors.transpose(1, 2).repeat_interleave(heads // vectors.shape[2], 1)


def _decays(log_decays: Tensor, seen: Tensor) -> tuple[Tensor, Tensor]:
    """Return the decay over all the slots that are `seen` [..., slots], and that since each one."""
    sums = log_decays.where(seen, 0.0).flip(-1).cumsum(-1).flip(-1)
    return sums[..., :1].exp(), F.pad(sums[..., 1:], (0, 1)).exp() * seen
