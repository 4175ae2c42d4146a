"""Run a list of compiled steps on several threads, in one call from Python.

Each matrix product evicts Python's and torch's code from the CPU's caches, so on a small model a
return to Python between the products would take a third of the time.

A program's steps pass their results to one another in buffers, which have a row for each token. The
work of every step is cut into *shares*, one for each thread. A thread does its own share, and then
any share that no other thread has begun. So a program finishes even if some threads start late or
never. No thread begins a step before all the shares of the previous step are finished.

Each step is called with `(run, arguments, share)`. `run` is the address of a table of integers that
describes the present run of the program: its numbers of tokens and of shares, the address of its
*context*, and each buffer's address and stride. The context is a list of integers that the caller
passes to `Program.run`, such as the cache's addresses. `arguments` is the address of the step's own
arguments, and `share` is the number of the share to do.
"""

import os
import threading
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from numba.extending import intrinsic
from numpy.typing import NDArray
from torch import Tensor

from eagle.backends.cpu.kernels.compiler import (
    CACHE_LINE_BYTES,
    CACHE_LINE_FLOATS,
    FLOAT_BYTES,
    INT64_BYTES,
    Array,
    compiled,
    floats,
    helper,
    padded_row_stride,
    pointer,
    rounded_up,
    start_of,
)
from eagle.backends.cpu.kernels.threads import (
    add_to_counter,
    call_step,
    increment_if_equal,
    pause,
    read_counter,
)
from eagle.core.forks import use_one_thread_if_forked

_STEP_SIGNATURE = "void(int64, int64, int64)"  # A step takes `run`, `arguments` and `share`.
# These are the types of the parameters of `_launch`, the compiled function that runs a program.
_LAUNCH_SIGNATURE = "void(int64[:, ::1], int64[::1], int64, int64, int64, int64[::1], int64, int64)"
_MAX_ARGUMENTS = 12
_SPINS_BEFORE_YIELDING = 2000
# Each counter has two cache lines to itself, so that threads do not contend for a neighbour's line.
_COUNTER_SPACING = 2 * CACHE_LINE_BYTES // INT64_BYTES
# With these options, numba parallelizes only explicit `prange` loops. Its automatic parallelization
# of array code is turned off.
_ONLY_PRANGE = dict.fromkeys(["comprehension", "reduction", "setitem", "numpy", "fusion"], False)

# A step's argument `run` is the address of a table of integers, and these are the table's indices.
# From _BUFFERS on, the table has two entries for each buffer: the buffer's address, and the bytes
# from one token's row to the next.
_TOKEN_COUNT = 0
_SHARE_COUNT = 1
_CONTEXT = 2  # This entry holds the address of the context.
_WORKSPACE = 3  # This entry holds the address of the memory that `workspace_of` describes.
_BUFFERS = 4

# These are the numbers of the buffers. Those from _FIRST_SCRATCH on are scratch buffers, which
# exist only during a run.
_INPUT = 0
_OUTPUT = 1
_FIRST_SCRATCH = 2

# One of numba's threading layers aborts the process if two threads start parallel work at once.
_launch_lock = threading.Lock()
_this_thread = threading.local()  # numba keeps a thread count for each Python thread.


class Buffer(NamedTuple):
    """One of a program's buffers, which holds a row of `width` float32 numbers for each token."""

    number: int
    width: int


class Program:
    """A list of compiled steps that maps each token's input vector to its output vector."""

    def __init__(self, input_width: int, output_width: int) -> None:
        self.input = Buffer(_INPUT, input_width)
        self.output = Buffer(_OUTPUT, output_width)
        # Steps hold bare addresses. Whatever they point to is put in this list to keep it alive.
        self.keep_alive: list[object] = []
        # For each buffer, this holds the number of floats from one token's row to the next.
        self._row_strides = np.array([input_width, output_width])
        # Each row holds the address of a step's function, and then the step's arguments.
        self._steps = np.empty((0, 1 + _MAX_ARGUMENTS), np.int64)
        self._scratch_buffers: dict[tuple[str, int], Buffer] = {}

    def buffer(self, name: str, width: int) -> Buffer:
        """Return the scratch buffer with this name and width, and create it at its first use."""
        if (name, width) not in self._scratch_buffers:
            number = len(self._row_strides)  # The array has one stride for each existing buffer.
            self._scratch_buffers[name, width] = Buffer(number, width)
            # The rows are padded, so that they do not compete for one set of the CPU's cache.
            self._row_strides = np.append(self._row_strides, padded_row_stride(width))
        return self._scratch_buffers[name, width]

    def add(self, function: Any, *arguments: int | Buffer) -> None:
        """Append a compiled step, which will read `arguments` with `unpack`.

        A `Buffer` among the arguments is passed as its number.
        """
        row = np.zeros(1 + _MAX_ARGUMENTS, np.int64)
        row[0] = function.address
        for index, argument in enumerate(arguments, 1):
            row[index] = argument.number if isinstance(argument, Buffer) else argument
        self._steps = np.vstack([self._steps, row])

    def run(self, inputs: Tensor, context: Sequence[int] = (), workspace: int = 0) -> Tensor:
        """Run the steps on `inputs` [..., input width], and return [..., output width].

        `context` holds integers that change from run to run, such as the cache's addresses. Any
        step can read them through `context_of`. `workspace` is the number of floats that the steps
        need from `workspace_of`, for each thread.
        """
        has_right_width = inputs.shape[-1] == self.input.width
        if not (has_right_width and inputs.dtype == torch.float32 and inputs.is_cpu):
            raise ValueError(f"a kernel needs float32 vectors of {self.input.width} on the CPU")

        inputs = inputs.contiguous()
        output = inputs.new_empty(*inputs.shape[:-1], self.output.width)
        tokens = inputs.numel() // self.input.width
        context_array = np.array(context, np.int64)
        with _launch_lock:
            launch = _compiled_launch()
            launch(
                self._steps,
                self._row_strides,
                inputs.data_ptr(),
                output.data_ptr(),
                tokens,
                context_array,
                workspace,
                _match_torch_threads(),
            )
        return output


class Switch:
    """A step that reads some weights, which can move after the step has been added to programs.

    Updated weights may need a wider type, and so both new memory and another compiled function. A
    program therefore holds only the address of this object's two entries: the function's address
    and the weights' address. The function gets the latter from `weights_of(arguments)`.
    """

    def __init__(self) -> None:
        self._entries = np.zeros(2, np.int64)
        self._weights: Tensor | None = None

    def point_to(self, function: Any, weights: Tensor) -> None:
        """Make every program that has this step run the compiled `function` on `weights`."""
        self._entries[:] = (function.address, weights.data_ptr())
        self._weights = weights  # This keeps the memory alive for as long as programs may read it.

    def add_to(self, program: Program, *arguments: int | Buffer) -> None:
        """Append the step to `program`. The function finds `arguments` after its first argument."""
        program.keep_alive.append(self)
        program.add(_run_switch(), self._entries.ctypes.data, *arguments)


def compile_step(function: Callable[[int, int, int], None], variant: str = "") -> Any:
    """Compile a step for `Program.add`.

    If `function` is a closure, `variant` must identify the values that it captures. That keeps its
    variants apart in the disk cache.
    """
    return compiled(numba.cfunc, _STEP_SIGNATURE, function, variant)


def lazy_step(function: Callable[[int, int, int], None]) -> Callable[[], Any]:
    """Decorate a step so that it is compiled at its first use, and only once.

    The decorated name becomes a function that returns the compiled step. So a step `copy` is added
    with `program.add(copy(), ...)`.
    """
    return cache(lambda: compile_step(function))


@helper
def token_count(run: int) -> int:
    return pointer(run, np.int64)[_TOKEN_COUNT]


@helper
def share_count(run: int) -> int:
    return pointer(run, np.int64)[_SHARE_COUNT]


@helper
def context_of(run: int) -> int:
    """Return the address of the integers that `Program.run` was given as its `context`."""
    return pointer(run, np.int64)[_CONTEXT]


@helper
def workspace_of(run: int) -> int:
    """Return the address of the memory in which one step's threads leave results for the next."""
    return pointer(run, np.int64)[_WORKSPACE]


@helper
def share_of(run: int, share: int, count: int) -> range:
    """Split `range(count)` evenly among the shares, and return the part that `share` gets."""
    start = share * count // share_count(run)
    stop = (share + 1) * count // share_count(run)
    return range(start, stop)


@helper
def stride_of(run: int, buffer: int) -> int:
    """Return the bytes from one token's row to the next, in a buffer."""
    # From _BUFFERS on, the run's table holds an (address, stride) pair for each buffer.
    return pointer(run, np.int64)[_BUFFERS + 2 * buffer + 1]


@helper
def address_of(run: int, buffer: int, token: int) -> int:
    """Return the address of a token's row in a buffer."""
    # From _BUFFERS on, the run's table holds an (address, stride) pair for each buffer.
    return pointer(run, np.int64)[_BUFFERS + 2 * buffer] + token * stride_of(run, buffer)


@helper
def row_of(run: int, buffer: int, token: int, width: int) -> Array:
    """Return a view of the first `width` numbers of a token's row in a buffer."""
    return floats(address_of(run, buffer, token), width)


@intrinsic(prefer_literal=True)  # type: ignore[untyped-decorator]
def unpack(typing_context: Any, address: Any, count: Any) -> Any:
    """Read `count` 64-bit integers at `address` as a tuple. `count` must be a constant."""
    if not isinstance(count, numba.types.IntegerLiteral):
        return None  # This tells numba that the intrinsic does not accept these argument types.
    tuple_type = numba.types.UniTuple(numba.int64, count.literal_value)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer_type = context.get_value_type(tuple_type).as_pointer()
        return builder.load(builder.inttoptr(values[0], pointer_type))

    signature = tuple_type(numba.int64, count)
    return signature, emit


@lazy_step
def _run_switch(run: int, arguments: int, share: int) -> None:
    """Call the function that a `Switch` now points to."""
    (entries,) = unpack(arguments, 1)
    (function,) = unpack(entries, 1)
    call_step(function, run, arguments, share)


@helper
def weights_of(arguments: int) -> int:
    """Return the address of the weights, in a step that a `Switch` has called."""
    (entries,) = unpack(arguments, 1)
    _function, weights = unpack(entries, 2)
    return weights


def _match_torch_threads() -> int:
    """Give numba as many threads as torch has, and return that number."""
    count = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)
    if use_one_thread_if_forked():
        return 1

    if count > 1 and getattr(_this_thread, "numba_threads", None) != count:
        torch_threads = torch.get_num_threads()
        numba.set_num_threads(count)
        torch.set_num_threads(torch_threads)  # Starting numba's threads resets OpenMP's count.
        _this_thread.numba_threads = count
    return count


def _replace_lock_after_fork() -> None:
    """Give a child process a new lock, because a thread of its parent may have held the old one."""
    global _launch_lock
    _launch_lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_replace_lock_after_fork)


@cache
def _compiled_launch() -> Any:
    torch_threads = torch.get_num_threads()
    launch = compiled(numba.njit, _LAUNCH_SIGNATURE, _launch, parallel=_ONLY_PRANGE)
    torch.set_num_threads(torch_threads)  # Starting numba's threads resets OpenMP's count.
    return launch


def _launch(
    steps: NDArray[np.int64],
    row_strides: NDArray[np.int64],
    input_address: int,
    output_address: int,
    tokens: int,
    context: NDArray[np.int64],
    workspace: int,
    shares: int,
) -> None:
    """Allocate the scratch buffers, fill in the run's table, and run the steps on the threads.

    Each row of `steps` holds a compiled function's address and its arguments. `row_strides` holds
    each buffer's stride from one token to the next, in floats. `context` holds the caller's
    integers for this run, which any step can read. Each share gets `workspace` floats of workspace.
    """
    buffer_count = len(row_strides)
    # From _BUFFERS on, the table holds an (address, stride) pair for each buffer.
    table = np.empty(_BUFFERS + 2 * buffer_count, np.int64)

    # One spare cache line lets the first buffer start at a line.
    scratch_floats = CACHE_LINE_FLOATS + shares * workspace
    for buffer in range(_FIRST_SCRATCH, buffer_count):
        scratch_floats += tokens * row_strides[buffer]
    scratch = np.empty(scratch_floats, np.float32)

    free_address = rounded_up(start_of(scratch), CACHE_LINE_BYTES)
    for buffer in range(buffer_count):
        row_bytes = FLOAT_BYTES * row_strides[buffer]
        if buffer == _INPUT:
            address = input_address
        elif buffer == _OUTPUT:
            address = output_address
        else:
            address = free_address
            free_address += tokens * row_bytes
        table[_BUFFERS + 2 * buffer] = address
        table[_BUFFERS + 2 * buffer + 1] = row_bytes
    table[_WORKSPACE] = free_address
    table[_TOKEN_COUNT] = tokens
    table[_SHARE_COUNT] = shares
    table[_CONTEXT] = context.ctypes.data

    # The threads coordinate through counters, one counter to a row. A thread claims a share of the
    # work by incrementing that share's counter. The last counter counts the finished shares.
    counters = np.zeros((shares + 1, _COUNTER_SPACING), np.int64)
    if shares == 1:
        _run_steps(steps, table, counters, scratch, 0)
    else:
        for thread in numba.prange(shares):
            _run_steps(steps, table, counters, scratch, numba.int64(thread))


@helper
def _run_steps(
    steps: NDArray[np.int64],
    table: NDArray[np.int64],
    counters: NDArray[np.int64],
    scratch: Array,
    thread: int,
) -> None:
    """Do one thread's part of every step.

    Each row of `steps` holds a compiled function's address, and then its arguments.
    `counters[share]` counts the steps for which some thread has claimed that share. The last
    counter counts the finished shares of all the steps so far. `scratch` is passed only so that
    numba keeps it alive.
    """
    shares = len(counters) - 1
    counter_stride = counters.strides[0]
    finished_counter = start_of(counters) + shares * counter_stride

    for step in range(len(steps)):
        function = steps[step, 0]
        arguments = start_of(steps) + step * steps.strides[0] + INT64_BYTES

        finished_here = 0
        for attempt in range(shares):
            share = (thread + attempt) % shares
            claims_counter = start_of(counters) + share * counter_stride
            # Reading first is cheaper than an atomic exchange that fails.
            if read_counter(claims_counter) == step and increment_if_equal(claims_counter, step):
                call_step(function, start_of(table), arguments, share)
                finished_here += 1
        add_to_counter(finished_counter, finished_here)

        # Wait for the other shares of this step. After many spins, `pause` also yields the core.
        spins = 0
        while read_counter(finished_counter) < (step + 1) * shares:
            spins += 1
            pause(spins > _SPINS_BEFORE_YIELDING)
