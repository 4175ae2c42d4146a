"""The real launcher, on two CPU ranks over loopback."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from eagle.evaluation.analysis.metrics import Totals
from eagle.utils.ports import free_port
from tests import support
from tests.support import ROOT, TOY_TARGET, read_lines

ZERO1, ZERO2 = (ROOT / f"configs/deepspeed/zero{stage}.json" for stage in (1, 2))
EAGLE3 = ["--head", "eagle3", "--train-lm-head", "--tv-weight", 0.5, "--loss-vocab-size", 20]
DSPARK = ["--head", "dspark", "--markov-rank", 8, "--block-size", 3, "--loss", "lk"]
GATED = "gated_head:GatedHead(feature_share=0.2)"
COMMON = [*TOY_TARGET, "--optimizer", "adamw", "--eval-tokens", 8, "--save-dtype", "float32"]
ONE_STEP = ["--max-steps", 1, "--max-grad-norm", 0, "--feature-dtype", "float32"]
SIX_STEPS = ["--deepspeed_config", ZERO2, "--max-steps", 6, "--batch-size", 3, *EAGLE3]
SHARDED = ["--max-steps", 4, "--batch-tokens", 60, "--eval-text", "stored", "--save-every", 2]
SHARDED += ["--feature-dtype", "float32", *EAGLE3]


def launch(folder, *arguments):
    launcher = Path(sys.executable).with_name("deepspeed")
    ranks = ["--num_gpus", 2, "--master_addr", "127.0.0.1", "--master_port", free_port()]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = {"GLOO_SOCKET_IFNAME": loopback, "CUDA_VISIBLE_DEVICES": ""}
    os.chdir(folder)
    assert support.start(launcher, *ranks, *arguments, **environment).wait(timeout=400) == 0


@pytest.fixture(scope="module")
def launched(tmp_path_factory, conversations):
    folder = tmp_path_factory.mktemp("deepspeed")
    support.write_lines(folder / "data.jsonl", conversations)
    shutil.copy(ROOT / "examples" / "gated_head.py", folder)
    (folder / "bf16.json").write_text(
        '{"bf16": {"enabled": true}, "zero_optimization": {"stage": 2}}'
    )
    (folder / "fp16.json").write_text('{"fp16": {"enabled": "true", "auto_cast": "true"}}')

    def case(name, *flags, **faults):
        arguments = ["train", *COMMON, "--data", "data.jsonl", *flags]
        return {"name": name, "flags": list(map(str, arguments)), **faults}

    cases = [
        case("zero1", "--deepspeed_config", ZERO1, *ONE_STEP, "--features", "online"),
        case("zero2", "--deepspeed_config", ZERO2, *ONE_STEP, *EAGLE3),
        case("zero2-block", "--deepspeed_config", ZERO2, *ONE_STEP, *DSPARK),
        case("bf16", "--deepspeed_config", "bf16.json", "--max-steps", 30, "--lr", 0.02, *EAGLE3),
        case("fp16", "--deepspeed_config", "fp16.json", "--max-steps", 1),
        case("gated", "--deepspeed", "--max-steps", 30, "--lr", 0.02, "--head", GATED),
        case("whole", *SIX_STEPS),
        case("terminated", *SIX_STEPS, terminate_at=3),
        case("terminated", *SIX_STEPS),
        case("crashed", *SIX_STEPS, "--save-every", 3, "--eval-prompts", 0, crash_in_save=6),
        case("crashed", *SIX_STEPS, "--save-every", 3, "--eval-prompts", 0),
        case("moved", *SIX_STEPS, terminate_at=3),
        case("sharded", *SHARDED, "--features", "online", "--tensor-parallel", 2, "--deepspeed"),
        case("sharded-cached", *SHARDED, "--tensor-parallel", 2, "--deepspeed"),
    ]
    (folder / "cases.json").write_text(json.dumps(cases))
    launch(folder, Path(__file__).with_name("deepspeed_cases.py"), "cases.json")
    return folder


def test_the_documented_command_trains_a_head_that_decodes(toy, data, tmp_path):
    flags = ["--basepath", support.TOY / "target", "--trainpath", data, "--savedir", "head"]
    flags += ["--head", "eagle3", "--max-steps", 80, "--lr", 0.02]
    shared_memory = set(Path("/dev/shm").glob("deepspeed*"))
    launch(tmp_path, ROOT / "train/main_deepspeed.py", "--deepspeed_config", ZERO2, *flags)
    generation = support.run(support.make_engine(toy, tmp_path / "head", "chain"), [55, 7, 70], 40)
    assert generation.tokens == support.run(support.toy_engine(toy), [55, 7, 70], 40).tokens
    assert Totals.of(generation, 4).tau > 1.8
    assert set(Path("/dev/shm").glob("deepspeed*")) == shared_memory


def test_both_ranks_end_each_case_alike(launched):
    for rank in (0, 1):
        statuses = json.loads((launched / f"statuses.{rank}").read_text())
        assert statuses == [0, 0, 0, 0, 0, 0, 0, 143, 0, 137, 0, 143, 0, 0]


@pytest.mark.parametrize(
    ("name", "head"), [("zero1", []), ("zero2", EAGLE3), ("zero2-block", DSPARK)]
)
@pytest.mark.parametrize("rows", [8, 2])
def test_two_ranks_accumulation_and_one_process_give_one_gradient(
    launched, data, make_trainer, name, head, rows
):
    shares = ["--batch-size", rows, "--gradient-accumulation-steps", 8 // rows]
    trainer = make_trainer(*COMMON, *ONE_STEP, *head, *shares)
    gradients = {}
    for key, parameter in trainer.head.named_parameters():
        parameter.register_post_accumulate_grad_hook(
            lambda each, key=key: gradients.update({key: each.grad.clone()})
        )
    loss = trainer.train_step()["loss"]
    assert read_lines(launched / name / "training/metrics.jsonl")[0]["loss"] == pytest.approx(loss)
    # After one step, Adam's first moment is the gradient times 1 - beta.
    theirs = {k: 10 * v for k, v in torch.load(launched / f"{name}.moments.1").items()}
    torch.testing.assert_close(theirs, gradients, atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize("name", ["terminated", "crashed"])
def test_six_steps_equal_three_and_a_kill_and_three(launched, name):
    def outcome(run):
        log = read_lines(launched / run / "training/metrics.jsonl")
        steps = [[line[key] for key in ("step", "lr", "tokens", "loss")] for line in log]
        return load_file(launched / run / "model.safetensors"), steps

    torch.testing.assert_close(outcome(name), outcome("whole"), atol=0, rtol=0)
    assert [each.name for each in launched.glob(f"{name}/training/deepspeed/step-*")] == ["step-6"]


def losses(folder):
    log = read_lines(folder / "training/metrics.jsonl")
    return [(line["tokens"], line["loss"], line.get("held_out", {}).get("tau", 0)) for line in log]


def test_a_run_that_stopped_on_two_ranks_ends_on_one_as_an_unbroken_run(launched):
    flags = ["train", *COMMON, "--data", "data.jsonl", *SIX_STEPS, "--output-dir", "moved"]
    os.chdir(launched)
    assert support.start("-m", "eagle", *flags, CUDA_VISIBLE_DEVICES="").wait() == 0
    moved, whole = (launched / name for name in ("moved", "whole"))
    torch.testing.assert_close(
        [s[:2] for s in losses(moved)], [s[:2] for s in losses(whole)], atol=1e-5, rtol=0
    )
    weights = (load_file(each / "model.safetensors") for each in (moved, whole))
    torch.testing.assert_close(*weights, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["sharded", "sharded-cached"])
def test_a_target_sharded_over_two_ranks_gives_the_losses_of_one(launched, data, name):
    flags = ["--data", data, "--gradient-accumulation-steps", 4, "--output-dir", "one"]
    assert support.eagle("train", *COMMON, *SHARDED, *flags) == 0
    torch.testing.assert_close(losses(launched / name), losses(Path("one")), atol=1e-4, rtol=0)
    assert all(0.5 < float((launched / f"{name}.share.{n}").read_text()) < 0.56 for n in (0, 1))


def test_bfloat16_learns(launched):
    log = read_lines(launched / "bf16/training/metrics.jsonl")
    assert log[-1]["loss"] < 0.95 * log[0]["loss"]
    assert log[-1]["held_out"]["tau"] > 1.1
    config = json.loads((launched / "bf16/config.json").read_text())
    assert config["eagle_tree"]["training"]["backend"] == "DeepSpeed ZeRO-2 bf16"


def test_a_plug_in_trains_with_its_own_taps_options_and_term(launched):
    config = json.loads((launched / "gated/config.json").read_text())
    assert (config["eagle_aux_hidden_state_layer_ids"], config["feature_share"]) == (
        [1, 3, 4, 6],
        0.2,
    )
    first, *_, last = read_lines(launched / "gated/training/metrics.jsonl")
    assert 0 < last["direction_loss"] < 0.9 * first["direction_loss"]
