"""The `eagle demo` command."""

import sys
import textwrap
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tqdm import tqdm

from eagle.cli.printing import print_table
from eagle.cli.running import parse
from eagle.evaluation.analysis.summary import stats
from eagle.evaluation.questions.reader import QuestionOptions, read_questions
from eagle.evaluation.report.display import number, rates
from eagle.options import DraftOptions, SamplingOptions, TargetOptions, check_range
from eagle.utils.terminal import printable

_QUESTIONS = 4
_CHAIN_LEVELS = 2


@dataclass(frozen=True)
class DemoOptions:
    """Answer a few two-turn questions with plain, chain and default decoding, and compare them.

    Example:
      eagle demo --output-dir runs/first
    """

    output_dir: Path | None = None
    """The folder for the three answer files. The default is a new folder under runs/."""
    max_new_tokens: int = 80
    """The most tokens in an answer."""
    ea_model_path: str | None = None
    """The trained head. The default is the bundled one."""
    target: TargetOptions = field(default_factory=lambda: TargetOptions(dtype="float32"))

    def __post_init__(self) -> None:
        check_range(self, "max_new_tokens", 1)


def command(arguments: Sequence[str], program: str) -> None:
    options = parse(DemoOptions, arguments, program)
    print(f"loading {options.target.base_model_path}", file=sys.stderr)
    from eagle.builder.method import Method
    from eagle.evaluation.run.runner import Run, evaluate
    from eagle.models.loaded import Models

    folder = options.output_dir or Path("runs") / time.strftime("demo-%Y%m%d-%H%M%S")
    models, sampling = (
        Models(options.target),
        SamplingOptions(max_new_tokens=options.max_new_tokens),
    )
    head = options.ea_model_path
    drafts = {
        "plain": DraftOptions(drafter="none"),
        "chain": DraftOptions(ea_model_path=head, tree="chain", levels=_CHAIN_LEVELS),
        "auto": DraftOptions(ea_model_path=head),
    }
    files = {name: folder / f"{name}.jsonl" for name in drafts}
    methods = {name: Method(models, draft, sampling) for name, draft in drafts.items()}
    labels = {"bench_name": "demo"}
    runs = [
        Run(each, files[name], each.name, labels=labels, path_option="--output-dir")
        for name, each in methods.items()
    ]
    shown = set()
    for line in evaluate(runs, read_questions(QuestionOptions(question_end=_QUESTIONS))):
        if line["question_id"] not in shown:
            shown.add(line["question_id"])
            _show(line)

    print()
    print_table(
        ["method", "tau", "n-alpha", "tokens/s", "speedup", "identical"],
        [_row(name, stats(file, files["plain"])) for name, file in files.items()],
    )
    auto = methods["auto"]
    print(f"\nchain: a {methods['chain'].policy}; auto: {auto.drafter} in a {auto.policy}.")
    print("* On a tree this is a hit rate over several children, not the papers' n-alpha.")
    print(f"Every round of every turn is in {folder}/*.jsonl; try `eagle stats` or `eagle report`.")


def _show(line: dict[str, Any]) -> None:
    (choice,) = line["choices"]
    for asked, answer, turn in zip(
        line["questions"], choice["turns"], choice["per_turn"], strict=False
    ):
        cut = "" if turn["stop_reason"] == "eos" else " [...]"
        tqdm.write(printable(f"\n> {asked}\n{textwrap.indent(answer + cut, '  ')}"))


def _row(name: str, summary: dict[str, Any]) -> list[str]:
    different = summary["questions"] - summary["identical_questions"]
    return [
        name,
        number(summary["tau"]),
        rates(summary["n_alpha"]) + (" *" if summary["alpha_kind"] == "tree" else ""),
        number(summary["tokens_per_second"], 1),
        number(summary["speedup"], unit="x"),
        f"NO, {different} differ" if different else "yes",
    ]
