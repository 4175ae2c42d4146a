"""The schema of a line in an answer file, from this project, upstream EAGLE or Spec-Bench."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    AliasChoices,
    AliasPath,
    BaseModel,
    Field,
    field_validator,
    model_validator,
)

from eagle import migrations
from eagle.conversations.script import Script
from eagle.core.records import Ending
from eagle.evaluation.questions.ids import Category, QuestionId, Reference
from eagle.evaluation.questions.reader import Question
from eagle.options import MAX_LEVELS

FORMAT_VERSION = 1
PLAIN_REQUEST = "plain"  # The category of a served request that asked for no speculation.
MAX_ACCEPT_LENGTH = 4096  # Other engines' lookup drafters draft far deeper than ours.

_Count = Annotated[int, Field(ge=0, lt=2**40)]
_Length = Annotated[int, Field(ge=0, le=MAX_ACCEPT_LENGTH)]
_Seconds = Annotated[float, Field(ge=0, lt=1e9)]
_Steps = Annotated[float, Field(gt=-1e9, lt=1e9)]
_Figure = Annotated[float, Field(ge=0, allow_inf_nan=False)]


def _check_lengths(model: BaseModel, names: str, count: int, unit: str) -> None:
    for name in names.split():
        values = getattr(model, name)
        if values is not None and len(values) != count:
            raise ValueError(f"{name} has {len(values)} entries for {count} {unit}")


class _LevelCounts(BaseModel):
    alpha: list[_Count] = Field([], max_length=MAX_ACCEPT_LENGTH)
    alpha_num: list[_Count] = []

    @model_validator(mode="after")
    def _counts_agree(self) -> Self:
        _check_lengths(self, "alpha_num", len(self.alpha), "levels")
        return self


class Rounds(BaseModel):
    accepted: list[_Length]
    offered: list[_Length]
    nodes: list[_Count]
    draft_time: list[_Seconds] | None = None  # A replay has no times.
    verify_time: list[_Seconds] | None = None
    round_time: list[_Seconds] | None = None
    passed: list[_Count] | None = None
    ended_by: list[Ending] | None = None
    levels: list[_Length] | None = None  # It is recorded if the depth varies from round to round.
    threshold: list[_Figure] | None = None
    sources: list[list[str]] | None = None
    experts: list[_Figure] | None = None
    version: list[_Count] | None = None


class Trace(BaseModel):
    tokens: list[_Count] = Field(min_length=1)
    texts: list[str]
    parents: list[_Count]
    probabilities: list[_Figure] | None = None
    # Each probability is given the node's parent. Without this mark, it is that of the whole path.
    conditional: bool = False
    path: list[_Count] = Field(min_length=1)
    next_text: str | None = None  # The target's token after the path, written as `texts` are.

    @model_validator(mode="after")
    def _is_a_tree(self) -> Self:
        _check_lengths(self, "texts parents probabilities", len(self.tokens), "nodes")
        depths = [0]
        for parent in self.parents[1:]:
            if parent >= len(depths) or depths[parent] == MAX_LEVELS:
                raise ValueError(f"parents must precede their children, {MAX_LEVELS} deep at most")
            depths.append(depths[parent] + 1)
        if max(self.path) >= len(self.tokens):
            raise ValueError("path leaves the tree")
        return self


class Turn(_LevelCounts):
    prompt_tokens: _Count | None = None
    reused_tokens: _Count | None = None
    token_ids: list[_Count]
    token_texts: list[str] | None = None
    # The content lies between these two places in the turn's text, without its outer whitespace.
    content_span: tuple[_Count, _Count] | None = None
    stop_reason: str | None = None
    prefill_time: _Seconds | None = None
    encoder_time: _Seconds | None = None  # It is a part of the prefill's time.
    log_probability: Annotated[float, Field(gt=-1e30, lt=1)] | None = None
    accept_lengths: list[_Length]
    rounds: Rounds
    trees: list[Trace] | None = None
    learning_time: _Seconds | None = None  # It follows the answer, and is in no other time.
    # Only a served request has these five.
    owner: str | None = None
    prompt_ids: list[_Count] | None = None
    sampling: dict[str, Any] | None = None
    ttft: _Seconds | None = None
    tpot: _Seconds | None = None

    @property
    def seconds(self) -> float | None:
        times = self.rounds.round_time
        return None if times is None else (self.prefill_time or 0.0) + sum(times)

    @field_validator("sampling")
    @classmethod
    def _has_a_temperature(cls, sampling: dict[str, Any] | None) -> dict[str, Any] | None:
        if sampling and not isinstance(sampling.get("temperature", 0), int | float):
            raise ValueError("temperature must be a number")
        return sampling

    @model_validator(mode="after")
    def _rounds_agree(self) -> Self:
        if len(self.token_ids) != 1 + sum(self.accept_lengths):
            raise ValueError("token_ids and accept_lengths disagree")
        count = len(self.accept_lengths)
        _check_lengths(self.rounds, " ".join(Rounds.model_fields), count, "rounds")
        _check_lengths(self, "trees", count, "rounds")
        _check_lengths(self, "token_texts", len(self.token_ids), "tokens")
        return self


class Choice(_LevelCounts):
    turns: list[str]
    new_tokens: list[_Count]
    wall_time: list[_Seconds] | None = None
    idxs: list[Annotated[int, Field(ge=-1, lt=2**40)]] | None = None
    decoding_steps: list[_Count] | None = None
    accept_lengths: list[_Length] | None = None
    per_turn: list[Turn] | None = None
    failed: str | None = Field(None, validation_alias=AliasChoices("failed", "cut_short"))

    @model_validator(mode="before")
    @classmethod
    def _without_failed_times(cls, fields: Any) -> Any:
        """Spec-Bench writes NaN as the time of a failed turn. No statistic uses that time."""
        with suppress(TypeError, LookupError, ValueError):  # The fields report their own faults.
            if "per_turn" not in fields:
                pairs = zip(fields["turns"], fields["wall_time"], strict=True)
                return fields | {"wall_time": [0 if text == "ERROR" else s for text, s in pairs]}
        return fields

    @model_validator(mode="after")
    def _turns_agree(self) -> Self:
        names = "new_tokens wall_time idxs decoding_steps per_turn"
        _check_lengths(self, names, len(self.turns), "turns")
        if self.per_turn and self.new_tokens != [len(turn.token_ids) for turn in self.per_turn]:
            raise ValueError("new_tokens and token_ids disagree")
        return self

    def answered(self) -> list[int]:
        """Return the turns that did not fail. Other projects mark a failed turn with ERROR."""
        ours = self.per_turn is not None
        return [number for number, text in enumerate(self.turns) if ours or text != "ERROR"]

    def seconds(self, turn: int) -> float | None:
        return None if self.wall_time is None else self.wall_time[turn]

    def untimed(self) -> list[str]:
        """Return the names of the times that a live run must have, but that are missing."""
        times: list[tuple[str, object]] = [("wall_time", self.wall_time)]
        for turn in self.per_turn or ():
            times += [("prefill_time", turn.prefill_time), ("draft_time", turn.rounds.draft_time)]
            times += [("verify_time", turn.rounds.verify_time)]
        return [name for name, value in times if value is None]

    @property
    def failed_turns(self) -> int:
        return len(self.turns) - len(self.answered()) + (self.failed is not None)


class Published(BaseModel, extra="forbid"):
    """The figures that a paper reports for a preset's settings."""

    source: str
    tau: _Figure | None = None
    n_alpha: list[_Figure] = []
    speedup: _Figure | None = None
    overridden: list[str] = []  # The preset's options that this run changed.


class TreeSizes(BaseModel):
    kind: str | None = None
    levels: _Length
    width: _Count | None = None
    min_to_expand: float = 0.0

    @property
    def sized_by_cost(self) -> bool:
        """Format 1 records this only in the name of the tree."""
        return self.kind == "auto"


class RoundCosts(BaseModel):
    """A method's costs in plain steps, on the machine that replayed it (docs/how-to/replay.md)."""

    verifying: list[_Steps] = Field(min_length=1)  # For each number of drafted nodes.
    per_level: _Steps  # The rest of a round, for each level and for the root.
    prefill: _Steps  # For each token of a prompt.
    plain_prefill: _Steps


class Replay(BaseModel):
    source: str
    answer_id: Any = None  # The line of the source that this line replays.
    source_dtype: str | None = None
    approximate: bool = False  # A drafter read logits, and missed those of the rejected nodes.
    costs: RoundCosts | None = None


class RunRecord(BaseModel):
    options: Annotated[dict[str, Any], AfterValidator(migrations.answer_options)]
    hardware: dict[str, Any] = {}
    bench_name: str | None = None
    base_file: str | None = None  # The baseline that ran beside it, relative to this file.
    launch_id: str | None = None
    planned: _Count | None = None
    published: Published | None = None
    replay: Replay | None = None
    swept: dict[str, Any] | None = None  # The options that a sweep gave this run.
    tree: TreeSizes | None = Field(None, validation_alias=AliasPath("options", "tree"))


class AnswerLine(BaseModel):
    format_version: int | None = None  # It is None in another program's file.
    question_id: QuestionId = None
    category: Category = None
    answer_id: Any = None
    model_id: str | None = None
    unlogged: _Count = 0  # The requests that a server could not log since its previous line.
    questions: list[str] | None = None
    script: Script | None = None  # It is stored if the question has more than the user's texts.
    reference: Reference = None
    run: RunRecord | None = None
    choices: list[Choice] = Field(min_length=1)

    @field_validator("format_version")
    @classmethod
    def _is_known(cls, version: int | None) -> int | None:
        if version not in (None, FORMAT_VERSION):
            raise ValueError(f"this version cannot read format {version}; upgrade eagle-tree")
        return version

    @field_validator("script")
    @classmethod
    def _is_a_question(cls, script: Script | None) -> Script | None:
        return script and Script(Question.model_validate(vars(script)).messages, script.variables)

    @model_validator(mode="after")
    def _is_timed(self) -> Self:
        for number, choice in enumerate([] if self.replay else self.choices):
            for name in choice.untimed():
                raise ValueError(f"choices.{number}.{name}: Field required")
        return self

    @property
    def replay(self) -> Replay | None:
        return self.run.replay if self.run else None

    def script_in(self, known: Mapping[str, Question]) -> Script | None:
        """Return what was asked. If the line does not hold it, it comes from `known`."""
        if self.script or self.questions:
            return self.script or Script.of(self.questions or [])
        question = known.get(str(self.question_id))
        return question.script if question else None

    def references(self, known: Mapping[str, Question]) -> list[Any]:
        """Return each turn's reference. One that `known` holds replaces the line's own."""
        question = known.get(str(self.question_id))
        given = (
            self.reference if question is None or question.reference is None else question.reference
        )
        turns = len(self.asked(known) or self.choices[0].turns)
        # For a single turn, a list of several texts holds alternatives.
        if isinstance(given, list) and (turns > 1 or len(given) == 1):
            return [*given, *[None] * turns][:turns]
        return [*[None] * (turns - 1), given]

    def asked(self, known: Mapping[str, Question]) -> list[str] | None:
        script = self.script_in(known)
        return script.turns if script else None

    @property
    def options(self) -> dict[str, Any]:
        return self.run.options if self.run else {}

    @property
    def bench_name(self) -> str | None:
        return self.run.bench_name if self.run else None

    @property
    def is_lossy(self) -> bool:
        return self.options.get("lossy") is True

    @property
    def learns(self) -> bool:
        return self.options.get("learns") is True

    @property
    def is_served(self) -> bool:
        """Whether the line holds a client's prompt, from a server's log or from a replay of one."""
        turns = (turn for choice in self.choices for turn in choice.per_turn or ())
        return bool(self.options.get("served")) or any(turn.prompt_ids for turn in turns)

    @property
    def is_plain_request(self) -> bool:
        """Whether a server that drafts was asked to decode this request plainly."""
        return bool(self.options.get("served") and self.tree) and self.category == PLAIN_REQUEST

    @property
    def tree(self) -> TreeSizes | None:
        return self.run.tree if self.run else None

    @property
    def levels(self) -> int:
        return self.tree.levels if self.tree else 0
