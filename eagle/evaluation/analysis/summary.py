"""Summarize an answer file, alone or against a baseline. This is what `eagle stats` prints.

A summary is a dictionary that can be written as JSON. It describes the run, holds the figures of
the whole run and of each group of its questions, and ends with notes on how to read them.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from eagle.errors import require
from eagle.evaluation.analysis import groups, notes
from eagle.evaluation.analysis.baseline_checks import baseline_warnings
from eagle.evaluation.analysis.breakdowns import BREAKDOWNS, breakdowns
from eagle.evaluation.analysis.cached_prompts import cache_notes
from eagle.evaluation.analysis.diagnosis import diagnose
from eagle.evaluation.analysis.figures import (
    Figures,
    PairedQuestion,
    comparably_timed_totals,
    group_figures,
)
from eagle.evaluation.analysis.judging import describe_accuracy, scorer_name
from eagle.evaluation.analysis.metrics import Totals, pool
from eagle.evaluation.analysis.run_log import RunLog, count_scorers, read_run
from eagle.evaluation.analysis.run_pairs import find_baseline, pair_runs, unmatched_questions
from eagle.evaluation.analysis.served import latency, plain_request_notes, plain_requests
from eagle.evaluation.analysis.variants import training_of
from eagle.evaluation.answers.schema import AnswerLine
from eagle.evaluation.questions.reader import Question, look_up_questions
from eagle.utils.progress import stage

GROUPINGS = (*BREAKDOWNS, "choice")  # These are the values of `--by`, apart from `all`.
File = str | PathLike[str]
Summary = dict[str, Any]


def stats(
    file: File,
    base: File | None = None,
    *,
    bench_name: str | None = None,
    question_file: File | None = None,
    by: str | Sequence[str] = (),
    scorer: Any = "auto",
) -> Summary:
    """Compute the statistics of an answer file, as `eagle stats FILE --json` prints them.

    ```python
    summary = stats("eagle.jsonl", "plain.jsonl")
    print(summary["tau"], summary["speedup"], summary["intervals"]["speedup"])
    ```

    Args:
        file: An answer file from this project, from upstream EAGLE or from Spec-Bench.
        base: A baseline's answers to the same questions. A baseline adds the `speedup`, and a
            `diagnosis` of what limits it. The default is the baseline that `--paired` wrote for
            this run, if there is such a file.
        bench_name: The name of the question set, such as `mt_bench`. The set supplies the
            categories that the file lacks, and its references replace the file's.
        question_file: The question set as a file, in place of `bench_name`.
        by: One or more further breakdowns: `context`, `position`, `token`, `confidence` or
            `choice`. `all` gives every breakdown for which the file has the data.
        scorer: How to judge the answers that have a reference, as in `score`.

    Returns:
        The figures by name, such as `tau`, `n_alpha` and `tokens_per_second`. A figure that the
        file cannot tell is None. `intervals` holds each rate's 95% interval over the questions.
        `per_task`, `per_category` and `per_turn` hold the same figures for each group, and `notes`
        says what to know when reading them. The manual's page on metrics defines every key.

    Raises:
        EagleError: If a file is not an answer file, or if the baseline answers other questions.
    """
    # These are the question set's questions by id. There are none if no set is named.
    known_questions = look_up_questions(bench_name, question_file)
    groupings = [by] if isinstance(by, str) else by
    return stats_of([file], [base], known_questions, groupings, scorer)[0]


def stats_of(
    files: Sequence[File],
    bases: Sequence[File | None],
    known_questions: Mapping[str, Question],
    by: Sequence[str] = (),
    scorer: Any = "auto",
    only_question_ids: Collection[str] | None = None,
) -> list[Summary]:
    """Summarize several answer files, and add what can only be said of them together.

    `bases` holds each file's baseline. Where it holds None, the baseline that `--paired` wrote is
    used, if there is one. `known_questions` holds a question set's questions by id, which supply
    what the files lack. With `only_question_ids`, the figures cover just those questions.

    Runs on the same questions get the same `question_set`. Runs that differ only in their seed
    also get `over_seeds`, which is the spread of their figures.
    """
    require(set(by) <= {*GROUPINGS, "all"}, f"--by must be {', '.join(GROUPINGS)} or all")
    scorer = scorer_name(scorer)
    baselines = {
        base: read_run(Path(base), known_questions, scorer, only_question_ids)
        for base in dict.fromkeys(bases)
        if base is not None
    }

    summaries = []
    run_options = []
    first_run_of_each_set: list[RunLog] = []
    for file, base in zip(files, bases, strict=True):
        run = read_run(Path(file), known_questions, scorer, only_question_ids)
        baseline = find_baseline(run, known_questions) if base is None else baselines[base]
        with stage(f"computing the statistics of {file}"):
            summary = _summarize(run, baseline, by)

        # Runs are matched question by question. Comparing their `question_set` digests would not
        # work, because another program's file may hold the same questions without their texts or
        # ids.
        first_on_its_set = _run_on_same_questions(run, first_run_of_each_set)
        if first_on_its_set is None:
            first_on_its_set = run
            first_run_of_each_set.append(run)
        summary["question_set"] = first_on_its_set.question_set

        summaries.append(summary)
        run_options.append(run.reader.first.options)

    _add_spread_over_seeds(summaries, run_options)
    return summaries


def _run_on_same_questions(run: RunLog, candidates: Sequence[RunLog]) -> RunLog | None:
    for candidate in candidates:
        if not unmatched_questions(run, candidate):
            return candidate
    return None


def _add_spread_over_seeds(
    summaries: Sequence[Summary], run_options: Sequence[dict[str, Any]]
) -> None:
    """Add the key `over_seeds` to the summaries of runs that differ only in their seed.

    It holds the mean and the standard deviation, across those runs, of figures such as tau.
    """
    by_method_and_seed = defaultdict[str, dict[str, Summary]](dict)
    for summary, options in zip(summaries, run_options, strict=True):
        options_without_seed = sorted((options | {"seed": 0}).items())
        method = repr((options_without_seed, summary["question_set"]))
        seed = repr(options.get("seed"))
        by_method_and_seed[method].setdefault(seed, summary)

    for by_seed in by_method_and_seed.values():
        repeats = list(by_seed.values())
        if len(repeats) > 1:
            for summary in repeats:
                summary["over_seeds"] = groups.spread(repeats)


def _summarize(run: RunLog, baseline: RunLog | None, by: Sequence[str]) -> Summary:
    """Return the summary of one run. With a baseline, it covers the turns that both answered."""
    first_line = run.reader.first
    questions, file_notes = questions_to_summarize(run, baseline)
    totals = pool(question.run.totals() for question in questions)
    temperatures = _served_temperatures(questions)
    # A run that reproduces a paper's experiment records the figures that the paper published.
    paper_figures = first_line.run.published if first_line.run else None

    run_notes = notes.sampling_notes(first_line, temperatures)
    run_notes += file_notes
    run_notes += notes.foreign_file_notes(first_line, totals)
    summary = {
        **_describe_run(run, questions, totals, temperatures),
        **group_figures(questions),
        "accepted_by_source": dict(run.accepted_by_drafter.most_common()) or None,
        "latency": latency(run.questions.values()),
        "plain_requests": plain_requests(run),
        "per_task": groups.per_task(questions),
        "per_category": groups.per_category(questions),
        "per_temperature": groups.per_temperature(questions) if len(temperatures) > 1 else {},
        "per_turn": groups.per_turn(questions),
        "published": paper_figures.model_dump() if paper_figures else None,
        "notes": list(dict.fromkeys(run_notes)),
    }

    if "accuracy" in summary:
        summary["scorers"] = count_scorers(question.run for question in questions)
        summary["notes"].append(describe_accuracy(summary))

    summary |= _requested_breakdowns(run, questions, totals, by)

    if first_line.step is not None:
        summary["per_step"] = groups.per_step(questions)
    if first_line.learns:
        summary["learning_time"] = totals.learning_time
        summary["over_time"] = groups.over_time(questions)
        summary["notes"].append(notes.learning_note(totals))

    summary["notes"] += notes.replay_notes(run, totals)
    summary["notes"] += plain_request_notes(run)
    if summary["automatic_tree"]:  # --tree auto pauses drafting while drafts do not pay.
        summary["notes"] += notes.paused_drafting_notes(totals)

    if baseline:
        summary |= _compare_with_baseline(run, baseline, questions)
        if summary["interleaved"] is False:
            summary["notes"].append(notes.NOT_INTERLEAVED_NOTE)
    return summary


def questions_to_summarize(
    run: RunLog, baseline: RunLog | None
) -> tuple[list[PairedQuestion], list[str]]:
    """Return the questions that the figures cover, and notes on what is left out of them."""
    if baseline is None:
        answered = [log for log in run.questions.values() if log.turn_totals]
        return [PairedQuestion(log) for log in answered], run.notes

    pairs, pairing_notes = pair_runs(run, baseline)
    questions = [PairedQuestion(run_log, base_log) for run_log, base_log in pairs]
    return questions, run.notes + baseline.notes + pairing_notes + cache_notes(pairs)


def _served_temperatures(questions: Sequence[PairedQuestion]) -> list[float]:
    """Return the distinct temperatures of a server's requests, or [] for any other file."""
    temperatures = {question.run.temperature for question in questions}
    return sorted(temperature for temperature in temperatures if temperature is not None)


def _describe_run(
    run: RunLog,
    questions: Sequence[PairedQuestion],
    totals: Totals,
    served_temperatures: Sequence[float],
) -> Summary:
    """Return the part of a summary that says what kind of run it is.

    In a server's log, each request has its own temperature. `served_temperatures` holds the
    distinct ones, and is empty for any other file.
    """
    first_line = run.reader.first
    options = first_line.options
    is_automatic = first_line.tree is not None and first_line.tree.sized_by_cost
    mixes_temperatures = len(served_temperatures) > 1
    temperature = served_temperatures[0] if served_temperatures else options.get("temperature")
    shown_temperature = "mixed" if mixes_temperatures else temperature
    return {
        "file": str(run.reader.path),
        "model_id": first_line.model_id,
        "turns": sum(len(question.run.turn_totals) for question in questions),
        "failed_turns": run.failed_turns,
        "lossy": first_line.is_lossy,
        "learning": first_line.learns,
        "replayed": first_line.replay is not None,
        "approximate": run.approximate,
        "bench_name": first_line.bench_name,
        "given_name": _given_name(first_line),
        "swept": first_line.run.swept if first_line.run else None,
        "training_seed": training_of(options).get("seed"),
        "accept": options.get("accept") if first_line.tree else None,
        "plain": run.is_plain,
        "temperature": None if mixes_temperatures else temperature,
        "alpha_kind": _alpha_kind(first_line),
        "automatic_tree": is_automatic,
        # The trees that --tree auto records hold calibrated probabilities. The exception is a run
        # with CUDA graphs, which drafts fixed trees from the drafter's raw probabilities.
        "already_calibrated": is_automatic and not _used_cuda_graphs(first_line),
        "paused_rounds": totals.undrafted_rounds if is_automatic else None,
        "conditions": _settings_outside_the_method(options, shown_temperature),
        "target_fingerprint": options.get("target_fingerprint"),
    }


def _given_name(first_line: AnswerLine) -> str | None:
    """Return the name that the user gave with `--model-id`, or None for a default name.

    Any name that starts with the target's name is taken to be a default.
    """
    if first_line.run is None or not first_line.model_id:
        return None
    target_name = Path(str(first_line.options.get("base_model_path"))).name
    return None if first_line.model_id.startswith(target_name) else first_line.model_id


def _alpha_kind(first_line: AnswerLine) -> str | None:
    """Return "chain" or "tree": the shape of the drafts on which n-alpha was measured.

    Only a chain's n-alpha can be compared with the papers' figures.
    """
    if first_line.tree is None:
        return None
    return "chain" if first_line.tree.width == 1 else "tree"


def _used_cuda_graphs(first_line: AnswerLine) -> bool:
    kernels = first_line.run.hardware.get("kernels") if first_line.run else None
    return isinstance(kernels, list) and "graphs" in kernels


def _settings_outside_the_method(options: Mapping[str, Any], temperature: object) -> dict[str, Any]:
    """Return the settings that change tau or the speed, but are not part of the method."""
    target = options.get("base_model_path")
    conditions = {
        "target": Path(str(target)).name if target else target,
        "temperature": temperature,
        "quantize": options.get("quantize"),
        "batch_size": options.get("batch_size"),
        "max_new_tokens": options.get("max_new_tokens"),
    }
    if temperature:  # Greedy decoding is the same under any top-p or top-k.
        conditions["top_p"] = options.get("top_p")
        conditions["sample_top_k"] = options.get("sample_top_k")
    return {name: value for name, value in conditions.items() if value is not None}


def _requested_breakdowns(
    run: RunLog, questions: Sequence[PairedQuestion], totals: Totals, by: Sequence[str]
) -> Figures:
    """Return the breakdowns that `--by` names. `all` means every breakdown that has data."""
    requested = GROUPINGS if "all" in by else by
    figures: Figures = {}
    if set(requested) & set(BREAKDOWNS):
        # `lengths` is a histogram, with an entry for each round length from 1 to the longest.
        longest_round = len(totals.lengths or ())
        figures |= breakdowns(
            run.reader.path,
            turns={question.run.question_id: question.run.turns for question in questions},
            by=requested,
            longest_round=longest_round,
            required="all" not in by,
        )
    if "choice" in requested:
        figures["per_choice"] = groups.per_choice(questions)
        figures["over_choices"] = groups.spread(figures["per_choice"])
    return figures


def _compare_with_baseline(
    run: RunLog, baseline: RunLog, questions: Sequence[PairedQuestion]
) -> Summary:
    """Return the part of a summary that explains the speedup, and says how far to trust it."""
    # Every line of a file repeats its run's settings, so they are read from the first line.
    first_line = run.reader.first
    base_first_line = baseline.reader.first
    run_totals, base_totals = comparably_timed_totals(questions)
    pooled = pool(run_totals)
    pooled_base = pool(base_totals)

    identical = [log for log, base_log in questions if base_log and log.has_same_output(base_log)]
    # A replay works out its rounds from finished answers, so it has no times.
    both_are_timed = first_line.replay is None and base_first_line.replay is None
    return {
        "base_file": str(baseline.reader.path),
        "identical_questions": len(identical),
        "interleaved": _were_interleaved(questions) if both_are_timed else None,
        "diagnosis": diagnose(pooled, pooled_base, first_line.tree, first_line.options),
        "warnings": baseline_warnings(pooled, pooled_base, first_line.run, base_first_line.run),
    }


def _were_interleaved(questions: Sequence[PairedQuestion]) -> bool | None:
    """Say whether the run and its baseline took turns within one command, for every question.

    The result is None if the files do not record which command wrote them.
    """
    interleaved = True
    for run_log, base_log in questions:
        if base_log is None or not run_log.launch_id or not base_log.launch_id:
            return None
        if run_log.launch_id != base_log.launch_id:
            interleaved = False
    return interleaved
