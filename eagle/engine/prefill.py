"""Read a new batch's prompts, whole or a chunk at a time, and skip what the pool already holds."""

from collections.abc import Sequence
from typing import Any

from eagle.core.drafter import Shared
from eagle.core.target import EncodedInputs, ForwardOutput
from eagle.core.tensors import padded
from eagle.core.tree import Tree
from eagle.core.tree_mask import TreeMask
from eagle.engine.accepted import PathReader
from eagle.engine.batch import Batch
from eagle.engine.prefixes import Match
from eagle.engine.scoring import score_prompt

_SCORED = 256  # The logits of this many tokens of a prompt are held at once.


class Prefill:
    """An interrupted answer comes back the same way. Its tokens so far are part of its context."""

    output: ForwardOutput  # Its logits [rows, 1, vocab] follow the last token that was read.

    def __init__(
        self, batch: Batch, matches: Sequence[Match | None], encoded: Sequence[EncodedInputs]
    ) -> None:
        self.batch, batch.encoded = batch, dict(zip(batch.answers, encoded, strict=False))
        self._contexts = [answer.context for answer in batch.answers]
        self._shared: list[Shared | None] = []
        cache: Any = batch.verifier.cache
        self._unread_inputs = encoded
        for row, (answer, match) in enumerate(zip(batch.answers, matches, strict=True)):
            # A head's state at a token depends on the next token, so it shares one token less.
            self._shared.append(match and Shared(match.prefix.drafters, match.common - 1))
            if match:
                cache.restore(row, match.prefix.target, match.common)
                batch.features.restore(row, match.prefix.features, match.length)
            if match and not answer.tokens:
                answer.reused_tokens = match.length

    @property
    def left(self) -> list[int]:
        """The tokens of each row that have not been read."""
        read = self.batch.features.host_lengths
        return [len(text) - count for text, count in zip(self._contexts, read, strict=True)]

    def read(self, most: int | None = None) -> None:
        """Run the next `most` tokens, or all. Only a batch of one row is read in parts."""
        batch, verifier, first = self.batch, self.batch.verifier, self.batch.answers[0]
        starts = batch.features.host_lengths
        texts = [text[start:][:most] for text, start in zip(self._contexts, starts, strict=True)]
        tokens, counts = padded(texts, verifier.target.device), list(map(len, texts))
        if first.tokens or not first.request.scores_prompt:
            self._keep(
                verifier.run_target(tokens, counts=counts, inputs=self._take_inputs()), counts
            )
            return
        for part in tokens.split(_SCORED if verifier.target.shares_prefixes else counts[0], 1):
            start, count = batch.features.host_lengths[0], part.shape[1]
            mask = TreeMask.causal(1, count, part.device)
            output = verifier.run_target(part, mask=mask, inputs=self._take_inputs())
            verifier.cache.commit(None, [count])
            score_prompt(first, output.logits[0], start)
            self._keep(output._replace(logits=output.logits[:, -1:]), [count])

    def _take_inputs(self) -> Sequence[EncodedInputs]:
        inputs = self._unread_inputs
        self._unread_inputs = ()
        return inputs

    def emit(self) -> list[int]:
        """Give each new answer its first token. Return how many tokens each row got."""
        batch = self.batch
        counts = [int(not each.tokens and batch.stops.room(each) > 0) for each in batch.answers]
        if any(counts):
            rows = batch.rows()
            first = batch.accept(Tree.of_roots(rows.roots), self.output, rows, eagerly=True)
            paths = PathReader(first).read()
            for answer, path, count in zip(batch.answers, paths, counts, strict=True):
                batch.stops.append(answer, path.tokens[:count])
                batch.processors.end_if_failed(answer)
        for answer in batch.answers:
            if not answer.tokens:
                answer.stop_reason = "max_new_tokens"
        return counts

    def start_drafters(self) -> None:
        self.batch.start_drafters(self._shared)

    def _keep(self, output: ForwardOutput, counts: Sequence[int]) -> None:
        self.output = output
        self.batch.features.append(output.features if self.batch.keeps_features else None, counts)
