"""Apply a scorer to the turns of an answer file, and say what an accuracy covers.

A reference is the correct answer to a turn. An answer's content is its text without the model's
thought, such as a <think> block. A `Judge` lets a scorer from scorers.py compare each turn's
content with its reference. With `--scorer auto`, the form of each reference decides the scorer.
"""

import math
from collections.abc import Mapping
from functools import cached_property, lru_cache
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

from eagle import registry
from eagle.core.records import CUT_REASONS
from eagle.errors import require, some_of
from eagle.evaluation.analysis.choices import is_option
from eagle.evaluation.analysis.mathematics import is_mathematics, is_number
from eagle.evaluation.analysis.scorers import Score, Scorer, alternatives
from eagle.evaluation.answers.reader import AnswerReader
from eagle.evaluation.answers.schema import AnswerLine, Choice
from eagle.evaluation.questions.reader import Question
from eagle.evaluation.questions.sets import PUBLIC_SETS
from eagle.registry import NamedObject, check_name
from eagle.text.stored_answers import (
    has_marks,
    shows_that_its_prompt_opened_a_thought,
    without_thought,
)


class Verdict(NamedTuple):
    """A scorer's judgement of one turn."""

    scorer: str
    """The scorer's name. Under `auto`, this is the scorer that was chosen."""
    score: Score
    is_cut: bool | None
    """Whether the answer was cut off by a length limit. It is None if the file does not say, as in
    other programs' files."""


def scorer_name(scorer: Any) -> str:
    """Check a scorer that is given by name or as a function, and return the name to load it by."""
    name = scorer if isinstance(scorer, str) else NamedObject.of(scorer)
    check_name("scorer", name, "auto")  # "auto" is allowed in addition to the scorers' names.
    return name


class Judge:
    """Judges the lines of one answer file, and notes why some verdicts may be wrong.

    A scorer may time out, for example, or a question's id may be unknown.

    `known_questions` holds questions by id. Their references replace the answer file's references.
    """

    def __init__(self, path: Path, known_questions: Mapping[str, Question], scorer: str) -> None:
        self._path = path
        self._known_questions = known_questions
        self._scorer = scorer
        self._unknown_ids: list[str] = []
        self._reworded_ids: list[str] = []
        self._timed_out_ids: set[str] = set()

    def verdicts(self, line: AnswerLine) -> dict[tuple[int, int], Verdict]:
        """Return the verdict on each (choice, turn) whose reference the scorer can judge."""
        self._check_question(line)
        verdicts = {}
        for turn, reference in enumerate(line.references(self._known_questions)):
            if reference in (None, "", []):
                continue
            scorer: str | None = self._scorer
            if scorer == "auto":
                scorer = _automatic_scorer(reference, line, self._known_questions)
            if scorer is None:
                continue
            for index, choice in enumerate(line.choices):
                if turn not in choice.answered():
                    continue
                content = self._content(choice, turn)
                score = self._score(scorer, content, reference, line)
                if score is not None:
                    is_truncated = _hit_length_limit(choice, turn)
                    verdicts[index, turn] = Verdict(str(scorer), score, is_truncated)
        return verdicts

    def notes(self) -> list[str]:
        """Return notes on the verdicts so far that may be wrong or missing."""
        notes = []
        if self._timed_out_ids:
            notes.append(
                f"the scorer ran out of time on answers to these questions of {self._path}, so "
                f"they count as wrong: {some_of(self._timed_out_ids)}"
            )
        # Mismatched ids and texts matter only if the given questions supply references.
        if all(question.reference is None for question in self._known_questions.values()):
            return notes
        if self._unknown_ids:
            notes.append(
                f"the given questions lack these ids of {self._path}, and so have no references "
                f"for them: {some_of(self._unknown_ids)}"
            )
        if self._reworded_ids:
            notes.append(
                f"the given questions have another text than {self._path} under these ids, so "
                f"their references may not fit: {some_of(self._reworded_ids)}"
            )
        return notes

    def _score(self, scorer: str, content: str, reference: Any, line: AnswerLine) -> Score | None:
        """Score one answer. An answer on which the scorer runs out of time counts as wrong."""
        try:
            return _checked_score(scorer, content, reference)
        except TimeoutError:
            self._timed_out_ids.add(str(line.question_id))
            return Score(0.0)

    def _content(self, choice: Choice, turn: int) -> str:
        """Return the part of an answer that is judged, which leaves out the model's thought."""
        text = choice.turns[turn]
        record = choice.per_turn[turn] if choice.per_turn else None
        if record and record.content_span:
            start, end = record.content_span
            return text.strip()[start:end]

        # Without a recorded span, the thought is found by its delimiters, such as </think>. If they
        # are special tokens, `text` may lack them, so it is rebuilt from `token_texts`.
        if record and record.token_texts and not has_marks(text):
            token_texts = record.token_texts
            if record.stop_reason == "eos":
                token_texts = token_texts[:-1]
            text_with_special_tokens = "".join(token_texts)
            if has_marks(text_with_special_tokens):
                text = text_with_special_tokens

        # If the prompt itself opened the thought, an answer that was truncated while thinking has
        # no delimiter at all.
        may_be_all_thought = bool(_hit_length_limit(choice, turn)) and not has_marks(text)
        starts_in_thought = may_be_all_thought and self._prompts_open_thoughts
        # This removes the thought from `text`.
        return without_thought(text, starts_in_thought=starts_in_thought)

    @cached_property
    def _prompts_open_thoughts(self) -> bool:
        """Whether the chat template ends each prompt with a thought's opening tag, such as <think>.

        With such a template, an answer that was cut off while thinking has neither an opening nor a
        closing tag. Only the file's other answers can reveal that it is all thought.
        """
        return any(
            shows_that_its_prompt_opened_a_thought(text)
            for line in AnswerReader(self._path)
            for choice in line.choices
            for text in choice.turns
        )

    def _check_question(self, line: AnswerLine) -> None:
        """Check that `line` answers the question that `known_questions` holds under its id.

        Questions without ids are numbered by their order. If someone has since sorted them, each
        reference would be compared with the answer to another question.
        """
        question_id = str(line.question_id)
        question = self._known_questions.get(question_id)
        if question is None:
            self._unknown_ids.append(question_id)
            return
        if question.reference is None or not line.questions:
            return
        wording = _wording(line.questions)
        if wording == _wording(question.turns):
            return
        require(
            wording not in self._ids_by_wording,
            f"question {question_id} of {self._path} is question "
            f"{self._ids_by_wording.get(wording)} of the given questions, so it would get another "
            "question's reference; give them the ids that the answers have",
        )
        self._reworded_ids.append(question_id)

    @cached_property
    def _ids_by_wording(self) -> dict[str, str]:
        return {
            _wording(question.turns): question_id
            for question_id, question in self._known_questions.items()
        }


def describe_accuracy(summary: Mapping[str, Any]) -> str:
    """Say in one sentence which scorers gave a run's accuracy, and which answers it covers."""
    scorers = summary["scorers"]
    if len(scorers) == 1:
        judged_by = f"the scorer {next(iter(scorers))}"
    else:
        counted = (f"{name} ({count})" for name, count in scorers.items())
        judged_by = f"the scorers {' and '.join(counted)}"

    if summary["cut_turns"] is None:
        cut = "the file does not record how many were cut off at the token limit"
    else:
        cut = f"of those answers, the token limit cut off {summary['cut_turns']}"
    if summary.get("base_cut_turns") is not None:
        cut += f" (in the baseline, {summary['base_cut_turns']})"

    answers = "1 answer" if summary["scored_turns"] == 1 else f"{summary['scored_turns']} answers"
    return (
        f"accuracy covers {answers} to {summary['scored_questions']} of the "
        f"{summary['questions']} questions, judged by {judged_by}; {cut}"
    )


def _wording(turns: list[str]) -> str:
    """Return a question's text without the spaces and line ends that a spreadsheet may change."""
    return "".join("".join(turns).split())


def _automatic_scorer(
    reference: Any, line: AnswerLine, known_questions: Mapping[str, Question]
) -> str | None:
    """Return the scorer that suits a reference, or None if no scorer does."""
    texts = alternatives(reference)
    # A table of questions may mark a missing reference with n/a, and an answer file may keep that.
    if not texts or texts in (["n/a"], ["#N/A"]):
        return None
    # A line's `script` is its whole question: the messages, and variables such as a recording.
    has_audio = line.script and "audio" in line.script.variables
    if has_audio:
        return "wer"  # A transcript is scored by its word error rate.
    if _question_set_name(line, known_questions) in PUBLIC_SETS:
        # In the public sets, only numbers can be scored automatically. The remaining references are
        # summaries, code and explanations for a human judge.
        return "number" if all(map(is_number, texts)) else None
    if all(map(is_option, texts)):
        return "choice"
    return "number" if any(map(is_mathematics, texts)) else "exact"


def _question_set_name(line: AnswerLine, known_questions: Mapping[str, Question]) -> str | None:
    """Return the name of the question set from which a line's references come."""
    question = known_questions.get(str(line.question_id))
    if question is None or question.reference is None:
        return line.bench_name
    return question.set_name


def _hit_length_limit(choice: Choice, turn: int) -> bool | None:
    """Say whether a length limit cut off an answer. Return None if the file does not tell."""
    stop_reason = choice.per_turn[turn].stop_reason if choice.per_turn else None
    return None if stop_reason is None else stop_reason in CUT_REASONS


def _checked_score(name: str, content: str, reference: Any) -> Score | None:
    """Call a scorer, which the user may have written, and check what it returns."""
    scorer = _load_scorer(registry.identity(name), name)
    result = scorer(content, reference)
    if result is None:
        return None
    points = result if isinstance(result, tuple) else (result, 1.0)
    require(
        len(points) == 2 and all(map(_is_finite, points)) and points[1] > 0,
        f"--scorer {name} returned {result!r:.60}, but it must return a finite number, a pair of "
        "the points earned and the points possible, or None",
    )
    return Score(*map(float, points))


def _is_finite(value: Any) -> bool:
    # A scalar from NumPy or torch is recognized by its `item` method.
    is_a_number = isinstance(value, Real) or hasattr(value, "item")
    return is_a_number and math.isfinite(value)


@lru_cache(16)
def _load_scorer(identity: object, name: str) -> Scorer:
    """Load the scorer `name` once, and cache it.

    `identity` is only part of the cache key. It tells apart two functions with the same name.
    """
    return registry.build_function("scorer", name, "answer", "reference")
