"""CPU kernels, which numba compiles at their first use."""
