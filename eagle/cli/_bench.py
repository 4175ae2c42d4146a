"""`eagle bench`."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tyro.conf import FlagCreatePairsOff

from eagle._options import DraftOptions, SamplingOptions, TargetOptions, check_range
from eagle.cli._printing import print_table
from eagle.cli._shell import parse
from eagle.evaluation._display import number
from eagle.evaluation._questions import QuestionOptions, read_questions


@dataclass(frozen=True)
class BenchOptions:
    """Time first turns, greedy, one row, prefill included. Run nothing else meanwhile."""

    max_new_tokens: int = 128
    """The most tokens in an answer."""
    peers: bool = True
    """Also time transformers' generate."""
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
    from eagle._wiring import Method, Models
    from eagle.evaluation._benchmark import benchmark

    sampling = SamplingOptions(max_new_tokens=options.max_new_tokens)
    method = Method(Models(options.target), options.draft, sampling)
    result = benchmark(method, questions, peers=options.peers)
    if options.json:
        print(json.dumps(result))
        return
    bases = [name for name in result["arms"] if name != "speculative"]
    print_table(
        ["", "tokens/s", "tau", *(f"over {name}" for name in bases), "same as plain"],
        [
            [
                *(name, number(arm["tokens_per_second"], 1), number(arm["tau"])),
                *(_ratios(arm["speedup_over"].get(base)) for base in bases),
                f"{arm['identical_to_plain']} of {result['questions']}",
            ]
            for name, arm in result["arms"].items()
        ],
    )
    print(f"ratios are pooled (median); our peak memory {number(result['peak_memory_gb'])} GB")


def _ratios(speedup: dict[str, Any] | None) -> str:
    return f"{speedup['pooled']:.2f}x ({speedup['median']:.2f}x)" if speedup else "-"
