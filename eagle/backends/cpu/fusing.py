"""The CPU's `Tracer`, which compiles a forward pass into one program. Importing it needs numba."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

from torch import Tensor

from eagle.backends.cpu.kernels import recurrent as recurrent_kernels
from eagle.backends.cpu.kernels.program import Program
from eagle.backends.cpu.tracing import forward
from eagle.nn.cache import CachedAttention
from eagle.nn.recurrent import Recurrent, ScanShape


class CpuProgram(NamedTuple):
    """The `CompiledProgram` of a CPU."""

    program: Program

    def run(self, inputs: Tensor) -> Tensor:
        return self.program.run(inputs)

    def run_over(self, inputs: Tensor, attention: CachedAttention) -> Tensor:
        return forward.run_over(self.program, inputs, attention)


class CpuTracer(forward.TracedForward):
    """Records one token's forward pass, and compiles it with the CPU's kernels."""

    def compile(
        self, key: Hashable, source: Tensor, results: Callable[[], list[Tensor]]
    ) -> CpuProgram:
        return CpuProgram(self.program(key, source, results))

    def advance_states(
        self, recurrent: Recurrent, accepted_paths: Tensor, shape: ScanShape
    ) -> None:
        """Apply accepted paths to the committed recurrent states, as `Recurrent.advance` does.

        Each entry of `accepted_paths` holds a row of the batch, the page of the state to update,
        the path's length, and then the path's slots in the cache.
        """
        cache_tensors = list(recurrent)  # `Recurrent` is a named tuple of four tensors.
        recurrent_kernels.advance(cache_tensors, accepted_paths, shape.key_heads, shape.value_dim)
