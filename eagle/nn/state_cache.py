"""The cache of a model with recurrent layers: pages of keys and values, and a state for each row.

A state cannot be cut back to a shorter text. A later prompt can therefore start only where a
checkpoint was kept: at the end of a text, shortly before the end of its prompt, and where that
prompt left an earlier text, as it does after a shared system prompt.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from eagle.core.pages import Page, PageStore, SavedRow, with_spare_room
from eagle.core.tensors import to_device
from eagle.core.tree_mask import TreeMask
from eagle.nn.cache import Attention, AttentionLayers, KVCache
from eagle.nn.recurrent import ConvolutionShape, Recurrent, ScanShape

STATES_PER_TEXT = 3  # Its own, and two checkpoints.
# A template may rewrite this many of a prompt's last tokens in the next turn, such as "<think>".
_MARGIN = 16
_CHUNK, _SHORTEST_CHUNK = 192, 32  # A chunk's tokens all need scratch slots in every layer.
_KEPT_SLOTS = 64  # More scratch slots than this are freed after their commit.
_FIRST_STATES = 4


def state_dtype(model_dtype: torch.dtype) -> torch.dtype:
    """A state sums a whole text, so it is never kept in half precision."""
    return torch.promote_types(model_dtype, torch.float32)


class RecurrentLayers(NamedTuple):
    convolutions: int = 0
    convolution: ConvolutionShape = ConvolutionShape(1, 1)
    scans: int = 0
    scan: ScanShape = ScanShape(1, 1, 1, 1)

    @property
    def pages(self) -> dict[str, tuple[int, ...]]:
        channels, taps = self.convolution
        heads, _, *sizes = self.scan
        return {
            "windows": (taps - 1, self.convolutions, channels),
            "states": (self.scans, heads, *sizes),
        }

    @property
    def numbers(self) -> int:
        """The size of one row's state."""
        return sum(map(math.prod, self.pages.values()))


class StateStore(PageStore):
    def __init__(self, state_tokens: int) -> None:
        """A pool counts the states of one text as `state_tokens` tokens."""
        super().__init__()
        self._state_tokens = state_tokens
        self.states = PageStore(_FIRST_STATES)  # Each page is all of one row's state.
        self.fixed_scratch: list[Tensor] = []  # CUDA graphs hold these addresses.

    def limit_to(self, tokens: int) -> None:
        super().limit_to(tokens)
        texts = max(with_spare_room(tokens) // self._state_tokens, 1)
        self.states.most_pages = STATES_PER_TEXT * texts

    def new_state(self, source: Page | None = None) -> Page:
        before = self.states.version
        (page,) = self.states.take(1)
        self.version += self.states.version - before
        for tensor in self.states.tensors.values() if source else ():
            tensor[page.number] = tensor[source.number]  # type: ignore[union-attr]
        return page


class Checkpoint(NamedTuple):
    length: int
    state: Page


class SavedStates(NamedTuple):
    keys: SavedRow
    checkpoints: dict[str, Checkpoint]

    def reusable(self, length: int) -> int:
        lengths = (each.length for each in self.checkpoints.values())
        return max((each for each in lengths if each <= length), default=0)


@dataclass
class _Row:
    state: Page
    checkpoints: dict[str, Checkpoint] = field(default_factory=dict)
    wanted: dict[str, int] = field(default_factory=dict)  # The lengths of the coming checkpoints.


class StateCache(KVCache):
    store: StateStore
    _numbers: Tensor | None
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
        is_compiled: bool = False,
    ) -> None:
        super().__init__(layers, rows, store, like, attention)
        self._shape, self._is_compiled = recurrent, is_compiled
        self._like = like.to(state_dtype(like.dtype))
        for name, page in recurrent.pages.items():
            store.states.shaped(name, page, self._like)
        self._set_rows([_Row(store.new_state()) for _ in range(rows)])

    @property
    def recurrent(self) -> Recurrent:
        stored, (inputs, steps) = self.store.states.tensors, self._scratch
        return Recurrent(stored["windows"], inputs, stored["states"], steps)

    @property
    def tensors(self) -> list[Tensor]:
        return [*super().tensors, *self.recurrent]

    @property
    def row_numbers(self) -> tuple[Tensor, ...]:
        """The second holds the page of each row's state."""
        if self.fixed_rows:
            return self.fixed_rows.numbers
        if self._numbers is None:
            self._numbers = to_device([row.state.number for row in self._rows], self.device)
        return self.lengths, self._numbers

    @property
    def chunk(self) -> int:
        shared = len(self._rows) if self.device.type == "cpu" else 1
        return min(super().chunk, max(_CHUNK // shared, _SHORTEST_CHUNK))

    def chunks(self, counts: Sequence[int]) -> Iterator[tuple[slice, TreeMask]]:
        for row, length, count in zip(self._rows, self.host_lengths, counts, strict=True):
            if count > _MARGIN:
                row.wanted["prompt"] = length + count - _MARGIN
        return super().chunks(counts)

    def make_room(self, scratch: int) -> None:
        super().make_room(scratch)
        self._scratch = self._grown(self._scratch, len(self._rows), scratch)

    def make_fixed_room(self, rows: int, scratch: int) -> None:
        super().make_room(scratch)
        store, self._scratch = self.store, self._grown(self.store.fixed_scratch, rows, scratch)
        store.version += self._scratch is not store.fixed_scratch
        store.fixed_scratch = self._scratch

    def commit(self, path: Tensor | None, counts: Sequence[int]) -> None:
        moves = []
        for number, (row, count) in enumerate(zip(self._rows, counts, strict=True)):
            length = self.host_lengths[number]
            for name in [name for name, wanted in row.wanted.items() if wanted <= length + count]:
                own = Checkpoint(row.wanted.pop(name), self.store.new_state(row.state))
                moves.append((number, own.state.number, own.length - length))
                row.checkpoints[name] = own
            moves.append((number, row.state.number, count))
        listed = to_device(moves, self.device)
        in_order = torch.arange(max(counts), device=self.device).expand(len(counts), -1)
        slots = in_order if path is None else path[:, : max(counts)]
        if max(counts):
            self._advance(torch.cat([listed, slots[listed[:, 0]]], 1))
        super().commit(path, counts)
        if self._scratch and self._scratch[0].shape[1] > _KEPT_SLOTS:
            self._scratch = []

    def keep_rows(self, rows: Sequence[int]) -> None:
        super().keep_rows(rows)
        self._set_rows([self._rows[row] for row in rows])

    def join(self, other: Self) -> None:
        super().join(other)
        self._set_rows(self._rows + other._rows)

    def save(self, row: int) -> SavedStates:
        own = self._rows[row]
        end = Checkpoint(self.host_lengths[row], self.store.new_state(own.state))
        return SavedStates(super().save(row), own.checkpoints | {"end": end})

    def restore(self, row: int, saved: SavedStates, length: int) -> None:
        own, reused = self._rows[row], saved.reusable(length)
        super().restore(row, saved.keys, reused)
        for name, checkpoint in saved.checkpoints.items():
            if checkpoint.length == reused:
                own.state, own.checkpoints["prompt"] = (
                    self.store.new_state(checkpoint.state),
                    checkpoint,
                )
            if name == "branch" and checkpoint.length <= reused:
                own.checkpoints[name] = checkpoint
        if length > reused + _MARGIN:
            own.wanted["branch"] = length
        self._set_rows(self._rows)

    def _set_rows(self, rows: list[_Row]) -> None:
        self._rows, self._numbers, self._scratch = rows, None, []

    def _advance(self, moves: Tensor) -> None:
        if not self._is_compiled:
            self.recurrent.advance(moves, self._shape.scan)
            return
        from eagle.backends.cpu.kernels.recurrent import advance

        scan = self._shape.scan
        advance(list(self.recurrent), moves, scan.key_heads, scan.value_dim)

    @torch.inference_mode(False)  # A later caller may write to the tensors in any mode.
    def _grown(self, old: list[Tensor], rows: int, slots: int) -> list[Tensor]:
        """The slots so far are kept, because they may hold the upper levels of a growing tree."""
        sizes, shape = old[0].shape[:2] if old else (0, 0), self._shape
        if rows <= sizes[0] and slots <= sizes[1]:
            return old
        layers = (
            (shape.convolutions, shape.convolution.channels),
            (shape.scans, sum(shape.scan.slot)),
        )
        new = [self._like.new_empty(max(rows, sizes[0]), max(slots, sizes[1]), *n) for n in layers]
        for larger, smaller in zip(new, old, strict=False):
            larger[: sizes[0], : sizes[1]] = smaller
        return new
