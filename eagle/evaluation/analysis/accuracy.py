"""The task accuracy of an answer file, alone or against another run on the same questions."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from eagle.errors import require
from eagle.evaluation.analysis.bootstrap import interval, resample
from eagle.evaluation.analysis.metrics import Amount, Totals, pool
from eagle.evaluation.analysis.run_log import QuestionLog, own_baseline, pair_runs, read_run
from eagle.evaluation.analysis.scorers import scorer_name
from eagle.evaluation.analysis.summary import File, Summary, as_scorer
from eagle.evaluation.questions.reader import look_up
from eagle.evaluation.questions.sets import PUBLIC_SETS


def score(
    file: File,
    base: File | None = None,
    *,
    scorer: Any = "auto",
    bench_name: str | None = None,
    question_file: File | None = None,
) -> Summary:
    """Return what `eagle score FILE [--base BASE] --json` prints (docs/analysis.md).

    `scorer` is a name or a function of (answer, reference).
    """
    known = look_up(bench_name, None if question_file is None else Path(question_file))
    run = read_run(Path(file), known, scorer := as_scorer(scorer))
    other = own_baseline(run, known) if base is None else read_run(Path(base), known, scorer)
    rows: Sequence[Sequence[QuestionLog]] = [[each] for each in run.questions.values()]
    notes, first = [*run.notes], run.reader.first
    if other:
        rows, unpaired = pair_runs(run, other, for_speed=False)
        notes += other.notes + unpaired
    own = [row for row in rows if row[0].tally().scored_turns]
    of_the_set = f"--bench-name {first.bench_name}" if first.bench_name in PUBLIC_SETS else None
    require(
        own,
        f"{file} has no reference that --scorer {scorer} can judge. Give the questions a "
        f"`reference`, and run `eagle score {file} --question-file QUESTIONS`"
        + (f"; or try {of_the_set}, or another --scorer" if of_the_set else ""),
    )
    require(
        all(each.tally().scored_turns for row in own for each in row),
        f"{other and other.reader.path} lacks references that {file} has; give the questions as "
        "--question-file",
    )
    if unscored := len(rows) - len(own):
        notes.append(f"questions without a reference that it can judge are left out: {unscored}")
    groups = defaultdict(list)
    for row in own:
        groups[row[0].category].append(row)
    figures, name = _figures(own), scorer_name(scorer, first)
    return {
        "file": str(file),
        "scorer": str(name),
        "lossy": first.is_lossy,
        "learning": first.learns,
        **({"base_file": str(other.reader.path)} if other else {}),
        **figures,
        **({"word_error_rate": 1 - figures["accuracy"]} if name == "wer" else {}),
        "per_category": {key: _figures(group) for key, group in groups.items() if key},
        "notes": list(dict.fromkeys(notes)),
    }


def _figures(rows: Sequence[Sequence[QuestionLog]]) -> Summary:
    arms = [[question.tally() for question in arm] for arm in zip(*rows, strict=True)]
    rates = _rates(*map(pool, arms))
    drawn = _rates(*resample(*arms)) if len(rows) > 1 else dict.fromkeys(rates)
    return {
        "questions": len(rows),
        "scored_turns": pool(arms[0]).scored_turns,
        **rates,
        "intervals": {name: interval(values) for name, values in drawn.items()},
    }


def _rates(own: Totals, base: Totals | None = None) -> dict[str, Amount]:
    return {"tau": own.tau, **own.accuracies(base)}
