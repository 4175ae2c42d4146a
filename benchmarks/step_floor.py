"""Time a plain step against its floor, which is the time to read the target's weights once.

    python benchmarks/step_floor.py

The floor is measured by summing as many bytes as the weights hold. It assumes weights of 16 bits,
and embeddings that are also the output layer, so that a step reads every stored weight.
"""

import math
import statistics
import time

import torch
import tyro

import eagle
from eagle.core.tensors import zeros_in_huge_pages
from eagle.nn.checkpoint import Checkpoint
from eagle.nn.hub import locate
from eagle.options import DEFAULT_TARGET

BYTES_PER_WEIGHT = 2
READS_PER_REPEAT = 20


def main(base_model_path: str = DEFAULT_TARGET, repeats: int = 10) -> None:
    """Decode an answer and read the memory in turn, and print both medians and their ratio."""
    model = eagle.load(base_model_path=base_model_path, device="cpu", drafter="none")
    shapes = Checkpoint(locate(base_model_path)).shapes.values()
    num_bytes = BYTES_PER_WEIGHT * sum(math.prod(shape) for shape in shapes)
    # The memory is written once, because pages of untouched zeros would be read from a cache.
    memory = zeros_in_huge_pages(num_bytes).view(torch.float32).fill_(1)

    step_seconds = []
    read_seconds = []
    for _ in range(repeats):
        (answer,) = model.generate(["Tell a long story about a lighthouse."], max_new_tokens=64)
        step_seconds += [round_.round_time for round_ in answer.rounds]
        for _ in range(READS_PER_REPEAT):
            started = time.perf_counter()
            memory.sum()
            read_seconds.append(time.perf_counter() - started)

    step_ms = 1000 * statistics.median(step_seconds)
    read_ms = 1000 * statistics.median(read_seconds)
    print(f"a step {step_ms:.1f} ms; reading {num_bytes / 1e9:.2f} GB {read_ms:.1f} ms")
    print(f"{step_ms / read_ms:.2f}x")


if __name__ == "__main__":
    tyro.cli(main)
