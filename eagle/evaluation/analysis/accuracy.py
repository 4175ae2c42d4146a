"""The task accuracy of an answer file, alone or against another run on the same questions."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from eagle.errors import require
from eagle.evaluation.analysis.bootstrap import interval, resample
from eagle.evaluation.analysis.judging import describe_accuracy
from eagle.evaluation.analysis.metrics import Amount, Totals, pool
from eagle.evaluation.analysis.run_log import (
    QuestionLog,
    count_scorers,
    own_baseline,
    pair_runs,
    read_run,
)
from eagle.evaluation.analysis.summary import File, Summary, as_scorer, judged_counts
from eagle.evaluation.questions.reader import look_up
from eagle.evaluation.questions.sets import PUBLIC_SETS

_Row = Sequence[QuestionLog]  # One question's log in the run, and in its baseline if there is one.


def score(
    file: File,
    base: File | None = None,
    *,
    scorer: Any = "auto",
    bench_name: str | None = None,
    question_file: File | None = None,
) -> Summary:
    """Return what `eagle score FILE [--base BASE] --json` prints (docs/how-to/analysis.md).

    `scorer` is a name or a function of (answer, reference). Every figure of the result, including
    `questions` and tau, covers only the questions that were judged.
    """
    scorer = as_scorer(scorer)
    known = look_up(bench_name, None if question_file is None else Path(question_file))
    run = read_run(Path(file), known, scorer)
    baseline = own_baseline(run, known) if base is None else read_run(Path(base), known, scorer)
    rows: Sequence[_Row] = [[question] for question in run.questions.values()]
    notes = [*run.notes]
    if baseline:
        rows, pairing_notes = pair_runs(run, baseline, for_speed=False)
        notes += baseline.notes + pairing_notes

    judged_rows = [row for row in rows if row[0].tally().scored_turns]
    first = run.reader.first
    require(judged_rows, "; ".join([_nothing_to_judge(file, scorer, first.bench_name), *notes]))
    require(
        all(question.tally().scored_turns for row in judged_rows for question in row),
        f"{baseline and baseline.reader.path} lacks references that {file} has; give the "
        "questions as --question-file",
    )
    if left_out := len(rows) - len(judged_rows):
        notes.append(f"questions without a reference that it can judge are left out: {left_out}")

    categories = defaultdict(list)
    for row in judged_rows:
        if row[0].category:
            categories[row[0].category].append(row)
    scorers = count_scorers(row[0] for row in judged_rows)
    is_word_error_rate = list(scorers) == ["wer"]
    result = {
        "file": str(file),
        "scorer": "wer" if is_word_error_rate else str(scorer),
        "scorers": scorers,
        "lossy": first.is_lossy,
        "learning": first.learns,
        **({"base_file": str(baseline.reader.path)} if baseline else {}),
        **_figures(judged_rows),
        "per_category": {name: _figures(group) for name, group in categories.items()},
    }
    if is_word_error_rate:
        result["word_error_rate"] = 1 - result["accuracy"]
    notes.append(describe_accuracy(result | {"questions": len(rows)}))
    return result | {"notes": list(dict.fromkeys(notes))}


def _nothing_to_judge(file: File, scorer: str, bench_name: str | None) -> str:
    message = (
        f"{file} has no reference that --scorer {scorer} can judge. Give the questions a "
        f"`reference`, and run `eagle score {file} --question-file QUESTIONS`"
    )
    if bench_name in PUBLIC_SETS:
        return f"{message}; or try --bench-name {bench_name}, or another --scorer"
    return message


def _figures(rows: Sequence[_Row]) -> Summary:
    arms = [[question.tally() for question in arm] for arm in zip(*rows, strict=True)]
    rates = _rates(*map(pool, arms))
    resampled = _rates(*resample(*arms)) if len(rows) > 1 else dict.fromkeys(rates)
    return {
        "questions": len(rows),
        **judged_counts(*arms),
        **rates,
        "intervals": {name: interval(values) for name, values in resampled.items()},
    }


def _rates(totals: Totals, base: Totals | None = None) -> dict[str, Amount]:
    return {"tau": totals.tau, **totals.accuracies(base)}
