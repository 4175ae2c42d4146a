"""The schema of a line in an answer file, from this project, upstream EAGLE or Spec-Bench.

    AnswerLine              one question
      run: RunRecord        the options and the hardware
      choices: Choice       one answer to the whole conversation
        per_turn: Turn      one turn of that answer
          rounds: Rounds    the counts and times of each round
          trees: Trace      each round's tree, with --trace-trees

The other two programs write only `AnswerLine` and `Choice`, without `run` and `per_turn`. Numbers
have bounds, so that a damaged file is refused when it is read and does not break a statistic.
"""

from collections.abc import Iterable, Iterator, Mapping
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
from eagle.conversations.image_parts import sources_in
from eagle.conversations.script import Script
from eagle.core.records import Ending
from eagle.evaluation.questions.ids import Category, QuestionId, Reference
from eagle.evaluation.questions.reader import Question
from eagle.options import MAX_LEVELS

FORMAT_VERSION = 1
PLAIN_REQUEST = "plain"  # A server gives this category to a request that asks for no speculation.
# An RL run gives its rollouts one of these two categories.
TRAINING_ROLLOUTS = "train"
EVALUATION_ROLLOUTS = "eval"
FAILED_TEXT = "ERROR"  # Upstream EAGLE and Spec-Bench write this text for a turn that failed.
# This is large because other engines' lookup drafters draft far deeper than ours.
MAX_ACCEPT_LENGTH = 4096

_Count = Annotated[int, Field(ge=0, lt=2**40)]
_Length = Annotated[int, Field(ge=0, le=MAX_ACCEPT_LENGTH)]
_Seconds = Annotated[float, Field(ge=0, lt=1e9)]
# This is a cost, as a multiple of the time of one plain decoding step. It is derived from noisy
# timings, so a negative value is allowed.
_CostInSteps = Annotated[float, Field(gt=-1e9, lt=1e9)]
_FiniteFloat = Annotated[float, Field(allow_inf_nan=False)]
_NonNegativeFloat = Annotated[float, Field(ge=0, allow_inf_nan=False)]


def _check_lengths(model: BaseModel, names: Iterable[str], count: int, unit: str) -> None:
    """Check that each named list has `count` entries, one for each `unit`, unless it is None."""
    for name in names:
        values = getattr(model, name)
        if values is not None and len(values) != count:
            raise ValueError(f"{name} has {len(values)} entries for {count} {unit}")


class _LevelCounts(BaseModel):
    """The counts behind the per-level acceptance rate (n-alpha), under upstream EAGLE's names."""

    alpha: list[_Count] = Field([], max_length=MAX_ACCEPT_LENGTH)
    """`alpha[n]` counts the rounds that accepted more than n drafted tokens."""
    alpha_num: list[_Count] = []
    """`alpha_num[n]` counts the rounds that tried a draft at level n + 1. Those are the rounds that
    accepted the first n levels and had a further draft to try."""

    @model_validator(mode="after")
    def _check_levels(self) -> Self:
        _check_lengths(self, ["alpha_num"], len(self.alpha), "levels")
        return self


class Rounds(BaseModel):
    """A turn's rounds as columns. Each field is a list with an entry for every round.

    `eagle.core.records.Round` defines the fields. The times are None in a replayed turn, which was
    worked out from a finished answer. `levels` is recorded only if the tree's depth varies from
    round to round.
    """

    accepted: list[_Length]
    offered: list[_Length]
    nodes: list[_Count]
    draft_time: list[_Seconds] | None = None
    verify_time: list[_Seconds] | None = None
    round_time: list[_Seconds] | None = None
    passed: list[_Count] | None = None
    ended_by: list[Ending] | None = None
    levels: list[_Length] | None = None
    threshold: list[_NonNegativeFloat] | None = None
    sources: list[list[str]] | None = None
    experts: list[_NonNegativeFloat] | None = None
    version: list[_Count] | None = None


class Trace(BaseModel):
    """One round's tree, as lists with an entry for each node. Node 0 is the root."""

    tokens: list[_Count] = Field(min_length=1)
    texts: list[str]
    parents: list[_Count]
    probabilities: list[_NonNegativeFloat] | None = None
    conditional: bool = False
    """Whether `probabilities` holds each node's probability given its parent. If not, it holds the
    probability of the whole path from the root to the node."""
    path: list[_Count] = Field(min_length=1)
    """The root, followed by the accepted nodes."""
    next_text: str | None = None
    """The text of the token that the target itself chose after the accepted path."""

    @model_validator(mode="after")
    def _check_tree(self) -> Self:
        _check_lengths(self, ["texts", "parents", "probabilities"], len(self.tokens), "nodes")
        depths = [0]
        for parent in self.parents[1:]:
            if parent >= len(depths) or depths[parent] == MAX_LEVELS:
                raise ValueError(f"parents must precede their children, {MAX_LEVELS} deep at most")
            depths.append(depths[parent] + 1)
        if max(self.path) >= len(self.tokens):
            raise ValueError("path leaves the tree")
        return self


class Turn(_LevelCounts):
    """The record of one turn's answer: its tokens, its rounds and its times in seconds."""

    prompt_tokens: _Count | None = None
    reused_tokens: _Count | None = None
    """How many of the prompt's tokens were found in the cache."""
    token_ids: list[_Count]
    token_texts: list[str] | None = None
    content_span: tuple[_Count, _Count] | None = None
    """The start and end of the answer proper, without the model's thinking. They are character
    offsets into the turn's text after `strip()`."""
    stop_reason: str | None = None
    prefill_time: _Seconds | None = None
    encoder_time: _Seconds | None = None
    """The part of `prefill_time` that the target's encoder took."""
    log_probability: Annotated[float, Field(gt=-1e30, lt=1)] | None = None
    """The target's log-probability of the whole answer."""
    accept_lengths: list[_Length]
    """The number of tokens that each round emitted."""
    rounds: Rounds
    trees: list[Trace] | None = None
    learning_time: _Seconds | None = None
    """The time that a drafter took to learn after this answer. No other time includes it."""

    # Only a server's log has the remaining fields.
    owner: str | None = None
    """An id of the client that sent the request. A drafter that learns from answers uses this id
    to keep different clients' texts apart."""
    prompt_ids: list[_Count] | None = None
    sampling: dict[str, Any] | None = None
    ttft: _Seconds | None = None
    """The time from the request's arrival to its first token."""
    tpot: _Seconds | None = None
    """The mean time per output token, after the first token."""

    @property
    def seconds(self) -> float | None:
        """The time of the prefill and the rounds together, or None if the turn was replayed."""
        if self.rounds.round_time is None:
            return None
        return (self.prefill_time or 0.0) + sum(self.rounds.round_time)

    @field_validator("sampling")
    @classmethod
    def _check_temperature(cls, sampling: dict[str, Any] | None) -> dict[str, Any] | None:
        if sampling and not isinstance(sampling.get("temperature", 0), int | float):
            raise ValueError("temperature must be a number")
        return sampling

    @model_validator(mode="after")
    def _check_rounds(self) -> Self:
        # The prefill emits the first token, and the rounds emit all the others.
        if len(self.token_ids) != 1 + sum(self.accept_lengths):
            raise ValueError("token_ids and accept_lengths disagree")
        num_rounds = len(self.accept_lengths)
        _check_lengths(self.rounds, Rounds.model_fields, num_rounds, "rounds")
        _check_lengths(self, ["trees"], num_rounds, "rounds")
        _check_lengths(self, ["token_texts"], len(self.token_ids), "tokens")
        return self


class Choice(_LevelCounts):
    """One answer to all the turns of a question. Most fields have an entry for each turn."""

    turns: list[str]
    """The text of the answer to each turn."""
    new_tokens: list[_Count]
    wall_time: list[_Seconds] | None = None
    idxs: list[Annotated[int, Field(ge=-1, lt=2**40)]] | None = None
    """Each turn's number of rounds minus 1, as upstream EAGLE records it."""
    decoding_steps: list[_Count] | None = None
    """Each turn's number of rounds, as Spec-Bench records it."""
    accept_lengths: list[_Length] | None = None
    """The tokens that each round emitted, in one list for all turns, as Spec-Bench records it."""
    per_turn: list[Turn] | None = None
    """The full record of each turn. Only this project writes it."""
    failed: str | None = Field(None, validation_alias=AliasChoices("failed", "cut_short"))
    """If a turn failed, the reason. The failed turn is not in `turns`, and would have come next."""

    @model_validator(mode="before")
    @classmethod
    def _zero_failed_times(cls, fields: Any) -> Any:
        """Replace the time of a failed turn, which Spec-Bench writes as NaN, with 0.

        No statistic uses that time. If the fields are malformed, they are left as they are, so that
        their own validation reports the fault.
        """
        with suppress(TypeError, LookupError, ValueError):
            if "per_turn" not in fields:
                turns = zip(fields["turns"], fields["wall_time"], strict=True)
                times = [0 if text == FAILED_TEXT else seconds for text, seconds in turns]
                return fields | {"wall_time": times}
        return fields

    @model_validator(mode="after")
    def _check_turns(self) -> Self:
        per_turn_fields = ["new_tokens", "wall_time", "idxs", "decoding_steps", "per_turn"]
        _check_lengths(self, per_turn_fields, len(self.turns), "turns")
        if self.per_turn and self.new_tokens != [len(turn.token_ids) for turn in self.per_turn]:
            raise ValueError("new_tokens and token_ids disagree")
        return self

    def answered(self) -> list[int]:
        """Return the indices of the turns that did not fail."""
        if self.per_turn is not None:  # This project never lists a turn that failed.
            return list(range(len(self.turns)))
        return [index for index, text in enumerate(self.turns) if text != FAILED_TEXT]

    def seconds(self, turn: int) -> float | None:
        """Return the wall time of a turn, or None if the turn was replayed."""
        return None if self.wall_time is None else self.wall_time[turn]

    def missing_time(self) -> str | None:
        """Return the name of the first timing field that this choice lacks, or None if it has all.

        Only a replayed choice may lack them.
        """
        if self.wall_time is None:
            return "wall_time"
        for turn in self.per_turn or ():
            if turn.prefill_time is None:
                return "prefill_time"
            if turn.rounds.draft_time is None:
                return "draft_time"
            if turn.rounds.verify_time is None:
                return "verify_time"
        return None

    @property
    def failed_turns(self) -> int:
        """The number of turns that failed."""
        # Other programs keep a failed turn in `turns`, with the text `FAILED_TEXT`.
        count = len(self.turns) - len(self.answered())
        # This project stops at a failed turn, omits it from `turns`, and puts the reason in
        # `failed`.
        if self.failed is not None:
            count += 1
        return count


class Published(BaseModel, extra="forbid"):
    """The figures that a paper reports for the experiment that a preset reproduces."""

    source: str
    tau: _NonNegativeFloat | None = None
    n_alpha: list[_NonNegativeFloat] = []
    speedup: _NonNegativeFloat | None = None
    overridden: list[str] = []
    """The flags in which this run differs from the preset."""


class TreeSizes(BaseModel):
    """The part of a run's recorded tree that the statistics need."""

    kind: str | None = None
    levels: _Length
    width: _Count | None = None
    min_to_expand: float = 0.0
    """The draft probability that a path must reach for a dynamic tree to give it children."""

    @property
    def sized_by_cost(self) -> bool:
        """Whether this is `--tree auto`, which chooses its size from measured times."""
        return self.kind == "auto"


class RoundCosts(BaseModel):
    """A method's costs, from which a replay predicts its speedup.

    They are measured on the machine that runs the replay. Their unit is one step of plain decoding.
    """

    verifying: list[_CostInSteps] = Field(min_length=1)
    """`verifying[n]` is the cost of verifying n drafted nodes."""
    per_level: _CostInSteps
    """The cost of a round apart from verifying, divided by (the tree's levels + 1)."""
    prefill: _CostInSteps
    """The cost of prefilling one token of a prompt with this method."""
    plain_prefill: _CostInSteps
    """The cost of prefilling one token of a prompt in plain decoding."""


class Replay(BaseModel):
    """The origin of a replayed line, whose rounds were worked out from a finished answer."""

    source: str
    """The answer file that was replayed, or a description of the server that wrote the text."""
    answer_id: Any = None
    """The `answer_id` of the original line in `source`."""
    source_dtype: str | None = None
    approximate: bool = False
    """Whether the accept lengths may differ from a live run's. That happens if a drafter reads the
    target's logits at rejected nodes, which a replay does not compute."""
    costs: RoundCosts | None = None
    server_sketch: list[list[_FiniteFloat]] | None = None
    """A few of the hidden states of the server that gave the features, which identify its model."""


class RunRecord(BaseModel):
    """What a run of this project records about itself on every line."""

    options: Annotated[dict[str, Any], AfterValidator(migrations.answer_options)]
    hardware: dict[str, Any] = {}
    bench_name: str | None = None
    base_file: str | None = None
    """The answer file of the baseline that was interleaved with this run. The path is relative to
    this file's folder."""
    launch_id: str | None = None
    """An id that all the answers of one invocation of a command share."""
    planned: _Count | None = None
    """The number of questions that the file will hold when the run is finished."""
    published: Published | None = None
    """A paper's figures, if this run reproduces one of the paper's experiments."""
    replay: Replay | None = None
    swept: dict[str, Any] | None = None
    """The options that a sweep gave to this run."""
    head_dir: str | None = None
    """The folder of the head that a sweep trained for this run, relative to this file's folder."""
    tree: TreeSizes | None = Field(None, validation_alias=AliasPath("options", "tree"))


class AnswerLine(BaseModel):
    """One line of an answer file: a question, and one or more answers to it."""

    format_version: int | None = None
    """The version of this format. Another program's file has none."""
    question_id: QuestionId = None
    category: Category = None
    answer_id: Any = None
    model_id: str | None = None
    step: _Count | None = None
    """For an RL run's rollouts, the number of optimizer steps that the policy had taken."""
    unlogged: _Count = 0
    """How many requests a server was unable to log since it wrote its previous line."""
    questions: list[str] | None = None
    """The user's text in each turn."""
    script: Script | None = None
    """The whole question. It is stored only if there is more to it than the user's texts."""
    reference: Reference = None
    run: RunRecord | None = None
    choices: list[Choice] = Field(min_length=1)

    @field_validator("format_version")
    @classmethod
    def _check_version(cls, version: int | None) -> int | None:
        if version not in (None, FORMAT_VERSION):
            raise ValueError(f"this version cannot read format {version}; upgrade eagle-tree")
        return version

    @field_validator("script")
    @classmethod
    def _check_script(cls, script: Script | None) -> Script | None:
        """Validate the stored question's messages in the same way as a question file's.

        A `Script` is a whole question: its messages, and the variables for its chat template.
        """
        if script is None:
            return None
        question = Question.model_validate(vars(script))
        # A report embeds the image at each path. Without a hash that must match, an answer file
        # from someone else could make the report embed any private image on this machine.
        if not all(source.recorded_digest for source in sources_in(question.messages)):
            raise ValueError("an image has no sha256")
        return Script(question.messages, script.variables)

    @model_validator(mode="after")
    def _check_times(self) -> Self:
        if self.replay:
            return self
        for index, choice in enumerate(self.choices):
            missing = choice.missing_time()
            if missing:
                raise ValueError(f"choices.{index}.{missing}: Field required")
        return self

    def logged_turns(self) -> Iterator[Turn]:
        """Yield the record of every turn of every choice. Another program's file has none."""
        for choice in self.choices:
            yield from choice.per_turn or ()

    def script_in(self, known_questions: Mapping[str, Question]) -> Script | None:
        """Return the question as it was asked, from the line or else from `known_questions`.

        `known_questions` holds a question set's questions by id. The result is None if neither the
        line nor that set has the question.
        """
        if self.script:
            return self.script
        if self.questions:
            return Script.of(self.questions)
        question = known_questions.get(str(self.question_id))
        return question.script if question else None

    def asked(self, known_questions: Mapping[str, Question]) -> list[str] | None:
        """Return the user's text in each turn, or None if the question is unknown.

        If the line omits its question, that is looked up by id in `known_questions`.
        """
        script = self.script_in(known_questions)
        return script.turns if script else None

    def references(self, known_questions: Mapping[str, Question]) -> list[Any]:
        """Return each turn's reference (its correct answer), with None for a turn that has none.

        `known_questions` holds a question set's questions by id. If the set has a reference for
        this question, the set's reference replaces the reference stored in this line.
        """
        reference = self.reference
        question = known_questions.get(str(self.question_id))
        if question is not None and question.reference is not None:
            reference = question.reference

        num_turns = len(self.asked(known_questions) or self.choices[0].turns)
        # A list normally has one reference for each turn. But if the question has a single turn, a
        # list of several entries holds alternative answers to it. A value that is not a list is the
        # reference of the last turn.
        is_per_turn = isinstance(reference, list) and (num_turns > 1 or len(reference) == 1)
        if is_per_turn:
            padded = reference + [None] * num_turns
            return padded[:num_turns]
        return [None] * (num_turns - 1) + [reference]

    @property
    def replay(self) -> Replay | None:
        return self.run.replay if self.run else None

    @property
    def options(self) -> dict[str, Any]:
        """The run's options. They are empty for another program's file."""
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
        if self.options.get("served"):
            return True
        # Only a server records a prompt's token ids. A replay copies them from the server's log.
        return any(turn.prompt_ids for turn in self.logged_turns())

    @property
    def is_plain_request(self) -> bool:
        """Whether a server that has a drafter was asked to decode this request without it."""
        return bool(self.options.get("served") and self.tree) and self.category == PLAIN_REQUEST

    @property
    def tree(self) -> TreeSizes | None:
        return self.run.tree if self.run else None

    @property
    def levels(self) -> int:
        """The maximum depth of the run's trees. It is 0 for plain decoding."""
        return self.tree.levels if self.tree else 0
