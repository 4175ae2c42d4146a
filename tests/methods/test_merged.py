"""Several drafters in one tree."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from eagle import EagleError
from eagle.drafters import Committed
from eagle.engine.lazy_drafting import LazyDrafting
from eagle.evaluation import stats, tables
from tests import support
from tests.support import DRAFTERS, TOY_FLAGS, TREES, eagle, make_request

# `self` keeps nothing between rounds, because it reads the target's cache.
DRAFTERS_WITH_STATE = [name for name in DRAFTERS if name != "self"]

REQUESTS = [make_request([1, 2], 40, 5), make_request([3, 0, 0, 2, 1, 3, 3], 9, 6)]


@pytest.mark.parametrize("drafter", ["eagle+lookup", "medusa+lookup", "mlp+model+lookup"])
@pytest.mark.parametrize("tree", ["chain", "static", "dynamic", "auto"])
@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_merged_drafters_give_plain_decodings_tokens_from_one_tree(
    cast, drafter, tree, temperature
):
    engine = replace(cast.engine(drafter, TREES[tree], temperature=temperature), traces=True)
    answers = engine.generate(REQUESTS)
    plain = cast.target.engine(temperature=temperature).generate(REQUESTS)
    assert [each.tokens for each in answers] == [each.tokens for each in plain]
    rounds = [each for answer in answers for each in answer.rounds]
    assert sum(each.accepted for each in rounds) > 5
    for each in rounds:
        assert len(each.sources) == each.accepted
        assert set(each.sources) <= set(drafter.split("+"))
        edges = list(zip(each.tree.parents, each.tree.tokens, strict=True))[1:]
        assert len(set(edges)) == len(edges)


@pytest.mark.parametrize("drafter", DRAFTERS_WITH_STATE)
@settings(max_examples=10)
@given(counts=st.lists(st.tuples(st.integers(1, 4), st.integers(1, 4)), min_size=1, max_size=5))
def test_a_drafter_that_rested_guesses_as_if_it_had_not(cast, drafter, counts):
    own = cast.engine(drafter, TREES["chain"]).speculation.drafters[drafter]
    steady, rested = own.start(2, 40), LazyDrafting(own.start(2, 40), slack=5)
    for pair in counts:
        tokens, features = (
            torch.randint(4, (2, max(pair) + 1)),
            torch.randn(2, max(pair), 32 * (1 + len(own.taps))),
        )
        news = Committed(
            counts=pair, tokens=tokens[:, :-1], next_tokens=tokens[:, 1:], features=features
        )
        steady.advance(news)
        rested.advance(news)
    torch.testing.assert_close(vars(rested.guess()), vars(steady.guess()), atol=1e-4, rtol=0)


@pytest.mark.parametrize("drafter", DRAFTERS_WITH_STATE)
@settings(max_examples=12)
@given(steps=st.lists(st.sampled_from(["round", "join", "leave", "guess"]), max_size=12))
def test_a_drafter_that_rested_while_rows_came_and_went_guesses_the_same(cast, drafter, steps):
    own = cast.engine(drafter, TREES["chain"]).speculation.drafters[drafter]

    def both_read(pair, counts):
        tokens = torch.randint(4, (len(counts), max(counts) + 1))
        features = torch.randn(len(counts), max(counts), 32 * (1 + len(own.taps)))
        for each in pair:
            news = {"tokens": tokens[:, :-1], "next_tokens": tokens[:, 1:], "features": features}
            each.advance(Committed(counts=counts, **news))
        return pair

    def started(counts):
        lazy = LazyDrafting(own.start(len(counts), 60), 5, own.start, 60)
        return both_read((own.start(len(counts), 60), lazy), counts)

    pair, rows = started([3, 6]), 2
    for step in [*["guess"] * (len(steps) % 2), "join", "round", "leave", *steps, "guess"]:
        if step == "round":
            both_read(pair, [1 + row % 3 for row in range(rows)])
        elif step == "join":
            rows += 1
            for each, other in zip(pair, started([rows + 2]), strict=True):
                each.join(other)
        elif step == "leave" and rows > 1:
            rows -= 1
            for each in pair:
                each.keep_rows([rows, *range(1, rows)])  # The last row takes the first's place.
        elif step == "guess":
            torch.testing.assert_close(*(vars(each.guess()) for each in pair), atol=1e-4, rtol=0)


def test_the_default_merges_lookup_and_logs_which_drafter_earned_each_token(questions, capsys):
    assert (
        eagle("eval", *TOY_FLAGS, *questions, "--max-new-tokens", 80, "--answer-file", "a.jsonl")
        == 0
    )
    assert "by the drafter that earned them" in capsys.readouterr().out
    options = support.read_lines("a.jsonl")[0]["run"]["options"]
    assert (options["drafter"], options["tree"]["kind"]) == ("eagle+lookup", "auto")
    rounds, earned = tables.rounds("a.jsonl"), stats("a.jsonl")["accepted_by_source"]
    assert earned == Counter(source for each in rounds.sources for source in each)
    assert (set(earned), sum(earned.values())) == ({"eagle", "lookup"}, rounds.accepted.sum())


def test_a_tree_that_was_asked_for_gets_the_head_alone(toy):
    assert list(support.toy_engine(toy, "chain").speculation.drafters) == ["eagle"]


@pytest.mark.parametrize(
    ("drafter", "sampling", "cause"),
    [
        ("eagle+medusa", {}, "has two heads"),
        ("lookup+lookup", {}, "names a drafter twice"),
        (
            "eagle+lookup",
            {"accept": "rejection", "temperature": 1.0},
            "merged drafters have several",
        ),
    ],
)
def test_drafters_that_cannot_share_a_tree_are_refused(cast, drafter, sampling, cause):
    with pytest.raises(EagleError, match=cause):
        cast.engine(drafter, **sampling)
