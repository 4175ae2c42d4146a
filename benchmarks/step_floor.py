"""Time a plain step against reading as many bytes as the target's weights hold, in turn."""

import statistics
import time

import torch
import tyro

import eagle
from eagle.core.tensors import zeros_in_huge_pages
from eagle.nn.checkpoint import Checkpoint
from eagle.nn.hub import locate
from eagle.options import DEFAULT_TARGET


def main(base_model_path: str = DEFAULT_TARGET, repeats: int = 10) -> None:
    """The weights are taken to be 16 bits each, and the embeddings to be the output layer."""
    model = eagle.load(base_model_path=base_model_path, device="cpu", drafter="none")
    shapes = Checkpoint(locate(base_model_path)).shapes.values()
    size = 2 * sum(torch.Size(shape).numel() for shape in shapes)
    memory = zeros_in_huge_pages(size).view(torch.float32).fill_(1)
    steps, reads = [], []
    for _ in range(repeats):
        (answer,) = model.generate(["Tell a long story about a lighthouse."], max_new_tokens=64)
        steps += [each.round_time for each in answer.rounds]
        for _ in range(20):
            started = time.perf_counter()
            memory.sum()
            reads.append(time.perf_counter() - started)
    step, read = statistics.median(steps), statistics.median(reads)
    print(f"a step {1000 * step:.1f} ms; reading {size / 1e9:.2f} GB {1000 * read:.1f} ms")
    print(f"{step / read:.2f}x")


if __name__ == "__main__":
    tyro.cli(main)
