"""The `eagle demo` command."""

import textwrap
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from eagle.cli.parser import Parser
from eagle.cli.printing import print_table
from eagle.cli.running import announce
from eagle.evaluation.analysis.summary import stats
from eagle.evaluation.questions.reader import QuestionOptions, read_questions
from eagle.evaluation.report.formatting import number, rates
from eagle.options import DraftOptions, SamplingOptions, TargetOptions, check_range
from eagle.utils.terminal import printable

if TYPE_CHECKING:
    from eagle.builder.method import Method

_QUESTION_COUNT = 4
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
    """The trained head. The default is the head that is bundled with this package."""
    target: TargetOptions = field(default_factory=lambda: TargetOptions(dtype="float32"))

    def __post_init__(self) -> None:
        check_range(self, "max_new_tokens", low=1)


# `common` names the most used options, which --help lists first.
PARSER = Parser(DemoOptions, common="output_dir max_new_tokens base_model_path ea_model_path")


def command(arguments: Sequence[str], program: str) -> None:
    options = PARSER.parse(arguments, program)
    announce(program, f"comparing three ways to decode with {options.target.base_model_path}")
    from eagle.evaluation.run.runner import Run, evaluate

    folder = options.output_dir
    if folder is None:
        folder = Path("runs") / time.strftime("demo-%Y%m%d-%H%M%S")
    methods = _build_methods(options)
    files = {name: folder / f"{name}.jsonl" for name in methods}
    labels = {"bench_name": "demo"}
    runs = [
        Run(method, files[name], method.name, labels=labels, path_option="--output-dir")
        for name, method in methods.items()
    ]

    # Plain, chain and default decoding each answer every question. Only the first of the three
    # answers is printed.
    questions = read_questions(QuestionOptions(question_end=_QUESTION_COUNT))
    shown_ids = set()
    for record in evaluate(runs, questions):
        if record["question_id"] not in shown_ids:
            shown_ids.add(record["question_id"])
            _print_conversation(record)

    print()
    print_table(
        ["method", "tau", "n-alpha", "tokens/s", "speedup", "identical"],
        [_row(name, stats(file, files["plain"])) for name, file in files.items()],
    )
    auto = methods["auto"]
    print(f"\nchain: a {methods['chain'].policy}; auto: {auto.drafter} in a {auto.policy}.")
    print("* On a tree this is a hit rate over several children, not the papers' n-alpha.")
    print(f"Every round of every turn is in {folder}/*.jsonl; try `eagle stats` or `eagle report`.")


def _build_methods(options: DemoOptions) -> dict[str, "Method"]:
    """Return the three ways to decode: plain, chain and auto. They share one loaded target."""
    from eagle.builder.method import Method
    from eagle.models.loaded import Models

    models = Models(options.target)
    sampling = SamplingOptions(max_new_tokens=options.max_new_tokens)
    drafts = {
        "plain": DraftOptions(drafter="none"),
        "chain": DraftOptions(
            ea_model_path=options.ea_model_path, tree="chain", levels=_CHAIN_LEVELS
        ),
        "auto": DraftOptions(ea_model_path=options.ea_model_path),
    }
    return {name: Method(models, draft, sampling) for name, draft in drafts.items()}


def _print_conversation(record: dict[str, Any]) -> None:
    """Print the turns of one line of an answer file, above the progress bar."""
    (choice,) = record["choices"]
    turns = zip(record["questions"], choice["turns"], choice["per_turn"], strict=False)
    for question, answer, figures in turns:
        if figures["stop_reason"] != "eos":
            answer += " [...]"
        tqdm.write(printable(f"\n> {question}\n{textwrap.indent(answer, '  ')}"))


def _row(name: str, summary: dict[str, Any]) -> list[str]:
    n_alpha = rates(summary["n_alpha"])
    if summary["alpha_kind"] == "tree":
        n_alpha += " *"
    differing = summary["questions"] - summary["identical_questions"]
    return [
        name,
        number(summary["tau"]),
        n_alpha,
        number(summary["tokens_per_second"], 1),
        number(summary["speedup"], unit="x"),
        f"NO, {differing} differ" if differing else "yes",
    ]
