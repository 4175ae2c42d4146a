"""Append each served request to an answer file.

A full disk must not stop the server. Lines that cannot be written wait in memory, up to a limit,
and are written when there is room again. Lines beyond that limit are lost, and the next line that
is written gives their number in `unlogged`.
"""

import json
import logging
import uuid
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from eagle.builder.method import Method
from eagle.conversations.image_parts import user_message
from eagle.conversations.script import Script
from eagle.core.records import Generation
from eagle.core.step_downs import StepDown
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

_ABORTED_EARLY = "the request was aborted before its first token"
_log = logging.getLogger(__name__)


class RequestLog:
    """The answer file of a server. The caller must hold the file's lock, from `exclusive`."""

    def __init__(self, path: Path, method: Method, model_name: str, options: ServeOptions) -> None:
        require(not path.is_dir(), f"--answer-file {path} is a folder")
        run = Run(
            method, path, model_name, batch_size=options.batch_size, trace_trees=options.trace_trees
        )
        server_options = {"served": True, "temperature": options.sampling.temperature}
        self._file = replace(run.file, options=run.file.options | server_options)
        self._file.prepare()
        if path.is_file():
            path.chmod(PRIVATE)

        self._models = method.models
        self._launch_id = uuid.uuid4().hex
        self._environment: dict[str, Any] | None = None
        # These are the optimizations that had been given up when `_environment` was collected.
        self._step_downs: list[StepDown] = []

        self._unwritten_lines: list[Line] = []
        self._unwritten_bytes = 0
        self._lost_lines = 0
        # `fault` is an error message while the file cannot be written. Any thread may read it.
        self.fault: str | None = None

    def check_size(self, sampling: dict[str, Any], answers: int) -> None:
        """Refuse a request whose log lines would be so large that writing them delays others."""
        require(
            len(json.dumps(sampling)) * answers <= MAX_LOGGED_SAMPLING_BYTES,
            f"this server logs the sampling of each answer, and {answers} copies of this one are "
            f"over {MAX_LOGGED_SAMPLING_BYTES // 1024**2} MiB; ask for fewer answers at once, or "
            "shorten logit_bias, bad_words or the schema",
        )

    def record(self, job: Job) -> None:
        """Write a line for each of the job's prompts. A full disk raises no error."""
        first_request = job.choices[0].request
        if first_request.sampling.max_new_tokens == 0:
            return  # The job only had its prompts scored, so there is no answer to log.

        category = None if first_request.speculates else PLAIN_REQUEST
        run_fields = self._current_environment()
        for prompt_index, answers in enumerate(job.choices_by_prompt):
            question_id = job.id if len(job.prompts) == 1 else f"{job.id}-{prompt_index}"
            conversation = Script(
                [user_message(job.prompts[prompt_index].text, job.body.image_urls)]
            )
            asked = Asked(question_id, category, conversation)
            choices = [self._choice_record(index, answer) for index, answer in enumerate(answers)]
            self._queue_line(self._file.line(asked, choices, run_fields))
        self.flush()

    def flush(self) -> None:
        """Write the lines that are waiting. Set `fault` if that fails, and clear it if it works."""
        try:
            # Lines are written one at a time, because a nearly full disk may take only some.
            while self._unwritten_lines:
                line = self._unwritten_lines[0]
                if self._lost_lines:
                    line = line | {"unlogged": self._lost_lines}
                append_records(self._file.path, [line], private=True)
                del self._unwritten_lines[0]
                self._lost_lines = 0
        except OSError as error:
            if not self.fault:
                _log.warning("%s; requests are kept in memory until it can be written", error)
            missing = len(self._unwritten_lines) + self._lost_lines
            self.fault = f"the answer file cannot be written, and lacks {missing} requests"
        else:
            self.fault = None
            self._unwritten_bytes = 0

    def close(self) -> None:
        """Write the lines that are waiting, and raise an `OSError` if that is still impossible."""
        self.flush()
        if self.fault:
            raise OSError(f"{self._file.path}: {self.fault}")

    def _current_environment(self) -> dict[str, Any]:
        """Return what each line records about the versions, hardware and optimizations in use.

        The result is cached, because collecting it would hold up the decoding thread. It is
        collected again only after a step down, which is when the engine gives up an optimization.
        """
        step_downs = self._models.step_downs
        if self._environment is None or step_downs != self._step_downs:
            self._environment = environment(self._models) | {"launch_id": self._launch_id}
            self._step_downs = step_downs
        return self._environment

    def _queue_line(self, line: Line) -> None:
        """Queue a line for `flush`, or count it as lost if too much is already waiting."""
        # `fault` is set if the last write failed. Otherwise the next `flush` is expected to write
        # this line, so it does not count against the limit.
        if self.fault:
            self._unwritten_bytes += len(json.dumps(line))
        if self._unwritten_bytes > MAX_UNWRITTEN_BYTES:
            self._lost_lines += 1
        else:
            self._unwritten_lines.append(line)

    def _choice_record(self, index: int, answer: ServedAnswer) -> Line:
        """Return one entry of a line's `choices`. For a failed or empty answer, it says why."""
        generation = answer.generation
        if answer.failure:
            return self._file.choice(index, texts=[], turns=[], failed=answer.failure)
        if generation is None or not generation.tokens:
            return self._file.choice(index, texts=[], turns=[], failed=_ABORTED_EARLY)
        if not answer.request.speculates:
            # The file's format needs every round to say how its tree ended, even in plain decoding.
            generation = _as_empty_trees(generation)

        request = generation.request
        turn = self._file.turn(generation)
        turn.prompt_ids = list(request.token_prompt.user_tokens)
        turn.sampling = {
            option.name: getattr(request.sampling, option.name) for option in fields(SamplingParams)
        }
        if request.owner:
            turn.owner = request.owner
        turn.ttft = answer.ttft
        turn.tpot = answer.tpot
        text = answer_text(self._models.target.chat, generation)
        return self._file.choice(index, [text], [turn])


def _as_empty_trees(generation: Generation) -> Generation:
    """Describe each step of plain decoding as a round whose tree ended at its root.

    In the answer file of a server with a drafter, every round must have an `ended_by`. That
    includes the rounds of a request that asked for plain decoding.
    """
    rounds = [replace(record, ended_by="tree_ended", sources=()) for record in generation.rounds]
    return replace(generation, rounds=rounds)
