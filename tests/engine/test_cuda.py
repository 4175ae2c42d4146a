"""Decoding on a GPU: `pytest -m cuda`."""

from copy import deepcopy

import pytest
import torch

from eagle.model.ea_model import EaModel
from tests import support
from tests.support import TOY, TREES, VARIANTS, counts, make_request, mixed_ranks, run, toy_engine

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("variant", VARIANTS)
def test_greedy_ids_equal_stock_generate(tiny, variant):
    model, prompts = tiny(variant), [[5, 9, 77], list(range(40, 57)), [200]]
    stock = deepcopy(model.stock).cuda()
    expected = [support.stock_greedy(stock, prompt, 25) for prompt in prompts]
    texts = [prompt + answer for prompt, answer in zip(prompts, expected, strict=True)]
    models = support.load_models(model.folder, device="cuda")
    engine = support.make_engine(models, model.head_folder, "dynamic")
    for each in (engine, support.scripted(engine, texts, rank=mixed_ranks)):
        assert [g.tokens for g in each.generate([make_request(p, 25) for p in prompts])] == expected


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.7, "top_p": 0.9, "sample_top_k": 20}])
@pytest.mark.parametrize("tree", TREES)
def test_every_tree_gives_plain_decodings_tokens(tree, sampling, toy):
    models = support.load_models(TOY / "target", device="cuda")
    requests = [make_request([9, 88, 8], 30), make_request(list(range(17)), 20)]
    plain = toy_engine(models if sampling else toy, **sampling).generate(requests)
    drafted = toy_engine(models, tree, **sampling).generate(requests)
    assert [each.tokens for each in drafted] == [each.tokens for each in plain]


@pytest.mark.parametrize("head", ["eagle1", "eagle3"])
def test_rounds_equal_the_cpus(head, toy):
    on_gpu = support.load_models(TOY / "target", device="cuda")
    gpu, cpu = (support.make_engine(each, TOY / head, "dynamic") for each in (on_gpu, toy))
    assert counts(run(gpu, [9, 88, 8], 30)) == counts(run(cpu, [9, 88, 8], 30))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_decodes_with_a_head(dtype, toy):
    models = support.load_models(TOY / "target", device="cuda", dtype=dtype)
    generation = run(toy_engine(models, "dynamic"), [9, 88, 8], 8)
    assert generation.tokens == run(toy_engine(toy), [9, 88, 8], 8).tokens
    assert len(generation.rounds) < 7


@pytest.mark.needs("pydantic", "accelerate")
def test_ea_model_answers_on_the_device_of_its_input(toy):
    model = EaModel.from_pretrained(
        base_model_path=TOY / "target", ea_model_path=TOY / "eagle3", device_map="auto"
    )
    ids = model.eagenerate(torch.tensor([[9, 88, 8]]).cuda(), max_new_tokens=12)
    assert ids.is_cuda
    assert ids[0, 3:].tolist() == run(toy_engine(toy), [9, 88, 8], 12).tokens


@pytest.mark.needs("tyro", "pydantic")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_two_ranks_answer_as_plain_decoding_does_up_to_ties(questions, dtype):
    device = "cuda" if torch.cuda.device_count() > 1 else "cuda:0"
    target = ["--base-model-path", TOY / "target", "--device", device]
    flags = [*target, "--ea-model-path", TOY / "eagle3", *questions, "--dtype", dtype]
    flags += ["--max-new-tokens", 40, "--paired", "--trace-trees", "--num-gpus-total", 2]
    assert support.start("-m", "eagle", "eval", *flags, "--answer-file", "a.jsonl").wait(200) == 0
    assert support.eagle("equal", "a.jsonl", "a-baseline.jsonl", *target, "--allow-ties") == 0


@pytest.mark.parametrize("tree", TREES)
def test_graphs_are_in_use_and_time_each_phase(tree):
    models = support.load_models(TOY / "target", device="cuda")
    answer = run(toy_engine(models, tree), [9, 88, 8], 30)
    assert models.graphs.fault is None
    assert all(0 < r.verify_time <= r.round_time - r.draft_time < 1 for r in answer.rounds)


def test_a_capture_that_fails_steps_down(toy, monkeypatch, caplog):
    models = support.load_models(TOY / "target", device="cuda")
    logits = models.decoder.logits
    monkeypatch.setattr(models.decoder, "logits", lambda x: logits(x) + 0 * x.sum().item())
    answer = run(toy_engine(models, "dynamic"), [9, 88, 8], 30)
    assert answer.tokens == run(toy_engine(toy), [9, 88, 8], 30).tokens
    assert "without graphs" in caplog.text
    assert torch.randn(3, device="cuda").isfinite().all()


def test_a_replayed_round_waits_only_for_its_accepted_paths():
    """That wait is on an event, which torch's debug mode does not count."""
    engine = toy_engine(support.load_models(TOY / "target", device="cuda"), "dynamic")
    run(engine, [9, 88, 8], 60)
    stream = engine.stream([make_request([9, 88, 8], 60)])
    next(stream), next(stream)
    torch.cuda.set_sync_debug_mode("error")
    try:
        (answer,) = next(stream)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(answer.rounds) == 2
