"""Reduce an answer file to each turn's totals. The text is not kept."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path

from eagle.errors import EagleError, require, some_of
from eagle.evaluation.analysis.counting import tally_turns
from eagle.evaluation.analysis.metrics import Totals, pool
from eagle.evaluation.answers.pairing import by_order, rekey
from eagle.evaluation.answers.reader import AnswerReader
from eagle.evaluation.answers.schema import Answer
from eagle.evaluation.questions.reader import Question
from eagle.evaluation.questions.sets import task_of


@dataclass(frozen=True, slots=True)
class QuestionLog:
    category: str | None
    task: str | None
    launch_id: str | None
    tallies: dict[tuple[int, int], Totals]  # The keys are (choice, turn).
    # These are digests of the question, and of each choice's ids and text, if the file has them.
    asked: bytes | None
    token_ids: list[bytes] | None
    texts: list[bytes]

    @property
    def turns(self) -> set[int]:
        return {turn for _, turn in self.tallies}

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
    questions: dict[str, QuestionLog] = field(default_factory=dict)  # The keys are ids.
    failed_turns: int = 0
    earned: Counter[str] = field(default_factory=Counter)  # Each drafter's accepted tokens.
    approximate: bool = False  # It is a replay, and a drafter missed some logits.
    # The seconds of each served request: "ttft" and "tpot".
    latencies: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    notes: list[str] = field(default_factory=list)


def read_run(path: Path, known: Mapping[str, Question]) -> RunLog:
    """If the file has no categories, they are taken from the `known` questions."""
    spellings: dict[str, str] = {}  # Math and math are one category, under its first spelling.
    run, uncounted = RunLog(AnswerReader(path)), False
    for answer in run.reader.answers():
        key = str(answer.question_id)
        category = answer.category or (known[key].category if key in known else None)
        category = category and spellings.setdefault(category.casefold(), category)
        run.questions[key] = _reduce(answer, category)
        run.approximate |= bool(answer.replay and answer.replay.approximate)
        for choice in answer.choices:
            run.failed_turns += choice.failed_turns
            for turn in choice.per_turn or ():
                run.earned.update(chain.from_iterable(turn.rounds.sources or ()))
                for name in ("ttft", "tpot"):
                    if (seconds := getattr(turn, name)) is not None:
                        run.latencies[name].append(seconds)
            uncounted |= any(choice.new_tokens[turn] == 0 for turn in choice.answered())
    require(any(each.tallies for each in run.questions.values()), f"every turn in {path} failed")
    if run.reader.truncation:
        run.notes.append(run.reader.truncation)
    if run.failed_turns:
        run.notes.append(f"turns that failed are left out: {run.failed_turns} in {path}")
    if uncounted:
        run.notes.append(f"{path} holds new_tokens of 0, so a token is counted for each step")
    return run


def baseline_beside(path: Path) -> Path:
    return path.with_stem(f"{path.stem}-baseline")


def own_baseline(run: RunLog, known: Mapping[str, Question]) -> RunLog | None:
    """Return the baseline that --paired wrote for this run, if it is still there and fits."""
    path, record = run.reader.path, run.reader.first.run
    recorded = [path.parent / record.base_file] if record and record.base_file else []
    for candidate in filter(Path.is_file, [baseline_beside(path), *recorded]):
        try:
            pair_runs(run, baseline := read_run(candidate, known))
            return baseline
        except EagleError as error:
            run.notes.append(f"{candidate} is not used as the baseline: {error}")
    return None


def pair_runs(run: RunLog, base: RunLog) -> tuple[list[tuple[QuestionLog, QuestionLog]], list[str]]:
    """Return the turns that both runs answered, and notes about the turns that are left out."""
    readers = run.reader, base.reader
    precisions = [reader.first.options.get("quantize", "none") for reader in readers]
    require(
        precisions[0] == precisions[1],
        f"{run.reader.path} has --quantize {precisions[0]}, but {base.reader.path} has "
        f"{precisions[1]}; speculation's speedup needs a baseline of the same precision",
    )
    ours, theirs = run.questions, rekey(run.questions, base.questions, readers)
    # A file that was cut off already has a warning about its missing questions.
    unmatched = set() if base.reader.torn else ours.keys() - theirs.keys()
    unmatched |= set() if run.reader.torn else theirs.keys() - ours.keys()
    pairs, unpaired = [], 0
    for key, own in ours.items():
        if other := theirs.get(key):
            if own.asked and other.asked and own.asked != other.asked:
                unmatched.add(key)
            unpaired += len(own.turns ^ other.turns)
            if turns := own.turns & other.turns:
                pairs.append((own.only(turns), other.only(turns)))
    names = f"{run.reader.path} and {base.reader.path}"
    require(
        not unmatched,
        f"{names} answer different questions ({some_of(unmatched)}); "
        "a speedup needs the same ones in both",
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


def _reduce(answer: Answer, category: str | None) -> QuestionLog:
    choices = answer.choices
    token_ids = None
    if all(choice.per_turn is not None for choice in choices):
        token_ids = [_digest([turn.token_ids for turn in c.per_turn or []]) for c in choices]
    return QuestionLog(
        category=category,
        task=task_of(category, answer.bench_name),
        launch_id=answer.run.launch_id if answer.run else None,
        tallies={
            (index, turn): tally
            for index, choice in enumerate(choices)
            for turn, tally in tally_turns(choice, answer).items()
        },
        asked=_digest(answer.questions) if answer.questions else None,
        token_ids=token_ids,
        texts=[_digest(choice.turns) for choice in choices],
    )


def _digest(value: object) -> bytes:
    return hashlib.blake2b(repr(value).encode(), digest_size=16).digest()
