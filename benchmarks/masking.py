"""Measure the time and the memory of reading and masking training conversations.

    python benchmarks/masking.py

Two data sets are read, one ten times as large as the other, which shows how the cost grows. Each
is read in a process of its own, so that its peak memory is its own.
"""

import json
import multiprocessing
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from eagle.models.opening import open_target
from eagle.options import TargetOptions
from eagle.train.data.reading import TrainingData
from eagle.train.options import DataOptions, Hyperparameters
from eagle.utils.terminal import peak_memory_gb

COUNTS = (500, 5000)  # These are the numbers of conversations in the two data sets.
TURNS = 3
# This template drops earlier thoughts, so each of a conversation's turns is a sequence of its own.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content and loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def messages(number: int) -> Iterator[dict[str, Any]]:
    """Yield the messages of one made-up conversation, whose answers have thoughts."""
    for turn in range(TURNS):
        sentence = f"Row {number} has turn {turn}, whose product is {number * turn}. "
        yield {"role": "user", "content": sentence * 2}
        yield {"role": "assistant", "reasoning_content": sentence * 6, "content": sentence * 4}


def measure(count: int) -> tuple[float, float | None]:
    """Return the seconds and the peak gigabytes of reading `count` conversations."""
    target = open_target(TargetOptions(), TEMPLATE)
    target.chat.template.require()  # This loads the tokenizer, which is not to be timed.
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "data.jsonl"
        with path.open("w", encoding="utf-8") as file:
            for number in range(count):
                file.write(json.dumps({"messages": list(messages(number))}) + "\n")

        started = time.perf_counter()
        TrainingData(DataOptions(str(path)), Hyperparameters(), target, 0, audits=0)
        return time.perf_counter() - started, peak_memory_gb()


def main() -> None:
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        results = pool.map(measure, COUNTS, chunksize=1)

    first_seconds, _ = results[0]
    for count, (seconds, memory_gb) in zip(COUNTS, results, strict=True):
        print(f"{count} rows: {seconds:.1f} s, {seconds / first_seconds:.1f}x, {memory_gb:.2f} GB")


if __name__ == "__main__":
    main()
