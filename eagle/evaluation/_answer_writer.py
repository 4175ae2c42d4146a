"""Write answer files (format: docs/formats.md). Lines are only ever appended."""

import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from eagle._errors import require, some_of
from eagle._json import append_records, changed_keys, drop_torn_record
from eagle.core._records import Generation
from eagle.evaluation._answer_reader import FORMAT_VERSION, read_answers
from eagle.evaluation._metrics import Tally, pool
from eagle.evaluation._questions import Question

_ROUND_FIELDS = ("accepted", "offered", "nodes", "draft_time", "verify_time", "round_time")


@dataclass
class Dialogue:
    """One choice's answers to a question's turns."""

    question: Question
    index: int
    texts: list[str] = field(default_factory=list)
    generations: list[Generation] = field(default_factory=list)
    cut_short: str | None = None  # why the later turns have no answer


@dataclass(frozen=True)
class AnswerFile:
    path: Path
    model_id: str
    options: dict[str, Any]  # all that shapes the answers and their timings

    def unanswered(self, questions: Sequence[Question]) -> list[Question]:
        """The questions still to do. A file that holds another run's answers is refused."""
        drop_torn_record(self.path)
        answers = read_answers(self.path) if self.path.exists() else []
        advice = "choose another --answer-file, or move that one away"
        for answer in answers:
            require(answer.run, f"{self.path} was written by another program; {advice}")
            stored = {**answer.options, "model_id": answer.model_id}
            changed = set(changed_keys(stored, {**self.options, "model_id": self.model_id}))
            changed -= {"base_model_path", "ea_model_path"}  # fingerprints stand for the weights
            require(not changed, f"{self.path} was made with another {some_of(changed)}; {advice}")
        asked = {str(answer.question_id): answer.questions for answer in answers}
        for question in questions:
            require(
                asked.get(str(question.question_id), question.turns) == question.turns,
                f"{self.path} answers another question {question.question_id}; {advice}",
            )
        return [question for question in questions if str(question.question_id) not in asked]

    def append(self, dialogues: Sequence[Dialogue], environment: dict[str, Any]) -> None:
        """Write one question's choices."""
        question = dialogues[0].question
        levels = (self.options["tree"] or {"levels": 0})["levels"]
        line = {
            "format_version": FORMAT_VERSION,
            "question_id": question.question_id,
            "category": question.category,
            "answer_id": uuid.uuid4().hex,
            "model_id": self.model_id,
            "tstamp": time.time(),
            "questions": question.turns,
            "run": {"options": self.options, **environment},
            "choices": [_choice(dialogue, levels) for dialogue in dialogues],
        }
        append_records(self.path, [line])


def _choice(dialogue: Dialogue, levels: int) -> dict[str, Any]:
    tallies = [Tally.of(generation, levels) for generation in dialogue.generations]
    per_turn = list(map(_turn, dialogue.generations, tallies))
    whole = pool(tallies)
    return {
        "index": dialogue.index,
        "turns": dialogue.texts,
        "new_tokens": [tally.new_tokens for tally in tallies],
        "wall_time": [tally.wall_time for tally in tallies],
        "decoding_steps": [tally.rounds for tally in tallies],
        "idxs": [tally.rounds - 1 for tally in tallies],
        "accept_lengths": [length for turn in per_turn for length in turn["accept_lengths"]],
        "alpha": whole.alpha,
        "alpha_num": whole.alpha_num,
        "cut_short": dialogue.cut_short,
        "per_turn": per_turn,
    }


def _turn(generation: Generation, tally: Tally) -> dict[str, Any]:
    rounds = generation.rounds
    return {
        "prompt_tokens": len(generation.request.prompt),
        "token_ids": generation.tokens,
        "stop_reason": generation.stop_reason,
        "prefill_time": generation.prefill_time,
        "accept_lengths": [each.accept_length for each in rounds],
        "mean_accept_length": tally.tau,
        "alpha": tally.alpha,
        "alpha_num": tally.alpha_num,
        "n_alpha": tally.n_alpha,
        "rounds": {name: [round(getattr(r, name), 7) for r in rounds] for name in _ROUND_FIELDS},
    }
