"""The running batch, and one round of speculative decoding."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from eagle.core.drafter import Committed
from eagle.core.policy import RoundResult, Workload
from eagle.core.records import Generation
from eagle.core.source import Encoded
from eagle.core.target import TargetOutput
from eagle.core.tensors import take, to_device
from eagle.core.tree import Tree
from eagle.engine.accepted import Accepted, PathReader
from eagle.engine.prefill import attend_to, prefill
from eagle.engine.proposer import Proposer
from eagle.engine.rows import Rows
from eagle.engine.stops import Stops
from eagle.engine.verifier import Verifier


class Batch:
    """Its caches hold every token of each row except the last, which is the next tree's root."""

    def __init__(
        self,
        answers: list[Generation],
        proposer: Proposer,
        verifier: Verifier,
        stops: Stops,
    ) -> None:
        self.answers, self.proposer, self.verifier = answers, proposer, verifier
        self._stops = stops
        # These are collected for the answers that will update a prefix cache.
        self._features: dict[Generation, list[Tensor]] = {
            answer: [] for answer in answers if answer.request.update_prefix
        }

    def run_round(self) -> RoundResult:
        """Draft a tree, verify it in one pass of the target, accept a path, and commit it."""
        rows = self._rows()
        tree = self.proposer.draft(rows)
        output = self.verifier.verify(tree)
        accepted = self.verifier.accept(tree, output.logits, rows)
        return self.commit(tree, output, accepted)

    def commit(self, tree: Tree, output: TargetOutput, accepted: Accepted) -> RoundResult:
        """Append each accepted path to its answer, to the target's cache and to the drafters."""
        reader = PathReader(accepted)
        self.proposer.start_advancing(accepted, output.features)
        paths = reader.read()
        # The stops come first, so that the cache, the stream and the log end at the same token.
        counts = [
            self._stops.append(answer, path.tokens)
            for answer, path in zip(self.answers, paths, strict=True)
        ]
        self.verifier.cache.commit(accepted.path if max(counts) > 1 else None, counts)
        if self._features:
            self._keep_features(take(output.features, accepted.path[:, : max(counts)]), counts)
        if self._continues():
            self.proposer.advance(tree, output, accepted, counts)
        return RoundResult(self.answers, tree, output.logits, accepted.path, paths, counts)

    def prefill(self, encoded: Sequence[Encoded] = ()) -> Tensor:
        """Run the prompts and emit each row's first token. Return its logits [rows, 1, vocab]."""
        verifier, requests = self.verifier, [answer.request for answer in self.answers]
        device, counts = verifier.target.device, [len(request.prompt) for request in requests]
        attend_to(verifier.target, verifier.cache, encoded)
        features, logits = prefill(verifier.target, requests, verifier.cache, verifier.taps)
        self._keep_features(features, counts)
        rows = self._rows()
        first = verifier.accept_eagerly(Tree.of_roots(rows.roots), logits, rows)
        for answer, path in zip(self.answers, PathReader(first).read(), strict=True):
            self._stops.append(answer, path.tokens)
        if self._continues():
            prompts = [to_device(request.prompt, device) for request in requests]
            tokens, last = pad_sequence(prompts, True), to_device(counts, device)[:, None] - 1
            following = tokens.roll(-1, 1).scatter_(1, last, first.emitted)
            self.proposer.read(
                Committed(
                    counts=counts,
                    tokens=tokens,
                    next_tokens=following,
                    features=features,
                    encoded=encoded,
                )
            )
        return logits

    def workload(self) -> Workload:
        answers = self.answers
        return Workload(
            rows=len(answers),
            context=max(answer.length for answer in answers),
            sampled=any(answer.request.sampling.temperature for answer in answers),
            answers=answers,
            time_verifying=lambda nodes: self.verifier.measure(self._rows(), nodes),
        )

    def join(self, other: "Batch") -> None:
        if other.answers:
            self.verifier.cache.join(other.verifier.cache)
            self.proposer.join(other.proposer)
            self.answers = self.answers + other.answers
            self._features |= other._features

    def drop_finished(self) -> None:
        going = [row for row, answer in enumerate(self.answers) if answer.stop_reason is None]
        if len(going) == len(self.answers):
            return
        for row, answer in enumerate(self.answers):
            if answer.stop_reason and answer in self._features:
                self._update_prefix(row, answer)
        # The last rows move into the gaps, so that few rows are copied.
        staying = enumerate(self.answers[: len(going)])
        kept = [going.pop() if answer.stop_reason else row for row, answer in staying]
        if kept:
            self.verifier.cache.keep_rows(kept)
            self.proposer.keep_rows(kept)
        self.answers = [self.answers[row] for row in kept]

    def _rows(self) -> Rows:
        return Rows.of(self.answers, self._stops, self.verifier.target)

    def _continues(self) -> bool:
        return any(answer.stop_reason is None for answer in self.answers)

    def _keep_features(self, features: Tensor, counts: Sequence[int]) -> None:
        for row, answer in enumerate(self.answers):
            if answer in self._features:
                self._features[answer].append(features[row, : counts[row]].clone())

    def _update_prefix(self, row: int, answer: Generation) -> None:
        features = self._features.pop(answer)
        if prefix := answer.request.prefix:
            prefix.tokens = [*answer.request.prompt, *answer.tokens[:-1]]
            cache: Any = self.verifier.cache
            prefix.features = torch.cat(features)
            prefix.cache = cache.save(row) if cache.is_shareable else None
