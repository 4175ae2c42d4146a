"""Answer with an OpenAI-compatible server, which is sent many conversations at once."""

import json
from collections import deque
from collections.abc import Iterator
from dataclasses import asdict
from multiprocessing.pool import AsyncResult, ThreadPool
from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, Field

from eagle.conversations.schema import Decoded
from eagle.core.noise import derive_seed
from eagle.errors import require
from eagle.options import SamplingOptions, flag
from eagle.train.client import Client, Fault, Refusal
from eagle.train.distilling.jobs import Job
from eagle.train.options import DistillOptions

_TIMEOUT = 3600.0  # In seconds. A long thought takes most of that.
_AHEAD = 16  # So many batches may end while an earlier conversation is still being written.
# Our sampling options, by the names that they have in a request.
_FIELDS = {"sample_top_k": "top_k", "min_new_tokens": "min_tokens"}
_FIELDS |= {name: name for name in ("stop", "stop_token_ids", "bad_words", "min_p")}
_FIELDS |= {
    f"{name}_penalty": f"{name}_penalty" for name in ("presence", "frequency", "repetition")
}
_HANDLED_APART = ("max_new_tokens", "temperature", "top_p", "seed", "logit_bias", "json_schema")


class _Message(BaseModel):
    content: str | None = None
    reasoning_content: str | None = Field(
        None, validation_alias=AliasChoices("reasoning_content", "reasoning")
    )
    tool_calls: list[dict[str, Any]] | None = None


class _Choice(BaseModel):
    message: _Message
    finish_reason: str | None = None
    stop_reason: Any = None  # vLLM gives the stop string here.
    token_ids: list[Annotated[int, Field(ge=0, lt=2**31)]] | None = None


class _Completion(BaseModel):
    choices: list[_Choice] = Field(min_length=1)


class ServedAnswerer:
    def __init__(self, options: DistillOptions) -> None:
        self._options, self._client = options, Client(options.client, _TIMEOUT)
        fields = _request_fields(options)
        self._fields = {"model": self._client.model(), **fields, "return_token_ids": True}
        # The address is left out, because a restarted server may have another.
        self.made_with = {
            "server_model": self._fields["model"],
            "request": json.dumps(fields, sort_keys=True),
            "seed": options.sampling.seed,
            "chat_template_kwargs": options.variables_text,
        }
        greeting = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
        try:
            self._complete(greeting | {"min_tokens": 0} if "min_tokens" in fields else greeting)
        except Refusal:  # Only some servers can return ids. Any other refusal ends the command.
            del self._fields["return_token_ids"]
            self._complete(greeting)

    def answer(self, jobs: Iterator[Job]) -> Iterator[Job]:
        rows, started = self._options.batch_size, deque[AsyncResult[Job]]()
        with ThreadPool(rows) as pool:  # Its threads are daemons, so an interrupt need not wait.
            for job in jobs:
                started.append(pool.apply_async(self._converse, [job]))
                while started and (started[0].ready() or len(started) >= _AHEAD * rows):
                    yield started.popleft().get()
            while started:
                yield started.popleft().get()

    def _converse(self, job: Job) -> Job:
        variables = dict(job.script.variables)
        given = {"tools": variables.pop("tools", None), "chat_template_kwargs": variables}
        given = {name: value for name, value in given.items() if value}
        for _ in job.script.turns:
            history = job.history()
            seed = derive_seed(self._options.sampling.seed, job.id, len(history)) % 2**31
            try:
                choice = self._complete({"messages": history, "seed": seed, **given})
            except Refusal as refusal:
                job.refusal = str(refusal)
                break
            message = {name: value for name, value in vars(choice.message).items() if value}
            text = (choice.message.content or "").strip()
            job.answers.append({"role": "assistant", **message, "content": text})
            job.stop_reason = self._stop_reason(choice)
            if choice.token_ids and len(job.decoded) == len(job.answers) - 1:
                job.decoded.append(Decoded(token_ids=choice.token_ids, stop_reason=job.stop_reason))
        return job

    def _complete(self, body: dict[str, Any]) -> _Choice:
        def attempt() -> _Choice:
            reply = self._client.call("/v1/chat/completions", _Completion, self._fields | body)
            if (reason := reply.choices[0].finish_reason) in ("abort", "error"):
                raise Fault(f"broke off an answer, with the finish_reason {reason}")
            return reply.choices[0]

        return self._client.retrying(attempt)

    def _stop_reason(self, choice: _Choice) -> str:
        if choice.finish_reason == "length":
            return "max_new_tokens"
        return "stop_string" if isinstance(choice.stop_reason, str) else "eos"


def _request_fields(options: DistillOptions) -> dict[str, Any]:
    sampling, usual = options.sampling, asdict(SamplingOptions())
    fields: dict[str, Any] = {"temperature": sampling.temperature, "top_p": sampling.top_p}
    for name, value in asdict(sampling).items():
        if value != usual[name] and name not in _HANDLED_APART:
            require(name in _FIELDS, f"{flag(name)} cannot be sent to a --server")
            fields[_FIELDS[name]] = value
    if options.limit_is_given:
        fields["max_tokens"] = sampling.max_new_tokens
    if sampling.logit_bias:
        fields["logit_bias"] = dict(sampling.logit_bias)
    if sampling.json_schema:
        schema = {"name": "answer", "schema": json.loads(sampling.json_schema)}
        fields["response_format"] = {"type": "json_schema", "json_schema": schema}
    return fields
