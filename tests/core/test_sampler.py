import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from eagle.core._sampling import Sampler, derive_seed


@given(
    seed=st.integers(0, 999),
    vocab=st.sampled_from([7, 2000]),
    temperature=st.sampled_from([0.3, 1.0, 2.5]),
    top_p=st.sampled_from([0.1, 0.6, 0.95, 1.0]),
    top_k=st.sampled_from([0, 1, 5, 900]),
)
def test_the_filters_keep_what_transformers_keeps(seed, vocab, temperature, top_p, top_k):
    logits = 3 * torch.randn(3, vocab, generator=torch.Generator().manual_seed(seed))
    expected = TemperatureLogitsWarper(temperature)(None, logits)
    expected = TopKLogitsWarper(top_k)(None, expected) if top_k else expected
    expected = TopPLogitsWarper(top_p)(None, expected) if top_p < 1 else expected
    scores = Sampler(temperature, top_p, top_k)._filtered(logits[None])[0]
    torch.testing.assert_close(scores.softmax(-1), expected.softmax(-1))


def test_noise_depends_on_seed_and_position_alone():
    sampler, logits = Sampler(1.0), torch.zeros(1, 1, 50)
    batch = sampler.noise([3, 4], [10, 20], 3, logits)
    assert torch.equal(batch[1, 2], sampler.noise([4], [22], 1, logits)[0, 0])
    assert len(batch.flatten(0, 1).unique(dim=0)) == 6


def test_neighbouring_keys_give_unrelated_seeds():
    assert len({derive_seed(seed, place) for seed in range(30) for place in range(30)}) == 900
