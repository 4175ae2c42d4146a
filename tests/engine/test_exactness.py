"""Speculation changes the speed and nothing else."""

import pytest
import torch

from tests import support
from tests.support import (
    TREES,
    VARIANTS,
    counts,
    make_request,
    mixed_ranks,
    run,
    scripted,
    toy_engine,
)

PROMPTS = [[5, 9, 77], list(range(40, 57)), [200]]
LIMITS = [30, 11, 22]  # rows finish at different times


@pytest.mark.parametrize("tree", TREES)
@pytest.mark.parametrize("variant", VARIANTS)
def test_greedy_ids_equal_stock_generate_batched_and_not(tiny, variant, tree):
    model = tiny(variant)
    requests = list(map(make_request, PROMPTS, LIMITS))
    expected = [
        support.stock_greedy(model.stock, *each) for each in zip(PROMPTS, LIMITS, strict=True)
    ]
    texts = [prompt + answer for prompt, answer in zip(PROMPTS, expected, strict=True)]
    engine = model.engine(tree)

    assert [each.tokens for each in engine.generate(requests)] == expected
    assert [engine.generate([request])[0].tokens for request in requests] == expected
    if engine.speculation:
        batch = scripted(engine, texts, rank=mixed_ranks).generate(requests)
        assert [each.tokens for each in batch] == expected
        assert max(each.accepted for each in batch[0].rounds) >= 2
        for request, text, row in zip(requests, texts, batch, strict=True):
            single = scripted(engine, [text], rank=mixed_ranks).generate([request])[0]
            assert tree == "auto" or counts(single) == counts(row)  # that is sized for the batch


@pytest.mark.parametrize("options", [{"kernels": "plain"}, {"dtype": "float64"}])
@pytest.mark.parametrize("variant", ["llama-biased", "mistral", "qwen3"])
def test_the_path_that_a_gpu_takes_is_exact_too(tiny, variant, options):
    model = tiny(variant)
    models = support.load_models(model.folder, **options)
    assert models.decoder.fused is None
    expected = [support.stock_greedy(model.stock, prompt, 20) for prompt in PROMPTS]
    texts = [prompt + answer for prompt, answer in zip(PROMPTS, expected, strict=True)]
    engine = support.make_engine(models, model.head_folder, "dynamic")
    for each in (engine, scripted(engine, texts, rank=mixed_ranks)):
        assert [g.tokens for g in each.generate([make_request(p, 20) for p in PROMPTS])] == expected


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_decodes_with_a_head(dtype, toy):
    models = support.load_models(support.TOY / "target", dtype=dtype)
    generation = run(toy_engine(models, "dynamic"), [9, 88, 8], 8)
    assert generation.tokens == run(toy_engine(toy), [9, 88, 8], 8).tokens
    assert len(generation.rounds) < 7


@pytest.mark.parametrize("tree", [name for name in TREES if name != "auto"])
def test_a_batch_has_the_same_rounds_as_single_runs(toy, tree):
    engine = toy_engine(toy, tree)
    requests = [
        make_request([9, 88, 8], 9),
        make_request(list(range(17)), 40),
        make_request([4, 4], 25),
    ]
    singles = [counts(engine.generate([request])[0]) for request in requests]
    assert list(map(counts, engine.generate(requests))) == singles


def test_nothing_carries_over_between_calls(toy):
    engine = toy_engine(toy, "dynamic")
    first = counts(run(engine, [9, 88, 8], 30))
    run(engine, range(60), 50)
    assert counts(run(engine, [9, 88, 8], 30)) == first


def test_a_call_may_run_while_a_stream_of_the_same_engine_is_paused(toy):
    engine = toy_engine(toy, "dynamic")
    paused = engine.stream([make_request([9, 88, 8], 30)])
    next(paused), next(paused)
    assert not torch.is_inference_mode_enabled()
    run(engine, range(20), 10)
    assert counts(list(paused)[-1][0]) == counts(run(engine, [9, 88, 8], 30))


def test_the_rows_times_add_up_to_the_batchs(toy, monkeypatch):
    clock = iter(range(10**6))
    monkeypatch.setattr("eagle.engine.stopwatch.Stopwatch._mark", lambda self: next(clock))
    short, long = toy_engine(toy).generate([make_request([1], 3), make_request([2, 3], 6)])
    # The two rows share the prefill and the first two rounds.
    assert short.prefill_time == long.prefill_time == 1  # Making the batch, and reading.
    assert [each.round_time for each in short.rounds] == [
        each.round_time for each in long.rounds[:2]
    ]
    assert 2 * long.rounds[1].round_time == long.rounds[3].round_time
    assert (long.rounds[1].verify_time, long.rounds[3].verify_time) == (0.5, 1)
