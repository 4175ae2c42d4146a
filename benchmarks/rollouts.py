"""Measure rollouts for reinforcement learning, on SmolLM2-135M-Instruct under real TRL.

    python benchmarks/rollouts.py speed       # a step's rollouts, beside TRL's own generation
    python benchmarks/rollouts.py update      # an update, beside a save and a load
    python benchmarks/rollouts.py run FOLDER  # a GRPO run, with a frozen and an adapting head

docs/reference/performance.md holds the results.
"""

import argparse
import gc
import random
import runpy
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import psutil
import torch
import transformers
from racing import (
    Result,
    print_header,
    print_row,
    race,
    same_ids_cell,
    speedup_cell,
    totals_of,
)

import eagle
from eagle.evaluation import plots, stats
from eagle.evaluation.analysis.metrics import Totals
from eagle.evaluation.questions.reader import QuestionOptions, read_questions
from eagle.evaluation.report.formatting import format_with_interval
from eagle.rollouts import TrlRollouts

ROOT = Path(__file__).resolve().parents[1]
grpo = SimpleNamespace(**runpy.run_path(str(ROOT / "examples/grpo.py")))

GROUP_SIZE = 8
NEW_TOKENS = 192
WARM_UP_PROMPT = "Tell me a long story about a lighthouse keeper and her cat."
WARM_UP_TOKENS = 48
RUN_STEPS = 40
STEPS_PER_ROW = 10
UPDATE_TRIALS = 7

Prompts = Sequence[list[dict[str, str]]]


@torch.no_grad()
def nudge(policy: torch.nn.Module) -> None:
    """Move every weight as little as one optimizer step does. None then fits in 16 bits."""
    for parameter in policy.parameters():
        parameter.add_(torch.randn_like(parameter).sign(), alpha=1e-6)


def rollout_arm(trainer: Any, rollouts: TrlRollouts | None, steps: dict[int, int]) -> Any:
    """Return an arm that has the trainer generate one step's completions, as in training."""

    def generate(prompts: Prompts, max_new_tokens: int) -> Result:
        trainer.rollout_func = rollouts
        trainer.generation_config.max_new_tokens = max_new_tokens
        trainer.generation_kwargs["max_new_tokens"] = max_new_tokens
        # The step decides the seeds. A warm-up has its own, so that no drafter sees a sample twice.
        is_warm_up = max_new_tokens < NEW_TOKENS
        trainer.state.global_step = 0 if is_warm_up else steps[id(prompts)]

        started = time.perf_counter()
        completions = trainer._generate(prompts)[1]
        seconds = time.perf_counter() - started

        tokens = sum(map(len, completions))
        round_tokens = tokens - len(completions)
        tau = trainer._pending_metrics.pop("rollouts/tau", [1.0])[-1]
        return Result(completions, Totals(tokens, seconds, round(round_tokens / tau), round_tokens))

    return generate


def measure_speed(questions: list[str]) -> None:
    trainer = grpo.make_trainer(Path(tempfile.mkdtemp()), None, max_completion_length=NEW_TOKENS)
    nudge(trainer.model)

    print_header("", "Tokens/s", "tau", "Over TRL's own", "Over our plain decoding", "Same ids")
    for groups in (2, 1):
        conversations = [[{"role": "user", "content": question}] for question in questions]
        batches = [
            [prompt for prompt in conversations[start : start + groups] for _ in range(GROUP_SIZE)]
            for start in range(0, len(questions), groups)
        ]
        steps = {id(batch): step for step, batch in enumerate(batches, 1)}
        arms = {
            "TRL's own": rollout_arm(trainer, None, steps),
            "ours, plain": rollout_arm(trainer, TrlRollouts(drafter="none"), steps),
            "ours, the default": rollout_arm(trainer, TrlRollouts(), steps),
        }
        # Once in a run, the automatic tree measures its costs for each size of batch. A run has
        # hundreds of steps and this benchmark has few, so those measurements are made beforehand.
        for name in list(arms)[1:]:
            for rows in (1, 2, 4, 8, 16):
                arms[name]([[{"role": "user", "content": WARM_UP_PROMPT}]] * rows, WARM_UP_TOKENS)
        results = race(arms, batches, NEW_TOKENS)

        theirs, plain, _default = results.values()
        for name, arm_results in results.items():
            totals = totals_of(arm_results)
            is_default = arm_results is not theirs and arm_results is not plain
            print_row(
                f"{groups * GROUP_SIZE} rows, {name}",
                f"{totals.tokens_per_second:.1f}",
                f"{totals.tau:.2f}",
                "" if arm_results is theirs else speedup_cell(arm_results, theirs),
                speedup_cell(arm_results, plain) if is_default else "",
                same_ids_cell(arm_results, plain) if is_default else "",
            )


def measure_update() -> None:
    policy = transformers.AutoModelForCausalLM.from_pretrained(grpo.POLICY, dtype=torch.float32)
    options = {"ea_model_path": "bundled", "drafter": "head", "quantize_drafter": "int8"}
    model = eagle.load(base_model_path=policy, **options)

    def save_and_load() -> None:
        with tempfile.TemporaryDirectory() as folder:
            policy.save_pretrained(folder)
            model.tokenizer.save_pretrained(folder)
            eagle.load(base_model_path=folder, **options)

    arms = {"an update": lambda: model.update_weights(policy), "a save and a load": save_and_load}
    seconds: dict[str, list[float]] = {name: [] for name in arms}
    generator = random.Random(0)
    for _ in range(1 + UPDATE_TRIALS):
        nudge(policy)
        for name in generator.sample(list(arms), len(arms)):
            gc.collect()
            started = time.perf_counter()
            arms[name]()
            seconds[name].append(time.perf_counter() - started)

    update, reload = (statistics.median(times[1:]) for times in seconds.values())
    first_update = seconds["an update"][0]
    print(f"an update: {update:.3f} s; the first, which widens the weights: {first_update:.3f} s")
    print(f"a save and a load: {reload:.2f} s, of which an update is {update / reload:.3f}")

    megabytes = {}
    for count in range(1, 201):
        model.update_weights(policy)
        model.generate(["Hello."], n=2, max_new_tokens=4)
        if count in (20, 200):
            gc.collect()
            megabytes[count] = psutil.Process().memory_info().rss / 1e6
    print(
        f"memory after 20 more updates: {megabytes[20]:.0f} MB; after 200: {megabytes[200]:.0f} MB"
    )


def measure_run(folder: Path) -> None:
    """Train once. Every step's rollouts are written by each arm, and must all be equal."""
    folder = Path(tempfile.mkdtemp(dir=folder))
    chain = {"tree": "chain", "levels": 2}
    arms = {
        "plain": TrlRollouts(drafter="none"),
        "memory": TrlRollouts(answer_file=folder / "memory.jsonl", drafter="memory", **chain),
        "frozen": TrlRollouts(answer_file=folder / "frozen.jsonl", **chain),
        "adapting": TrlRollouts(
            answer_file=folder / "adapting.jsonl", adapt=folder / "head", **chain
        ),
    }
    metrics: dict[str, list[dict[str, float]]] = {name: [] for name in arms}
    generator = random.Random(0)

    def all_arms(prompts: Prompts, trainer: Any) -> Any:
        outputs = []
        for name in generator.sample(list(arms), len(arms)):
            outputs.append(arms[name](prompts, trainer))
            logged = trainer._pending_metrics
            metrics[name].append({key.removeprefix("rollouts/"): logged[key][0] for key in logged})
            logged.clear()
        if any(output != outputs[0] for output in outputs):
            raise AssertionError("the rollouts differ between the drafters")
        return outputs[0]

    trainer: Any = grpo.make_trainer(folder, all_arms, max_steps=RUN_STEPS, disable_tqdm=True)
    with redirect_stdout(sys.stderr):
        trainer.train()
    logs = [entry for entry in trainer.state.log_history if "reward" in entry]

    drafters = ("frozen", "adapting", "memory")
    print_header("Steps", "Reward", *(f"tau, {name}" for name in drafters), "Head's version")
    for start in range(0, RUN_STEPS, STEPS_PER_ROW):
        steps = slice(start, start + STEPS_PER_ROW)
        print_row(
            f"{start} to {steps.stop - 1}",
            f"{mean_of(logs[steps], 'reward'):.2f}",
            *(tau_cell(folder / f"{name}.jsonl", steps) for name in drafters),
            f"{metrics['adapting'][steps][-1]['head_version']:.0f}",
        )

    # The first step's time is left out, because it loads the models.
    seconds = {name: mean_of(metrics[name][1:], "seconds") for name in arms}
    print()
    print_header("Rollouts", "Seconds for a step", "Of which the update", "Of which learning")
    for name in arms:
        update = mean_of(metrics[name][1:], "update_seconds")
        learning = mean_of(metrics[name][1:], "learning_seconds") if name == "adapting" else 0
        print_row(name, f"{seconds[name]:.2f}", f"{update:.2f}", f"{learning:.2f}")
    rest = mean_of(logs[1:], "step_time") - sum(seconds.values())
    print_row("the rest of TRL's step", f"{rest:.2f}", "", "")

    summaries = [stats(folder / f"{name}.jsonl") for name in drafters]
    plots.by_step(*summaries).savefig(ROOT / "docs/images/rollouts.svg")


def mean_of(entries: Sequence[dict[str, float]], key: str) -> float:
    return statistics.fmean(entry[key] for entry in entries)


def tau_cell(answer_file: Path, steps: slice) -> str:
    """Return the tau of some consecutive steps, with its 95% interval."""
    lines = answer_file.read_text().splitlines(keepends=True)
    lines_per_step = len(lines) // RUN_STEPS
    part = answer_file.with_suffix(".part.jsonl")
    part.write_text("".join(lines[steps.start * lines_per_step : steps.stop * lines_per_step]))
    summary = stats(part)
    return format_with_interval(summary["tau"], summary["intervals"]["tau"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["speed", "update", "run"])
    parser.add_argument("folder", nargs="?", type=Path, help="Where `run` keeps its files.")
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()

    if options.part == "speed":
        questions = read_questions(QuestionOptions("mt_bench", question_step=5))
        measure_speed([question.turns[0] for question in questions])
    elif options.part == "update":
        measure_update()
    else:
        measure_run(options.folder)


if __name__ == "__main__":
    main()
