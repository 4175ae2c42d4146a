"""The `eagle equal` command."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tyro.conf import FlagCreatePairsOff, Positional

from eagle.cli.parser import Parser
from eagle.cli.printing import print_paragraph
from eagle.cli.running import announce
from eagle.errors import require
from eagle.evaluation.analysis.equality import Comparison
from eagle.evaluation.questions.reader import look_up_questions
from eagle.options import DType, TargetOptions

# A divergence is the place where two answers first differ. With --base-model-path, the target fills
# in these keys, to say whether the cause is only rounding. Otherwise they stay None.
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
    """The target model. If it is given, each difference is classified as real or as a rounding tie.
    In a rounding tie, the two tokens' logits are equal up to rounding."""
    allow_ties: FlagCreatePairsOff[bool] = False
    """Exit with status 0 if every difference is a rounding tie."""
    json: FlagCreatePairsOff[bool] = False
    """Print one JSON object."""
    bench_name: str | None = None
    """The name of the question set. It is needed for files that do not hold their questions."""
    question_file: Path | None = None
    """The question set as a file, in place of `--bench-name`."""
    chat_template: Path | None = None
    """The chat template: `plain`, `vicuna`, `llama2` or a Jinja file. The default is the template
    that the runs used."""
    device: str = "auto"
    """The device on which the target runs."""
    dtype: DType = "auto"
    """The floating-point type that the target computes in. With a less precise type than the runs
    used, more differences count as ties."""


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
    """The folder that holds both files."""


# `common` names the most used options, which --help lists first.
PARSER = Parser(EqualOptions, common="base_model_path allow_ties json")


def command(arguments: Sequence[str], program: str) -> int:
    return _check_equal(PARSER.parse(arguments, program), program)


def spec_bench_command(arguments: Sequence[str], program: str) -> int:
    """Run Spec-Bench's `equal` script, which names the two files with other flags."""
    options = Parser(SpecBenchOptions).parse(arguments, program)
    files = (options.file_path / options.jsonfile1, options.file_path / options.jsonfile2)
    status = _check_equal(EqualOptions(files), program)
    print("Not Equal!" if status else "Result totally Equal!")  # Scripts look for these lines.
    return status


def _check_equal(options: EqualOptions, program: str) -> int:
    """Compare the two files, print the result, and return the exit status."""
    if options.allow_ties:
        require(options.base_model_path, "--allow-ties needs --base-model-path")
    announce(program, f"comparing {options.files[0]} with {options.files[1]}")
    questions_by_id = look_up_questions(options.bench_name, options.question_file)
    comparison = Comparison(*options.files, questions_by_id)
    divergences = _describe_divergences(comparison, options)
    result = {
        "equal": not divergences and not comparison.problems,
        "answers": comparison.answers,
        "divergences": divergences,
        "problems": comparison.problems,
        "notes": comparison.notes,
    }
    if options.json:
        print(json.dumps(result))
    else:
        _print_result(result, is_judged=options.base_model_path is not None)

    if result["equal"]:
        return 0
    all_are_ties = all(divergence["verdict"] == "tie" for divergence in divergences)
    if options.allow_ties and all_are_ties and not comparison.problems:
        return 0
    return 1


def _describe_divergences(comparison: Comparison, options: EqualOptions) -> list[dict[str, Any]]:
    """Describe where each pair of answers first differs.

    With --base-model-path, each description also says whether the difference is a rounding tie.
    """
    descriptions = [divergence.describe() | _UNJUDGED for divergence in comparison.divergences]
    if not options.base_model_path or not descriptions:
        return descriptions
    from eagle.evaluation.run.ties import TieJudge

    target = TargetOptions(
        base_model_path=options.base_model_path,
        chat_template=options.chat_template,
        device=options.device,
        dtype=options.dtype,
    )
    tie_judge = TieJudge(target, comparison.options)
    for description, divergence in zip(descriptions, comparison.divergences, strict=True):
        description.update(tie_judge.judge(divergence))
    return descriptions


def _print_result(result: dict[str, Any], *, is_judged: bool) -> None:
    divergences = result["divergences"]
    for divergence in divergences:
        _print_divergence(divergence)
    for problem in result["problems"]:
        print_paragraph(f"problem: {problem}")
    for note in result["notes"]:
        print_paragraph(f"note: {note}")
    if result["equal"]:
        print(f"equal: all {result['answers']} answers")
        return

    outcome = f"NOT equal: {len(divergences)} of {result['answers']} answers differ"
    if divergences and is_judged:
        verdicts = Counter(divergence["verdict"] for divergence in divergences)
        outcome += (
            f" ({verdicts['tie']} ties, {verdicts['real']} real, {verdicts[None]} not judged)"
        )
    elif divergences:
        outcome += "; --base-model-path tells rounding ties from real differences"
    print(outcome)


def _print_divergence(divergence: dict[str, Any]) -> None:
    heading = (
        f"question {divergence['question_id']}, choice {divergence['choice']}, "
        f"turn {divergence['turn']}"
    )
    shared_text = divergence["before"]  # Both answers have this text just before they diverge.
    if shared_text is None:
        print_paragraph(f"{heading}: only one file has this turn")
        return

    if divergence["token"] is None:
        heading += f", character {divergence['character']}"
    else:
        heading += f", token {divergence['token']}"
    if divergence["gap"] is not None:
        # `tolerance` is the largest gap between logits that still counts as a rounding tie.
        verdict = "a rounding tie" if divergence["verdict"] == "tie" else "a REAL difference"
        heading += (
            f": {verdict}, {divergence['gap']:.3g} under the best logit "
            f"(ties reach {divergence['tolerance']:.3g})"
        )
    elif divergence["reason"]:
        heading += f": {divergence['reason']}"
    print_paragraph(heading)

    first_continuation, second_continuation = divergence["after"]
    print(f"  after {shared_text!r}")
    print(f"    first  {first_continuation!r}")
    print(f"    second {second_continuation!r}")
