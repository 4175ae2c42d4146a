"""Time a plain step and a draft level against their floors, and a warm start against torch's.

    python benchmarks/floors.py

The floor of a step or a level is the time to read its bytes once from memory. That speed is
measured between the answers, by summing a large tensor.
"""

import statistics
import subprocess
import sys
import time
from typing import Any, cast
from unittest.mock import patch

from memory_speed import MemorySpeed
from racing import (
    LONG_CONTEXT,
    NEW_TOKENS,
    news_tokens,
    our_method,
    print_header,
    print_row,
    standard_prompts,
)
from torch import nn

from eagle.core.frontier import MergedFrontier
from eagle.heads.base import HeadDrafter
from eagle.models.loaded import Models
from eagle.nn.linear import PackedLinear
from eagle.options import TargetOptions

STARTS = 9


def packed_bytes(*modules: Any) -> int:
    """Return the size of the packed matrices in some modules, all of which a pass reads."""
    layers = [layer for layer in nn.ModuleList(modules).modules() if type(layer) is PackedLinear]
    return sum(len(cast(Any, layer.product).panels) for layer in layers)


def print_comparison(name: str, seconds: float, floor_name: str, floor_seconds: float) -> None:
    milliseconds = f"{1000 * seconds:.2f}"
    floor = f"{1000 * floor_seconds:.2f} ({floor_name})"
    print_row(name, milliseconds, floor, f"{seconds / floor_seconds:.2f}")


def compare_with_reading(name: str, seconds: float, memory: MemorySpeed, num_bytes: float) -> None:
    floor_name = f"reading {num_bytes / 1e6:.0f} MB"
    print_comparison(name, seconds, floor_name, memory.seconds_to_read(num_bytes))


def time_plain_step(name: str, context: int, **options: Any) -> None:
    """Time the steps of the standard workload, with `context` tokens of news before each prompt."""
    models = Models(TargetOptions(device="cpu", **options))
    method = our_method(models, drafter="none")
    engine = method.new_engine()  # It is kept, so that it reads the news only once.
    news = news_tokens(models)[:context]
    memory = MemorySpeed()

    step_seconds = []
    cached_tokens = []
    for prompt in standard_prompts(models):
        request = method.request([*news, *prompt], max_new_tokens=NEW_TOKENS)
        (answer,) = engine.generate([request])
        memory.sample()
        step_seconds += [round_.round_time for round_ in answer.rounds]
        cached_tokens += [len(request.prompt) + step for step in range(len(answer.rounds))]

    cache_bytes = models.decoder.token_bytes * statistics.fmean(cached_tokens)
    num_bytes = packed_bytes(cast(Any, models.decoder).model) + cache_bytes
    compare_with_reading(name, statistics.fmean(step_seconds), memory, num_bytes)


def time_draft_level() -> None:
    """Time every level that the default method asks the bundled head for.

    A round's first level includes reading the tokens that the last round accepted. An answer's very
    first level is left out, because it reads the whole prompt.
    """
    models = Models(TargetOptions(device="cpu"))
    method = our_method(models)
    prompts = standard_prompts(models)
    method.warm_up(prompts[0])
    assert method.speculation is not None
    drafter = cast(HeadDrafter, method.speculation.drafters["eagle"])
    memory = MemorySpeed()

    ask = MergedFrontier.ask
    answer_seconds: list[float] = []

    def timed_ask(frontier: MergedFrontier, name: str, count: int) -> None:
        started = time.perf_counter()
        ask(frontier, name, count)
        if name == "eagle":
            answer_seconds.append(time.perf_counter() - started)

    level_seconds = []
    with patch.object(MergedFrontier, "ask", timed_ask):
        for prompt in prompts:
            answer_seconds.clear()
            method.new_engine().generate([method.request(prompt, max_new_tokens=NEW_TOKENS)])
            memory.sample()
            level_seconds += answer_seconds[1:]

    num_bytes = packed_bytes(drafter.head, *drafter.output_layers)
    name = "a level of the bundled head"
    compare_with_reading(name, statistics.fmean(level_seconds), memory, num_bytes)


def seconds_to_run(*arguments: str) -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
    return time.perf_counter() - started


def time_start() -> None:
    generate = ("-m", "eagle", "generate", "Hi", "--max-new-tokens", "4")
    seconds_to_run(*generate)  # This fills the caches.
    our_seconds = []
    torch_seconds = []
    for _ in range(STARTS):
        our_seconds.append(seconds_to_run(*generate))
        torch_seconds.append(seconds_to_run("-c", "import torch"))

    name = "`eagle generate Hi --max-new-tokens 4`"
    floor_seconds = statistics.median(torch_seconds)
    print_comparison(name, statistics.median(our_seconds), "`import torch`", floor_seconds)


def main() -> None:
    print_header("", "Milliseconds", "The floor's milliseconds", "Over the floor")
    time_start()
    time_draft_level()
    time_plain_step("a plain step", context=0)
    long_name = f"a plain step after {LONG_CONTEXT:,} tokens"
    time_plain_step(long_name, LONG_CONTEXT)
    time_plain_step("the same with `--cache-dtype bfloat16`", LONG_CONTEXT, cache_dtype="bfloat16")


if __name__ == "__main__":
    main()
