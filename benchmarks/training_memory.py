"""Measure the memory that training takes.

python benchmarks/training_memory.py length
python benchmarks/training_memory.py plan

`length` shows how a step's memory grows when a conversation is ten times as long. `plan` compares
the estimate of `eagle check --plan` with the peak of a real run. docs/reference/performance.md
holds the results.
"""

import argparse
import json
import random
import re
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import NamedTuple

import psutil
from transformers import AutoConfig, AutoModelForCausalLM

from eagle.backends.host_memory import release_freed_memory
from eagle.cli.train import parse_training
from eagle.train.optimizers.pytorch import TorchOptimizer
from eagle.train.setup import Setup
from eagle.train.trainer import Trainer

LENGTHS = (1600, 16000)
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MEDIUM = "HuggingFaceTB/SmolLM2-360M-Instruct"
SAMPLE_SECONDS = 0.002  # The memory is read this often during a step.


class Run(NamedTuple):
    """A training run whose plan is checked."""

    target: str
    length: int
    """The number of tokens in each conversation."""
    flags: str


RUNS = [
    Run(SMALL, 512, "--head eagle1"),
    Run(SMALL, 2048, "--head eagle3 --unroll 5 --train-lm-head --batch-tokens 4096"),
    Run(
        MEDIUM, 1024, "--head dflash --num-layers 3 --anchors 256 --batch-size 1 --optimizer adamw"
    ),
]


def write_data(folder: Path, length: int, count: int) -> list[str]:
    """Write `count` conversations of `length` tokens, and return the flags that train on them.

    The tokens are random, because memory does not depend on the text.
    """
    prompt_length = length // 8
    conversation = {
        "input_ids": random.Random(0).choices(range(999), k=length),
        "loss_mask": [0] * prompt_length + [1] * (length - prompt_length),
    }
    path = folder / "data.jsonl"
    path.write_text((json.dumps(conversation) + "\n") * count)
    return ["--data", str(path), "--max-length", str(length), "--held-out", "0", "--device", "cpu"]


def extra_bytes_of_a_step(flags: list[str]) -> float:
    """Return how far this process's memory rises in one step, whose features are cached."""
    setup = Setup(parse_training(flags, "benchmark"))
    setup.features.capture()  # type: ignore[attr-defined]
    trainer = Trainer(setup, TorchOptimizer())
    process = psutil.Process()
    step_is_done = threading.Event()

    release_freed_memory()
    readings = [process.memory_info().rss]

    def watch_memory() -> None:
        while not step_is_done.wait(SAMPLE_SECONDS):
            readings.append(process.memory_info().rss)

    threading.Thread(target=watch_memory).start()
    trainer.train_step()
    step_is_done.set()
    return float(max(readings) - readings[0])


def measure_by_length(folder: Path) -> None:
    """Print a step's extra memory at both `LENGTHS`, without --recompute and with it."""
    # The target is as wide as SmolLM2-135M, but has few layers and a small vocabulary.
    config = AutoConfig.for_model(
        "llama",
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=4,
        num_attention_heads=9,
        num_key_value_heads=3,
        vocab_size=8192,
        max_position_embeddings=max(LENGTHS),
    )
    AutoModelForCausalLM.from_config(config).save_pretrained(folder / "target")
    flags = ["--base-model-path", str(folder / "target"), "--output-dir", str(folder / "head")]
    flags += ["--head", "eagle3", "--taps", "1", "2", "3", "--gradient-accumulation-steps", "1"]

    for extra_flags in ([], ["--recompute"]):
        megabytes = []
        for length in LENGTHS:
            # Each step has a process of its own, so that it reuses no memory of an earlier one.
            data_flags = write_data(folder, length, count=1)
            command = [sys.executable, __file__, "step", *flags, *extra_flags, *data_flags]
            output = subprocess.check_output(command, stderr=subprocess.DEVNULL)
            megabytes.append(float(output) / 1e6)
        short, long = megabytes
        print(*extra_flags, f"{short:.0f} MB {long:.0f} MB {long / short:.1f}x")


def compare_with_plan(folder: Path) -> None:
    """Print the planned and the measured peak memory of each of the `RUNS`."""
    for number, run in enumerate(RUNS):
        output_dir = folder / str(number)
        flags = ["--base-model-path", run.target, *run.flags.split()]
        flags += write_data(folder, run.length, count=4)
        flags += ["--max-steps", "2", "--output-dir", str(output_dir)]

        plan = run_eagle("check", "--plan", *flags)
        (planned_text,) = re.findall(r"needs about ([\d.]+) GB", plan)
        planned_gb = float(planned_text)

        run_eagle("train", *flags)
        metrics = (output_dir / "training" / "metrics.jsonl").read_text().splitlines()
        peak_gb = json.loads(metrics[-1])["peak_memory_gb"]

        error = planned_gb / peak_gb - 1
        print(f"{run.flags}: planned {planned_gb:.2f} GB, measured {peak_gb:.2f}, {error:+.0%}")


def run_eagle(*arguments: str) -> str:
    """Run an `eagle` command in a new process, and return what it logged."""
    command = [sys.executable, "-m", "eagle", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True).stderr


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("part", choices=["length", "plan", "step"])
    options, training_flags = parser.parse_known_args()
    if options.part == "step":  # The part `length` runs this one in its child processes.
        print(extra_bytes_of_a_step(training_flags))
        return

    with tempfile.TemporaryDirectory() as folder:
        if options.part == "length":
            measure_by_length(Path(folder))
        else:
            compare_with_plan(Path(folder))


if __name__ == "__main__":
    main()
