"""Training on a GPU: `pytest -m cuda`."""

import json
from pathlib import Path

import pytest

from eagle.evaluation.analysis.metrics import Totals, pool
from tests import support
from tests.support import TOY, eagle, read_lines

pytestmark = pytest.mark.cuda

ON_GPU = ["--base-model-path", TOY / "target", "--device", "cuda"]
TRAIN = ["train", *ON_GPU, "--data", "data.jsonl", "--output-dir", "head", "--max-steps", 120]
TRAIN += ["--lr", 0.02, "--eval-tokens", 16]


def trained_tau(toy):
    """On prompts that the head has seen; an untrained one stays near 1."""
    engine = support.make_engine(toy, "head", "chain")
    answers = [support.run(engine, [n, 95 - n, n // 2], 20) for n in range(8)]
    return pool(Totals.of(answer, 0) for answer in answers).tau


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize(
    ("head", "features"), [("eagle1", "cached"), ("eagle3", "online"), ("dspark", "online")]
)
def test_a_head_learns(toy, data, head, features, dtype):
    assert eagle(*TRAIN, "--head", head, "--features", features, "--dtype", dtype) == 0
    assert trained_tau(toy) > 1.5


def test_a_head_learns_in_bfloat16(toy, data):
    assert eagle(*TRAIN, "--bf16") == 0
    assert trained_tau(toy) > 1.5


@pytest.mark.needs("deepspeed")
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("stage", [1, 2])
def test_a_head_learns_under_deepspeed(toy, data, stage, precision):
    config = {precision: {"enabled": True}, "zero_optimization": {"stage": stage}}
    Path("ds.json").write_text(json.dumps(config))
    flags = [*TRAIN, "--head", "eagle3", "--deepspeed_config", "ds.json"]
    assert support.start("-m", "eagle", *flags).wait(timeout=200) == 0
    assert trained_tau(toy) > 1.5


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_check_passes(data, dtype, capsys):
    assert eagle("check", *ON_GPU, "--data", data, "--dtype", dtype) == 0
    assert "every check passed on cuda" in capsys.readouterr().out


def test_distill_writes_the_cpus_greedy_answers(data):
    flags = ["--prompts", data, "--temperature", 0, "--max-new-tokens", 8]
    assert eagle("distill", *ON_GPU, *flags, "-o", "gpu.jsonl") == 0
    assert eagle("distill", *support.TOY_TARGET, *flags, "-o", "cpu.jsonl") == 0
    gpu, cpu = ([line["messages"] for line in read_lines(f"{n}.jsonl")] for n in ("gpu", "cpu"))
    assert gpu == cpu
