"""Run the requests that the scheduler has started: first their prefill, and then their rounds.

New requests are prefilled as a separate batch, which then joins a running batch. There are at most
two running batches, because requests that speculate are kept apart from requests that do not.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from eagle.core.pages import Ahead, Page
from eagle.core.records import Generation
from eagle.core.rule import AcceptRule
from eagle.core.target import Decoder, EncodedInputs
from eagle.core.tensors import padded
from eagle.engine.batch import Batch, Launched
from eagle.engine.graph_round import GraphProposer, GraphVerifier
from eagle.engine.graphs import Graphs
from eagle.engine.host_copy import HostCopy
from eagle.engine.pool import CachePool
from eagle.engine.prefill import Prefill
from eagle.engine.proposer import Proposer, Speculation
from eagle.engine.round_log import LoggedTensors, log_round
from eagle.engine.scheduler import Admitted
from eagle.engine.scoring import Scores, add_scores, tempered, top_logprobs_wanted
from eagle.engine.stops import Stops
from eagle.engine.stopwatch import Laps, Stopwatch
from eagle.engine.verifier import Verifier
from eagle.logits.processors import Processors


class _Unsettled(NamedTuple):
    """A round that the device has been given, but whose result the host has not read yet."""

    launched: Launched
    laps: Laps
    """The round's timings so far. Holding them here keeps them apart from the next round's."""
    logged_tensors: HostCopy[LoggedTensors] | None
    """The tensors from which the answers' `Round` records are written, on their way to the host.

    The copy starts at launch if the next round may be launched early, because that round would
    overwrite them. Otherwise this is None.
    """


@dataclass(eq=False, kw_only=True)
class Runner:
    """Holds an engine's batches. The fields that `Engine` also has are documented there."""

    target: Decoder
    speculation: Speculation | None
    rule: AcceptRule
    processors: Processors
    stops: Stops
    traces: bool
    scores: bool
    taps: Sequence[int] | None
    gives_features: bool
    """Whether an answer gets the target's features, in `Generation.features`, when it ends."""
    graphs: Graphs | None
    pool: CachePool
    stopwatch: Stopwatch
    batches: dict[bool, Batch] = field(default_factory=dict)
    """The running batches, by whether their requests speculate."""
    chunked_prefill: Prefill | None = None
    """The unfinished prefill of a long prompt, which runs one chunk at a time."""
    _unsettled: dict[Batch, _Unsettled] = field(default_factory=dict)
    """For each batch, any round that is already launched, but whose result is not read yet."""

    def held_pages(self) -> Iterator[Page]:
        """Yield the pool's pages that the started requests hold. A shared page may repeat."""
        batches = list(self.batches.values())
        if self.chunked_prefill:
            batches.append(self.chunked_prefill.batch)
        for batch in batches:
            # The pool owns the pages that store the target's features, but not the KV cache.
            for row_pages in batch.features.pages:
                yield from row_pages

    @property
    def _row_count(self) -> int:
        running = sum(len(batch.answers) for batch in self.batches.values())
        return running + 1 if self.chunked_prefill else running

    def begin_prefill(self, group: Sequence[Admitted]) -> Prefill:
        """Make a batch of new requests, and reserve pages in the pool for their prompts."""
        answers = [admitted.answer for admitted in group]
        encoded_inputs = {
            answer: self._encode_inputs(answer) for answer in answers if answer.request.inputs
        }
        for answer in answers:
            if self.target.reads_images and answer.encoder_time is None:
                answer.encoder_time = 0.0  # A turn without a new image still counts in the totals.
            answer.processors = self.processors.start(answer, self.target)

        with self.stopwatch.phase("other"):
            batch = self._new_batch(answers, encoded_inputs)
            prefill = Prefill(batch, [admitted.match for admitted in group])
            # `batch.features` has a page for each page of the KV cache, so the pool counts only the
            # features' pages.
            max_tokens_to_run = max(prefill.remaining)
            batch.features.make_room(max_tokens_to_run)
            # If the new pages put the pool over its limit, it drops cached prefixes.
            running_rows = self._row_count + len(answers)
            self.pool.drop_prefixes_to_fit(running_rows)
        return prefill

    def run_prefill(self, prefill: Prefill, max_tokens: int | None = None) -> list[Generation]:
        """Run a whole prefill, or only its next chunk of `max_tokens` tokens.

        If the prefill is then finished, return its new answers. An answer that was resumed after a
        preemption is not new. If the prefill is unfinished, return an empty list.
        """
        answers = prefill.batch.answers
        new_answers = [answer for answer in answers if not answer.tokens]
        for answer, image in prefill.next_images(max_tokens):
            with self._adding_encoder_time(answer):
                prefill.add_encoded(self.target.encode_image(image))
        with self.stopwatch.phase("other"):
            prefill.run(max_tokens)
            is_finished = not any(prefill.remaining)
            if is_finished:
                self._finish_prefill(prefill)

        seconds = sum(self.stopwatch.read(wait=True).values())
        for answer in answers:
            answer.prefill_time += seconds / len(answers)
        if max_tokens:
            self.chunked_prefill = None if is_finished else prefill
        return new_answers if is_finished else []

    def restart_drafters(self) -> None:
        """If necessary, reset the drafters and have them read the running texts from the start.

        That is necessary when training during decoding has produced a new drafter, or when a text
        has outgrown the window that the head may read.
        """
        if not self.speculation:
            return
        if self.chunked_prefill:
            # A request is partway through its prefill, and will join the running batch with the
            # current drafters. The restart waits until it has joined.
            return
        latest = self.speculation.latest()  # This is a new object only if a drafter is new.
        has_new_drafter = latest is not self.speculation
        if has_new_drafter:
            self.speculation = latest
            self.pool.forget_drafters()

        # The key True selects the batch of the requests that speculate.
        batch = self.batches.get(True)
        # A batch whose next round is already launched cannot be restarted during that round.
        if batch is None or batch in self._unsettled:
            return
        if has_new_drafter or batch.has_outgrown_window:
            batch.proposer = self._new_proposer(self.speculation, batch.answers)
            with self.stopwatch.phase("draft"):
                batch.start_drafters()

    def make_room(self) -> bool:
        """Reserve the pages for the next round, and return whether the pool is within its limit.

        If the pool is over its limit, it first drops cached prefixes.
        """
        for speculates, batch in self.batches.items():
            # Each row needs a slot for each node of its tree. Plain decoding has only the root.
            slots_per_row = self.speculation.scratch if speculates and self.speculation else 1
            # `batch.features` stores the target's hidden states. It has a page for each page of the
            # KV cache, so the pool counts only the features' pages.
            batch.features.make_room(slots_per_row)
        return self.pool.drop_prefixes_to_fit(rows=self._row_count)

    def run_rounds(self) -> list[Generation]:
        """Run one round of each batch, and return the answers that got tokens."""
        changed = []
        for batch in list(self.batches.values()):
            changed += self._run_round(batch)
        return changed

    def drop(self, answers: Collection[Generation], *, keep_prefixes: bool) -> None:
        """Take started requests out of their batches, between two steps."""
        # A prefill that runs in chunks has exactly one request.
        if self.chunked_prefill and self.chunked_prefill.batch.answers[0] in answers:
            self.chunked_prefill = None
        for batch in list(self.batches.values()):
            if keep_prefixes:
                self._keep_prefixes(batch, answers)
            self._drop_rows(batch, answers)

    def clear(self) -> None:
        """Forget every batch and prefix. After an error, any of them may be only partly written."""
        self.batches = {}
        self.chunked_prefill = None
        self._unsettled = {}
        self.pool.clear()
        self.stopwatch.forget()

    def _finish_prefill(self, prefill: Prefill) -> None:
        """Emit the first tokens, start the drafters, and add the rows to a running batch."""
        batch = prefill.batch
        emitted_counts = prefill.emit_first_tokens()
        self._score_first_tokens(prefill, emitted_counts)
        prefill.start_drafters()
        # If every answer has already ended, the drafters did not read the prompts, and so have no
        # state to keep.
        has_unfinished_answers = batch.continues
        self._keep_prefixes(batch, batch.answers, with_drafters=has_unfinished_answers)
        self._release(batch, [answer for answer in batch.answers if answer.stop_reason])
        if not batch.answers:
            return

        # Either all the requests of a batch speculate, or none does.
        speculates = batch.answers[0].request.speculates
        if speculates in self.batches:
            self.batches[speculates].join(batch)
        else:
            self.batches[speculates] = batch

    def _score_first_tokens(self, prefill: Prefill, counts: Sequence[int]) -> None:
        """Record the first tokens' log-probabilities, if the engine or a request asks for them.

        `counts` holds the number of tokens, 0 or 1, that each row has just emitted.
        """
        answers = prefill.batch.answers
        top_logprobs = top_logprobs_wanted(answers, scores_every_answer=self.scores)
        if top_logprobs is None:
            return
        with self.stopwatch.phase(None):  # The time inside is not counted.
            device = self.target.device
            # An answer without any token gets the placeholder 0. Its count is 0, so the
            # placeholder's score is never recorded.
            tokens = padded([answer.tokens[-1:] or [0] for answer in answers], device)
            logits = tempered(prefill.output.logits, answers)
            scores = HostCopy(Scores.of(logits, tokens, top_logprobs), device).read()
            for row, (answer, count) in enumerate(zip(answers, counts, strict=True)):
                add_scores(answer, scores, row, count)

    def _run_round(self, batch: Batch) -> list[Generation]:
        """Run one round of a batch, read its result and log it. Return the answers that got tokens.

        If the GPU can run ahead of the host, the next round is launched before this round's result
        is read. The GPU then works on the next round while the host processes that result.
        """
        unsettled = self._unsettled.pop(batch, None)
        if unsettled is None:
            unsettled = self._launch(batch)
        launched = unsettled.launched
        if batch.may_launch_after(launched):
            # The next round starts from `launched.ahead`, this round's result on the device.
            self._unsettled[batch] = self._launch(batch, launched.ahead)

        # The log's tensors are fetched outside the timed block. If `_launch` has begun to copy them
        # to the host, they are read before the block. If not, they are copied after it.
        logged_tensors = unsettled.logged_tensors.read() if unsettled.logged_tensors else None
        with self.stopwatch.phase("other"):
            batch.settle(launched)  # This adds the accepted tokens to the answers and the caches.
            ended = [answer for answer in batch.answers if answer.stop_reason]
            if ended:
                self._keep_prefixes(batch, ended)
                self._release(batch, ended)
        if logged_tensors is None:
            logged_tensors = self._copy_for_log(launched).read()

        # `_launch` set this round's timings aside, to keep them apart from the next round's. They
        # now go back into the stopwatch, to be summed.
        self.stopwatch.put_back(unsettled.laps)
        seconds = self.stopwatch.read()
        result = launched.result
        log_round(result, logged_tensors, seconds, batch.proposer, traces=self.traces)
        if batch.answers:
            batch.proposer.observe(result, seconds)
        return [
            answer for answer, count in zip(result.answers, result.counts, strict=True) if count
        ]

    def _launch(self, batch: Batch, ahead: Ahead | None = None) -> _Unsettled:
        batch.proposer.plan(batch.workload())
        with self.stopwatch.phase("other"):
            launched = batch.launch(ahead)
        logged_tensors = self._copy_for_log(launched) if launched.ahead else None
        return _Unsettled(launched, self.stopwatch.take(), logged_tensors)

    def _copy_for_log(self, launched: Launched) -> HostCopy[LoggedTensors]:
        tensors = LoggedTensors.of(launched, traces=self.traces, scores=self.scores)
        return HostCopy(tensors, self.target.device)

    def _keep_prefixes(
        self, batch: Batch, answers: Collection[Generation], *, with_drafters: bool = True
    ) -> None:
        """Add the texts of those `answers` that are in `batch` to the pool's prefix cache."""
        if not self.target.shares_prefixes:
            return
        answer_set = set(answers)
        for row, answer in enumerate(batch.answers):
            if answer in answer_set:
                prefix = batch.save(row, with_drafters=with_drafters)
                self.pool.keep(answer, prefix)

    def _release(self, batch: Batch, ended: Sequence[Generation]) -> None:
        """Take ended answers out of their batch. With `gives_features`, attach their features."""
        if self.gives_features and batch.keeps_features:
            key_value_width = batch.proposer.speculation.key_value_width
            for answer in ended:
                row = batch.answers.index(answer)
                stored = batch.features.read(slice(row, row + 1))[0]
                # Any keys and values are stored in front of the features, and are left out.
                answer.features = stored[:, key_value_width:]
        self._drop_rows(batch, ended)

    def _drop_rows(self, batch: Batch, leaving: Collection[Generation]) -> None:
        batch.drop(set(leaving))
        if not batch.answers and batch in self._unsettled:
            # The batch's next round was already launched, and will now never be read. Its timings
            # were set aside at its launch. They go back into the stopwatch, so that they still
            # count.
            self.stopwatch.put_back(self._unsettled.pop(batch).laps)
        self.batches = {
            speculates: running for speculates, running in self.batches.items() if running.answers
        }

    @contextmanager
    def _adding_encoder_time(self, answer: Generation) -> Iterator[None]:
        """Add the time of the body to an answer's `encoder_time` and to its `prefill_time`."""
        with self.stopwatch.measuring() as measurement:
            yield
        answer.encoder_time = (answer.encoder_time or 0.0) + measurement.seconds
        answer.prefill_time += measurement.seconds

    def _encode_inputs(self, answer: Generation) -> EncodedInputs:
        """Encode a request's source text or recording."""
        with self._adding_encoder_time(answer):
            encoded = self.target.encode_inputs(answer.request.token_prompt)
        # The target may have added to the prompt, as Whisper adds the language that it detects.
        prompt = encoded.prompt
        answer.request = replace(answer.request, prompt=prompt.tokens, inputs=prompt.inputs)
        return encoded

    def _new_batch(
        self, answers: list[Generation], encoded_inputs: dict[Generation, EncodedInputs]
    ) -> Batch:
        # Either all the requests of a batch speculate, or none does.
        speculation = self.speculation if answers[0].request.speculates else None
        return Batch(
            answers=answers,
            verifier=self._new_verifier(speculation, len(answers)),
            proposer=self._new_proposer(speculation, answers),
            processors=self.processors,
            stops=self.stops,
            features=self.pool.new_rows(len(answers)),
            keeps_features=speculation is not None or self.taps is not None,
            encoded_inputs=encoded_inputs,
        )

    def _new_verifier(self, speculation: Speculation | None, rows: int) -> Verifier:
        plain_taps = self.taps or ()
        tokens_to_preallocate = self.pool.limits.reserved
        verifier = Verifier(
            target=self.target,
            cache=self.target.new_cache(rows, tokens_to_preallocate),
            taps=speculation.taps if speculation else plain_taps,
            wants_keys_and_values=speculation is not None and speculation.key_value_width > 0,
            rule=self.rule,
            stopwatch=self.stopwatch,
        )
        if self.graphs:
            return GraphVerifier(**vars(verifier), graphs=self.graphs)
        return verifier

    def _new_proposer(self, speculation: Speculation | None, answers: list[Generation]) -> Proposer:
        rows = len(answers)
        max_row_tokens = max(answer.length + self.stops.room(answer) for answer in answers)
        if self.graphs and speculation and speculation.capturable:
            return GraphProposer(speculation, rows, max_row_tokens, self.stopwatch, self.graphs)
        return Proposer(speculation, rows, max_row_tokens, self.stopwatch)
