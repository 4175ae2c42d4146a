"""Let vLLM's CPU build serve hidden states. vLLM's own Python imports this file.

vLLM's connector uses CUDA's streams and pinned memory, which are replaced here. Its sampler for
speculative methods is corrected too.
"""

from contextlib import nullcontext
from unittest.mock import MagicMock

import torch
from vllm.distributed.kv_transfer.kv_connector.v1 import example_hidden_states_connector as theirs
from vllm.v1.sample import rejection_sampler


class _TorchWithoutCuda:
    cuda = MagicMock(stream=lambda _: nullcontext())

    def empty_like(self, tensor, **_):
        return torch.empty_like(tensor)

    def __getattr__(self, name):
        return getattr(torch, name)


def _for_each_token(values, cumulative_tokens, num_tokens, replace_from=0, replace_to=0):
    """Repeat each request's value. The CPU's kernel writes them to a copy, which it then drops."""
    counts = cumulative_tokens.diff(prepend=cumulative_tokens.new_zeros(1))
    values = values.masked_fill(values == replace_from, replace_to)
    return values.repeat_interleave(counts, output_size=num_tokens)


theirs.torch = _TorchWithoutCuda()
rejection_sampler.expand_batch_to_tokens = _for_each_token


class CpuConnector(theirs.ExampleHiddenStatesConnector):
    pass
