"""Measure the tau, the speed and the memory of `--drafter self`.

    python benchmarks/self_speculation.py HuggingFaceTB/SmolLM2-1.7B-Instruct --quantize int8

The memory is the process's largest resident set: while it decodes a batch plainly, while it
searches for the layers, and while it decodes the same batch with the drafter.
"""

import argparse
import threading
import time
from collections.abc import Callable

import psutil
from racing import (
    one_at_a_time,
    our_arm,
    our_method,
    print_speedup_header,
    print_speedups,
    race,
    standard_prompts,
)

from eagle.models.loaded import Models
from eagle.options import TargetOptions

_MEMORY_BATCH_SIZE = 4
_MEMORY_TOKENS = 16
_SECONDS_BETWEEN_SAMPLES = 0.01


def peak_gigabytes(work: Callable[[], object]) -> float:
    """Run `work`, and return the largest resident set that this process had meanwhile."""
    process = psutil.Process()
    samples = [process.memory_info().rss]
    finished = threading.Event()

    def sample() -> None:
        while not finished.wait(_SECONDS_BETWEEN_SAMPLES):
            samples.append(process.memory_info().rss)

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        work()
    finally:
        finished.set()
        sampler.join()
    return max(samples) / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", help="The target model.")
    parser.add_argument("--quantize", default="none")
    parser.add_argument("--max-new-tokens", type=int, default=64)
    options = parser.parse_args()

    models = Models(TargetOptions(options.target, device="cpu", quantize=options.quantize))
    prompts = standard_prompts(models)
    batch = prompts[:_MEMORY_BATCH_SIZE]
    plain = our_arm(models, drafter="none")
    plain(batch, 1)  # This loads the target, whose loading is not what is measured.
    plain_memory = peak_gigabytes(lambda: plain(batch, _MEMORY_TOKENS))

    method = our_method(models, drafter="self", tree="chain", levels=2)
    started = time.perf_counter()
    search_memory = peak_gigabytes(lambda: method.loaders[0].record)
    search_seconds = time.perf_counter() - started
    layers = tuple(method.loaders[0].record["skip_layers"])

    arms = {"plain": plain}
    for levels in (1, 2, 4):
        arms[f"a chain of {levels}"] = our_arm(
            models, drafter="self", skip_layers=layers, tree="chain", levels=levels
        )
    arms["`--tree auto`"] = our_arm(models, drafter="self", skip_layers=layers)
    drafting_memory = peak_gigabytes(lambda: arms["a chain of 4"](batch, _MEMORY_TOKENS))

    print_speedup_header()
    print_speedups(race(arms, one_at_a_time(prompts), options.max_new_tokens))
    print(
        f"\nThe search took {search_seconds:.0f} s. Of the {models.target.shape.layers} layers, "
        f"it chose `--skip-layers {' '.join(map(str, layers))}`. With a batch of "
        f"{len(batch)}, the peak memory is {plain_memory:.2f} GB in plain decoding, and "
        f"{drafting_memory:.2f} GB with a chain of 4 ({drafting_memory / plain_memory - 1:+.1%}). "
        f"In the search it is {search_memory:.2f} GB ({search_memory / plain_memory - 1:+.1%})."
    )


if __name__ == "__main__":
    main()
