"""Let a hosted target's server write answers, with our prompts, our sampling and our stops.

The server is sent token ids, so its own chat template plays no part. Every sampling field is sent
too, because vLLM would fill a missing one from the checkpoint's generation config.
"""

from collections.abc import Iterable
from functools import partial
from multiprocessing.pool import ThreadPool
from queue import SimpleQueue
from typing import Any

from eagle.core.records import Generation, Request, Round
from eagle.engine.conversations import Asker
from eagle.engine.stops import Stops
from eagle.errors import ServerError, require, some_of
from eagle.logits.processors import Processors
from eagle.models.hosted.host import PARALLEL_REQUESTS
from eagle.options import FROM_THE_CHECKPOINT, SamplingParams, flag
from eagle.remote.client import Fault
from eagle.remote.vllm import VllmServer

SEED_LIMIT = 2**31  # A seed below this fits a signed 32-bit integer.
# vLLM lacks these options, or gives them another meaning.
_UNSENDABLE_OPTIONS = (
    "no_repeat_ngram_size",
    "suppress_token_ids",
    "bad_words",
    "bad_words_ids",
    "json_schema",
)


def check_sampling(sampling: SamplingParams, processors: Processors) -> None:
    """Refuse any sampling that the server would not follow exactly."""
    unsendable = [flag(name) for name in _UNSENDABLE_OPTIONS if getattr(sampling, name)]
    require(not unsendable, f"{some_of(unsendable)} cannot be sent to a --server")
    own_settings = processors.settings.keys() - FROM_THE_CHECKPOINT.keys()
    require(
        not own_settings,
        f"the checkpoint's {some_of(own_settings)} cannot be sent to a --server; give "
        "--generation-config none",
    )
    require(
        not sampling.min_p or sampling.top_p == 1,
        "vLLM applies --min-p and --top-p in the other order, so give only one of them",
    )


def changes_logits(sampling: SamplingParams, processors: Processors) -> bool:
    """Say whether an answer's tokens are picked from anything but the target's own logits."""
    has_penalty = sampling.repetition_penalty not in (None, 1)
    others = ("presence_penalty", "frequency_penalty", "min_new_tokens", "logit_bias")
    has_others = any(getattr(sampling, name) for name in (*others, *_UNSENDABLE_OPTIONS))
    return has_penalty or has_others or bool(processors.settings)


class ServerWriter:
    """Answers requests on a server, for a target with these `stops` and this `vocab_size`."""

    def __init__(self, server: VllmServer, stops: Stops, vocab_size: int) -> None:
        self._server = server
        self._stops = stops
        self._vocab_size = vocab_size

    def answer(self, request: Request) -> Generation:
        request = self._stops.with_turn_ends(request)
        return self._as_generation(request, self._new_tokens(request))

    def run_conversations(self, conversations: Iterable[Asker]) -> None:
        """Answer every turn of some conversations, with several requests open at once.

        The other threads only wait for the server. The conversations advance on this thread, since
        a tokenizer must not be used by two threads at once.
        """
        replies = SimpleQueue[tuple[Asker, Request, list[int] | BaseException]]()

        def send_next_turn(conversation: Asker, last_answer: Generation | None = None) -> int:
            """Return the number of requests that were sent, which is 0 or 1."""
            try:
                request = conversation.send(last_answer) if last_answer else next(conversation)
            except StopIteration:
                return 0
            request = self._stops.with_turn_ends(request)

            def deliver(result: list[int] | BaseException) -> None:
                replies.put((conversation, request, result))

            pool.apply_async(self._new_tokens, [request], callback=deliver, error_callback=deliver)
            return 1

        with ThreadPool(PARALLEL_REQUESTS) as pool:
            num_open = sum(send_next_turn(conversation) for conversation in conversations)
            while num_open:
                conversation, request, result = replies.get()
                if isinstance(result, BaseException):
                    raise result
                num_open += send_next_turn(conversation, self._as_generation(request, result)) - 1

    def _new_tokens(self, request: Request) -> list[int]:
        max_tokens = self._stops.room(Generation(request))
        if self._server.context_length:
            max_tokens = min(max_tokens, self._server.context_length - len(request.prompt))
        if max_tokens < 1:
            raise self._context_is_short(request)

        sampling = request.sampling
        stop_ids = {*self._stops.eos_token_ids, *request.turn_end_ids, *sampling.stop_token_ids}
        fields = _sampling_fields(sampling) | {
            "max_tokens": max_tokens,
            "min_tokens": min(sampling.min_new_tokens or 0, max_tokens),
            # Only our own ends apply. Stop strings are found here afterwards, by our detokenizer.
            "ignore_eos": True,
            "stop_token_ids": sorted(stop_ids),
        }
        check = partial(self._check_tokens, max_tokens=max_tokens, stop_ids=stop_ids)
        return self._server.complete(request.prompt, fields, check)

    def _check_tokens(self, tokens: list[int], max_tokens: int, stop_ids: set[int]) -> None:
        if not all(0 <= token < self._vocab_size for token in tokens):
            raise Fault("answered with tokens outside the vocabulary")
        if len(tokens) < max_tokens and stop_ids.isdisjoint(tokens):
            raise Fault("broke off an answer")

    def _as_generation(self, request: Request, tokens: list[int]) -> Generation:
        """Return the answer as plain decoding would log it, but without any times."""
        answer = Generation(request)
        self._stops.append(answer, tokens)
        if answer.stop_reason is None:
            raise self._context_is_short(request)
        answer.rounds = [_plain_round() for _ in answer.tokens[1:]]
        return answer

    def _context_is_short(self, request: Request) -> ServerError:
        limit = self._server.context_length
        return ServerError(
            f"an answer to a prompt of {len(request.prompt)} tokens does not fit in the {limit} "
            f"tokens of {self._server.url}; raise its --max-model-len, and run the same command to "
            f"resume, or give --context-length {limit}"
        )


def _plain_round() -> Round:
    return Round(
        accept_length=1, accepted=0, offered=0, nodes=0, draft_time=0, verify_time=0, round_time=0
    )


def _sampling_fields(sampling: SamplingParams) -> dict[str, Any]:
    return {
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": sampling.sample_top_k or -1,
        "min_p": sampling.min_p or 0.0,
        "repetition_penalty": sampling.repetition_penalty or 1.0,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        "logit_bias": dict(sampling.logit_bias),
        "seed": None if sampling.seed is None else sampling.seed % SEED_LIMIT,
    }
