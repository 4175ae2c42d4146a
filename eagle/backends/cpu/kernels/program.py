"""Run a list of compiled steps on several threads, in one call from Python.

Each matrix product evicts Python's and torch's code from the CPU's caches, so on a small model a
return to Python between the products would take a third of the time.

Every step is cut into one share for each thread. A thread takes its own share and then any that
nobody has begun, so a program also finishes if some threads start late or never.
"""

import os
import threading
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray
from torch import Tensor

from eagle.backends.cpu.kernels.compiler import (
    FEATURES,
    Array,
    compiled,
    floats,
    helper,
    pointer,
    start_of,
)
from eagle.core.forks import use_one_thread_if_forked

Step = tuple[int, ...]  # The address of a compiled function, and then its arguments.
# A step is called with the addresses of its run's table and of its arguments, and with its share.
_STEP_SIGNATURE = "void(int64, int64, int64)"
_MAX_ARGUMENTS = 12
_LINE = 16  # The float32 numbers in a cache line.
_SPINS = 2000  # A thread that has waited for this many turns lets other processes run.
# A run's table holds these three numbers, and then each buffer's address and bytes per token.
_TOKENS, _SHARES, _CONTEXT, _BUFFERS = range(4)
_INT64 = ir.IntType(64)

# One of numba's threading layers aborts the process if two threads start parallel work at once.
_lock = threading.Lock()
_threads = threading.local()


class Buffer(NamedTuple):
    """A row of float32 numbers for each token."""

    number: int
    width: int


class Program:
    def __init__(self, input_width: int, output_width: int) -> None:
        self.input, self.output = Buffer(0, input_width), Buffer(1, output_width)
        self._strides = np.array([input_width, output_width])
        self._steps = np.empty((0, 1 + _MAX_ARGUMENTS), np.int64)
        self._named: dict[tuple[str, int], Buffer] = {}
        self.owned: list[object] = []  # Its steps hold the addresses of these.

    def buffer(self, name: str, width: int) -> Buffer:
        """Return the scratch buffer with this name and width."""
        if (name, width) not in self._named:
            self._named[name, width] = Buffer(len(self._strides), width)
            # An odd number of lines keeps the rows from competing for one set of the CPU's cache.
            self._strides = np.append(self._strides, (-(-width // _LINE) | 1) * _LINE)
        return self._named[name, width]

    def add(self, function: Any, *arguments: int | Buffer) -> None:
        numbers = [each.number if isinstance(each, Buffer) else each for each in arguments]
        row = [function.address, *numbers, *[0] * (_MAX_ARGUMENTS - len(numbers))]
        self._steps = np.vstack([self._steps, row])

    def run(self, inputs: Tensor, context: Sequence[int] = ()) -> Tensor:
        """Map `inputs` [..., width] to the output. Every step can read `context`."""
        if (
            inputs.shape[-1] != self.input.width
            or inputs.dtype != torch.float32
            or not inputs.is_cpu
        ):
            raise ValueError(f"a kernel needs float32 vectors of {self.input.width} on the CPU")
        inputs = inputs.contiguous()
        output = inputs.new_empty(*inputs.shape[:-1], self.output.width)
        addresses = inputs.data_ptr(), output.data_ptr()
        tokens, numbers = inputs.numel() // self.input.width, np.array(context, np.int64)
        with _lock:
            _launcher()(self._steps, self._strides, *addresses, tokens, numbers, _share_threads())
        return output


def step(function: Callable[[int, int, int], None], variant: str = "") -> Any:
    """Compile a step now. `variant` must name whatever its closure holds."""
    return compiled(numba.cfunc, _STEP_SIGNATURE, function, variant)


def lazy_step(function: Callable[[int, int, int], None]) -> Callable[[], Any]:
    return cache(lambda: step(function))


@helper
def token_count(run: int) -> int:
    return pointer(run, np.int64)[_TOKENS]


@helper
def share_count(run: int) -> int:
    return pointer(run, np.int64)[_SHARES]


@helper
def context_of(run: int) -> int:
    return pointer(run, np.int64)[_CONTEXT]


@helper
def share_of(run: int, share: int, count: int) -> range:
    """Return one share of `count` things."""
    return range(share * count // share_count(run), (share + 1) * count // share_count(run))


@helper
def stride_of(run: int, buffer: int) -> int:
    """Return the bytes from one token's row to the next."""
    return pointer(run, np.int64)[_BUFFERS + 2 * buffer + 1]


@helper
def address_of(run: int, buffer: int, token: int) -> int:
    return pointer(run, np.int64)[_BUFFERS + 2 * buffer] + token * stride_of(run, buffer)


@helper
def row_of(run: int, buffer: int, token: int, width: int) -> Array:
    return floats(address_of(run, buffer, token), width)


@intrinsic(prefer_literal=True)  # type: ignore[untyped-decorator]
def unpack(typing: Any, address: Any, count: Any) -> Any:
    """Read `count` integers as a tuple."""
    if not isinstance(count, numba.types.IntegerLiteral):
        return None
    kind = numba.types.UniTuple(numba.int64, count.literal_value)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(builder.inttoptr(values[0], context.get_value_type(kind).as_pointer()))

    return kind(numba.int64, count), emit


def _share_threads() -> int:
    """Give numba as many threads as torch has, and return that number."""
    count = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)
    if use_one_thread_if_forked():
        return 1
    if count > 1 and getattr(_threads, "count", None) != count:
        asked = torch.get_num_threads()
        numba.set_num_threads(count)
        torch.set_num_threads(asked)  # Starting numba's threads resets OpenMP's thread count.
        _threads.count = count
    return count


def _after_fork() -> None:
    """Another thread of the parent may have held the lock."""
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


@cache
def _launcher() -> Any:
    asked = torch.get_num_threads()
    signature = "void(int64[:, ::1], int64[::1], int64, int64, int64, int64[::1], int64)"
    launcher = compiled(numba.njit, signature, _launch, parallel=_ONLY_PRANGE)
    torch.set_num_threads(asked)
    return launcher


_ONLY_PRANGE = dict.fromkeys(["comprehension", "reduction", "setitem", "numpy", "fusion"], False)


def _launch(
    steps: NDArray[np.int64],
    strides: NDArray[np.int64],
    inputs: int,
    output: int,
    tokens: int,
    context: NDArray[np.int64],
    shares: int,
) -> None:
    table = np.empty(_BUFFERS + 2 * len(strides), np.int64)
    size = _LINE
    for buffer in range(2, len(strides)):
        size += tokens * strides[buffer]
    scratch = np.empty(size, np.float32)
    place = (start_of(scratch) + 63) // 64 * 64
    for buffer in range(len(strides)):
        table[_BUFFERS + 2 * buffer] = inputs if buffer == 0 else output if buffer == 1 else place
        table[_BUFFERS + 2 * buffer + 1] = 4 * strides[buffer]
        place += 4 * tokens * strides[buffer] if buffer > 1 else 0
    table[_TOKENS], table[_SHARES], table[_CONTEXT] = tokens, shares, context.ctypes.data
    # Each counter has two cache lines to itself. The last one counts the finished shares.
    counters = np.zeros((shares + 1, _LINE), np.int64)
    if shares == 1:
        _work(steps, table, counters, scratch, 0)
    else:
        for thread in numba.prange(shares):
            _work(steps, table, counters, scratch, numba.int64(thread))


@helper
def _work(
    steps: NDArray[np.int64],
    table: NDArray[np.int64],
    counters: NDArray[np.int64],
    scratch: Array,  # Passing it keeps it alive.
    thread: int,
) -> None:
    shares, first = len(counters) - 1, start_of(counters)
    finished = first + shares * counters.strides[0]
    for number in range(len(steps)):
        arguments = start_of(steps) + number * steps.strides[0] + 8
        done = 0
        for turn in range(shares):
            share = (thread + turn) % shares
            begun = first + share * counters.strides[0]  # It counts that share's begun steps.
            if _read(begun) == number and _advance_from(begun, number):
                _call(steps[number, 0], start_of(table), arguments, share)
                done += 1
        _add(finished, done)
        spins = 0
        while _read(finished) < (number + 1) * shares:
            spins += 1
            _wait(spins > _SPINS)


def _instruction(result: Any, count: int) -> Callable[[Callable[..., Any]], Any]:
    """Make an intrinsic of `count` integers, from a function of the builder and their values."""

    def decorate(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            value = emit(builder, *values)
            return context.get_dummy_value() if value is None else value

        typed = result(*[numba.int64] * count), generate
        one, two, four = (
            (lambda _, a: typed),
            (lambda _, a, b: typed),
            (lambda _, a, b, c, d: typed),
        )
        return intrinsic({1: one, 2: two, 4: four}[count])

    return decorate


@_instruction(numba.int64, 1)
def _read(builder: Any, address: Any) -> Any:
    return builder.load_atomic(builder.inttoptr(address, _INT64.as_pointer()), "acquire", 8)


@_instruction(numba.boolean, 2)
def _advance_from(builder: Any, address: Any, old: Any) -> Any:
    place, new = builder.inttoptr(address, _INT64.as_pointer()), builder.add(old, _INT64(1))
    return builder.extract_value(builder.cmpxchg(place, old, new, "acq_rel", "monotonic"), 1)


@_instruction(numba.void, 2)
def _add(builder: Any, address: Any, count: Any) -> None:
    builder.atomic_rmw("add", builder.inttoptr(address, _INT64.as_pointer()), count, "release")


@_instruction(numba.void, 4)
def _call(builder: Any, function: Any, *arguments: Any) -> None:
    kind = ir.FunctionType(ir.VoidType(), [_INT64] * 3)
    builder.call(builder.inttoptr(function, kind.as_pointer()), arguments)


@_instruction(numba.void, 1)
def _wait(builder: Any, is_long: Any) -> None:
    def call(name: str, result: Any) -> None:
        kind = ir.FunctionType(result, [])
        builder.call(cgutils.get_or_insert_function(builder.module, kind, name), [])

    if "sse2" in FEATURES:
        call("llvm.x86.sse2.pause", ir.VoidType())
    if hasattr(os, "sched_yield"):
        with builder.if_then(cgutils.is_not_null(builder, is_long)):
            call("sched_yield", ir.IntType(32))
