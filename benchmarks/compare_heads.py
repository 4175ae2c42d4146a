"""Train several heads on the same data for the same time, and compare them on held-out prompts.

    PYTHONPATH=examples python benchmarks/compare_heads.py configs/comparisons/heads.toml \\
        --data data --test-data held-out

Running the same command again continues an interrupted comparison.
"""

import json
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tyro.conf import Positional

import eagle
from eagle.cli.running import as_main, parse
from eagle.errors import require
from eagle.evaluation import difference
from eagle.evaluation.analysis.summary import Summary
from eagle.evaluation.report.display import bounded
from eagle.models.loaded import Models
from eagle.options import TargetOptions
from eagle.train.data.conversations import read_conversations
from eagle.train.data.features import CachedFeatures
from eagle.train.data.skipped import Skipped
from eagle.train.loop import run_training
from eagle.train.optimizers.pytorch import TorchOptimizer
from eagle.train.options import TrainOptions
from eagle.train.setup import Setup
from eagle.train.trainer import Trainer
from eagle.utils.files import atomic
from eagle.utils.option_files import as_options, flat_values, make_options, read_toml
from eagle.utils.records import read_json

Values = dict[str, Any]
_TIMED_STEPS = 4
_EVALUATIONS = 3


@dataclass(frozen=True)
class Options:
    """Train the heads of a TOML file for equal times, and print a table of tau and tokens/s."""

    file: Positional[Path]
    """The heads and their options. configs/comparisons/heads.toml is an example."""
    data: str
    """The conversations that every head trains on."""
    test_data: str
    """The held-out conversations. Their first turns are the prompts that judge the heads."""
    output_dir: Path = Path("comparison")
    """The folder for the heads, the answer files and the table."""
    feature_dir: Path | None = None
    """The cache of the target's features. The default is OUTPUT_DIR/features."""
    train_only: bool = False
    """Stop before the decoding is timed, which needs an idle machine."""
    target: TargetOptions = field(default_factory=TargetOptions)


class Comparison:
    def __init__(self, options: Options) -> None:
        self._options, self._folder = options, options.output_dir
        self._plan = plan = read_toml(options.file)
        missing = {"minutes", "training", "heads", "tau", "speed"} - plan.keys()
        require(not missing, f"{options.file} lacks {', '.join(sorted(missing))}")
        data = {"data": options.data, "test_data": options.test_data}
        data["feature_dir"] = str(options.feature_dir or self._folder / "features")
        shared = self._section(plan["training"]) | data | flat_values(options.target)
        self._heads = {name: shared | self._section(own) for name, own in plan["heads"].items()}
        self._keep_the_plan()

    def train(self) -> None:
        models = Models(self._options.target)
        for name, steps in self._steps(models).items():
            if not (self._folder / name / "config.json").exists():
                every = -(-steps // _EVALUATIONS)
                run_training(self._training(name, max_steps=steps, save_every=every), models)

    def table(self) -> str:
        """tau is replayed on one fixed tree. The speeds are from one interleaved run."""
        model, questions = eagle.load(**flat_values(self._options.target)), self._questions()
        grid = [
            {"drafter": "head", "head": own.get("head"), "ea_model_path": str(self._folder / name)}
            for name, own in self._heads.items()
        ]

        def sweep(measure: str, **how: Any) -> list[Summary]:
            own = self._section(self._plan[measure]) | {"output_dir": self._folder / measure}
            runs = model.sweep(grid, question_file=questions, **own, **how)
            return [run for run in runs if run["file"] != run["base_file"]]

        taus, speeds = sweep("tau", replay=True), sweep("speed")
        best = max(taus, key=lambda run: run["tau"])
        lines = [["Head", "Minutes", "Tokens seen", "Agreement", "tau", "From the best tau"]]
        lines[0] += ["Tokens/s", "Over plain decoding"]
        lines.append(["---"] * len(lines[0]))
        for name, tau, speed in zip(self._heads, taus, speeds, strict=True):
            gap = difference(tau["file"], best["file"])
            lines.append([name, *self._history(name), _figure(tau, "tau")])
            lines[-1].append("" if tau is best else _figure(gap, "tau_difference"))
            lines[-1] += [f"{speed['tokens_per_second']:.0f}", _figure(speed, "speedup")]
        return "".join(f"| {' | '.join(line)} |\n" for line in lines)

    def _steps(self, models: Models) -> dict[str, int]:
        """Time each head's steps in turn, and return how many of them fill its minutes."""
        if not (path := self._folder / "steps.json").exists():
            trainers = {}
            for name in self._heads:
                setup = Setup(self._training(name), models)
                if isinstance(setup.features, CachedFeatures):
                    setup.features.capture()
                trainers[name] = Trainer(setup, TorchOptimizer())
                trainers[name].train_step()  # This warms up.
            seconds = dict.fromkeys(trainers, 0.0)
            for _ in range(_TIMED_STEPS):
                for name, trainer in trainers.items():
                    started = time.perf_counter()
                    trainer.train_step()
                    seconds[name] += (time.perf_counter() - started) / _TIMED_STEPS
            budget = 60 * self._plan["minutes"]
            _write(path, json.dumps({n: max(1, round(budget / s)) for n, s in seconds.items()}))
        return dict(read_json(path))

    def _history(self, name: str) -> list[str]:
        """Return the minutes of training, the tokens seen, and the first level's agreements."""
        log = self._folder / name / "training" / "metrics.jsonl"
        steps = [json.loads(line) for line in log.read_text().splitlines()]
        curve = [f"{step['held_out']['accuracy'][0]:.1%}" for step in steps if "held_out" in step]
        seconds, tokens = (sum(step[key] for step in steps) for key in ("seconds", "tokens"))
        return [f"{seconds / 60:.1f}", f"{tokens / 1e6:.2f}M", ", ".join(curve)]

    def _questions(self) -> Path:
        rows = read_conversations(self._options.test_data, Skipped())
        lines = (json.dumps({"turns": each.script.turns[:1]}) + "\n" for _, each in rows)
        _write(path := self._folder / "questions.jsonl", "".join(lines))
        return path

    def _keep_the_plan(self) -> None:
        """A finished head is not trained again, so its options must not change."""
        path, plan = self._folder / "plan.json", [self._plan["minutes"], self._heads]
        text = json.dumps(plan, default=str)
        for name in self._heads:
            self._training(name)  # A wrong option is refused before any head is trained.
        require(
            not path.exists() or path.read_text() == text,
            f"{self._folder} holds a comparison with other options; choose another --output-dir",
        )
        _write(path, text)

    def _training(self, name: str, **more: Any) -> TrainOptions:
        values = self._heads[name] | {"output_dir": self._folder / name, **more}
        return make_options(TrainOptions, values, f"{self._options.file}, for {name}", "train")

    def _section(self, values: Values) -> Values:
        return as_options(values, self._options.file)


def _figure(run: Summary, key: str) -> str:
    return bounded(run[key], run["intervals"][key])


def _write(path: Path, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text)


def command(arguments: Sequence[str], program: str) -> None:
    options = parse(Options, arguments, program)
    comparison = Comparison(options)
    comparison.train()
    if not options.train_only:
        _write(options.output_dir / "table.md", table := comparison.table())
        print(table, end="")


main = as_main(command, "compare_heads.py")

if __name__ == "__main__":
    sys.exit(main())
