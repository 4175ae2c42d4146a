"""A running batch, and one round of speculative decoding."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import cast

from torch import Tensor

from eagle.acceptance.exact import follow
from eagle.core.drafter import Committed, Shared
from eagle.core.pages import Ahead
from eagle.core.policy import RoundResult, TreePolicy, Workload
from eagle.core.records import AcceptedPath, Generation
from eagle.core.static_shapes import StaticCache
from eagle.core.target import EncodedInputs, ForwardOutput, ShareableCache
from eagle.core.tensors import padded, take
from eagle.core.tree import Tree
from eagle.engine.accepted import Accepted, PathReader, accepted_paths
from eagle.engine.pool import FeatureRows
from eagle.engine.prefixes import Prefix
from eagle.engine.proposer import Proposer
from eagle.engine.rows import Rows
from eagle.engine.stops import Stops
from eagle.engine.verifier import Verifier
from eagle.logits.processors import Processors


@dataclass(eq=False)
class Launched:
    """A round whose work the device has been given. The next round may overwrite its tensors."""

    answers: list[Generation]
    policy: TreePolicy
    tree: Tree
    output: ForwardOutput
    accepted: Accepted
    reader: PathReader
    ahead: Ahead | None = None  # It is set if the device committed the paths by itself.
    paths: Sequence[AcceptedPath] = ()  # These two are empty until the host has read the round.
    counts: Sequence[int] = ()

    @property
    def result(self) -> RoundResult:
        tensors = self.tree, self.output.logits, self.accepted.path
        return RoundResult(self.answers, *tensors, self.paths, self.counts, self.policy)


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
    encoded: dict[Generation, EncodedInputs] = field(default_factory=dict)
    skipped: dict[Generation, int] = field(default_factory=dict)  # By a head's window.

    def start_drafters(self, shared: Sequence[Shared | None] = ()) -> None:
        """Let a new proposer read each row's whole text."""
        answers, device = self.answers, self.verifier.target.device
        if self.proposer.speculation.drafters and self.continues:
            contexts = [answer.context for answer in answers]
            pairs = zip(contexts, answers, strict=True)
            committed = Committed(
                counts=list(map(len, contexts)),
                tokens=padded(contexts, device),
                next_tokens=padded(
                    [text[1:] + (a.tokens[-1:] or [0]) for text, a in pairs], device
                ),
                features=self.features.read(),
                encoded=[self.encoded[answer] for answer in answers if self.encoded],
                owners=[answer.request.owner for answer in answers],
            )
            if window := self.proposer.speculation.window:
                self.skipped = dict(
                    zip(answers, map(window.skipped, committed.counts), strict=True)
                )
            self.proposer.read(committed, shared, list(self.skipped.values()))

    @property
    def has_outgrown_window(self) -> bool:
        window, rows = self.proposer.speculation.window, self.skipped.items()
        return bool(window and any(answer.length - gap > window.most for answer, gap in rows))

    def launch(self, ahead: Ahead | None = None) -> Launched:
        """Draft a tree, verify it in one pass of the target, and accept a path of it.

        `ahead` is from the round before, if the host has not read that yet.
        """
        rows = self.rows(ahead)
        tree = self.proposer.draft(rows)
        output = self.verifier.verify(tree)
        accepted = self.accept(tree, output, rows)
        policy = self.proposer.policy
        round_ = Launched(self.answers, policy, tree, output, accepted, PathReader(accepted))
        self.proposer.start_advancing(accepted, output.features)
        if self.runs_ahead:
            round_.ahead = self._commit_ahead(round_)
        return round_

    def accept(
        self, tree: Tree, output: ForwardOutput, rows: Rows, *, eagerly: bool = False
    ) -> Accepted:
        dtype = output.logits.dtype
        if output.next_tokens is not None:
            return accepted_paths(tree, output.logits, follow(tree, output.next_tokens), dtype)
        tree, logits = self.processors(self.answers, tree, output.logits)
        accept = self.verifier.accept_eagerly if eagerly else self.verifier.accept
        return accept(tree, logits, rows, dtype)

    def settle(self, round_: Launched) -> None:
        counts = self._emit(round_)
        if round_.ahead is None:
            self._commit(round_, counts)
            return
        emitted = dict(zip(round_.answers, counts, strict=True))
        counts = [emitted.get(answer, 0) for answer in self.answers]
        for each in (cast(StaticCache, self.verifier.cache), self.features, self.proposer):
            each.settle(counts, round_.ahead.most)

    def _commit(self, round_: Launched, counts: Sequence[int]) -> None:
        self.verifier.cache.commit(round_.accepted.path if max(counts) > 1 else None, counts)
        self.features.append(self._path_features(round_), counts)
        if self.continues:
            self.proposer.advance(round_.tree, round_.output, round_.accepted, counts)

    def _commit_ahead(self, round_: Launched) -> Ahead:
        accepted = round_.accepted
        roots = take(accepted.emitted, accepted.depth)[:, 0]
        ahead = Ahead(accepted.depth[:, 0] + 1, accepted.path.shape[1], roots)
        path = accepted.path if round_.tree.levels else None
        cast(StaticCache, self.verifier.cache).commit_ahead(path, ahead)
        self.features.append_ahead(self._path_features(round_), ahead)
        self.proposer.advance_ahead(ahead)
        return ahead

    def _path_features(self, round_: Launched) -> Tensor | None:
        return take(round_.output.features, round_.accepted.path) if self.keeps_features else None

    @property
    def runs_ahead(self) -> bool:
        """Whether a round needs nothing from the host that depends on the round before."""
        answers, policy = self.answers, self.proposer.speculation.policy
        return (
            self.verifier.replays(answers, policy.levels)
            and policy.runs_ahead
            and self.proposer.replays(answers)
            and not (self.processors.needs_whole_batch or any(each.processors for each in answers))
        )

    def may_follow(self, round_: Launched) -> bool:
        """Say whether the next round is the same, whatever the unread `round_` has accepted."""
        if round_.ahead is None or round_.answers != self.answers or not self.runs_ahead:
            return False
        if self.has_outgrown_window:
            return False
        needed = round_.ahead.most + self.proposer.speculation.policy.levels
        return all(self.stops.room(answer) > needed for answer in self.answers)

    def rows(self, ahead: Ahead | None = None) -> Rows:
        return Rows.of(self.answers, self.stops, self.verifier.target, ahead)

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
        is_whole = with_drafters and not self.skipped.get(self.answers[row])
        drafters = self.proposer.save(row) if is_whole else {}
        return Prefix(target, self.features.save(row), drafters)

    def join(self, other: "Batch") -> None:
        self.verifier.cache.join(other.verifier.cache)
        self.features.join(other.features)
        self.proposer.join(other.proposer)
        self.skipped |= other.skipped
        self.answers, self.encoded = self.answers + other.answers, self.encoded | other.encoded

    def drop(self, leaving: Collection[Generation]) -> None:
        kept = [row for row, answer in enumerate(self.answers) if answer not in leaving]
        if 0 < len(kept) < len(self.answers):
            self.verifier.cache.keep_rows(kept)
            self.features.keep_rows(kept)
            self.proposer.keep_rows(kept)
        self.answers = [self.answers[row] for row in kept]
        for answer in leaving:
            self.encoded.pop(answer, None)
            self.skipped.pop(answer, None)

    def _emit(self, round_: Launched) -> Sequence[int]:
        present, round_.paths = set(self.answers), round_.reader.read()
        round_.counts = [
            self.stops.append(answer, path.tokens) if answer in present else 0
            for answer, path in zip(round_.answers, round_.paths, strict=True)
        ]
        for answer in self.answers:
            self.processors.end_if_failed(answer)
        return round_.counts
