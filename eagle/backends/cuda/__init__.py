"""The back end for an NVIDIA GPU.

Decoding on a GPU is limited by the host, which launches hundreds of small kernels in a round. So
`capture.py` records a round's kernels as CUDA graphs, and the Triton kernels in `kernels/` each do
the work of several of torch's. `flash.py` attends over many tokens, as in a prefill, and `flex.py`
is the attention of training. Triton and flash-attn are imported only when they are first used.
"""
