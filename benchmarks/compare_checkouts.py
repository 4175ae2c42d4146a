"""Compare this checkout's speed and peak memory with those of another checkout.

The two checkouts take turns, so a machine that slows down affects both alike. Both run in this
Python environment, and only through the documented API and commands.

    git worktree add ../released dc862ec
    python benchmarks/compare_checkouts.py ../released questions.jsonl conversations.jsonl

Any flag that this script does not know is passed on to `eagle train`.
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
from pathlib import Path
from typing import Any, NamedTuple

THIS_CHECKOUT = Path(__file__).resolve().parents[1]
NEW_TOKENS = 128
TRAINING_STEPS = 40
WARM_UP_STEPS = 3
DRAFTERS = {"plain": "none", "default": "auto"}
LARGE_BATCH = 16
KILOBYTES_PER_GIGABYTE = 1e9 / 1024


class Measurement(NamedTuple):
    """One timed piece of work in one checkout."""

    tokens: int
    seconds: float
    peak_gigabytes: float = 0.0
    token_ids: list[list[int]] | None = None


def sides_in_turn(turn: int) -> tuple[int, int]:
    """Return the order in which the two checkouts run. Each goes first in every other turn."""
    return (0, 1) if turn % 2 == 0 else (1, 0)


def start_python(checkout: Path, *arguments: object, **pipes: Any) -> "subprocess.Popen[str]":
    """Start a Python process that imports `eagle` from `checkout`."""
    command = [sys.executable, "-P", *map(str, arguments)]
    # With the default threads, each side would take the other's turns for a busy neighbour.
    threads = {"OMP_NUM_THREADS": str(os.cpu_count())}
    environment = threads | dict(os.environ) | {"PYTHONPATH": str(checkout)}
    return subprocess.Popen(command, env=environment, text=True, **pipes)


def report(name: str, measurements: list[list[Measurement]]) -> None:
    """Print both checkouts' speeds, their ratio, and their peak memory."""
    speeds = []
    peaks = []
    for side in measurements:
        tokens = sum(measurement.tokens for measurement in side)
        seconds = sum(measurement.seconds for measurement in side)
        speeds.append(tokens / seconds)
        peaks.append(max(measurement.peak_gigabytes for measurement in side))
    print(
        f"{name}: {speeds[0]:.1f} and {speeds[1]:.1f} tokens/s, {speeds[0] / speeds[1]:.3f}x; "
        f"{peaks[0]:.3f} and {peaks[1]:.3f} GB",
        flush=True,
    )


# Decoding


def serve_as_worker() -> None:
    """Answer each line of standard input, which holds a drafter's name and a batch of prompts."""
    import eagle

    model = eagle.load(max_new_tokens=NEW_TOKENS)
    for line in sys.stdin:
        drafter, prompts = json.loads(line)
        started = time.perf_counter()
        answers = model.generate(prompts, drafter=drafter, batch_size=len(prompts))
        seconds = time.perf_counter() - started

        token_ids = [answer.token_ids for answer in answers]
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / KILOBYTES_PER_GIGABYTE
        measurement = Measurement(sum(map(len, token_ids)), seconds, peak, token_ids)
        print(json.dumps(measurement._asdict()), flush=True)


def ask(worker: "subprocess.Popen[str]", drafter: str, prompts: list[str]) -> Measurement:
    """Let a process that runs `serve_as_worker` decode one batch."""
    assert worker.stdin is not None
    assert worker.stdout is not None
    print(json.dumps([drafter, prompts]), file=worker.stdin, flush=True)
    return Measurement(**json.loads(worker.stdout.readline()))


def compare_decoding(checkouts: list[Path], prompts: list[str], repeats: int) -> None:
    """Time plain and speculative decoding, one prompt at a time and in large batches."""
    workers = [
        start_python(checkout, __file__, "--worker", stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        for checkout in checkouts
    ]
    # A large batch takes all the prompts at once, so it is repeated more often.
    for rows, passes in ((1, repeats), (LARGE_BATCH, 3 * repeats)):
        batches = [prompts[start : start + rows] for start in range(0, len(prompts), rows)]
        for name, drafter in DRAFTERS.items():
            for worker in workers:
                ask(worker, drafter, batches[0])  # This call warms up, and is not counted.

            measurements: list[list[Measurement]] = [[], []]
            for turn, batch in enumerate(batches * passes):
                for side in sides_in_turn(turn):
                    measurements[side].append(ask(workers[side], drafter, batch))

            pairs = list(zip(*measurements, strict=True))
            num_same = sum(ours.token_ids == theirs.token_ids for ours, theirs in pairs)
            agreement = f"same ids in {num_same} of {len(pairs)}"
            report(f"{name} decoding, {rows} at a time ({agreement})", measurements)
    for worker in workers:
        worker.communicate()


# Training


class PausedTraining:
    """A training run that is stopped by a signal whenever it is not being timed."""

    def __init__(self, checkout: Path, output: Path, flags: list[object]) -> None:
        self._checkout = checkout
        self._log = output / "training" / "metrics.jsonl"
        flags = [*flags, "--output-dir", output, "--max-steps", TRAINING_STEPS]
        self._process = start_python(checkout, "-m", "eagle", "train", *flags)

    def run_until(self, step: int) -> dict[str, Any]:
        """Let the run continue until it has logged `step`, and return that line of its log."""
        self._process.send_signal(signal.SIGCONT)
        while not self._log.exists() or self._log.read_text().count("\n") < step:
            if self._process.poll():
                raise SystemExit(f"training failed in {self._checkout}")
            time.sleep(0.01)
        self._process.send_signal(signal.SIGSTOP)
        return json.loads(self._log.read_text().splitlines()[step - 1])

    def time_step(self, step: int) -> Measurement:
        started = time.perf_counter()
        logged = self.run_until(step)
        return Measurement(logged["tokens"], time.perf_counter() - started)

    def end(self) -> None:
        self._process.kill()
        self._process.wait()


def compare_training(checkouts: list[Path], data: Path, flags: list[str]) -> None:
    """Time two training runs that take one step each in turn."""
    measurements: list[list[Measurement]] = [[], []]
    runs: list[PausedTraining] = []
    with tempfile.TemporaryDirectory() as folder:
        try:
            for side, checkout in enumerate(checkouts):
                run = PausedTraining(checkout, Path(folder, str(side)), ["--data", data, *flags])
                runs.append(run)
                run.run_until(WARM_UP_STEPS)

            for step in range(WARM_UP_STEPS + 1, TRAINING_STEPS):
                for side in sides_in_turn(step):
                    measurements[side].append(runs[side].time_step(step))

            # The last step also evaluates the head, so it is not timed. It logs the peak memory.
            for side, run in enumerate(runs):
                peak = run.run_until(TRAINING_STEPS)["peak_memory_gb"]
                measurements[side].append(Measurement(tokens=0, seconds=0.0, peak_gigabytes=peak))
        finally:
            for run in runs:
                run.end()
    report(" ".join(["training", *flags]), measurements)


# Distilling


@cache
def default_tokenizer() -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


def time_distilling(checkout: Path) -> Measurement:
    """Time one whole run of `eagle distill`, including the start of Python."""
    sizes = ["--count", 64, "--max-new-tokens", NEW_TOKENS, "--max-prompt-tokens", 48]
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "data.jsonl")
        started = time.perf_counter()
        process = start_python(checkout, "-m", "eagle", "distill", "-o", output, *sizes)
        _, _, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        lines = output.read_text(encoding="utf-8").splitlines()

    answers = [json.loads(line)["messages"][-1]["content"] for line in lines]
    tokens = sum(len(default_tokenizer().encode(answer)) for answer in answers)
    return Measurement(tokens, seconds, usage.ru_maxrss / KILOBYTES_PER_GIGABYTE)


def compare_distilling(checkouts: list[Path], repeats: int) -> None:
    measurements: list[list[Measurement]] = [[], []]
    for turn in range(repeats):
        for side in sides_in_turn(turn):
            measurements[side].append(time_distilling(checkouts[side]))
    report("distilling", measurements)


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
    checkouts = [THIS_CHECKOUT, options.other.resolve()]

    if options.only in (None, "decoding"):
        lines = options.questions.read_text(encoding="utf-8").splitlines()
        prompts = [json.loads(line)["turns"][0] for line in lines[::5]]
        compare_decoding(checkouts, prompts, options.repeats)
    if options.only in (None, "distilling"):
        compare_distilling(checkouts, options.repeats)
    if options.only in (None, "training"):
        compare_training(checkouts, options.data, training_flags)


if __name__ == "__main__":
    if sys.argv[1:] == ["--worker"]:
        serve_as_worker()
    else:
        main()
