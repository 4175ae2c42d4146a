"""Write answer files (format: docs/reference/formats.md). Lines are only ever appended."""

import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from eagle.conversations.script import Script
from eagle.core.records import Generation
from eagle.errors import EagleError, require, some_of
from eagle.evaluation.analysis.metrics import Totals, pool
from eagle.evaluation.answers.reader import AnswerReader, changed_settings
from eagle.evaluation.answers.schema import FORMAT_VERSION, Turn
from eagle.evaluation.answers.turns import trace_of, turn_of
from eagle.evaluation.questions.reader import Question
from eagle.models.answer_reading import content_span, detokenized, node_labels
from eagle.options import drafter_names
from eagle.text.chat import Chat
from eagle.utils.appending import prepare_to_append

Line = dict[str, Any]
_ONLY_LIVE = ("draft_time", "verify_time", "round_time", "prefill_time", "encoder_time", "passed")
_OTHER_BUNDLED_HEAD = (
    "was made with the bundled head of another version of eagle-tree, so it resumes only if "
    "--ea-model-path names that version's eagle/heads/bundled/smollm2-135m-instruct"
)


class Asked(NamedTuple):
    """What a line answers: a question of a set, or a client's prompt."""

    question_id: int | str | None
    category: str | None
    script: Script
    reference: Any = None

    @staticmethod
    def of(question: Question) -> "Asked":
        return Asked(question.question_id, question.category, question.script, question.reference)


class _AnotherRun(EagleError):
    """The file is sound, but this run may not add to it."""


@dataclass(frozen=True)
class AnswerFile:
    path: Path
    path_option: str  # The flag that chooses the file.
    model_id: str
    options: dict[str, Any]  # Everything that affects the answers or their timings.
    chat: Chat
    logs_levels: bool  # The tree's depth varies, so each round's levels are written.
    is_replayed: bool = False  # Then nothing was timed, and no rejected node was verified.

    def answered(self, questions: Sequence[Question]) -> list[str]:
        """Prepare the file for more lines, and return its ids. Refuse a file from another run."""
        reader = AnswerReader(self.path)
        asked = self._asked(reader, questions)
        if any(str(question.question_id) not in asked for question in questions):
            prepare_to_append(self.path, torn=reader.torn is not None)
        return asked

    def prepare(self) -> None:
        """Do what `answered` does, for questions that are not known yet."""
        reader = AnswerReader(self.path)
        self._asked(reader, [])
        prepare_to_append(self.path, torn=reader.torn is not None)

    def is_taken(self, questions: Sequence[Question]) -> bool:
        """Say whether the file holds another run."""
        try:
            self._asked(AnswerReader(self.path), questions)
        except _AnotherRun:
            return True
        return False

    def _asked(self, reader: AnswerReader, questions: Sequence[Question]) -> list[str]:
        def require_same(condition: object, fault: str) -> None:
            advice = f"choose another {self.path_option}, or move that one away"
            require(condition, f"{self.path} {fault}; {advice}", _AnotherRun)

        asked = {}
        for answer in reader if self.path.exists() else ():
            require_same(answer.run, "was written by another program")
            stored = {**answer.options, "model_id": answer.model_id}
            changed = changed_settings(stored, {**self.options, "model_id": self.model_id})
            both_bundled = (
                stored.get("ea_model_path") == self.options.get("ea_model_path") == "bundled"
            )
            require_same(not (both_bundled and "head_fingerprint" in changed), _OTHER_BUNDLED_HEAD)
            require_same(not changed, f"was made with a different {some_of(changed)}")
            asked[str(answer.question_id)] = answer.script_in({})
        for question in questions:
            require_same(
                asked.get(str(question.question_id), question.script) == question.script,
                f"has a different text for question {question.question_id}",
            )
        return list(asked)

    def line(self, asked: Asked, choices: list[Line], about_run: dict[str, Any]) -> Line:
        script = asked.script
        return {
            "format_version": FORMAT_VERSION,
            "question_id": asked.question_id,
            "category": asked.category,
            "answer_id": uuid.uuid4().hex,
            "model_id": self.model_id,
            "tstamp": time.time(),
            "questions": script.turns,
            **({} if script == Script.of(script.turns) else {"script": vars(script)}),
            **({} if asked.reference is None else {"reference": asked.reference}),
            "run": {"options": self.options, **about_run},
            "choices": choices,
        }

    def choice(
        self, index: int, texts: Sequence[str], turns: Sequence[Turn], failed: str | None = None
    ) -> Line:
        """The fields beside `per_turn` are those that upstream's and Spec-Bench's scripts read."""
        tallies = [Totals.of_turn(turn, turn.seconds, self._levels) for turn in turns]
        whole = pool(tallies)
        choice = {
            "index": index,
            "turns": list(texts),
            "new_tokens": [totals.new_tokens for totals in tallies],
            "wall_time": [totals.wall_time for totals in tallies],
            "decoding_steps": [totals.rounds for totals in tallies],
            "idxs": [totals.rounds - 1 for totals in tallies],
            "accept_lengths": [length for turn in turns for length in turn.accept_lengths],
            "alpha": whole.alpha,
            "alpha_num": whole.alpha_num,
            "failed": failed,
            "per_turn": list(map(self._dumped, turns, tallies)),
        }
        if self.is_replayed:
            del choice["wall_time"]
        return choice

    def turn(self, generation: Generation) -> Turn:
        """Return an answer's record, with the texts of its tokens and of its trees."""
        turn = turn_of(generation, self._levels)
        turn.token_texts = detokenized(self.chat, generation).token_texts
        turn.content_span = content_span(self.chat, generation)
        if self.options["trace_trees"]:
            roots = accumulate(turn.accept_lengths, initial=0)
            turn.trees = [
                trace_of(each.tree, node_labels(self.chat, generation, root, each.tree))
                for each, root in zip(generation.rounds, roots, strict=False)
                if each.tree
            ]
        return turn

    @property
    def _levels(self) -> int:
        return (self.options["tree"] or {"levels": 0})["levels"]

    def _dumped(self, turn: Turn, totals: Totals) -> Line:
        is_logged = {
            "ended_by": self.options["tree"],
            "sources": len(drafter_names(self.options["drafter"])) > 1,
            "levels": self.logs_levels,
            "threshold": turn.rounds.threshold,
        }
        unmeasured = _ONLY_LIVE if self.is_replayed else ()
        columns = {*unmeasured, *(name for name, logged in is_logged.items() if not logged)}
        left_out: dict[str, Any] = {**dict.fromkeys(unmeasured, True), "rounds": columns}
        fields = turn.model_dump(exclude=left_out, exclude_unset=True)
        return fields | {"mean_accept_length": totals.tau, "n_alpha": totals.n_alpha}
