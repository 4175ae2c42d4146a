"""Let the target write training conversations: its answers to given prompts, or to its own."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from eagle._appending import append_records, prepare_to_append
from eagle._errors import EagleError, require, some_of
from eagle._files import exclusive
from eagle._json import changed_keys, stream_records
from eagle._options import DraftOptions, SamplingOptions, TargetOptions
from eagle._terminal import progress_bar
from eagle._wiring import Method, Models
from eagle.core._noise import derive_seed
from eagle.core._records import Request
from eagle.decoders._chat import Message
from eagle.decoders._text import answer_text
from eagle.train._conversations import Skipped, read_conversations

FORMAT_VERSION = 1
_ATTEMPTS = 5  # at a prompt that is not empty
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
    script: list[Message]  # all but the answers; empty until the target has written a prompt
    asked: str | None = None  # a digest of a given script
    messages: list[Message] = field(default_factory=list)
    stop_reason: str | None = None


class Distiller:
    def __init__(
        self, target: TargetOptions, sampling: SamplingOptions, max_prompt_tokens: int
    ) -> None:
        self._models = Models(target)
        self._chat = self._models.target.chat
        self._chat.require_template()
        self._answering = Method(self._models, _PLAIN, sampling)
        self._max_prompt_tokens = max_prompt_tokens
        options = {"target": self._models.target.fingerprint, **asdict(sampling)}
        self._made_with = options | {"max_prompt_tokens": max_prompt_tokens}
        self.skipped = Skipped()

    def jobs(self, prompts: str | None, count: int | None, **dataset: Any) -> Iterator[_Job]:
        if prompts is None:
            return (_Job(n, f"conversation {n}", []) for n in range(count or 0))
        return islice(self._given(prompts, dataset), count)

    def write(self, path: Path, jobs: Iterator[_Job], total: int | None, batch_size: int) -> int:
        """Append the conversations that `path` lacks, a batch at a time; return how many it has."""
        with exclusive(path):
            done = self._read_done(path)
            count = len(done)
            pending = (job for job in jobs if not _is_done(job, done, path))
            with progress_bar("distilling", total, "conversation", done=count) as bar:
                while batch := list(islice(pending, batch_size)):
                    self._write_prompts([job for job in batch if not job.script], bar)
                    while self._answer_next_turn(batch, bar):
                        pass
                    if records := [self._record(job) for job in batch if job.stop_reason]:
                        append_records(path, records)
                    count += len(records)
                    bar.update(len(batch))
        return count

    def _given(self, prompts: str, dataset: dict[str, Any]) -> Iterator[_Job]:
        rows = read_conversations(prompts, self.skipped, **dataset)
        for number, (where, conversation) in enumerate(rows):
            script = [m for m in conversation.messages if m["role"] in ("system", "user")]
            if script:
                digest = hashlib.sha256(json.dumps(script).encode()).hexdigest()[:16]
                yield _Job(number, where, script, digest)
            else:
                self.skipped.add(where, "preformatted text has no prompt to answer again")

    def _read_done(self, path: Path) -> dict[int, str | None]:
        done, torn = {}, list[str]()
        for _, line in stream_records(path, _Written, torn.append) if path.exists() else ():
            require(
                line.format_version == FORMAT_VERSION and line.made_with and type(line.id) is int,
                f"{path} was not written by this version's eagle distill; choose another --output",
            )
            changed = changed_keys(line.made_with or {}, self._made_with)
            require(
                not changed,
                f"{path} was made with another {some_of(changed)}; choose another --output",
            )
            done[line.id] = line.asked
        prepare_to_append(path, torn=bool(torn))
        return done

    def _write_prompts(self, jobs: Sequence[_Job], bar: Any) -> None:
        """Left to continue an open user's turn, a chat model asks something."""
        if not jobs:
            return
        opening, closing = self._chat.user_turn()
        seed = self._answering.sampling.seed
        sampling = SamplingOptions(temperature=1.0, top_p=0.95, stop=(closing,) if closing else ())
        method = Method(self._models, _PLAIN, sampling)
        for attempt in range(_ATTEMPTS):
            seeds = [derive_seed(seed, job.id, "prompt", attempt) for job in jobs]
            requests = [Request(opening, self._max_prompt_tokens, each) for each in seeds]
            for job, (text, _) in zip(jobs, self._generate(method, requests, bar), strict=True):
                job.script = [{"role": "user", "content": text}] if text else []
            jobs = [job for job in jobs if not job.script]
        for job in jobs:
            self.skipped.add(job.where, "the target wrote only empty prompts; give --prompts")

    def _answer_next_turn(self, jobs: Sequence[_Job], bar: Any) -> bool:
        method, waiting, requests = self._answering, [], []
        for job in jobs:
            roles = [message["role"] for message in job.script]
            if "user" not in roles:
                continue
            end = roles.index("user") + 1
            turn, job.script = job.script[:end], job.script[end:]
            try:
                prompt = self._chat.prompt(job.messages + turn)
                method.stops.check_prompt(prompt)
            except EagleError as error:
                job.script = []
                if not job.messages:  # otherwise the turns so far are kept
                    self.skipped.add(job.where, error)
                continue
            job.messages += turn
            seed = derive_seed(method.sampling.seed, job.id, len(job.messages))
            requests.append(Request(prompt, method.sampling.max_new_tokens, seed))
            waiting.append(job)
        for job, (text, reason) in zip(waiting, self._generate(method, requests, bar), strict=True):
            job.messages.append({"role": "assistant", "content": text})
            job.stop_reason = reason
        return bool(waiting)

    def _generate(
        self, method: Method, requests: Sequence[Request], bar: Any
    ) -> list[tuple[str, str | None]]:
        if not requests:
            return []
        generations = method.engine.generate(requests, on_round=lambda: bar.update(0))
        stops = method.stops.strings
        return [(answer_text(self._chat, g, stops).strip(), g.stop_reason) for g in generations]

    def _record(self, job: _Job) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "id": job.id,
            "messages": job.messages,
            "stop_reason": job.stop_reason,
            "asked": job.asked,
            "made_with": self._made_with,
        }


def _is_done(job: _Job, done: dict[int, str | None], path: Path) -> bool:
    require(
        done.get(job.id, job.asked) == job.asked,
        f"{path} answers other prompts than {job.where}; choose another --output",
    )
    return job.id in done
