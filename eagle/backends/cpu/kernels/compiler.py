"""Compile kernels with numba for the instructions that this CPU has, and cache them on disk.

This file also holds the small helpers with which kernels turn addresses into arrays.
"""

import hashlib
import logging
import platform
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, TypeVar, cast

import numba
import numpy as np
from llvmlite import binding
from numba.core.caching import FunctionCache
from numba.extending import intrinsic, register_jitable
from numpy.typing import NDArray

from eagle.core.pages import PAGE

Array = NDArray[np.float32]
# An IntegerDot names the instructions that compute integer dot products. dotprod is ARM's, and
# "portable" uses plain shifts and multiplications.
IntegerDot = Literal["avx512vnni", "avxvnni", "avx2", "dotprod", "portable"]
_Function = TypeVar("_Function", bound=Callable[..., Any])

FLOAT_BYTES = 4
INT64_BYTES = 8
CACHE_LINE_BYTES = 64  # A line is the unit in which the CPU's caches hold memory.
CACHE_LINE_FLOATS = CACHE_LINE_BYTES // FLOAT_BYTES


def _cpu_features() -> set[str]:
    """Return the CPU features that numba compiles for. NUMBA_CPU_FEATURES can restrict them."""
    listing = numba.config.CPU_FEATURES
    features: set[str] = set()
    if listing is None:
        listing = binding.get_host_cpu_features().flatten()
        if sys.platform == "darwin" and platform.machine() == "arm64":
            features = {"neon", "dotprod"}  # LLVM knows Apple's CPUs by name, and may list nothing.

    # The listing reads like "+avx2,-avx512f".
    return features | {name[1:] for name in listing.split(",") if name.startswith("+")}


FEATURES = _cpu_features()
_DOTS_BY_SPEED: list[IntegerDot] = ["avx512vnni", "avxvnni", "avx2", "dotprod"]
# These are the integer dot products that this CPU can run, with the fastest first.
INTEGER_DOTS: list[IntegerDot] = [name for name in _DOTS_BY_SPEED if name in FEATURES]
INTEGER_DOTS.append("portable")
LANES = 16 if "avx512f" in FEATURES else 8  # A vector holds this many float32 numbers.
REGISTERS = 32 if "avx512f" in FEATURES else 16  # The registers hold this many vectors.
# Weights may be stored as float16 only if an instruction widens them to float32. Without one, LLVM
# would call a conversion routine that the process does not have.
WIDENS_FLOAT16 = "f16c" in FEATURES or "neon" in FEATURES

# `compiled` hashes these bytes into the key of numba's disk cache. They cover all that the compiled
# code depends on: every file in this folder, and the page size of the KV cache.
_SOURCES = b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py")))
_SOURCES += b"%d" % PAGE
# fastmath is off because it lets LLVM reorder sums. A token's result would then depend on the other
# tokens in its batch. With numpy's error model, a division by zero does not raise, so loops need no
# checks for it.
_OPTIONS = {"error_model": "numpy", "fastmath": False}


def helper(function: _Function) -> _Function:
    """Mark a function that kernels call. It is inlined into them, and Python cannot call it."""
    decorate = numba.njit(
        no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True, **_OPTIONS
    )
    return cast(_Function, decorate(function))


def shared_helper(function: _Function) -> _Function:
    """Mark a function that both kernels and Python call."""
    return cast(_Function, register_jitable(forceinline=True, **_OPTIONS)(function))


def compiled(
    decorator: Any, signature: Any, function: Any, variant: str = "", **options: Any
) -> Any:
    """Compile `function` with `decorator`, which is `numba.njit` or `numba.cfunc`.

    The code is loaded from numba's disk cache if it is there. Closures of one function have the
    same source but different code, so each must pass its own `variant` to get its own cache entry.
    """
    # numba invalidates its disk cache only when a kernel's own file changes, but kernels call into
    # other files. The cache is keyed by the kernel's name, so a hash of all the files is appended
    # to that name.
    digest = hashlib.sha256(_SOURCES + variant.encode()).hexdigest()[:8]
    function.__qualname__ = f"{function.__name__}_{digest}"

    def build(*, cache: bool) -> Any:
        return decorator(signature, cache=cache, **(_OPTIONS | options))(function)

    try:
        disk_cache = FunctionCache(function)
    except RuntimeError:  # numba found no folder for the cache that it can write to.
        return build(cache=False)

    try:
        return build(cache=True)
    except numba.core.errors.NumbaError:  # The kernel itself is at fault, not the cache.
        raise
    except OSError:  # The disk may be full.
        return build(cache=False)
    except Exception:  # A damaged pickle may raise any error.
        message = "the cache of compiled kernels in %s is damaged, and is being rebuilt"
        logging.getLogger(__name__).warning(message, disk_cache.cache_path)
        disk_cache.flush()
        return build(cache=True)


@intrinsic  # type: ignore[untyped-decorator]
def pointer(typing_context: Any, address: Any, dtype: Any) -> Any:
    """Turn an address into a pointer to numbers of `dtype`, as in `pointer(address, np.int64)`."""
    pointer_type = numba.types.CPointer(dtype.dtype)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(pointer_type))

    signature = pointer_type(numba.int64, dtype)
    return signature, emit


@helper
def floats(address: int, count: int) -> Array:
    """Return a view of the `count` float32 numbers at `address`. It does not own that memory."""
    return numba.carray(pointer(address, np.float32), (count,))


@helper
def copy_floats(source: int, target: int, count: int) -> None:
    """Copy `count` float32 numbers from the address `source` to the address `target`."""
    source_values = floats(source, count)
    target_values = floats(target, count)
    for i in range(count):
        target_values[i] = source_values[i]


@helper
def start_of(array: NDArray[Any]) -> int:
    """Return the address of an array's first number."""
    return np.int64(array.ctypes.data)  # type: ignore[return-value]


@shared_helper
def ceil_div(count: int, divisor: int) -> int:
    """Divide, and round the quotient up."""
    return -(-count // divisor)


@shared_helper
def rounded_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


@shared_helper
def padded_row_stride(width: int) -> int:
    """Round a row's `width`, in floats, up so that the row fills an odd number of cache lines.

    Rows that lie a power of two apart would compete for one set of the CPU's cache.
    """
    odd_line_count = ceil_div(width, CACHE_LINE_FLOATS) | 1
    return odd_line_count * CACHE_LINE_FLOATS
