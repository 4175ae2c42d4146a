"""Reduce an answer file to each turn's totals. The text is not kept."""

import hashlib
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path

from eagle.errors import EagleError, require, some_of
from eagle.evaluation.analysis.counting import tally_turns
from eagle.evaluation.analysis.judging import Judge, Verdict
from eagle.evaluation.analysis.metrics import Totals, pool
from eagle.evaluation.answers.pairing import by_order, rekey
from eagle.evaluation.answers.reader import AnswerReader
from eagle.evaluation.answers.schema import AnswerLine, Turn
from eagle.evaluation.questions.reader import Question
from eagle.evaluation.questions.sets import task_of


@dataclass(frozen=True, slots=True)
class QuestionLog:
    key: str  # The question's id.
    category: str | None
    task: str | None
    launch_id: str | None
    tallies: dict[tuple[int, int], Totals]  # The keys are (choice, turn).
    # These are digests of the question, and of each choice's ids and text, if the file has them.
    asked: bytes | None
    token_ids: list[bytes] | None
    texts: list[bytes]
    # Only a served request has these: its temperature, a digest of all that decides its text, and
    # the seconds of each of its answers under "ttft" and "tpot".
    temperature: float | None = None
    request: bytes | None = None
    latencies: Mapping[str, list[float]] = field(default_factory=dict)
    # The name of the scorer that judged each (choice, turn).
    scorers: Mapping[tuple[int, int], str] = field(default_factory=dict)

    @property
    def turns(self) -> set[int]:
        return {turn for _, turn in self.tallies}

    @property
    def choices(self) -> set[int]:
        return {choice for choice, _ in self.tallies}

    def of_choice(self, choice: int) -> "QuestionLog":
        own = {(0, turn): each for (n, turn), each in self.tallies.items() if n == choice}
        return replace(self, tallies=own)

    def only(self, turns: set[int]) -> "QuestionLog":
        return replace(self, tallies={at: t for at, t in self.tallies.items() if at[1] in turns})

    def tally(self) -> Totals:
        first = pool(tally for (choice, _), tally in self.tallies.items() if choice == 0)
        return pool(self.tallies.values()).as_question(first)

    def same_output(self, other: "QuestionLog") -> bool:
        if self.token_ids is None or other.token_ids is None:
            return self.texts == other.texts
        return self.token_ids == other.token_ids


@dataclass
class RunLog:
    reader: AnswerReader
    scorer: str | None = None
    questions: dict[str, QuestionLog] = field(default_factory=dict)  # The keys are ids.
    plain_requests: dict[str, QuestionLog] = field(default_factory=dict)  # A server's baseline.
    failed_turns: int = 0
    earned: Counter[str] = field(default_factory=Counter)  # Each drafter's accepted tokens.
    approximate: bool = False  # It is a replay, and a drafter missed some logits.
    notes: list[str] = field(default_factory=list)

    @property
    def is_plain(self) -> bool:
        """Whether this is our own plain decoding, whose speedup is 1 by definition."""
        return self.reader.first.options.get("drafter") == "none"

    @property
    def is_swept(self) -> bool:
        record = self.reader.first.run
        return record is not None and record.swept is not None

    @property
    def question_set(self) -> str:
        """Return a digest of the questions' texts or, if the file has none, of their ids."""
        questions = self.questions.items()
        return _digest(sorted(each.asked or key.encode() for key, each in questions)).hex()


def read_run(
    path: Path,
    known: Mapping[str, Question],
    scorer: str | None = None,
    only: Collection[str] | None = None,
) -> RunLog:
    """If the file has no categories or references, they are taken from the `known` questions.

    With `only`, the answers to questions of other ids are left out.
    """
    spellings: dict[str, str] = {}  # Math and math are one category, under its first spelling.
    run, uncounted, unlogged = RunLog(AnswerReader(path, only), scorer), False, 0
    judge = Judge(path, known, scorer) if scorer else None
    for answer in run.reader.answers():
        key = str(answer.question_id)
        category = answer.category or (known[key].category if key in known else None)
        category = category and spellings.setdefault(category.casefold(), category)
        logs = run.plain_requests if answer.is_plain_request else run.questions
        bench_name = answer.bench_name or (known[key].set_name if key in known else None)
        logs[key] = _reduce(answer, category, bench_name)
        if judge:
            logs[key] = _with_verdicts(logs[key], judge.verdicts(answer))
        unlogged += answer.unlogged
        run.approximate |= bool(answer.replay and answer.replay.approximate)
        for choice in answer.choices:
            run.failed_turns += choice.failed_turns
            for turn in choice.per_turn or ():
                run.earned.update(chain.from_iterable(turn.rounds.sources or ()))
            uncounted |= any(choice.new_tokens[turn] == 0 for turn in choice.answered())
    if run.plain_requests and not any(each.tallies for each in run.questions.values()):
        run.questions, run.plain_requests = run.plain_requests, {}
        run.notes.append(f"every answer in {path} was asked for without speculation")
    if judge:
        run.notes += judge.notes()
    if unlogged:
        run.notes.append(f"{path} lacks requests that came while its disk was full: {unlogged}")
    require(any(each.tallies for each in run.questions.values()), f"every turn in {path} failed")
    if run.reader.truncation:
        run.notes.append(run.reader.truncation)
    if run.failed_turns:
        run.notes.append(f"turns that failed are left out: {run.failed_turns} in {path}")
    if uncounted:
        run.notes.append(f"{path} holds new_tokens of 0, so a token is counted for each step")
    return run


def count_scorers(questions: Iterable[QuestionLog]) -> dict[str, int]:
    """Return how many turns each scorer judged, the most used first."""
    names = (log.scorers[at] for log in questions for at in log.tallies if at in log.scorers)
    return dict(Counter(names).most_common())


def baseline_beside(path: Path) -> Path:
    return path.with_stem(f"{path.stem}-baseline")


def own_baseline(run: RunLog, known: Mapping[str, Question]) -> RunLog | None:
    """Return the baseline that --paired wrote for this run, if it is still there and fits."""
    path, record = run.reader.path, run.reader.first.run
    recorded = [path.parent / record.base_file] if record and record.base_file else []
    for candidate in filter(Path.is_file, [baseline_beside(path), *recorded]):
        try:
            pair_runs(run, baseline := read_run(candidate, known, run.scorer, run.reader.only))
            return baseline
        except EagleError as error:
            run.notes.append(f"{candidate} is not used as the baseline: {error}")
    return None


def pair_runs(
    run: RunLog, base: RunLog, *, for_speed: bool = True
) -> tuple[list[tuple[QuestionLog, QuestionLog]], list[str]]:
    """Return the turns that both runs answered, and notes about the turns that are left out."""
    readers = run.reader, base.reader
    precisions = [reader.first.options.get("quantize", "none") for reader in readers]
    require(
        precisions[0] == precisions[1] or not for_speed,
        f"{run.reader.path} has --quantize {precisions[0]}, but {base.reader.path} has "
        f"{precisions[1]}; speculation's speedup needs a baseline of the same precision",
    )
    ours, theirs = run.questions, rekey(run.questions, base.questions, readers)
    unmatched = other_questions(run, base)
    if run.is_swept:
        # The sweeps in one folder share a baseline, so it may also hold a longer sweep's questions.
        unmatched &= ours.keys()
    pairs, unpaired = [], 0
    for key, own in ours.items():
        if other := theirs.get(key):
            unpaired += len(own.turns ^ other.turns)
            if turns := own.turns & other.turns:
                pairs.append((own.only(turns), other.only(turns)))
    names = f"{run.reader.path} and {base.reader.path}"
    require(
        not unmatched,
        f"{names} answer different questions ({some_of(unmatched)}); "
        f"{'a speedup' if for_speed else 'a difference'} needs the same ones in both",
    )
    require(pairs, f"{names} have no answered turn in common")
    notes = []
    if by_order(readers):
        notes.append(f"{names} are paired by order, for lack of question ids")
    if missing := len(ours.keys() ^ theirs.keys()):
        notes.append(f"questions that only one of the files holds are left out: {missing}")
    if unpaired:
        notes.append(f"turns that only one of the files answers are left out: {unpaired}")
    return pairs, notes


def other_questions(run: RunLog, other: RunLog) -> set[str]:
    """Return the ids of the questions that the two runs do not both ask."""
    ours, theirs = run.questions, rekey(run.questions, other.questions, (run.reader, other.reader))
    # A file that was cut off already has a warning about its missing questions.
    found = set() if other.reader.torn else ours.keys() - theirs.keys()
    found |= set() if run.reader.torn else theirs.keys() - ours.keys()
    texts = {key: {ours[key].asked, theirs[key].asked} for key in ours.keys() & theirs.keys()}
    return found | {key for key, asked in texts.items() if len(asked - {None}) > 1}


def _reduce(answer: AnswerLine, category: str | None, bench_name: str | None) -> QuestionLog:
    choices = answer.choices
    token_ids = None
    if all(choice.per_turn is not None for choice in choices):
        token_ids = [_digest([turn.token_ids for turn in c.per_turn or []]) for c in choices]
    served = [turn for choice in choices for turn in choice.per_turn or () if turn.sampling]
    return QuestionLog(
        key=str(answer.question_id),
        category=category,
        task=task_of(category, bench_name),
        launch_id=answer.run.launch_id if answer.run else None,
        tallies={
            (index, turn): tally
            for index, choice in enumerate(choices)
            for turn, tally in tally_turns(choice, answer).items()
        },
        asked=_digest(answer.questions) if answer.questions else None,
        token_ids=token_ids,
        texts=[_digest(choice.turns) for choice in choices],
        temperature=(served[0].sampling or {}).get("temperature") if served else None,
        request=_digest(list(map(_deciding, served))) if served else None,
        latencies={
            name: [value for turn in served if (value := getattr(turn, name)) is not None]
            for name in ("ttft", "tpot")
        },
    )


def _with_verdicts(log: QuestionLog, verdicts: Mapping[tuple[int, int], Verdict]) -> QuestionLog:
    tallies = dict(log.tallies)
    for at, verdict in verdicts.items():
        tallies[at] = replace(
            tallies[at],
            earned=verdict.score.earned,
            possible=verdict.score.possible,
            scored_turns=1,
            cut_turns=None if verdict.is_cut is None else int(verdict.is_cut),
        )
    scorers = {at: verdict.scorer for at, verdict in verdicts.items()}
    return replace(log, tallies=tallies, scorers=scorers)


def _deciding(turn: Turn) -> object:
    """Return what decides a served answer's text. A greedy answer does not depend on its seed."""
    sampling = turn.sampling or {}
    return turn.prompt_ids, sampling if sampling.get("temperature") else sampling | {"seed": 0}


def _digest(value: object) -> bytes:
    return hashlib.blake2b(repr(value).encode(), digest_size=16).digest()
