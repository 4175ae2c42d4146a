"""Sampled output is plain sampling's, and follows the target's law."""

import itertools
from collections import Counter
from dataclasses import replace

import pytest
import torch
from scipy.stats import chisquare

from eagle.acceptance._exact import accept_exact
from eagle.core._records import Request
from eagle.core._sampling import Sampler
from eagle.engine._loop import Engine
from eagle.engine._stopping import Stops
from eagle.policies._dynamic import DynamicTree
from eagle.policies._static import StaticTree
from tests import support
from tests.support import TREES, chain, run, scripted, toy_engine

PROMPT = [9, 88, 8]
P = torch.tensor([0.1, 0.2, 0.3, 0.4])
LAW = torch.stack([P.roll(shift) for shift in range(4)])  # LAW[previous token, next token]
SAMPLES = 4000


class MarkovTarget:
    device, vocab_size = torch.device("cpu"), 4

    def new_cache(self, rows, capacity):
        return self

    def commit(self, path, counts): ...

    def keep_rows(self, rows): ...

    def verify(self, tokens, block, cache, taps):
        return LAW[tokens].log()

    prefill = verify

    def logits(self, features):
        return features


class ReversedDrafter:
    """Drafts from q = reversed p: its likeliest children, or children sampled from it."""

    taps, vocabulary = (), range(4)

    def __init__(self, policy, sampled):
        self.policy, self.sampled, self.max_nodes = policy, sampled, policy.nodes

    def start(self, rows, capacity):
        return self

    def advance(self, features, next_tokens, counts): ...

    def keep_rows(self, rows): ...

    def propose(self, roots):
        self.tokens = roots[:, None]
        return self.policy.grow(roots, self)

    def children(self, count):
        q = LAW[self.tokens].flip(-1)
        order = (q / torch.empty_like(q).exponential_() if self.sampled else q).topk(count).indices
        return order, q.gather(-1, order).log()

    def descend(self, parents, tokens):
        self.tokens = tokens


def fit_to_the_law(policy, sampled=False, accept=accept_exact):
    """The p-value of the three tokens after the prefill's, which one round can emit."""
    engine = Engine(
        MarkovTarget(), ReversedDrafter(policy, sampled), accept, Sampler(1.0), Stops(9)
    )
    generations = engine.generate([Request([0], 4, seed) for seed in range(SAMPLES)])
    assert any(each.rounds[0].accepted == 2 for each in generations)
    seen = Counter(tuple(each.tokens[1:]) for each in generations)
    texts = list(itertools.product(range(4), repeat=3))
    law = torch.tensor([(LAW[0] @ LAW)[a] * LAW[a, b] * LAW[b, c] for a, b, c in texts]).double()
    return chisquare([seen[text] for text in texts], law / law.sum() * SAMPLES).pvalue


@pytest.mark.parametrize(
    ("policy", "sampled"),
    [
        pytest.param(chain(2), False, id="greedy chain"),
        pytest.param(chain(2), True, id="sampled chain"),
        pytest.param(DynamicTree(2, 6, 3), False, id="top-k tree"),
        pytest.param(DynamicTree(2, 6, 3, min_probability=0.13), True, id="sampled and pruned"),
        pytest.param(StaticTree([[0], [0, 0], [0, 1]]), False, id="siblings at the last level"),
    ],
)
def test_the_output_follows_the_targets_law(policy, sampled):
    assert fit_to_the_law(policy, sampled) > 0.001


def test_the_law_test_catches_a_rule_that_favours_drafts():
    def lenient(tree, logits, sampler, noise):
        boost = torch.zeros_like(logits)
        rows = torch.arange(len(logits))[:, None]
        boost[rows, tree.parents[:, 1:], tree.tokens[:, 1:]] = 0.4
        return accept_exact(tree, logits + boost, sampler, noise)

    assert fit_to_the_law(chain(2), accept=lenient) < 1e-6


def test_a_real_model_and_head_follow_the_law_that_transformers_gives(tmp_path):
    model = support.TinyModel(tmp_path, "llama", vocab_size=4)
    texts = list(itertools.product(range(4), repeat=3))
    with torch.no_grad():
        ids = torch.tensor([(1, 2, *text) for text in texts])
        steps = (model.stock(ids).logits[:, 1:-1] / 2).softmax(-1).gather(-1, ids[:, 2:, None])
    law = steps.double().prod(1)[:, 0]
    engine = model.engine("dynamic", temperature=2.0)
    generations = engine.generate([Request([1, 2], 3, seed) for seed in range(SAMPLES)])
    seen = Counter(tuple(each.tokens) for each in generations)
    assert {each.rounds[0].accepted for each in generations} == {0, 1}
    assert chisquare([seen[text] for text in texts], law / law.sum() * SAMPLES).pvalue > 0.001


@pytest.mark.parametrize("tree", [name for name in TREES if name != "plain"])
@pytest.mark.parametrize(
    "sampling",
    [
        {"temperature": 1.0},
        {"temperature": 0.1, "top_p": 0.9},
        {"temperature": 0.4, "top_p": 0.8, "sample_top_k": 5},
    ],
)
def test_one_seed_gives_plain_samplings_tokens(toy, tree, sampling):
    requests = [Request(PROMPT, 40, 7), Request(list(range(12)), 25, 8)]
    plain = [toy_engine(toy, **sampling).generate([request])[0].tokens for request in requests]
    engine = toy_engine(toy, tree, **sampling)
    texts = [request.prompt + tokens for request, tokens in zip(requests, plain, strict=True)]
    for each in (engine, scripted(engine, texts, rank=support.mixed_ranks)):
        assert [generation.tokens for generation in each.generate(requests)] == plain


def test_another_seed_gives_another_text(toy):
    engine = toy_engine(toy, temperature=1.0)
    assert run(engine, PROMPT, 20, seed=1).tokens != run(engine, PROMPT, 20, seed=2).tokens


def test_filters_apply_at_every_position_of_a_fully_accepted_path(toy):
    plain = toy_engine(toy, temperature=0.1, top_p=0.9)
    expected = run(plain, PROMPT, 19).tokens
    generation = run(scripted(plain, [PROMPT + expected], chain(5)), PROMPT, 19)
    assert generation.tokens == expected
    assert [each.accepted for each in generation.rounds] == [5, 5, 5]


@pytest.mark.parametrize(
    "sampling",
    [
        {"temperature": 2.0, "sample_top_k": 1},
        {"temperature": 2.0, "top_p": 1e-9},
        {"temperature": 1e-300},
    ],
)
def test_sampling_from_one_candidate_is_greedy(toy, sampling):
    expected = run(toy_engine(toy), PROMPT, 30).tokens
    assert run(toy_engine(toy, "dynamic", **sampling), PROMPT, 30).tokens == expected


@pytest.mark.parametrize("temperature", [0.0, 0.2])
def test_a_suppressed_token_never_appears_though_it_is_drafted(toy, temperature):
    free = run(toy_engine(toy), PROMPT, 40).tokens
    for banned in free[:7]:  # the prefill's token, each drafted level, and the bonus
        engine = toy_engine(toy, "dynamic", temperature=temperature, suppress_token_ids=(banned,))
        expected = run(replace(engine, drafter=None), PROMPT, 40).tokens
        assert banned not in expected
        assert run(scripted(engine, [PROMPT + free], chain(5)), PROMPT, 40).tokens == expected
