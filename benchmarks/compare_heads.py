"""Train several heads on the same data for the same time, and compare them on held-out prompts.

    PYTHONPATH=examples python benchmarks/compare_heads.py configs/comparisons/heads.toml \\
        --data data --test-data held-out

A few timed steps of each head decide how many steps fill its minutes. The trained heads' tau is
then replayed on one fixed tree, and their speeds come from one interleaved run. Running the same
command again continues an interrupted comparison.
"""

import json
import math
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
from eagle.evaluation.report.formatting import format_with_interval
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
"""Options by their names."""

_TIMED_STEPS = 4
_EVALUATIONS = 3  # Each head is saved and evaluated this many times during its training.
_REQUIRED_SECTIONS = {"minutes", "training", "heads", "tau", "speed"}
_COLUMNS = (
    "Head",
    "Minutes",
    "Tokens seen",
    "Agreement",
    "tau",
    "From the best tau",
    "Tokens/s",
    "Over plain decoding",
)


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
    """The heads of one TOML file, and the folder in which they are trained and compared."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._folder = options.output_dir
        self._plan = read_toml(options.file)
        missing = _REQUIRED_SECTIONS - self._plan.keys()
        require(not missing, f"{options.file} lacks {', '.join(sorted(missing))}")

        feature_dir = options.feature_dir if options.feature_dir else self._folder / "features"
        shared_values = {
            **self._as_options(self._plan["training"]),
            "data": options.data,
            "test_data": options.test_data,
            "feature_dir": str(feature_dir),
            **flat_values(options.target),
        }
        self._values_by_head = {
            name: shared_values | self._as_options(section)
            for name, section in self._plan["heads"].items()
        }

        # A wrong option is refused before any head is trained.
        for name in self._values_by_head:
            self._train_options(name)
        self._record_plan()

    def train(self) -> None:
        """Train each head that is not finished yet."""
        models = Models(self._options.target)
        for name, steps in self._steps_by_head(models).items():
            is_finished = (self._folder / name / "config.json").exists()
            if not is_finished:
                save_every = math.ceil(steps / _EVALUATIONS)
                options = self._train_options(name, max_steps=steps, save_every=save_every)
                run_training(options, models)

    def table(self) -> str:
        """Decode the held-out prompts with each head, and return the results as Markdown."""
        model = eagle.load(**flat_values(self._options.target))
        question_file = self._write_questions()
        tau_runs = self._sweep(model, question_file, "tau", replay=True)
        speed_runs = self._sweep(model, question_file, "speed")
        best_run = max(tau_runs, key=lambda run: run["tau"])

        rows = [list(_COLUMNS), ["---"] * len(_COLUMNS)]
        runs = zip(self._values_by_head, tau_runs, speed_runs, strict=True)
        for name, tau_run, speed_run in runs:
            gap_to_best = ""
            if tau_run is not best_run:
                gap = difference(tau_run["file"], best_run["file"])
                gap_to_best = _with_interval(gap, "tau_difference")
            row = [
                name,
                *self._training_cells(name),
                _with_interval(tau_run, "tau"),
                gap_to_best,
                f"{speed_run['tokens_per_second']:.0f}",
                _with_interval(speed_run, "speedup"),
            ]
            rows.append(row)
        return "".join(f"| {' | '.join(row)} |\n" for row in rows)

    def _sweep(
        self, model: eagle.Model, question_file: Path, section: str, **sweep_options: Any
    ) -> list[Summary]:
        """Decode with every head as the file's `section` says, and return a summary for each."""
        grid = []
        for name, values in self._values_by_head.items():
            folder = str(self._folder / name)
            grid.append({"drafter": "head", "head": values.get("head"), "ea_model_path": folder})

        options = self._as_options(self._plan[section]) | {"output_dir": self._folder / section}
        runs = model.sweep(grid, question_file=question_file, **options, **sweep_options)
        # A sweep also returns its baseline, which is the run that is its own base.
        return [run for run in runs if run["file"] != run["base_file"]]

    def _steps_by_head(self, models: Models) -> dict[str, int]:
        """Return how many steps fill each head's minutes. They are measured once, and then kept."""
        path = self._folder / "steps.json"
        if not path.exists():
            budget_seconds = 60 * self._plan["minutes"]
            steps = {
                name: max(1, round(budget_seconds / seconds))
                for name, seconds in self._seconds_per_step(models).items()
            }
            _write(path, json.dumps(steps))
        return dict(read_json(path))

    def _seconds_per_step(self, models: Models) -> dict[str, float]:
        """Time a few training steps of each head. The heads take turns, so they share any noise."""
        trainers = {}
        for name in self._values_by_head:
            setup = Setup(self._train_options(name), models)
            if isinstance(setup.features, CachedFeatures):
                setup.features.capture()
            trainers[name] = Trainer(setup, TorchOptimizer())
            trainers[name].train_step()  # The first step warms up, and is not timed.

        seconds = dict.fromkeys(trainers, 0.0)
        for _ in range(_TIMED_STEPS):
            for name, trainer in trainers.items():
                started = time.perf_counter()
                trainer.train_step()
                seconds[name] += (time.perf_counter() - started) / _TIMED_STEPS
        return seconds

    def _training_cells(self, name: str) -> list[str]:
        """Return a head's minutes of training, its tokens seen, and its agreement.

        The agreement is level 0's top-1 accuracy on held-out text, at each evaluation.
        """
        log = self._folder / name / "training" / "metrics.jsonl"
        steps = [json.loads(line) for line in log.read_text().splitlines()]
        minutes = sum(step["seconds"] for step in steps) / 60
        tokens = sum(step["tokens"] for step in steps)
        evaluations = [step["held_out"] for step in steps if "held_out" in step]
        agreements = [f"{evaluation['accuracy'][0]:.1%}" for evaluation in evaluations]
        return [f"{minutes:.1f}", f"{tokens / 1e6:.2f}M", ", ".join(agreements)]

    def _write_questions(self) -> Path:
        """Write the first turn of each held-out conversation as a question file, and return it."""
        lines = []
        for _, conversation in read_conversations(self._options.test_data, Skipped()):
            lines.append(json.dumps({"turns": conversation.script.turns[:1]}) + "\n")
        path = self._folder / "questions.jsonl"
        _write(path, "".join(lines))
        return path

    def _record_plan(self) -> None:
        """Store the heads' options, or refuse other options than those that are stored.

        A finished head is not trained again, so a rerun with other options would mislabel it.
        """
        path = self._folder / "plan.json"
        text = json.dumps([self._plan["minutes"], self._values_by_head], default=str)
        require(
            not path.exists() or path.read_text() == text,
            f"{self._folder} holds a comparison with other options; choose another --output-dir",
        )
        _write(path, text)

    def _train_options(self, name: str, **overrides: Any) -> TrainOptions:
        values = self._values_by_head[name] | {"output_dir": self._folder / name} | overrides
        return make_options(TrainOptions, values, f"{self._options.file}, for {name}", "train")

    def _as_options(self, section: Values) -> Values:
        """Read a table of the TOML file as options."""
        return as_options(section, self._options.file)


def _with_interval(figures: Summary, key: str) -> str:
    """Format one of `figures` together with its confidence interval."""
    return format_with_interval(figures[key], figures["intervals"][key])


def _write(path: Path, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text)


def command(arguments: Sequence[str], program: str) -> None:
    options = parse(Options, arguments, program)
    comparison = Comparison(options)
    comparison.train()
    if options.train_only:
        return
    table = comparison.table()
    _write(options.output_dir / "table.md", table)
    print(table, end="")


main = as_main(command, "compare_heads.py")

if __name__ == "__main__":
    sys.exit(main())
