"""The one decoding loop. Plain decoding is a tree of one node; one prompt is a batch of one."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from eagle._errors import require
from eagle.core._block import take
from eagle.core._protocols import AcceptRule, Decoder, Drafter
from eagle.core._records import Generation, Request, Round
from eagle.core._sampling import Sampler
from eagle.core._tree import Tree
from eagle.engine._stopping import Stops
from eagle.engine._walks import read_walks, trace


@dataclass(frozen=True)
class Engine:
    target: Decoder
    drafter: Drafter | None
    accept: AcceptRule
    sampler: Sampler
    stops: Stops
    traces: bool = False  # keep each round's tree, outside its timing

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
        unfinished = [each for each in generations if each.stop_reason is None]
        batch = _Batch(self, unfinished) if unfinished else None
        yield generations
        while batch and batch.rows:
            batch.run_round()
            yield generations

    def _admit(self, request: Request) -> Generation:
        self.stops.check_prompt(request.prompt)
        require(request.max_new_tokens >= 0, "max_new_tokens must be 0 or more")
        require(
            min(request.prompt) >= 0 and max(request.prompt) < self.target.vocab_size,
            f"the prompt has ids outside the model's vocabulary of {self.target.vocab_size}",
        )
        return Generation(request, stop_reason=None if request.max_new_tokens else "max_new_tokens")


class _Batch:
    """The rows still at work. Their caches hold every token but the last, the next tree's root."""

    def __init__(self, engine: Engine, rows: list[Generation]) -> None:
        self.engine, self.rows = engine, rows
        started = self._now()
        longest = max(row.length + engine.stops.room(row) for row in rows)
        drafter = engine.drafter
        scratch = 1 + drafter.max_nodes if drafter else 1
        self.cache = engine.target.new_cache(len(rows), longest + scratch)
        self.drafting = drafter.start(len(rows), longest) if drafter else None
        self.taps = drafter.taps if drafter else ()
        self._prefill()
        elapsed = self._now() - started
        for row in rows:
            row.prefill_time = elapsed / len(rows)

    def run_round(self) -> None:
        engine, drafter, rows = self.engine, self.engine.drafter, self.rows
        started = self._now()
        tree = self._draft()
        drafted = self._now()
        features = engine.target.verify(tree.tokens, tree.block(), self.cache, self.taps)
        logits = engine.target.logits(features)
        verified = self._now()

        verdict = engine.accept(tree, logits, engine.sampler, self._noise(tree.levels + 1, logits))
        path = tree.path_to(verdict.last)  # [rows, levels + 1]
        emitted, walks = read_walks(tree, verdict, path)
        counts = [
            engine.stops.append(row, walk.tokens) for row, walk in zip(rows, walks, strict=True)
        ]
        self.cache.commit(path, counts)
        committed = self._now()
        self._advance_drafter(take(features, path), emitted, counts)
        advanced = self._now()
        self._drop_finished()
        ended = self._now()

        for index, (row, count, walk) in enumerate(zip(rows, counts, walks, strict=True)):
            accepted, stopped = min(walk.accepted, count), row.stop_reason is not None
            ending = walk.ending(count, stopped, drafter.vocabulary) if drafter else None
            record = Round(
                accept_length=count,
                accepted=accepted,
                offered=min(walk.accepted + walk.rejected, count),
                nodes=walk.nodes,
                draft_time=(drafted - started + advanced - committed) / len(rows),
                verify_time=(verified - drafted) / len(rows),
                round_time=(ended - started) / len(rows),
                passed=walk.passed,
                ended_by=ending,
                tree=trace(tree, index, path[index, : accepted + 1]) if engine.traces else None,
            )
            row.rounds.append(record)

    def _prefill(self) -> None:
        engine = self.engine
        counts = [row.length for row in self.rows]
        prompts = [self._tensor(row.request.prompt) for row in self.rows]
        tokens = pad_sequence(prompts, batch_first=True)
        features = engine.target.prefill(tokens, counts, self.cache, self.taps)
        last = self._tensor(counts)[:, None] - 1
        logits = engine.target.logits(take(features, last))
        first = engine.sampler.draw(logits, torch.zeros_like(last), self._noise(1, logits))
        for row, token in zip(self.rows, first.tolist(), strict=True):
            engine.stops.append(row, token)
        self._advance_drafter(features, tokens.roll(-1, 1).scatter_(1, last, first), counts)
        self._drop_finished()

    def _draft(self) -> Tree:
        roots = self._tensor([row.tokens[-1] for row in self.rows])
        # One token of a row's room is the target's own.
        depths = [self.engine.stops.room(row) - 1 for row in self.rows]
        if self.drafting is None or max(depths) == 0:
            return Tree.of_roots(roots)
        tree = self.drafting.propose(roots)
        return tree.pruned_to(self._tensor(depths)) if min(depths) < tree.levels else tree

    def _advance_drafter(self, features: Tensor, next_tokens: Tensor, counts: list[int]) -> None:
        if self.drafting and any(row.stop_reason is None for row in self.rows):
            self.drafting.advance(features[:, : max(counts)], next_tokens[:, : max(counts)], counts)

    def _drop_finished(self) -> None:
        kept = [index for index, row in enumerate(self.rows) if row.stop_reason is None]
        if 0 < len(kept) < len(self.rows):
            self.cache.keep_rows(kept)
            if self.drafting:
                self.drafting.keep_rows(kept)
        self.rows = [self.rows[index] for index in kept]

    def _noise(self, depths: int, logits: Tensor) -> Tensor | None:
        seeds = [row.request.seed for row in self.rows]
        return self.engine.sampler.noise(seeds, [row.length for row in self.rows], depths, logits)

    def _tensor(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, device=self.engine.target.device)

    def _now(self) -> float:
        if self.engine.target.device.type == "cuda":
            torch.cuda.synchronize(self.engine.target.device)
        return time.perf_counter()
