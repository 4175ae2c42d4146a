"""--backend transformers: any causal language model, run by its own code."""

import shutil
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from eagle import EagleError
from eagle.models.hf import row_decoders
from eagle.models.hf.probe import probed_decoder
from eagle.models.hf.survey import SurveyedMask
from eagle.nn.slots import CacheLayout
from eagle.train.teacher import Teacher
from tests import support
from tests.support import (
    STOCK_VARIANTS,
    TOY,
    TOY_FLAGS,
    eagle,
    make_request,
    mixed_ranks,
    run,
    scripted,
)

PROMPTS = [[5, 9, 77], list(range(40, 57)), [200]]
REACHES = {"bloom": "chain", "gpt-neo": "chain", "mamba": "chain", "rwkv": "plain"}


def check_ids(model, models):
    expected = [support.stock_greedy(model.stock, p, 25 + n) for n, p in enumerate(PROMPTS)]
    assert len({token for answer in expected for token in answer}) > 3
    requests = [make_request(prompt, 25 + n) for n, prompt in enumerate(PROMPTS)]
    engine = support.make_engine(models, model.head_folder, "dynamic")
    assert [each.tokens for each in engine.generate(requests)] == expected
    if engine.speculation:
        texts = [prompt + answer for prompt, answer in zip(PROMPTS, expected, strict=True)]
        answers = scripted(engine, texts, rank=mixed_ranks).generate(requests)
        assert [each.tokens for each in answers] == expected
        assert max(each.accepted for answer in answers for each in answer.rounds) >= 3


@pytest.mark.parametrize("variant", [*STOCK_VARIANTS, "llama", "mistral", "qwen2"])
def test_greedy_ids_equal_stock_generate(tiny, variant, monkeypatch, caplog):
    monkeypatch.setattr("eagle.nn.slots.CHUNK", 7)
    backend = "auto" if variant in STOCK_VARIANTS else "transformers"
    models = support.load_models(tiny(variant).folder, backend=backend)
    check_ids(tiny(variant), models)
    assert models.decoder.supports == REACHES.get(variant, "tree")
    assert ("without trees" in caplog.text) == (variant in REACHES)


@pytest.mark.parametrize("variant", ["gpt2", "gpt-neo"])
def test_a_tree_may_reach_past_a_table_of_learned_positions(tiny, variant):
    model, prompts = tiny(variant), [list(range(125)), [3]]
    answers = model.engine("dynamic").generate([make_request(prompt, 9) for prompt in prompts])
    assert [each.tokens for each in answers] == [
        support.stock_greedy(model.stock, prompt, count)
        for prompt, count in zip(prompts, (3, 9), strict=True)
    ]


@pytest.mark.parametrize("fault", ["boolean mask", "no window", "slots as positions"])
def test_the_probe_catches_a_mask_that_goes_silently_wrong(tiny, fault, monkeypatch, caplog):
    mask, start = CacheLayout.additive_mask, CacheLayout.__init__

    def by_slot(self, *arguments):
        start(self, *arguments)
        self.positions = self.slots

    if fault == "boolean mask":
        monkeypatch.setattr(CacheLayout, "additive_mask", lambda *call: mask(*call) == 0)
    elif fault == "no window":
        monkeypatch.setattr(SurveyedMask, "window", lambda self: None)
    else:
        monkeypatch.setattr(CacheLayout, "__init__", by_slot)
    models, stock = support.load_models(tiny("gemma2").folder), deepcopy(tiny("gemma2").stock)
    stock.set_attn_implementation("eager")  # sdpa reads a boolean mask rightly
    models.decoder = probed_decoder(stock, 128, "gemma2")
    check_ids(tiny("gemma2"), models)
    assert models.decoder.supports == "chain"
    assert "gemma2 runs more slowly, without trees: its logits are" in caplog.text


def test_a_model_whose_cache_is_wrong_runs_without_one(tiny, monkeypatch, caplog):
    forward = row_decoders.PlainDecoder._forward
    monkeypatch.setattr(
        row_decoders.PlainDecoder,
        "_forward",
        lambda self, row, *rest: forward(self, replace(row), *rest),
    )
    check_ids(tiny("rwkv"), support.load_models(tiny("rwkv").folder))
    assert "runs more slowly, without a cache: its logits are" in caplog.text


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_rounding_in_half_precision_is_no_reason_to_step_down(tiny, dtype):
    assert support.load_models(tiny("gpt-neox").folder, dtype=dtype).decoder.supports == "tree"


def test_a_run_records_what_it_stepped_down_to(tiny, questions):
    model = tiny("bloom")
    flags = ["--base-model-path", model.folder, "--drafter", "lookup", "--tree", "dynamic"]
    assert eagle("eval", *flags, *questions, "--max-new-tokens", 5, "--answer-file", "a.jsonl") == 0
    options = support.read_lines("a.jsonl")[0]["run"]["options"]
    assert (options["backend"], options["tree"]["kind"]) == ("transformers", "chain")


@pytest.mark.parametrize("head", ["eagle1", "eagle3"])
def test_a_head_drafts_alike_on_both_back_ends(toy, head):
    stock = support.load_models(TOY / "target", device="auto", device_map="auto")
    assert stock.target.implementation == "transformers"
    ours, theirs = (support.make_engine(each, TOY / head, "dynamic") for each in (toy, stock))
    assert support.counts(run(ours, [9, 88, 8], 30)) == support.counts(run(theirs, [9, 88, 8], 30))


def test_a_model_with_layers_offloaded_to_disk_runs_trees(tiny):
    model = tiny("gpt-neox")
    places = {f"gpt_neox.{name}": "disk" for name, _ in model.stock.gpt_neox.named_children()}
    places |= {name: "disk" for name, _ in model.stock.named_children() if name != "gpt_neox"}
    places |= {"gpt_neox.final_layer_norm": "cpu", "gpt_neox.rotary_emb": "cpu"}
    spread = type(model.stock).from_pretrained(
        model.folder, device_map=places, offload_folder="off"
    )
    assert spread.get_output_embeddings().weight.is_meta
    models = support.load_models(model.folder)
    models.decoder = probed_decoder(spread, 128, "spread")
    assert models.decoder.supports == "tree"
    check_ids(model, models)


@pytest.mark.parametrize("variant", ["opt", "codegen", "gemma2", "cohere"])
@torch.no_grad()
def test_the_teacher_rebuilds_the_models_logits_from_its_features(tiny, variant):
    models, tokens = tiny(variant).models, torch.tensor([PROMPTS[1]])
    features = support.prefill(models.decoder, tokens, [17], models.decoder.new_cache(1)).features
    torch.testing.assert_close(Teacher.of(models)(features), tiny(variant).stock(tokens).logits)


@pytest.mark.parametrize(
    ("variant", "head"),
    [("gemma2", "eagle1"), ("codegen", "eagle3"), ("opt", "medusa"), ("bloom", "mlp")],
)
def test_any_model_teaches_a_head(tiny, variant, head, capsys):
    support.write_lines(
        "data.jsonl", [support.conversation(f"q{n}", "yes " * 5) for n in range(20)]
    )
    target = ["--base-model-path", tiny(variant).folder, "--device", "cpu"]
    flags = ["--data", "data.jsonl", "--head", head, "--max-steps", 30, "--eval-tokens", 4]
    flags += ["--batch-size", 19, "--gradient-accumulation-steps", 1]  # the same data in each step
    flags += ["--taps", 0, 2] if head == "eagle3" else []
    assert eagle("train", *target, *flags, "--output-dir", "head") == 0
    assert "ok   teacher" in capsys.readouterr().err
    log = support.read_lines("head/training/metrics.jsonl")
    assert log[-1]["loss"] < log[0]["loss"]
    assert eagle("generate", "q", *target, "--ea-model-path", "head", "--max-new-tokens", 9) == 0


def test_weights_that_transformers_would_make_up_are_refused(tiny):
    folder = Path(shutil.copytree(tiny("gpt2").folder, "copy"))
    weights = load_file(folder / "model.safetensors")
    del weights["transformer.ln_f.bias"]
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(EagleError, match=r"missing tensors: transformer\.ln_f\.bias"):
        support.make_engine(support.load_models(folder), None)


@pytest.mark.parametrize(
    ("changes", "flags", "cause"),
    [
        ({"model_type": "novel"}, [], "does not know the model type 'novel'"),
        ({"model_type": "t5"}, [], "is not a causal language model"),
        ({"model_type": "marian", "is_encoder_decoder": True}, [], "only bart, t5, whisper"),
        ({}, ["--backend", "fast"], "or use --backend transformers"),
        ({}, ["--backend", "fast", "--device-map", "auto"], "needs --backend transformers"),
    ],
)
def test_what_no_back_end_runs_is_refused(tiny, capsys, changes, flags, cause):
    folder = Path(shutil.copytree(tiny("gpt2").folder, "copy"))
    support.edit_json(folder / "config.json", **changes)
    assert cause in support.refusal(capsys, "generate", "hi", "--base-model-path", folder, *flags)


def test_upstreams_flag_for_several_gpus_spreads_the_model(questions):
    flags = ["--num-gpus-per-model", 2, "--num-gpus-total", 2, "--device", "auto"]
    flags += ["--max-new-tokens", 5, "--answer-file", "a.jsonl"]
    assert eagle("eval", *TOY_FLAGS, *questions, *flags) == 0
    assert support.read_lines("a.jsonl")[0]["run"]["options"]["backend"] == "transformers"


def test_loading_asks_for_no_kernels_from_the_hub(tiny):
    assert (
        not tiny("gpt2").models.target.load_hf_model(torch.device("cpu"), torch.float32).use_kernels
    )
