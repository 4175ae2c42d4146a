"""Replayed rounds, with tests/engine/recording.py in the place of CUDA."""

import gc
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from eagle.core.static_shapes import bucket
from eagle.engine.conversations import run_conversations
from eagle.engine.graphs import Graphs
from eagle.engine.pool import PoolLimits
from tests import support
from tests.engine.recording import Recorder
from tests.support import TOY, counts, make_request

REQUESTS = [
    make_request(list(range(length)), limit, seed)
    for seed, (length, limit) in enumerate([(3, 24), (9, 5), (1, 14), (6, 9), (4, 3)])
]
SAMPLED = {"temperature": 0.8, "top_p": 0.9, "sample_top_k": 30, "suppress_token_ids": (4,)}


@pytest.fixture
def recorder(monkeypatch):
    monkeypatch.setattr("eagle.engine.graphs._SHORTEST_SPAN", 24)
    return Recorder(monkeypatch)


@pytest.fixture
def models(recorder):
    loaded = support.load_models(TOY / "target", kernels="plain")
    loaded.graphs = Graphs(recorder)
    return loaded


def assert_replays_as_eager(engine, requests=REQUESTS):
    replayed, eager = (each.generate(requests) for each in (engine, replace(engine, graphs=None)))
    assert engine.graphs.fault is None
    assert list(map(counts, replayed)) == list(map(counts, eager))


@pytest.mark.parametrize(
    ("head", "tree", "sampling"),
    [
        ("eagle1", "plain", {}),
        ("eagle1", "static", {}),
        ("eagle3", "dynamic", {}),
        ("eagle1", "dynamic", SAMPLED),
        ("eagle3", "pruned", {}),
        ("eagle1", "chain", {"temperature": 1.0, "accept": "rejection"}),
        ("eagle1", "chain", {"temperature": 1.0, "accept": "typical"}),
        ("eagle1", {"drafter": "eagle+lookup", "nodes": 6}, {}),
    ],
)
def test_replays_give_the_eager_rounds_across_buckets(models, recorder, head, tree, sampling):
    assert_replays_as_eager(support.make_engine(models, TOY / head, tree, **sampling))
    assert recorder.replays > recorder.captures > 3


@pytest.mark.parametrize("kind", ["medusa", "mlp"])
def test_heads_without_a_cache_are_replayed(models, kind):
    support.random_steps("head", models.target.shape, kind)
    engine = support.make_engine(models, "head", "dynamic")
    assert engine.speculation.capturable
    assert_replays_as_eager(engine, REQUESTS[:2])


@pytest.mark.parametrize("kind", ["dflash", "dflash2", "dspark", "domino", "peagle"])
def test_block_heads_are_replayed_in_a_batch_that_is_padded(models, kind):
    assert bucket(len(REQUESTS)) > len(REQUESTS)
    save_random = support.random_head if kind == "peagle" else support.random_block
    save_random("head", models.target.shape, kind=kind)
    assert_replays_as_eager(support.make_engine(models, "head", "dynamic"))


def test_a_later_batch_captures_nothing_and_reads_once_a_round(models, recorder):
    engine = support.toy_engine(models, "dynamic")
    first = support.run(engine, [9, 88, 8], 30)
    captures, stream = recorder.captures, engine.stream([first.request])
    (again,), reads = next(stream), recorder.reads
    assert len(list(stream)) == recorder.reads - reads
    assert (counts(again), recorder.captures) == (counts(first), captures)


def test_buffers_and_the_cache_stay_at_their_addresses(models):
    engine = support.toy_engine(models)
    seen, run = set(), engine.graphs.run

    def watched(owner, key, function, inputs, stopwatch, cache=None, *more, **named):
        outputs = run(owner, key, function, inputs, stopwatch, cache, *more, **named)
        addresses = [t.data_ptr() for t in outputs if t is not None]
        seen.add((key[0], cache and cache.tensors[0].data_ptr(), *addresses))
        return outputs

    engine.graphs.run = watched
    for prompt in ([9, 88, 8], [5]):
        support.run(engine, prompt, 40)
    assert len(seen) == 2


def test_refilled_rows_and_remembered_turns_are_replayed(models):
    def answers(engine):
        found = []

        def script(request):
            first = yield request
            second = yield make_request([*request.prompt, *first.tokens, 7], 4)
            found.append((counts(first), counts(second)))

        list(run_conversations(engine, map(script, REQUESTS), 3))
        return found

    engine = support.toy_engine(models, "chain")
    assert answers(engine) == answers(replace(engine, graphs=None))
    assert engine.graphs.fault is None


def test_two_engines_take_turns_in_one_cache_storage(models, toy):
    engine = support.toy_engine(models, "chain")
    streams = [replace(engine).stream([make_request([token], 14)]) for token in (9, 40)]
    answers = [next(stream)[0] for stream in streams]
    while [stream for stream in streams if next(stream, None)]:
        pass
    wanted = [support.run(support.toy_engine(toy, "chain"), [token], 14) for token in (9, 40)]
    assert list(map(counts, answers)) == list(map(counts, wanted))


def test_the_automatic_tree_picks_among_fixed_sizes_for_the_head_alone(models, toy):
    engine = support.toy_engine(models, "auto")
    assert list(engine.speculation.drafters) == ["eagle"]
    answer = support.run(engine, [9, 88, 8], 80)
    assert answer.tokens == support.run(support.toy_engine(toy), [9, 88, 8], 80).tokens
    assert {each.nodes for each in answer.rounds} >= {0, 3, 63}
    assert engine.graphs.fault is None


def test_an_overflow_does_not_reach_later_requests(models, toy):
    engine = support.toy_engine(models, "chain")
    wanted = counts(support.run(engine, [9, 88, 8], 12))
    engine.pool.clear()  # An engine does this after the error that an overflow raises.
    for functions in models.graphs._models.values():
        for store in filter(None, (each.store for each in functions.values())):
            for tensor in store.tensors.values():
                tensor.fill_(torch.nan)
    assert counts(support.run(engine, [9, 88, 8], 12)) == wanted


def test_graphs_are_captured_again_when_the_store_has_moved(models, monkeypatch):
    monkeypatch.setattr("eagle.core.pages.PageStore.__init__.__defaults__", (1,))
    engine = replace(support.toy_engine(models, "chain"), limits=PoolLimits())
    assert_replays_as_eager(engine, [make_request([9, 88, 8], 140)])
    assert models.decoder.new_cache(1).store.version > 2


def test_captures_are_in_no_timing(models, recorder):
    engine = replace(support.toy_engine(models, "chain"), clock=lambda: recorder.captures)
    assert support.run(engine, [9, 88, 8], 12).wall_time == 0 < recorder.captures


def test_graphs_do_not_keep_a_head_alive(models):
    support.run(support.toy_engine(models, "chain"), [9], 8)
    gc.collect()
    assert not models.drafter_loaders


@pytest.mark.parametrize(
    ("planted", "cause"),
    [
        (lambda logits: logits.max().item(), "_local_scalar_dense"),
        (lambda logits: logits.tolist(), "tolist"),
        (lambda logits: logits[logits > 0], "index"),
        (lambda logits: logits.new_tensor([1, 2]), "lift_fresh"),
        (lambda logits: logits.add_(torch.rand_like(logits)[..., :1]), "a replay differs"),
    ],
)
def test_a_segment_that_cannot_be_replayed_steps_down(
    models, toy, monkeypatch, caplog, planted, cause
):
    logits = models.decoder.logits

    def faulty(features):
        planted(result := logits(features))
        return result

    monkeypatch.setattr(models.decoder, "logits", faulty)
    answer = support.run(support.toy_engine(models, "chain"), [9, 88, 8], 30)
    assert answer.tokens == support.run(support.toy_engine(toy), [9, 88, 8], 30).tokens
    assert cause in models.graphs.fault
    assert caplog.text.count("without graphs") == 1


@given(st.integers(1, 10**6))
def test_a_bucket_holds_its_size_and_wastes_under_half(size):
    assert size <= bucket(size) == bucket(bucket(size)) < 1.5 * size
