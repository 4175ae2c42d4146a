"""--tree auto on a clock of the test's own. A plain step takes one second."""

import random
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from eagle.core.target import Decoder, ForwardOutput
from eagle.core.tensors import last_of
from eagle.drafters import Drafter, Drafting, Guess
from eagle.engine.engine import Engine
from eagle.engine.proposer import Speculation
from eagle.engine.stops import Stops
from eagle.tree.auto.costs import Costs
from eagle.tree.auto.policy import AutoTree
from tests import support
from tests.support import EXACT, make_request

pytestmark = pytest.mark.usefixtures("own_clock")
VOCAB = 2048


class World(Decoder):
    """A target that counts, so a token is its own position; and the clock that all work moves."""

    device, vocab_size = torch.device("cpu"), VOCAB

    def __init__(self, node_cost=0.1):
        self.now, self.node_cost = 0.0, node_cost

    def new_cache(self, rows, tokens=0):
        return self

    def commit(self, path, counts): ...

    def keep_rows(self, rows): ...

    def forward(self, batch):  # Each prompt has one token.
        tokens = batch.tokens
        self.now += 1 + self.node_cost * (tokens.shape[1] - 1)
        logits = torch.nn.functional.one_hot((tokens + 1) % VOCAB, VOCAB).float()
        return ForwardOutput(tokens[:, :, None], logits)

    def answer(self, tokens, **drafters):
        for drafter in drafters.values():
            drafter.world = self
        speculation = Speculation(drafters, AutoTree(Costs("", None)))
        parts = speculation, EXACT, Stops(VOCAB)
        answer = support.run(Engine(self, *parts, clock=lambda: self.now), [0], tokens)
        assert answer.tokens == list(range(1, tokens + 1))
        return answer


class Counter(Drafter, Drafting):
    """Gives `claims` to three tokens, and puts the right one at `rank(token)`."""

    def __init__(self, rank, claims=(0.9, 0.05, 0.02), cost=0.1):
        self.rank, self.claims, self.cost, self.guesses = rank, torch.tensor(claims), cost, 0

    def start(self, rows, capacity):
        return self

    def advance(self, committed):
        self.tokens = last_of(committed.next_tokens, committed.counts)

    def keep_rows(self, rows): ...

    def guess(self):
        self.world.now += self.cost
        self.guesses += 1
        firsts = [[token + 1 - self.rank(token) for token in row] for row in self.tokens.tolist()]
        tokens = (torch.tensor(firsts)[:, :, None] + torch.arange(3)) % VOCAB
        return Guess(self.claims.log().expand(tokens.shape), tokens)

    def descend(self, parents, tokens):
        self.tokens = tokens


def right(token):
    return 0


def middling(token):
    return random.Random(token).choices([0, 1, 2, 500], [0.6, 0.2, 0.1, 0.1])[0]


def speedup(rounds):
    return sum(each.accept_length for each in rounds) / sum(each.round_time for each in rounds)


def test_a_confident_wrong_drafter_is_turned_off_and_resumes_when_it_improves():
    answer = World().answer(2000, head=Counter(lambda token: 500 * (token < 1000)))
    useless, improved = answer.rounds[:990], answer.rounds[-20:]
    assert max(each.levels for each in useless) <= 12
    assert sum(each.nodes == 0 and each.draft_time == 0 for each in useless) > 900
    assert speedup(useless) > 0.98
    assert speedup(improved) > 3
    assert len(answer.rounds) < 1350


def test_a_drafter_that_costs_more_than_it_brings_is_left_alone():
    assert speedup(World().answer(1500, head=Counter(middling, (0.6, 0.2, 0.1), 1.5)).rounds) > 0.95


def test_the_time_of_reading_missed_tokens_counts_against_a_useless_drafter():
    class SlowReader(Counter):
        def advance(self, committed):
            self.world.now += 0.2 * max(committed.counts)
            super().advance(committed)

    assert speedup(World().answer(2000, head=SlowReader(lambda token: 500)).rounds) > 0.95


def test_a_cheap_drafter_that_is_always_asked_rests_too():
    lookup = Counter(lambda token: 500, cost=0.1)
    lookup.abstains = True
    assert speedup(World().answer(2000, lookup=lookup).rounds) > 0.98


def test_the_tree_grows_as_nodes_get_cheaper():
    def nodes(node_cost):
        head = Counter(middling, (0.6, 0.2, 0.1), 0.02)
        rounds = World(node_cost).answer(300, head=head).rounds[20:-1]
        return sum(each.nodes for each in rounds) / len(rounds)

    assert nodes(1.0) < 0.1
    assert 2 < nodes(0.1) < 10
    assert nodes(0.001) > 30


@pytest.mark.parametrize("claims", [(0.6, 0.2, 0.1), (0.98, 0.01, 0.005), (0.2, 0.1, 0.04)])
def test_it_is_as_fast_as_the_best_fixed_tree_whatever_the_drafter_claims(claims):
    paths = [(0.6**a * 0.2**b * 0.1**c, a + b + c) for a, b, c in _path_counts()]
    best = 0.0
    for levels in range(1, 5):
        chances = sorted((p for p, depth in paths if depth <= levels), reverse=True)
        for nodes in range(1, min(12, len(chances)) + 1):
            best = max(best, (1 + sum(chances[:nodes])) / (1 + 0.1 * nodes + 0.1 * levels))
    assert speedup(World().answer(2000, head=Counter(middling, claims)).rounds[100:]) > 0.95 * best


def _path_counts():
    """For each path of up to four levels, how often it takes each of the three ranks."""
    paths = [()]
    for path in paths:
        paths += [(*path, rank) for rank in range(3)] * (len(path) < 4)
    return [tuple(map(path.count, range(3))) for path in paths[1:]]


def test_a_free_drafter_that_is_right_makes_a_dear_one_needless():
    head, free = Counter(right, cost=0.3), Counter(right, (0.95, 0.01, 0.01), 0.001)
    answer = World().answer(2000, head=head, free=free)
    assert head.guesses < free.guesses / 10
    assert sum(each.sources.count("free") for each in answer.rounds) > 1800


def test_each_drafter_goes_on_from_the_others_tokens():
    even, odd = (Counter(lambda token, n=n: 500 * (token % 2 != n), cost=0.01) for n in (0, 1))
    for drafter, n in ((even, 0), (odd, 1)):
        drafter.guess = _abstaining(drafter, n)
    longest = max(World(0.02).answer(200, even=even, odd=odd).rounds, key=lambda r: r.accepted)
    assert longest.accepted > 6
    assert set(longest.sources[::2]) != set(longest.sources[1::2])


def _abstaining(drafter, parity):
    guess = drafter.guess

    def abstaining():
        own, silent = guess(), (drafter.tokens % 2 != parity)[:, :, None]
        return Guess(own.log_probabilities.masked_fill(silent, -torch.inf), own.tokens)

    return abstaining


@settings(max_examples=15)
@given(st.integers(0, 999), st.sampled_from([0.0, 0.3]), st.sampled_from(["eagle1", "eagle3"]))
def test_the_output_never_depends_on_the_timings(toy, seed, temperature, head):
    requests = [
        make_request([9, 88, 8], 60, 1),
        make_request(list(range(30)), 25, 2),
        make_request([5], 40, 3),
    ]
    engine = support.make_engine(toy, support.TOY / head, "auto", temperature=temperature)
    engine.speculation.policy._by_cost._costs = Costs("", None)
    ticks, now = random.Random(seed), [0.0]

    def clock():
        now[0] += ticks.choice([0, 1e-3, 0.1, 1, 1, 5])
        return now[0]

    ours = replace(engine, clock=clock, traces=True).generate(requests)
    plain = replace(engine, speculation=None).generate(requests)
    assert [each.tokens for each in ours] == [each.tokens for each in plain]
    for tree in (each.tree for answer in ours for each in answer.rounds):
        edges = list(zip(tree.parents, tree.tokens, strict=True))[1:]
        assert len(set(edges)) == len(edges)


def test_one_stall_of_the_machine_does_not_end_drafting():
    drafter = Counter(lambda token: 0)
    guess = drafter.guess

    def stalling():
        # Twelve levels in a row are slow, which is enough to spoil the drafter's usual time.
        drafter.cost = 10 if 30 <= drafter.guesses < 42 else 0.1
        return guess()

    drafter.guess = stalling
    answer = World().answer(1500, drafter=drafter)
    assert sum(each.accept_length for each in answer.rounds) / len(answer.rounds) > 3


def test_a_batch_keeps_drafting_while_its_first_nodes_are_nearly_free():
    """Reading the weights hides the arithmetic of 16 tokens, and each further token costs."""

    class Roofline(World):
        def forward(self, batch):
            self.now += max(0, batch.tokens.numel() / 16 - 1)
            return super().forward(batch)

    world = Roofline(node_cost=0.05)
    drafter = Counter(lambda token: 0 if token % 7 < 3 else 3, claims=(0.4, 0.02, 0.01), cost=0.15)
    drafter.world = world
    speculation = Speculation({"counter": drafter}, AutoTree(Costs("", None)))
    engine = Engine(world, speculation, EXACT, Stops(VOCAB), clock=lambda: world.now)
    answers = engine.generate([make_request([start], 400) for start in range(8)])
    nodes = [round_.nodes for round_ in answers[0].rounds]
    assert nodes.count(1) > 0.9 * len(nodes)


def test_a_drafter_is_never_asked_where_even_perfect_drafts_would_hardly_pay():
    drafter = Counter(lambda token: 0)
    answer = World(node_cost=0.85).answer(300, counter=drafter)
    assert drafter.guesses == 0
    assert len(answer.rounds) == 299
