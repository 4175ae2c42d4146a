"""The `eagle doctor` command."""

import json
import shlex
from collections.abc import Sequence

from eagle.cli.printing import print_paragraph
from eagle.cli.running import parse
from eagle.evaluation.doctor.options import DoctorOptions
from eagle.utils.terminal import printable


def command(arguments: Sequence[str], program: str) -> None:
    options = parse(DoctorOptions, arguments, program)
    from eagle.evaluation.doctor.examination import examine
    from eagle.targets.models import Models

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
    if not report["findings"]:
        tried = ", ".join(name.replace("_", " ") for name, n in report["tried"].items() if n)
        print_paragraph(
            f"No usual mistake explains it: no change raised tau by more than the noise ({tried}). "
            "If it is too low, train the head on more of this target's own answers."
        )
