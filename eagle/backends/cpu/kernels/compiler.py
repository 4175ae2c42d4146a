"""Compile kernels with numba for the instructions that this CPU has, and cache them on disk."""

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
from numba.extending import intrinsic
from numpy.typing import NDArray

from eagle.core.pages import PAGE

Array = NDArray[np.float32]
# These name the instructions for integer dot products, fastest first. dotprod is ARM's.
IntegerDot = Literal["avx512vnni", "avxvnni", "avx2", "dotprod", "portable"]
_F = TypeVar("_F", bound=Callable[..., Any])

# The features that numba compiles for, which NUMBA_CPU_FEATURES can restrict.
_LISTED = numba.config.CPU_FEATURES
FEATURES = {
    name[1:]
    for name in (binding.get_host_cpu_features().flatten() if _LISTED is None else _LISTED).split(
        ","
    )
    if name.startswith("+")
}
if _LISTED is None and (sys.platform, platform.machine()) == ("darwin", "arm64"):
    FEATURES |= {"neon", "dotprod"}  # LLVM knows Apple's CPUs by name, and may list nothing.
INTEGER_DOTS: list[IntegerDot] = [
    *(name for name in ("avx512vnni", "avxvnni", "avx2", "dotprod") if name in FEATURES),
    "portable",
]
LANES, REGISTERS = (16, 32) if "avx512f" in FEATURES else (8, 16)  # LANES is in float32 numbers.
# An x86 CPU without F16C would call a conversion routine that the process does not have.
WIDENS_FLOAT16 = "f16c" in FEATURES or "neon" in FEATURES

_SOURCES = b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py")))
_SOURCES += b"%d" % PAGE
# Sums are never reordered, so a token's result does not depend on its place in a block.
_OPTIONS = {"error_model": "numpy", "fastmath": False}


def helper(function: _F) -> _F:
    """Mark a function that only kernels call."""
    return cast(
        _F,
        numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True, **_OPTIONS)(
            function
        ),
    )


def compiled(
    decorator: Any, signature: Any, function: Any, variant: str = "", **options: Any
) -> Any:
    """Compile `function` now, with `numba.njit` or `numba.cfunc`, or load it from the cache."""
    # numba's disk cache watches only a kernel's own file, but kernels call into other files. The
    # cache is keyed by the kernel's name, so the name gets a hash of them all.
    digest = hashlib.sha256(_SOURCES + variant.encode()).hexdigest()[:8]
    function.__qualname__ = f"{function.__name__}_{digest}"
    build = lambda cache: decorator(signature, cache=cache, **_OPTIONS | options)(function)  # noqa: E731
    try:
        cache = FunctionCache(function)
    except RuntimeError:  # No folder for the cache can be written to.
        return build(False)
    try:
        return build(True)
    except numba.core.errors.NumbaError:
        raise
    except OSError:  # The disk may be full.
        return build(False)
    except Exception:  # A damaged pickle may raise any error.
        message = "the cache of compiled kernels in %s is damaged, and is being rebuilt"
        logging.getLogger(__name__).warning(message, cache.cache_path)
        cache.flush()
        return build(True)


@intrinsic  # type: ignore[untyped-decorator]
def pointer(typing: Any, address: Any, dtype: Any) -> Any:
    """Turn an address into a pointer to numbers of `dtype`, such as np.float32."""
    kind = numba.types.CPointer(dtype.dtype)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(kind))

    return kind(numba.int64, dtype), emit


@helper
def floats(address: int, count: int) -> Array:
    """Return an array over memory that something else owns. Nothing checks its bounds."""
    return numba.carray(pointer(address, np.float32), (count,))


@helper
def copy_floats(source: int, target: int, count: int) -> None:
    values, copy = floats(source, count), floats(target, count)
    for i in range(count):
        copy[i] = values[i]


@helper
def start_of(array: NDArray[Any]) -> int:
    return np.int64(array.ctypes.data)  # type: ignore[return-value]


@helper
def rounded_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


@helper
def aligned(rows: int, width: int) -> Array:
    """Return an empty array that starts at a cache line."""
    memory = np.empty(rows * width + 16, np.float32)
    first = -start_of(memory) % 64 // 4
    return memory[first : first + rows * width].reshape(rows, width)
