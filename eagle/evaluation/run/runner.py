"""Answer a question set with one method or with several in turn, in one process or in many.

The questions that still need answers are cut into chunks. Every run answers one chunk before any
run starts the next, and the runs take turns to go first. A change in the machine's speed therefore
affects all the runs equally, which is what makes a speedup from `--paired` fair.
"""

import logging
import math
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from eagle.builder.method import Method
from eagle.conversations.audio import AUDIO
from eagle.conversations.image_parts import sources_in
from eagle.errors import BadImage, EagleError, require, some_of
from eagle.evaluation.questions.dialogue import Dialogue
from eagle.evaluation.questions.reader import Question
from eagle.evaluation.run.answering import answer_all, next_request
from eagle.evaluation.run.environment import environment, resolved_options
from eagle.evaluation.run.ranks import Ranks
from eagle.evaluation.run.writer import AnswerFile, Asked, Line
from eagle.text.token_prompt import TokenPrompt
from eagle.utils.appending import append_records
from eagle.utils.files import exclusive
from eagle.utils.progress import progress_bar, stage
from eagle.utils.terminal import printable

_log = logging.getLogger(__name__)
# A chunk has enough questions to fill the engine's batch this many times. A larger chunk keeps the
# batch fuller, but a crash loses more work, because answers are written after each chunk.
_BATCHES_PER_CHUNK = 4


@dataclass(frozen=True)
class Run:
    """One method, the answer file that it writes, and how it asks the questions."""

    method: Method
    path: Path
    model_id: str
    num_choices: int = 1
    batch_size: int = 1
    system_prompt: str | None = None
    trace_trees: bool = False
    labels: dict[str, Any] = field(default_factory=dict)
    """Further entries, such as `bench_name`, to store under `run` in each line of the file."""
    path_option: str = "--answer-file"
    """The flag with which the user chooses `path`. Error messages name it."""

    @cached_property
    def file(self) -> AnswerFile:
        policy = self.method.policy
        return AnswerFile(
            path=self.path,
            path_option=self.path_option,
            model_id=self.model_id,
            options=self.settings(),
            chat=self.method.models.target.chat,
            logs_levels=policy is not None and policy.varies_depth,
        )

    @property
    def chunk_sizes(self) -> tuple[int, int]:
        """The fewest and the most questions to answer between two writes of the file."""
        questions_per_batch = max(1, self.batch_size // self.num_choices)
        # A batched run needs several batches in a chunk, so that a waiting question can replace one
        # that has finished. Without batching, the runs can take turns at every question.
        is_batched = self.batch_size > 1
        return questions_per_batch, _BATCHES_PER_CHUNK * questions_per_batch if is_batched else 1

    def settings(self) -> dict[str, Any]:
        """Return the options that the file records. A run resumes only under the same options."""
        return resolved_options(self.method) | {
            "num_choices": self.num_choices,
            "batch_size": self.batch_size,
            "system_prompt": self.system_prompt,
            "trace_trees": self.trace_trees,
        }

    def warm_up(self, prompt: TokenPrompt) -> None:
        self.method.warm_up(prompt)

    def answer(
        self,
        questions: Sequence[Question],
        about_run: dict[str, Any],
        on_step: Callable[[], object],
    ) -> list[Line]:
        """Answer some questions, and return a line for each, without writing it.

        `about_run` is stored under each line's key `run`. `on_step` is called after each step of
        the engine.
        """
        choices = self.answer_dialogues(self.dialogues_of(questions), on_step)
        return self.lines_of(questions, choices, about_run)

    def dialogues_of(self, questions: Sequence[Question]) -> list[Dialogue]:
        return [
            Dialogue(question, index, self.system_prompt)
            for question in questions
            for index in range(self.num_choices)
        ]

    def lines_of(
        self, questions: Sequence[Question], choices: list[Line], about_run: dict[str, Any]
    ) -> list[Line]:
        """Return a line for each question. `choices` are in the order of `dialogues_of`."""
        lines = []
        for index, question in enumerate(questions):
            start = index * self.num_choices
            question_choices = choices[start : start + self.num_choices]
            lines.append(
                self.file.line(Asked.of(question), question_choices, self.labels | about_run)
            )
        return lines

    def answer_dialogues(
        self, dialogues: list[Dialogue], on_step: Callable[[], object]
    ) -> list[Line]:
        """Answer the dialogues, and return each as an item for the `choices` of an answer line.

        A subclass overrides this method to answer with another engine, such as transformers.
        """
        answer_all(self.method, dialogues, self.batch_size, on_step, traces=self.trace_trees)
        return [self.choice_of(dialogue) for dialogue in dialogues]

    def choice_of(self, dialogue: Dialogue) -> Line:
        turns = [self.file.turn(generation) for generation in dialogue.generations]
        return self.file.choice(dialogue.index, dialogue.texts, turns, dialogue.failed)


@dataclass(frozen=True)
class _Backlog:
    """A run, and the work that its answer file still needs."""

    run: Run
    missing_ids: set[str]
    planned: int
    """The number of questions that the file will hold when the work is done."""

    def needs(self, question: Question) -> bool:
        return str(question.question_id) in self.missing_ids


def evaluate(
    runs: Sequence[Run], questions: Sequence[Question], ranks: Ranks | None = None
) -> Iterator[Line]:
    """Answer the questions that each run's file lacks, and yield each line once it is written.

    With several `ranks`, every rank must call this function, but only rank 0 writes and yields.
    """
    ranks = ranks or Ranks()
    if ranks.count > 1:
        _require_no_learning(runs)
    warm_up_prompt = _check_prompts_and_return_first(runs[0], questions, warn=ranks.rank == 0)

    with ExitStack() as locks:
        # Only rank 0 opens the files. It then sends the result to all the other ranks.
        launch_id, answered_ids = ranks.broadcast_from_rank_0(
            lambda: _open_files(runs, questions, locks)
        )
        backlogs = _backlogs(runs, questions, answered_ids)
        chunks = _chunks(backlogs, questions, ranks.count)
        for backlog in backlogs:
            if ranks.rank == 0:
                _announce_resuming(backlog, len(questions))
            _restore_learning(backlog)
            if backlog.missing_ids and ranks.rank < len(chunks):
                backlog.run.warm_up(warm_up_prompt)

        num_answers = sum(len(backlog.missing_ids) for backlog in backlogs)
        with progress_bar("answering", num_answers, "answer") as bar:

            def answer_chunk(index: int) -> list[list[Line]]:
                # A different run goes first in each chunk. A rank gets only every `ranks.count`-th
                # chunk, so the rotation counts only this rank's chunks.
                first_run = index // ranks.count
                # Updating the bar by 0 at each step only refreshes its display.
                return _answer_chunk(
                    chunks[index], backlogs, first_run, launch_id, ranks, lambda: bar.update(0)
                )

            for lines_per_run in ranks.map(answer_chunk, range(len(chunks))):
                for run, lines in zip(runs, lines_per_run, strict=True):
                    if lines:
                        append_records(run.path, lines)
                    bar.update(len(lines))
                    yield from lines


def check(runs: Sequence[Run], questions: Sequence[Question]) -> None:
    """Make the checks of a distributed `evaluate` in advance, before its processes are started."""
    _require_no_learning(runs)
    _check_prompts_and_return_first(runs[0], questions, warn=False)
    with ExitStack() as locks:
        _open_files(runs, questions, locks)


def _require_no_learning(runs: Sequence[Run]) -> None:
    require(
        not any(run.method.learns for run in runs),
        "a drafter that learns needs all the questions in their order, so it runs on one rank",
    )


def _check_prompts_and_return_first(
    run: Run, questions: Sequence[Question], *, warn: bool
) -> TokenPrompt:
    """Build every question's first prompt, and return the first valid one to warm up on.

    A run that can answer no question at all is refused. With `warn`, a warning lists the questions
    that are going to fail, such as questions that are too long.
    """
    prompts = []
    errors = {}
    with stage("checking the prompts"):
        for question in questions:
            dialogue = Dialogue(question, system_prompt=run.system_prompt)
            try:
                request = next_request(run.method, dialogue)
                for later_image in sources_in(question.script.messages)[len(request.images) :]:
                    later_image.pixels()
            except EagleError as error:
                # A bad image or recording stops the run, so that the user can replace it and start
                # again.
                if isinstance(error, BadImage):
                    raise BadImage(f"question {question.question_id}: {error}") from None
                if AUDIO in question.variables:
                    raise
                errors[question.question_id] = str(error)
            else:
                prompts.append(request.token_prompt)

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
    """Lock each run's file. Return a `launch_id`, and the question ids that each file holds.

    The `launch_id` is a new random id, which is stored in every line that this command writes.
    """
    answered_ids = []
    for run in runs:
        locks.enter_context(exclusive(run.path))
        # `resume` refuses a file from another run, and prepares this run's file for appending.
        ids_in_file = run.file.resume(questions)
        answered_ids.append(ids_in_file)
    return uuid.uuid4().hex, answered_ids


def _backlogs(
    runs: Sequence[Run], questions: Sequence[Question], answered_ids: Sequence[Sequence[str]]
) -> list[_Backlog]:
    """Return the work that each run still has to do. `answered_ids` lists what each file holds.

    `planned` is the number of questions that a file will hold in the end. It includes any that an
    earlier command answered but this one does not ask.
    """
    asked_ids = {str(question.question_id) for question in questions}
    return [
        _Backlog(run, asked_ids - set(answered), planned=len(asked_ids | set(answered)))
        for run, answered in zip(runs, answered_ids, strict=True)
    ]


def _chunks(
    backlogs: Sequence[_Backlog], questions: Sequence[Question], num_ranks: int
) -> list[list[Question]]:
    """Cut the questions that any run still needs into chunks."""
    pending = [
        question for question in questions if any(backlog.needs(question) for backlog in backlogs)
    ]

    # All the runs have the same `batch_size` and `num_choices`. A chunk is made small enough to
    # give every rank some work, but never smaller than one batch.
    questions_per_batch, max_size = backlogs[0].run.chunk_sizes
    questions_per_rank = math.ceil(len(pending) / num_ranks)
    size = max(questions_per_batch, min(max_size, questions_per_rank))
    return [pending[start : start + size] for start in range(0, len(pending), size)]


def _announce_resuming(backlog: _Backlog, num_questions: int) -> None:
    num_answered = num_questions - len(backlog.missing_ids)
    if num_answered:
        _log.info("%s already answers %d of %d", backlog.run.path, num_answered, num_questions)


def _restore_learning(backlog: _Backlog) -> None:
    """When a run resumes, give the answers in its file to any drafter that learns from answers."""
    run = backlog.run
    if backlog.missing_ids and run.path.exists():
        for loader in run.method.loaders:
            loader.resume(run.path)


def _answer_chunk(
    chunk: Sequence[Question],
    backlogs: Sequence[_Backlog],
    first_run: int,
    launch_id: str,
    ranks: Ranks,
    on_step: Callable[[], object],
) -> list[list[Line]]:
    """Let every run answer a chunk, starting with the run at index `first_run`.

    Return the new lines for each run's answer file, one line per question. Each line also records
    as `planned` how many questions the finished file will hold.
    """
    lines_per_run: list[list[Line]] = [[] for _ in backlogs]
    for offset in range(len(backlogs)):
        index = (first_run + offset) % len(backlogs)
        backlog = backlogs[index]
        questions = [question for question in chunk if backlog.needs(question)]
        if questions:
            about_run = environment(backlog.run.method.models, ranks.rank, ranks.count)
            about_run |= {"launch_id": launch_id, "planned": backlog.planned}
            lines_per_run[index] = backlog.run.answer(questions, about_run, on_step)
    return lines_per_run
