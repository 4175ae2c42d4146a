"""The one decoding loop. Plain decoding is a tree of one node; one prompt is a batch of one."""

import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from eagle._errors import require
from eagle.core._block import Block, take
from eagle.core._controller import Clock, Workload
from eagle.core._drafter import Committed
from eagle.core._noise import Noise
from eagle.core._protocols import AcceptRule, Decoder
from eagle.core._records import Generation, Request, Round
from eagle.core._sampling import Sampler
from eagle.core._tree import Tree
from eagle.engine._prefilling import groups, prefill, reusable, slots_needed
from eagle.engine._speculation import Proposer, Speculation
from eagle.engine._stopping import Stops
from eagle.engine._walks import read_walks, trace

Script = Generator[Request, Generation, None]  # a conversation: it asks, and is sent each answer
_REFILL_SHARE = 16  # newcomers wait for this part of the rows, to share a prefill


@dataclass(frozen=True)
class Engine:
    target: Decoder
    speculation: Speculation | None
    accept: AcceptRule
    sampler: Sampler
    stops: Stops
    # Neither of these is in the timings.
    traces: bool = False  # keep each round's tree
    scores: bool = False  # sum the output's log-probability under the target
    clock: Clock = time.perf_counter
    taps: Sequence[int] = ()  # whose inputs to remember, where no drafter decides that

    def generate(
        self, requests: Sequence[Request], on_round: Callable[[], object] = lambda: None
    ) -> list[Generation]:
        steps = self.stream(requests)
        generations = next(steps)
        for _ in steps:
            on_round()
        return generations

    @torch.inference_mode()
    def stream(self, requests: Sequence[Request]) -> Iterator[list[Generation]]:
        """Yield the same growing answers after the prefill and after each round.

        Time that the caller spends between two yields is in none of the records.
        """
        generations = [self._admit(request) for request in requests]
        batch = self._refilled(None, generations)
        yield generations
        while batch and batch.rows:
            batch.run_round()
            yield generations

    @torch.inference_mode()
    def converse(self, scripts: Iterable[Script], rows: int) -> Iterator[None]:
        """Run `rows` scripts at a time; when one ends, the next takes its row. Yield each round."""
        unstarted, batch = iter(scripts), None
        asking: list[tuple[Script, Generation]] = []
        answered: list[tuple[Script, Generation | None]] = []
        while True:
            free = rows - len(asking)
            if not asking or (self._joins and free * _REFILL_SHARE >= rows):
                new: list[tuple[Script, Generation]] = []
                while len(new) < free:
                    script, answer = answered.pop(0) if answered else (next(unstarted, None), None)
                    if script is None:
                        break
                    with suppress(StopIteration):
                        request = script.send(answer) if answer else next(script)
                        new.append((script, self._admit(request)))
                batch = self._refilled(batch, [generation for _, generation in new])
                asking += new
            if not asking:
                return
            if batch and batch.rows:
                batch.run_round()
            answered += [pair for pair in asking if pair[1].stop_reason]
            asking = [pair for pair in asking if not pair[1].stop_reason]
            yield

    @property
    def _joins(self) -> bool:
        return self.speculation is None or self.speculation.joins

    def _refilled(self, batch: "_Batch | None", rows: Sequence[Generation]) -> "_Batch | None":
        unfinished = [row for row in rows if row.stop_reason is None]
        for group in groups(unfinished) if self._joins or not unfinished else [unfinished]:
            host = batch if batch and batch.rows else None
            newcomers = _Batch(self, group, host)
            batch = host or newcomers
        return batch

    def _admit(self, request: Request) -> Generation:
        self.stops.check_prompt(request.prompt)
        require(request.max_new_tokens >= 0, "max_new_tokens must be 0 or more")
        require(
            min(request.prompt) >= 0 and max(request.prompt) < self.target.vocab_size,
            f"the prompt has ids outside the model's vocabulary of {self.target.vocab_size}",
        )
        if not request.max_new_tokens:
            return Generation(request, stop_reason="max_new_tokens")
        return Generation(request, reused_tokens=reusable(request))


class _Batch:
    """The rows still at work. Their caches hold every token but the last, the next tree's root."""

    def __init__(self, engine: Engine, rows: list[Generation], host: "_Batch | None") -> None:
        """Prefill `rows`. With a `host`, they then go on as rows of that batch."""
        self.engine, self.rows = engine, rows
        started = self._now()
        longest = max(row.length + engine.stops.room(row) for row in rows)
        speculation = engine.speculation
        capacity = longest + (1 + speculation.policy.nodes if speculation else 1)
        slots = slots_needed([row.request for row in rows])
        self.cache = engine.target.new_cache(len(rows), slots if host else max(slots, capacity))
        self.proposer = Proposer(speculation, len(rows), longest) if speculation else None
        self.taps = speculation.taps if speculation else engine.taps
        self._features: list[list[Tensor]] = [[] for _ in rows]  # of the rows to be remembered
        logits, first = self._prefill()
        if host and self.rows:
            host._join(self, capacity)
        elapsed = self._now() - started
        for row in rows:
            row.prefill_time = elapsed / len(rows)
        if engine.scores:
            _score(rows, logits, first, [1] * len(rows))

    def run_round(self) -> None:
        engine, proposer, rows = self.engine, self.proposer, self.rows
        thresholds = [each.threshold for each in proposer.schedules] if proposer else []
        if proposer and proposer.controller:
            context = max(row.length for row in rows)
            workload = Workload(len(rows), context, not engine.sampler.is_greedy)
            proposer.controller.prepare(workload, self._time_verifying)
        started = self._now()
        noise = self._noise()
        tree = self._draft(noise)
        drafted = self._now()
        features, logits = engine.target.verify(tree.tokens, tree.block(), self.cache, self.taps)
        verified = self._now()

        verdict = engine.accept(tree, logits, engine.sampler, noise)
        path = tree.path_to(verdict.last)  # [rows, levels + 1]
        emitted, walks = read_walks(tree, verdict, path)
        counts = [
            engine.stops.append(row, walk.tokens) for row, walk in zip(rows, walks, strict=True)
        ]
        self.cache.commit(path if max(counts) > 1 else None, counts)
        kept = path[:, : max(counts)]
        features = take(features, kept) if tree.levels else features
        self._note(features, counts)
        committed = self._now()
        if proposer and self._goes_on():
            news = Committed(
                counts=counts,
                tokens=take(tree.tokens, kept),
                next_tokens=emitted[:, : max(counts)],
                features=features,
                verified_tokens=tree.tokens.where(tree.valid, -1),
                verified_logits=logits,
            )
            proposer.advance(news)
            proposer.learn(tree, path, verdict.last, walks, committed - drafted)
        advanced = self._now()
        self._drop_finished()
        ended = self._now()

        can_draft = engine.speculation and engine.speculation.can_draft
        for index, (row, count, walk) in enumerate(zip(rows, counts, walks, strict=True)):
            accepted, stopped = min(walk.accepted, count), row.stop_reason is not None
            record = Round(
                accept_length=count,
                accepted=accepted,
                offered=min(walk.accepted + walk.rejected, count),
                nodes=walk.nodes,
                draft_time=(drafted - started + advanced - committed) / len(rows),
                verify_time=(verified - drafted) / len(rows),
                round_time=(ended - started) / len(rows),
                passed=walk.passed,
                ended_by=walk.ending(count, stopped, can_draft) if can_draft else None,
                tree=trace(tree, index, path[index, : accepted + 1]) if engine.traces else None,
                levels=walk.levels,
                threshold=thresholds[index] if thresholds else None,
                sources=proposer.earners(index, walk.tokens[:accepted]) if proposer else None,
            )
            row.rounds.append(record)
        if engine.scores:
            _score(rows, take(logits, path), emitted, counts)

    def _prefill(self) -> tuple[Tensor, Tensor]:
        """Return the first token's logits [rows, 1, vocab], and that token [rows, 1]."""
        engine = self.engine
        counts = [row.length for row in self.rows]
        prompts = [self._tensor(row.request.prompt) for row in self.rows]
        tokens = pad_sequence(prompts, batch_first=True)
        requests = [row.request for row in self.rows]
        features, logits = prefill(engine.target, requests, self.cache, self.taps)
        self._note(features, counts)
        last = self._tensor(counts)[:, None] - 1
        tree = Tree.of_roots(take(tokens, last)[:, 0])
        first = engine.accept(tree, logits, engine.sampler, self._noise()).next_token[:, None]
        for row, token in zip(self.rows, first.tolist(), strict=True):
            engine.stops.append(row, token)
        if self.proposer and self._goes_on():
            following = tokens.roll(-1, 1).scatter_(1, last, first)
            self.proposer.advance(
                Committed(counts=counts, tokens=tokens, next_tokens=following, features=features)
            )
        self._drop_finished()
        return logits, first

    def _draft(self, noise: Noise) -> Tree:
        roots = self._tensor([row.tokens[-1] for row in self.rows])
        # One token of a row's room is the target's own.
        depths = [self.engine.stops.room(row) - 1 for row in self.rows]
        if self.proposer is None or max(depths) == 0:
            return Tree.of_roots(roots)
        tree = self.proposer.propose(roots, self.engine.sampler, noise, self._now)
        return tree.pruned_to(self._tensor(depths)) if min(depths) < tree.levels else tree

    def _time_verifying(self, nodes: int) -> float:
        """On the batch's own cache, of which that touches only the scratch slots."""
        target = self.engine.target
        tokens = self._tensor([row.tokens[-1] for row in self.rows])[:, None].repeat(1, nodes + 1)
        # Distinct tokens, so that a mixture of experts does not reuse one expert.
        tokens = (tokens + torch.arange(nodes + 1, device=target.device)) % target.vocab_size
        started = self._now()
        block = Block.causal(len(self.rows), nodes + 1, target.device)
        logits = target.verify(tokens, block, self.cache, self.taps).logits
        self.engine.sampler.scores(logits).max(-1)
        return self._now() - started

    def _goes_on(self) -> bool:
        return any(row.stop_reason is None for row in self.rows)

    def _note(self, features: Tensor, counts: Sequence[int]) -> None:
        for index, row in enumerate(self.rows):
            if row.request.remember:
                self._features[index].append(features[index, : counts[index]].clone())

    def _join(self, other: "_Batch", capacity: int) -> None:
        self.cache.join(other.cache, capacity)
        if self.proposer and other.proposer:
            self.proposer.join(other.proposer)
        self.rows, self._features = self.rows + other.rows, self._features + other._features

    def _drop_finished(self) -> None:
        for index, row in enumerate(self.rows):
            if row.stop_reason and row.request.remember and (memory := row.request.memory):
                memory.tokens = [*row.request.prompt, *row.tokens[:-1]]
                memory.features = torch.cat(self._features[index])
                memory.cache = self.cache.save(index)
        going = [index for index, row in enumerate(self.rows) if row.stop_reason is None]
        # The last rows fill the gaps, so that few are copied.
        kept = [
            going.pop() if row.stop_reason else n for n, row in enumerate(self.rows[: len(going)])
        ]
        if 0 < len(kept) < len(self.rows):
            self.cache.keep_rows(kept)
            if self.proposer:
                self.proposer.keep_rows(kept)
        self.rows = [self.rows[index] for index in kept]
        self._features = [self._features[index] for index in kept]

    def _noise(self) -> Noise:
        seeds, target = [row.request.seed for row in self.rows], self.engine.target
        return Noise(seeds, [row.length for row in self.rows], target.vocab_size, target.device)

    def _tensor(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, device=self.engine.target.device)

    def _now(self) -> float:
        if self.engine.target.device.type == "cuda":
            torch.cuda.synchronize(self.engine.target.device)
        return self.engine.clock()


def _score(rows: Sequence[Generation], logits: Tensor, tokens: Tensor, counts: list[int]) -> None:
    """Under the target as it is: at temperature 1, with no filter."""
    table = logits.float().log_softmax(-1).gather(2, tokens[:, :, None])[:, :, 0].tolist()
    for row, values, count in zip(rows, table, counts, strict=True):
        row.log_probability = (row.log_probability or 0.0) + sum(values[:count])
