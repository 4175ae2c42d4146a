"""The `eagle score` command."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tyro.conf import FlagCreatePairsOff, Positional

from eagle.cli.printing import print_remarks, print_titled
from eagle.cli.running import parse
from eagle.evaluation.analysis.accuracy import score
from eagle.evaluation.report.display import ACCURACY_COLUMNS, count_column, marked, table_of


@dataclass(frozen=True)
class ScoreOptions:
    """Print the task accuracy of an answer file, against each question's `reference`.

    Example:
      eagle score typical.jsonl --base plain.jsonl
    """

    file: Positional[Path]
    """The answer file, from this project, upstream EAGLE or Spec-Bench."""
    base: Path | None = None
    """Another run on the same questions. This adds the paired difference."""
    # number, exact, wer, or a function of (answer, reference) as my_module:my_scorer. auto takes
    # wer for speech, number for a reference that is a number, and else exact.
    scorer: str = "auto"
    bench_name: str | None = None
    """The question set that has the references, if the file lacks them."""
    question_file: Path | None = None
    """That set as a file. Its references replace those in the answer file."""
    json: FlagCreatePairsOff[bool] = False
    """Print one JSON object."""


def command(arguments: Sequence[str], program: str) -> None:
    given = vars(parse(ScoreOptions, arguments, program)).copy()
    as_json, result = given.pop("json"), score(**given)
    if as_json:
        print(json.dumps(result))
        return
    groups = result["per_category"] if len(result["per_category"]) > 1 else {}
    measure = "1 - the word error rate" if result["scorer"] == "wer" else result["scorer"]
    title = (
        f"Accuracy of {marked(result['file'], result)} ({measure}; 95% intervals over questions)"
    )
    columns = {"questions": count_column("questions"), **ACCURACY_COLUMNS}
    print_titled(table_of(title, [*groups.items(), ("all", result)], columns))
    print_remarks(result)
