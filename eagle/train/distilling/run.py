"""Append the conversations that a file lacks, in order. Ranks share them, and rank 0 writes.

Nothing is left out in silence. A prompt that gets no answer is skipped, and a conversation that
loses its later turns is kept as far as it got. Both are counted and named, also when a later run
resumes the file.
"""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel

from eagle.conversations.schema import DISTILLED_FORMAT_VERSION
from eagle.errors import require, some_of
from eagle.evaluation.run.ranks import Ranks, launch, was_launched
from eagle.migrations import changed_options, distillation_options
from eagle.models.devices import find_device
from eagle.models.loaded import Models
from eagle.train.distilling.jobs import OWN_PROMPTS, Answerer, Job, read_jobs
from eagle.train.distilling.local import LocalAnswerer
from eagle.train.distilling.omissions import Counts, Omissions
from eagle.train.distilling.served import ServedAnswerer
from eagle.train.options import DistillOptions
from eagle.utils.appending import append_records, prepare_to_append
from eagle.utils.files import exclusive
from eagle.utils.records import stream_records
from eagle.utils.terminal import progress_bar

_AT_ONCE = 32  # The file is appended to and synced after this many conversations.
_LIMITS = {"max_new_tokens": "the limit of tokens", "context_limit": "the end of the context"}


class _StoredLine(BaseModel):
    """The fields of a line by which a run is resumed."""

    format_version: int | None = None
    id: Any = None
    messages: Any = None
    asked: str | None = None
    ended_early: str | None = None
    made_with: dict[str, Any] | None = None


class _Done(NamedTuple):
    """What a resumed run remembers of a conversation that the file already holds."""

    asked: str | None
    answer_count: int
    ended_early: str | None


def run_distillation(options: DistillOptions, models: Models | None = None) -> Counts | None:
    """Only rank 0 returns the counts. `models` is the target, if it is already loaded."""
    path = options.output
    ranks = Ranks()
    require(not path.is_dir(), f"--output {path} is a folder")
    answerer = _answerer(options, models, ranks)
    if options.num_gpus_total > 1 and not was_launched():
        if not options.client.server and find_device(options.target.device).type == "cuda":
            find_device(f"cuda:{options.num_gpus_total - 1}", asked_by="--num-gpus-total")
        return launch(options.num_gpus_total, run_distillation, options)
    omissions = Omissions(is_quiet=ranks.rank > 0)
    with ExitStack() as cleanup:
        if ranks.rank == 0:
            cleanup.enter_context(exclusive(path))
        stored = ranks.agree(lambda: _read_done(path, answerer.made_with))
        done = {job_id: _Done(*fields) for job_id, fields in stored}
        pending = _pending_jobs(options, done, omissions)
        ended = answerer.answer(islice(pending, ranks.rank, None, ranks.count))
        results = ranks.merge(_result(job, answerer.made_with) for job in ended)
        total = options.count or (None if options.prompts else OWN_PROMPTS)
        written = _write(path, results, omissions, len(done), total)
        if ranks.rank:
            return None
        omissions.save_beside(path)
    counts = omissions.counts(written)
    require(written, f"no conversation was written, and {counts.skipped} were skipped")
    return counts


def _answerer(options: DistillOptions, models: Models | None, ranks: Ranks) -> Answerer:
    begun = _begun_with(options.output)
    if options.client.server:
        return ServedAnswerer(options, begun)
    models = models or Models(replace(options.target, device=ranks.device(options.target.device)))
    return LocalAnswerer(models, options, begun)


def _begun_with(path: Path) -> dict[str, Any]:
    """Return what the file's first conversation was made with, or nothing for a new file."""
    if path.exists():
        for _, line in stream_records(path, _StoredLine, lambda torn_line: None):
            return line.made_with or {}
    return {}


def _pending_jobs(
    options: DistillOptions, done: dict[int, _Done], omissions: Omissions
) -> Iterator[Job]:
    """Yield the jobs that the file lacks, and note those that it holds only in part."""
    for job in read_jobs(options, omissions.skipped):
        if job.id not in done:
            yield job
            continue
        stored = done[job.id]
        require(
            stored.asked in (job.asked, job.asked_in_format_1),
            f"{options.output} answers different prompts from {job.where}; choose another --output",
        )
        omissions.note_turns(
            job.where,
            answered=stored.answer_count,
            asked=len(job.script.turns),
            cause=stored.ended_early or "the file does not say why",
        )


def _result(job: Job, made_with: dict[str, Any]) -> dict[str, Any]:
    """Describe an ended job in JSON, which is how ranks send their results to rank 0."""
    return {
        "where": job.where,
        "turns": len(job.script.turns),
        "stop_reasons": job.stop_reasons,
        "refusal": job.refusal,
        "record": job.record(made_with) if job.answers else None,
    }


def _write(
    path: Path,
    results: Iterator[dict[str, Any]],
    omissions: Omissions,
    written: int,
    total: int | None,
) -> int:
    """Append the results to a file that holds `written` conversations. Return its new count."""
    unsaved: list[dict[str, Any]] = []
    stop_reasons = Counter[str]()
    with progress_bar("distilling", total, "conversation", done=written) as bar:
        try:
            for result in results:
                bar.update()
                if result["record"] is None:
                    omissions.skipped.add(result["where"], result["refusal"])
                    continue
                omissions.note_turns(
                    result["where"],
                    answered=len(result["stop_reasons"]),
                    asked=result["turns"],
                    cause=result["refusal"],
                )
                stop_reasons.update(result["stop_reasons"])
                unsaved.append(result["record"])
                written += 1
                if len(unsaved) == _AT_ONCE:
                    # The list is emptied first, so that a failed write is not repeated below.
                    batch = unsaved
                    unsaved = []
                    append_records(path, batch)
        finally:  # What has ended is kept, also if a server fails or the user interrupts.
            if unsaved:
                append_records(path, unsaved)
    for reason, limit in _LIMITS.items():
        if cut := stop_reasons[reason]:
            message = "%s cut %d of the %d new answers short"
            logging.getLogger(__name__).info(message, limit, cut, stop_reasons.total())
    return written


def _read_done(path: Path, made_with: dict[str, Any]) -> list[tuple[int, _Done]]:
    """Check that the file is this run's own, and return the conversations that it holds, by id."""
    done = []
    torn_lines: list[str] = []
    for _, line in stream_records(path, _StoredLine, torn_lines.append) if path.exists() else ():
        require(
            line.format_version in range(1, DISTILLED_FORMAT_VERSION + 1)
            and line.made_with
            and type(line.id) is int
            and isinstance(line.messages, list),
            f"{path} was not written by this version's eagle distill; choose another --output",
        )
        changed = changed_options(distillation_options(line.made_with or {}), made_with)
        require(
            not changed,
            f"{path} was made with a different {some_of(changed)}; choose another --output",
        )
        answer_count = sum(map(_is_answer, line.messages))
        done.append((line.id, _Done(line.asked, answer_count, line.ended_early)))
    prepare_to_append(path, torn=bool(torn_lines))
    return done


def _is_answer(message: object) -> bool:
    return isinstance(message, dict) and message.get("role") == "assistant"
