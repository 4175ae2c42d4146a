"""A running batch, and one round of speculative decoding."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import cast

from eagle.core.policy import RoundResult, Workload
from eagle.core.records import Generation
from eagle.core.target import ShareableCache, TargetOutput
from eagle.core.tensors import take
from eagle.core.tree import Tree
from eagle.engine.accepted import Accepted, PathReader
from eagle.engine.pool import FeatureRows
from eagle.engine.prefixes import Prefix
from eagle.engine.proposer import Proposer
from eagle.engine.rows import Rows
from eagle.engine.stops import Stops
from eagle.engine.verifier import Verifier
from eagle.logits.processors import Processors


@dataclass(eq=False)
class Batch:
    """Its caches hold every token of each row except the last, which is the next tree's root."""

    answers: list[Generation]
    proposer: Proposer
    verifier: Verifier
    processors: Processors
    stops: Stops
    features: FeatureRows
    keeps_features: bool

    def run_round(self) -> RoundResult:
        """Draft a tree, verify it in one pass of the target, accept a path, and commit it."""
        rows = self.rows()
        tree = self.proposer.draft(rows)
        output = self.verifier.verify(tree)
        judged, logits = self.processors(self.answers, tree, output.logits)
        accepted = self.verifier.accept(judged, logits, rows, output.logits.dtype)
        return self.commit(tree, output, accepted)

    def commit(self, tree: Tree, output: TargetOutput, accepted: Accepted) -> RoundResult:
        """Append each accepted path to its answer, to the target's cache and to the drafters."""
        reader = PathReader(accepted)
        self.proposer.start_advancing(accepted, output.features)
        paths = reader.read()
        # The stops come first, so that the cache, the stream and the log end at the same token.
        counts = [
            self.stops.append(answer, path.tokens)
            for answer, path in zip(self.answers, paths, strict=True)
        ]
        self.verifier.cache.commit(accepted.path if max(counts) > 1 else None, counts)
        features = take(output.features, accepted.path) if self.keeps_features else None
        self.features.append(features, counts)
        if self.continues:
            self.proposer.advance(tree, output, accepted, counts)
        return RoundResult(self.answers, tree, output.logits, accepted.path, paths, counts)

    def rows(self) -> Rows:
        return Rows.of(self.answers, self.stops, self.verifier.target)

    @property
    def continues(self) -> bool:
        return any(answer.stop_reason is None for answer in self.answers)

    def workload(self) -> Workload:
        answers = self.answers
        return Workload(
            rows=len(answers),
            context=max(answer.length for answer in answers),
            sampled=any(answer.request.sampling.temperature for answer in answers),
            answers=answers,
            time_verifying=lambda nodes: self.verifier.measure(self.rows(), nodes),
        )

    def save(self, row: int, *, with_drafters: bool = True) -> Prefix:
        target = cast(ShareableCache, self.verifier.cache).save(row)
        drafters = self.proposer.save(row) if with_drafters else {}
        return Prefix(target, self.features.save(row), drafters)

    def join(self, other: "Batch") -> None:
        self.verifier.cache.join(other.verifier.cache)
        self.features.join(other.features)
        self.proposer.join(other.proposer)
        self.answers = self.answers + other.answers

    def drop(self, leaving: Collection[Generation]) -> None:
        kept = [row for row, answer in enumerate(self.answers) if answer not in leaving]
        if 0 < len(kept) < len(self.answers):
            self.verifier.cache.keep_rows(kept)
            self.features.keep_rows(kept)
            self.proposer.keep_rows(kept)
        self.answers = [self.answers[row] for row in kept]
