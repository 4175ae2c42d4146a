"""A model's decoder layers, run in order."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from eagle.nn.architecture import Architecture
from eagle.nn.cache import AttentionLayers, CachedAttention
from eagle.nn.elementwise import PLAIN_OPS
from eagle.nn.layer import Attend, DecoderLayer
from eagle.nn.linear import PackedLinear
from eagle.nn.rope import Rope


class LayerStack(nn.ModuleList):
    ops = PLAIN_OPS

    def __init__(
        self,
        shape: Architecture,
        *,
        first_input_norm: bool = True,
        last_norm: Callable[[Tensor], Tensor] = lambda state: state,
    ) -> None:
        super().__init__(
            DecoderLayer(shape, index, input_norm=first_input_norm or index > 0)
            for index in range(shape.layers)
        )
        self._shape, self._last_norm = shape, last_norm
        self._rope = Rope(shape.rope)
        self.fused: Callable[..., Tensor] | None = None

    def fuse(self) -> None:
        """Decode through one compiled program. The layers must be frozen float32, on a CPU."""
        layers = [module for module in self.modules() if isinstance(module, PackedLinear)]
        if not all(layer.is_compiled for layer in layers):
            return  # numba does not work here, which `Models` announces.
        from eagle.backends.cpu.tracing.forward import TracedForward, run_over

        traced = TracedForward(self, AttentionLayers.of(self._shape))
        with traced.recording(source := torch.zeros(1, 1, self._shape.hidden_size)):
            states = self._run(source, traced, range(len(self)))

        def fused(hidden: Tensor, cached: CachedAttention, taps: Sequence[int]) -> Tensor:
            results = lambda: [*(states[tap] for tap in taps), states[-1]]  # noqa: E731
            return run_over(traced.program(tuple(taps), source, results), hidden, cached)

        self.fused = fused

    def forward(self, hidden: Tensor, attend: Attend, taps: Sequence[int] = ()) -> Tensor:
        """Return the inputs of the layers in `taps` and the last state, side by side."""
        if self.fused and isinstance(attend, CachedAttention):
            return self.fused(hidden, attend, taps)
        states = self._run(hidden, attend, taps)
        return torch.cat(states, -1) if taps else states[0]

    def _run(self, hidden: Tensor, attend: Attend, taps: Sequence[int]) -> list[Tensor]:
        rotation = self._rope.at(attend.positions, hidden.dtype, self.ops)
        tapped, update = [], None
        for index, layer in enumerate(self):
            inputs, hidden, update = layer(hidden, update, rotation, attend)
            if index in taps:
                tapped.append(inputs)
        return [*tapped, self._last_norm(hidden if update is None else hidden + update)]
