"""The rules on targets whose law can be written down."""

import itertools
import math
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

from eagle.acceptance.typical import TypicalRule
from eagle.core.noise import Noise
from eagle.core.rule import AcceptRule
from eagle.core.sampling import Sampler
from eagle.core.target import Decoder, ForwardOutput
from eagle.core.tensors import last_of
from eagle.core.tree import Tree
from eagle.drafters import Drafter, Drafting, Guess
from eagle.engine.proposer import Speculation
from eagle.engine.stops import Stops
from eagle.options import SamplingParams
from eagle.tree.dynamic import DynamicTree
from eagle.tree.static import StaticTree
from tests.support import EXACT, REJECTION, PresetEngine, chain, make_request

P = torch.tensor([0.1, 0.2, 0.3, 0.4])
LAW = torch.stack([P.roll(shift) for shift in range(4)])  # LAW[previous token, next token]
SAMPLES = 4000
TYPICAL = TypicalRule(0.09, 0.3)
LAST_SIBLINGS = StaticTree([[0], [0, 0], [0, 1]])
FULL = StaticTree([[a] for a in range(3)] + [[a, b] for a in range(3) for b in range(3)])


class MarkovTarget(Decoder):
    device, vocab_size = torch.device("cpu"), 4

    def new_cache(self, rows, tokens=0):
        return self

    def commit(self, path, counts): ...

    def keep_rows(self, rows): ...

    def forward(self, batch):  # Each prompt has one token.
        return ForwardOutput(LAW[batch.tokens].log(), LAW[batch.tokens].log())


class MarkovDrafter(Drafter, Drafting):
    def __init__(self, law):
        self.law = law

    def start(self, rows, capacity):
        return self

    def advance(self, committed):
        self.tokens = last_of(committed.next_tokens, committed.counts)

    def keep_rows(self, rows):
        self.tokens = self.tokens[list(rows)]

    def guess(self):
        return Guess(self.law[self.tokens].log())

    def descend(self, parents, tokens):
        self.tokens = tokens


def answers(accept, policy, picking, law=None, top_k=0):
    """By default drafted from q = reversed p."""
    speculation = Speculation(
        {"markov": MarkovDrafter(LAW.flip(-1) if law is None else law)}, policy, picking
    )
    sampling = SamplingParams(temperature=1.0, sample_top_k=top_k)
    engine = PresetEngine(MarkovTarget(), speculation, accept, Stops(9), sampling)
    return engine.generate([make_request([0], 4, seed) for seed in range(SAMPLES)])


def fit_to_the_law(generations, law=LAW):
    """The p-value of the three tokens after the prefill's, which one round can emit."""
    assert any(each.rounds[0].accepted == 2 for each in generations)
    seen = Counter(tuple(each.tokens[1:]) for each in generations)
    chances = {
        (a, b, c): float((law[0] @ law)[a] * law[a, b] * law[b, c])
        for a, b, c in itertools.product(range(4), repeat=3)
    }
    possible = [text for text, chance in chances.items() if chance]
    assert seen.keys() <= set(possible)
    expected = torch.tensor([chances[text] for text in possible]).double()
    return chisquare([seen[text] for text in possible], expected / expected.sum() * SAMPLES).pvalue


@pytest.mark.parametrize("accept", [EXACT, REJECTION])
@pytest.mark.parametrize(
    ("policy", "picking"),
    [
        pytest.param(chain(2), "likeliest", id="greedy chain"),
        pytest.param(chain(2), "sampled", id="sampled chain"),
        pytest.param(DynamicTree(2, 6, 3), "likeliest", id="top-k tree"),
        pytest.param(FULL, "sampled", id="sampled tree with shared prefixes"),
        pytest.param(LAST_SIBLINGS, "likeliest", id="siblings at the last level"),
        pytest.param(LAST_SIBLINGS, "sampled", id="sampled siblings at the last level"),
    ],
)
def test_the_output_follows_the_targets_law(accept, policy, picking):
    assert fit_to_the_law(answers(accept, policy, picking)) > 0.001


def test_the_exact_rule_stays_lossless_where_noise_picks_and_prunes_the_children():
    pruned = DynamicTree(2, 6, 3, min_probability=0.13)
    assert fit_to_the_law(answers(EXACT, pruned, "shared_noise")) > 0.001


def test_rejection_follows_the_filtered_law_where_q_has_fewer_tokens_than_the_tree():
    sampler = Sampler(1.0, top_k=3)
    filtered = sampler.filtered(LAW.log()).softmax(-1)
    narrow = torch.tensor([0.0, 0.0, 0.3, 0.7]).expand(4, 4)
    generations = answers(REJECTION, FULL, "sampled", narrow, top_k=3)
    assert fit_to_the_law(generations, filtered) > 0.001


def test_the_law_test_catches_a_rule_that_favours_drafts():
    class Lenient(AcceptRule):
        def __call__(self, tree, logits, sampler, noise):
            boost = torch.zeros_like(logits)
            rows = torch.arange(len(logits))[:, None]
            boost[rows, tree.parents[:, 1:], tree.tokens[:, 1:]] = 0.4
            return EXACT(tree, logits + boost, sampler, noise)

    assert fit_to_the_law(answers(Lenient(), chain(2), "likeliest")) < 1e-6


def test_rejection_accepts_a_sample_with_the_overlap_of_p_and_q():
    rounds = [each.rounds[0] for each in answers(REJECTION, chain(2), "sampled")]
    overlap = float(torch.minimum(LAW, LAW.flip(-1)).sum(1) @ LAW[0])
    assert sum(each.accepted > 0 for each in rounds) / SAMPLES == pytest.approx(overlap, abs=0.025)


@pytest.mark.parametrize(
    ("accept", "picking", "always"),
    [
        (EXACT, "shared_noise", True),
        (REJECTION, "sampled", True),
        (EXACT, "likeliest", False),
    ],
)
def test_a_drafter_that_equals_the_target_is_always_accepted_if_noise_is_shared(
    accept, picking, always
):
    accepted = {each.rounds[0].accepted for each in answers(accept, chain(2), picking, LAW)}
    assert accepted == ({2} if always else {0, 1, 2})


def verdict_on(rule, tokens, parents, chances, rows=1):
    tokens, parents = (torch.tensor([each] * rows) for each in (tokens, parents))
    tree = Tree.build(tokens, parents, torch.ones_like(tokens).bool(), tokens.shape[1] - 1)
    logits = torch.tensor([chances] * rows).log()
    return rule(tree, logits, Sampler(1.0), Noise(range(rows), [1] * rows, logits.shape[2], "cpu"))


def test_after_a_second_sibling_at_the_last_level_the_bonus_is_not_from_the_old_residual():
    chances = [[0.0, 0.5, 0.5], [0.0, 1.0, 0.0], [1.0, 0.0, 0.0]]  # only token 0 follows node 2
    verdict = verdict_on(REJECTION, [0, 0, 1], [0, 0, 0], chances, rows=200)
    outcomes = set(zip(verdict.last.tolist(), verdict.next_token.tolist(), strict=True))
    assert outcomes == {(2, 0), (0, 2)}


def test_the_typical_cutoff_is_the_threshold_or_alpha_over_the_perplexity():
    assert TYPICAL.cutoff(torch.tensor([0.5, 0.4, 0.1])) == pytest.approx(0.09)
    assert TYPICAL.cutoff(torch.tensor([0.1] * 10 + [0.0])) == pytest.approx(0.03)


def test_typical_emits_the_recovered_token_wherever_the_rejection_falls():
    likes = [[0.5, 0.4, 0.1], [0.99, 0.01, 0.0], [0.5, 0.4, 0.1], [0.0, 0.0, 1.0]]
    verdict = verdict_on(TYPICAL, [0, 2, 2, 1], [0, 0, 1, 2], likes)  # passes, fails, passes
    assert (verdict.last.item(), verdict.next_token.item(), verdict.passed.item()) == (1, 0, 2)


@given(st.data())
def test_typical_takes_the_longest_passing_path_and_of_those_the_likeliest(data):
    nodes = data.draw(st.integers(2, 9))
    parents = [0] + [data.draw(st.integers(0, n)) for n in range(nodes - 1)]
    tokens = [data.draw(st.integers(0, 4)) for _ in parents]
    seeded = torch.Generator().manual_seed(data.draw(st.integers(0, 999)))
    chances = (2 * torch.randn(nodes, 5, generator=seeded)).softmax(-1)
    reached = {0: (0, 0.0)}  # each node's depth and log-probability
    for node in range(1, nodes):
        p = chances[parents[node]]
        bar = min(0.09, 0.3 * math.exp(float((p * p.log()).sum())))
        if parents[node] in reached and p[tokens[node]] > bar:
            depth, likelihood = reached[parents[node]]
            reached[node] = depth + 1, likelihood + math.log(p[tokens[node]])
    last = verdict_on(TYPICAL, tokens, parents, chances.tolist()).last.item()
    assert reached[last] == pytest.approx(max(reached.values()), abs=1e-5)
