"""Answer a question set with one method, or with several in alternation, on one rank or many."""

import logging
import math
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from eagle.builder.method import Method
from eagle.conversations.audio import AUDIO
from eagle.errors import EagleError, require, some_of
from eagle.evaluation.questions.dialogue import Dialogue
from eagle.evaluation.questions.reader import Question
from eagle.evaluation.run.answering import answer_all, next_request
from eagle.evaluation.run.environment import environment, resolved_options
from eagle.evaluation.run.ranks import Ranks
from eagle.evaluation.run.writer import AnswerFile, Asked, Line
from eagle.utils.appending import append_records
from eagle.utils.files import exclusive
from eagle.utils.terminal import printable, progress_bar

_log = logging.getLogger(__name__)
_SETTINGS = ("num_choices", "batch_size", "system_prompt", "trace_trees")
# Answers are written after this many batches of questions. A larger value keeps the rows fuller,
# but loses more work in a crash.
_FILLINGS = 4


@dataclass(frozen=True)
class Run:
    """One method and its answer file."""

    method: Method
    path: Path
    model_id: str
    num_choices: int = 1
    batch_size: int = 1
    system_prompt: str | None = None
    trace_trees: bool = False
    labels: dict[str, Any] = field(default_factory=dict)  # These are stored beside the options.
    path_option: str = "--answer-file"  # The flag that chooses the file, for errors.

    @cached_property
    def file(self) -> AnswerFile:
        chat = self.method.models.target.chat
        logs_levels = bool(self.method.policy and self.method.policy.varies_depth)
        return AnswerFile(
            self.path, self.path_option, self.model_id, self.settings(), chat, logs_levels
        )

    def settings(self) -> dict[str, Any]:
        return resolved_options(self.method) | {name: getattr(self, name) for name in _SETTINGS}

    def warm_up(self, prompt: Sequence[int]) -> None:
        self.method.warm_up(prompt)

    def answer(
        self, questions: Sequence[Question], about: dict[str, Any], tick: Callable[[], object]
    ) -> list[Line]:
        count = self.num_choices
        dialogues = [Dialogue(q, n, self.system_prompt) for q in questions for n in range(count)]
        choices = self.choices(dialogues, tick)
        return [
            self.file.line(
                Asked.of(question), choices[number * count :][:count], self.labels | about
            )
            for number, question in enumerate(questions)
        ]

    def choices(self, dialogues: list[Dialogue], tick: Callable[[], object]) -> list[Line]:
        answer_all(self.method, dialogues, self.batch_size, tick, traces=self.trace_trees)
        return [
            self.file.choice(
                each.index, each.texts, list(map(self.file.turn, each.generations)), each.failed
            )
            for each in dialogues
        ]


def evaluate(
    runs: Sequence[Run], questions: Sequence[Question], ranks: Ranks | None = None
) -> Iterator[Line]:
    """Yield each line after it has been written.

    All runs answer one batch of questions before the next batch, and the runs take turns to go
    first. A change in the machine's speed therefore affects them all equally.
    """
    ranks = ranks or Ranks()
    _check_ranks(runs, ranks.count)
    prompt = _check_prompts(runs[0], questions, warn=ranks.rank == 0)
    with ExitStack() as locks:
        launch_id, answered = ranks.agree(partial(_open_files, runs, questions, locks))
        ids = [str(question.question_id) for question in questions]
        missing = [set(ids) - set(each) for each in answered]
        pending = [
            q for q, key in zip(questions, ids, strict=True) if any(key in m for m in missing)
        ]
        size = _questions_at_once(runs[0], math.ceil(len(pending) / ranks.count))
        batches = [pending[start : start + size] for start in range(0, len(pending), size)]
        for run, lacking in zip(runs, missing, strict=True):
            if ranks.rank == 0 and len(lacking) < len(ids):
                _log.info(
                    "%s already answers %d of %d", run.path, len(ids) - len(lacking), len(ids)
                )
            for loader in run.method.loaders if lacking and run.path.exists() else ():
                loader.resume(run.path)
            if lacking and ranks.rank < len(batches):
                run.warm_up(prompt)

        def work(job: int) -> list[list[Line]]:
            lines: list[list[Line]] = [[] for _ in runs]
            for turn in range(len(runs)):
                arm = (job // ranks.count + turn) % len(runs)
                if own := [q for q in batches[job] if str(q.question_id) in missing[arm]]:
                    about = environment(runs[arm].method.models, ranks.rank, ranks.count)
                    about |= {"launch_id": launch_id, "planned": len({*ids, *answered[arm]})}
                    lines[arm] = runs[arm].answer(own, about, tick=lambda: bar.update(0))
            return lines

        with progress_bar("answering", sum(map(len, missing)), "answer") as bar:
            for results in ranks.map(work, range(len(batches))):
                for run, lines in zip(runs, results, strict=True):
                    if lines:
                        append_records(run.path, lines)
                    bar.update(len(lines))
                    yield from lines


def _questions_at_once(run: Run, for_each_rank: int) -> int:
    one_filling = max(1, run.batch_size // run.num_choices)
    most = _FILLINGS * one_filling if run.batch_size > 1 else 1
    return max(one_filling, min(most, for_each_rank))


def _check_ranks(runs: Sequence[Run], ranks: int) -> None:
    require(
        ranks == 1 or not any(run.method.learns for run in runs),
        "a drafter that learns needs all the questions in their order, so it runs on one rank",
    )


def check(runs: Sequence[Run], questions: Sequence[Question]) -> None:
    """Raise the errors that `evaluate` would raise, before other processes are started."""
    _check_ranks(runs, 2)
    _check_prompts(runs[0], questions, warn=False)
    with ExitStack() as locks:
        _open_files(runs, questions, locks)


def _check_prompts(run: Run, questions: Sequence[Question], *, warn: bool) -> Sequence[int]:
    """Refuse a run that can answer nothing. Return a prompt to warm up on."""
    prompts, errors = [], {}
    for question in questions:
        try:
            prompts.append(
                next_request(run.method, Dialogue(question, 0, run.system_prompt)).token_prompt
            )
        except EagleError as error:
            # A bad audio file stops the run, so that the user can replace it and start again.
            if AUDIO in question.variables:
                raise
            errors[question.question_id] = str(error)
    first_error = next(iter(errors.values()), "")
    require(prompts, first_error)
    if errors and warn:
        _log.warning(
            "%s", printable(f"these questions will fail: {some_of(errors)} ({first_error})")
        )
    return prompts[0]


def _open_files(
    runs: Sequence[Run], questions: Sequence[Question], locks: ExitStack
) -> tuple[str, list[list[str]]]:
    """Return an id for this launch, and the question ids that each run's file already holds."""
    answered = []
    for run in runs:
        locks.enter_context(exclusive(run.path))
        answered.append(run.file.answered(questions))
    return uuid.uuid4().hex, answered
