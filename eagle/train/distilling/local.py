"""Answer with the target in this process. It can also write the prompts, and keep its features."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from eagle.builder.method import Method
from eagle.conversations.schema import Conversation, Decoded
from eagle.conversations.script import Message, Script
from eagle.core.noise import derive_seed
from eagle.core.records import Request
from eagle.engine.conversations import Asker, run_conversations
from eagle.errors import EagleError, require
from eagle.heads.base import checked_taps
from eagle.models.answer_reading import answer_parts, answer_text
from eagle.models.loaded import Models
from eagle.options import DraftOptions, SamplingParams, template_variables
from eagle.text.messages import Parts
from eagle.text.tool_calls import tools_by_name
from eagle.train.data.corpus import Sample
from eagle.train.data.shards import SHARD_SAMPLES, Shards
from eagle.train.data.source_masks import masker_for
from eagle.train.distilling.jobs import Job
from eagle.train.options import DistillOptions

_ATTEMPTS = 5  # The target gets this many tries to write a prompt that is not empty.
_WITH_A_THOUGHT = 32_768  # The default limit of an answer, if the target thinks first.
_PREFILL_ONLY = SamplingParams(max_new_tokens=1)


class LocalAnswerer:
    def __init__(self, models: Models, options: DistillOptions, begun: dict[str, Any]) -> None:
        """`begun` is what the output's first conversation was made with, if it has one."""
        self._models, self._options, self._chat = models, options, models.target.chat
        self._chat.require_template()
        sampling = models.as_begun(options.sampling, options.output)
        variables = template_variables(options.chat_template_kwargs)
        if not options.limit_is_given and self._chat.marks_with(variables).thought_closing:
            sampling = replace(
                sampling, max_new_tokens=begun.get("max_new_tokens", _WITH_A_THOUGHT)
            )
        self._method = Method(models, DraftOptions(drafter="none"), sampling)
        self.made_with = {
            **models.identity,
            "dtype": models.placement.dtype_name,
            **self._method.sampling_record,
            "max_prompt_tokens": options.max_prompt_tokens,
            "chat_template_kwargs": options.variables_text,
        }
        self._shards: Shards | None = None
        self._taps: Sequence[int] | None = None
        if folder := options.feature_dir:  # Training then need not run the target.
            require(folder.is_dir() or not folder.exists(), f"--feature-dir {folder} is a file")
            self._taps = checked_taps(options.taps, models.target.shape.layers)
            self._shards = Shards(folder, models.identity, options.taps, options.feature_dtype)
        self._ended: dict[Job, list[tuple[Sample, Tensor]]] = {}  # Each has its features.

    def answer(self, jobs: Iterator[Job]) -> Iterator[Job]:
        rows, started = self._options.batch_size, deque[Job]()

        def conversations() -> Iterator[Asker]:
            for job in jobs:
                started.append(job)
                yield self._converse(job)

        def flush() -> list[Job]:
            ended = [started.popleft() for _ in range(min(SHARD_SAMPLES, len(started)))]
            captured = [each for job in ended for each in self._ended.pop(job)]
            if self._shards and captured:
                self._shards.write(captured)
            return ended

        engine = self._method.new_engine(rows, taps=self._taps)
        for _ in run_conversations(engine, conversations(), rows):
            while (
                sum(job in self._ended for job in islice(started, SHARD_SAMPLES)) == SHARD_SAMPLES
            ):
                yield from flush()
        while started:
            yield from flush()

    def _write_prompt(self, job: Job) -> Asker:
        """Have the target continue an empty user turn, which makes it write a question."""
        opening, closing = self._user_turn
        stop, most = (closing,) if closing else (), self._options.max_prompt_tokens
        sampling = SamplingParams(most, temperature=1.0, top_p=0.95, stop=stop)
        for attempt in range(_ATTEMPTS):
            seed = derive_seed(self._method.sampling.seed, job.id, "prompt", attempt)
            written = yield Request(opening, replace(sampling, seed=seed), continues=False)
            if text := answer_text(self._chat, written).strip():
                job.script = replace(job.script, messages=Script.of([text]).messages)
                return
        job.refusal = "the target wrote only empty prompts; give --prompts"

    @cached_property
    def _user_turn(self) -> tuple[list[int], str]:
        return self._chat.user_turn()

    def _converse(self, job: Job) -> Asker:
        if not job.asked:
            yield from self._write_prompt(job)
        method, captured = self._method, list[tuple[Sample, Tensor]]()
        for _ in job.script.turns:
            history = job.history()
            try:
                seed = derive_seed(method.sampling.seed, job.id, len(history))
                prompt = self._chat.prompt(history, job.script.variables)
                request = method.request(prompt, seed=seed)
            except EagleError as error:
                job.refusal = str(error)
                break
            if not method.sampling.json_schema:
                request = replace(request, tools=tools_by_name(job.script.variables.get("tools")))
            answer = yield request
            stop_reason = str(answer.stop_reason)
            job.stop_reasons.append(stop_reason)
            job.answers.append(_stored_message(answer_parts(self._chat, answer), len(history)))
            # Under a JSON schema the request goes on to the content, and that text is the answer's.
            token_ids = request.prompt[len(prompt) :] + answer.tokens
            prompt_ids = request.prompt if request.inputs else None
            job.decoded.append(
                Decoded(token_ids=token_ids, stop_reason=stop_reason, prompt_ids=prompt_ids)
            )
        if self._shards and job.answers:
            yield from self._capture(job, self._shards, captured)
        self._ended[job] = captured

    def _capture(self, job: Job, shards: Shards, captured: list[tuple[Sample, Tensor]]) -> Asker:
        """Take the features of each sequence that training will read.

        The last one comes first, because the engine's pool holds all but its last token.
        """
        context = self._models.stops.context_for(self._method.sampling)
        stored = Conversation.model_validate(job.record(self.made_with))
        sequences = masker_for(self._models.target, context).sequences(stored)
        for tokens, answered, inputs in reversed(sequences):
            if len(tokens) < context:
                read = yield Request(tokens, _PREFILL_ONLY, inputs=inputs)
                sample = Sample(
                    job.where, torch.tensor(tokens), torch.tensor(answered), inputs=inputs
                )
                captured.append((sample, shards.narrowed(read.features, sample)))


def _stored_message(parts: Parts, place: int) -> Message:
    """Return an answer as a server would give it. `place` is its number in the conversation."""
    message: Message = {"role": "assistant", "content": parts.content.strip()}
    if parts.thought:
        message["reasoning_content"] = parts.thought
    if parts.calls:
        # Some templates insist on an id of nine letters and digits.
        message["tool_calls"] = [
            {"id": f"c{place:04}n{number:03}", "type": "function", "function": call._asdict()}
            for number, call in enumerate(parts.calls)
        ]
    return message
