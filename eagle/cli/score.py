"""The `eagle score` command."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tyro.conf import FlagCreatePairsOff, Positional

from eagle.cli.parser import Parser
from eagle.cli.printing import print_remarks, print_titled
from eagle.cli.running import announce
from eagle.evaluation.analysis.accuracy import score
from eagle.evaluation.report.names import scorer_names, with_caveats
from eagle.evaluation.report.table import ACCURACY_COLUMNS, count_column, table_of


@dataclass(frozen=True)
class ScoreOptions:
    """Print the task accuracy of an answer file, against each question's `reference`.

    Example:
      eagle score typical.jsonl --base plain.jsonl
    """

    file: Positional[Path]
    """The answer file, from this project, upstream EAGLE or Spec-Bench."""
    base: Path | None = None
    """The answer file of another run on the same questions. This adds the difference in accuracy
    between the two runs, paired by question."""
    scorer: str = "auto"
    """How an answer is judged: `number` (mathematics, by value), `choice` (an option's letter),
    `exact`, `wer` (the word error rate), or your own function of an answer and its reference, as
    `my_module:my_scorer`. `auto` chooses by the form of each reference."""
    bench_name: str | None = None
    """The question set that has the references, if the answer file lacks them."""
    question_file: Path | None = None
    """The question set as a file. Its references replace the answer file's references."""
    json: FlagCreatePairsOff[bool] = False
    """Print one JSON object."""


PARSER = Parser(ScoreOptions)


def command(arguments: Sequence[str], program: str) -> None:
    options = PARSER.parse(arguments, program)
    announce(program, f"judging the answers in {options.file}")
    result = score(
        options.file,
        options.base,
        scorer=options.scorer,
        bench_name=options.bench_name,
        question_file=options.question_file,
    )
    if options.json:
        print(json.dumps(result))
    else:
        _print_accuracy(result)


def _print_accuracy(result: dict[str, Any]) -> None:
    if "word_error_rate" in result:
        measure = "1 - the word error rate"
    else:
        measure = f"scorer: {scorer_names(result)}"
    name_with_caveats = with_caveats(result["file"], result)  # An example is "run.jsonl (lossy)".
    title = f"Accuracy of {name_with_caveats} ({measure}; 95% intervals over questions)"

    rows = [("all", result)]
    if len(result["per_category"]) > 1:
        rows = [*result["per_category"].items(), *rows]
    # The rows count only the questions that were judged. A note gives the number of all questions.
    columns = ACCURACY_COLUMNS | {"questions judged": count_column("scored_questions")}
    print_titled(table_of(title, rows, columns))
    print_remarks(result)
