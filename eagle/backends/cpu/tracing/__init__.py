"""Compile a model's own forward pass into one program for a CPU.

The pass is recorded once, for a single token. Apart from attention and recurrence, which the caller
supplies, a decoder treats each token by itself, so that record serves any tree and any batch.
"""
