"""Make the lines of an answer file, and check that a run may add them to an existing file.

Lines are only ever appended. answers/schema.py defines what they hold.
"""

import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from eagle.conversations.image_parts import as_stored, with_hashes_for_images
from eagle.conversations.script import Script
from eagle.core.records import Generation
from eagle.errors import EagleError, some_of
from eagle.evaluation.analysis.metrics import Totals, pool
from eagle.evaluation.answers.reader import AnswerReader, changed_settings
from eagle.evaluation.answers.schema import FORMAT_VERSION, AnswerLine, Trace, Turn
from eagle.evaluation.answers.turns import trace_of, turn_of
from eagle.evaluation.questions.reader import Question
from eagle.models.answer_reading import content_span, detokenized, node_labels
from eagle.options import drafter_names
from eagle.text.chat import Chat
from eagle.utils.appending import prepare_to_append

Line = dict[str, Any]
# A replayed run works out its rounds by comparing the drafts with a finished answer, instead of
# letting the target verify them. Its lines leave out these fields, because it measures no times. It
# also cannot count `passed`, the number of drafts that the target agrees with. That count includes
# the drafts below a rejected node, about which the finished answer says nothing.
_LIVE_ONLY_FIELDS = (
    "draft_time",
    "verify_time",
    "round_time",
    "prefill_time",
    "encoder_time",
    "passed",
)
_OTHER_BUNDLED_HEAD = (
    "was made with the bundled head of another version of eagle-tree, so it resumes only if "
    "--ea-model-path names that version's eagle/heads/bundled/smollm2-135m-instruct"
)


class Asked(NamedTuple):
    """The question that a line answers, which comes from a question set or from a client."""

    question_id: int | str | None
    category: str | None
    script: Script
    reference: Any = None

    @staticmethod
    def of(question: Question) -> "Asked":
        return Asked(question.question_id, question.category, question.script, question.reference)


class _AnotherRun(EagleError):
    """An answer file is valid, but it belongs to another run, so this run may not add to it."""


@dataclass(frozen=True)
class AnswerFile:
    """One run's answer file.

    A line is built from the inside out: `turn` makes the record of one answer, `choice` joins the
    turns of a conversation, and `line` joins the choices of a question.
    """

    path: Path
    path_option: str
    """The flag with which the user chooses `path`. Error messages name it."""
    model_id: str
    options: dict[str, Any]
    """Every option that affects the answers or their times."""
    chat: Chat
    logs_levels: bool
    """Whether each round's depth is written, which is needed if the tree's depth varies."""
    is_replayed: bool = False

    def resume(self, questions: Sequence[Question]) -> list[str]:
        """Return the ids of the questions that the file answers, and prepare it for appending.

        A file from another run is refused. A file that answers all the questions is not touched.
        """
        reader = AnswerReader(self.path)
        answered_ids = self._check_existing_lines(reader, questions)
        asked_ids = {str(question.question_id) for question in questions}
        if not asked_ids.issubset(answered_ids):
            has_half_written_last_line = reader.torn is not None
            prepare_to_append(self.path, torn=has_half_written_last_line)
        return answered_ids

    def prepare(self) -> list[str]:
        """Prepare the file for logging requests or rollouts, and return the ids that it holds.

        A file from another run is refused.
        """
        reader = AnswerReader(self.path)
        logged_ids = self._check_existing_lines(reader, questions=[])
        has_half_written_last_line = reader.torn is not None
        prepare_to_append(self.path, torn=has_half_written_last_line)
        return logged_ids

    def holds_another_run(self, questions: Sequence[Question]) -> bool:
        """Say whether the file was written with other options, or for other question texts."""
        try:
            self._check_existing_lines(AnswerReader(self.path), questions)
        except _AnotherRun:
            return True
        return False

    def line(self, asked: Asked, choices: list[Line], about_run: dict[str, Any]) -> Line:
        """Return the line for a question. `about_run` is stored beside the run's options."""
        script = asked.script
        line: Line = {
            "format_version": FORMAT_VERSION,
            "question_id": asked.question_id,
            "category": asked.category,
            "answer_id": uuid.uuid4().hex,
            "model_id": self.model_id,
            "tstamp": time.time(),
            "questions": script.turns,
        }
        has_more_than_user_texts = script != Script.of(script.turns)
        if has_more_than_user_texts:
            line["script"] = vars(script) | {"messages": as_stored(script.messages, self.path)}
        if asked.reference is not None:
            line["reference"] = asked.reference
        line["run"] = {"options": self.options, **about_run}
        line["choices"] = choices
        return line

    def choice(
        self, index: int, texts: Sequence[str], turns: Sequence[Turn], failed: str | None = None
    ) -> Line:
        """Return the record of one answer to a whole conversation.

        The key `per_turn` holds everything that our own statistics need. Keys such as `new_tokens`
        and `idxs` repeat some of that data, under the names that upstream EAGLE's and Spec-Bench's
        scripts read.
        """
        turn_totals = [Totals.of_turn(turn, turn.seconds, self._levels) for turn in turns]
        pooled = pool(turn_totals)
        choice = {
            "index": index,
            "turns": list(texts),
            "new_tokens": [totals.new_tokens for totals in turn_totals],
            "wall_time": [totals.wall_time for totals in turn_totals],
            "decoding_steps": [totals.rounds for totals in turn_totals],
            "idxs": [totals.rounds - 1 for totals in turn_totals],
            "accept_lengths": [length for turn in turns for length in turn.accept_lengths],
            "alpha": pooled.alpha,
            "alpha_num": pooled.alpha_num,
            "failed": failed,
            "per_turn": [
                self._stored_turn(turn, totals)
                for turn, totals in zip(turns, turn_totals, strict=True)
            ],
        }
        if self.is_replayed:
            del choice["wall_time"]
        return choice

    def turn(self, generation: Generation) -> Turn:
        """Return the record of one turn's answer, with the texts of its tokens and of its trees."""
        turn = turn_of(generation, self._levels)
        turn.token_texts = detokenized(self.chat, generation).token_texts
        turn.content_span = content_span(self.chat, generation)
        if self.options["trace_trees"]:
            turn.trees = self._traces(generation)
        return turn

    def _traces(self, generation: Generation) -> list[Trace]:
        traces = []
        root_position = 0  # A round's root is the last token that was emitted before the round.
        for round_ in generation.rounds:
            if round_.tree:
                labels = node_labels(self.chat, generation, root_position, round_.tree)
                traces.append(trace_of(round_.tree, labels))
            root_position += round_.accept_length
        return traces

    @property
    def _levels(self) -> int:
        tree = self.options["tree"]
        return tree["levels"] if tree else 0

    def _stored_turn(self, turn: Turn, totals: Totals) -> Line:
        """Return a turn as the file stores it, without the fields that do not apply to this run."""
        omitted_fields = _LIVE_ONLY_FIELDS if self.is_replayed else ()
        omitted_columns = set(omitted_fields)
        if not self.options["tree"]:
            omitted_columns.add("ended_by")
        if len(drafter_names(self.options["drafter"])) <= 1:
            omitted_columns.add("sources")
        if not self.logs_levels:
            omitted_columns.add("levels")
        if not turn.rounds.threshold:
            omitted_columns.add("threshold")

        exclude: dict[str, Any] = dict.fromkeys(omitted_fields, True)
        exclude["rounds"] = omitted_columns
        fields = turn.model_dump(exclude=exclude, exclude_unset=True)
        return fields | {"mean_accept_length": totals.tau, "n_alpha": totals.n_alpha}

    def _check_existing_lines(
        self, reader: AnswerReader, questions: Sequence[Question]
    ) -> list[str]:
        """Check that the file's lines are this run's, and return their question ids."""
        if not self.path.exists():
            return []

        # A script is a question's messages and template variables. This writer stores the script in
        # every line. The argument of `script_in` is only a fallback for lines without a script, so
        # it is left empty.
        stored_scripts = {}
        for answer in reader:
            self._check_options(answer)
            stored_scripts[str(answer.question_id)] = answer.script_in({})
        for question in questions:
            question_id = str(question.question_id)
            if question_id not in stored_scripts:
                continue
            stored = stored_scripts[question_id]
            if stored is None or with_hashes_for_images(stored) != with_hashes_for_images(
                question.script
            ):
                raise self._refusal(f"has a different text or image for question {question_id}")
        return list(stored_scripts)

    def _check_options(self, answer: AnswerLine) -> None:
        if answer.run is None:
            raise self._refusal("was written by another program")

        stored = {**answer.options, "model_id": answer.model_id}
        current = {**self.options, "model_id": self.model_id}
        changed = changed_settings(stored, current)
        both_use_bundled_head = (
            stored.get("ea_model_path") == current.get("ea_model_path") == "bundled"
        )
        if both_use_bundled_head and "head_fingerprint" in changed:
            raise self._refusal(_OTHER_BUNDLED_HEAD)
        if changed:
            raise self._refusal(f"was made with a different {some_of(changed)}")

    def _refusal(self, fault: str) -> _AnotherRun:
        return _AnotherRun(
            f"{self.path} {fault}; choose another {self.path_option}, or move that one away"
        )
