"""Turn the options of `eagle eval` into runs: one for the method, and one for its baseline."""

import logging
import os
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from eagle.builder.method import Method
from eagle.errors import require
from eagle.evaluation.analysis.run_log import baseline_beside
from eagle.evaluation.analysis.summary import Summary, stats
from eagle.evaluation.questions.reader import Question, read_questions
from eagle.evaluation.run.options import DEFAULT_ANSWER_FILE, EvalOptions
from eagle.evaluation.run.runner import Run, evaluate
from eagle.models.loaded import Models
from eagle.options import DraftOptions


def evaluate_with(models: Models, options: EvalOptions) -> Summary:
    """Answer the questions in this process, and return the statistics of the answer file."""
    questions = read_questions(options.questions)
    runs = make_runs(models, options, questions)
    deque(evaluate(runs, questions), maxlen=0)
    return stats(*(run.path for run in runs))


def make_runs(
    models: Models,
    options: EvalOptions,
    questions: Sequence[Question],
    file_pattern: str = DEFAULT_ANSWER_FILE,
    published: dict[str, Any] | None = None,  # A preset's figures from its paper.
) -> list[Run]:
    method = Method(models, options.draft, options.sampling)
    model_id, bench = options.model_id or method.name, options.questions.name
    names = {"bench": bench, "model_id": model_id.replace("/", "-")}
    default_path = file_pattern.format(**names, temperature=options.sampling.temperature)
    path = options.answer_file or Path(default_path)
    require(not path.is_dir(), f"--answer-file {path} is a folder")
    settings = options.num_choices, options.batch_size, options.system_message
    labels = {"bench_name": bench, "published": published}
    run = Run(method, path, model_id, *settings, options.trace_trees, labels)
    if options.answer_file:
        run = _as_begun(run, options)
    else:
        numbered = (_as_begun(each, options) for each in _numbered(run))
        run = next(each for each in numbered if not each.file.is_taken(questions))
        if run.path != path:
            logging.getLogger(__name__).warning("%s holds another run; using %s", path, run.path)
    if not (options.paired or options.base_file):
        return [run]
    require(method.policy, "--paired compares a drafter with plain decoding, but nothing drafts")
    base = options.base_file or baseline_beside(run.path)
    require(not base.is_dir(), f"--base-file {base} is a folder")
    require(base.resolve() != run.path.resolve(), "--base-file and --answer-file must differ")
    plain = Method(models, DraftOptions(drafter="none"), run.method.sampling)
    return [
        replace(run, labels=labels | {"base_file": os.path.relpath(base, run.path.parent)}),
        Run(
            plain,
            base,
            plain.name,
            *settings,
            labels=labels | {"published": None},
            path_option="--base-file",
        ),
    ]


def _as_begun(run: Run, options: EvalOptions) -> Run:
    models = run.method.models
    sampling = models.as_begun(options.sampling, run.path)
    if sampling is options.sampling:
        return run
    return replace(run, method=Method(models, options.draft, sampling))


def _numbered(run: Run) -> Iterator[Run]:
    """Yield the run with its own file, and then with -2, -3 and so on in that file's name."""
    yield run
    for number in count(2):
        yield replace(run, path=run.path.with_stem(f"{run.path.stem}-{number}"))
