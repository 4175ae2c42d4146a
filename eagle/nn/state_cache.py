"""The cache of a model with recurrent layers: pages of keys and values, and a state for each row.

Keys and values can be cut back to any shorter text, but a recurrent state cannot. A later prompt
can therefore reuse a text only up to a checkpoint, which is a copy of the state at some length. A
text has up to three checkpoints:

- "end" is at the end of the text, where a conversation's next turn may go on.
- "prompt" is shortly before the prompt's end, because the chat template may change the prompt's
  last tokens in the next turn.
- "branch" is where the prompt diverged from an earlier text, such as after a shared system prompt.

The recurrent layers are short convolutions and *scans*, which are delta rule or Mamba2 layers. A
row's state for all those layers is one page of a second store. A forward pass leaves that state
unchanged, and saves each token's inputs to those layers in a *scratch slot*. A commit then applies
the slots of the accepted path to the state.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from eagle.core.pages import Page, PageStore, SavedRow, with_spare_room
from eagle.core.tensors import to_device
from eagle.core.tree_mask import TreeMask
from eagle.nn.cache import Attention, AttentionLayers, CachedAttention, KVCache
from eagle.nn.recurrent import ConvolutionShape, Recurrent, ScanShape

# While a text is decoded, it holds its present state and at most the "prompt" and "branch"
# checkpoints. When the text is saved, a copy of its present state becomes the "end" checkpoint.
STATES_PER_TEXT = 3
# In the next turn of a conversation, the chat template may change up to this many tokens at the end
# of the previous prompt, for example by dropping "<think>".
_REWRITTEN_TOKENS = 16
# A prefill's chunks are short, because each token needs a scratch slot in every recurrent layer.
_CHUNK_TOKENS = 192
_MIN_CHUNK_TOKENS = 32
# A commit frees the recurrent layers' scratch tensors if they have more slots per row than this.
_MAX_KEPT_SLOTS = 64
_INITIAL_STATE_PAGES = 4  # The store of states starts with room for this many, and then grows.

# An `AdvanceStates` applies the accepted tokens to the recurrent states. `Recurrent.advance` does
# this in plain torch, and a back end may supply a faster function.
AdvanceStates = Callable[[Recurrent, Tensor, ScanShape], None]


def state_dtype(model_dtype: torch.dtype) -> torch.dtype:
    """Return the dtype of recurrent states: at least float32, since they sum over a whole text."""
    return torch.promote_types(model_dtype, torch.float32)


class RecurrentLayers(NamedTuple):
    """How many convolutions and scans (delta rule or Mamba2 layers) a model has, and their sizes.

    All the convolutions must have the same size, and so must all the scans.
    """

    convolutions: int = 0
    convolution: ConvolutionShape = ConvolutionShape(1, 1)
    scans: int = 0
    scan: ScanShape = ScanShape(1, 1, 1, 1)

    @property
    def page_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the two tensors that hold one row's recurrent state for all the layers."""
        num_convolutions = self.convolutions
        num_scans = self.scans
        channels, kernel_size = self.convolution
        return {
            # A convolution's window holds its last inputs, which the next token will read.
            "windows": (kernel_size - 1, num_convolutions, channels),
            "states": (num_scans, self.scan.heads, self.scan.key_dim, self.scan.value_dim),
        }

    @property
    def numbers(self) -> int:
        """How many numbers one row's state holds. It is 0 for a model without recurrent layers."""
        return sum(math.prod(shape) for shape in self.page_shapes.values())


class StateStore(PageStore):
    """A store of keys and values that has a second store, `states`, for recurrent states."""

    def __init__(self, state_tokens: int) -> None:
        """Make an empty store. One text's states use as much memory as `state_tokens` tokens."""
        super().__init__()
        self._state_tokens = state_tokens
        self.states = PageStore(_INITIAL_STATE_PAGES)  # One page holds the whole state of one row.
        # These are the scratch tensors that CUDA graphs use. The graphs hold their addresses, so
        # they are kept here, where they outlive any one cache.
        self.fixed_scratch: list[Tensor] = []

    def limit_to(self, tokens: int) -> None:
        """Limit both stores to what a pool of `tokens` tokens can need."""
        super().limit_to(tokens)
        # The pool charges each text `_state_tokens` tokens for the memory of its recurrent states.
        # That limits how many texts the pool can hold at once.
        max_texts = max(with_spare_room(tokens) // self._state_tokens, 1)
        self.states.max_pages = STATES_PER_TEXT * max_texts

    def new_state(self, source: Page | None = None) -> Page:
        """Return a new page that holds a copy of the state `source`, or zeros if that is None."""
        version_before = self.states.version
        (page,) = self.states.take(1)
        # CUDA graphs check `self.version` to learn that tensors have moved, but they do not check
        # `self.states.version`. So any rise of the latter is added to the former.
        self.version += self.states.version - version_before

        if source is not None:
            for tensor in self.states.tensors.values():
                tensor[page.number] = tensor[source.number]
        return page


class Checkpoint(NamedTuple):
    """A copy of a row's state after its first `length` tokens."""

    length: int
    state: Page


class SavedStates(NamedTuple):
    """A saved text of a recurrent model: its keys and values, and its checkpoints by name."""

    keys: SavedRow
    checkpoints: dict[str, Checkpoint]

    def reusable(self, length: int) -> int:
        """Return the length of the longest checkpoint that has at most `length` tokens, or 0."""
        lengths = [checkpoint.length for checkpoint in self.checkpoints.values()]
        return max((candidate for candidate in lengths if candidate <= length), default=0)


@dataclass
class _Row:
    """The recurrent state of one row, and its checkpoints by name."""

    state: Page
    checkpoints: dict[str, Checkpoint] = field(default_factory=dict)
    # The checkpoints that are still to be made: each name, with the text's length at which a commit
    # will make it.
    planned: dict[str, int] = field(default_factory=dict)


class StateCache(KVCache):
    """A `KVCache` whose rows also have the states of a model's recurrent layers."""

    store: StateStore
    # [rows] The page of each row's state. It is None until a forward pass needs it.
    _state_pages: Tensor | None
    # Two tensors [rows, slots, layers, width] hold the scratch slots: one has the convolutions'
    # inputs, and one has the scans' keys, updates and decays. The list is empty until first use.
    _scratch: list[Tensor]

    def __init__(
        self,
        layers: AttentionLayers,
        recurrent: RecurrentLayers,
        rows: int,
        store: Any,
        like: Tensor,
        attention: Attention,
        *,
        advance_states: AdvanceStates = Recurrent.advance,
        rows_share_chunk: bool = False,
        shifts_positions: bool = False,
    ) -> None:
        """Start with `rows` empty rows. The cache takes its device and its dtype from `like`.

        With `rows_share_chunk`, a prefill's budget of tokens per chunk is divided among the rows.
        That keeps the scratch tensors small in a large batch.
        """
        super().__init__(layers, rows, store, like, attention, shifts_positions=shifts_positions)
        self._recurrent_layers = recurrent
        self._advance_states = advance_states
        self._rows_share_chunk = rows_share_chunk
        # Only the dtype and the device of this tensor matter. The recurrent tensors get the same.
        self._state_template = like.to(state_dtype(like.dtype))
        # `tensor_with_page_shape` creates each tensor of states, unless an earlier cache on this
        # store has done so.
        for name, page_shape in recurrent.page_shapes.items():
            store.states.tensor_with_page_shape(name, page_shape, self._state_template)
        self._set_rows([_Row(store.new_state()) for _ in range(rows)])

    @property
    def recurrent(self) -> Recurrent:
        """The tensors of the recurrent layers. They exist once `make_room` has been called."""
        committed = self.store.states.tensors
        convolution_scratch, scan_scratch = self._scratch
        return Recurrent(
            windows=committed["windows"],  # The convolutions' last committed inputs.
            convolution_scratch=convolution_scratch,
            states=committed["states"],  # The scans' committed states.
            scan_scratch=scan_scratch,
        )

    @property
    def tensors(self) -> list[Tensor]:
        """The tensors of keys and values, followed by the recurrent layers' tensors."""
        return [*super().tensors, *self.recurrent]

    @property
    def per_row_tensors(self) -> tuple[Tensor, ...]:
        """`KVCache`'s tensors [rows], followed by the page that holds each row's state."""
        if self.fixed_rows:
            # A CUDA graph is being captured, so the pass must read the graph's own copies.
            return self.fixed_rows.numbers
        if self._state_pages is None:
            page_numbers = [row.state.number for row in self._rows]
            self._state_pages = to_device(page_numbers, self.device)
        return *super().per_row_tensors, self._state_pages

    @property
    def chunk(self) -> int:
        tokens = _CHUNK_TOKENS // len(self._rows) if self._rows_share_chunk else _CHUNK_TOKENS
        return min(super().chunk, max(tokens, _MIN_CHUNK_TOKENS))

    def chunks(self, counts: Sequence[int]) -> Iterator[tuple[slice, TreeMask]]:
        """Plan a checkpoint shortly before each prompt's end, then call `SlotCache.chunks`."""
        for row, length, count in zip(self._rows, self.host_lengths, counts, strict=True):
            if count > _REWRITTEN_TOKENS:
                row.planned["prompt"] = length + count - _REWRITTEN_TOKENS
        return super().chunks(counts)

    def mark_branch(self) -> None:
        """Make each row's "branch" checkpoint from its present state."""
        for row, length in zip(self._rows, self.host_lengths, strict=True):
            row.checkpoints["branch"] = Checkpoint(length, self.store.new_state(row.state))

    def make_room(self, scratch: int) -> None:
        super().make_room(scratch)
        self._scratch = self._grown_scratch(self._scratch, len(self._rows), scratch)

    def make_room_for_graph(self, rows: int, scratch: int) -> None:
        """Give each row room for `scratch` scratch slots, for a CUDA graph with `rows` rows.

        A graph needs fixed addresses. So the cache uses the store's scratch tensors, which outlive
        any one cache and move only when they must grow.
        """
        super().make_room(scratch)
        self._scratch = self._grown_scratch(self.store.fixed_scratch, rows, scratch)
        if self._scratch is not self.store.fixed_scratch:
            self.store.fixed_scratch = self._scratch
            # CUDA graphs hold the old addresses. A new version makes them be captured again.
            self.store.version += 1

    def commit(self, path: Tensor | None, counts: Sequence[int]) -> None:
        """Commit the keys and values on `path`, and advance each row's state along it.

        A row commits the scratch slots `path[row, :counts[row]]`. A `path` of None stands for the
        slots 0, 1, 2 and so on.
        """
        # Each state update is three integers: the row, the state's page, and a number of tokens.
        updates = to_device(self._plan_state_updates(counts), self.device)
        longest = max(counts)
        if path is None:
            slots = torch.arange(longest, device=self.device).expand(len(counts), -1)
        else:
            slots = path[:, :longest]
        if longest:
            row_of_each_update = updates[:, 0]
            self._advance(torch.cat([updates, slots[row_of_each_update]], 1))

        super().commit(path, counts)
        # Scratch tensors of a prefill's size take much memory, and decoding needs far fewer slots.
        if self._scratch and self._scratch[0].shape[1] > _MAX_KEPT_SLOTS:
            self._scratch = []

    def keep_rows(self, rows: Sequence[int]) -> None:
        super().keep_rows(rows)
        self._set_rows([self._rows[row] for row in rows])

    def join(self, other: Self) -> None:
        super().join(other)
        self._set_rows(self._rows + other._rows)

    def save(self, row: int) -> SavedStates:
        """Return a row's cached text and its checkpoints, including a new one at the text's end."""
        record = self._rows[row]
        end = Checkpoint(self.host_lengths[row], self.store.new_state(record.state))
        return SavedStates(super().save(row), record.checkpoints | {"end": end})

    def restore(self, row: int, saved: SavedStates, length: int) -> None:
        """Start an empty row from the last checkpoint in the first `length` tokens of `saved`."""
        record = self._rows[row]
        num_cached_tokens = saved.reusable(length)
        super().restore(row, saved.keys, num_cached_tokens)

        for name, checkpoint in saved.checkpoints.items():
            if checkpoint.length == num_cached_tokens:
                record.state = self.store.new_state(checkpoint.state)
                # This is the row's "prompt" checkpoint until its prefill makes a later checkpoint.
                record.checkpoints["prompt"] = checkpoint
            if name == "branch" and checkpoint.length <= num_cached_tokens:
                record.checkpoints["branch"] = checkpoint

        # The new prompt shares `length` tokens with the saved text, and a later prompt may share
        # them too. So a checkpoint is planned at `length`, unless the restored checkpoint is at
        # most `_REWRITTEN_TOKENS` tokens shorter.
        if length > num_cached_tokens + _REWRITTEN_TOKENS:
            record.planned["branch"] = length
        self._set_rows(self._rows)  # The row's state may have a new page, so drop `_state_pages`.

    def _plan_state_updates(self, counts: Sequence[int]) -> list[tuple[int, int, int]]:
        """List the state updates of a commit, each as (row, state's page, token count).

        Each row's state advances by `counts[row]` tokens. If that reaches a planned checkpoint, the
        checkpoint gets an update too. It starts as a copy of the row's state, and advances only to
        the planned length.
        """
        updates = []
        for index, (row, count) in enumerate(zip(self._rows, counts, strict=True)):
            length = self.host_lengths[index]
            reached = [name for name, planned in row.planned.items() if planned <= length + count]
            for name in reached:
                checkpoint = Checkpoint(row.planned.pop(name), self.store.new_state(row.state))
                row.checkpoints[name] = checkpoint
                updates.append((index, checkpoint.state.number, checkpoint.length - length))
            updates.append((index, row.state.number, count))
        return updates

    def _advance(self, accepted_paths: Tensor) -> None:
        """Apply the scratch slots of accepted paths to the committed recurrent states.

        Each entry of `accepted_paths` holds a row of the batch, the page of the state to update,
        the path's length, and then the path's slots.
        """
        self._advance_states(self.recurrent, accepted_paths, self._recurrent_layers.scan)

    def _set_rows(self, rows: list[_Row]) -> None:
        """Replace the rows, and drop the tensors that were laid out for the old ones."""
        self._rows = rows
        self._state_pages = None
        self._scratch = []

    @torch.inference_mode(False)  # A later caller may write to the tensors in any mode.
    def _grown_scratch(self, scratch: list[Tensor], rows: int, slots: int) -> list[Tensor]:
        """Return `scratch` if it has this many rows and slots, and otherwise a larger copy of it.

        `scratch` is empty, or holds two tensors [rows, slots, layers, width]: one for the
        convolutions, and one for the scans. Their contents are copied because they may hold the
        upper levels of a growing tree.
        """
        old_rows, old_slots = scratch[0].shape[:2] if scratch else (0, 0)
        if rows <= old_rows and slots <= old_slots:
            return scratch

        rows = max(rows, old_rows)
        slots = max(slots, old_slots)
        layers = self._recurrent_layers
        scan_width = sum(layers.scan.slot)  # A scan's slot holds a key, an update and a log decay.
        grown = [
            self._state_template.new_empty(
                rows, slots, layers.convolutions, layers.convolution.channels
            ),
            self._state_template.new_empty(rows, slots, layers.scans, scan_width),
        ]
        for new, old in zip(grown, scratch, strict=False):
            new[:old_rows, :old_slots] = old
        return grown


class CachedMix:
    """Runs the attention, convolutions and scans of one pass over a cache, in plain torch.

    It implements `Mix`, the interface of the operations through which a token reads other tokens.
    `convolve` and `scan` work only if the cache is a `StateCache`.
    """

    def __init__(self, attention: CachedAttention) -> None:
        self._attention = attention
        self._visible = attention.layout.mask.visible
        self._cache: Any = attention.cache

    @property
    def positions(self) -> Tensor:
        return self._attention.positions

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return self._attention(layer, query, key, value)

    def convolve(self, layer: int, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        state_pages = self._cache.per_row_tensors[-1]
        output = self._cache.recurrent.convolve(layer, state_pages, self._visible, inputs, weight)
        if bias is not None:
            output = output + bias
        return output.to(inputs.dtype)

    def scan(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        log_decay: Tensor,
        gate: Tensor | None,
    ) -> Tensor:
        state_pages = self._cache.per_row_tensors[-1]
        return self._cache.recurrent.scan(
            layer, state_pages, self._visible, query, key, value, log_decay, gate
        )
