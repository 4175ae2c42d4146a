"""The `eagle bench` command."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tyro.conf import FlagCreatePairsOff

from eagle.cli.printing import print_table
from eagle.cli.running import parse
from eagle.errors import require
from eagle.evaluation.questions.reader import QuestionOptions, read_questions
from eagle.evaluation.report.display import bounded, number
from eagle.options import DraftOptions, Precision, SamplingOptions, TargetOptions, check_range


@dataclass(frozen=True)
class BenchOptions:
    """Compare the speed of a method with plain decoding, fixed trees and other engines.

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
    """Also time the method and plain decoding at these values of --quantize."""
    # A checkout of llama.cpp, built in its folder build. Its server is timed at each precision,
    # without speculation and with the fastest that tuning on other prompts finds.
    llama_cpp: Path | None = None
    json: FlagCreatePairsOff[bool] = False
    """Print one JSON object."""
    questions: QuestionOptions = field(default_factory=QuestionOptions)
    target: TargetOptions = field(default_factory=TargetOptions)
    draft: DraftOptions = field(default_factory=DraftOptions)

    def __post_init__(self) -> None:
        check_range(self, "max_new_tokens", 1)


def command(arguments: Sequence[str], program: str) -> None:
    options = parse(BenchOptions, arguments, program)
    questions = read_questions(options.questions)
    from eagle.builder.method import Method
    from eagle.evaluation.experiments.benchmark import benchmark, plain_arm_of
    from eagle.models.loaded import Models

    # Every engine must do the same work, so none applies the checkpoint's processors.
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
        return
    arms = result["arms"]
    ours = arms.get("speculative", arms["plain"])
    print_table(
        ["", "tokens/s", "tau", "over plain", f"{method.label} over this", "same as plain"],
        [
            [
                name,
                number(arm["tokens_per_second"], 1),
                number(arm["tau"]),
                _ratios(arm["speedup_over"].get(plain_arm_of(name))),
                _ratios(ours["speedup_over"].get(name)),
                f"{arm['identical_to_plain']} of {result['questions']}",
            ]
            for name, arm in arms.items()
        ],
    )
    for name, flags in result["llama_cpp_flags"].items():
        print(f"{name} speculates with {flags}")
    memory = number(result["peak_memory_gb"])
    print(f"ratios are pooled [95% interval] (median); our peak memory {memory} GB")


def _ratios(speedup: dict[str, Any] | None) -> str:
    if speedup is None:
        return "-"
    return f"{bounded(speedup['pooled'], speedup['interval'])} ({speedup['median']:.2f})"
