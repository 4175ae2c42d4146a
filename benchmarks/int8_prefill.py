"""Compare int8's prefill and perplexity at 1.7B with another checkout's, interleaved.

python benchmarks/int8_prefill.py ../old
"""

import json
import math
import os
import sys
import time
from pathlib import Path
from subprocess import PIPE, Popen
from typing import Any

import torch
import torch.nn.functional as F

from eagle.core.target import prefill_text
from eagle.evaluation.questions.reader import QuestionOptions, read_questions
from eagle.models.loaded import Models
from eagle.options import TargetOptions

TARGET, CHUNK, CHUNKS = "HuggingFaceTB/SmolLM2-1.7B-Instruct", 512, 8


@torch.inference_mode()
def read_on_request() -> None:
    """The second half of each chunk is scored, as in llama-perplexity."""
    models = Models(TargetOptions(TARGET, device="cpu", quantize="int8"))
    decoder: Any = models.decoder
    for line in sys.stdin:
        ids = torch.tensor(models.target.chat.encode(json.loads(line))[:CHUNK])
        started = time.perf_counter()
        features = prefill_text(decoder, ids).features
        seconds = time.perf_counter() - started
        logits = decoder.logits(features[0, CHUNK // 2 : -1])
        loss = F.cross_entropy(logits, ids[CHUNK // 2 + 1 :])
        print(json.dumps([seconds, float(loss)]), flush=True)


def main() -> None:
    questions = read_questions(QuestionOptions("spec_bench"))
    texts = [each.turns[0] for each in questions if len(each.turns[0]) > 6 * CHUNK][: CHUNKS + 1]
    command = [sys.executable, "-P", __file__, "--worker"]
    checkouts = Path(__file__).resolve().parents[1], Path(sys.argv[1]).resolve()
    workers = [
        Popen(command, env=os.environ | {"PYTHONPATH": str(at)}, text=True, stdin=PIPE, stdout=PIPE)
        for at in checkouts
    ]
    results: list[list[list[float]]] = [[], []]
    for number, text in enumerate(texts):
        for side in (number % 2, 1 - number % 2):
            print(json.dumps(text), file=workers[side].stdin, flush=True)
            results[side].append(json.loads(next(workers[side].stdout or iter(""))))
    for worker in workers:
        worker.communicate()
    ours, theirs = (CHUNKS * CHUNK / sum(seconds for seconds, _ in own[1:]) for own in results)
    losses = [f"{math.exp(sum(loss for _, loss in own[1:]) / CHUNKS):.3f}" for own in results]
    print(
        f"prefill: {ours:.0f} tokens/s, and the other checkout {theirs:.0f}: {ours / theirs:.2f}x"
    )
    print(f"perplexity: {losses[0]}, and the other checkout {losses[1]}")


if __name__ == "__main__":
    read_on_request() if sys.argv[1] == "--worker" else main()
