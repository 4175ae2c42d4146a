"""Have the target write training conversations, by answering given prompts or its own."""

import hashlib
import json
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel
from torch import Tensor

from eagle.builder.method import Method
from eagle.conversations.schema import DISTILLED_FORMAT_VERSION, Decoded
from eagle.conversations.schema import Conversation as StoredConversation
from eagle.conversations.script import Script
from eagle.core.noise import derive_seed
from eagle.core.records import Request
from eagle.core.source import source_of
from eagle.engine.conversations import Asker, run_conversations
from eagle.errors import EagleError, require, some_of
from eagle.heads.base import checked_taps
from eagle.migrations import changed_options, distillation_options
from eagle.options import DraftOptions, SamplingOptions, SamplingParams
from eagle.targets.models import Models
from eagle.targets.text import answer_text
from eagle.train.data.conversations import read_conversations
from eagle.train.data.corpus import Sample
from eagle.train.data.earlier_formats import messages_of_format_1
from eagle.train.data.shards import SHARD_SAMPLES, Shards
from eagle.train.data.skipped import Skipped
from eagle.train.data.source_masks import masker_for
from eagle.train.options import DistillOptions
from eagle.utils.appending import append_records, prepare_to_append
from eagle.utils.files import exclusive
from eagle.utils.records import stream_records
from eagle.utils.terminal import progress_bar

_ATTEMPTS = 5  # The target gets this many tries to write a prompt that is not empty.
_OWN_PROMPTS = 1000
_PREFILL_ONLY = SamplingParams(max_new_tokens=1)
_PLAIN = DraftOptions(drafter="none")


class _Written(BaseModel):
    format_version: int | None = None
    id: Any = None
    asked: str | None = None
    made_with: dict[str, Any] | None = None


@dataclass
class _Job:
    id: int
    where: str
    script: Script = field(default_factory=lambda: Script([]))  # The target may have to write it.
    asked: str | None = None  # A digest of the script, if the user gave it.
    asked_in_format_1: str | None = None
    answers: list[str] = field(default_factory=list)
    decoded: list[Decoded] = field(default_factory=list)
    captured: list[tuple[Sample, Tensor]] = field(default_factory=list)
    ended: bool = False

    def stored(self) -> dict[str, Any]:
        """Return the conversation up to its last answer, in the form that training reads."""
        *earlier, last = self.answers
        variables = dict(self.script.variables)
        given = {"tools": variables.pop("tools", None), "chat_template_kwargs": variables}
        return {
            "messages": [*self.script.history(earlier), {"role": "assistant", "content": last}],
            **{name: value for name, value in given.items() if value},
            "decoded": [each.model_dump(exclude_none=True) for each in self.decoded],
        }


def run_distillation(options: DistillOptions, models: Models | None = None) -> tuple[int, int]:
    """Return how many conversations the file now holds, and how many were skipped."""
    require(not options.output.is_dir(), f"--output {options.output} is a folder")
    models = models or Models(options.target)
    sampling = models.as_begun(options.sampling, options.output)
    distiller = Distiller(models, sampling, options.max_prompt_tokens)
    if folder := options.feature_dir:
        require(folder.is_dir() or not folder.exists(), f"--feature-dir {folder} is a file")
        distiller.keep_features(folder, options.taps, options.feature_dtype)
    count = options.count or (None if options.prompts else _OWN_PROMPTS)
    jobs = distiller.jobs(
        options.prompts, count, config=options.data_config, split=options.data_split
    )
    written = distiller.write(options.output, jobs, count, options.batch_size)
    skipped = len(distiller.skipped.rows)
    require(written, f"no conversation was written, and {skipped} were skipped")
    return written, skipped


class Distiller:
    def __init__(self, models: Models, sampling: SamplingOptions, max_prompt_tokens: int) -> None:
        self._models = models
        self._chat = self._models.target.chat
        self._chat.require_template()
        self._answering = Method(self._models, _PLAIN, sampling)
        self._max_prompt_tokens = max_prompt_tokens
        self._made_with = {
            **models.identity,
            "dtype": models.placement.dtype_name,
            **self._answering.sampling_record,
            "max_prompt_tokens": max_prompt_tokens,
        }
        self.skipped = Skipped()
        self._shards: Shards | None = None
        self._taps: Sequence[int] | None = None

    def keep_features(self, folder: Path, taps: Sequence[int], dtype: str) -> None:
        """Save the features that decoding computes, so that training need not run the target."""
        target = self._models.target
        self._taps = checked_taps(taps, target.shape.layers)
        self._shards = Shards(folder, self._models.identity, taps, dtype)

    def jobs(self, prompts: str | None, count: int | None, **dataset: Any) -> Iterator[_Job]:
        if prompts is None:
            return (_Job(n, f"conversation {n}") for n in range(count or 0))
        return islice(self._given(prompts, dataset), count)

    def write(self, path: Path, jobs: Iterator[_Job], total: int | None, batch_size: int) -> int:
        """Append the conversations that `path` lacks, in order. Return how many it then holds."""
        with exclusive(path):
            done = self._read_done(path)
            count, started = len(done), deque[_Job]()
            engine = self._answering.new_engine(batch_size, taps=self._taps)

            def conversations() -> Iterator[Asker]:
                for job in jobs:
                    if not _is_done(job, done, path):
                        started.append(job)
                        yield self._converse(job)

            def flush() -> int:
                ended = [started.popleft() for _ in range(min(SHARD_SAMPLES, len(started)))]
                bar.update(len(ended))
                return self._append(path, ended)

            with progress_bar("distilling", total, "conversation", done=count) as bar:
                for _ in run_conversations(engine, conversations(), batch_size):
                    while sum(job.ended for job in islice(started, SHARD_SAMPLES)) == SHARD_SAMPLES:
                        count += flush()
                    bar.update(0)
                while started:
                    count += flush()
        return count

    def _append(self, path: Path, jobs: Sequence[_Job]) -> int:
        if self._shards and (captured := [each for job in jobs for each in job.captured]):
            self._shards.write(captured)
        if records := [self._record(job) for job in jobs if job.answers]:
            append_records(path, records)
        return len(records)

    def _given(self, prompts: str, dataset: dict[str, Any]) -> Iterator[_Job]:
        rows = read_conversations(prompts, self.skipped, **dataset)
        for number, (where, conversation) in enumerate(rows):
            if (script := conversation.script).turns:
                before = messages_of_format_1(conversation)
                before = [each for each in before if each["role"] in ("system", "user")]
                asked = vars(script) if script.variables else script.messages
                yield _Job(number, where, script, _digest(asked), _digest(before))
            else:
                self.skipped.add(
                    where, "preformatted or tokenized text has no prompt to answer again"
                )

    def _read_done(self, path: Path) -> dict[int, str | None]:
        done, torn = {}, list[str]()
        for _, line in stream_records(path, _Written, torn.append) if path.exists() else ():
            require(
                line.format_version in range(1, DISTILLED_FORMAT_VERSION + 1)
                and line.made_with
                and type(line.id) is int,
                f"{path} was not written by this version's eagle distill; choose another --output",
            )
            changed = changed_options(distillation_options(line.made_with or {}), self._made_with)
            require(
                not changed,
                f"{path} was made with a different {some_of(changed)}; choose another --output",
            )
            done[line.id] = line.asked
        prepare_to_append(path, torn=bool(torn))
        return done

    def _write_prompt(self, job: _Job) -> Asker:
        """Have the target continue an empty user turn, which makes it write a question."""
        opening, closing = self._user_turn
        stop = (closing,) if closing else ()
        sampling = SamplingParams(self._max_prompt_tokens, temperature=1.0, top_p=0.95, stop=stop)
        for attempt in range(_ATTEMPTS):
            seed = derive_seed(self._answering.sampling.seed, job.id, "prompt", attempt)
            written = yield Request(opening, replace(sampling, seed=seed), continues=False)
            if text := answer_text(self._chat, written).strip():
                job.script = Script.of([text])
                return
        self.skipped.add(job.where, "the target wrote only empty prompts; give --prompts")

    @cached_property
    def _user_turn(self) -> tuple[list[int], str]:
        return self._chat.user_turn()

    def _converse(self, job: _Job) -> Asker:
        if not job.asked:
            yield from self._write_prompt(job)
        method, script = self._answering, job.script
        for _ in script.turns:
            history = script.history(job.answers)
            try:
                seed = derive_seed(method.sampling.seed, job.id, len(history))
                request = method.request(self._chat.prompt(history, script.variables), seed=seed)
            except EagleError as error:
                if not job.answers:  # Otherwise the turns so far are kept.
                    self.skipped.add(job.where, error)
                break
            answer = yield request
            job.answers.append(answer_text(self._chat, answer).strip())
            prompt = answer.request.prompt if source_of(answer.request.prompt) else None
            reason = str(answer.stop_reason)
            job.decoded.append(
                Decoded(token_ids=answer.tokens, stop_reason=reason, prompt_ids=prompt)
            )
        if self._shards and job.answers:
            yield from self._capture(job, self._shards)
        job.ended = True

    def _capture(self, job: _Job, shards: Shards) -> Asker:
        """Store the features of each sequence that training will read.

        The last one comes first, because the engine's pool holds all but its last token.
        """
        context = self._models.stops.context_for(self._answering.sampling)
        stored = StoredConversation.model_validate(self._record(job))
        for tokens, answered in reversed(
            masker_for(self._models.target, context).sequences(stored)
        ):
            if len(tokens) < context:
                read = yield Request(tokens, _PREFILL_ONLY)
                sample = Sample(
                    job.where,
                    torch.tensor(tokens),
                    torch.tensor(answered),
                    source=source_of(tokens),
                )
                job.captured.append((sample, shards.narrowed(read.features, sample)))

    def _record(self, job: _Job) -> dict[str, Any]:
        return {
            "format_version": DISTILLED_FORMAT_VERSION,
            "id": job.id,
            **job.stored(),
            "stop_reason": job.decoded[-1].stop_reason,
            "asked": job.asked,
            "made_with": self._made_with,
        }


def _digest(asked: object) -> str:
    return hashlib.sha256(json.dumps(asked).encode()).hexdigest()[:16]


def _is_done(job: _Job, done: dict[int, str | None], path: Path) -> bool:
    require(
        done.get(job.id, job.asked) in (job.asked, job.asked_in_format_1),
        f"{path} answers different prompts from {job.where}; choose another --output",
    )
    return job.id in done
