"""The task accuracy of an answer file, alone or against another run on the same questions.

A reference is a question's correct answer. A scorer judges an answer against the reference.
"""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from eagle.errors import require
from eagle.evaluation.analysis.bootstrap import with_intervals
from eagle.evaluation.analysis.figures import (
    Figures,
    PairedQuestion,
    accuracy_rates,
    judged_counts,
    question_totals,
)
from eagle.evaluation.analysis.judging import describe_accuracy, scorer_name
from eagle.evaluation.analysis.metrics import Amount, Totals
from eagle.evaluation.analysis.run_log import count_scorers, read_run
from eagle.evaluation.analysis.run_pairs import find_baseline, pair_runs
from eagle.evaluation.analysis.summary import File, Summary
from eagle.evaluation.questions.reader import look_up_questions
from eagle.evaluation.questions.sets import PUBLIC_SETS


def score(
    file: File,
    base: File | None = None,
    *,
    scorer: Any = "auto",
    bench_name: str | None = None,
    question_file: File | None = None,
) -> Summary:
    """Judge an answer file against its questions' references, as `eagle score FILE --json` does.

    ```python
    result = score("typical.jsonl", "plain.jsonl")
    print(result["accuracy"], result["intervals"]["accuracy_difference"])
    ```

    Args:
        file: An answer file from this project, from upstream EAGLE or from Spec-Bench.
        base: Another run's answers to the same questions. It adds `base_accuracy`, and the paired
            `accuracy_difference`. A run that was made with `--paired` finds its own baseline.
        scorer: `number`, `choice`, `exact`, `wer`, or your own function of `(answer, reference)`.
            `auto` chooses a scorer for each reference by its form.
        bench_name: The name of a question set. Its references replace the answer file's references.
            The questions are matched with the answers by their ids.
        question_file: The question set as a file, in place of `bench_name`.

    Returns:
        The `accuracy` and `tau` with their 95% `intervals`, the same figures `per_category`, the
        number of answers that each of the `scorers` judged, and `notes`. Every figure, including
        `questions` and `tau`, covers only the questions that were judged.

    Raises:
        EagleError: If no question has a reference that the scorer can judge.
    """
    scorer = scorer_name(scorer)
    # These are the question set's questions by id. There are none if no set is named.
    known_questions = look_up_questions(bench_name, question_file)
    run = read_run(Path(file), known_questions, scorer)
    if base is None:
        baseline = find_baseline(run, known_questions)
    else:
        baseline = read_run(Path(base), known_questions, scorer)
    first_line = run.reader.first

    notes = list(run.notes)
    if baseline:
        pairs, pairing_notes = pair_runs(run, baseline, for_speed=False)
        questions = [PairedQuestion(run_log, base_log) for run_log, base_log in pairs]
        notes += baseline.notes + pairing_notes
    else:
        questions = [PairedQuestion(log) for log in run.questions.values()]

    judged = [question for question in questions if question.run.totals().scored_turns]
    require(judged, "; ".join([_nothing_to_judge(file, scorer, first_line.bench_name), *notes]))
    if baseline:
        _, base_totals = question_totals(judged)
        require(
            all(totals.scored_turns for totals in base_totals),
            f"{baseline.reader.path} lacks references that {file} has; give the questions as "
            "--question-file",
        )
    num_unjudged = len(questions) - len(judged)
    if num_unjudged:  # The scorer cannot judge these questions' references, or they have none.
        notes.append(
            f"questions without a reference that it can judge are left out: {num_unjudged}"
        )

    scorers = count_scorers(question.run for question in judged)
    is_word_error_rate = list(scorers) == ["wer"]
    result: Summary = {
        "file": str(file),
        "scorer": "wer" if is_word_error_rate else str(scorer),
        "scorers": scorers,
        "lossy": first_line.is_lossy,
        "learning": first_line.learns,
    }
    if baseline:
        result["base_file"] = str(baseline.reader.path)
    result |= _accuracy_figures(judged)
    result["per_category"] = _per_category(judged)
    if is_word_error_rate:
        result["word_error_rate"] = 1 - result["accuracy"]

    # This note says how many of all the questions were judged, so it needs the full count.
    notes.append(describe_accuracy(result | {"questions": len(questions)}))
    result["notes"] = list(dict.fromkeys(notes))
    return result


def _nothing_to_judge(file: File, scorer: str, bench_name: str | None) -> str:
    """Return the error message for a file in which no answer could be judged."""
    message = (
        f"{file} has no reference that --scorer {scorer} can judge. Give the questions a "
        f"`reference`, and run `eagle score {file} --question-file QUESTIONS`"
    )
    if bench_name in PUBLIC_SETS:
        return f"{message}; or try --bench-name {bench_name}, or another --scorer"
    return message


def _per_category(questions: Sequence[PairedQuestion]) -> dict[str, Figures]:
    categories = defaultdict(list)
    for question in questions:
        if question.run.category:
            categories[question.run.category].append(question)
    return {name: _accuracy_figures(group) for name, group in categories.items()}


def _accuracy_figures(questions: Sequence[PairedQuestion]) -> Figures:
    """Return the accuracy and tau of a group of judged questions, with their intervals."""
    run_totals, base_totals = question_totals(questions)
    runs = [run_totals, base_totals] if base_totals else [run_totals]
    rates, intervals = with_intervals(_tau_and_accuracy, runs)
    return {
        "questions": len(questions),
        **judged_counts(run_totals, base_totals),
        **rates,
        "intervals": intervals,
    }


def _tau_and_accuracy(totals: Totals, base: Totals | None = None) -> dict[str, Amount]:
    return {"tau": totals.tau, **accuracy_rates(totals, base)}
