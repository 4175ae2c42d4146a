"""The server's records of a request in progress, and of the new text that is sent to its client.

One HTTP request is a `Job`. It may ask for several answers, which OpenAI calls choices.
"""

import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from eagle.core.records import Generation, Request, Round
from eagle.models.answer_reading import ScoredToken, ShownRound, TextStream
from eagle.serve.bodies import Body, Prompt
from eagle.serve.errors import ApiError


class Delta(NamedTuple):
    """The part of one answer that is new since its previous delta."""

    choice: int
    """The answer's index among the choices of its job."""
    text: str
    finish_reason: str | None
    """OpenAI's reason for the answer's end. Only the last delta has one."""
    rounds: list[ShownRound]
    """The new rounds, if the request asks for a trace."""
    scored: list[ScoredToken]
    """The new tokens with their log-probabilities, if the request asks for log-probabilities."""
    token_ids: list[int]
    end_token: str = ""
    """The text of the EOS token that ended the answer. Only the last delta can have it."""
    stop_string: str | None = None
    """The stop string that ended the answer. Only the last delta can have it."""


@dataclass(eq=False)
class ServedAnswer:
    """One of a job's answers, with a record of how much of it has been sent, and when."""

    job: "Job"
    index: int
    prompt: Prompt
    request: Request
    stream: TextStream
    generation: Generation | None = None
    """The engine's growing answer. It is None until the request has been submitted."""
    sent_tokens: int = 0
    arrivals: list[float] = field(default_factory=list)
    """The `time.perf_counter` at the end of each step that gave this answer new tokens."""
    is_over: bool = False

    def take_delta(self) -> Delta:
        """Return the part of the answer that has not been sent yet, and count it as sent."""
        generation = self.generation
        if generation is None:
            return Delta(self.index, "", self.finish_reason, rounds=[], scored=[], token_ids=[])

        # `self.stream` returns each character only once. So `new_text` gives only the text that
        # `new_rounds` has not already returned.
        rounds = self.stream.new_rounds(generation) if self.request.trace else []
        text = "".join(piece for new_round in rounds for piece, _ in new_round.pieces)
        text += self.stream.new_text(generation)
        scored = self.stream.scored_tokens(generation, self.sent_tokens)
        token_ids = generation.tokens[self.sent_tokens :]
        self.sent_tokens = len(generation.tokens)

        delta = Delta(self.index, text, self.finish_reason, rounds, scored, token_ids)
        answer_text = generation.detokenized
        if answer_text is None:
            return delta
        return delta._replace(end_token=answer_text.end_token, stop_string=answer_text.stop_string)

    @property
    def failure(self) -> str | None:
        """The message for the client if the engine could not decode this answer, or else None."""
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
        """The engine's reason for stopping, in OpenAI's terms. It is None until the answer ends."""
        if not self.is_over:
            return None
        stop_reason = self.generation.stop_reason if self.generation else None
        if stop_reason in (None, "abort"):
            return "abort"
        return "stop" if stop_reason in ("eos", "stop_string") else "length"

    @property
    def ttft(self) -> float | None:
        """The time to the first token in seconds, which includes the wait in the queue."""
        return self.arrivals[0] - self.job.arrived_at if self.arrivals else None

    @property
    def tpot(self) -> float | None:
        """The time per output token: the mean seconds that each token after the first took."""
        if not self.arrivals or len(self.tokens) < 2:
            return None
        return (self.arrivals[-1] - self.arrivals[0]) / (len(self.tokens) - 1)


@dataclass(eq=False)
class Job:
    """One HTTP request for a completion or a chat completion."""

    body: Body
    prompts: list[Prompt]
    send: Callable[[Delta | None], object]
    """The decoding thread calls this with each delta, and finally with None when the job has
    ended."""
    arrived_at: float = field(default_factory=time.perf_counter)
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    choices: list[ServedAnswer] = field(default_factory=list)
    """All the answers to the first prompt, then as many to the second prompt, and so on."""

    @property
    def choices_by_prompt(self) -> list[list[ServedAnswer]]:
        """The job's answers, in one list for each prompt."""
        per_prompt = len(self.choices) // len(self.prompts)
        starts = range(0, len(self.choices), per_prompt)
        return [self.choices[start : start + per_prompt] for start in starts]

    @property
    def rounds(self) -> list[Round]:
        """The rounds of all the job's answers."""
        return [record for generation in self._generations for record in generation.rounds]

    @property
    def prompt_tokens(self) -> int:
        return sum(len(prompt.ids) for prompt in self.prompts)

    @property
    def cached_tokens(self) -> int:
        """The number of prompt tokens that were found in the cache.

        Only each prompt's first answer counts, because the later ones reuse that answer's prefill.
        """
        first_choices = [choices[0] for choices in self.choices_by_prompt]
        return sum(choice.generation.reused_tokens for choice in first_choices if choice.generation)

    @property
    def completion_tokens(self) -> int:
        return sum(len(choice.tokens) for choice in self.choices)

    @property
    def failure(self) -> str | None:
        """The message of the first answer that failed, or None if none has."""
        return next((choice.failure for choice in self.choices if choice.failure), None)

    @property
    def error(self) -> ApiError:
        """The reply to a job that has a `failure`."""
        is_clients_fault = any(generation.request_is_at_fault for generation in self._generations)
        return ApiError(400 if is_clients_fault else 500, self.failure or "")

    @property
    def _generations(self) -> list[Generation]:
        return [choice.generation for choice in self.choices if choice.generation]
