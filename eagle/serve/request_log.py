"""Append each served request to an answer file."""

import uuid
from dataclasses import fields, replace
from pathlib import Path

from eagle.builder.method import Method
from eagle.core.source import source_of
from eagle.errors import require
from eagle.evaluation.questions.dialogue import Dialogue
from eagle.evaluation.questions.reader import Question
from eagle.evaluation.run.environment import environment
from eagle.evaluation.run.runner import Run
from eagle.evaluation.run.writer import Line
from eagle.options import SamplingParams
from eagle.serve.jobs import Choice, Job
from eagle.serve.options import ServeOptions
from eagle.targets.text import answer_text
from eagle.utils.appending import append_records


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
        self._about = environment(method.models) | {"launch_id": uuid.uuid4().hex}

    def record(self, job: Job) -> None:
        question = Question.model_validate({"messages": [{"role": "user", "content": job.asked}]})
        question.question_id, question.category = job.id, None if job.speculates else "plain"
        choices = [self._choice(question, choice) for choice in job.choices]
        append_records(self._file.path, [self._file.line(question, choices, self._about)])

    def _choice(self, question: Question, choice: Choice) -> Line:
        generation = choice.generation
        if choice.failure or not (generation and generation.tokens):
            reason = choice.failure or "the request was aborted before its first token"
            return self._file.choice(Dialogue(question, choice.index, failed=reason))
        if not choice.job.speculates:  # In this file's terms, each of its trees ended at the root.
            rounds = [replace(r, ended_by="tree_ended", sources=()) for r in generation.rounds]
            generation = replace(generation, rounds=rounds)
        text = answer_text(self._models.target.chat, generation)
        line = self._file.choice(Dialogue(question, choice.index, None, [text], [generation]))
        request = generation.request
        line["per_turn"][0] |= {
            "prompt_ids": source.tokens
            if (source := source_of(request.prompt))
            else request.prompt,
            "sampling": {f.name: getattr(request.sampling, f.name) for f in fields(SamplingParams)},
            "ttft": choice.ttft,
            "tpot": choice.tpot,
        }
        return line
