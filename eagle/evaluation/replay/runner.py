"""Replay an answer file with one method or with many, and write an answer file for each."""

import logging
import uuid
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any

from eagle.builder.method import Method
from eagle.errors import require
from eagle.evaluation.analysis.summary import Summary, stats
from eagle.evaluation.answers.schema import Replay, RoundCosts
from eagle.evaluation.replay.costs import measure_costs
from eagle.evaluation.replay.options import ReplayOptions
from eagle.evaluation.replay.recording import Features, Recorded, check_target, in_batches, rebuild
from eagle.evaluation.replay.rounds import check_method, check_rule, features_for, replay_turns
from eagle.evaluation.replay.source import Source
from eagle.evaluation.run.environment import environment
from eagle.evaluation.run.runner import Run
from eagle.evaluation.run.writer import AnswerFile, Asked, Line
from eagle.models.loaded import Models
from eagle.utils.appending import append_records
from eagle.utils.files import exclusive
from eagle.utils.terminal import progress_bar

_FROM_THE_SOURCE = {"prompt_ids", "sampling", "token_texts"}
_PROBES = 2  # The prompts on which each method's costs are measured.


@dataclass(frozen=True)
class ReplayedRun(Run):
    predicts: bool = False

    def __post_init__(self) -> None:
        check_method(self.method)

    @cached_property
    def file(self) -> AnswerFile:
        return replace(super().file, is_replayed=True)

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"replayed": True, "predicted": self.predicts}


def replay_with(models: Models, source: Source, options: ReplayOptions) -> Summary:
    """Run `eagle replay`, and return the statistics of the file that it wrote."""
    path = options.answer_file
    require(not path.is_dir(), f"--answer-file {path} is a folder")
    source.check_sampling(options.sampling)
    check_rule(options.sampling)
    check_target(source, models)
    method = Method(models, options.draft, options.sampling)
    run = ReplayedRun(
        method,
        path,
        options.model_id or method.name,
        num_choices=source.options.get("num_choices", 1),
        system_prompt=source.options.get("system_prompt"),
        trace_trees=options.trace_trees,
        labels={"bench_name": source.bench_name, "published": None},
        predicts=options.predict,
    )
    replay([run], source, options.batch_size)
    return stats(path)


def replay(runs: Sequence[ReplayedRun], source: Source, rows: int) -> None:
    """The target reads each batch of answers once, and then every method replays that batch."""
    models = runs[0].method.models
    if source.truncation:
        logging.getLogger(__name__).warning("%s", source.truncation)
    ids = {str(question.question_id) for question in source.questions}
    with ExitStack() as stack:
        missing = []
        planned = []  # The questions that each finished file will hold.
        for run in runs:
            stack.enter_context(exclusive(run.path))
            source.check_output(run.path, run.path_option)
            answered = set(run.file.answered(source.questions))
            missing.append(ids - answered)
            planned.append(max(source.planned, len(ids | answered)))
        needed = set[str]().union(*missing)
        if not needed:
            return
        methods = [run.method for run in runs]
        about = environment(models) | {"launch_id": uuid.uuid4().hex}
        costs: dict[int, RoundCosts] = {}
        bar = stack.enter_context(progress_bar("replaying", sum(map(len, missing)), "answer"))
        lines = (rebuild(source, models, q, a) for q, a in source if str(q.question_id) in needed)
        for batch in in_batches(lines, rows):
            features = features_for(methods, [turn for line in batch for turn in line.turns])
            for number, (run, lacking) in enumerate(zip(runs, missing, strict=True)):
                if lacking.isdisjoint(str(line.question.question_id) for line in batch):
                    continue
                if run.predicts and number not in costs and features.turns:
                    costs[number] = measure_costs(run.method, features.typical_requests(_PROBES))
                record = Replay(
                    source=str(source.path),
                    source_dtype=source.options.get("dtype"),
                    costs=costs.get(number),
                )
                made = _lines(run, batch, features, record, about | {"planned": planned[number]})
                new = [line for line in made if str(line["question_id"]) in lacking]
                append_records(run.path, new, private=source.is_served)
                bar.update(len(new))


def _lines(
    run: Run, batch: Sequence[Recorded], features: Features, record: Replay, about: dict[str, Any]
) -> list[Line]:
    replayed = replay_turns(run.method, features, traces=run.trace_trees)
    record.approximate = replayed.approximate
    generations, lines = iter(replayed.generations), []
    for line in batch:
        choices = []
        for index, choice in enumerate(line.answer.choices):
            own = map(run.file.turn, islice(generations, len(choice.turns)))
            turns = [
                turn.model_copy(
                    update=stored.model_dump(include=_FROM_THE_SOURCE, exclude_none=True)
                )
                for turn, stored in zip(own, choice.per_turn or (), strict=True)
            ]
            choices.append(run.file.choice(index, choice.turns, turns, choice.failed))
        own_record = record.model_dump() | {"answer_id": line.answer.answer_id}
        lines.append(
            run.file.line(
                Asked.of(line.question), choices, run.labels | about | {"replay": own_record}
            )
        )
    return lines
