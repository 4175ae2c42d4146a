"""The `eagle doctor` command."""

import json
import shlex
from collections.abc import Sequence
from typing import Any

from eagle.cli.printing import print_paragraph
from eagle.cli.running import parse
from eagle.evaluation.doctor.options import DoctorOptions
from eagle.utils.terminal import printable


def command(arguments: Sequence[str], program: str) -> None:
    options = parse(DoctorOptions, arguments, program)
    from eagle.evaluation.doctor.examination import examine
    from eagle.models.loaded import Models

    report = examine(Models(options.target), options)
    if options.json:
        print(json.dumps(report))
        return
    print_paragraph(f"tau is {report['tau']:.2f} on {report['answers']} answers.")
    for finding in report["findings"]:
        cause, tau = finding["cause"].replace("_", " "), finding["tau"]
        if "advice" in finding:
            print_paragraph(f"{cause}: tau would be about {tau:.2f}; {finding['advice']}")
        else:
            print(printable(f"{cause}: tau is {tau:.2f} with {shlex.join(finding['flags'])}"))
    if report["verdict"] == "inconclusive":
        _print_inconclusive(report)
    if report["verdict"] == "no_usual_mistake":
        tried = ", ".join(name.replace("_", " ") for name, n in report["tried"].items() if n)
        print_paragraph(
            f"No usual mistake explains it: no change raised tau by enough to matter ({tried}). "
            "If it is too low, train the head on more of this target's own answers."
        )


def _print_inconclusive(report: dict[str, Any]) -> None:
    print_paragraph(
        f"The result is inconclusive: {report['answers']} answers are too few to tell a mistake "
        "from chance. Raise --answers, and give at least that many questions."
    )
    if candidate := report["candidate"]:
        cause = candidate["cause"].replace("_", " ")
        print(
            printable(
                f"The best candidate is {cause}: tau is {candidate['tau']:.2f} (standard error "
                f"{candidate['error']:.2f}) with {shlex.join(candidate['flags'])}"
            )
        )
