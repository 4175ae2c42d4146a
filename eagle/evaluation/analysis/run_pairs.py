"""Pair a run with its baseline, or with another run, question by question and turn by turn."""

from collections.abc import Mapping
from pathlib import Path

from eagle.errors import EagleError, require, some_of
from eagle.evaluation.analysis.run_log import QuestionLog, RunLog, read_run
from eagle.evaluation.answers.pairing import are_paired_by_order, keyed_by_first_files_ids
from eagle.evaluation.questions.reader import Question
from eagle.migrations import cache_dtype_of


def baseline_beside(path: Path) -> Path:
    """Return the file in which `--paired` puts an answer file's baseline by default."""
    return path.with_stem(f"{path.stem}-baseline")


def find_baseline(run: RunLog, known_questions: Mapping[str, Question]) -> RunLog | None:
    """Return the baseline that `--paired` wrote for a run, or None if there is no usable one.

    If such a file exists but cannot be paired with the run, the reason is added to the run's notes.
    `known_questions` holds a question set's questions by id, which supply what the file lacks.
    """
    path = run.reader.path
    record = run.reader.first.run
    only_question_ids = run.reader.only  # The baseline is limited to the same questions as the run.
    candidates = [baseline_beside(path)]
    if record and record.base_file:
        candidates.append(path.parent / record.base_file)

    for candidate in candidates:
        if not candidate.is_file():
            continue
        try:
            baseline = read_run(candidate, known_questions, run.scorer, only_question_ids)
            pair_runs(run, baseline)  # This raises an error if the two runs cannot be paired.
        except EagleError as error:
            run.notes.append(f"{candidate} is not used as the baseline: {error}")
        else:
            return baseline
    return None


def pair_runs(
    run: RunLog, base: RunLog, *, for_speed: bool = True
) -> tuple[list[tuple[QuestionLog, QuestionLog]], list[str]]:
    """Return both runs' logs of each question, and notes about what had to be left out.

    Each pair holds only the turns that both runs answered. With `for_speed`, it is an error if the
    runs differ in --quantize.

    It is also an error if the runs answer different questions, with two exceptions. A file whose
    last line is half written may lack questions, and a sweep's baseline may have extra ones. Such
    questions are left out, with a note.
    """
    if for_speed:
        _require_same_precision(run, base)

    both_files = f"{run.reader.path} and {base.reader.path}"
    unmatched = unmatched_questions(run, base)
    if run.is_swept:
        # All the sweeps in one folder share a baseline file, which may therefore hold extra
        # questions from a longer sweep. Those are allowed.
        unmatched &= run.questions.keys()
    require(
        not unmatched,
        f"{both_files} answer different questions ({some_of(unmatched)}); "
        f"{'a speedup' if for_speed else 'a difference'} needs the same ones in both",
    )

    base_questions = aligned_questions(run, base)
    pairs = []
    unpaired_turns = 0
    for question_id, question in run.questions.items():
        base_question = base_questions.get(question_id)
        if base_question is None:
            continue
        unpaired_turns += len(question.turns ^ base_question.turns)
        shared_turns = question.turns & base_question.turns
        if shared_turns:
            pairs.append(
                (question.only_turns(shared_turns), base_question.only_turns(shared_turns))
            )
    require(pairs, f"{both_files} have no answered turn in common")

    notes = []
    if are_paired_by_order(run.reader, base.reader):
        notes.append(f"{both_files} are paired by order, for lack of question ids")
    unpaired_questions = len(run.questions.keys() ^ base_questions.keys())
    if unpaired_questions:
        notes.append(
            f"questions that only one of the files holds are left out: {unpaired_questions}"
        )
    if unpaired_turns:
        notes.append(f"turns that only one of the files answers are left out: {unpaired_turns}")
    return pairs, notes


def aligned_questions(run: RunLog, other: RunLog) -> dict[str, QuestionLog]:
    """Return the questions of `other`, keyed by the ids that they have in `run`.

    The ids differ only if a file has no question ids. Two files of equal length are then matched by
    line order.
    """
    return keyed_by_first_files_ids(
        run.questions, other.questions, readers=(run.reader, other.reader)
    )


def unmatched_questions(run: RunLog, other: RunLog) -> set[str]:
    """Return the question ids that only one run has, or whose text differs between the runs."""
    questions = run.questions
    other_questions = aligned_questions(run, other)

    # A file is `torn` if its last line is half written. The questions that such a file lacks do not
    # count as unmatched, so they lead to a note and not to an error.
    unmatched = set()
    if not other.reader.torn:
        unmatched |= questions.keys() - other_questions.keys()
    if not run.reader.torn:
        unmatched |= other_questions.keys() - questions.keys()

    for question_id in questions.keys() & other_questions.keys():
        digest = questions[question_id].question_digest
        other_digest = other_questions[question_id].question_digest
        if digest and other_digest and digest != other_digest:
            unmatched.add(question_id)
    return unmatched


def _require_same_precision(run: RunLog, base: RunLog) -> None:
    precision = run.reader.first.options.get("quantize", "none")
    base_precision = base.reader.first.options.get("quantize", "none")
    require(
        precision == base_precision,
        f"{run.reader.path} has --quantize {precision}, but {base.reader.path} has "
        f"{base_precision}; speculation's speedup needs a baseline of the same precision",
    )
    cache_dtype = cache_dtype_of(run.reader.first.options)
    base_cache_dtype = cache_dtype_of(base.reader.first.options)
    require(
        cache_dtype == base_cache_dtype,
        f"{run.reader.path} has --cache-dtype {cache_dtype}, but {base.reader.path} has "
        f"{base_cache_dtype}; speculation's speedup needs a baseline with the same cache",
    )
