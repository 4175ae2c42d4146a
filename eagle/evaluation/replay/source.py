"""The answer file that is replayed: the options that it records, and whether it can be replayed."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

from eagle.conversations.script import Script
from eagle.errors import require, some_of
from eagle.evaluation.answers.reader import AnswerReader
from eagle.evaluation.answers.schema import AnswerLine
from eagle.evaluation.questions.reader import Question
from eagle.evaluation.replay.options import DrafterOptions, for_a_servers_text
from eagle.migrations import with_cache_flag
from eagle.options import (
    DraftOptions,
    SamplingOptions,
    SamplingParams,
    TargetOptions,
    drafter_names,
    flag,
)
from eagle.registry import REGISTRY
from eagle.utils.option_files import make_options
from eagle.utils.progress import stage

_TARGET_OPTIONS = (
    "base_model_path",
    "dtype",
    "quantize",
    "cache_dtype",
    "task",
    "language",
    "processor_kwargs",
)
_SAMPLING_OPTIONS = [*(field.name for field in fields(SamplingParams)), "generation_config"]


class _LineIdentity(NamedTuple):
    answer_id: object
    token_hash: int


class Source:
    """An answer file that is to be replayed. Iterating over it gives each question and its line.

    The constructor reads and checks the whole file, but keeps only its questions. With `only`, the
    source consists of just the answers to the questions with those ids.
    """

    def __init__(self, path: Path, only: Collection[str] | None = None) -> None:
        """Read the file at `path`. With `only`, keep just the questions that have those ids."""
        self.path = path
        self.questions: list[Question] = []
        self._only_ids = only
        self._identities: dict[str, _LineIdentity] = {}
        self._failed_turns = 0

        reader = AnswerReader(path)
        with stage(f"reading {path}"):
            for answer in reader.answers():
                require(
                    answer.step is None,
                    f"{path} holds the rollouts of an RL run, which no one set of weights wrote, "
                    "so it cannot be replayed; save the policy, and run `eagle eval` on it",
                )
                self._add_line(answer)

        self.options = with_cache_flag(reader.first.options)
        self.bench_name = reader.first.bench_name
        self.is_served = reader.first.is_served
        self.sampling = self.sampling_with({})
        self.server_record: dict[str, str] = {
            key: self.options[key]
            for key in ("server_model", "server_dtype")
            if key in self.options
        }
        """If a server wrote the text, this holds the options that describe that server."""
        self.dtype: str | None = self.options.get("server_dtype", self.options.get("dtype"))
        """The floating-point type in which the text was decoded."""
        self.server_sketch = reader.first.replay.server_sketch if reader.first.replay else None

        # `planned` is the number of answers that the file should have. `truncation` is a warning if
        # the file has fewer, and otherwise None.
        if only is None:
            has_half_written_last_line = bool(reader.torn)
            num_lines = reader.count + 1 if has_half_written_last_line else reader.count
            self.planned = max(reader.planned, num_lines)
            self.truncation = reader.truncation
        else:
            self.planned = len(only)
            self.truncation = reader.truncation if len(self.questions) < len(only) else None

    def __iter__(self) -> Iterator[tuple[Question, AnswerLine]]:
        return zip(self.questions, AnswerReader(self.path, self._only_ids), strict=False)

    @property
    def notes(self) -> list[str]:
        """Warnings about missing answers and failed turns, to show beside any results."""
        notes = [self.truncation] if self.truncation else []
        if self._failed_turns:
            notes.append(f"turns that failed are left out: {self._failed_turns} in {self.path}")
        return notes

    @property
    def target(self) -> TargetOptions:
        """The options of the target that wrote the file."""
        stored = {name: self.options[name] for name in _TARGET_OPTIONS if name in self.options}
        return make_options(TargetOptions, stored, source=self.path)

    @property
    def drafter(self) -> DrafterOptions:
        """The options of the file's drafter, or the defaults if that drafter cannot be used.

        A drafter that learns cannot be replayed. A plug-in is not used either, because reading a
        file must never make code run that the user has not named.
        """
        options = self.options
        names = drafter_names(str(options.get("drafter")))
        are_built_in = all(name in REGISTRY["drafter"] for name in names)
        if options.get("learns") or not are_built_in:
            return DrafterOptions()
        stored = {
            "drafter": options.get("drafter"),
            "ea_model_path": options.get("ea_model_path"),
            "drafter_path": options.get("drafter_path"),
            "taps": options.get("taps") or (),
            "head_config": options.get("head_changes"),
            "quantize_drafter": options.get("quantize_drafter") or "auto",
        }
        return make_options(DrafterOptions, stored, source=self.path)

    def sampling_with(self, overrides: Mapping[str, Any]) -> SamplingOptions:
        """Return the file's sampling and stops, with `overrides` replacing stored values."""
        stored = {**self.options, **overrides}
        values = {name: stored[name] for name in _SAMPLING_OPTIONS if name in stored}
        return make_options(SamplingOptions, values, source=self.path)

    def draft_options(self, draft: DraftOptions) -> DraftOptions:
        """Return `draft`, changed if necessary to suit the way in which the text was sampled."""
        return for_a_servers_text(draft, self.sampling) if self.server_record else draft

    def check_sampling(self, requested: SamplingOptions) -> None:
        """Refuse sampling options that differ from the file's. They would change the text."""
        changed = [
            flag(name)
            for name in _SAMPLING_OPTIONS
            if getattr(requested, name) != getattr(self.sampling, name)
        ]
        require(
            not changed,
            f"{self.path} was made with another {some_of(changed)}, and a replay cannot change "
            "the text; leave that out, or run `eagle eval`",
        )

    def check_output(self, path: Path, path_option: str) -> None:
        """Refuse an output file that already holds replays of answers from another source."""
        if not path.exists():
            return
        for answer in AnswerReader(path):
            if answer.replay is None:
                continue
            original = self._identities.get(str(answer.question_id))
            replays_this_source = (
                original is not None
                and original.token_hash == _hash_of_tokens(answer)
                and answer.replay.answer_id in (None, original.answer_id)
            )
            require(
                replays_this_source,
                f"{path} is a replay of other answers ({answer.replay.source}) than those in "
                f"{self.path}; choose another {path_option}, or move that one away",
            )

    def _add_line(self, answer: AnswerLine) -> None:
        question_id = str(answer.question_id)
        self._identities[question_id] = _LineIdentity(answer.answer_id, _hash_of_tokens(answer))
        if self._only_ids is None or question_id in self._only_ids:
            self._require_replayable(answer)
            self.questions.append(_question_of(answer))
            self._failed_turns += sum(choice.failed_turns for choice in answer.choices)

    def _require_replayable(self, answer: AnswerLine) -> None:
        has_token_ids = all(choice.per_turn is not None for choice in answer.choices)
        # A line from another program lacks the run's options, the question or the token ids.
        require(
            answer.run and _stored_question(answer) and has_token_ids,
            f"{self.path} holds no token ids, so it cannot be replayed; answer its questions "
            "with `eagle eval --drafter none`",
        )

        options = answer.options
        is_sampled = any(
            (turn.sampling or options).get("temperature") for turn in answer.logged_turns()
        )
        drafts_changed_the_draws = answer.tree and is_sampled and options["accept"] != "exact"
        require(
            not answer.is_lossy and not drafts_changed_the_draws,
            f"{self.path} was made with --accept {options.get('accept')}, under which the text "
            "depends on the draft; replay a baseline, or a run with --accept exact",
        )


def _stored_question(answer: AnswerLine) -> Script | None:
    """Return the messages and template variables of a line's question, if the line holds them."""
    return answer.script_in({})  # No question set is given in which to look up a missing question.


def _question_of(answer: AnswerLine) -> Question:
    """Return the question that a line of this project's answer files holds."""
    script = _stored_question(answer)
    assert script is not None
    question = Question.model_validate(
        {"messages": script.messages, "chat_template_kwargs": script.variables}
    )
    return question.model_copy(
        update={
            "question_id": answer.question_id,
            "reference": answer.reference,
            # A server logs the requests that it decoded without drafting under a special category.
            # A replay drafts for every request, so it drops that category.
            "category": None if answer.is_plain_request else answer.category,
        }
    )


def _hash_of_tokens(answer: AnswerLine) -> int:
    """Hash the token ids of a line's answers, and of its prompts if it holds them."""
    turns = [
        (tuple(turn.prompt_ids or ()), tuple(turn.token_ids)) for turn in answer.logged_turns()
    ]
    return hash(tuple(turns))
