"""Compile a model's own forward pass into one program for a CPU.

Apart from attention and recurrence, a decoder treats each token by itself. So the pass is recorded
once, for a single token, and that record serves any tree and any batch. Attention and recurrence
are not recorded, but are replaced with compiled kernels that read the mask and the cache. A program
is a list of *steps*, each of which is a call of one compiled kernel.

1. `trace.py` records each operation that torch runs on the token. `composites.py` first rewrites
   complex operations as the few simple ones that the kernels have. `constants.py` keeps what does
   not depend on the token up to date with the model's weights.
2. `lowering.py` turns the record into a `Program`.
3. `forward.py` drives both for a model, and supplies the steps for attention and recurrence.

If the model uses an operation that no kernel implements, tracing raises `Unsupported`. The caller
then runs the model in torch.
"""
