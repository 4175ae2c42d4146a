"""Decide where an answer ends.

A round may accept several tokens. They are appended one at a time, so an answer stops at exactly
the token at which plain decoding would stop.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from eagle.core.records import Generation, Request, StopReason
from eagle.errors import PromptTooLong, require
from eagle.options import SamplingParams, check_ids
from eagle.text.answer_text import AnswerText
from eagle.text.prompt_images import count_image_tokens


@dataclass(frozen=True)
class Stops:
    """The stopping conditions that come from the model. A request's sampling options add more."""

    context_length: int
    """The greatest number of tokens in a prompt and its answer together."""
    eos_token_ids: frozenset[int] = frozenset()
    text_of: Callable[[Generation], AnswerText] | None = None
    """A function that returns an answer's text. Stop strings cannot be used without it."""
    cache_tokens: int | None = None
    """The size of the cache pool, if the user has set it. No request may grow beyond it."""
    turn_ends_of: Callable[[Request], frozenset[int]] | None = None
    """A function that returns the non-EOS tokens with which the chat template ends an answer."""

    def with_turn_ends(self, request: Request) -> Request:
        """Return the request with its `turn_end_ids` filled in."""
        if self.turn_ends_of is None:
            return request
        return replace(request, turn_end_ids=self.turn_ends_of(request))

    def check_sampling(self, sampling: SamplingParams, vocab_size: int) -> None:
        """Refuse stopping options that this model cannot follow."""
        check_ids(sampling.stop_token_ids, vocab_size)
        require(
            self.context_for(sampling) <= self.context_length,
            f"--context-length {sampling.context_length} is over the model's {self.context_length}",
        )
        require(self.text_of or not sampling.stop, "--stop needs a model that has a tokenizer")

    def check(self, request: Request, vocab_size: int, label: str = "the prompt") -> None:
        """Refuse a request that cannot be answered. `label` names its prompt in the error."""
        prompt = request.prompt
        context = self.context_for(request.sampling)
        self.check_sampling(request.sampling, vocab_size)
        require(prompt, f"{label} is empty")
        require(
            not (request.images and request.scores_prompt),
            f"{label} holds an image, so its own tokens have no log-probabilities",
        )
        remedy = "shorten it"
        if request.images:
            remedy = (
                f"its images take {count_image_tokens(request.images)} of them, so give fewer "
                "images, or make them smaller with --processor-kwargs"
            )
        require(
            len(prompt) < context,
            f"{label} has {len(prompt)} tokens, which leaves no room for an answer in a context "
            f"of {context}; {remedy}",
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
        """Return the request's own context length, or else the model's."""
        return sampling.context_length or self.context_length

    def room(self, answer: Generation) -> int:
        """Return how many more tokens an answer may get before it reaches a limit on its length."""
        sampling = answer.request.sampling
        context = min(self.context_for(sampling), self.cache_tokens or self.context_length)
        return min(sampling.max_new_tokens - len(answer.tokens), context - answer.length)

    def append(self, answer: Generation, tokens: Sequence[int]) -> int:
        """Add `tokens` up to and including one that ends the answer. Return how many were added."""
        for count, token in enumerate(tokens, 1):
            answer.tokens.append(token)
            answer.stop_reason = self._stop_reason(answer)
            if answer.stop_reason:
                # When an answer ends, the detokenizer gives out any text that it was still holding
                # back, and that text may complete a stop string.
                if self._has_stop_string(answer):
                    answer.stop_reason = "stop_string"
                return count
        return len(tokens)

    def _has_stop_string(self, answer: Generation) -> bool:
        if not (answer.request.sampling.stop and self.text_of):
            return False
        return self.text_of(answer).has_stop_string

    def _stop_reason(self, answer: Generation) -> StopReason | None:
        """Return why the answer ends at its last token, or None if it goes on."""
        request = answer.request
        sampling = request.sampling
        token = answer.tokens[-1]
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
