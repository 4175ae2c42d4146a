"""The scheduler and its pool: each request gets what it gets alone, in whatever company."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from eagle import EagleError, SamplingParams
from eagle.core.pages import PAGE, SavedRow
from eagle.core.records import Request
from eagle.engine.batch import Batch
from eagle.engine.graphs import Graphs
from eagle.engine.pool import PoolLimits
from eagle.engine.prefixes import Prefixes
from eagle.engine.proposer import Proposer
from eagle.engine.scheduler import Scheduler
from eagle.models.tuned_decoder import TunedDecoder
from eagle.nn.cache import KVCache
from eagle.utils.sequences import common_prefix_length
from tests import support
from tests.engine.recording import Recorder
from tests.support import TOY, counts

TEXT = [n * 37 % 96 for n in range(150)]
IDS = st.lists(st.integers(0, 95), max_size=20)
REQUESTS = st.builds(
    Request,
    prompt=st.builds(lambda n, own: TEXT[:n] + own, st.sampled_from([1, 31, 32, 70, 140]), IDS),
    sampling=st.builds(
        SamplingParams,
        max_new_tokens=st.sampled_from([0, 1, 9, 45, 70]),
        temperature=st.sampled_from([0.0, 1.0]),
        seed=st.integers(0, 3),
        repetition_penalty=st.sampled_from([1.0, 1.3]),
        no_repeat_ngram_size=st.sampled_from([0, 3]),
    ),
    speculates=st.sampled_from([True, True, False]),
    logprobs=st.just(2),
    scores_prompt=st.sampled_from([False] * 5 + [True]),
    ignore_eos=st.just(True),
)
# Each has a request, the step at which it comes, and the steps until it is aborted.
ARRIVALS = st.lists(
    st.tuples(REQUESTS, st.integers(0, 12), st.sampled_from([None, None, None, 0, 2, 9])),
    min_size=3,
    max_size=6,
)
SETTINGS = st.fixed_dictionaries(
    {
        "limits": st.sampled_from([None, 256, 352]).map(PoolLimits),
        "prefill_chunk": st.sampled_from([None, 7, 48]),
        "max_rows": st.sampled_from([None, 3]),
    }
)


def new_engine(models, tree="dynamic", head="eagle3", **settings):
    engine = support.make_method(models, head and TOY / head, tree).new_engine()
    return replace(engine, retries=(), **settings)


def play(engine, arrivals):
    answers, ended, step = {}, [], 0
    while step <= 21 or engine.has_unfinished_requests:
        for number, (request, comes, lasts) in enumerate(arrivals):
            if step == comes:
                answers[number] = engine.submit(request)
            if lasts is not None and step == comes + lasts:
                ended += filter(None, [engine.abort(answers[number].request_id)])
        ended += [each for each in engine.step() if each.stop_reason]
        if len(engine.scheduler.started) > 1 and engine.limits.tokens:
            assert engine.pool.tokens_held <= engine.limits.tokens
        step += 1
    assert sorted(each.request_id for each in ended) == list(range(len(arrivals)))
    engine.pool.clear()
    assert engine.pool.tokens_held == 0
    return [answers[number] for number in range(len(arrivals))]


def assert_as_if_alone(engine, plain, arrivals, *, same_bits=True, same_rounds=False):
    for answer, (request, _, _) in zip(play(engine, arrivals), arrivals, strict=True):
        (alone,) = replace(engine if same_rounds else plain).generate([request])
        kept = len(answer.tokens) if answer.stop_reason == "abort" else None
        assert answer.tokens == alone.tokens[:kept]
        if same_bits:
            assert answer.token_scores == alone.token_scores[:kept]
            assert answer.prompt_scores == alone.prompt_scores or kept == 0
        if same_rounds and kept is None:
            assert counts(answer) == counts(alone)


@pytest.mark.parametrize("tree", ["plain", "dynamic", "auto"])
@settings(max_examples=20)
@given(arrivals=ARRIVALS, chosen=SETTINGS)
def test_each_request_gets_the_tokens_and_the_bits_that_it_gets_alone(toy, tree, arrivals, chosen):
    assert_as_if_alone(new_engine(toy, tree, **chosen), new_engine(toy, "plain"), arrivals)


@settings(max_examples=8)
@given(arrivals=ARRIVALS, chosen=SETTINGS)
def test_a_shared_or_interrupted_head_drafts_the_same_rounds(toy, arrivals, chosen):
    assert_as_if_alone(new_engine(toy, "static", **chosen), None, arrivals, same_rounds=True)


@pytest.mark.parametrize("way", ["graphs", "transformers", "cannot join"])
@settings(max_examples=4)
@given(arrivals=ARRIVALS, chosen=SETTINGS)
def test_other_decoders_and_drafters_share_the_pool_too(toy, way, arrivals, chosen):
    options = {"graphs": {"kernels": "plain"}, "transformers": {"backend": "transformers"}}
    models = support.load_models(TOY / "target", **options.get(way, {}))
    with pytest.MonkeyPatch.context() as patch:
        if way == "graphs":
            models.graphs = Graphs(Recorder(patch))
        engine = new_engine(models, "chain")
        engine.speculation.drafters["eagle"].joins = way != "cannot join"
        plain = new_engine(toy, "plain")
        assert_as_if_alone(replace(engine, **chosen), plain, arrivals, same_bits=False)
    assert not (models.graphs and models.graphs.fault)


def long_request(first, tokens=100, **fields):
    return Request([first, *TEXT[:40]], SamplingParams(tokens), ignore_eos=True, **fields)


def test_a_full_pool_makes_requests_wait_and_interrupts_the_youngest(toy, monkeypatch):
    interrupt, interrupted = Scheduler.preempt, []
    monkeypatch.setattr(
        Scheduler, "preempt", lambda self, own: (interrupted.extend(own), interrupt(self, own))
    )
    engine, requests = new_engine(toy, limits=PoolLimits(224)), list(map(long_request, range(3)))
    stream = engine.stream(requests)
    answers = next(stream)
    assert [len(each.tokens) for each in answers] == [1, 1, 0]
    list(stream)
    assert interrupted[0] is answers[1]
    assert list(map(counts, answers)) == list(map(counts, new_engine(toy).generate(requests)))


def test_a_pool_of_a_given_size_bounds_a_request(toy):
    engine = new_engine(support.load_models(TOY / "target", cache_tokens=64))
    (answer,) = engine.generate([long_request(0)])
    assert (answer.length, answer.stop_reason) == (64, "context_limit")
    with pytest.raises(EagleError, match="raise --cache-tokens"):
        engine.add_request(TEXT[:64])


def test_memory_follows_the_tokens_and_not_their_limit():
    models = support.load_models(TOY / "target")
    engine = new_engine(models)
    for first in range(5):
        engine.add_request([first, 5, 6], SamplingParams(250))
    engine.step(), engine.step()
    assert models.decoder.new_cache(0).store.pages_in_use == 5 == engine.pool.tokens_held / PAGE


@pytest.fixture
def read(monkeypatch):
    """The tokens that the target has prefilled."""
    forward, found = TunedDecoder.forward, []
    monkeypatch.setattr(
        TunedDecoder, "forward", lambda *a: found.extend(a[1].counts) or forward(*a)
    )
    return found


def test_requests_that_come_together_read_their_common_start_once(toy, read):
    engine = new_engine(toy)
    read.clear()
    answers = engine.generate([Request([*TEXT[:99], n], SamplingParams(3)) for n in range(4)])
    assert (read, [each.reused_tokens for each in answers]) == ([100, 1, 1, 1], [0, 99, 99, 99])


@pytest.mark.parametrize("tree", ["chain", "auto"])
def test_the_head_does_not_read_a_shared_prefix_again(toy, tree, monkeypatch):
    engine, widths = new_engine(toy, tree), []
    first = support.run(engine, TEXT[:100], 20)
    commit = KVCache.commit

    def recording(cache, path, counts):
        if len(cache.layers.shapes) == 1:  # The head has one layer, and the target has more.
            widths.append(max(counts))
        commit(cache, path, counts)

    monkeypatch.setattr(KVCache, "commit", recording)
    second = support.run(engine, [*TEXT[:100], *first.tokens, 5], 20)
    assert second.reused_tokens == 119
    assert 0 < max(widths) < 25


def test_nothing_is_shared_across_engines_salts_or_with_plain_requests(toy):
    engine, request = new_engine(toy), long_request(0, 2)
    asked = [request, replace(request, cache_salt="b"), replace(request, speculates=False), request]
    assert [engine.generate([each])[0].reused_tokens for each in asked] == [0, 0, 0, 40]
    assert replace(engine).generate([request])[0].reused_tokens == 0


def test_the_arms_of_a_paired_run_reuse_only_their_own_dialogues(ours):
    for name in ("eagle.jsonl", "plain.jsonl"):
        for line in support.read_lines(name):
            first, *later = (turn["reused_tokens"] for turn in line["choices"][0]["per_turn"])
            assert (first, all(later)) == (0, True)


@pytest.mark.parametrize(("owner", "method"), [(Batch, "launch"), (Proposer, "advance")])
def test_after_a_batch_breaks_down_its_requests_go_on_alone(toy, monkeypatch, owner, method):
    requests = [replace(long_request(n, 30), logprobs=0) for n in range(3)]
    wanted, original, calls = new_engine(toy).generate(requests), getattr(owner, method), []

    def fail_once(*arguments):
        if len(calls) == 2:
            calls.append(None)
            raise torch.OutOfMemoryError("planted")
        calls.append(len(engine.scheduler.started))
        return original(*arguments)

    monkeypatch.setattr(owner, method, fail_once)
    engine = replace(new_engine(toy), retries=(RuntimeError,))
    answers = engine.generate(requests)
    assert (calls[:2], set(calls[3:])) == ([3, 3], {1})
    assert list(map(counts, answers)) == list(map(counts, wanted))
    assert [each.token_scores for each in answers] == [each.token_scores for each in wanted]


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6), max_size=12))
def test_the_longest_shared_prefix_is_found(texts):
    prefixes = Prefixes()
    for number, text in enumerate(texts):
        longest = max((common_prefix_length(text, each) for each in texts[:number]), default=0)
        prefix, length, _ = prefixes.match("", text) or (SimpleNamespace(text=[]), 0, 0)
        assert (length, prefix.text[:length]) == (longest, text[:longest])
        assert prefixes.match("another scope", text) is None
        prefixes.add("", text, SimpleNamespace(text=text, target=SavedRow([], len(text))))
