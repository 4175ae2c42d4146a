"""The `eagle bench` command."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tyro.conf import FlagCreatePairsOff

from eagle.cli.parser import Parser
from eagle.cli.printing import print_table
from eagle.cli.running import announce
from eagle.errors import require
from eagle.evaluation.questions.reader import QuestionOptions, read_questions
from eagle.evaluation.report.formatting import format_with_interval, number
from eagle.options import DraftOptions, Precision, SamplingOptions, TargetOptions, check_range


@dataclass(frozen=True)
class BenchOptions:
    """Time your drafter and tree against plain decoding, fixed trees and other engines.

    It decodes each question's first turn greedily, one at a time, and includes the prefill in the
    time. Run nothing else on the machine meanwhile.

    Example:
      eagle bench --max-new-tokens 64 --no-peers
    """

    max_new_tokens: int = 128
    """The most tokens in an answer."""
    peers: bool = True
    """Also time transformers' generate, its prompt lookup and, if it is installed, llama.cpp."""
    fixed_trees: bool = True
    """Also time the drafter with three trees of a fixed size."""
    precisions: tuple[Precision, ...] = ()
    """Also time the method and plain decoding at these values of `--quantize`."""
    llama_cpp: Path | None = None
    """A checkout of llama.cpp that has been built in its `build` folder. Its server is timed at
    each precision, with and without speculation. Speculation uses the settings that were fastest on
    a separate set of prompts."""
    json: FlagCreatePairsOff[bool] = False
    """Print one JSON object."""
    questions: QuestionOptions = field(default_factory=QuestionOptions)
    target: TargetOptions = field(default_factory=TargetOptions)
    draft: DraftOptions = field(default_factory=DraftOptions)

    def __post_init__(self) -> None:
        check_range(self, "max_new_tokens", low=1)


# `common` names the most used options, which --help lists first.
PARSER = Parser(
    BenchOptions,
    common="base_model_path ea_model_path drafter bench_name question_end max_new_tokens peers",
)


def command(arguments: Sequence[str], program: str) -> None:
    options = PARSER.parse(arguments, program)
    announce(program, f"timing several ways to decode with {options.target.base_model_path}")
    questions = read_questions(options.questions)
    from eagle.builder.method import Method
    from eagle.evaluation.experiments.benchmark import benchmark
    from eagle.models.loaded import Models

    # The checkpoint's logits processors are turned off, so that every engine does the same work.
    sampling = SamplingOptions(max_new_tokens=options.max_new_tokens, generation_config="none")
    method = Method(Models(options.target), options.draft, sampling)
    require(
        not method.learns, "this repeats its questions, so it cannot time a drafter that learns"
    )
    result = benchmark(
        method,
        questions,
        peers=options.peers,
        fixed_trees=options.fixed_trees,
        precisions=options.precisions,
        llama_source=options.llama_cpp,
    )
    if options.json:
        print(json.dumps(result))
    else:
        _print_result(result, method.label)


def _print_result(result: dict[str, Any], method_label: str) -> None:
    """Print a row for each arm of the benchmark. An arm is one of the ways to decode."""
    from eagle.evaluation.experiments.benchmark import plain_arm_of

    arms = result["arms"]
    # This is the arm that the user's flags chose.
    chosen_arm = arms.get("speculative", arms["plain"])
    header = ["", "tokens/s", "tau", "over plain", f"{method_label} over this", "same as plain"]
    rows = []
    for name, arm in arms.items():
        row = [
            name,
            number(arm["tokens_per_second"], 1),
            number(arm["tau"]),
            _format_speedup(arm["speedup_over"].get(plain_arm_of(name))),
            _format_speedup(chosen_arm["speedup_over"].get(name)),
            f"{arm['identical_to_plain']} of {result['questions']}",
        ]
        rows.append(row)
    print_table(header, rows)

    for name, flags in result["llama_cpp_flags"].items():
        print(f"{name} speculates with {flags}")
    memory = number(result["peak_memory_gb"])
    # This line is the key to the speedups in the table. Each cell shows the speedup over all the
    # questions together, its 95% interval, and the median of the single questions' speedups.
    print(f"ratios are pooled [95% interval] (median); our peak memory {memory} GB")


def _format_speedup(speedup: dict[str, Any] | None) -> str:
    if speedup is None:
        return "-"
    return (
        f"{format_with_interval(speedup['pooled'], speedup['interval'])} ({speedup['median']:.2f})"
    )
