"""Run `eagle distill`: append to the output file, in order, the conversations that it lacks.

With n processes (ranks), each answers every n-th conversation, and rank 0 writes them all.

Nothing is left out in silence. A prompt that gets no answer is skipped, and a conversation that
fails partway is kept up to its last answer. Both are counted and named, even when a later run
resumes the file.
"""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, TypedDict

from tqdm import tqdm

from eagle.backends.devices import find_device, require_devices
from eagle.conversations.image_parts import as_stored
from eagle.errors import require
from eagle.evaluation.run.ranks import Ranks, launch, was_launched
from eagle.models.loaded import Models
from eagle.train.distilling.jobs import Answerer, Job, count_jobs, read_jobs
from eagle.train.distilling.local import LocalAnswerer
from eagle.train.distilling.omissions import Counts, Omissions
from eagle.train.distilling.served import ServedAnswerer
from eagle.train.distilling.stored_lines import (
    WrittenConversation,
    open_for_appending,
    settings_of_first_conversation,
)
from eagle.train.options import DistillOptions
from eagle.utils.appending import append_records
from eagle.utils.files import exclusive
from eagle.utils.progress import progress_bar, stage

_CONVERSATIONS_PER_WRITE = 32  # Each write also syncs the file to the disk.
_LIMIT_OF_STOP_REASON = {
    "max_new_tokens": "the limit of tokens",
    "context_limit": "the end of the context",
}

_log = logging.getLogger(__name__)


class _Result(TypedDict):
    """A finished job in the form of JSON, which is how a rank sends it to rank 0."""

    location: str  # This is the file and line of the job's prompt, for use in messages.
    num_turns: int
    stop_reasons: list[str]  # There is one for each turn that was answered.
    refusal: str | None  # This says why a turn got no answer, such as a prompt that is too long.
    record: dict[str, Any] | None  # This is the output's line, or None if there is no answer.


def run_distillation(options: DistillOptions, models: Models | None = None) -> Counts | None:
    """Write the conversations, and return their counts on rank 0 and None on other ranks.

    `models` holds the target, if it is already loaded.
    """
    path = options.output
    ranks = Ranks()
    require(not path.is_dir(), f"--output {path} is a folder")
    # The answerer is made before any process is launched, so that a mistake is reported only once.
    answerer = _make_answerer(options, models, ranks)
    if options.num_gpus_total > 1 and not was_launched():
        if not options.client.server:
            device = find_device(options.target.device)
            require_devices(device.type, options.num_gpus_total, asked_by="--num-gpus-total")
        return launch(options.num_gpus_total, run_distillation, options)

    omissions = Omissions(is_quiet=ranks.rank > 0)
    with ExitStack() as cleanup:
        if ranks.rank == 0:
            cleanup.enter_context(exclusive(path))
        num_written = _add_missing_conversations(options, answerer, ranks, omissions)
        if ranks.rank > 0:
            return None
        omissions.save_beside(path)

    counts = omissions.counts(num_written)
    require(num_written, f"no conversation was written, and {counts.skipped} were skipped")
    return counts


def _make_answerer(options: DistillOptions, models: Models | None, ranks: Ranks) -> Answerer:
    # When a file is resumed, these are the settings with which its first conversation was written.
    earlier_settings = settings_of_first_conversation(options.output)
    if options.client.server:
        with stage("contacting the server"):
            return ServedAnswerer(options, earlier_settings)
    if models is None:
        with stage(f"opening {options.target.base_model_path}"):
            models = Models(replace(options.target, device=ranks.device(options.target.device)))
    return LocalAnswerer(models, options, earlier_settings)


def _add_missing_conversations(
    options: DistillOptions, answerer: Answerer, ranks: Ranks, omissions: Omissions
) -> int:
    """Answer the jobs that the output lacks. Return how many conversations it then holds."""
    settings = answerer.made_with  # These decide the text, and every line of the file records them.
    # Rank 0 reads the file, and sends its conversations to the other ranks as lists of fields.
    stored = ranks.broadcast_from_rank_0(lambda: open_for_appending(options.output, settings))
    conversations = [WrittenConversation(*fields) for fields in stored]
    written_by_id = {conversation.id: conversation for conversation in conversations}

    pending_jobs = _pending_jobs(options, written_by_id, omissions)
    jobs_of_this_rank = islice(pending_jobs, ranks.rank, None, ranks.count)
    total = count_jobs(options)
    with progress_bar("distilling", total, "conversation", done=len(written_by_id)) as bar:

        def show_waiting(num_finished: int) -> None:
            """Show how many finished jobs cannot be written until an earlier job finishes."""
            bar.set_postfix_str(f"{num_finished} more finished", refresh=False)
            bar.update(0)  # This redraws the bar.

        finished_jobs = answerer.answer(jobs_of_this_rank, on_wait=show_waiting)
        results = ranks.merge(_result_of(job, settings, options.output) for job in finished_jobs)
        num_added = _append_results(options.output, results, omissions, bar)
    return len(written_by_id) + num_added


def _pending_jobs(
    options: DistillOptions, written_by_id: dict[int, WrittenConversation], omissions: Omissions
) -> Iterator[Job]:
    """Yield the jobs that the output file lacks.

    Conversations that the file holds only in part are recorded in `omissions`.
    """
    for job in read_jobs(options, omissions.skipped):
        written = written_by_id.get(job.id)
        if written is None:
            yield job
            continue
        # The prompt's hash must match. Version 1 of the file format computed that hash differently,
        # so both ways are accepted.
        require(
            written.prompt_digest in (job.prompt_digest, job.format_1_digest),
            f"{options.output} answers different prompts from {job.location}; "
            "choose another --output",
        )
        omissions.note_turns(
            job.location,
            num_answers=written.num_answers,
            num_turns=len(job.script.turns),
            cause=written.ended_early if written.ended_early else "the file does not say why",
        )


def _result_of(job: Job, generation_settings: dict[str, Any], output: Path) -> _Result:
    record = None
    if job.answers:
        record = job.record(generation_settings)
        record["messages"] = as_stored(record["messages"], output)
    return _Result(
        location=job.location,
        num_turns=len(job.script.turns),
        stop_reasons=job.stop_reasons,
        refusal=job.refusal,
        record=record,
    )


def _append_results(
    path: Path, results: Iterator[_Result], omissions: Omissions, bar: "tqdm[Any]"
) -> int:
    """Append each result that has an answer to the file, and return how many were appended."""
    num_added = 0
    stop_reasons = Counter[str]()
    unsaved_records: list[dict[str, Any]] = []
    try:
        for result in results:
            bar.set_postfix_str("", refresh=False)
            bar.update()
            if result["record"] is None:
                omissions.skipped.add(result["location"], result["refusal"])
                continue

            omissions.note_turns(
                result["location"],
                num_answers=len(result["stop_reasons"]),
                num_turns=result["num_turns"],
                cause=result["refusal"],
            )
            stop_reasons.update(result["stop_reasons"])
            unsaved_records.append(result["record"])
            num_added += 1

            if len(unsaved_records) == _CONVERSATIONS_PER_WRITE:
                # `unsaved_records` is emptied before the write. If the write fails, the `finally`
                # block then does not append the same records again.
                records = unsaved_records
                unsaved_records = []
                append_records(path, records)
    finally:
        # Finished conversations are kept even if a server fails or the user interrupts the run.
        if unsaved_records:
            append_records(path, unsaved_records)

    _log_cut_answers(stop_reasons)
    return num_added


def _log_cut_answers(stop_reasons: Counter[str]) -> None:
    for reason, limit in _LIMIT_OF_STOP_REASON.items():
        if stop_reasons[reason]:
            message = "%s cut %d of the %d new answers short"
            _log.info(message, limit, stop_reasons[reason], stop_reasons.total())
