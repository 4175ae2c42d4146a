"""The back end for a CPU.

Decoding on a CPU is limited by two things: reading the weights, and the time that Python takes
between small operations. For the first, `linear.py` and `experts.py` pack the weights for kernels
that multiply a few tokens for about the cost of one. For the second, `fusing.py` compiles a model's
whole forward pass into one program. The kernels are in `kernels/`, and the compiler of programs is
in `tracing/`. Both need numba, so they are imported only when they are first used.
"""
