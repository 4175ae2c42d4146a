"""Turn the options of `eagle eval` into runs: one for the method, and one for its baseline."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from eagle.builder.method import Method
from eagle.errors import require
from eagle.evaluation.analysis.run_pairs import baseline_beside
from eagle.evaluation.analysis.summary import Summary, stats
from eagle.evaluation.questions.reader import Question, read_questions
from eagle.evaluation.replay.hosted_run import HostedRun
from eagle.evaluation.replay.memory_plan import plan_memory
from eagle.evaluation.replay.options import for_a_servers_text
from eagle.evaluation.run.options import DEFAULT_ANSWER_FILE, EvalOptions
from eagle.evaluation.run.runner import Run, evaluate
from eagle.models.loaded import Models
from eagle.options import DraftOptions


def evaluate_with(models: Models, options: EvalOptions) -> Summary:
    """Answer the questions in this process, and return the statistics of the answer file."""
    questions = read_questions(options.questions)
    runs = make_runs(models, options, questions)
    for _ in evaluate(runs, questions):  # Iterating writes the answer files.
        pass
    baseline_path = runs[1].path if len(runs) > 1 else None
    return stats(runs[0].path, baseline_path)


def make_runs(
    models: Models,
    options: EvalOptions,
    questions: Sequence[Question],
    file_pattern: str = DEFAULT_ANSWER_FILE,
    published: dict[str, Any] | None = None,
) -> list[Run]:
    """Return the method's run, followed by its baseline's run if the options ask for one.

    `file_pattern` names the answer file if the options do not. `published` holds the results that a
    preset's paper reports, which are stored with the answers.
    """
    run_class = Run
    if models.is_hosted:
        _refuse_timing_and_ranks(options)
        options = replace(options, draft=for_a_servers_text(options.draft, options.sampling))
        run_class = HostedRun
    method = Method(models, options.draft, options.sampling)
    if models.is_hosted:
        logging.getLogger(__name__).info("%s", plan_memory(method))
    model_id = options.model_id or method.name
    default_path = file_pattern.format(
        bench=options.questions.name,
        model_id=model_id.replace("/", "-"),
        temperature=options.sampling.temperature,
    )
    path = options.answer_file or Path(default_path)
    require(not path.is_dir(), f"--answer-file {path} is a folder")

    run = run_class(
        method,
        path,
        model_id,
        num_choices=options.num_choices,
        batch_size=options.batch_size,
        system_prompt=options.system_message,
        trace_trees=options.trace_trees,
        labels={"bench_name": options.questions.name, "published": published},
    )
    # A run resumes its answer file if that exists, and must then sample as the file's answers did.
    # If the default path holds another run's answers, a number is added to the file's name.
    if options.answer_file:
        run = _with_sampling_of_existing_file(run, options)
    else:
        run = _with_free_or_resumable_path(run, options, questions)

    if options.paired or options.base_file:
        return _with_baseline(run, options.base_file or baseline_beside(run.path))
    return [run]


def _refuse_timing_and_ranks(options: EvalOptions) -> None:
    require(
        not (options.paired or options.base_file),
        "--server measures no speed, so it has no use for --paired or --base-file; after a preset, "
        "give --no-paired",
    )
    require(options.num_gpus_total == 1, "--server runs the target, so leave out --num-gpus-total")


def _with_sampling_of_existing_file(run: Run, options: EvalOptions) -> Run:
    """Return `run`, changed if needed to sample as the answers already in its file were sampled.

    A file in an earlier format was sampled without the logits processors of the checkpoint's
    generation config. A run that adds to such a file must leave them out too.
    """
    models = run.method.models
    # `sampling_to_resume` turns those processors off for such a file. Otherwise it returns its
    # argument.
    sampling = models.sampling_to_resume(options.sampling, run.path)
    if sampling is options.sampling:
        return run
    return replace(run, method=Method(models, options.draft, sampling))


def _with_free_or_resumable_path(
    run: Run, options: EvalOptions, questions: Sequence[Question]
) -> Run:
    """Return `run` with a path that does not hold another run's answers.

    The default path is tried first, and then that path with the suffixes -2, -3 and so on. A run
    that resumes a file in an earlier format must sample as that file did. So the run's sampling is
    adapted to each file before their options are compared.
    """
    candidate = _with_sampling_of_existing_file(run, options)
    number = 1
    while candidate.file.holds_another_run(questions):
        number += 1
        path = run.path.with_stem(f"{run.path.stem}-{number}")
        candidate = _with_sampling_of_existing_file(replace(run, path=path), options)

    if candidate.path != run.path:
        logging.getLogger(__name__).warning(
            "%s holds another run; using %s", run.path, candidate.path
        )
    return candidate


def _with_baseline(run: Run, base_path: Path) -> list[Run]:
    """Return `run` and its baseline, which is a run of plain decoding that writes `base_path`.

    The returned `run` records the baseline's path in its `labels`.
    """
    require(
        run.method.policy, "--paired compares a drafter with plain decoding, but nothing drafts"
    )
    require(not base_path.is_dir(), f"--base-file {base_path} is a folder")
    require(base_path.resolve() != run.path.resolve(), "--base-file and --answer-file must differ")

    plain = Method(run.method.models, DraftOptions(drafter="none"), run.method.sampling)
    baseline = replace(
        run,
        method=plain,
        path=base_path,
        model_id=plain.name,
        trace_trees=False,
        labels=run.labels | {"published": None},  # A paper's results apply only to the drafter.
        path_option="--base-file",
    )
    relative_base_path = os.path.relpath(base_path, run.path.parent)
    return [replace(run, labels=run.labels | {"base_file": relative_base_path}), baseline]
