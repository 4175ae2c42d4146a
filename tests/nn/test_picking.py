"""The CPU's picker, against the plain definitions in torch."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from eagle.backends.cpu.kernels.picking import CpuPicker
from eagle.core.noise import Noise
from eagle.core.picking import MAX_PICKS, RankingNoise
from eagle.core.rule import target_tokens
from eagle.core.sampling import Sampler
from eagle.core.tree import Tree

CPU = torch.device("cpu")
VOCAB = 700
WIDTHS = st.integers(1, VOCAB)
SEEDS = st.lists(st.integers(0, 999), min_size=1, max_size=3)


@given(SEEDS, WIDTHS, st.integers(1, MAX_PICKS), st.sampled_from([0, 0.6, 1.5]))
def test_the_best_tokens_are_torchs(seeds, width, count, temperature):
    logits = 3 * torch.randn(len(seeds), 2, width)
    ids = torch.randperm(VOCAB)[:width]
    noise = Noise(seeds, [5] * len(seeds), VOCAB, CPU)
    ranking_noise = RankingNoise(noise.keys(1), temperature, 0.75) if temperature else None
    best = torch.tensor(CpuPicker(width, ids).best(logits, count, ranking_noise))

    noisy = logits + temperature * 0.75 * noise.after(0)[:, None, ids]
    scores, indices = noisy.log_softmax(-1).topk(min(count, width))
    assert torch.equal(best[..., 0].long(), ids[indices])
    torch.testing.assert_close(best[..., 1], scores, atol=2e-5, rtol=0)


@given(SEEDS, WIDTHS, st.sampled_from([1e-35, 0.7, 1, 50]), st.sampled_from([1, 0.8]))
def test_a_sample_is_the_one_that_torch_draws(seeds, width, temperature, top_p):
    rows = len(seeds)
    parents = torch.tensor([[0, 0, 0, 1]] * rows)
    tree = Tree.build(parents, parents, torch.ones(rows, 4).bool(), levels=2)
    logits = 3 * torch.randn(rows, 4, width)
    sampler = Sampler(temperature, top_p)

    noise = Noise(seeds, [9] * rows, width, CPU)
    wanted = target_tokens(tree, logits, sampler, noise)
    noise.picker = CpuPicker(width, ids=None)
    assert torch.equal(target_tokens(tree, logits, sampler, noise), wanted)


def test_a_tie_goes_to_the_earlier_token_and_impossible_tokens_are_left_out():
    logits = torch.full((1, 1, 200), -math.inf)
    logits[0, 0, [150, 7]] = 2.0
    half = pytest.approx(math.log(0.5))
    assert CpuPicker(200, ids=None).best(logits, 5) == [[[(7, half), (150, half)]]]


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_logits_that_overflowed_give_no_drafts_and_a_valid_sample(value):
    logits = torch.zeros(1, 1, 40)
    logits[0, 0, 3] = value
    picker = CpuPicker(40, ids=None)
    assert picker.best(logits, 3) == [[[]]]
    assert 0 <= picker.sample(logits, torch.zeros(1, 1).int(), temperature=1) < 40
