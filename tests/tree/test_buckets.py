"""The choice among replayed trees, against made-up costs and acceptance."""

from collections import Counter
from types import SimpleNamespace

import pytest

from eagle.core.policy import Workload
from eagle.core.records import AcceptedPath
from eagle.tree.auto.by_bucket import BucketedTree


@pytest.fixture
def ladder():
    return BucketedTree(max_levels=12)


def play(ladder, ranks, node_cost, rows=1, rounds=300):
    """The commonest count of nodes, and its share. `ranks` are the right path's, in any tree."""
    picked = Counter()
    for _ in range(rounds):
        tree = ladder.plan(Workload(rows, 100, False))
        nodes, levels = tree.nodes, tree.levels
        accepted = [rank for rank in ranks[:levels] if rank <= nodes]
        result = SimpleNamespace(policy=tree, accepted=[AcceptedPath([], accepted)] * rows)
        ladder.observe(result, {"draft": 0.05 * levels, "verify": 1 + node_cost * nodes})
        picked[nodes] += 1
    ((nodes, count),) = picked.most_common(1)
    return nodes, count / rounds


@pytest.mark.parametrize(
    ("ranks", "node_cost", "best"),
    [([1, 3, 9, 14, 25, 50], 0.001, 63), ([1, 3, 9, 14, 25, 50], 0.1, 15), ([], 0.001, 0)],
)
def test_it_settles_on_the_size_with_the_most_tokens_per_second(ladder, ranks, node_cost, best):
    nodes, share = play(ladder, ranks, node_cost)
    assert nodes == best
    assert share > 0.9


def test_it_resumes_drafting_when_that_pays_again(ladder):
    assert play(ladder, [], 0.001)[0] == 0
    assert play(ladder, [1, 2, 3, 4, 5, 6, 7], 0.001, rounds=1500)[0] == 63


def test_each_batch_size_has_costs_of_its_own(ladder):
    ranks = [1, 3, 9, 14, 25, 50]
    assert play(ladder, ranks, 0.001)[0] == 63
    assert play(ladder, ranks, 2.0, rows=64)[0] == 0
    assert play(ladder, ranks, 0.001)[0] == 63
