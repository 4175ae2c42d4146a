"""Atomic counters and pauses, with which a `Program`'s threads take work and wait for each other.

numba has no atomic operations on the CPU, so each function here is a numba intrinsic that emits
LLVM instructions. Every argument is a 64-bit integer. A counter is passed as its address.
"""

import os
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from eagle.backends.cpu.kernels.compiler import FEATURES, INT64_BYTES

_INT64 = ir.IntType(64)


def _integer_intrinsic(result_type: Any, argument_count: int) -> Callable[[Any], Any]:
    """Return a decorator that turns `emit(builder, *integers)` into a function for kernels."""

    def decorate(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            result = emit(builder, *values)
            return context.get_dummy_value() if result is None else result

        argument_types = [numba.int64] * argument_count
        definition = (result_type(*argument_types), generate)

        # numba counts an intrinsic's arguments from the parameters of its typing function.
        typing_functions = {
            1: lambda typing_context, a: definition,
            2: lambda typing_context, a, b: definition,
            4: lambda typing_context, a, b, c, d: definition,
        }
        return intrinsic(typing_functions[argument_count])

    return decorate


@_integer_intrinsic(result_type=numba.int64, argument_count=1)
def read_counter(builder: Any, counter: Any) -> Any:
    """Return a counter's value.

    After this read, the caller also sees all that other threads wrote before they changed the
    counter.
    """
    pointer = builder.inttoptr(counter, _INT64.as_pointer())
    return builder.load_atomic(pointer, "acquire", INT64_BYTES)


@_integer_intrinsic(result_type=numba.boolean, argument_count=2)
def increment_if_equal(builder: Any, counter: Any, expected: Any) -> Any:
    """Add 1 to a counter if it holds `expected`, and say whether it did.

    If several threads try this at once, only one of them succeeds.
    """
    pointer = builder.inttoptr(counter, _INT64.as_pointer())
    incremented = builder.add(expected, _INT64(1))
    old_value_and_success = builder.cmpxchg(pointer, expected, incremented, "acq_rel", "monotonic")
    return builder.extract_value(old_value_and_success, 1)


@_integer_intrinsic(result_type=numba.void, argument_count=2)
def add_to_counter(builder: Any, counter: Any, amount: Any) -> None:
    """Add to a counter, and publish this thread's earlier writes to the counter's readers."""
    builder.atomic_rmw("add", builder.inttoptr(counter, _INT64.as_pointer()), amount, "release")


@_integer_intrinsic(result_type=numba.void, argument_count=4)
def call_step(builder: Any, step: Any, run: Any, arguments: Any, share: Any) -> None:
    """Call the compiled function at the address `step`, as `step(run, arguments, share)`.

    `run` is the address of a table that describes this run of the program, such as its buffers.
    `arguments` is the address of the step's own arguments. The step's work is divided into parts,
    one for each thread, and `share` is the number of the part to do.
    """
    step_type = ir.FunctionType(ir.VoidType(), [_INT64, _INT64, _INT64])
    builder.call(builder.inttoptr(step, step_type.as_pointer()), [run, arguments, share])


@_integer_intrinsic(result_type=numba.void, argument_count=1)
def pause(builder: Any, should_yield: Any) -> None:
    """Pause briefly inside a spin loop. With `should_yield`, also let another process run."""

    def call(name: str, result_type: Any) -> None:
        function_type = ir.FunctionType(result_type, [])
        builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), [])

    if "sse2" in FEATURES:
        call("llvm.x86.sse2.pause", ir.VoidType())
    if hasattr(os, "sched_yield"):
        with builder.if_then(cgutils.is_not_null(builder, should_yield)):
            call("sched_yield", ir.IntType(32))
