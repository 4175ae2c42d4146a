"""A GPU launches the next round before the last one is read. That changes no token and no round."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from eagle.core.records import Request
from eagle.engine.batch import Batch
from eagle.engine.graphs import Graphs
from eagle.engine.pool import PoolLimits
from eagle.options import SamplingParams
from eagle.tree import DynamicTree
from tests import support
from tests.engine.recording import Recorder
from tests.support import TOY, make_request

TREES = ["plain", "chain", {"levels": 3, "nodes": 7, "width": 2}]
SAMPLING = st.builds(
    SamplingParams,
    max_new_tokens=st.integers(1, 45),
    temperature=st.sampled_from([0, 0, 0.2, 0.9]),
    top_p=st.sampled_from([1, 1, 0.8]),
    sample_top_k=st.sampled_from([0, 0, 5, 500]),
    min_p=st.sampled_from([0, 0, 0, 0.1]),
    seed=st.integers(0, 9),
    stop=st.sampled_from([(), ("t8",), ("5 t",)]),
    stop_token_ids=st.lists(st.integers(0, 95), max_size=4),
    repetition_penalty=st.sampled_from([1] * 7 + [1.3]),
)
# Each request has its prompt, its sampling, the steps before the next, and the round of its abort.
PLANS = st.tuples(
    st.sampled_from([[9, 88, 8], [9, 88, 8, 3], [5], list(range(30))]),
    SAMPLING,
    st.integers(0, 5),
    st.sampled_from([None, None, 1, 4]),
)


@pytest.fixture
def models(monkeypatch):
    loaded = support.load_models(TOY / "target", kernels="plain")
    loaded.graphs = Graphs(Recorder(monkeypatch))
    return loaded


@pytest.fixture
def launched_ahead(monkeypatch):
    found, run = [], Batch.launch
    monkeypatch.setattr(
        Batch, "launch", lambda own, ahead: found.append(bool(ahead)) or run(own, ahead)
    )
    return found


def play(engine, plans):
    answers = {}

    def step():
        engine.step()
        for answer, last in answers.items():
            if len(answer.rounds) == last:
                engine.abort(answer.request_id)

    for number, (prompt, sampling, steps, last) in enumerate(plans):
        request = Request(
            prompt, sampling, trace=number % 2 == 1, logprobs=2 if number == 2 else None
        )
        answers[engine.submit(request)] = last
        for _ in range(steps):
            step()
    while engine.has_unfinished_requests:
        step()
    return list(answers)


def logged(answer):
    rounds = [replace(each, draft_time=0, verify_time=0, round_time=0) for each in answer.rounds]
    trees = [each.tree and (each.tree.tokens, each.tree.parents, each.tree.path) for each in rounds]
    likeliest = [list(each.likeliest) for each in answer.token_scores]
    return (
        answer.tokens,
        answer.stop_reason,
        [replace(r, tree=None) for r in rounds],
        trees,
        likeliest,
    )


@pytest.mark.parametrize("tree", TREES, ids=["plain", "chain", "dynamic"])
def test_stops_aborts_and_joins_leave_the_eager_tokens_and_rounds(
    models, toy, launched_ahead, tree
):
    models.graphs.run = lambda model, key, function, inputs, *_: function(*inputs)  # For speed.

    @settings(max_examples=14)
    @given(
        st.lists(PLANS, min_size=1, max_size=5),
        st.sampled_from([None, 2]),
        st.sampled_from([None, 128]),
    )
    def check(plans, rows, tokens):
        own = {"max_rows": rows, "limits": PoolLimits(tokens), "scores": True}
        ahead, eager = (
            play(
                replace(support.make_method(each, TOY / "eagle1", tree).new_engine(), **own), plans
            )
            for each in (models, toy)
        )
        assert list(map(logged, ahead)) == list(map(logged, eager))
        sums = [[each.log_probability for each in answers] for answers in (ahead, eager)]
        assert sums[0] == pytest.approx(sums[1], abs=1e-3)

    check()
    assert sum(launched_ahead) > 40


@pytest.mark.parametrize("kind", ["eagle3", "dflash", "dflash2", "dspark", "mtp"])
def test_each_head_is_replayed_and_runs_ahead_with_mixed_sampling(
    models, toy, launched_ahead, kind
):
    if kind == "mtp":
        support.random_head("head", toy.target.shape, kind=kind)
    elif kind != "eagle3":
        support.random_block("head", toy.target.shape, kind)
    head = TOY / kind if kind == "eagle3" else "head"
    plans = [
        ([9, 88, 8], SamplingParams(16), 2, None),
        ([5], SamplingParams(14, 0.7, 0.9, 20, seed=0), 0, None),
    ]
    methods = [support.make_method(each, head, TREES[2]) for each in (models, toy)]
    ahead, eager = (play(each.new_engine(), plans) for each in methods)
    assert list(map(logged, ahead)) == list(map(logged, eager))
    assert models.graphs.fault is None
    assert any(launched_ahead)
    assert {key[0][0] for own in models.graphs._models.values() for key in own} >= {
        "grow",
        "accept",
    }


def test_a_hundred_temperatures_make_no_more_graphs_than_one(models):
    engine, recorder = (
        support.make_method(models, TOY / "eagle1", "chain").new_engine(),
        models.graphs._capture,
    )
    requests = [
        Request([9], SamplingParams(2 + (n == 0), 0.5 + n / 99, 0.9 - n / 999, 3 + n))
        for n in range(100)
    ]
    engine.generate(
        [replace(requests[0], sampling=replace(requests[0].sampling, max_new_tokens=9))]
    )
    engine.generate(requests[1:2]), engine.generate(requests[:1])
    captures = recorder.captures
    for request in requests:
        engine.generate([request])
    assert recorder.captures == captures


def test_a_policy_that_learns_sees_each_round_before_it_plans_the_next(models, launched_ahead):
    class Learning(DynamicTree):
        def observe(self, result, seconds):
            seen.append(len(launched_ahead))

    seen, engine = [], support.toy_engine(models, "chain")
    engine = replace(engine, speculation=replace(engine.speculation, policy=Learning(2, 3, 2)))
    engine.generate([make_request([9, 88, 8], 30)])
    assert seen == list(range(1, len(seen) + 1))


def test_a_failure_loses_no_token_of_a_round_that_was_launched_ahead(models, toy, monkeypatch):
    engine, requests = support.toy_engine(models, "chain"), [make_request([n], 30) for n in (5, 9)]
    run, calls = Batch.launch, iter(range(99))

    def failing(batch, ahead):
        if next(calls) == 3:
            raise torch.OutOfMemoryError("out of memory")
        return run(batch, ahead)

    wanted = list(map(support.counts, support.toy_engine(toy, "chain").generate(requests)))
    monkeypatch.setattr(Batch, "launch", failing)
    assert list(map(support.counts, engine.generate(requests))) == wanted


class RecorderThatRunsOutOfMemory(Recorder):
    def __call__(self, function):
        if self.captures == 4:  # The fifth capture is for a longer context, in mid-answer.
            raise RuntimeError("CUDA out of memory")
        return super().__call__(function)


def test_a_row_may_stop_in_the_round_in_which_a_capture_fails(monkeypatch):
    def decode(graphs, stop_token_ids):
        models = support.load_models(TOY / "target", kernels="plain")
        models.graphs = graphs
        engine = support.make_method(models, TOY / "eagle1", TREES[2]).new_engine()
        sampling = SamplingParams(max_new_tokens=30, temperature=0.9, seed=1)
        prompts = [[(7 * index + length) % 90 for index in range(length)] for length in (238, 240)]
        stopping = Request(prompts[0], replace(sampling, stop_token_ids=stop_token_ids))
        answers = engine.generate([stopping, Request(prompts[1], sampling)])
        return [answer.tokens for answer in answers]

    faults = []
    for stop_token in set(decode(None, ())[0][1:12]):
        with monkeypatch.context() as patch:
            graphs = Graphs(RecorderThatRunsOutOfMemory(patch))
            assert decode(graphs, (stop_token,)) == decode(None, (stop_token,))
        faults.append(graphs.fault)
    assert "CUDA out of memory" in faults
