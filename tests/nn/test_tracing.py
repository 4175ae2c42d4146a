"""A traced program computes for each token what torch computes."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from eagle.backends.cpu.tracing.forward import TracedForward
from eagle.errors import Unsupported
from eagle.nn.cache import AttentionLayers

TABLE = torch.randn(70, 5, generator=torch.Generator().manual_seed(0))


def in_place(x):
    whole = torch.full((1, 1, 2 * x.shape[2] + 1), 3.0)
    whole[..., 1::2] = x
    whole[..., 2:] *= 2
    return whole.clamp_(max=5)


def routed(x):
    weights, places = x.softmax(-1).topk(min(3, x.shape[2]))
    chosen = torch.zeros_like(x).scatter_(2, places, 1).bool()
    return torch.cat([weights, TABLE[:, 0][places], x.masked_fill(~chosen, -1)], -1)


FUNCTIONS = {
    "activations": lambda x: torch.cat(
        [F.silu(x), F.gelu(x), F.gelu(x, approximate="tanh"), F.softplus(x), x.tanh(), x.relu()], -1
    ),
    "norms": lambda x: F.layer_norm(x, x.shape[2:]) + F.rms_norm(x, x.shape[2:]) * x.mean(-1, True),
    "strides": lambda x: torch.stack([x.roll(3, -1), 1 - x], -1).mT.sum(2)[..., ::2].cos(),
    "products": lambda x: F.linear(x, TABLE[: x.shape[2]].T, TABLE[0]),
    "float16 table": lambda x: (
        F.embedding(x.topk(1).indices[0], (TABLE / 1e4).half()).float() * 1e4
    ),
    "bfloat16 table": lambda x: F.embedding(x.topk(1).indices[0], TABLE.bfloat16()).float(),
    "in place": in_place,
    "routed": routed,
}


def compiled(function, width):
    traced, source = TracedForward(AttentionLayers([])), torch.zeros(1, 1, width)
    with traced.recording(source):
        result = function(source)
    return traced.program(None, source, lambda: [result])


@pytest.mark.parametrize("name", FUNCTIONS)
@settings(max_examples=12)
@given(width=st.integers(2, 70), tokens=st.integers(1, 5))
def test_each_token_gets_torchs_result(name, width, tokens):
    inputs = 4 * torch.randn(tokens, 1, 1, width)
    wanted = torch.stack(list(map(FUNCTIONS[name], inputs)))
    ours = compiled(FUNCTIONS[name], width).run(inputs)
    torch.testing.assert_close(ours, wanted, atol=2e-5, rtol=2e-5)


def test_silu_is_accurate_over_float32s_whole_range():
    gates = torch.cat([torch.linspace(-80, 80, 4001), torch.tensor([-1e30, -100, 100, 1e30])])
    ours = compiled(F.silu, len(gates)).run(gates)
    torch.testing.assert_close(ours.double(), F.silu(gates.double()), rtol=4e-7, atol=1e-37)


@pytest.mark.parametrize(
    "function",
    [lambda x: x if x.sum(-1) > 0 else -x, lambda x: x.bfloat16().float(), lambda x: x.cumsum(-1)],
    ids=["a branch", "rounding", "an unknown operation"],
)
def test_what_a_program_cannot_do_is_refused(function):
    with pytest.raises(Unsupported):
        compiled(function, 4)
