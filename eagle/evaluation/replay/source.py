"""The answer file that is replayed: its settings, and what rules a replay out."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from eagle.errors import require, some_of
from eagle.evaluation.answers.reader import AnswerReader
from eagle.evaluation.answers.schema import AnswerLine
from eagle.evaluation.questions.reader import Question
from eagle.evaluation.replay.options import DrafterOptions
from eagle.options import SamplingOptions, SamplingParams, TargetOptions, drafter_names, flag
from eagle.registry import REGISTRY
from eagle.utils.option_files import make_options

_TARGET = ("base_model_path", "dtype", "quantize", "task", "language")
_SAMPLING = [*(each.name for each in fields(SamplingParams)), "generation_config"]


class Source:
    """The constructor reads the whole file once, and keeps only its questions.

    With `only`, the source is just the answers to the questions that have these ids.
    """

    def __init__(self, path: Path, only: Collection[str] | None = None) -> None:
        self.path = path
        self._only = only
        self.questions: list[Question] = []
        self._lines: dict[str, tuple[object, int]] = {}  # Each line's id, and its tokens' hash.
        self._failed_turns = 0
        reader = AnswerReader(path)
        for answer in reader.answers():
            key = str(answer.question_id)
            self._lines[key] = answer.answer_id, _hash_of_tokens(answer)
            if only is None or key in only:
                self.questions.append(self._checked(answer))
                self._failed_turns += sum(choice.failed_turns for choice in answer.choices)
        self.is_served = reader.first.is_served
        if only is None:
            self.truncation = reader.truncation
            self.planned = max(reader.planned, reader.count + bool(reader.torn))
        else:
            self.truncation = reader.truncation if len(self.questions) < len(only) else None
            self.planned = len(only)
        self.options, self.bench_name = reader.first.options, reader.first.bench_name
        self.sampling = self.sampling_with({})

    def __iter__(self) -> Iterator[tuple[Question, AnswerLine]]:
        return zip(self.questions, AnswerReader(self.path, self._only), strict=False)

    @property
    def notes(self) -> list[str]:
        """Say what the file lacks, for the report of whatever is computed from it."""
        notes = [self.truncation] if self.truncation else []
        if self._failed_turns:
            notes.append(f"turns that failed are left out: {self._failed_turns} in {self.path}")
        return notes

    @property
    def target(self) -> TargetOptions:
        stored = {name: self.options[name] for name in _TARGET if name in self.options}
        return make_options(TargetOptions, stored, self.path)

    @property
    def drafter(self) -> DrafterOptions:
        """Return the file's own drafter. A file never makes a plug-in's code run."""
        options = self.options
        names = drafter_names(str(options.get("drafter")))
        if options.get("learns") or not all(name in REGISTRY["drafter"] for name in names):
            return DrafterOptions()
        stored = {name: options.get(name) for name in ("drafter", "ea_model_path", "drafter_path")}
        stored |= {"taps": options.get("taps") or (), "head_config": options.get("head_changes")}
        stored |= {"quantize_drafter": options.get("quantize_drafter") or "auto"}
        return make_options(DrafterOptions, stored, self.path)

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

    def check_output(self, path: Path, option: str) -> None:
        """Refuse a file that holds the replay of any answer that is not one of this file's."""
        for answer in AnswerReader(path) if path.exists() else ():
            line, tokens = self._lines.get(str(answer.question_id), (None, None))
            if replay := answer.replay:
                require(
                    tokens == _hash_of_tokens(answer) and replay.answer_id in (None, line),
                    f"{path} is a replay of other answers ({replay.source}) than those in "
                    f"{self.path}; choose another {option}, or move that one away",
                )

    def _checked(self, answer: AnswerLine) -> Question:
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
        category = None if answer.is_plain_request else answer.category  # A replay drafts for all.
        own = {"question_id": answer.question_id, "reference": answer.reference}
        return question.model_copy(update=own | {"category": category})


def _hash_of_tokens(answer: AnswerLine) -> int:
    turns = (turn for choice in answer.choices for turn in choice.per_turn or ())
    return hash(tuple((*(turn.prompt_ids or ()), -1, *turn.token_ids) for turn in turns))
