"""Recurrent layers on a tree: short convolutions, the gated delta rule and Mamba2.

A recurrent layer summarizes a text in a state. Giving each node of a tree its own state would take
too much memory, so a forward pass changes no state. It computes each node's output from the node's
ancestors and from the committed state, which is the state after the accepted text. It saves the
node's few inputs in a scratch slot, a temporary entry of the cache. A commit then applies the slots
of the accepted path to the state.

"Scan" is our name for a layer of either the gated delta rule or Mamba2. A scan's state S is a
matrix for each head, and each token does this:

    S = exp(log_decay) * S
    update = gate * (value - key @ S)     (in Mamba2, update = value)
    S = S + outer(key, update)
    output = query @ S
"""

from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from eagle.core.tensors import take
from eagle.nn.layer import Attend

# A commit updates several layers at once. To keep its temporary tensors small, it takes only so
# many that they have about this number of scratch slots to apply in total.
_SLOTS_AT_ONCE = 256


class Mix(Attend, Protocol):
    """The token mixers of one forward pass: attention, convolutions and scans.

    A token mixer is an operation through which a token reads other tokens. The `layer` argument of
    a method counts only the layers of that kind, from 0.
    """

    def convolve(self, layer: int, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Apply a causal convolution and add `bias`. `Recurrent.convolve` documents the shapes."""

    def scan(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        log_decay: Tensor,
        gate: Tensor | None,
    ) -> Tensor:
        """Apply the gated delta rule or Mamba2. `Recurrent.scan` documents the shapes."""


class ConvolutionShape(NamedTuple):
    """The size of a depthwise causal convolution."""

    channels: int
    taps: int  # The number of tokens that the convolution reads, which includes the newest.


class ScanShape(NamedTuple):
    """The sizes of a scan. With fewer `key_heads` than `heads`, heads share keys and queries."""

    heads: int
    key_heads: int
    key_dim: int
    value_dim: int

    @property
    def slot(self) -> list[int]:
        """The widths of the key, the update and the log decay that a scratch slot holds."""
        return [self.key_heads * self.key_dim, self.heads * self.value_dim, self.heads]


class Recurrent(NamedTuple):
    """The cached tensors of the recurrent layers, and the plain torch code that runs on them.

    `convolve` and `scan` share two arguments. `pages` [rows] holds each row's index into `windows`
    and `states`. `visible` [rows, tokens, slots] says which scratch slots hold a token's ancestors
    or the token itself.
    """

    # Each convolution's last committed inputs: [pages, taps - 1, layers, channels].
    windows: Tensor
    # Each convolution's input in each scratch slot: [rows, slots, layers, channels].
    inputs: Tensor
    # Each scan's committed state: [pages, layers, heads, key_dim, value_dim].
    states: Tensor
    # Each scan's key, update and log decay in each scratch slot: [rows, slots, layers, width].
    steps: Tensor

    def convolve(
        self, layer: int, pages: Tensor, visible: Tensor, inputs: Tensor, weight: Tensor
    ) -> Tensor:
        """Convolve `inputs` [rows, tokens, channels] with `weight` [channels, taps].

        The inputs that come before a node are those of its nearest ancestors, and then those of
        the committed text.
        """
        rows, tokens, slots = visible.shape
        taps = weight.shape[1]
        scratch = self.inputs[:rows, :slots, layer]
        scratch[:, -tokens:] = inputs
        history = torch.cat([self.windows[:, :, layer][pages], scratch], 1)

        # A token sees all the committed inputs and its `visible` slots. Its convolution reads the
        # last `taps` of those entries.
        is_seen = F.pad(visible, (taps - 1, 0), value=True)
        seen_indices = is_seen * torch.arange(is_seen.shape[2], device=is_seen.device)
        nearest = seen_indices.topk(taps).values.flip(2)
        windows = take(history, nearest.flatten(1)).unflatten(1, (tokens, taps))
        return (windows * weight.T).sum(2)

    def scan(
        self,
        layer: int,
        pages: Tensor,
        visible: Tensor,
        query: Tensor,  # [rows, tokens, key_heads, key_dim]
        key: Tensor,  # [rows, tokens, key_heads, key_dim]
        value: Tensor,  # [rows, tokens, heads, value_dim]
        log_decay: Tensor,  # [rows, tokens, heads]
        gate: Tensor | None,  # [rows, tokens, heads], or None for Mamba2.
    ) -> Tensor:
        """Return each token's output [rows, tokens, heads, value_dim].

        A node's state is a sum: the committed state, plus one outer product for each slot on the
        node's path. Each term has decayed since it was added. The query is multiplied by each term
        separately, so the node's state is never formed.
        """
        rows, tokens, slots = visible.shape
        heads = value.shape[2]
        earlier_slots = slots - tokens  # These slots hold the upper levels of a growing tree.
        shape = ScanShape(heads, key.shape[2], key.shape[3], value.shape[3])

        # These three tensors are views, so writing to them fills the scratch slots.
        keys, updates, log_decays = _split_steps(self.steps[:rows, :slots, layer], shape)
        keys[:, -tokens:] = key
        log_decays[:, -tokens:] = log_decay
        updates = updates.transpose(1, 2)

        state = self.states[:, layer][pages]
        keys = _by_head(keys, heads)
        state_decay, slot_decays = _decays(log_decays.transpose(1, 2)[:, :, None], visible[:, None])

        new_updates = value.transpose(1, 2).to(state.dtype)
        if gate is not None:
            # Under the delta rule, a token's update depends on its ancestors' updates. Ancestors
            # lie in earlier slots, so the updates solve one lower triangular system.
            new_keys = keys[:, :, earlier_slots:]
            gate = gate.transpose(1, 2)[..., None]
            overlaps = gate * slot_decays * (new_keys @ keys.mT)
            from_earlier_slots = overlaps[..., :earlier_slots] @ updates[:, :, :earlier_slots]
            from_state = state_decay * (new_keys @ state)
            new_updates = torch.linalg.solve_triangular(
                overlaps[..., earlier_slots:],
                gate * (new_updates - from_state) - from_earlier_slots,
                upper=False,
                unitriangular=True,
            )
        updates[:, :, earlier_slots:] = new_updates

        queries = _by_head(query.to(state.dtype), heads)
        output_of_state = state_decay * (queries @ state)
        output_of_slots = (slot_decays * (queries @ keys.mT)) @ updates
        return (output_of_state + output_of_slots).transpose(1, 2)

    def advance(self, moves: Tensor, shape: ScanShape) -> None:
        """Apply accepted scratch slots to the committed windows and states.

        A move is one update of one state. Each row of `moves` [moves, 3 + n] holds the index of a
        row of the batch, the page of the state, a count, and then a path of n scratch slots. The
        path's first `count` slots are applied to the state in that page.
        """
        move = _Moves(rows=moves[:, :1], pages=moves[:, 1], counts=moves[:, 2:3], path=moves[:, 3:])
        self._advance_windows(move)

        is_applied = (torch.arange(move.path.shape[1], device=moves.device) < move.counts)[:, None]
        layers_at_once = max(1, _SLOTS_AT_ONCE // move.path.numel())
        for first_layer in range(0, self.states.shape[1], layers_at_once):
            layers = slice(first_layer, first_layer + layers_at_once)
            self._advance_states(move, is_applied, layers, shape)

    def _advance_windows(self, move: "_Moves") -> None:
        """Shift each convolution's window forward over the accepted inputs."""
        length = self.windows.shape[1]
        if not length:
            return
        # The new window is a slice of the old window followed by the path's inputs. `indices` are
        # its positions in that joined sequence.
        indices = move.counts + torch.arange(length, device=move.counts.device)
        from_window = self.windows[move.pages[:, None], indices.clamp(max=length - 1)]
        from_path = self.inputs[move.rows, move.path.gather(1, (indices - length).clamp(min=0))]
        is_in_old_window = (indices < length)[:, :, None, None]
        self.windows[move.pages] = from_window.where(is_in_old_window, from_path)

    def _advance_states(
        self, move: "_Moves", is_applied: Tensor, layers: slice, shape: ScanShape
    ) -> None:
        """Update the states of `layers` with the slots where `is_applied` [moves, 1, n] is true."""
        states = self.states[:, layers]
        steps = self.steps[:, :, layers][move.rows, move.path]

        # Each pair of a move and a layer becomes one row of a batch.
        keys, updates, log_decays = _split_steps(steps.transpose(1, 2).flatten(0, 1), shape)
        is_seen = is_applied.repeat_interleave(states.shape[1], 0)
        state_decay, slot_decays = _decays(log_decays.transpose(1, 2), is_seen)

        decayed_keys = _by_head(keys, shape.heads) * slot_decays[..., None]
        added = decayed_keys.mT @ updates.transpose(1, 2)
        new_states = state_decay[..., None] * states[move.pages].flatten(0, 1) + added
        states[move.pages] = new_states.view(len(move.pages), *states.shape[1:])


class _Moves(NamedTuple):
    """The columns of the `moves` that `Recurrent.advance` takes."""

    rows: Tensor  # [moves, 1]
    pages: Tensor  # [moves]
    counts: Tensor  # [moves, 1]
    path: Tensor  # [moves, n]


def _split_steps(steps: Tensor, shape: ScanShape) -> tuple[Tensor, Tensor, Tensor]:
    """Return views of the keys, the updates and the log decays in `steps` [..., width]."""
    keys, updates, log_decays = steps.split(shape.slot, -1)
    return (
        keys.unflatten(-1, (shape.key_heads, shape.key_dim)),
        updates.unflatten(-1, (shape.heads, shape.value_dim)),
        log_decays,
    )


def _by_head(vectors: Tensor, heads: int) -> Tensor:
    """Turn [rows, tokens, key_heads, width] into [rows, heads, tokens, width]."""
    return vectors.transpose(1, 2).repeat_interleave(heads // vectors.shape[2], 1)


def _decays(log_decays: Tensor, is_seen: Tensor) -> tuple[Tensor, Tensor]:
    """Return how much the committed state and each slot's update decay along a path.

    `is_seen` [..., slots] is true for the slots on the path. The first result [..., 1] is the
    product of the decays of all those slots, and applies to the committed state. The second
    [..., slots] holds, for each slot, the product of the decays of the later slots on the path. It
    is zero for a slot that is off the path.
    """
    suffix_sums = log_decays.where(is_seen, 0.0).flip(-1).cumsum(-1).flip(-1)
    state_decay = suffix_sums[..., :1].exp()
    slot_decays = F.pad(suffix_sums[..., 1:], (0, 1)).exp() * is_seen
    return state_decay, slot_decays
