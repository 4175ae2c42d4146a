"""Append the conversations that a file lacks, in order. Ranks share them, and rank 0 writes."""

import logging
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
from eagle.targets.devices import find_device
from eagle.targets.models import Models
from eagle.train.data.skipped import Skipped
from eagle.train.distilling.jobs import OWN_PROMPTS, Answerer, Job, read_jobs
from eagle.train.distilling.local import LocalAnswerer
from eagle.train.distilling.served import ServedAnswerer
from eagle.train.options import DistillOptions
from eagle.utils.appending import append_records, prepare_to_append
from eagle.utils.files import exclusive
from eagle.utils.records import stream_records
from eagle.utils.terminal import progress_bar

_AT_ONCE = 32  # The file is appended to and synced after this many conversations.


class Counts(NamedTuple):
    written: int  # All that the file now holds.
    skipped: int


class _Written(BaseModel):
    format_version: int | None = None
    id: Any = None
    asked: str | None = None
    made_with: dict[str, Any] | None = None


def run_distillation(options: DistillOptions, models: Models | None = None) -> Counts | None:
    """Only rank 0 returns the counts. `models` is the target, if it is already loaded."""
    path, ranks = options.output, Ranks()
    require(not path.is_dir(), f"--output {path} is a folder")
    answerer = _answerer(options, models, ranks)
    if options.num_gpus_total > 1 and not was_launched():
        if not options.client.server and find_device(options.target.device).type == "cuda":
            find_device(f"cuda:{options.num_gpus_total - 1}", asked_by="--num-gpus-total")
        return launch(options.num_gpus_total, run_distillation, options)
    skipped = Skipped(shown=0) if ranks.rank else Skipped()
    with ExitStack() as cleanup:
        if ranks.rank == 0:
            cleanup.enter_context(exclusive(path))
        done = dict(ranks.agree(lambda: _read_done(path, answerer.made_with)))
        pending = (job for job in read_jobs(options, skipped) if not _is_done(job, done, path))
        own = answerer.answer(islice(pending, ranks.rank, None, ranks.count))
        results = ranks.merge(_result(job, answerer.made_with) for job in own)
        total = options.count or (None if options.prompts else OWN_PROMPTS)
        written = _write(path, results, skipped, len(done), total)
    if ranks.rank:
        return None
    require(written, f"no conversation was written, and {len(skipped.rows)} were skipped")
    return Counts(written, len(skipped.rows))


def _answerer(options: DistillOptions, models: Models | None, ranks: Ranks) -> Answerer:
    if options.client.server:
        return ServedAnswerer(options)
    models = models or Models(replace(options.target, device=ranks.device(options.target.device)))
    lines = (
        stream_records(options.output, _Written, lambda _: None) if options.output.exists() else []
    )
    return LocalAnswerer(models, options, next((line.made_with or {} for _, line in lines), {}))


def _result(job: Job, made_with: dict[str, Any]) -> dict[str, Any]:
    return job.record(made_with) if job.answers else {"where": job.where, "refusal": job.refusal}


def _write(
    path: Path, results: Iterator[dict[str, Any]], skipped: Skipped, count: int, total: int | None
) -> int:
    records, cut = list[dict[str, Any]](), 0
    with progress_bar("distilling", total, "conversation", done=count) as bar:
        try:
            for result in results:
                bar.update()
                if "refusal" in result:
                    skipped.add(result["where"], result["refusal"])
                    continue
                records.append(result)
                count, cut = count + 1, cut + (result["stop_reason"] == "max_new_tokens")
                if len(records) == _AT_ONCE:
                    full, records = records, []
                    append_records(path, full)
        finally:  # What has ended is kept, also if a server fails or the user interrupts.
            if records:
                append_records(path, records)
    if cut:
        logging.getLogger(__name__).info("the limit of tokens cut %d conversations short", cut)
    return count


def _read_done(path: Path, made_with: dict[str, Any]) -> list[tuple[int, str | None]]:
    done, torn = [], list[str]()
    for _, line in stream_records(path, _Written, torn.append) if path.exists() else ():
        require(
            line.format_version in range(1, DISTILLED_FORMAT_VERSION + 1)
            and line.made_with
            and type(line.id) is int,
            f"{path} was not written by this version's eagle distill; choose another --output",
        )
        changed = changed_options(distillation_options(line.made_with or {}), made_with)
        require(
            not changed,
            f"{path} was made with a different {some_of(changed)}; choose another --output",
        )
        done.append((line.id, line.asked))
    prepare_to_append(path, torn=bool(torn))
    return done


def _is_done(job: Job, done: dict[int, str | None], path: Path) -> bool:
    require(
        done.get(job.id, job.asked) in (job.asked, job.asked_in_format_1),
        f"{path} answers different prompts from {job.where}; choose another --output",
    )
    return job.id in done
