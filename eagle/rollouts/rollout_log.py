"""Write an RL run's rollouts to an answer file, with a line for each group of samples."""

import json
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
from eagle.evaluation.answers.schema import TRAINING_ROLLOUTS
from eagle.evaluation.run.environment import environment
from eagle.evaluation.run.runner import Run
from eagle.evaluation.run.writer import Asked, Line
from eagle.models.answer_reading import answer_text
from eagle.nn.checkpoint import Stamp
from eagle.text.prompt_images import cache_keys
from eagle.utils.appending import append_records
from eagle.utils.files import atomic, exclusive, open_text

# The weights change at every step, so their hash is on each line, and not in the run's options.
_WITHOUT_HASHES = {"target_fingerprint": None, "target_weights": None}


class Rollout(NamedTuple):
    """One sample, in the form in which a rank sends it to the rank that writes."""

    prompt_ids: list[int]
    prompt_key: list[int]
    """The prompt as the prefix cache compares it, in which different images differ."""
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
        options = run.file.options | _WITHOUT_HASHES | {"rollouts": True}
        self._file = replace(run.file, options=options)
        self._method = method
        self._launch_id = uuid.uuid4().hex
        self._used_ids: set[str] = set()
        self._has_training_begun = False
        self._stamp: Stamp | None = None  # This describes the file as this run last left it.

    def prepare(self, step: int, category: str) -> None:
        """Make the file ready for a batch's rollouts, or refuse it before they are generated."""
        path = self._file.path
        require(not path.is_dir(), f"answer_file {path} is a folder")
        begins_training = category == TRAINING_ROLLOUTS and not self._has_training_begun
        if self._stamp and not begins_training:
            return

        with exclusive(path):
            self._used_ids = set(self._file.prepare())
            if begins_training and any(id_.startswith(category) for id_ in self._used_ids):
                self._resume_at(step)
            path.touch()
            self._stamp = Stamp.of(path)
        self._has_training_begun = begins_training

    def _resume_at(self, step: int) -> None:
        """Move the rollouts that came after a checkpoint to a second file, as they will recur."""
        path = self._file.path
        require(
            step > 0,
            f"{path} holds the rollouts of an earlier run; resume that run from a checkpoint, "
            "choose another answer_file, or move that one away",
        )
        abandoned_path = path.with_suffix(f".abandoned{path.suffix}")
        with atomic(path) as partial, partial.open("w") as kept, open_text(path) as lines:
            for text in filter(str.strip, lines):
                line = json.loads(text)
                # A step's evaluation comes before its checkpoint, and its training comes after.
                first_abandoned_step = step if line["category"] == TRAINING_ROLLOUTS else step + 1
                if line["step"] < first_abandoned_step:
                    kept.write(json.dumps(line) + "\n")
                else:
                    append_records(abandoned_path, [line])
                    self._used_ids.remove(line["question_id"])
        for loader in self._method.loaders:
            loader.resume(path)

    def record(self, answer: Generation) -> Rollout:
        """Return what the file will hold about one finished answer."""
        request = answer.request
        text = answer_text(self._file.chat, answer)
        choice = self._file.choice(0, [text], [self._file.turn(answer)])
        return Rollout(request.prompt, cache_keys(request.prompt, request.images), choice)

    def write(self, rollouts: Sequence[Rollout], step: int, category: str) -> None:
        """Append a line for each group of neighbouring `rollouts` that have the same prompt."""
        models = self._method.models
        about_run = environment(models) | {"launch_id": self._launch_id}
        about_step = {"step": step, "weights": models.target.identity["target_weights"]}

        lines = []
        for _, neighbours in groupby(rollouts, key=lambda rollout: rollout.prompt_key):
            group = list(neighbours)
            prompt = self._file.chat.tokenizer.decode(group[0].prompt_ids)
            asked = Asked(self._new_id(step, category), category, Script.of([prompt]))
            choices = [rollout.choice | {"index": index} for index, rollout in enumerate(group)]
            lines.append(self._file.line(asked, choices, about_run) | about_step)

        path = self._file.path
        with exclusive(path):
            require(
                Stamp.of(path) == self._stamp,
                f"another run has changed {path}; give each run its own answer_file",
            )
            append_records(path, lines)
            self._stamp = Stamp.of(path)

    def _new_id(self, step: int, category: str) -> str:
        """Number a step's lines from 0, and go on counting if the step has several batches."""
        number = 0
        while f"{category}-{step}-{number}" in self._used_ids:
            number += 1
        question_id = f"{category}-{step}-{number}"
        self._used_ids.add(question_id)
        return question_id
