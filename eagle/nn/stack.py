"""The decoder layers of a Llama-style model, run in order."""

from collections.abc import Callable, Container, Sequence
from typing import Protocol

import torch
from torch import Tensor, nn

from eagle.nn.architecture import Architecture
from eagle.nn.cache import CachedAttention
from eagle.nn.elementwise import PLAIN_OPS
from eagle.nn.layer import Attend, DecoderLayer
from eagle.nn.rope import Rope


class FusedStack(Protocol):
    """Computes what `LayerStack.forward` does, as one compiled program."""

    def __call__(self, hidden: Tensor, attend: CachedAttention, taps: Sequence[int]) -> Tensor: ...

    def without(self, skipped: frozenset[int]) -> "FusedStack":
        """Return a program that leaves out the layers `skipped`, and shares these weights."""

    def refresh(self) -> None:
        """Bring the program up to date with weights that have been overwritten."""


class LayerStack(nn.ModuleList):
    """A list of decoder layers, which returns the hidden states that a head reads.

    A tap is the index of a layer whose input is returned. A back end may set `fused` to a compiled
    version of the stack. Every forward pass over a cache then runs that version.
    """

    ops = PLAIN_OPS

    def __init__(
        self,
        shape: Architecture,
        *,
        first_input_norm: bool = True,
        last_norm: Callable[[Tensor], Tensor] = lambda state: state,
    ) -> None:
        """Build the layers. `last_norm` is applied to the last layer's output."""
        super().__init__(
            DecoderLayer(shape, index, input_norm=first_input_norm or index > 0)
            for index in range(shape.layers)
        )
        self.shape = shape
        self.fused: FusedStack | None = None
        self._last_norm = last_norm
        self._rope = Rope(shape.rope)

    def forward(self, hidden: Tensor, attend: Attend, taps: Sequence[int] = ()) -> Tensor:
        """Run the layers on `hidden` [rows, tokens, hidden_size].

        Return the inputs of the layers in `taps`, followed by the last hidden state. They are
        concatenated on the last axis.
        """
        if self.fused and isinstance(attend, CachedAttention):
            return self.fused(hidden, attend, taps)
        states = self.tapped_states(hidden, attend, taps)
        return torch.cat(states, -1) if taps else states[0]

    def tapped_states(
        self, hidden: Tensor, attend: Attend, taps: Sequence[int], skipped: Container[int] = ()
    ) -> list[Tensor]:
        """Run in plain torch. List the inputs of the layers in `taps`, then the final output.

        The layers in `skipped` are left out, and cannot be taps.
        """
        rotation = self._rope.at(attend.positions, hidden.dtype, self.ops)
        states = []
        # The hidden state between two layers is `hidden + update`, where `update` is the earlier
        # layer's MLP output. The later layer adds the two, and returns that sum as `layer_input`.
        update = None
        for index, layer in enumerate(self):
            if index in skipped:
                continue
            layer_input, hidden, update = layer(hidden, update, rotation, attend)
            if index in taps:
                states.append(layer_input)

        output = hidden if update is None else hidden + update
        states.append(self._last_norm(output))
        return states


def refresh_fused_stacks(model: nn.Module) -> None:
    """Bring the compiled programs of a model's stacks up to date with their weights."""
    for module in model.modules():
        if isinstance(module, LayerStack) and module.fused:
            module.fused.refresh()
