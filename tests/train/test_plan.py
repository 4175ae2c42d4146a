"""A plan needs only the target's config."""

import re
import shutil
from pathlib import Path

import pytest
from transformers import AutoConfig

from tests.support import ROOT, TOY, TOY_TARGET, eagle, read_lines, write_lines


def planned(capsys, *flags):
    assert eagle("check", *flags) == 0
    return capsys.readouterr().err


def gigabytes(printed):
    return float(re.search(r"a rank needs about ([\d.]+) GB", printed)[1])


@pytest.mark.parametrize("batch", [["--batch-size", 3], ["--batch-tokens", 90]])
def test_the_planned_tokens_and_steps_are_those_of_the_run(data, capsys, batch):
    shutil.copytree(TOY / "target", "config", ignore=shutil.ignore_patterns("*.safetensors"))
    flags = ["--data", data, "--epochs", 2, *batch, "--eval-prompts", 0]
    printed = planned(capsys, "--base-model-path", "config", *flags)
    assert eagle("train", *TOY_TARGET, *flags, "--output-dir", "head") == 0
    log = read_lines("head/training/metrics.jsonl")
    assert f"{sum(line['tokens'] for line in log):,} tokens in {len(log)} steps" in printed
    assert "features need" in printed
    assert re.search(r"[\d,]+ tokens/s, and about \d:\d\d:\d\d left", capsys.readouterr().err)


def test_an_8b_launch_is_planned_for_gpus_without_a_gpu_or_any_weights(capsys):
    sizes = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36}
    AutoConfig.for_model("qwen3", num_key_value_heads=8, **sizes).save_pretrained("qwen")
    flags = ["--recipe", ROOT / "configs/train/qwen3-8b.toml", "--base-model-path", "qwen"]
    flags += [
        "--device",
        "cuda",
        "--num-gpus-total",
        8,
        "--max-length",
        4096,
        "--batch-tokens",
        4096,
    ]
    flags += ["--unroll", 2]
    whole, sharded = (planned(capsys, *flags, "--tensor-parallel", n) for n in (1, 4))
    assert "on a GPU" in whole
    assert 16.4 < float(re.search(r"([\d.]+) for the target", whole)[1]) < 17.5
    assert 11 < gigabytes(whole) - gigabytes(sharded) < 12.5
    assert {each.name for each in Path("qwen").iterdir()} == {"config.json"}


def test_the_qwen35_recipe_trains_a_hybrids_mtp_head(tiny, capsys):
    ids = [{"input_ids": [n + k for k in range(20)], "loss_mask": [1] * 20} for n in range(9)]
    flags = [
        "--recipe",
        ROOT / "configs/train/qwen3.5-9b-mtp.toml",
        "--data",
        write_lines("d.jsonl", ids),
    ]
    flags += ["--base-model-path", tiny("qwen3.5").folder]
    assert gigabytes(planned(capsys, *flags, "--plan"))
    assert eagle("train", *flags, "--output-dir", "head") == 0
    assert read_lines("head/training/metrics.jsonl")[-1]["held_out"]["tau"] >= 1


def test_a_cpu_is_planned_to_hold_a_quantized_checkpoint_in_float32(capsys):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 8}
    config = AutoConfig.for_model("llama", dtype="bfloat16", **sizes)
    config.save_pretrained("plain")
    config.quantization_config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    config.save_pretrained("fp8")

    def target_gigabytes(folder):
        flags = ["--base-model-path", folder, "--device", "cpu", "--max-length", 32]
        printed = planned(capsys, *flags)
        return float(re.search(r"([\d.]+) for the target", printed)[1])

    assert target_gigabytes("fp8") == pytest.approx(2 * target_gigabytes("plain"), abs=0.02)
