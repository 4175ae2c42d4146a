"""The result of a check, and how it is shown."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from rich.console import Console
from rich.text import Text

from eagle.errors import require

_COLOUR_OF_STATUS = {"ok": "green", "warn": "yellow", "FAIL": "red"}


@dataclass(frozen=True)
class Finding:
    """One line of a report. The status "FAIL" stops the run, and "warn" does not."""

    name: str
    status: Literal["ok", "warn", "FAIL"]
    detail: str | Text


def report(findings: Iterable[Finding]) -> None:
    """Print each finding on standard error as it comes. At the end, raise if any has failed."""
    console = Console(stderr=True, highlight=False, soft_wrap=True)
    failures = []
    for finding in findings:
        status = Text(f"{finding.status:5}", style=_COLOUR_OF_STATUS[finding.status])
        console.print(Text.assemble(status, f"{finding.name:11}", finding.detail))
        if finding.status == "FAIL":
            failures.append(f"{finding.name}: {finding.detail}")
    require(not failures, "a check failed; " + "; ".join(failures))
