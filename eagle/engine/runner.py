"""Run the batches of the requests that have started: their prefills, and their rounds."""

from collections.abc import Collection, Iterator, Sequence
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
from eagle.engine.round_log import Details, log_round
from eagle.engine.scheduler import Admitted
from eagle.engine.scoring import Scores, add_scores, wanted_scores
from eagle.engine.stops import Stops
from eagle.engine.stopwatch import Laps, Stopwatch
from eagle.engine.verifier import Verifier
from eagle.logits.processors import Processors


class _Unread(NamedTuple):
    round: Launched
    details: HostCopy[Details] | None
    laps: Laps


@dataclass(eq=False, kw_only=True)
class Runner:
    """`Engine` describes the settings."""

    target: Decoder
    speculation: Speculation | None
    rule: AcceptRule
    processors: Processors
    stops: Stops
    traces: bool
    scores: bool
    taps: Sequence[int] | None
    gives_features: bool  # An ended answer gets its `features`.
    graphs: Graphs | None
    pool: CachePool
    stopwatch: Stopwatch
    # One batch has the requests that speculate, and one has the others.
    batches: dict[bool, Batch] = field(default_factory=dict)
    reading: Prefill | None = None  # A long prompt that is half read.
    _unread: dict[Batch, _Unread] = field(default_factory=dict)

    def held_pages(self) -> Iterator[Page]:
        batches = [*self.batches.values(), *([self.reading.batch] if self.reading else [])]
        return (page for batch in batches for row in batch.features.pages for page in row)

    @property
    def _rows(self) -> int:
        return sum(len(batch.answers) for batch in self.batches.values()) + bool(self.reading)

    def begin(self, group: Sequence[Admitted]) -> Prefill:
        """Make a batch of new requests, and take the pool's pages for their prompts."""
        answers = [each.answer for each in group]
        encoded = [each for answer in answers for each in self._encode(answer)]
        for answer in answers:
            answer.processors = self.processors.start(answer, self.target)
        with self.stopwatch.phase("other"):
            prefill = Prefill(self._new_batch(answers), [each.match for each in group], encoded)
            prefill.batch.features.make_room(max(prefill.left))
            self.pool.shrink(self._rows + len(answers))
        return prefill

    def read(self, prefill: Prefill, most: int | None = None) -> list[Generation]:
        """Read up to `most` tokens. After the last, return the answers that got a first token."""
        answers = prefill.batch.answers
        new = [answer for answer in answers if not answer.tokens]
        with self.stopwatch.phase("other"):
            prefill.read(most)
            if is_done := not any(prefill.left):
                self._start_rounds(prefill)
        seconds = sum(self.stopwatch.read(wait=True).values())
        for answer in answers:
            answer.prefill_time += seconds / len(answers)
        if most:
            self.reading = None if is_done else prefill
        return new if is_done else []

    def restart_drafters(self) -> None:
        """Between two steps, they read the rows anew if a learner or a window needs that."""
        if self.reading or not self.speculation:
            return
        before, self.speculation = self.speculation, self.speculation.latest()
        if has_changed := self.speculation is not before:
            self.pool.forget_drafters()
        batch = self.batches.get(True)
        if batch and batch not in self._unread and (has_changed or batch.has_outgrown_window):
            batch.proposer = self._new_proposer(self.speculation, batch.answers)
            with self.stopwatch.phase("draft"):
                batch.start_drafters()

    def make_room(self) -> bool:
        """Take the pool's pages for the next round. Return whether the pool has enough."""
        for speculates, batch in self.batches.items():
            batch.features.make_room(
                self.speculation.scratch if speculates and self.speculation else 1
            )
        return self.pool.shrink(self._rows)

    def run_rounds(self) -> list[Generation]:
        return [answer for batch in list(self.batches.values()) for answer in self._round(batch)]

    def drop(self, answers: Collection[Generation], *, keep_prefixes: bool) -> None:
        """Take started requests out of their batches, between two steps."""
        if self.reading and self.reading.batch.answers[0] in answers:
            self.reading = None
        for batch in list(self.batches.values()):
            if keep_prefixes:
                self._keep_prefixes(batch, answers)
            self._drop(batch, answers)

    def clear(self) -> None:
        """Forget every batch and prefix. After an error, any of them may be half written."""
        self.batches, self.reading, self._unread = {}, None, {}
        self.pool.clear()
        self.stopwatch.forget()

    def _start_rounds(self, prefill: Prefill) -> None:
        batch, counts = prefill.batch, prefill.emit()
        if (likeliest := wanted_scores(batch.answers, scores=self.scores)) is not None:
            with self.stopwatch.phase(None):
                last = padded(
                    [each.tokens[-1:] or [0] for each in batch.answers], self.target.device
                )
                scores = HostCopy(
                    Scores.of(prefill.output.logits, last, likeliest), last.device
                ).read()
                for row, (answer, count) in enumerate(zip(batch.answers, counts, strict=True)):
                    add_scores(answer, scores, row, count)
        prefill.start_drafters()
        self._keep_prefixes(batch, batch.answers, with_drafters=batch.continues)
        self._release(batch, [each for each in batch.answers if each.stop_reason])
        if batch.answers:
            running = self.batches.setdefault(batch.answers[0].request.speculates, batch)
            if running is not batch:
                running.join(batch)

    def _round(self, batch: Batch) -> Sequence[Generation]:
        """On a GPU the next round is launched first, so that it runs while the host reads."""
        unread = self._unread.pop(batch, None) or self._launch(batch)
        if batch.may_follow(unread.round):
            self._unread[batch] = self._launch(batch, unread.round.ahead)
        round_, stopwatch = unread.round, self.stopwatch
        details = unread.details.read() if unread.details else None
        with stopwatch.phase("other"):
            batch.settle(round_)
            if ended := [answer for answer in batch.answers if answer.stop_reason]:
                self._keep_prefixes(batch, ended)
                self._release(batch, ended)
        details = details or self._details(round_).read()
        stopwatch.put_back(unread.laps)
        seconds = stopwatch.read()
        log_round(round_.result, details, seconds, batch.proposer, traces=self.traces)
        if batch.answers:
            batch.proposer.observe(round_.result, seconds)
        return [each for each, count in zip(round_.answers, round_.counts, strict=True) if count]

    def _launch(self, batch: Batch, ahead: Ahead | None = None) -> _Unread:
        batch.proposer.plan(batch.workload())
        with self.stopwatch.phase("other"):
            round_ = batch.launch(ahead)
        details = self._details(round_) if round_.ahead else None
        return _Unread(round_, details, self.stopwatch.take())

    def _details(self, round_: Launched) -> HostCopy[Details]:
        details = Details.of(round_, traces=self.traces, scores=self.scores)
        return HostCopy(details, self.target.device)

    def _keep_prefixes(
        self, batch: Batch, answers: Collection[Generation], *, with_drafters: bool = True
    ) -> None:
        wanted = set(answers) if self.target.shares_prefixes else set()
        for row, answer in enumerate(batch.answers):
            if answer in wanted:
                self.pool.keep(answer, answer.context, batch.save(row, with_drafters=with_drafters))

    def _release(self, batch: Batch, ended: Sequence[Generation]) -> None:
        for answer in ended if self.gives_features and batch.keeps_features else ():
            row = batch.answers.index(answer)
            answer.features = batch.features.read(slice(row, row + 1))[
                0, :, batch.proposer.speculation.key_value_width :
            ]
        self._drop(batch, ended)

    def _drop(self, batch: Batch, leaving: Collection[Generation]) -> None:
        batch.drop(set(leaving))
        if (
            not batch.answers and batch in self._unread
        ):  # A round ran for nothing, and still counts.
            self.stopwatch.put_back(self._unread.pop(batch).laps)
        self.batches = {key: each for key, each in self.batches.items() if each.answers}

    def _encode(self, answer: Generation) -> list[EncodedInputs]:
        """Have the target encode a request's inputs, if it has any, and record the time taken."""
        request = answer.request
        if request.inputs is None:
            return []
        encoded: list[EncodedInputs] = []
        seconds = self.stopwatch.measure(
            lambda: encoded.append(self.target.encode_inputs(request.token_prompt))
        )
        prompt = encoded[0].prompt
        answer.request = replace(request, prompt=prompt.tokens, inputs=prompt.inputs)
        answer.encoder_time = (answer.encoder_time or 0.0) + seconds
        answer.prefill_time += seconds
        return encoded

    def _new_batch(self, answers: list[Generation]) -> Batch:
        speculation = self.speculation if answers[0].request.speculates else None
        graphs, rows = self.graphs, len(answers)
        cache = self.target.new_cache(rows, self.pool.limits.reserved)
        taps = speculation.taps if speculation else self.taps or ()
        wants_keys = bool(speculation and speculation.key_value_width)
        verifying = self.target, cache, taps, wants_keys, self.rule, self.stopwatch
        verifier = GraphVerifier(*verifying, graphs) if graphs else Verifier(*verifying)
        proposer = self._new_proposer(speculation, answers)
        keeps_features = speculation is not None or self.taps is not None
        features = self.pool.new_rows(rows)
        return Batch(
            answers, proposer, verifier, self.processors, self.stops, features, keeps_features
        )

    def _new_proposer(self, speculation: Speculation | None, answers: list[Generation]) -> Proposer:
        longest = max(answer.length + self.stops.room(answer) for answer in answers)
        drafting = speculation, len(answers), longest, self.stopwatch
        if self.graphs and speculation and speculation.capturable:
            return GraphProposer(*drafting, self.graphs)
        return Proposer(*drafting)
