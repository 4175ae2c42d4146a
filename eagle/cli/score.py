"""The `eagle score` command."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tyro.conf import FlagCreatePairsOff, Positional

from eagle.cli.printing import print_remarks, print_titled
from eagle.cli.running import parse
from eagle.evaluation.analysis.accuracy import score
from eagle.evaluation.report.display import (
    ACCURACY_COLUMNS,
    count_column,
    marked,
    scorer_names,
    table_of,
)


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
    # How an answer is judged: number (mathematics, by value), choice (an option's letter), exact,
    # wer (the word error rate), or a function of (answer, reference) as my_module:my_scorer. auto
    # chooses by the form of each reference.
    scorer: str = "auto"
    bench_name: str | None = None
    """The question set that has the references, if the file lacks them."""
    question_file: Path | None = None
    """That set as a file. Its references replace those in the answer file."""
    json: FlagCreatePairsOff[bool] = False
    """Print one JSON object."""


def command(arguments: Sequence[str], program: str) -> None:
    options = parse(ScoreOptions, arguments, program)
    result = score(
        options.file,
        options.base,
        scorer=options.scorer,
        bench_name=options.bench_name,
        question_file=options.question_file,
    )
    if options.json:
        print(json.dumps(result))
        return
    groups = result["per_category"] if len(result["per_category"]) > 1 else {}
    measure = f"scorer: {scorer_names(result)}"
    if "word_error_rate" in result:
        measure = "1 - the word error rate"
    name = marked(result["file"], result)
    title = f"Accuracy of {name} ({measure}; 95% intervals over questions)"
    # These groups hold only the judged questions. A note gives the number of all the questions.
    columns = ACCURACY_COLUMNS | {"questions judged": count_column("scored_questions")}
    print_titled(table_of(title, [*groups.items(), ("all", result)], columns))
    print_remarks(result)
