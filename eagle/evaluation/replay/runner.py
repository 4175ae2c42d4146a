"""Replay an answer file with one method or with many, and write an answer file for each."""

import logging
import uuid
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from eagle.builder.method import Method
from eagle.core.records import Generation
from eagle.errors import require
from eagle.evaluation.analysis.summary import Summary, stats
from eagle.evaluation.answers.schema import Replay, RoundCosts, Turn
from eagle.evaluation.questions.reader import Question
from eagle.evaluation.replay.costs import measure_costs
from eagle.evaluation.replay.features import Features
from eagle.evaluation.replay.options import ReplayOptions
from eagle.evaluation.replay.recording import (
    RecordedLine,
    check_target,
    in_batches,
    rebuild_requests,
    recordings_of,
    require_same_server,
)
from eagle.evaluation.replay.rounds import (
    check_method,
    check_rule,
    features_for,
    record_of_server_taps,
    replay_turns,
)
from eagle.evaluation.replay.source import Source
from eagle.evaluation.run.environment import environment
from eagle.evaluation.run.runner import Run
from eagle.evaluation.run.writer import AnswerFile, Asked, Line
from eagle.models.loaded import Models
from eagle.utils.appending import append_records
from eagle.utils.files import exclusive
from eagle.utils.progress import progress_bar

_FIELDS_COPIED_FROM_SOURCE = {"prompt_ids", "sampling", "token_texts"}
_NUM_TIMED_PROMPTS = 2  # Each method's costs are measured on this many prompts.


@dataclass(frozen=True)
class ReplayedRun(Run):
    """A run whose rounds come from a replay."""

    predicts: bool = False
    """Whether the method's costs are measured and stored, so that a speedup can be predicted."""
    server_record: dict[str, str] = field(default_factory=dict)
    """If a server wrote the text, this holds the options that describe that server."""

    def __post_init__(self) -> None:
        check_method(self.method)
        require(
            not (self.predicts and self.method.models.is_hosted),
            "--predict times the target on this machine, so it cannot be used with --server",
        )

    @cached_property
    def file(self) -> AnswerFile:
        return replace(super().file, is_replayed=True)

    def settings(self) -> dict[str, Any]:
        settings = super().settings() | {"replayed": True, "predicted": self.predicts}
        return settings | self.server_record | record_of_server_taps(self.method)


def replay_with(models: Models, source: Source, options: ReplayOptions) -> Summary:
    """Run `eagle replay`, and return the statistics of the file that it wrote."""
    path = options.answer_file
    require(not path.is_dir(), f"--answer-file {path} is a folder")
    source.check_sampling(options.sampling)
    check_rule(options.sampling)
    check_target(source, models)

    method = Method(models, source.draft_options(options.draft), options.sampling)
    # `published` holds a paper's results, but only in a live run of that paper's preset.
    labels = {"bench_name": source.bench_name, "published": None}
    run = ReplayedRun(
        method,
        path,
        model_id=options.model_id or method.name,
        num_choices=source.options.get("num_choices", 1),
        system_prompt=source.options.get("system_prompt"),
        trace_trees=options.trace_trees,
        labels=labels,
        predicts=options.predict,
        server_record=source.server_record,
    )
    replay([run], source, options.batch_size)
    return stats(path)


def replay(runs: Sequence[ReplayedRun], source: Source, batch_size: int) -> None:
    """Replay the answers that each run's file lacks, and append them to that file.

    All the runs must share one target. The target computes the features of each batch of answers
    once, and then every method replays that batch.
    """
    if source.truncation:
        logging.getLogger(__name__).warning("%s", source.truncation)

    with ExitStack() as locks:
        outputs = []
        for run in runs:
            locks.enter_context(exclusive(run.path))
            outputs.append(_Output(run, source))
        num_answers = sum(len(output.missing_ids) for output in outputs)
        if not num_answers:
            return

        models = runs[0].method.models
        methods = [run.method for run in runs]
        environment_record = environment(models) | {"launch_id": uuid.uuid4().hex}
        # Each line of the source file answers one question. `rebuild_requests` turns the line's
        # turns into recordings, each of which pairs a tokenized prompt with its stored answer.
        pending_lines = (
            rebuild_requests(source, models, question, answer)
            for question, answer in source
            if any(output.needs(question) for output in outputs)
        )
        with progress_bar("replaying", num_answers, "answer") as bar:
            for batch in in_batches(pending_lines, batch_size, models):
                features = features_for(methods, recordings_of(batch))
                for output in outputs:
                    num_written = output.append_replays(batch, features, environment_record)
                    bar.update(num_written)


class _Output:
    """The file that one replayed run writes, and the ids of the answers that it still lacks."""

    def __init__(self, run: ReplayedRun, source: Source) -> None:
        self._run = run
        self._source = source
        self._costs: RoundCosts | None = None

        source.check_output(run.path, run.path_option)
        answered_ids = set(run.file.resume(source.questions))
        require_same_server(run.method.models, run.path)
        source_ids = {str(question.question_id) for question in source.questions}
        self.missing_ids = source_ids - answered_ids
        # If the source file has fewer answers than were planned, the output records the same
        # planned number, and so shows as unfinished too.
        self._num_planned_answers = max(source.planned, len(source_ids | answered_ids))

    def needs(self, question: Question) -> bool:
        return str(question.question_id) in self.missing_ids

    def append_replays(
        self, batch: Sequence[RecordedLine], features: Features, environment_record: dict[str, Any]
    ) -> int:
        """Replay a batch, append the lines that the file lacks, and return their number.

        Each line stores `environment_record`: this command's versions, hardware and unique id.
        """
        if not any(self.needs(line.question) for line in batch):
            return 0

        run = self._run
        host = run.method.models.host
        if run.predicts and self._costs is None and features.recordings:
            self._costs = measure_costs(run.method, features.typical_requests(_NUM_TIMED_PROMPTS))
        replayed = replay_turns(run.method, features, traces=run.trace_trees)

        new_lines = []
        start = 0
        for line in batch:
            generations = replayed.generations[start : start + len(line.recordings)]
            start += len(line.recordings)
            if not self.needs(line.question):
                continue
            origin = Replay(
                source=str(self._source.path),
                answer_id=line.answer.answer_id,
                source_dtype=self._source.dtype,
                approximate=replayed.approximate,
                costs=self._costs,
                server_sketch=host.sketch if host else None,
            )
            about_run = run.labels | environment_record
            about_run |= {"planned": self._num_planned_answers, "replay": origin.model_dump()}
            choices = self._choices(line, generations)
            stored_question = Asked.of(line.question)
            new_lines.append(run.file.line(stored_question, choices, about_run))

        append_records(run.path, new_lines, private=self._source.is_served)
        return len(new_lines)

    def _choices(self, line: RecordedLine, generations: Sequence[Generation]) -> list[Line]:
        """Return a line's answers, with the texts of `line` but the rounds of `generations`."""
        remaining = iter(generations)
        choices = []
        for index, choice in enumerate(line.answer.choices):
            turns = [self._turn(next(remaining), stored) for stored in choice.per_turn or ()]
            choices.append(self._run.file.choice(index, choice.turns, turns, choice.failed))
        return choices

    def _turn(self, generation: Generation, stored: Turn) -> Turn:
        copied = stored.model_dump(include=_FIELDS_COPIED_FROM_SOURCE, exclude_none=True)
        return self._run.file.turn(generation).model_copy(update=copied)
