"""Compare this checkout's speed and peak memory with another checkout's, interleaved.

Both run in this Python environment, through the released API and commands only.

    git worktree add ../old a62c78a
    python benchmarks/compare_checkouts.py ../old questions.jsonl conversations.jsonl
"""

import argparse
import json
import os
import resource
import signal
import subprocess
import sys
import tempfile
import time
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parents[1]
NEW_TOKENS, TRAINING_STEPS, WARM_UP_STEPS = 128, 40, 3
METHODS = {"plain": "none", "default": "auto"}
ROWS = 16


def decode_on_request() -> None:
    """Answer each line of standard input, which holds a drafter's name and a batch of prompts."""
    import eagle

    model = eagle.load(max_new_tokens=NEW_TOKENS)
    for line in sys.stdin:
        drafter, prompts = json.loads(line)
        started = time.perf_counter()
        answers = model.generate(prompts, drafter=drafter, batch_size=len(prompts))
        seconds, tokens = time.perf_counter() - started, [each.token_ids for each in answers]
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
        print(json.dumps({"ids": tokens, "seconds": seconds, "peak": peak}), flush=True)


def start(checkout: Path, *arguments: object, **pipes: Any) -> "subprocess.Popen[str]":
    command = [sys.executable, "-P", *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    return subprocess.Popen(command, env=environment, text=True, **pipes)


def compare_decoding(checkouts: list[Path], prompts: list[str], repeats: int) -> None:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    workers = [start(checkout, __file__, "--worker", **pipes) for checkout in checkouts]

    def ask(side: int, method: str, prompt: list[str]) -> dict[str, Any]:
        worker = workers[side]
        assert worker.stdin is not None
        assert worker.stdout is not None
        print(json.dumps([method, prompt]), file=worker.stdin, flush=True)
        answer = json.loads(worker.stdout.readline())
        return answer | {"tokens": sum(map(len, answer["ids"]))}

    for rows, (name, method) in product((1, ROWS), METHODS.items()):
        batches = [prompts[start : start + rows] for start in range(0, len(prompts), rows)]
        for side in (0, 1):
            ask(side, method, batches[0])  # This warms up.
        runs: list[list[dict[str, Any]]] = [[], []]
        for turn, prompt in enumerate(batches * (repeats if rows == 1 else 3 * repeats)):
            for side in (turn % 2, 1 - turn % 2):
                runs[side].append(ask(side, method, prompt))
        same = sum(ours["ids"] == theirs["ids"] for ours, theirs in zip(*runs, strict=True))
        report(f"{name} decoding, {rows} at a time (same ids in {same} of {len(runs[0])})", runs)
    for worker in workers:
        worker.communicate()


def compare_training(checkouts: list[Path], data: Path, flags: list[str]) -> None:
    """The two runs take one step each in turn. The other run is stopped meanwhile."""
    with tempfile.TemporaryDirectory() as folder:
        logs = [Path(folder, str(side), "training", "metrics.jsonl") for side in (0, 1)]
        trainers: list[subprocess.Popen[str]] = []

        def run_until(side: int, step: int) -> dict[str, Any]:
            trainer, log, started = trainers[side], logs[side], time.perf_counter()
            trainer.send_signal(signal.SIGCONT)
            while not log.exists() or log.read_text().count("\n") < step:
                if trainer.poll():
                    raise SystemExit(f"training failed in {checkouts[side]}")
                time.sleep(0.01)
            trainer.send_signal(signal.SIGSTOP)
            line = json.loads(log.read_text().splitlines()[step - 1])
            return line | {"seconds": time.perf_counter() - started}

        runs: list[list[dict[str, Any]]] = [[], []]
        try:
            for side, checkout in enumerate(checkouts):
                options = ["--data", data, "--output-dir", Path(folder, str(side)), *flags]
                options += ["--max-steps", TRAINING_STEPS]
                trainers.append(start(checkout, "-m", "eagle", "train", *options))
                run_until(side, WARM_UP_STEPS)
            for step in range(WARM_UP_STEPS + 1, TRAINING_STEPS):
                for side in (step % 2, 1 - step % 2):
                    runs[side].append(run_until(side, step) | {"peak": 0.0})
            for side in (0, 1):  # The last step also evaluates the head, and logs the peak memory.
                runs[side][-1]["peak"] = run_until(side, TRAINING_STEPS)["peak_memory_gb"]
        finally:
            for trainer in trainers:
                trainer.kill()
                trainer.wait()
    report(" ".join(["training", *flags]), runs)


def compare_distilling(checkouts: list[Path], repeats: int) -> None:
    """Each run is timed whole, from starting Python, and the two take turns."""
    runs: list[list[dict[str, Any]]] = [[], []]
    for turn in range(repeats):
        for side in (turn % 2, 1 - turn % 2):
            with tempfile.TemporaryDirectory() as folder:
                output, started = Path(folder, "data.jsonl"), time.perf_counter()
                sizes = ["--count", 64, "--max-new-tokens", NEW_TOKENS, "--max-prompt-tokens", 48]
                process = start(checkouts[side], "-m", "eagle", "distill", "-o", output, *sizes)
                usage = os.wait4(process.pid, 0)[2]
                seconds, lines = time.perf_counter() - started, output.read_text().splitlines()
            answers = [json.loads(line)["messages"][-1]["content"] for line in lines]
            tokens = sum(len(tokenizer().encode(answer)) for answer in answers)
            runs[side].append({"tokens": tokens, "seconds": seconds, "peak": usage.ru_maxrss / 1e6})
    report("distilling", runs)


@cache
def tokenizer() -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


def report(name: str, runs: list[list[dict[str, Any]]]) -> None:
    ours, theirs = (sum(e["tokens"] for e in run) / sum(e["seconds"] for e in run) for run in runs)
    peaks = " and ".join(f"{max(each['peak'] for each in run):.3f}" for run in runs)
    print(f"{name}: {ours:.1f} and {theirs:.1f} tokens/s, {ours / theirs:.3f}x; {peaks} GB")


def main() -> None:
    parser = argparse.ArgumentParser(description="Each line shows this checkout, then the other.")
    parser.add_argument("other", type=Path, help="The other checkout.")
    parser.add_argument("questions", type=Path, help="MT-bench's file. Every fifth one is asked.")
    parser.add_argument("data", type=Path, help="A file of training conversations.")
    parser.add_argument("--repeats", type=int, default=2, help="How often to ask each question.")
    parser.add_argument(
        "--only", choices=["decoding", "distilling", "training"], help="Run only this part."
    )
    options, training_flags = parser.parse_known_args()
    checkouts = [HERE, options.other.resolve()]
    if options.only in (None, "decoding"):
        lines = options.questions.read_text(encoding="utf-8").splitlines()[::5]
        compare_decoding(checkouts, [json.loads(e)["turns"][0] for e in lines], options.repeats)
    if options.only in (None, "distilling"):
        compare_distilling(checkouts, options.repeats)
    if options.only in (None, "training"):
        compare_training(checkouts, options.data, training_flags)


if __name__ == "__main__":
    decode_on_request() if sys.argv[1:] == ["--worker"] else main()
