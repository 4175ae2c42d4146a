"""Keep torch's attention from using cuDNN when shapes change from call to call."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def without_cudnn() -> Iterator[None]:
    """Turn cuDNN off for `scaled_dot_product_attention` within this context.

    torch prefers cuDNN on recent GPUs, but cuDNN is slow to plan each new shape.
    """
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)
