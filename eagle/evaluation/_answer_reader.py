"""Read answer files: ours, upstream EAGLE's and Spec-Bench's (format: docs/formats.md)."""

from dataclasses import replace
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, StrictInt, field_validator, model_validator

from eagle._json import read_records
from eagle.evaluation._metrics import Tally
from eagle.evaluation._questions import check_unique

FORMAT_VERSION = 1

_Count = Annotated[int, Field(ge=0, lt=2**40)]
_Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class _LevelCounts(BaseModel):
    alpha: list[_Count] = []
    alpha_num: list[_Count] = []

    @model_validator(mode="after")
    def _counts_agree(self) -> Self:
        if len(self.alpha) != len(self.alpha_num):
            raise ValueError("alpha and alpha_num differ in length")
        return self


class _Rounds(BaseModel):
    draft_time: list[_Seconds]
    verify_time: list[_Seconds]


class Turn(_LevelCounts):
    token_ids: list[int]
    prefill_time: _Seconds
    accept_lengths: list[_Count]
    rounds: _Rounds


class Choice(_LevelCounts):
    turns: list[str]
    new_tokens: list[_Count]
    wall_time: list[_Seconds]
    idxs: list[Annotated[int, Field(ge=-1, lt=2**40)]] | None = None
    decoding_steps: list[_Count] | None = None
    accept_lengths: list[_Count] | None = None
    per_turn: list[Turn] | None = None
    cut_short: str | None = None

    @model_validator(mode="after")
    def _turns_agree(self) -> Self:
        for name in ("new_tokens", "wall_time", "idxs", "decoding_steps", "per_turn"):
            values = getattr(self, name)
            if values is not None and len(values) != len(self.turns):
                raise ValueError(f"{name} has {len(values)} entries for {len(self.turns)} turns")
        for tokens, turn in zip(self.new_tokens, self.per_turn or [], strict=False):
            if not tokens == len(turn.token_ids) == 1 + sum(turn.accept_lengths):
                raise ValueError("new_tokens, token_ids and accept_lengths of a turn disagree")
        return self

    def tallies(self) -> list[Tally]:
        """One per turn."""
        if self.per_turn is None:
            return self._foreign_tallies()
        return [
            Tally(
                new_tokens=len(turn.token_ids),
                wall_time=seconds,
                rounds=len(turn.accept_lengths),
                round_tokens=sum(turn.accept_lengths),
                alpha=turn.alpha,
                alpha_num=turn.alpha_num,
                prefill_time=turn.prefill_time,
            )
            for turn, seconds in zip(self.per_turn, self.wall_time, strict=True)
        ]

    def _foreign_tallies(self) -> list[Tally]:
        # Upstream's idxs is rounds - 1, and its old baselines count no tokens: one to a round.
        rounds = self.decoding_steps or [index + 1 for index in self.idxs or []]
        rounds = rounds or [0] * len(self.turns)
        tokens = [count or steps for count, steps in zip(self.new_tokens, rounds, strict=True)]
        emitted = [count if steps else 0 for count, steps in zip(tokens, rounds, strict=True)]
        if self.accept_lengths and len(self.accept_lengths) == sum(rounds):
            bounds = pairwise(accumulate(rounds, initial=0))
            emitted = [sum(self.accept_lengths[start:end]) for start, end in bounds]
        tallies = list(map(Tally, tokens, self.wall_time, rounds, emitted))
        if tallies:  # upstream's counts cover the last turn only
            tallies[-1] = replace(tallies[-1], alpha=self.alpha, alpha_num=self.alpha_num)
        return tallies


class _Run(BaseModel):
    options: dict[str, Any]


class Answer(BaseModel):
    format_version: int | None = None  # None in a foreign file
    question_id: StrictInt | str
    model_id: str | None = None
    questions: list[str] | None = None
    run: _Run | None = None
    choices: list[Choice] = Field(min_length=1)

    @field_validator("format_version")
    @classmethod
    def _is_known(cls, version: int | None) -> int | None:
        if version not in (None, FORMAT_VERSION):
            raise ValueError(f"this version cannot read format {version}; upgrade eagle-tree")
        return version

    @property
    def options(self) -> dict[str, Any]:
        return self.run.options if self.run else {}


def read_answers(path: Path) -> list[Answer]:
    answers = read_records(path, Answer)
    check_unique((answer.question_id for answer in answers), path)
    return answers
