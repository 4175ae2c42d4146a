"""Replayed rounds equal live ones, for every drafter, tree and schedule."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eagle.evaluation.answers.schema import Rounds, Turn
from eagle.evaluation.replay.features import Features
from eagle.evaluation.replay.recording import Recording
from eagle.evaluation.replay.rounds import replay_turns
from eagle.evaluation.tuning.ranks import true_ranks
from eagle.evaluation.tuning.search import best_tree, fastest_tree, round_starts
from tests import support
from tests.support import TOY

TREES = [support.TREES[name] for name in ("chain", "static", "dynamic", "pruned")]
TREES += [{"tree": "best", "nodes": 4}, {"tree": "entropy_tree:EntropyTree"}]
TREES += [{"schedule": name, "levels": 5} for name in support.SCHEDULES[1:]]
TREES += [{"schedule": "patience_schedule:PatienceSchedule", "tree": "static"}]
PROMPTS = [[1], [2, 0, 3, 3, 1], [0, 1]]
# `self` runs the target, so a replay refuses it.
EXACT_DRAFTERS = [
    name for name in (*support.DRAFTERS, "eagle+model") if name not in ("lookup", "self")
]


def recording(answer):
    lengths = [each.accept_length for each in answer.rounds]
    rounds = Rounds(**dict.fromkeys(("accepted", "offered", "nodes"), lengths))
    turn = Turn(token_ids=answer.tokens, accept_lengths=lengths, rounds=rounds)
    return Recording(answer.request, turn.model_copy(update={"stop_reason": answer.stop_reason}))


def features_of(method, answers):
    return Features(method.models, list(map(recording, answers)), [1, *method.speculation.taps])


def logged(answer):
    untimed = {"draft_time": 0, "verify_time": 0, "round_time": 0, "passed": 0}
    rounds = [replace(r, **untimed, threshold=round(r.threshold or 0, 3)) for r in answer.rounds]
    return answer.tokens, answer.stop_reason, rounds


def live(method):
    requests = [
        method.request(prompt, seed=n, max_new_tokens=12 + n, stop_token_ids=(3,) * (n == 2))
        for n, prompt in enumerate(PROMPTS)
    ]
    return method.new_engine(max_rows=1).generate(requests)


@pytest.mark.parametrize(
    ("drafter", "temperature"),
    [
        # A sampled replay must also repeat the noise, so that is the case which every drafter runs.
        *[(drafter, 1) for drafter in EXACT_DRAFTERS],
        ("eagle", 0),
        *[
            pytest.param(name, 0, marks=pytest.mark.slow)
            for name in EXACT_DRAFTERS
            if name != "eagle"
        ],
    ],
)
def test_replayed_rounds_equal_live_ones(cast, drafter, temperature):
    accepted = 0
    for tree in TREES:
        method = cast.method(drafter, tree, temperature=temperature)
        answers = live(method)
        replayed = replay_turns(method, features_of(method, answers))
        assert list(map(logged, replayed.generations)) == list(map(logged, answers)), tree
        assert not replayed.approximate
        accepted += sum(each.accepted for answer in answers for each in answer.rounds)
    assert accepted


@pytest.mark.parametrize(
    ("drafter", "approximate"), [("lookup", True), ("eagle+lookup", True), ("bigram", False)]
)
def test_only_a_drafter_that_reads_logits_is_approximate(cast, drafter, approximate):
    method = cast.method(drafter, TREES[0])
    answers = live(method)
    replayed = replay_turns(method, features_of(method, answers))
    assert replayed.approximate == approximate
    assert [each.tokens for each in replayed.generations] == [each.tokens for each in answers]


@pytest.mark.parametrize("name", ["expected.jsonl", "expected-dflash.jsonl"])
def test_replayed_rounds_equal_upstreams(toy, name):
    plain = support.make_engine(toy, None)
    for case in support.read_lines(TOY / name):
        sizes = {key: case[key] for key in ("total_token", "depth", "top_k") if key in case}
        tree = sizes or {"tree": "chain", "levels": case["levels"]}
        method = support.make_method(toy, TOY / case.get("head", "dflash"), tree)
        answer = support.run(plain, case["prompt"], 80)
        (replayed,) = replay_turns(method, features_of(method, [answer])).generations
        accepted = [each.accepted for each in replayed.rounds]
        assert accepted[: len(case["accepted"])] == case["accepted"]


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("drafter", ["eagle", "model", "dspark"])
def test_the_ranks_give_any_static_trees_rounds(cast, drafter, temperature):
    paths = [(0,), (1,), (2,), (0, 0), (0, 1), (1, 0), (0, 0, 0), (1, 0, 0)]
    tree = {"tree_choices": str(list(map(list, paths)))}
    method = cast.method(drafter, tree, temperature=temperature)
    answers = live(method)
    ranks = true_ranks(method, features_of(method, answers), levels=3, width=3)
    assert [len(list(round_starts([each], paths))) for each in ranks] == [
        len(answer.rounds) for answer in answers
    ]


RANKS = st.lists(st.lists(st.integers(0, 3), max_size=4).map(tuple), min_size=1, max_size=30)


@settings(max_examples=30)
@given(st.lists(RANKS, min_size=1, max_size=3), st.integers(1, 40))
def test_a_tuned_tree_has_its_size_and_no_gaps(answers, nodes):
    tree = best_tree(answers, nodes, levels=3, width=4)
    assert len({*tree}) == nodes
    for *parent, rank in tree:
        assert not parent or tuple(parent) in tree
        assert not rank or (*parent, rank - 1) in tree
        assert len(parent) < 3
        assert rank < 4


def test_the_search_follows_the_ranks_and_the_costs():
    deep, wide = [[(0, 0, 0)] * 200], [[(0,), (1,), (2,)] * 70]
    assert best_tree(deep, 3, 4, 4) == [(0,), (0, 0), (0, 0, 0)]
    assert best_tree(wide, 3, 4, 4) == [(0,), (1,), (2,)]
    assert len(fastest_tree(deep, lambda nodes, levels: 1 + nodes / 10, 20, 4, 4)) == 3
    assert fastest_tree(deep, lambda nodes, levels: 4**levels + nodes, 20, 4, 4) == [(0,)]
