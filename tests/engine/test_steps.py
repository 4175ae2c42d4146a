"""Requests share a batch, join it and are aborted, and each gets the tokens that it gets alone."""

import pytest
from bigram_drafter import BigramDrafter, Bigrams
from hypothesis import given, settings
from hypothesis import strategies as st

from eagle import EagleError, SamplingParams
from eagle.builder.method import Method
from eagle.engine.graphs import Graphs
from eagle.engine.verifier import Verifier
from eagle.options import DraftOptions, SamplingOptions
from tests import support
from tests.engine.recording import Recorder
from tests.support import TOY, TREES, counts

SAMPLINGS = st.builds(
    SamplingParams,
    max_new_tokens=st.integers(0, 24),
    temperature=st.sampled_from([0.0, 0.5, 1.0]),
    top_p=st.sampled_from([1.0, 0.8]),
    sample_top_k=st.sampled_from([0, 5]),
    seed=st.integers(0, 9),
    stop=st.sampled_from([(), ("t1",), ("t4", "t7")]),
    stop_token_ids=st.lists(st.integers(0, 95), max_size=4),
    suppress_token_ids=st.lists(st.integers(0, 95), max_size=2),
    context_length=st.sampled_from([None, 50]),
)
# Each has a prompt, its sampling, the step at which it comes, and the steps until it is aborted.
ARRIVALS = st.lists(
    st.tuples(
        st.lists(st.integers(0, 95), min_size=1, max_size=45),
        SAMPLINGS,
        st.integers(0, 6),
        st.none() | st.integers(0, 6),
    ),
    min_size=2,
    max_size=5,
)


def new_engine(models, tree="dynamic", accept="exact", head="eagle3", **settings):
    draft = DraftOptions(**{"ea_model_path": head and str(TOY / head), **TREES[tree]})
    return Method(models, draft, SamplingOptions(accept=accept)).new_engine(**settings)


def play(engine, arrivals):
    """Return each request's answer."""
    ids, answers, step = {}, {}, 0
    while step <= 12 or engine.has_unfinished_requests:
        for number, (prompt, sampling, comes, lasts) in enumerate(arrivals):
            if step == comes:
                ids[number] = engine.add_request(prompt, sampling)
            if lasts is not None and step == comes + lasts and (cut := engine.abort(ids[number])):
                answers[cut.request_id] = cut
        for answer in engine.step():
            assert answer.request_id not in answers
            if answer.stop_reason:
                answers[answer.request_id] = answer
        step += 1
    return [answers[ids[number]] for number in range(len(arrivals))]


def assert_as_if_alone(engine, plain, arrivals):
    for answer, (prompt, sampling, _, lasts) in zip(play(engine, arrivals), arrivals, strict=True):
        (alone,) = play(plain or engine, [(prompt, sampling, 0, None)])
        if answer.stop_reason == "abort":
            assert lasts is not None
            assert answer.tokens == alone.tokens[: len(answer.tokens)]
        else:
            assert (answer.tokens, answer.stop_reason) == (alone.tokens, alone.stop_reason)
            assert plain or counts(answer) == counts(alone)


@pytest.mark.parametrize("tree", TREES)
@settings(max_examples=12)
@given(arrivals=ARRIVALS, rows=st.sampled_from([None, 2]))
def test_each_request_gets_plain_decodings_tokens(toy, tree, arrivals, rows):
    assert_as_if_alone(new_engine(toy, tree, max_rows=rows), new_engine(toy, "plain"), arrivals)


@pytest.mark.parametrize("accept", support.RULES)
@settings(max_examples=12)
@given(arrivals=ARRIVALS)
def test_each_request_gets_its_own_rounds_under_every_rule(toy, accept, arrivals):
    assert_as_if_alone(new_engine(toy, "static", accept), None, arrivals)


@settings(max_examples=6)
@given(arrivals=ARRIVALS)
def test_requests_join_and_leave_a_replayed_batch(toy, arrivals):
    with pytest.MonkeyPatch.context() as monkeypatch:
        models = support.load_models(TOY / "target", kernels="plain")
        models.graphs = Graphs(Recorder(monkeypatch))
        assert_as_if_alone(new_engine(models, "chain"), new_engine(toy, "plain"), arrivals)
        assert models.graphs.fault is None


@settings(max_examples=6)
@given(arrivals=ARRIVALS)
def test_requests_wait_for_a_drafter_that_cannot_join(toy, arrivals):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(BigramDrafter, "joins", False)
        monkeypatch.delattr(Bigrams, "join")
        draft = DraftOptions(support.BIGRAM, tree="chain")
        engine = Method(toy, draft, SamplingOptions()).new_engine()
        assert not engine.can_join
        assert_as_if_alone(engine, None, arrivals)


def test_a_request_joins_at_the_next_step_and_shares_the_rounds_after_it(toy):
    engine = new_engine(toy)
    first = engine.add_request([9, 88, 8], SamplingParams(60))
    engine.step(), engine.step()
    second = engine.add_request([5], SamplingParams(60, temperature=1.0))
    steps = [[answer.request_id for answer in engine.step()] for _ in range(2)]
    assert steps == [[second], [first, second]]
    assert engine.abort(first).stop_reason == "abort"
    assert engine.abort(first) is None
    assert [answer.request_id for answer in engine.step()] == [second]
    engine.abort(second)
    assert (engine.has_unfinished_requests, engine.step()) == (False, [])


@pytest.mark.parametrize(
    ("prompt", "sampling", "cause"),
    [
        ([], {}, "is empty"),
        ([96], {}, "vocabulary of 96"),
        ([1] * 9, {"context_length": 9}, "no room"),
        ([1], {"stop_token_ids": [99]}, "token id 99"),
    ],
)
def test_a_bad_request_is_refused_and_the_batch_goes_on(toy, prompt, sampling, cause):
    engine = new_engine(toy)
    engine.add_request([9, 88, 8], SamplingParams(20))
    (answer,) = engine.step()
    with pytest.raises(EagleError, match=cause):
        engine.add_request(prompt, SamplingParams(**sampling))
    while engine.has_unfinished_requests:
        engine.step()
    assert answer.tokens == support.run(support.toy_engine(toy), [9, 88, 8], 20).tokens


def test_an_engine_works_again_after_a_step_has_failed(toy, monkeypatch):
    engine = new_engine(toy)
    engine.add_request([9, 88, 8], SamplingParams(20))
    (answer,) = engine.step()
    with monkeypatch.context() as patch:
        patch.setattr(Verifier, "verify", lambda *arguments: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            engine.step()
    assert (answer.stop_reason, engine.has_unfinished_requests) == ("abort", False)
    assert support.run(engine, [5], 9).tokens == support.run(support.toy_engine(toy), [5], 9).tokens
