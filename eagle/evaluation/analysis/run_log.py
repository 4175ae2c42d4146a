"""Read an answer file into a `RunLog`, which holds the totals of every turn.

The answers' texts and token ids are kept only as digests, so that a large file takes little memory
and two runs' outputs can still be compared.

A choice is one of several separately sampled answers to a question. In a server's log, each request
counts as a question.
"""

import hashlib
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from eagle.errors import require
from eagle.evaluation.analysis.counting import count_turns
from eagle.evaluation.analysis.judging import Judge, Verdict
from eagle.evaluation.analysis.metrics import Totals, pool
from eagle.evaluation.answers.reader import AnswerReader
from eagle.evaluation.answers.schema import AnswerLine, Turn
from eagle.evaluation.questions.reader import Question
from eagle.evaluation.questions.sets import task_of
from eagle.utils.progress import stage


@dataclass(frozen=True, slots=True)
class QuestionLog:
    """What the statistics need to know about one run's answers to one question."""

    question_id: str
    category: str | None
    task: str | None
    """The Spec-Bench task to which the category belongs."""
    launch_id: str | None
    """An id that all the answers of one invocation of a command share."""
    turn_totals: dict[tuple[int, int], Totals]
    """The totals of each turn that did not fail, by the indices (choice, turn)."""
    question_digest: bytes | None
    """A digest of the question's text, if the file holds the text."""
    token_digests: list[bytes] | None
    """A digest of each choice's token ids, if the file holds the ids."""
    text_digests: list[bytes]
    """A digest of each choice's text."""
    step: int | None = None
    """The training step, if the answers are an RL run's rollouts."""
    temperature: float | None = None
    """The temperature that a server's client asked for."""
    request_digest: bytes | None = None
    """A digest of a served request's prompt and sampling, which together decide its answer."""
    latencies: Mapping[str, list[float]] = field(default_factory=dict)
    """For a served request, each answer's time to the first token (`ttft`) and time per output
    token (`tpot`), in seconds."""
    scorers: Mapping[tuple[int, int], str] = field(default_factory=dict)
    """The name of the scorer that judged each turn, by the indices (choice, turn)."""

    @property
    def turns(self) -> set[int]:
        return {turn for _, turn in self.turn_totals}

    @property
    def choices(self) -> set[int]:
        return {choice for choice, _ in self.turn_totals}

    def only_choice(self, kept_choice: int) -> "QuestionLog":
        """Return a log that holds only one of the choices, renumbered as choice 0."""
        kept = {
            (0, turn): totals
            for (choice, turn), totals in self.turn_totals.items()
            if choice == kept_choice
        }
        return replace(self, turn_totals=kept)

    def only_turns(self, kept_turns: set[int]) -> "QuestionLog":
        kept = {
            (choice, turn): totals
            for (choice, turn), totals in self.turn_totals.items()
            if turn in kept_turns
        }
        return replace(self, turn_totals=kept)

    def totals(self) -> Totals:
        """Return the sum over all the choices and turns of this question.

        The result also holds the question's speed as Spec-Bench defines it, which is the speed of
        the first choice alone.
        """
        first_choice = pool(
            totals for (choice, _), totals in self.turn_totals.items() if choice == 0
        )
        return pool(self.turn_totals.values()).with_question_speed(first_choice)

    def has_same_output(self, other: "QuestionLog") -> bool:
        """Compare two runs' answers by their token ids, or by their texts if a file has no ids."""
        if self.token_digests is None or other.token_digests is None:
            return self.text_digests == other.text_digests
        return self.token_digests == other.token_digests


@dataclass
class RunLog:
    """What the statistics need to know about one answer file."""

    reader: AnswerReader
    scorer: str | None = None
    questions: dict[str, QuestionLog] = field(default_factory=dict)
    """The log of each question, by its id."""
    plain_requests: dict[str, QuestionLog] = field(default_factory=dict)
    """The requests that asked a server for no speculation. They are not in `questions`."""
    failed_turns: int = 0
    accepted_by_drafter: Counter[str] = field(default_factory=Counter)
    """If several drafters shared the tree, the number of accepted tokens that each one proposed."""
    approximate: bool = False
    """Whether the accept lengths may differ from a live run's. This concerns replays, which work
    out the rounds from finished answers. A replay lacks the target's logits at rejected nodes, so
    it is approximate for a drafter that reads them."""
    notes: list[str] = field(default_factory=list)
    """Remarks for the user about what the file lacks."""

    @property
    def is_plain(self) -> bool:
        """Whether this is our own plain decoding, whose speedup is 1 by definition."""
        return self.reader.first.options.get("drafter") == "none"

    @property
    def is_swept(self) -> bool:
        """Whether `eagle sweep` made this run, as one combination in its grid of options."""
        record = self.reader.first.run
        return record is not None and record.swept is not None

    @property
    def has_answered_turns(self) -> bool:
        return any(question.turn_totals for question in self.questions.values())

    @property
    def question_set(self) -> str:
        """A digest of the questions' texts or, if the file has no texts, of their ids."""
        identities = [
            question.question_digest or question_id.encode()
            for question_id, question in self.questions.items()
        ]
        return _digest(sorted(identities)).hex()


def read_run(
    path: Path,
    known_questions: Mapping[str, Question],
    scorer: str | None = None,
    only: Collection[str] | None = None,
) -> RunLog:
    """Read an answer file, and judge its answers if a `scorer` is given.

    `known_questions` holds questions by id. They supply the categories that the file lacks, and
    their references replace the file's. `only` may list the ids of the questions to read.
    """
    run = RunLog(AnswerReader(path, only), scorer)
    judge = Judge(path, known_questions, scorer) if scorer else None
    category_spellings: dict[str, str] = {}
    num_unlogged_requests = 0
    lacks_token_counts = False

    with stage(f"reading and scoring {path}" if judge else f"reading {path}"):
        for answer in run.reader.answers():
            category, bench_name = _category_and_set(answer, known_questions)
            if category:
                # "Math" and "math" are one category, which keeps the spelling that came first.
                category = category_spellings.setdefault(category.casefold(), category)
            question = _question_log(answer, category, bench_name)
            if judge:
                question = _with_verdicts(question, judge.verdicts(answer))
            _add_answer(run, answer, question)

            # Each line of a server's log counts the requests before it that could not be logged.
            num_unlogged_requests += answer.unlogged
            lacks_token_counts |= _lacks_token_counts(answer)

    # `_add_answer` sets aside the requests that asked a server for no speculation. If the file has
    # no other answers, those requests become its questions.
    if run.plain_requests and not run.has_answered_turns:
        run.questions = run.plain_requests
        run.plain_requests = {}
        run.notes.append(f"every answer in {path} was asked for without speculation")
    require(run.has_answered_turns, f"every turn in {path} failed")

    if judge:
        run.notes += judge.notes()
    if num_unlogged_requests:
        run.notes.append(
            f"{path} lacks requests that came while its disk was full: {num_unlogged_requests}"
        )
    if run.reader.truncation:
        run.notes.append(run.reader.truncation)
    if run.failed_turns:
        run.notes.append(f"turns that failed are left out: {run.failed_turns} in {path}")
    if lacks_token_counts:
        run.notes.append(f"{path} holds new_tokens of 0, so a token is counted for each step")
    return run


def count_scorers(questions: Iterable[QuestionLog]) -> dict[str, int]:
    """Return how many turns each scorer judged, with the most used scorer first."""
    counts = Counter[str]()
    for question in questions:
        for choice_and_turn in question.turn_totals:
            if choice_and_turn in question.scorers:
                counts[question.scorers[choice_and_turn]] += 1
    return dict(counts.most_common())


def _category_and_set(
    answer: AnswerLine, known_questions: Mapping[str, Question]
) -> tuple[str | None, str | None]:
    """Return an answer's category and question set. `known_questions` fills in missing ones."""
    question = known_questions.get(str(answer.question_id))
    if question is None:
        return answer.category, answer.bench_name or None
    return answer.category or question.category, answer.bench_name or question.set_name


def _add_answer(run: RunLog, answer: AnswerLine, question: QuestionLog) -> None:
    """Add `question`, the log of the line `answer`, to `run`, and update the file-wide counts."""
    if answer.is_plain_request:
        run.plain_requests[question.question_id] = question
    else:
        run.questions[question.question_id] = question

    if answer.replay and answer.replay.approximate:
        run.approximate = True
    run.failed_turns += sum(choice.failed_turns for choice in answer.choices)
    for turn in answer.logged_turns():
        for drafters in turn.rounds.sources or ():
            run.accepted_by_drafter.update(drafters)


def _lacks_token_counts(answer: AnswerLine) -> bool:
    """Say whether an answered turn records 0 new tokens, as in upstream's older baselines."""
    return any(
        choice.new_tokens[turn] == 0 for choice in answer.choices for turn in choice.answered()
    )


def _question_log(answer: AnswerLine, category: str | None, bench_name: str | None) -> QuestionLog:
    turn_totals = {}
    for choice_index, choice in enumerate(answer.choices):
        for turn_index, totals in count_turns(choice, answer).items():
            turn_totals[choice_index, turn_index] = totals

    log = QuestionLog(
        question_id=str(answer.question_id),
        category=category,
        task=task_of(category, bench_name),
        launch_id=answer.run.launch_id if answer.run else None,
        turn_totals=turn_totals,
        question_digest=_digest(answer.questions) if answer.questions else None,
        token_digests=_token_digests(answer),
        text_digests=[_digest(choice.turns) for choice in answer.choices],
        step=answer.step,
    )

    # Only a server records the sampling of each turn, because its clients choose it.
    served_turns = [turn for turn in answer.logged_turns() if turn.sampling]
    if not served_turns:
        return log
    # A line of a server's log comes from one request, so all its turns have the same temperature.
    first_sampling = served_turns[0].sampling or {}
    return replace(
        log,
        temperature=first_sampling.get("temperature"),
        request_digest=_digest([_prompt_and_sampling(turn) for turn in served_turns]),
        latencies={
            "ttft": [turn.ttft for turn in served_turns if turn.ttft is not None],
            "tpot": [turn.tpot for turn in served_turns if turn.tpot is not None],
        },
    )


def _token_digests(answer: AnswerLine) -> list[bytes] | None:
    digests = []
    for choice in answer.choices:
        if choice.per_turn is None:
            return None
        digests.append(_digest([turn.token_ids for turn in choice.per_turn]))
    return digests


def _with_verdicts(log: QuestionLog, verdicts: Mapping[tuple[int, int], Verdict]) -> QuestionLog:
    """Return a question's log with the points that a scorer gave to its turns.

    The totals also record, in `cut_turns`, whether a length limit truncated the turn's answer.
    """
    turn_totals = dict(log.turn_totals)
    scorers = {}
    for choice_and_turn, verdict in verdicts.items():
        turn_totals[choice_and_turn] = replace(
            turn_totals[choice_and_turn],
            points_earned=verdict.score.earned,
            points_possible=verdict.score.possible,
            scored_turns=1,
            cut_turns=None if verdict.is_cut is None else int(verdict.is_cut),
        )
        scorers[choice_and_turn] = verdict.scorer
    return replace(log, turn_totals=turn_totals, scorers=scorers)


def _prompt_and_sampling(turn: Turn) -> object:
    """Return the prompt and the sampling options, which together determine a served answer.

    A greedy answer does not depend on its seed, so its seed is replaced by 0.
    """
    sampling = turn.sampling or {}
    if not sampling.get("temperature"):
        sampling = sampling | {"seed": 0}
    return turn.prompt_ids, sampling


def _digest(value: object) -> bytes:
    return hashlib.blake2b(repr(value).encode(), digest_size=16).digest()
