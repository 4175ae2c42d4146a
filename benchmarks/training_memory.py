"""Measure training's memory at two lengths, and beside its plan (docs/reference/performance.md).

python benchmarks/training_memory.py length
python benchmarks/training_memory.py plan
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

import psutil
from transformers import AutoConfig, AutoModelForCausalLM

from eagle.cli.train import parse_training
from eagle.nn.weights import release_freed_memory
from eagle.train.optimizers.pytorch import TorchOptimizer
from eagle.train.setup import Setup
from eagle.train.trainer import Trainer

LENGTHS = (1600, 16000)
SMALL, MEDIUM = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
# Each shape has its target, its conversations' length, and its options.
SHAPES = [
    (SMALL, 512, "--head eagle1"),
    (SMALL, 2048, "--head eagle3 --unroll 5 --train-lm-head --batch-tokens 4096"),
    (MEDIUM, 1024, "--head dflash --num-layers 3 --anchors 256 --batch-size 1 --optimizer adamw"),
]


def write_data(folder: Path, length: int, count: int) -> list[str]:
    """Memory does not depend on the text, so it is random. Return the options that read it."""
    draw, mask = random.Random(0), [0] * (length // 8) + [1] * (length - length // 8)
    rows = [{"input_ids": draw.choices(range(999), k=length), "loss_mask": mask}] * count
    (path := folder / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return ["--data", str(path), "--max-length", str(length), "--held-out", "0", "--device", "cpu"]


def extra_memory(flags: list[str]) -> float:
    """Return how far the process's memory rises in one step, whose features are cached."""
    setup = Setup(parse_training(flags, "benchmark"))
    setup.features.capture()  # type: ignore[attr-defined]
    trainer, process, done = Trainer(setup, TorchOptimizer()), psutil.Process(), threading.Event()
    release_freed_memory()
    seen = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.002):
            seen.append(process.memory_info().rss)

    threading.Thread(target=watch).start()
    trainer.train_step()
    done.set()
    return float(max(seen) - seen[0])


def by_length(folder: Path) -> None:
    """The target has the 135M's width, and few layers."""
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 4}
    sizes |= {"num_attention_heads": 9, "num_key_value_heads": 3, "vocab_size": 8192}
    config = AutoConfig.for_model("llama", **sizes, max_position_embeddings=max(LENGTHS))
    AutoModelForCausalLM.from_config(config).save_pretrained(folder / "target")
    flags = ["--base-model-path", str(folder / "target"), "--output-dir", str(folder / "head")]
    flags += ["--head", "eagle3", "--taps", "1", "2", "3", "--gradient-accumulation-steps", "1"]
    for more in ([], ["--recompute"]):
        found = []
        for length in LENGTHS:
            command = [
                sys.executable,
                __file__,
                "step",
                *flags,
                *more,
                *write_data(folder, length, 1),
            ]
            found.append(float(subprocess.check_output(command, stderr=subprocess.DEVNULL)))
        print(*more, *(f"{each / 1e6:.0f} MB" for each in found), f"{found[1] / found[0]:.1f}x")


def beside_the_plan(folder: Path) -> None:
    for number, (target, length, options) in enumerate(SHAPES):
        flags = ["--base-model-path", target, *options.split(), *write_data(folder, length, 4)]
        flags += ["--max-steps", "2", "--output-dir", str(output := folder / str(number))]
        planned, _ = (
            subprocess.run(
                [sys.executable, "-m", "eagle", *command, *flags],
                capture_output=True,
                text=True,
                check=True,
            )
            for command in (["check", "--plan"], ["train"])
        )
        (wanted,) = map(float, re.findall(r"needs about ([\d.]+) GB", planned.stderr))
        log = (output / "training" / "metrics.jsonl").read_text().splitlines()
        peak = json.loads(log[-1])["peak_memory_gb"]
        print(f"{options}: planned {wanted:.2f} GB, measured {peak:.2f}, {wanted / peak - 1:+.0%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("part", choices=["length", "plan", "step"])
    options, flags = parser.parse_known_args()
    if options.part == "step":
        print(extra_memory(flags))
        return
    with tempfile.TemporaryDirectory() as folder:
        (by_length if options.part == "length" else beside_the_plan)(Path(folder))


if __name__ == "__main__":
    main()
