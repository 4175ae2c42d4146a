"""A model's decoder layers, run in order."""

import logging
from collections.abc import Callable, Sequence

from torch import Tensor, nn

from eagle.nn.architecture import Architecture
from eagle.nn.cache import CachedAttention
from eagle.nn.layer import Attend, DecoderLayer
from eagle.nn.rope import Rope


class LayerStack(nn.ModuleList):
    def __init__(self, shape: Architecture, *, first_input_norm: bool = True) -> None:
        super().__init__(
            DecoderLayer(shape, index, input_norm=first_input_norm or index > 0)
            for index in range(shape.layers)
        )
        self._shape = shape
        self._rope = Rope(shape.rope)
        self.fused: Callable[..., list[Tensor]] | None = None

    def fuse(self) -> None:
        """Decode through compiled loops. The layers must be frozen float32, on a CPU."""
        try:
            from eagle.nn.fused_cpu import FusedLayers
        except ImportError as error:
            logging.getLogger(__name__).warning("decoding more slowly, without numba: %s", error)
        else:
            if FusedLayers.suits(self):
                self.fused = FusedLayers(list(self), self._shape)

    def forward(self, hidden: Tensor, attend: Attend, taps: Sequence[int] = ()) -> list[Tensor]:
        """Return the inputs of the layers in `taps`, and then the last layer's output."""
        if self.fused and isinstance(attend, CachedAttention):
            return self.fused(hidden, attend, taps)
        rotation = self._rope.at(attend.positions, hidden.dtype)
        tapped, update = [], None
        for index, layer in enumerate(self):
            inputs, hidden, update = layer(hidden, update, rotation, attend)
            if index in taps:
                tapped.append(inputs)
        return [*tapped, hidden if update is None else hidden + update]
