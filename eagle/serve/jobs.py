"""A request inside the server, and what the decoding thread tells its handler."""

import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from eagle.core.records import Generation, Request, Round
from eagle.engine.engine import Engine
from eagle.targets.text import ShownRound, TextStream

_FINISH_REASONS = {"eos": "stop", "stop_string": "stop", "abort": "abort"}


class Delta(NamedTuple):
    """The next part of one answer."""

    choice: int
    text: str
    finish_reason: str | None
    rounds: list[ShownRound]  # It is empty unless the request is traced.


@dataclass(eq=False)
class Choice:
    """One answer of a request. Its times are readings of `time.perf_counter`."""

    job: "Job"
    index: int
    request: Request
    stream: TextStream
    engine: Engine | None = None
    generation: Generation | None = None
    is_suspect: bool = False  # It was in a batch that broke down, so it now runs alone.
    chunk_seconds: float = 0.0  # The time that reading its prompt in chunks took.
    first_token_at: float | None = None
    last_token_at: float = 0.0
    failure: str | None = None
    is_over: bool = False

    @property
    def tokens(self) -> list[int]:
        return self.generation.tokens if self.generation else []

    @property
    def finish_reason(self) -> str | None:
        reason = self.generation.stop_reason if self.generation else "abort"
        return _FINISH_REASONS.get(reason or "abort", "length") if self.is_over else None

    @property
    def ttft(self) -> float | None:
        """The time to the first token, which includes the wait in the queue."""
        return self.first_token_at and self.first_token_at - self.job.arrived_at

    @property
    def tpot(self) -> float | None:
        """The mean time of each token after the first."""
        if self.first_token_at is None or len(self.tokens) < 2:
            return None
        return (self.last_token_at - self.first_token_at) / (len(self.tokens) - 1)


@dataclass(eq=False)
class Job:
    asked: list[str]  # The text of each prompt. Each prompt has an equal run of the choices.
    speculates: bool
    prompt_tokens: int
    # The decoding thread calls it with each delta, and with None once the job has been logged.
    send: Callable[[Delta | None], object]
    arrived_at: float = field(default_factory=time.perf_counter)
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    choices: list[Choice] = field(default_factory=list)

    @property
    def rounds(self) -> list[Round]:
        return [r for each in self.choices if each.generation for r in each.generation.rounds]

    @property
    def completion_tokens(self) -> int:
        return sum(len(choice.tokens) for choice in self.choices)

    @property
    def failure(self) -> str | None:
        return next((choice.failure for choice in self.choices if choice.failure), None)
