"""Append each served request to an answer file."""

import json
import logging
import uuid
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from eagle.builder.method import Method
from eagle.conversations.script import Script
from eagle.errors import require
from eagle.evaluation.answers.schema import PLAIN_REQUEST
from eagle.evaluation.run.environment import environment
from eagle.evaluation.run.runner import Run
from eagle.evaluation.run.writer import Asked, Line
from eagle.models.answer_reading import answer_text
from eagle.options import SamplingParams
from eagle.serve.jobs import Job, ServedAnswer
from eagle.serve.options import MAX_LOGGED_SAMPLING_BYTES, MAX_UNWRITTEN_BYTES, ServeOptions
from eagle.utils.appending import append_records
from eagle.utils.files import PRIVATE

_log = logging.getLogger(__name__)


class RequestLog:
    def __init__(self, path: Path, method: Method, name: str, options: ServeOptions) -> None:
        """The caller must hold the file's lock."""
        require(not path.is_dir(), f"--answer-file {path} is a folder")
        run = Run(
            method, path, name, batch_size=options.batch_size, trace_trees=options.trace_trees
        )
        own = {"served": True, "temperature": options.sampling.temperature}
        self._file, self._models = replace(run.file, options=run.file.options | own), method.models
        self._file.prepare()
        if path.is_file():
            path.chmod(PRIVATE)
        self._launch_id = uuid.uuid4().hex
        self._waiting: list[Line] = []  # These lines could not be written yet.
        self._waiting_bytes = self._lost = 0
        self.fault: str | None = None  # It says why lines are waiting. Any thread may read it.

    def check_size(self, sampling: dict[str, Any], answers: int) -> None:
        """Refuse a request whose lines would take so long to write that they held up the others."""
        require(
            len(json.dumps(sampling)) * answers <= MAX_LOGGED_SAMPLING_BYTES,
            f"this server logs the sampling of each answer, and {answers} copies of this one are "
            f"over {MAX_LOGGED_SAMPLING_BYTES // 1024**2} MiB; ask for fewer answers at once, or "
            "shorten logit_bias, bad_words or the schema",
        )

    def record(self, job: Job) -> None:
        """Write a line for each of the job's prompts. A full disk raises no error."""
        if job.choices[0].request.sampling.max_new_tokens == 0:  # It only had its prompts scored.
            return
        count = len(job.choices) // len(job.prompts)
        category = None if job.choices[0].request.speculates else PLAIN_REQUEST
        # A fast path may be given up at any time, so each line says which ones are in use.
        about = environment(self._models) | {"launch_id": self._launch_id}
        for number, prompt in enumerate(job.prompts):
            name = job.id if len(job.prompts) == 1 else f"{job.id}-{number}"
            own = job.choices[number * count : (number + 1) * count]
            choices = [self._choice(index, each) for index, each in enumerate(own)]
            asked = Asked(name, category, Script.of([prompt.asked]))
            self._keep(self._file.line(asked, choices, about))
        self.flush()

    def flush(self) -> None:
        try:
            while self._waiting:  # A disk with little room may take some of the lines.
                gap = {"unlogged": self._lost} if self._lost else {}
                append_records(self._file.path, [self._waiting[0] | gap], private=True)
                self._waiting, self._lost = self._waiting[1:], 0
        except OSError as error:
            if not self.fault:
                _log.warning("%s; requests are kept in memory until it can be written", error)
            unwritten = len(self._waiting) + self._lost
            self.fault = f"the answer file cannot be written, and lacks {unwritten} requests"
        else:
            self.fault, self._waiting_bytes = None, 0

    def close(self) -> None:
        self.flush()
        if self.fault:
            raise OSError(f"{self._file.path}: {self.fault}")

    def _keep(self, line: Line) -> None:
        self._waiting_bytes += len(json.dumps(line)) if self.fault else 0
        if self._waiting_bytes > MAX_UNWRITTEN_BYTES:
            self._lost += 1
        else:
            self._waiting.append(line)

    def _choice(self, index: int, choice: ServedAnswer) -> Line:
        generation = choice.generation
        if choice.failure or not (generation and generation.tokens):
            reason = choice.failure or "the request was aborted before its first token"
            return self._file.choice(index, [], [], reason)
        if not choice.request.speculates:  # In this file's terms, its trees ended at the root.
            rounds = [replace(r, ended_by="tree_ended", sources=()) for r in generation.rounds]
            generation = replace(generation, rounds=rounds)
        turn, request = self._file.turn(generation), generation.request
        turn.prompt_ids = list(request.token_prompt.user_tokens)
        turn.sampling = {f.name: getattr(request.sampling, f.name) for f in fields(SamplingParams)}
        if request.owner:
            turn.owner = request.owner
        turn.ttft, turn.tpot = choice.ttft, choice.tpot
        return self._file.choice(index, [answer_text(self._models.target.chat, generation)], [turn])
