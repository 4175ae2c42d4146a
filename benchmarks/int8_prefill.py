"""Compare int8's prefill and perplexity at 1.7B with another checkout's, interleaved.

python benchmarks/int8_prefill.py ../old

Each checkout runs in a worker process, which reads a text as a line of JSON and answers with
[seconds, loss]. A worker runs its own checkout's copy of this script, because the way to call a
decoder differs between versions.
"""

import json
import math
import os
import sys
import time
from pathlib import Path
from subprocess import PIPE, Popen
from typing import NamedTuple

import torch
import torch.nn.functional as F

from eagle.core.target import prefill_text
from eagle.evaluation.questions.reader import QuestionOptions, read_questions
from eagle.models.loaded import Models
from eagle.options import TargetOptions

TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
CHUNK = 512  # Each text is cut to this many tokens.
NUM_CHUNKS = 8
MIN_CHARACTERS = 6 * CHUNK  # A text of this length surely fills a chunk.
THIS_CHECKOUT = Path(__file__).resolve().parents[1]


class Measurement(NamedTuple):
    """The time to prefill one chunk, and the mean loss on its second half."""

    seconds: float
    loss: float


@torch.inference_mode()
def run_worker() -> None:
    """Measure each text from standard input. Its second half is scored, as in llama-perplexity."""
    models = Models(TargetOptions(TARGET, device="cpu", quantize="int8"))
    decoder = models.decoder
    half = CHUNK // 2
    for line in sys.stdin:
        ids = torch.tensor(models.target.chat.encode(json.loads(line))[:CHUNK])
        started = time.perf_counter()
        features = prefill_text(decoder, ids).features
        seconds = time.perf_counter() - started

        logits = decoder.logits(features[0, half:-1])
        loss = F.cross_entropy(logits, ids[half + 1 :])
        print(json.dumps([seconds, float(loss)]), flush=True)


class Worker:
    """A process that measures texts with one checkout's code."""

    def __init__(self, checkout: Path) -> None:
        script = checkout / "benchmarks" / Path(__file__).name
        command = [sys.executable, "-P", str(script), "--worker"]
        environment = os.environ | {"PYTHONPATH": str(checkout)}
        self._process = Popen(command, env=environment, text=True, stdin=PIPE, stdout=PIPE)

    def measure(self, text: str) -> Measurement:
        assert self._process.stdout is not None
        print(json.dumps(text), file=self._process.stdin, flush=True)
        seconds, loss = json.loads(self._process.stdout.readline())
        return Measurement(seconds, loss)

    def close(self) -> None:
        self._process.communicate()


def tokens_per_second(measurements: list[Measurement]) -> float:
    return CHUNK * len(measurements) / sum(chunk.seconds for chunk in measurements)


def perplexity(measurements: list[Measurement]) -> float:
    return math.exp(sum(chunk.loss for chunk in measurements) / len(measurements))


def main(other_checkout: Path) -> None:
    questions = read_questions(QuestionOptions("spec_bench"))
    first_turns = [question.turns[0] for question in questions]
    long_texts = [text for text in first_turns if len(text) > MIN_CHARACTERS]

    this = Worker(THIS_CHECKOUT)
    other = Worker(other_checkout.resolve())
    measurements: dict[Worker, list[Measurement]] = {this: [], other: []}
    order = [this, other]
    for worker in order:
        worker.measure(long_texts[0])  # This warms up.
    for text in long_texts[1 : 1 + NUM_CHUNKS]:
        order.reverse()  # The two take turns to go first.
        for worker in order:
            measurements[worker].append(worker.measure(text))
    for worker in order:
        worker.close()

    speed = tokens_per_second(measurements[this])
    other_speed = tokens_per_second(measurements[other])
    print(
        f"prefill: {speed:.0f} tokens/s, and the other checkout {other_speed:.0f}: "
        f"{speed / other_speed:.2f}x"
    )
    print(
        f"perplexity: {perplexity(measurements[this]):.3f}, "
        f"and the other checkout {perplexity(measurements[other]):.3f}"
    )


if __name__ == "__main__":
    if sys.argv[1] == "--worker":
        run_worker()
    else:
        main(Path(sys.argv[1]))
