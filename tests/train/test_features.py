import gzip
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from eagle.core.tree_mask import TreeMask
from eagle.heads.compiled import CompiledDrafting
from tests import support
from tests.support import TOY, TOY_TARGET, conversation, eagle, refusal, write_lines

TRAIN = ["train", *TOY_TARGET, "--output-dir", "head", "--max-steps", 2, "--eval-tokens", 5]
CHECK = ["check", *TOY_TARGET, "--data", "data.jsonl"]


@pytest.fixture(scope="module")
def stock():
    return AutoModelForCausalLM.from_pretrained(TOY / "target")


@torch.no_grad()
def write_feature_files(stock, taps=(), last=8):
    """As upstream EAGLE writes them; with taps, as SpecForge does."""
    folder = Path("stored/0")
    folder.mkdir(parents=True)
    for number in range(4):
        tokens = torch.randint(96, (12 + number,))
        states = stock(tokens[None], output_hidden_states=True).hidden_states
        stored = {"input_ids": tokens, "loss_mask": (torch.arange(len(tokens)) > 3).long()}
        stored["hidden_state"] = states[last].half() if taps else states[last][0].half()
        if taps:
            stored["aux_hidden_state"] = torch.cat([states[tap] for tap in taps], -1).half()
        torch.save(stored, folder / f"data_{number}.ckpt")
    first = folder / "data_0.ckpt"
    first.with_suffix(".ckpt.gz").write_bytes(gzip.compress(first.read_bytes()))
    first.unlink()
    return folder


def test_stored_features_give_transformers_taps_and_logits(tiny, make_setup):
    model = tiny("qwen3")  # its norms' weights are far from 1
    write_lines("data.jsonl", [conversation("hi", "there")])
    setup = make_setup("--base-model-path", model.folder, "--head", "eagle3", "--taps", 1, 2)
    setup.features.capture()
    (shard,) = map(load_file, Path("training/features").iterdir())
    *taps, last = shard["0.features"].float().chunk(3, -1)
    output = model.stock(shard["0.tokens"][None], output_hidden_states=True)
    expected = [output.hidden_states[1][0], output.hidden_states[2][0], output.logits[0]]
    torch.testing.assert_close(
        [*taps, last @ setup.models.lm_head().T], expected, atol=1e-2, rtol=0
    )


def test_features_are_reused_only_for_the_same_tokens_and_taps(data, conversations, make_setup):
    make_setup().features.capture()
    assert make_setup().features.missing_bytes == 0
    tokens = sum(len(sample.tokens) for sample in make_setup().corpus)
    assert make_setup("--head", "eagle3").features.missing_bytes == tokens * 4 * 32 * 2
    before = set(Path("training/features").iterdir())
    write_lines(data, [*conversations[:-1], conversation("t1", "t2")])
    make_setup().features.capture()
    assert len(set(Path("training/features").iterdir()) - before) == 1


def test_online_and_cached_features_train_alike(data, make_setup, make_trainer):
    exact = ["--head", "eagle3", "--feature-dtype", "float32"]
    make_setup(*exact).features.capture()
    online, cached = (make_trainer(*exact, "--features", kind) for kind in ("online", "cached"))
    assert [online.train_step() for _ in range(2)] == [cached.train_step() for _ in range(2)]


def test_features_that_overflow_name_their_conversation_and_write_no_shard(tiny, capsys):
    folder = shutil.copytree(tiny("llama-tied").folder, Path("target"))
    tensors = load_file(folder / "model.safetensors")
    tensors["model.norm.weight"] *= 7e4
    save_file(tensors, folder / "model.safetensors")
    write_lines("data.jsonl", [conversation("hi", "there")])
    message = refusal(capsys, *TRAIN, "--base-model-path", folder, "--data", "data.jsonl")
    assert "data.jsonl, line 1 are not finite in float16; try --feature-dtype" in message
    assert not [*Path("head").rglob("*.safetensors"), *Path("head").rglob("*.pt")]


@pytest.mark.parametrize(("taps", "head"), [((), "eagle1"), ((2, 4, 5), "eagle3")])
def test_other_projects_feature_files_train_a_head(stock, capsys, taps, head):
    folder = write_feature_files(stock, taps)
    (folder / "torn.ckpt").write_bytes(b"PK")
    stored = torch.load(folder / "data_1.ckpt")
    torch.save(stored | {"loss_mask": stored["loss_mask"] * 0}, folder / "masked.ckpt")
    assert eagle(*TRAIN, "--tmpdir", "stored", "--head", head) == 0
    printed = capsys.readouterr().err
    assert "3 conversations to train on, 1 held out, 2 skipped" in printed
    assert "masked.ckpt: it has no assistant's answer" in printed


@pytest.mark.parametrize(
    ("written", "head", "cause"),
    [
        ({"last": 7}, "eagle1", "norm: the last state, after the final norm, is"),
        ({"taps": (1, 3, 4)}, "eagle3", "taps: the input of layer 2 is"),
        ({}, "eagle3", "no tensor aux_hidden_state"),
    ],
)
def test_the_wrong_features_stop_a_run_before_step_1(stock, capsys, written, head, cause):
    write_feature_files(stock, **written)
    assert cause in refusal(capsys, *TRAIN, "--tmpdir", "stored", "--head", head)
    assert not Path("head/training/checkpoint.pt").exists()


@pytest.mark.parametrize(
    "head", [["--head", "eagle1"], ["--ea-model-path", TOY / "eagle3"]], ids=str
)
def test_check_shows_the_mask_and_writes_nothing(data, capsys, head):
    assert eagle(*CHECK, *head) == 0
    printed = capsys.readouterr().err
    assert re.search(r"\]\]: t\d+ t\d+ t\d+\[\[t\d+( t\d+){19,}\]\]\n", printed)
    passed = {line.split()[1] for line in printed.splitlines() if line.startswith("ok")}
    assert passed >= {"data", "mask", "template", "disk", "features", "norm", "agreement"}
    assert set(Path().iterdir()) - {Path("cache")} == {data}


def test_a_state_of_zeros_is_no_fault():
    write_lines("data.jsonl", [conversation("t0 t1", "t2")])  # t0's embedding is all zeros
    assert eagle(*CHECK) == 0


def test_check_needs_no_data(tiny, capsys):
    assert eagle("check", "--base-model-path", tiny().folder) == 0
    assert "[[Mercury" in capsys.readouterr().err


def test_check_warns_of_a_thin_vocabulary_and_another_rope(data, capsys):
    support.random_head(
        Path("head"),
        support.load_models(TOY / "target").target.shape,
        torch.arange(9),
        rope_theta=1e4,
        rope_parameters=None,
    )
    assert eagle(*CHECK, "--ea-model-path", "head") == 0
    lines = capsys.readouterr().err.splitlines()
    assert {line.split()[1] for line in lines if line.startswith("warn")} == {"vocabulary", "rope"}


def test_check_catches_a_drafter_that_disagrees_with_training(data, capsys, monkeypatch):
    mask_below = CompiledDrafting._mask_below

    def one_position_late(self, parent_index):
        mask = mask_below(self, parent_index)
        return TreeMask(mask.depths + 1, mask.visible)

    monkeypatch.setattr(CompiledDrafting, "_mask_below", one_position_late)
    assert "failed; agreement" in refusal(capsys, *CHECK, "--ea-model-path", TOY / "eagle3")


def test_a_full_disk_stops_a_run_before_any_work(data, capsys, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=500_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert "--features online" in refusal(capsys, *TRAIN, "--data", data, "--head", "eagle3")
    assert not Path("head").exists()
