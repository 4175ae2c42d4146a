"""Write answer files (format: docs/formats.md). Lines are only ever appended."""

import math
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

from eagle.conversations.script import Script
from eagle.core.records import Generation, TreeTrace
from eagle.errors import EagleError, require, some_of
from eagle.evaluation.analysis.metrics import Totals, pool
from eagle.evaluation.answers.reader import AnswerReader, changed_settings
from eagle.evaluation.answers.schema import FORMAT_VERSION
from eagle.evaluation.questions.dialogue import Dialogue
from eagle.evaluation.questions.reader import Question
from eagle.options import drafter_names
from eagle.targets.chat import Chat
from eagle.targets.text import detokenized, node_labels
from eagle.utils.appending import prepare_to_append

Line = dict[str, Any]
_COUNTS = ("accepted", "offered", "nodes", "passed")
_TIMES = ("draft_time", "verify_time", "round_time")
_ONLY_LIVE = {*_TIMES, "wall_time", "prefill_time", "encoder_time", "passed"}
_OTHER_BUNDLED_HEAD = (
    "was made with the bundled head of another version of eagle-tree, so it resumes only if "
    "--ea-model-path names that version's eagle/heads/bundled/smollm2-135m-instruct"
)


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

    def line(self, question: Question, choices: list[Line], about_run: dict[str, Any]) -> Line:
        is_plain = question.script == Script.of(question.turns)
        return {
            "format_version": FORMAT_VERSION,
            "question_id": question.question_id,
            "category": question.category,
            "answer_id": uuid.uuid4().hex,
            "model_id": self.model_id,
            "tstamp": time.time(),
            "questions": question.turns,
            **({} if is_plain else {"script": vars(question.script)}),
            "run": {"options": self.options, **about_run},
            "choices": choices,
        }

    def choice(self, dialogue: Dialogue) -> dict[str, Any]:
        levels = (self.options["tree"] or {"levels": 0})["levels"]
        tallies = [Totals.of(generation, levels) for generation in dialogue.generations]
        per_turn = list(map(self._turn, dialogue.generations, tallies))
        whole = pool(tallies)
        choice = {
            "index": dialogue.index,
            "turns": dialogue.texts,
            "new_tokens": [totals.new_tokens for totals in tallies],
            "wall_time": [totals.wall_time for totals in tallies],
            "decoding_steps": [totals.rounds for totals in tallies],
            "idxs": [totals.rounds - 1 for totals in tallies],
            "accept_lengths": [length for turn in per_turn for length in turn["accept_lengths"]],
            "alpha": whole.alpha,
            "alpha_num": whole.alpha_num,
            "failed": dialogue.failed,
            "per_turn": per_turn,
        }
        return self._measured(choice)

    def _turn(self, generation: Generation, totals: Totals) -> dict[str, Any]:
        rounds = generation.rounds
        columns = {name: [round(getattr(r, name), 7) for r in rounds] for name in _COUNTS + _TIMES}
        columns = self._measured(columns)
        turn = {
            "prompt_tokens": len(generation.request.prompt),
            "reused_tokens": generation.reused_tokens,
            "token_ids": generation.tokens,
            "token_texts": detokenized(self.chat, generation).token_texts,
            "stop_reason": generation.stop_reason,
            "prefill_time": generation.prefill_time,
            "log_probability": _finite(generation.log_probability),
            "accept_lengths": [each.accept_length for each in rounds],
            "mean_accept_length": totals.tau,
            "alpha": totals.alpha,
            "alpha_num": totals.alpha_num,
            "n_alpha": totals.n_alpha,
            "rounds": columns,
        }
        if generation.encoder_time is not None:
            turn["encoder_time"] = generation.encoder_time
        if self.options["tree"]:
            columns["ended_by"] = [each.ended_by for each in rounds]
        if len(drafter_names(self.options["drafter"])) > 1:
            columns["sources"] = [each.sources for each in rounds]
        if self.logs_levels:
            columns["levels"] = [each.levels for each in rounds]
        if any(each.threshold is not None for each in rounds):
            columns["threshold"] = [round(each.threshold or 0.0, 7) for each in rounds]
        if self.options["trace_trees"]:
            roots = accumulate((each.accept_length for each in rounds), initial=0)
            turn["trees"] = [
                stored_tree(each.tree, node_labels(self.chat, generation, root, each.tree))
                for each, root in zip(rounds, roots, strict=False)
                if each.tree
            ]
        return self._measured(turn)

    def _measured(self, fields: dict[str, Any]) -> dict[str, Any]:
        return {k: v for k, v in fields.items() if not (self.is_replayed and k in _ONLY_LIVE)}


def stored_tree(tree: TreeTrace, labels: Sequence[str]) -> dict[str, Any]:
    """`labels` is the result of `node_labels`."""
    *texts, own = labels
    return {
        "tokens": tree.tokens,
        "texts": texts,
        "parents": tree.parents,
        "probabilities": tree.probabilities and [float(f"{p:.6g}") for p in tree.probabilities],
        "conditional": True,
        "path": tree.path,
        "next_text": own,
    }


def _finite(value: float | None) -> float | None:
    """Replace an infinite value with None, because JSON has no infinity."""
    return value if value is not None and math.isfinite(value) else None
