"""vLLM's own Python imports this. Its connector uses CUDA's streams and pinned memory."""

from contextlib import nullcontext
from unittest.mock import MagicMock

import torch
from vllm.distributed.kv_transfer.kv_connector.v1 import example_hidden_states_connector as theirs


class _TorchWithoutCuda:
    cuda = MagicMock(stream=lambda _: nullcontext())

    def empty_like(self, tensor, **_):
        return torch.empty_like(tensor)

    def __getattr__(self, name):
        return getattr(torch, name)


theirs.torch = _TorchWithoutCuda()


class CpuConnector(theirs.ExampleHiddenStatesConnector):
    pass
