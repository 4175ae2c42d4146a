"""`eagle stats`."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tyro.conf import FlagCreatePairsOff, Positional

from eagle._errors import require
from eagle.cli._printing import print_stats
from eagle.cli._shell import parse
from eagle.evaluation._stats import stats


@dataclass(frozen=True)
class StatsOptions:
    """Tau, n-alpha and speed, pooled over every round of every turn."""

    files: Positional[tuple[Path, ...]]
    """Answer files: ours, upstream EAGLE's or Spec-Bench's."""
    base: Path | None = None
    """A baseline's answers to the same questions; adds speedup and break-even tau."""
    json: FlagCreatePairsOff[bool] = False
    """Print one JSON object per file, a line each."""


def command(arguments: Sequence[str], program: str) -> None:
    options = parse(StatsOptions, arguments, program)
    require(options.files, "give at least one answer file")
    for summary in [stats(file, options.base) for file in options.files]:
        if options.json:
            print(json.dumps(summary))
        else:
            print_stats(summary)
