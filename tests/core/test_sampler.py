import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare, kstest
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from eagle.core.noise import Noise, derive_seed
from eagle.core.ranking import first_largest, largest
from eagle.core.sampling import Sampler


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
    scores = Sampler(temperature, top_p, top_k).filtered(logits[None])[0]
    torch.testing.assert_close(scores.softmax(-1), expected.softmax(-1))


@pytest.mark.parametrize("may_read", [True, False])
@pytest.mark.parametrize("vocab", [10, 2000])
def test_of_equal_tokens_the_nucleus_takes_the_first_and_no_more_than_it_needs(vocab, may_read):
    probabilities = torch.full((1, vocab), 0.5 / (vocab - 1))
    probabilities[0, -1] = 0.5
    kept = Sampler(1.0, 0.75, may_read=may_read).filtered(probabilities.log()).isfinite()
    assert kept[0].nonzero()[:, 0].tolist() == [*range(vocab // 2), vocab - 1]


def test_noise_depends_on_seed_and_position_alone():
    batch = Noise([3, 4], [10, 20], 50, "cpu").after_each(torch.tensor([[0, 1, 2]] * 2), 2)
    assert torch.equal(batch[1, 2], Noise([4], [22], 50, "cpu").after(0)[0])
    assert len(batch.flatten(0, 1).unique(dim=0)) == 6


def test_independent_noise_is_new_in_every_round():
    now, later = (Noise([3], [position], 50, "cpu") for position in (10, 11))
    drawn = [
        now.after(1),
        now.independent("a").after(1),
        now.independent("b").after(1),
        later.independent("a").after(0),
    ]
    assert len(torch.cat(drawn).unique(dim=0)) == 4
    assert torch.equal(now.uniform(9)[:, :4], now.uniform(4))


def test_neighbouring_keys_give_unrelated_seeds():
    assert len({derive_seed(seed, place) for seed in range(30) for place in range(30)}) == 900


@given(st.sampled_from([7, 1024, 5120]), st.integers(1, 7), st.sampled_from([3, 10**6]))
def test_the_ranking_shortcuts_find_what_torch_does(size, count, distinct):
    scores = torch.randint(distinct, (2, 3, size)).float().log()  # with ties and -inf
    values, places = largest(scores, count)
    assert torch.equal(values, scores.topk(count).values)
    assert torch.equal(values, scores.gather(2, places))
    assert (places.sort().values.diff() > 0).all()
    assert torch.equal(first_largest(scores, may_read=True), scores.argmax(-1))


def test_the_noise_is_gumbel_and_independent_across_tokens_and_positions():
    noise = Noise([3] * 400, range(400), 500, "cpu").after(0).double()
    assert kstest(noise.flatten(), "gumbel_r").pvalue > 0.001
    assert chisquare(noise.view(-1, 10).argmax(1).bincount()).pvalue > 0.001
    for table in (noise, noise.T):
        assert table.corrcoef().triu(1).abs().max() < 6 / table.shape[1] ** 0.5


def test_numpy_and_torch_draw_the_same_noise():
    noise = Noise([3, 4], [0, 90], 5000, torch.device("cpu"))
    of_a_graph = noise.using(noise.keys(2), torch.ones(2, 1, 1))
    torch.testing.assert_close(noise.after(1), of_a_graph.after(1), atol=2e-6, rtol=1e-6)
