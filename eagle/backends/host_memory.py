"""Give memory that this process has freed back to the operating system."""

import ctypes
import platform


def release_freed_memory() -> None:
    """Make glibc return freed memory to the operating system.

    After a model is loaded, glibc would otherwise hold on to about a sixth of the weights' size.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
