"""Write an RL run's rollouts to an answer file, with a line for each group of samples."""

import uuid
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from eagle.builder.method import Method
from eagle.conversations.script import Script
from eagle.core.records import Generation
from eagle.errors import require
from eagle.evaluation.run.environment import environment
from eagle.evaluation.run.runner import Run
from eagle.evaluation.run.writer import Asked, Line
from eagle.models.answer_reading import answer_text
from eagle.utils.appending import append_records

# The weights change at every step, so each line records its own hash of them.
_HASHES_OF_WEIGHTS = {"target_fingerprint": None, "target_weights": None}


class Rollout(NamedTuple):
    """One sample, in the form in which a rank sends it to the rank that writes."""

    prompt_ids: list[int]
    choice: Line


class RolloutLog:
    """The answer file of one RL run. Every rank makes records, and only one rank writes them."""

    def __init__(
        self, path: Path, method: Method, group_size: int, batch_size: int, *, traces: bool
    ) -> None:
        run = Run(
            method,
            path,
            method.name,
            num_choices=group_size,
            batch_size=batch_size,
            trace_trees=traces,
            path_option="answer_file",
        )
        options = run.file.options | _HASHES_OF_WEIGHTS | {"rollouts": True}
        self._file = replace(run.file, options=options)
        self._method = method
        self._launch_id = uuid.uuid4().hex
        self._used_ids: set[str] = set()

    def prepare(self, *, is_resumed: bool) -> None:
        """Make the file ready for appending. Only a resumed run may add to earlier rollouts."""
        path = self._file.path
        require(not path.is_dir(), f"answer_file {path} is a folder")
        self._used_ids = set(self._file.prepare())
        require(
            is_resumed or not self._used_ids,
            f"{path} holds the rollouts of an earlier run; resume that run from a checkpoint, "
            "choose another answer_file, or move that one away",
        )
        if self._used_ids:
            for loader in self._method.loaders:
                loader.resume(path)

    def record(self, answer: Generation) -> Rollout:
        """Return what the file will hold about one finished answer."""
        text = answer_text(self._file.chat, answer)
        choice = self._file.choice(0, [text], [self._file.turn(answer)])
        return Rollout(answer.request.prompt, choice)

    def write(self, rollouts: Sequence[Rollout], step: int, category: str) -> None:
        """Append a line for each run of `rollouts` that have the same prompt."""
        models = self._method.models
        about_run = environment(models) | {"launch_id": self._launch_id}
        about_step = {"step": step, "weights": models.target.identity["target_weights"]}

        lines = []
        for prompt_ids, group in groupby(rollouts, key=lambda rollout: rollout.prompt_ids):
            prompt = self._file.chat.tokenizer.decode(prompt_ids)
            asked = Asked(self._new_id(step, category), category, Script.of([prompt]))
            choices = [rollout.choice | {"index": index} for index, rollout in enumerate(group)]
            lines.append(self._file.line(asked, choices, about_run) | about_step)
        append_records(self._file.path, lines)

    def _new_id(self, step: int, category: str) -> str:
        """Number the lines of a step from 0. A step that a resume repeats goes on counting."""
        number = 0
        while f"{category}-{step}-{number}" in self._used_ids:
            number += 1
        question_id = f"{category}-{step}-{number}"
        self._used_ids.add(question_id)
        return question_id
