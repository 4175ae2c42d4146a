"""Answer the prompts of `eagle distill` with a target that is loaded in this process.

A `Job` is one conversation to write. If it has no prompt, the target writes the prompt too. With
--feature-dir, the target's features are also stored, in files called shards.

Each conversation runs as a generator, an `Asker`, which yields one request at a time and is sent
the answer. `run_conversations` keeps a batch of those generators going on one engine.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any

from torch import Tensor

from eagle.builder.method import Method
from eagle.conversations.schema import Conversation, Decoded
from eagle.conversations.script import Message, Script
from eagle.core.noise import derive_seed
from eagle.core.records import Generation, Request
from eagle.engine.conversations import Asker, run_conversations
from eagle.errors import EagleError, require
from eagle.heads.config import checked_taps
from eagle.models.answer_reading import answer_parts, answer_text
from eagle.models.loaded import Models
from eagle.options import DraftOptions, SamplingOptions, SamplingParams, template_variables
from eagle.text.messages import Parts
from eagle.text.tool_calls import tools_by_name
from eagle.train.data.corpus import Sample
from eagle.train.data.per_answer_masks import masker_for
from eagle.train.data.shards import SAMPLES_PER_SHARD, Shards
from eagle.train.distilling.jobs import Job
from eagle.train.options import DistillOptions

_PROMPT_ATTEMPTS = 5  # The target gets this many tries to write a prompt that is not empty.
_MAX_NEW_TOKENS_WITH_THOUGHT = 32_768  # This is the default limit if the target thinks first.
_PREFILL_ONLY = SamplingParams(max_new_tokens=1)


class LocalAnswerer:
    """The `Answerer` that decodes with a loaded target, and with no drafter.

    When an output file is resumed, `earlier_settings` holds the settings that its first
    conversation was made with. It is empty for a new file.
    """

    def __init__(
        self, models: Models, options: DistillOptions, earlier_settings: dict[str, Any]
    ) -> None:
        self._models = models
        self._options = options
        self._chat = models.target.chat
        self._chat.require_template()

        sampling = self._choose_sampling(earlier_settings)
        self._method = Method(models, DraftOptions(drafter="none"), sampling)
        self.made_with = {
            **models.identity,
            "dtype": models.placement.dtype_name,
            **models.target.image_options,
            **self._method.sampling_record,
            "max_prompt_tokens": options.max_prompt_tokens,
            "chat_template_kwargs": options.variables_text,
        }

        # With --feature-dir, the features are stored too, so that training need not run the target.
        self._shards: Shards | None = None
        self._taps: Sequence[int] | None = None
        folder = options.feature_dir
        if folder:
            require(folder.is_dir() or not folder.exists(), f"--feature-dir {folder} is a file")
            self._taps = checked_taps(options.taps, models.target.shape.layers)
            self._shards = Shards(folder, models.identity, self._taps, options.feature_dtype)

        # These jobs have started and have not been yielded yet. The oldest comes first.
        self._queued_jobs = deque[Job]()
        # These are the queued jobs that have finished. Each maps to the features captured for it.
        self._finished_jobs: dict[Job, list[tuple[Sample, Tensor]]] = {}

    def answer(self, jobs: Iterator[Job], on_wait: Callable[[int], None]) -> Iterator[Job]:
        """Run `jobs`, and yield them in their original order once they have finished.

        Jobs are yielded in groups of `SAMPLES_PER_SHARD`. If features are stored, a group's shard
        is written before the group is yielded. As a progress report, `on_wait` is called often with
        the number of finished jobs that have not been yielded yet.
        """
        batch_size = self._options.batch_size
        engine = self._method.new_engine(batch_size, taps=self._taps)
        conversations = (self._start(job) for job in jobs)
        for _ in run_conversations(engine, conversations, batch_size):
            on_wait(len(self._finished_jobs))
            while self._oldest_group_is_finished():
                yield from self._take_oldest_group()
        while self._queued_jobs:
            yield from self._take_oldest_group()

    def _choose_sampling(self, earlier_settings: dict[str, Any]) -> SamplingOptions:
        """Return the sampling options, with a higher default limit for a target that thinks."""
        options = self._options
        # If the output file was begun without the checkpoint's logits processors, such as its
        # repetition penalty, this turns them off for the rest of the file too.
        sampling = self._models.sampling_to_resume(options.sampling, options.output)
        variables = template_variables(options.chat_template_kwargs)
        if options.limit_is_given or not self._chat.marks_with(variables).thought_closing:
            return sampling
        # A resumed file keeps the limit that it began with.
        limit = earlier_settings.get("max_new_tokens", _MAX_NEW_TOKENS_WITH_THOUGHT)
        return replace(sampling, max_new_tokens=limit)

    def _start(self, job: Job) -> Asker:
        self._queued_jobs.append(job)
        return self._converse(job)

    def _oldest_group_is_finished(self) -> bool:
        if len(self._queued_jobs) < SAMPLES_PER_SHARD:
            return False
        oldest_group = islice(self._queued_jobs, SAMPLES_PER_SHARD)
        return all(job in self._finished_jobs for job in oldest_group)

    def _take_oldest_group(self) -> list[Job]:
        """Take the oldest group of jobs off the queue, write their features, and return the jobs.

        The caller makes sure that those jobs have finished. Their features form one shard.
        """
        group_size = min(SAMPLES_PER_SHARD, len(self._queued_jobs))
        group = [self._queued_jobs.popleft() for _ in range(group_size)]
        samples_with_features = []
        for job in group:
            samples_with_features += self._finished_jobs.pop(job)
        if self._shards and samples_with_features:
            self._shards.write(samples_with_features)
        return group

    def _converse(self, job: Job) -> Asker:
        """Yield the engine requests that one job needs.

        If the job has no prompt, the target first writes one. A request for each turn's answer
        follows. With --feature-dir, the last requests capture the conversation's features.
        """
        has_prompt = job.prompt_digest is not None
        if not has_prompt:
            yield from self._write_prompt(job)

        method = self._method
        for _ in job.script.turns:
            history = job.history()
            seed = derive_seed(method.sampling.seed, job.id, len(history))
            try:
                prompt = self._chat.prompt(history, job.script.variables)
                request = method.request(prompt, seed=seed)
            except EagleError as error:
                job.refusal = str(error)
                break
            # The tools are needed to parse an answer's tool calls. Under a JSON schema, the answer
            # is the JSON itself, and has no calls.
            if not method.sampling.json_schema:
                request = replace(request, tools=tools_by_name(job.script.variables.get("tools")))
            answer = yield request
            self._record_answer(job, request, answer, len(prompt), position=len(history))

        captured: list[tuple[Sample, Tensor]] = []
        if self._shards and job.answers:
            yield from self._capture_features(job, self._shards, captured)
        self._finished_jobs[job] = captured

    def _record_answer(
        self, job: Job, request: Request, answer: Generation, prompt_length: int, *, position: int
    ) -> None:
        """Add an answer to `job`. `position` is its index among the conversation's messages."""
        stop_reason = str(answer.stop_reason)
        job.stop_reasons.append(stop_reason)
        job.answers.append(_as_message(answer_parts(self._chat, answer), position))

        # Under a JSON schema, the request's prompt has extra tokens at its end, which skip the
        # model's thinking so that the JSON starts at once. They are stored as the start of the
        # answer.
        added_tokens = request.prompt[prompt_length:]
        # Training can usually rebuild the prompt from the messages. It cannot always do so if the
        # request has other inputs, such as audio whose language the target detects.
        decoded = Decoded(
            token_ids=added_tokens + answer.tokens,
            stop_reason=stop_reason,
            prompt_ids=request.prompt if request.inputs else None,
        )
        job.decoded.append(decoded)

    def _write_prompt(self, job: Job) -> Asker:
        """Have the target continue an empty user turn, which makes it write a question."""
        opening_tokens, closing_text = self._user_turn
        sampling = SamplingParams(
            max_new_tokens=self._options.max_prompt_tokens,
            temperature=1.0,
            top_p=0.95,
            stop=(closing_text,) if closing_text else (),
        )
        for attempt in range(_PROMPT_ATTEMPTS):
            seed = derive_seed(self._method.sampling.seed, job.id, "prompt", attempt)
            # `continues=False` decodes the new tokens as a message, which drops a leading space.
            written = yield Request(opening_tokens, replace(sampling, seed=seed), continues=False)
            question = answer_text(self._chat, written).strip()
            if question:
                job.script = replace(job.script, messages=Script.of([question]).messages)
                return
        job.refusal = "the target wrote only empty prompts; give --prompts"

    @cached_property
    def _user_turn(self) -> tuple[list[int], str]:
        """The token ids that open a user's first turn, and the text that closes that turn."""
        return self._chat.user_turn()

    def _capture_features(
        self, job: Job, shards: Shards, captured: list[tuple[Sample, Tensor]]
    ) -> Asker:
        """Prefill the sequences that training will read, and add their features to `captured`.

        A sequence that fills the whole context is skipped, because a prefill also emits one token.
        """
        context_length = self._models.stops.context_for(self._method.sampling)
        conversation = Conversation.model_validate(job.record(self.made_with))
        # This splits a conversation into training sequences, each with a mask of its answer tokens.
        answer_masker = masker_for(self._models.target, context_length)
        sequences = answer_masker.sequences(conversation)

        # The last sequence goes first, while the engine's cache still holds nearly all of it.
        for sequence in reversed(sequences):
            if len(sequence.tokens) >= context_length:
                continue
            prefilled = yield Request(
                sequence.tokens, _PREFILL_ONLY, inputs=sequence.inputs, images=sequence.images
            )
            sample = sequence.as_sample(job.location)
            captured.append((sample, shards.in_stored_type(prefilled.features, sample)))


def _as_message(parts: Parts, position: int) -> Message:
    """Return an answer as a server would give it.

    `position` is the message's index in its conversation. It makes the tool calls' ids unique.
    """
    message: Message = {"role": "assistant", "content": parts.content.strip()}
    if parts.thought:
        message["reasoning_content"] = parts.thought
    if parts.calls:
        # Some templates insist on an id of nine letters and digits.
        message["tool_calls"] = [
            {"id": f"c{position:04}n{number:03}", "type": "function", "function": call._asdict()}
            for number, call in enumerate(parts.calls)
        ]
    return message
