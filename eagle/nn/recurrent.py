"""Recurrent layers on a tree: short convolutions, the gated delta rule and Mamba2.

A recurrent layer summarizes a text in a state. Giving each node of a tree its own state would take
too much memory, so a forward pass changes no state. It computes each node's output from the node's
ancestors and from the committed state, which is the state after the accepted text. It saves the
node's few inputs in a scratch slot, a temporary entry of the cache. A commit then applies the slots
of the accepted path to the state. Each row of the batch keeps its state in one page of the cache.

A convolution's state is its *window*, which holds the last `kernel_size - 1` committed inputs.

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

# A commit updates the layers in groups, which keeps its temporary tensors small. A group applies
# about this many scratch slots, summed over its layers.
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
    taps: int  # The kernel size: how many tokens the convolution reads, including the newest.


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

    `windows` and `states` hold the committed state, and their first axis is the page. The two
    scratch tensors hold what a commit needs to know of each node of the present tree.
    """

    # Each convolution's last committed inputs: [pages, kernel_size - 1, layers, channels].
    windows: Tensor
    # Each convolution's input in each scratch slot: [rows, slots, layers, channels].
    convolution_scratch: Tensor
    # Each scan's committed state: [pages, layers, heads, key_dim, value_dim].
    states: Tensor
    # Each scan's key, update and log decay in each scratch slot: [rows, slots, layers, width].
    scan_scratch: Tensor

    def convolve(
        self,
        layer: int,
        pages: Tensor,  # [rows] The page of each row's committed state.
        visible: Tensor,  # [rows, tokens, slots] True at a token's slot and its ancestors' slots.
        inputs: Tensor,
        weight: Tensor,
    ) -> Tensor:
        """Convolve `inputs` [rows, tokens, channels] with `weight` [channels, kernel_size].

        A node's convolution looks back over the inputs of the node's ancestors, nearest first, and
        then over the inputs of the committed text.
        """
        rows, tokens, slots = visible.shape
        kernel_size = weight.shape[1]
        scratch = self.convolution_scratch[:rows, :slots, layer]
        scratch[:, -tokens:] = inputs
        committed_inputs = self.windows[:, :, layer][pages]  # [rows, kernel_size - 1, channels]
        history = torch.cat([committed_inputs, scratch], 1)

        # In `history`, a token sees all the committed inputs and its `visible` slots. Its
        # convolution reads the last `kernel_size` entries that it sees.
        is_seen = F.pad(visible, (kernel_size - 1, 0), value=True)
        seen_indices = is_seen * torch.arange(is_seen.shape[2], device=is_seen.device)
        nearest = seen_indices.topk(kernel_size).values.flip(2)
        nearest_inputs = take(history, nearest.flatten(1)).unflatten(1, (tokens, kernel_size))
        return (nearest_inputs * weight.T).sum(2)

    def scan(
        self,
        layer: int,
        pages: Tensor,  # [rows] The page of each row's committed state.
        visible: Tensor,  # [rows, tokens, slots] True at a token's slot and its ancestors' slots.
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

        # The keys, updates and log decays are views, so writing to them fills the scratch slots.
        scratch = self.scan_scratch[:rows, :slots, layer]
        keys, updates, log_decays = _split_slots(scratch, shape)
        keys[:, -tokens:] = key
        log_decays[:, -tokens:] = log_decay
        updates = updates.transpose(1, 2)

        state = self.states[:, layer][pages]
        keys = _by_head(keys, heads)
        # These say how much each term has decayed by each token. `state_decay` is
        # [rows, heads, tokens, 1], and `slot_decays` is [rows, heads, tokens, slots]. The latter is
        # 0 for a slot that is off the token's path, which applies the tree's mask.
        state_decay, slot_decays = _decays(log_decays.transpose(1, 2)[:, :, None], visible[:, None])

        new_updates = value.transpose(1, 2).to(state.dtype)
        if gate is not None:
            # Under the delta rule, a token's update depends on its ancestors' updates:
            #     update[t] + sum(overlaps[t, s] * update[s]) = gate * (value - from_state)[t]
            # The sum runs over the slots s before t, so this is one lower triangular system.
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

    def advance(self, accepted_paths: Tensor, shape: ScanShape) -> None:
        """Apply the scratch slots of accepted paths to the convolutions' and the scans' states.

        `accepted_paths` is [paths, 3 + max_length]. Each path is described by these integers:

        - the row of the batch whose scratch slots it reads,
        - the page of the state to update,
        - its length,
        - and its scratch slots, padded to `max_length`.
        """
        paths = _Paths(
            rows=accepted_paths[:, :1],
            pages=accepted_paths[:, 1],
            lengths=accepted_paths[:, 2:3],
            slots=accepted_paths[:, 3:],
        )
        self._advance_windows(paths)

        depths = torch.arange(paths.slots.shape[1], device=accepted_paths.device)
        is_on_path = (depths < paths.lengths)[:, None]
        layers_at_once = max(1, _SLOTS_AT_ONCE // paths.slots.numel())
        for first_layer in range(0, self.states.shape[1], layers_at_once):
            layers = slice(first_layer, first_layer + layers_at_once)
            self._advance_states(paths, is_on_path, layers, shape)

    def _advance_windows(self, paths: "_Paths") -> None:
        """Shift each convolution's window forward over the inputs on the accepted `paths`."""
        window_length = self.windows.shape[1]
        if not window_length:
            return
        # Think of the old window followed by the path's inputs as one sequence. The new window is
        # the end of that sequence, at the positions `indices` [paths, window_length].
        indices = paths.lengths + torch.arange(window_length, device=paths.lengths.device)
        path_slots = paths.slots.gather(1, (indices - window_length).clamp(min=0))

        # Both of these are [paths, window_length, layers, channels].
        from_window = self.windows[paths.pages[:, None], indices.clamp(max=window_length - 1)]
        from_path = self.convolution_scratch[paths.rows, path_slots]
        is_in_old_window = (indices < window_length)[:, :, None, None]
        self.windows[paths.pages] = from_window.where(is_in_old_window, from_path)

    def _advance_states(
        self, paths: "_Paths", is_on_path: Tensor, layers: slice, shape: ScanShape
    ) -> None:
        """Apply the scratch slots of the accepted `paths` to the scans' states in `layers`.

        `is_on_path` [paths, 1, max_length] is false where `paths.slots` holds only padding.
        """
        states = self.states[:, layers]  # [pages, layers, heads, key_dim, value_dim]
        # The contents of the paths' slots are [paths, max_length, layers, width].
        contents = self.scan_scratch[:, :, layers][paths.rows, paths.slots]

        # Each pair of a path and a layer becomes one row of a batch.
        keys, updates, log_decays = _split_slots(contents.transpose(1, 2).flatten(0, 1), shape)
        is_applied = is_on_path.repeat_interleave(states.shape[1], 0)
        state_decay, slot_decays = _decays(log_decays.transpose(1, 2), is_applied)

        decayed_keys = _by_head(keys, shape.heads) * slot_decays[..., None]
        added = decayed_keys.mT @ updates.transpose(1, 2)
        new_states = state_decay[..., None] * states[paths.pages].flatten(0, 1) + added
        states[paths.pages] = new_states.view(len(paths.pages), *states.shape[1:])


class _Paths(NamedTuple):
    """The accepted paths of one commit, each of which updates one committed state."""

    rows: Tensor  # [paths, 1] The row of the batch whose scratch slots the path reads.
    pages: Tensor  # [paths] The page of the state that the path updates.
    lengths: Tensor  # [paths, 1] The number of tokens on the path.
    slots: Tensor  # [paths, max_length] The scratch slots of those tokens, followed by padding.


def _split_slots(contents: Tensor, shape: ScanShape) -> tuple[Tensor, Tensor, Tensor]:
    """Split the `contents` [..., width] of scratch slots into keys, updates and log decays.

    The results are views of `contents`.
    """
    part_widths = shape.slot
    keys, updates, log_decays = contents.split(part_widths, -1)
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
