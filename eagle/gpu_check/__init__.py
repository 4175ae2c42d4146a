"""`make gpu-check` tests the GPU's fast paths on real hardware, and times them.

The check downloads nothing. For correctness, it makes a tiny random target, trains a head for it,
and compares every way of decoding with transformers. For speed, it uses random weights at the
shape of an 8B model.

`parts.py` lists the checks, and `run.py` runs them and writes the report. Every check can also run
on a CPU, which is how the tests cover this package. docs/how-to/gpu.md describes the report.
"""
