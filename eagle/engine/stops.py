"""Decide where an answer ends. Tokens are appended one by one, so a stop is exact in mid-round."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from eagle.core.records import Generation, Request, StopReason
from eagle.errors import PromptTooLong, require
from eagle.options import SamplingParams, check_ids
from eagle.text.answer_text import AnswerText


@dataclass(frozen=True)
class Stops:
    """It holds the model's own limits. Each request's `SamplingParams` add to them."""

    context_length: int  # The most tokens in a prompt and its answer together.
    eos_token_ids: frozenset[int] = frozenset()
    text_of: Callable[[Generation], AnswerText] | None = None  # Stop strings need this.
    cache_tokens: int | None = None  # A request cannot outgrow a pool whose size the user gave.
    # It gives the tokens, other than EOS, with which the chat template ends a request's answer.
    turn_ends_of: Callable[[Request], frozenset[int]] | None = None

    def with_turn_ends(self, request: Request) -> Request:
        if self.turn_ends_of is None:
            return request
        return replace(request, turn_end_ids=self.turn_ends_of(request))

    def check_sampling(self, sampling: SamplingParams, vocab_size: int) -> None:
        check_ids(sampling.stop_token_ids, vocab_size)
        require(
            self.context_for(sampling) <= self.context_length,
            f"--context-length {sampling.context_length} is over the model's {self.context_length}",
        )
        require(self.text_of or not sampling.stop, "--stop needs a model that has a tokenizer")

    def check(self, request: Request, vocab_size: int, label: str = "the prompt") -> None:
        """Refuse a request that cannot be answered. `label` names its prompt in the error."""
        prompt, context = request.prompt, self.context_for(request.sampling)
        self.check_sampling(request.sampling, vocab_size)
        require(prompt, f"{label} is empty")
        require(
            len(prompt) < context,
            f"{label} has {len(prompt)} tokens, which leaves no room for an answer in a context "
            f"of {context}; shorten it",
            PromptTooLong,
        )
        require(
            len(prompt) < (self.cache_tokens or context),
            f"{label} has {len(prompt)} tokens, which leaves no room for an answer in a cache of "
            f"{self.cache_tokens}; raise --cache-tokens",
            PromptTooLong,
        )
        require(
            all(isinstance(token, int) and 0 <= token < vocab_size for token in prompt),
            f"{label} must hold token ids from the model's vocabulary of {vocab_size}",
        )

    def context_for(self, sampling: SamplingParams) -> int:
        return sampling.context_length or self.context_length

    def room(self, answer: Generation) -> int:
        """Return how many more tokens the limits allow."""
        sampling = answer.request.sampling
        context = min(self.context_for(sampling), self.cache_tokens or self.context_length)
        return min(sampling.max_new_tokens - len(answer.tokens), context - answer.length)

    def append(self, answer: Generation, tokens: Sequence[int]) -> int:
        """Add `tokens` up to and including one that ends the answer. Return how many were added."""
        for count, token in enumerate(tokens, 1):
            answer.tokens.append(token)
            answer.stop_reason = self._reason(answer)
            if answer.stop_reason:
                # The end releases any text that was held back, and that may hold a stop string.
                if self._has_stop_string(answer):
                    answer.stop_reason = "stop_string"
                return count
        return len(tokens)

    def _has_stop_string(self, answer: Generation) -> bool:
        if not (answer.request.sampling.stop and self.text_of):
            return False
        return self.text_of(answer).has_stop_string

    def _reason(self, answer: Generation) -> StopReason | None:
        request, sampling, token = answer.request, answer.request.sampling, answer.tokens[-1]
        is_eos = token in self.eos_token_ids or token in request.turn_end_ids
        if (is_eos and not request.ignore_eos) or token in sampling.stop_token_ids:
            return "eos"
        if self._has_stop_string(answer):
            return "stop_string"
        if request.stop_when and request.stop_when(answer):
            return "criteria"
        if len(answer.tokens) == sampling.max_new_tokens:
            return "max_new_tokens"
        return "context_limit" if self.room(answer) == 0 else None
