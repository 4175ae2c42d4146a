"""Compare two runs question by question, to tell a real gain from luck in the questions.

The bootstrap resamples both runs on the same questions. Its confidence interval therefore says
whether these two runs would differ in the same way on other questions of this kind. It says nothing
about what stayed fixed within each run, such as the seed with which a head was trained or the state
of the machine. The result lists those sources of chance under `not_covered`.
"""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from eagle.errors import EagleError
from eagle.evaluation.analysis.bootstrap import with_intervals
from eagle.evaluation.analysis.cached_prompts import cache_notes, with_comparable_times
from eagle.evaluation.analysis.metrics import Amount, Totals, ratio, subtract
from eagle.evaluation.analysis.run_log import QuestionLog, RunLog, read_run
from eagle.evaluation.analysis.run_pairs import aligned_questions, find_baseline, pair_runs
from eagle.evaluation.analysis.summary import File, Summary
from eagle.evaluation.analysis.variants import differ_only_in_training_seed
from eagle.evaluation.questions.reader import Question

Difference = dict[str, Any]
_DRAFTER_FINGERPRINTS = ("head_fingerprint", "drafter_fingerprint")


class _RunWithBaseline(NamedTuple):
    run: RunLog
    baseline: RunLog | None

    @property
    def plain_decoding(self) -> RunLog | None:
        """The run that this run's speedup is measured against. A plain run is its own baseline."""
        if self.baseline is None and self.run.is_plain:
            return self.run
        return self.baseline


def difference(file: File, other: File) -> Difference:
    """Compare two runs on the same questions, with paired 95% intervals.

    Both runs are resampled on the same questions, so these intervals are far narrower than each
    run's separate intervals. Use this function to tell whether one method beats another.

    ```python
    result = difference("tree.jsonl", "chain.jsonl")
    low, high = result["intervals"]["tau_difference"]
    ```

    Args:
        file: The answer file of the run to judge.
        other: The answer file of the run to compare it with.

    Returns:
        A dictionary with the following keys. A figure that the files cannot tell is None.

            - `tau_difference` is the tau of `file` minus the tau of `other`.
            - `speed_ratio` is the speed of `file` over the speed of `other`, in tokens per second.
            - `speedup_ratio` is the ratio of the runs' speedups over their own baselines. Unlike
              `speed_ratio`, it holds when the runs come from different machines.
            - `predicted_speed_ratio` is the ratio of the speedups that a cost model predicts. The
              predictions come from `eagle replay`, which works out a method's rounds from finished
              answers.
            - `intervals` holds `[low, high]` for each of these figures.
            - `not_covered` names the sources of chance that lie outside the intervals. They can be
              the `training` of the drafters, the `order` of the questions (for a drafter that
              learns as it answers), noise in the `timing`, and the error of the `cost_model`.
            - `only_seeds_differ` says that the two heads come from one recipe. Their difference is
              then the noise of training. To compare recipes, use `pool_seeds`.

    Raises:
        EagleError: If the files answer different questions, or differ in `--quantize`.
    """
    first = _read(file, base=None, known_questions={})
    second = _read(other, base=None, known_questions={})
    return _compare(first, second)


def differences(
    runs: Sequence[Summary],
    other: Summary,
    known_questions: Mapping[str, Question],
    only_question_ids: Collection[str] | None = None,
) -> list[Difference | str | None]:
    """Return the difference of each of `runs` from the run `other`.

    The entry for `other` itself is None. The entry for a run that cannot be paired with `other` is
    a string that gives the reason.

    `known_questions` holds a question set's questions by id, which supply what the files lack. With
    `only_question_ids`, just those questions are compared.
    """
    reference = _read(other["file"], other.get("base_file"), known_questions, only_question_ids)
    results: list[Difference | str | None] = []
    for summary in runs:
        if Path(summary["file"]) == Path(other["file"]):
            results.append(None)
            continue
        try:
            candidate = _read(
                summary["file"], summary.get("base_file"), known_questions, only_question_ids
            )
            results.append(_compare(candidate, reference))
        except EagleError as error:
            results.append(str(error))
    return results


def _read(
    file: File,
    base: File | None,
    known_questions: Mapping[str, Question],
    only_question_ids: Collection[str] | None = None,
) -> _RunWithBaseline:
    """Read a run and its baseline. Without `base`, look for a baseline that `--paired` wrote."""
    run = read_run(Path(file), known_questions, only=only_question_ids)
    if base:
        return _RunWithBaseline(run, read_run(Path(base), known_questions, only=only_question_ids))
    return _RunWithBaseline(run, find_baseline(run, known_questions))


def _compare(first: _RunWithBaseline, second: _RunWithBaseline) -> Difference:
    pairs, notes = pair_runs(first.run, second.run)
    figures, intervals = _figures_without_baselines(first.run, second.run, pairs)

    questions = _questions_with_baselines(first, second)
    if questions:
        totals_by_run = _totals_by_run(questions)
        speedup_figures, speedup_intervals = with_intervals(_speedup_ratio, totals_by_run)
        figures |= speedup_figures
        intervals |= speedup_intervals
    else:
        figures["speedup_ratio"] = None
        intervals["speedup_ratio"] = None
        # Without a ratio of speedups, the report may show the ratio of the two runs' raw speeds.
        # These notes say how those speeds were corrected for prompts that were already cached.
        notes += cache_notes(pairs)

    readers = [first.run.reader, second.run.reader]
    truncations = [reader.truncation for reader in readers if reader.truncation]
    return {
        "file": str(first.run.reader.path),
        "versus": str(second.run.reader.path),
        "questions": len(pairs),
        **figures,
        "intervals": intervals,
        "not_covered": _not_covered(first.run, second.run, figures),
        "only_seeds_differ": differ_only_in_training_seed(
            first.run.reader.first.options, second.run.reader.first.options
        ),
        "notes": truncations + notes,
    }


def _figures_without_baselines(
    first: RunLog, second: RunLog, pairs: Sequence[tuple[QuestionLog, QuestionLog]]
) -> tuple[dict[str, Amount], dict[str, Any]]:
    """Return the figures that compare two runs without their baselines, and their intervals.

    Speeds are compared on adjusted times, in which neither run gains from a cached prompt.
    """

    def statistics(
        first_totals: Totals, second_totals: Totals, first_adjusted: Totals, second_adjusted: Totals
    ) -> dict[str, Amount]:
        predicted_ratio = None
        if not (first.is_plain and second.is_plain):
            first_speedup = 1.0 if first.is_plain else first_totals.predicted_speedup
            second_speedup = 1.0 if second.is_plain else second_totals.predicted_speedup
            predicted_ratio = ratio(first_speedup, second_speedup)
        return {
            "tau_difference": subtract(first_totals.tau, second_totals.tau),
            "speed_ratio": first_adjusted.speedup(second_adjusted),
            "predicted_speed_ratio": predicted_ratio,
        }

    adjusted_pairs = [with_comparable_times(*pair) for pair in pairs]
    # Each of these two holds a list of totals for the first run, and one for the second.
    recorded = _totals_by_run(pairs)
    adjusted = _totals_by_run(adjusted_pairs)
    return with_intervals(statistics, [*recorded, *adjusted])


def _questions_with_baselines(
    first: _RunWithBaseline, second: _RunWithBaseline
) -> list[list[QuestionLog]]:
    """Return four logs for each question: [first run, its baseline, second run, its baseline].

    The logs hold only the turns that all four answered, and each run's times are comparable with
    its baseline's. The result is empty unless both runs have a speedup.
    """
    if first.baseline is None and second.baseline is None:  # Neither run measured a speedup.
        return []
    # `plain_decoding` is a run's baseline, or the run itself if it does not speculate. So it is
    # None only for a speculative run without a baseline.
    if first.plain_decoding is None or second.plain_decoding is None:
        return []

    runs = [first.run, first.plain_decoding, second.run, second.plain_decoding]
    logs_by_id = [aligned_questions(first.run, run) for run in runs]
    questions = []
    for question_id in first.run.questions:
        if not all(question_id in logs for logs in logs_by_id):
            continue
        logs = [run_logs[question_id] for run_logs in logs_by_id]
        shared_turns = set.intersection(*(log.turns for log in logs))
        if not shared_turns:
            continue
        first_log, first_base, second_log, second_base = [
            log.only_turns(shared_turns) for log in logs
        ]
        first_pair = with_comparable_times(first_log, first_base)
        second_pair = with_comparable_times(second_log, second_base)
        questions.append([*first_pair, *second_pair])
    return questions


def _speedup_ratio(
    first: Totals, first_base: Totals, second: Totals, second_base: Totals
) -> dict[str, Amount]:
    return {"speedup_ratio": ratio(first.speedup(first_base), second.speedup(second_base))}


def _totals_by_run(questions: Sequence[Sequence[QuestionLog]]) -> list[list[Totals]]:
    """Turn logs that are indexed by [question][run] into totals indexed by [run][question]."""
    return [[log.totals() for log in run_logs] for run_logs in zip(*questions, strict=True)]


def _not_covered(first: RunLog, second: RunLog, figures: Mapping[str, Amount]) -> list[str]:
    """Name the sources of chance that can separate two runs, but lie outside the intervals."""
    first_line = first.reader.first
    second_line = second.reader.first
    first_weights = [first_line.options.get(name) for name in _DRAFTER_FINGERPRINTS]
    second_weights = [second_line.options.get(name) for name in _DRAFTER_FINGERPRINTS]

    sources = []
    if any(first_weights) and any(second_weights) and first_weights != second_weights:
        sources.append("training")
    # If a drafter learns from its earlier answers, its figures depend on the questions' order.
    if first_line.learns or second_line.learns:
        sources.append("order")
    if figures["speed_ratio"] is not None:
        sources.append("timing")
    if figures["predicted_speed_ratio"] is not None:
        sources.append("cost_model")
    return sources
