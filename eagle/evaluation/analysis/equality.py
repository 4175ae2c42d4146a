"""Find the first difference in each answer of two answer files."""

from array import array
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any

from eagle.conversations.script import Message, Script
from eagle.errors import some_of
from eagle.evaluation.answers.pairing import by_order, rekey
from eagle.evaluation.answers.reader import AnswerReader, differing
from eagle.evaluation.answers.schema import AnswerLine, Choice
from eagle.evaluation.questions.reader import Question
from eagle.utils.sequences import common_prefix_length

_SHAPE_THE_TEXT = """target_fingerprint chat_template system_prompt temperature top_p sample_top_k
    suppress_token_ids seed max_new_tokens context_length stop stop_token_ids dtype
    quantize""".split()  # noqa: SIM905
_EXCERPT = 40  # The characters shown on each side of a difference.


@dataclass(frozen=True, slots=True)
class Output:
    text: str
    tokens: Sequence[int] | None = None
    prompt_tokens: int | None = None


@dataclass(frozen=True)
class Divergence:
    question_id: int | str
    choice: int
    turn: int  # Turns count from 0.
    outputs: tuple[Output | None, Output | None]  # None means that a file has no answer.
    history: list[Message] | None  # The turn's messages, if the question is known.
    variables: dict[str, Any]  # What the chat template gets beside them.

    def describe(self) -> dict[str, Any]:
        place = {"question_id": self.question_id, "choice": self.choice, "turn": self.turn + 1}
        found = dict.fromkeys(("token", "token_ids", "character", "before", "after"))
        ours, theirs = self.outputs
        if ours and theirs:
            at = common_prefix_length(ours.text, theirs.text)
            found["character"], found["before"] = at, ours.text[:at][-_EXCERPT:]
            found["after"] = [each.text[at:][:_EXCERPT] for each in (ours, theirs)]
            if ours.tokens is not None and theirs.tokens is not None:
                found["token"] = at = common_prefix_length(ours.tokens, theirs.tokens)
                found["token_ids"] = [
                    next(iter(t[at:]), None) for t in (ours.tokens, theirs.tokens)
                ]
        return place | found


@dataclass(frozen=True)
class _Answered:
    question_id: int | str
    asked: Script | None
    choices: list[list[Output | None]]  # None marks a turn that failed.


class Comparison:
    def __init__(self, first: Path, second: Path, known: Mapping[str, Question]) -> None:
        self.readers = AnswerReader(first), AnswerReader(second)
        ours, theirs = (
            {str(answer.question_id): _outputs(answer, known) for answer in reader.answers()}
            for reader in self.readers
        )
        theirs = rekey(ours, theirs, self.readers)
        self.options = [reader.first.options for reader in self.readers]
        # Each of these alone makes the files unequal.
        self.problems = [reader.truncation for reader in self.readers if reader.truncation]
        for path, lacking in ((first, theirs.keys() - ours), (second, ours.keys() - theirs)):
            if lacking:
                self.problems.append(f"{path} does not answer question {some_of(lacking)}")
        pairs = [(own, theirs[key]) for key, own in ours.items() if key in theirs]
        others = {a.question_id for a, b in pairs if a.asked and b.asked and a.asked != b.asked}
        if others:
            self.problems.append(f"the files ask different things as question {some_of(others)}")
        pairs = [pair for pair in pairs if pair[0].question_id not in others]
        self.answers = sum(max(len(a.choices), len(b.choices)) for a, b in pairs)
        self.divergences = [each for pair in pairs for each in self._diverge(*pair)]
        self.notes = self._notes(pairs)

    def _diverge(self, ours: _Answered, theirs: _Answered) -> Iterator[Divergence]:
        """Yield only an answer's first difference, because its later turns have other prompts."""
        asked, system = ours.asked or theirs.asked or Script([]), self.settings.get("system_prompt")
        for index, choices in enumerate(zip_longest(ours.choices, theirs.choices)):
            texts: list[str] = []
            for turn, (a, b) in enumerate(zip_longest(*(each or [] for each in choices))):
                if not _same(a, b):
                    is_known = turn < len(asked.turns)
                    history = asked.with_system(system).history(texts) if is_known else None
                    yield Divergence(
                        ours.question_id, index, turn, (a, b), history, asked.variables
                    )
                    break
                texts.append(a.text if a else "ERROR")

    @property
    def settings(self) -> dict[str, Any]:
        """Return the options of the first file that records any."""
        return self.options[0] or self.options[1]

    def _notes(self, pairs: Sequence[tuple[_Answered, _Answered]]) -> list[str]:
        ours, theirs = self.options
        notes = []
        if not (ours and theirs):
            notes.append("texts are compared, since a file holds no token ids")
        elif changed := differing(_SHAPE_THE_TEXT, ours, theirs):
            notes.append(f"the runs differ in {', '.join(changed)}")
        if by_order(self.readers):
            notes.append("the files are paired by order, for lack of question ids")
        failed = [
            a.question_id
            for a, b in pairs
            if all(any(None in c for c in x.choices) for x in (a, b))
        ]
        if failed:
            notes.append(
                f"both runs failed at question {some_of(failed)}, so it cannot be compared"
            )
        if not any(output for a, _ in pairs for choice in a.choices for output in choice):
            self.problems.append("there is no answer to compare")
        return notes


def _same(ours: Output | None, theirs: Output | None) -> bool:
    if ours is None or theirs is None:
        return ours is theirs
    by_tokens = ours.tokens is None or theirs.tokens is None or ours.tokens == theirs.tokens
    return by_tokens and ours.text == theirs.text


def _outputs(answer: AnswerLine, known: Mapping[str, Question]) -> _Answered:
    assert answer.question_id is not None
    return _Answered(answer.question_id, answer.script_in(known), list(map(_turns, answer.choices)))


def _turns(choice: Choice) -> list[Output | None]:
    if choice.per_turn is None:
        answered = choice.answered()
        return [Output(text) if n in answered else None for n, text in enumerate(choice.turns)]
    outputs: list[Output | None] = [
        Output(text, array("q", turn.token_ids), turn.prompt_tokens)
        for text, turn in zip(choice.turns, choice.per_turn, strict=True)
    ]
    return outputs + [None] * choice.failed_turns
