"""Compare two answer files, and find the first difference in each answer. `eagle equal` shows it.

Answers are compared by their token ids and their texts, or by their texts alone if a file has no
ids. `eagle/evaluation/run/ties.py` can then ask the target whether a difference is only a matter of
rounding.

A question has one or more choices, which are separately sampled answers to all its turns.
"""

from array import array
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any

from eagle.conversations.image_parts import with_hashes_for_images
from eagle.conversations.script import Message, Script
from eagle.errors import some_of
from eagle.evaluation.answers.pairing import are_paired_by_order, keyed_by_first_files_ids
from eagle.evaluation.answers.reader import AnswerReader, differing_options
from eagle.evaluation.answers.schema import FAILED_TEXT, Choice
from eagle.evaluation.questions.reader import Question
from eagle.migrations import with_cache_flag
from eagle.utils.sequences import common_prefix_length

_OPTIONS_THAT_CHANGE_THE_TEXT = (
    "target_fingerprint",
    "chat_template",
    "system_prompt",
    "temperature",
    "top_p",
    "sample_top_k",
    "suppress_token_ids",
    "seed",
    "max_new_tokens",
    "context_length",
    "stop",
    "stop_token_ids",
    "dtype",
    "quantize",
    "cache_dtype",
    "processor_kwargs",
)
_EXCERPT_LENGTH = 40  # This many characters are shown on each side of a difference.


@dataclass(frozen=True, slots=True)
class Output:
    """One file's answer to one turn. Files from upstream EAGLE or Spec-Bench give only `text`."""

    text: str
    tokens: Sequence[int] | None = None
    prompt_tokens: int | None = None


@dataclass(frozen=True)
class Divergence:
    """The first turn of an answer in which two files differ."""

    question_id: int | str
    choice: int
    turn: int
    """The turn's index, counting from 0."""
    outputs: tuple[Output | None, Output | None]
    """Each file's output, or None if that file has no answer to the turn."""
    history: list[Message] | None
    """The conversation that prompted this turn's answer, if the question is known."""
    variables: dict[str, Any]
    """The variables that the chat template gets besides the messages."""

    def describe(self) -> dict[str, Any]:
        """Return the first token and character at which the outputs differ, and the nearby text."""
        description: dict[str, Any] = {
            "question_id": self.question_id,
            "choice": self.choice,
            "turn": self.turn + 1,
            **dict.fromkeys(("token", "token_ids", "character", "before", "after")),
        }
        first, second = self.outputs
        if first is None or second is None:
            return description

        character = common_prefix_length(first.text, second.text)
        description["character"] = character
        description["before"] = first.text[:character][-_EXCERPT_LENGTH:]
        description["after"] = [
            output.text[character : character + _EXCERPT_LENGTH] for output in (first, second)
        ]
        if first.tokens is not None and second.tokens is not None:
            position = common_prefix_length(first.tokens, second.tokens)
            description["token"] = position
            description["token_ids"] = [
                tokens[position] if position < len(tokens) else None
                for tokens in (first.tokens, second.tokens)
            ]
        return description


@dataclass(frozen=True)
class _Answer:
    """One file's outputs for one question."""

    question_id: int | str
    question: Script | None
    """The question's messages and template variables. It is None if neither the file nor the
    question set has them."""
    choices: list[list[Output | None]]
    """The outputs by choice and turn. None marks a turn that failed."""

    @property
    def has_failed_turn(self) -> bool:
        return any(None in outputs for outputs in self.choices)

    @property
    def has_any_output(self) -> bool:
        return any(any(outputs) for outputs in self.choices)


class Comparison:
    """The result of comparing two answer files.

    The files are equal if there are neither `divergences` nor `problems`. A problem is a fault of
    the files as a whole, such as a question that one of them lacks. `notes` are only remarks.
    `answers` counts the answers that were compared, and `options` holds each run's options.
    """

    def __init__(self, first: Path, second: Path, known_questions: Mapping[str, Question]) -> None:
        """Compare two files. `known_questions` supplies, by id, the questions that they lack."""
        self.readers = (AnswerReader(first), AnswerReader(second))
        first_answers = _read_answers(self.readers[0], known_questions)
        second_answers = _read_answers(self.readers[1], known_questions)
        # Files of equal length are matched by line order if one has no question ids. The second
        # file's answers then take the first file's question ids.
        second_answers = keyed_by_first_files_ids(first_answers, second_answers, self.readers)

        self.options = [with_cache_flag(reader.first.options) for reader in self.readers]
        self.problems = [reader.truncation for reader in self.readers if reader.truncation]
        pairs = self._pair_answers(first_answers, second_answers)
        if not any(answer.has_any_output for answer, _ in pairs):
            self.problems.append("there is no answer to compare")

        self.answers = 0
        self.divergences: list[Divergence] = []
        for first_answer, second_answer in pairs:
            self.answers += max(len(first_answer.choices), len(second_answer.choices))
            self.divergences += self._divergences(first_answer, second_answer)
        self.notes = self._notes(pairs)

    @property
    def settings(self) -> dict[str, Any]:
        """The first file's options, or the second file's if the first records none."""
        return self.options[0] or self.options[1]

    def _pair_answers(
        self, first_answers: Mapping[str, _Answer], second_answers: Mapping[str, _Answer]
    ) -> list[tuple[_Answer, _Answer]]:
        """Return the answers to the questions that both files ask. Report the rest as problems."""
        missing_ids = [second_answers.keys() - first_answers, first_answers.keys() - second_answers]
        for reader, missing in zip(self.readers, missing_ids, strict=True):
            if missing:
                self.problems.append(f"{reader.path} does not answer question {some_of(missing)}")

        pairs = []
        conflicting_ids = []
        for question_id, first in first_answers.items():
            second = second_answers.get(question_id)
            if second is None:
                continue
            if (
                first.question
                and second.question
                and with_hashes_for_images(first.question)
                != with_hashes_for_images(second.question)
            ):
                conflicting_ids.append(first.question_id)
            else:
                pairs.append((first, second))
        if conflicting_ids:
            self.problems.append(
                f"the files ask different things as question {some_of(conflicting_ids)}"
            )
        return pairs

    def _divergences(self, first: _Answer, second: _Answer) -> Iterator[Divergence]:
        """Yield the first turn that differs in each choice.

        Later turns are not compared, because their prompts include the differing answer.
        """
        question = first.question or second.question or Script([])
        system_prompt = self.settings.get("system_prompt")
        no_outputs: list[Output | None] = []
        choices = zip_longest(first.choices, second.choices, fillvalue=no_outputs)
        for choice, (first_outputs, second_outputs) in enumerate(choices):
            earlier_texts: list[str] = []
            for turn, outputs in enumerate(zip_longest(first_outputs, second_outputs)):
                first_output, second_output = outputs
                if _are_equal(first_output, second_output):
                    earlier_texts.append(first_output.text if first_output else FAILED_TEXT)
                    continue

                history = None
                if turn < len(question.turns):
                    history = question.with_system(system_prompt).history(earlier_texts)
                yield Divergence(
                    first.question_id, choice, turn, outputs, history, question.variables
                )
                break

    def _notes(self, pairs: Sequence[tuple[_Answer, _Answer]]) -> list[str]:
        first_options, second_options = self.options
        notes = []
        # Only this project's files record their options, and only they hold token ids.
        both_files_are_ours = first_options and second_options
        if both_files_are_ours:
            differing = differing_options(
                _OPTIONS_THAT_CHANGE_THE_TEXT, first_options, second_options
            )
            if differing:
                notes.append(f"the runs differ in {', '.join(differing)}")
        else:
            notes.append("texts are compared, since a file holds no token ids")

        if are_paired_by_order(*self.readers):
            notes.append("the files are paired by order, for lack of question ids")

        failed_in_both = [
            first.question_id
            for first, second in pairs
            if first.has_failed_turn and second.has_failed_turn
        ]
        if failed_in_both:
            notes.append(
                f"both runs failed at question {some_of(failed_in_both)}, so it cannot be compared"
            )
        return notes


def _are_equal(first: Output | None, second: Output | None) -> bool:
    if first is None or second is None:
        return first is second
    if first.tokens is not None and second.tokens is not None and first.tokens != second.tokens:
        return False
    return first.text == second.text


def _read_answers(
    reader: AnswerReader, known_questions: Mapping[str, Question]
) -> dict[str, _Answer]:
    """Return a file's answers by question id.

    Each answer carries its question's messages (a `Script`). If the file lacks the messages, they
    are taken from `known_questions`.
    """
    answers = {}
    for line in reader.answers():
        assert line.question_id is not None  # The reader numbers the lines that have no id.
        choices = [_outputs_of(choice) for choice in line.choices]
        question = line.script_in(known_questions)
        answers[str(line.question_id)] = _Answer(line.question_id, question, choices)
    return answers


def _outputs_of(choice: Choice) -> list[Output | None]:
    """Return the output of each turn of a choice, with None for a turn that failed."""
    if choice.per_turn is None:
        answered = choice.answered()
        return [
            Output(text) if index in answered else None for index, text in enumerate(choice.turns)
        ]
    # An array of 64-bit integers holds a large file's ids in far less memory than a list does.
    outputs: list[Output | None] = [
        Output(text, array("q", turn.token_ids), turn.prompt_tokens)
        for text, turn in zip(choice.turns, choice.per_turn, strict=True)
    ]
    return outputs + [None] * choice.failed_turns
