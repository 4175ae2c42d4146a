"""Answer with an OpenAI-compatible server, which is sent many conversations at once.

Each conversation runs on a thread of its own, and asks for one turn after another. Before the first
one, a greeting of one token finds out which of the fields beyond OpenAI's the server accepts.
"""

import json
import logging
from collections import deque
from collections.abc import Iterator
from multiprocessing.pool import AsyncResult, ThreadPool
from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, Field

from eagle.conversations.schema import Decoded
from eagle.conversations.script import Message
from eagle.core.noise import derive_seed
from eagle.train.client import Client, Fault, Refusal
from eagle.train.distilling.jobs import Job
from eagle.train.distilling.request_fields import NEUTRAL_FIELDS, Fields, chosen_fields
from eagle.train.options import DistillOptions

_TIMEOUT = 3600.0  # In seconds. A long thought takes most of that.
_AHEAD = 16  # So many batches may end while an earlier conversation is still being written.
_log = logging.getLogger(__name__)


class _Message(BaseModel):
    content: str | None = None
    reasoning_content: str | None = Field(
        None, validation_alias=AliasChoices("reasoning_content", "reasoning")
    )
    tool_calls: list[dict[str, Any]] | None = None

    def as_stored(self) -> Message:
        parts = {name: value for name, value in vars(self).items() if value}
        return {"role": "assistant", **parts, "content": (self.content or "").strip()}


class _Choice(BaseModel):
    message: _Message
    finish_reason: str | None = None
    stop_reason: Any = None  # vLLM and `eagle serve` give the stop string here.
    token_ids: list[Annotated[int, Field(ge=0, lt=2**31)]] | None = None


class _Usage(BaseModel):
    completion_tokens: int | None = None


class _Completion(BaseModel):
    choices: list[_Choice] = Field(min_length=1)
    usage: _Usage | None = None

    @property
    def choice(self) -> _Choice:
        return self.choices[0]

    @property
    def token_count(self) -> int | None:
        return self.usage.completion_tokens if self.usage else None


class ServedAnswerer:
    def __init__(self, options: DistillOptions, begun: dict[str, Any]) -> None:
        """`begun` is what the output's first conversation was made with, if it has one."""
        self._options = options
        self._client = Client(options.client, _TIMEOUT)
        self._warnings_given: set[str] = set()
        chosen = chosen_fields(options)
        self._fields = {"model": self._client.model(), **chosen}
        # The address is left out, because a restarted server may have another.
        self.made_with = {
            "server_model": self._fields["model"],
            "request": json.dumps(chosen, sort_keys=True),
            "seed": options.sampling.seed,
            "chat_template_kwargs": options.variables_text,
        }
        neutral = {name: value for name, value in NEUTRAL_FIELDS.items() if name not in chosen}
        if "server_model" in begun and "neutral_fields" not in begun:
            _log.warning(
                "%s was begun with the server's own top_k, min_p and penalties, and goes on with "
                "them; choose another --output to turn them off",
                options.output,
            )
            self._fields |= self._accepted({"return_token_ids": True})
        else:
            self._fields |= self._accepted(neutral | {"return_token_ids": True})
            self.made_with["neutral_fields"] = sorted(neutral.keys() & self._fields.keys())

    def answer(self, jobs: Iterator[Job]) -> Iterator[Job]:
        threads = self._options.batch_size
        started = deque[AsyncResult[Job]]()
        with ThreadPool(threads) as pool:  # Its threads are daemons, so an interrupt need not wait.
            for job in jobs:
                started.append(pool.apply_async(self._converse, [job]))
                while started and (started[0].ready() or len(started) >= _AHEAD * threads):
                    yield started.popleft().get()
            while started:
                yield started.popleft().get()

    def _accepted(self, optional: Fields) -> Fields:
        """Return those of the `optional` fields that the server does not refuse."""
        if not self._refusal_of(optional):
            return optional
        if refusal := self._refusal_of({}):
            raise refusal  # The server refuses one of the user's own options.
        refused = [name for name, value in optional.items() if self._refusal_of({name: value})]
        if refused:
            message = "%s refuses %s, so its own defaults apply to them"
            _log.warning(message, self._client.url, ", ".join(refused))
        return {name: value for name, value in optional.items() if name not in refused}

    def _refusal_of(self, fields: Fields) -> Refusal | None:
        """Send a greeting with these fields added, and return the refusal if there is one."""
        greeting = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
        if "min_tokens" in self._fields:
            greeting["min_tokens"] = 0  # It must not be over max_tokens.
        try:
            self._complete(fields | greeting)
        except Refusal as refusal:
            return refusal
        return None

    def _converse(self, job: Job) -> Job:
        for _ in job.script.turns:
            history = job.history()
            seed = derive_seed(self._options.sampling.seed, job.id, len(history)) % 2**31
            try:
                reply = self._complete({"messages": history, "seed": seed, **job.template_fields()})
            except Refusal as refusal:
                job.refusal = str(refusal)
                break
            if reply.choice.finish_reason == "content_filter":
                job.refusal = "the server's content filter withheld the answer"
                break
            job.answers.append(reply.choice.message.as_stored())
            job.stop_reasons.append(self._stop_reason(reply))
            # The n-th entry of `decoded` belongs to the n-th answer, so the list can have no gap.
            has_gap = len(job.decoded) < len(job.answers) - 1
            token_ids = self._trusted_ids(reply)
            if token_ids and not has_gap:
                job.decoded.append(Decoded(token_ids=token_ids, stop_reason=job.stop_reasons[-1]))
        return job

    def _complete(self, body: Fields) -> _Completion:
        def attempt() -> _Completion:
            reply = self._client.call("/v1/chat/completions", _Completion, self._fields | body)
            if (reason := reply.choice.finish_reason) in ("abort", "error"):
                raise Fault(f"broke off an answer, with the finish_reason {reason}")
            return reply

        return self._client.retrying(attempt)

    def _stop_reason(self, reply: _Completion) -> str:
        if reply.choice.finish_reason != "length":
            return "stop_string" if isinstance(reply.choice.stop_reason, str) else "eos"
        limit = self._fields.get("max_tokens")
        if limit and reply.token_count and reply.token_count < limit:
            return "context_limit"
        return "max_new_tokens"

    def _trusted_ids(self, reply: _Completion) -> list[int] | None:
        """Return an answer's ids, unless they may be damaged. Training then tokenizes its text."""
        choice = reply.choice
        if not choice.token_ids:
            return None
        if reply.token_count not in (None, len(choice.token_ids)):
            self._warn_about_ids("gave more or fewer token ids than it counted in its usage")
            return None
        # Training takes the last id for an EOS, unless a limit or a stop string ended the answer.
        may_end_in_stop_string = self._fields.get("stop") and choice.finish_reason == "stop"
        if may_end_in_stop_string and "stop_reason" not in choice.model_fields_set:
            self._warn_about_ids("does not say whether a --stop string ended an answer")
            return None
        return choice.token_ids

    def _warn_about_ids(self, cause: str) -> None:
        if cause not in self._warnings_given:
            self._warnings_given.add(cause)
            message = "%s %s, so such answers are stored as text, without their ids"
            _log.warning(message, self._client.url, cause)
