"""Measure task accuracy against tau under each acceptance rule.

    python benchmarks/accuracy.py

The task is seeded arithmetic, answered at temperature 1. The table shows what the lossy `typical`
rule gains in tau and loses in accuracy. The last lines compare two lossless rules by their tau.
docs/reference/performance.md holds the results.
"""

import json
import operator
import random
import tempfile
from pathlib import Path
from typing import Any

import eagle
from eagle.evaluation import difference, score
from eagle.evaluation.report.formatting import format_with_interval

NUM_QUESTIONS = 160
OPERATIONS = {"What is {} + {}?": operator.add, "What is {} times {}?": operator.mul}
TYPICAL_THRESHOLDS = (0.3, 0.09, 0.01)
CHAIN: dict[str, Any] = {"tree": "chain", "levels": 4}
TREE: dict[str, Any] = {"tree_choices": [[0], [1], [0, 0], [0, 1], [0, 0, 0]]}


class Evaluator:
    """Answers the same questions under different options, and keeps the files in one folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._question_file = folder / "questions.jsonl"
        write_questions(self._question_file)
        self._model = eagle.load(max_new_tokens=48, temperature=1)

    def run(self, name: str, **options: Any) -> Path:
        """Answer every question with `options`, and return the answer file."""
        answer_file = self._folder / f"{name}.jsonl"
        self._model.evaluate(
            question_file=self._question_file, answer_file=answer_file, batch_size=32, **options
        )
        return answer_file


def write_questions(path: Path) -> None:
    """Write sums and products of small numbers, each with its right answer."""
    generator = random.Random(0)
    lines = []
    for _ in range(NUM_QUESTIONS):
        form = generator.choice(list(OPERATIONS))
        first = generator.randint(2, 12)
        second = generator.randint(2, 12)
        operation = OPERATIONS[form]
        question = {"turns": [form.format(first, second)], "reference": operation(first, second)}
        lines.append(json.dumps(question) + "\n")
    path.write_text("".join(lines))


def compare_typical_with_exact(evaluator: Evaluator) -> None:
    exact_file = evaluator.run("exact", **CHAIN)
    files = {"`exact`": exact_file}
    for threshold in TYPICAL_THRESHOLDS:
        files[f"`typical`, {threshold}"] = evaluator.run(
            str(threshold),
            accept="typical",
            posterior_threshold=threshold,
            posterior_alpha=threshold**0.5,
            **CHAIN,
        )

    print("| Rule | tau | Accuracy | Its difference from `exact` |")
    print("|---|---|---|---|")
    for label, file in files.items():
        scores = score(file, exact_file)
        cells = [with_interval(scores, key) for key in ("tau", "accuracy", "accuracy_difference")]
        print(f"| {label} | {' | '.join(cells)} |")


def compare_block_with_rejection(evaluator: Evaluator) -> None:
    shapes = {"that chain": CHAIN, "a static tree of five nodes": TREE}
    for shape, tree_options in shapes.items():
        block_file = evaluator.run(f"block {shape}", accept="block", **tree_options)
        rejection_file = evaluator.run(f"rejection {shape}", accept="rejection", **tree_options)
        gain = with_interval(difference(block_file, rejection_file), "tau_difference")
        print(f"On {shape}, the tau of `block` less that of `rejection` is {gain}.")


def with_interval(figures: Any, key: str) -> str:
    """Format one of `figures` together with its confidence interval."""
    return format_with_interval(figures[key], figures["intervals"][key])


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        evaluator = Evaluator(Path(folder))
        compare_typical_with_exact(evaluator)
        print()
        compare_block_with_rejection(evaluator)


if __name__ == "__main__":
    main()
