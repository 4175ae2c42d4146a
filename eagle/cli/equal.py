"""The `eagle equal` command."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tyro.conf import FlagCreatePairsOff, Positional

from eagle.cli.printing import print_paragraph
from eagle.cli.running import parse
from eagle.errors import require
from eagle.evaluation.analysis.equality import Comparison
from eagle.evaluation.questions.reader import look_up
from eagle.options import DType, TargetOptions

_UNJUDGED = dict.fromkeys(("verdict", "reason", "gap", "top2_gap", "tolerance"))


@dataclass(frozen=True)
class EqualOptions:
    """Check that two answer files hold the same output.

    The exit status is 0 if they do, and 1 if they do not.

    Example:
      eagle equal eagle.jsonl baseline.jsonl
    """

    files: Positional[tuple[Path, Path]]
    """The two answer files, from this project, upstream EAGLE or Spec-Bench."""
    base_model_path: str | None = None
    """The target model. It tells whether each difference is a rounding tie or a real one."""
    allow_ties: FlagCreatePairsOff[bool] = False
    """Exit with status 0 if every difference is a rounding tie."""
    json: FlagCreatePairsOff[bool] = False
    """Print one JSON object."""
    bench_name: str | None = None
    """The name of the question set. It is needed for files that do not hold their questions."""
    question_file: Path | None = None
    """The question set as a file, in place of --bench-name."""
    chat_template: Path | None = None
    """plain, vicuna, llama2 or a Jinja file. The default is the template that the runs used."""
    device: str = "auto"
    """Where the target runs."""
    dtype: DType = "auto"
    """The target's type. A less precise type than the runs used makes more differences ties."""


@dataclass(frozen=True)
class SpecBenchOptions:
    """Check that two answer files hold the same output, as `eagle equal` does.

    Example:
      python -m eagle.evaluation.equal --file-path runs --jsonfile1 a.jsonl --jsonfile2 b.jsonl
    """

    jsonfile1: Path
    """The name of the first answer file."""
    jsonfile2: Path
    """The name of the second answer file."""
    file_path: Path = Path("data/spec_bench/model_answer")
    """The folder that holds both."""


def spec_bench_command(arguments: Sequence[str], program: str) -> int:
    options = parse(SpecBenchOptions, arguments, program)
    files = options.file_path / options.jsonfile1, options.file_path / options.jsonfile2
    status = _compare(EqualOptions(files))
    print("Not Equal!" if status else "Result totally Equal!")  # Scripts look for these lines.
    return status


def command(arguments: Sequence[str], program: str) -> int:
    return _compare(parse(EqualOptions, arguments, program))


def _compare(options: EqualOptions) -> int:
    require(
        options.base_model_path or not options.allow_ties, "--allow-ties needs --base-model-path"
    )
    comparison = Comparison(*options.files, look_up(options.bench_name, options.question_file))
    found = [each.describe() | _UNJUDGED for each in comparison.divergences]
    if options.base_model_path and found:
        from eagle.evaluation.run.ties import TieJudge

        target = TargetOptions(
            options.base_model_path, options.chat_template, options.device, options.dtype
        )
        referee = TieJudge(target, comparison.options)
        for described, divergence in zip(found, comparison.divergences, strict=True):
            described |= referee.judge(divergence)
    result = {
        "equal": not (found or comparison.problems),
        "answers": comparison.answers,
        "divergences": found,
        "problems": comparison.problems,
        "notes": comparison.notes,
    }
    if options.json:
        print(json.dumps(result))
    else:
        _print(result, judged=options.base_model_path is not None)
    only_ties = not comparison.problems and all(each["verdict"] == "tie" for each in found)
    return 0 if result["equal"] or (options.allow_ties and only_ties) else 1


def _print(result: dict[str, Any], *, judged: bool) -> None:
    found = result["divergences"]
    for each in found:
        _print_divergence(each)
    for label, key in (("problem", "problems"), ("note", "notes")):
        for remark in result[key]:
            print_paragraph(f"{label}: {remark}")
    if result["equal"]:
        print(f"equal: all {result['answers']} answers")
        return
    outcome = f"NOT equal: {len(found)} of {result['answers']} answers differ"
    if found and judged:
        verdicts = Counter(each["verdict"] for each in found)
        outcome += (
            f" ({verdicts['tie']} ties, {verdicts['real']} real, {verdicts[None]} not judged)"
        )
    elif found:
        outcome += "; --base-model-path tells rounding ties from real differences"
    print(outcome)


def _print_divergence(found: dict[str, Any]) -> None:
    place = f"question {found['question_id']}, choice {found['choice']}, turn {found['turn']}"
    if found["before"] is None:
        print_paragraph(f"{place}: only one file has this turn")
        return
    unit = "character" if found["token"] is None else "token"
    place += f", {unit} {found[unit]}"
    if found["gap"] is not None:
        verdict = "a rounding tie" if found["verdict"] == "tie" else "a REAL difference"
        place += f": {verdict}, {found['gap']:.3g} under the best logit (ties reach "
        place += f"{found['tolerance']:.3g})"
    elif found["reason"]:
        place += f": {found['reason']}"
    print_paragraph(place)
    ours, theirs = found["after"]
    print(f"  after {found['before']!r}\n    first  {ours!r}\n    second {theirs!r}")
