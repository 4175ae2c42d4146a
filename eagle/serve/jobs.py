"""A request inside the server, and what the decoding thread tells its handler."""

import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from eagle.core.records import Generation, Request, Round
from eagle.models.answer_reading import ScoredToken, ShownRound, TextStream
from eagle.serve.bodies import Body, Prompt
from eagle.serve.errors import ApiError

_FINISH_REASONS = {"eos": "stop", "stop_string": "stop", "abort": "abort"}


class Delta(NamedTuple):
    """The next part of one answer."""

    choice: int
    text: str
    finish_reason: str | None
    rounds: list[ShownRound]  # It is empty unless the request is traced.
    scored: list[ScoredToken]  # It is empty unless the request asks for log-probabilities.
    token_ids: list[int]
    end_token: str = ""  # The text of the token that ended the answer, in its last delta.
    stop_string: str | None = None  # The one that ended the answer, in its last delta.


@dataclass(eq=False)
class ServedAnswer:
    """One answer of a request. Its times are readings of `time.perf_counter`."""

    job: "Job"
    index: int
    prompt: Prompt
    request: Request
    stream: TextStream
    generation: Generation | None = None
    sent_tokens: int = 0
    arrivals: list[float] = field(default_factory=list)  # The end of each step that gave it tokens.
    is_over: bool = False

    def delta(self) -> Delta:
        """Return what has not been sent yet."""
        generation, stream = self.generation, self.stream
        if generation is None:
            return Delta(self.index, "", self.finish_reason, [], [], [])
        rounds = stream.new_rounds(generation) if self.request.trace else []
        text = "".join(piece for each in rounds for piece, _ in each.pieces)
        text += stream.new_text(generation)
        scored = stream.scored_tokens(generation, self.sent_tokens)
        tokens, self.sent_tokens = generation.tokens[self.sent_tokens :], len(generation.tokens)
        delta = Delta(self.index, text, self.finish_reason, rounds, scored, tokens)
        if whole := generation.detokenized:
            return delta._replace(end_token=whole.end_token, stop_string=whole.stop_string)
        return delta

    @property
    def failure(self) -> str | None:
        if self.generation is None or self.generation.failure is None:
            return None
        if self.generation.request_is_at_fault:
            return self.generation.failure
        return f"decoding broke down ({self.generation.failure})"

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
        return self.arrivals[0] - self.job.arrived_at if self.arrivals else None

    @property
    def tpot(self) -> float | None:
        """The mean time of each token after the first."""
        if not self.arrivals or len(self.tokens) < 2:
            return None
        return (self.arrivals[-1] - self.arrivals[0]) / (len(self.tokens) - 1)


@dataclass(eq=False)
class Job:
    body: Body
    prompts: list[Prompt]  # Each has an equal run of the choices.
    # The decoding thread calls it with each delta, and with None once the job has been logged.
    send: Callable[[Delta | None], object]
    arrived_at: float = field(default_factory=time.perf_counter)
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    choices: list[ServedAnswer] = field(default_factory=list)

    @property
    def rounds(self) -> list[Round]:
        return [r for each in self.choices if each.generation for r in each.generation.rounds]

    @property
    def prompt_tokens(self) -> int:
        return sum(len(each.ids) for each in self.prompts)

    @property
    def cached_tokens(self) -> int:
        """A prompt counts once, so the work that its own answers share is left out."""
        firsts = self.choices[:: len(self.choices) // len(self.prompts)]
        return sum(each.generation.reused_tokens for each in firsts if each.generation)

    @property
    def completion_tokens(self) -> int:
        return sum(len(choice.tokens) for choice in self.choices)

    @property
    def failure(self) -> str | None:
        return next((choice.failure for choice in self.choices if choice.failure), None)

    @property
    def error(self) -> ApiError:
        """The reply to a job that has a `failure`."""
        answers = (choice.generation for choice in self.choices if choice.generation)
        status = 400 if any(answer.request_is_at_fault for answer in answers) else 500
        return ApiError(status, self.failure or "")
