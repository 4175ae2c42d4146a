"""The back end for a CPU.

Decoding on a CPU is limited by reading the weights, and by Python's time between small operations.
So `linear.py` and `experts.py` pack the weights for kernels that multiply a few tokens for about
the cost of one, and `fusing.py` compiles a model's whole forward pass into one program. The kernels
are in `kernels/`, and the compiler of programs is in `tracing/`. Both need numba, and are imported
only when they are first used.
"""
