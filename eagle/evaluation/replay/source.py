"""The answer file that is replayed: its settings, and what rules a replay out."""

from collections.abc import Iterator, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from eagle.errors import require, some_of
from eagle.evaluation.answers.reader import AnswerReader
from eagle.evaluation.answers.schema import Answer
from eagle.evaluation.questions.reader import Question
from eagle.options import SamplingOptions, SamplingParams, TargetOptions, flag
from eagle.utils.option_files import make_options

_TARGET = ("base_model_path", "quantize", "task", "language")
_SAMPLING = [each.name for each in fields(SamplingParams)]


class Source:
    """The constructor reads the whole file once, and keeps only its questions."""

    def __init__(self, path: Path) -> None:
        self.path, reader = path, AnswerReader(path)
        self.questions = [self._checked(answer) for answer in reader.answers()]
        self.truncation = reader.truncation
        self.options, self.bench_name = reader.first.options, reader.first.bench_name
        self.sampling = self.sampling_with({})

    def __iter__(self) -> Iterator[tuple[Question, Answer]]:
        return zip(self.questions, AnswerReader(self.path), strict=False)

    @property
    def target(self) -> TargetOptions:
        stored = {name: self.options.get(name) for name in _TARGET}
        return make_options(TargetOptions, stored, self.path)

    def sampling_with(self, own: Mapping[str, Any]) -> SamplingOptions:
        """Return the file's sampling and stops. A served request has its `own`."""
        stored = {**self.options, **own}
        values = {name: stored[name] for name in _SAMPLING if name in stored}
        return make_options(SamplingOptions, values, self.path)

    def check_sampling(self, given: SamplingOptions) -> None:
        changed = [
            flag(name) for name in _SAMPLING if getattr(given, name) != getattr(self.sampling, name)
        ]
        require(
            not changed,
            f"{self.path} was made with another {some_of(changed)}, and a replay cannot change "
            "the text; leave that out, or run `eagle eval`",
        )

    def _checked(self, answer: Answer) -> Question:
        script, options = answer.script_in({}), answer.options
        turns = [turn for choice in answer.choices for turn in choice.per_turn or ()]
        require(
            answer.run and script and all(each.per_turn is not None for each in answer.choices),
            f"{self.path} holds no token ids, so it cannot be replayed; answer its questions "
            "with `eagle eval --drafter none`",
        )
        samples = any((turn.sampling or options).get("temperature") for turn in turns)
        require(
            not answer.is_lossy and not (answer.tree and samples and options["accept"] != "exact"),
            f"{self.path} was made with --accept {options.get('accept')}, under which the text "
            "depends on the draft; replay a baseline, or a run with --accept exact",
        )
        assert script is not None
        stored = {"messages": script.messages, "chat_template_kwargs": script.variables}
        question = Question.model_validate(stored)
        known = {"question_id": answer.question_id, "category": answer.category}
        return question.model_copy(update=known)
