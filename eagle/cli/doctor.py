"""The `eagle doctor` command."""

import json
import shlex
from collections.abc import Sequence
from typing import Any

from eagle.cli.parser import Parser
from eagle.cli.printing import print_paragraph
from eagle.cli.running import announce
from eagle.evaluation.doctor.options import DoctorOptions
from eagle.utils.terminal import printable

# `common` names the most used options, which --help lists first.
PARSER = Parser(
    DoctorOptions, common="base_model_path ea_model_path bench_name question_file answers"
)


def command(arguments: Sequence[str], program: str) -> None:
    options = PARSER.parse(arguments, program)
    announce(program, f"looking for what lowers tau on {options.target.base_model_path}")
    from eagle.evaluation.doctor.examination import examine
    from eagle.models.loaded import Models

    report = examine(Models(options.target, host=options.host), options)
    if options.json:
        print(json.dumps(report))
        return

    print_paragraph(f"tau is {report['tau']:.2f} on {report['answers']} answers.")
    for finding in report["findings"]:
        _print_finding(finding)
    if report["verdict"] == "inconclusive":
        _print_inconclusive(report)
    elif report["verdict"] == "no_usual_mistake":
        _print_no_usual_mistake(report)


def _print_finding(finding: dict[str, Any]) -> None:
    cause = _in_words(finding["cause"])
    tau = finding["tau"]
    if "advice" in finding:
        print_paragraph(f"{cause}: tau would be about {tau:.2f}; {finding['advice']}")
    else:
        # A line with flags is not wrapped, so that the flags can be copied.
        print(printable(f"{cause}: tau is {tau:.2f} with {shlex.join(finding['flags'])}"))


def _print_inconclusive(report: dict[str, Any]) -> None:
    print_paragraph(
        f"The result is inconclusive: {report['answers']} answers are too few to tell a mistake "
        "from chance. Raise --answers, and give at least that many questions."
    )
    candidate = report["candidate"]
    if candidate:
        line = (
            f"The best candidate is {_in_words(candidate['cause'])}: tau is {candidate['tau']:.2f} "
            f"(standard error {candidate['error']:.2f}) with {shlex.join(candidate['flags'])}"
        )
        print(printable(line))


def _print_no_usual_mistake(report: dict[str, Any]) -> None:
    tried = [_in_words(cause) for cause, trials in report["tried"].items() if trials]
    print_paragraph(
        "No usual mistake explains it: no change raised tau by enough to matter "
        f"({', '.join(tried)}). If it is too low, train the head on more of this target's own "
        "answers."
    )


def _in_words(cause: str) -> str:
    return cause.replace("_", " ")
