"""Prefill a batch of new requests, and emit each one's first token.

A row starts from any prefix that the pool has cached, and the target runs only the rest. A long
prompt may be run in chunks, so that the running requests get rounds in between. A preempted request
comes back in the same way, with its answer so far as part of its context.
"""

from collections.abc import Sequence
from typing import cast

from torch import Tensor

from eagle.core.drafter import Shared
from eagle.core.records import Generation
from eagle.core.target import EncodedImage, EncodedInputs, ForwardOutput, ShareableCache
from eagle.core.tensors import padded
from eagle.core.tree import Tree
from eagle.core.tree_mask import TreeMask
from eagle.engine.accepted import PathReader
from eagle.engine.batch import Batch
from eagle.engine.prefixes import Match
from eagle.engine.scoring import score_prompt
from eagle.text.prompt_images import PromptImage, image_across

# A prompt's log-probabilities are computed this many tokens at a time, because the logits of a
# whole prompt could exhaust the memory.
_SCORED_TOKENS_PER_PASS = 256


class Prefill:
    """The prefill of one new batch, which may take several calls of `run`."""

    output: ForwardOutput
    """The output of the latest forward pass. Its logits [rows, 1, vocab] follow the last tokens."""

    def __init__(self, batch: Batch, matches: Sequence[Match | None]) -> None:
        """`matches` has the cached prefix, if any, from which each row starts."""
        self.batch = batch
        self._contexts = [answer.context for answer in batch.answers]
        self._pending_inputs = batch.encoded_inputs_by_row()
        self._encoded_images: dict[PromptImage, EncodedImage] = {}
        # For each row, this holds the drafters' saved states for its cached prefix, if it has one.
        self._drafter_states: list[Shared | None] = [None] * len(matches)
        for row, match in enumerate(matches):
            if match:
                self._restore(row, match)

    def _restore(self, row: int, match: Match) -> None:
        """Start a row from a cached prefix.

        `match.common` is the number of first tokens that the prompt shares with the cached text.
        `match.length` is how many of those the target can skip, which may be fewer for a recurrent
        model. The target's cache works that smaller number out by itself.
        """
        prefix = match.prefix
        cast(ShareableCache, self.batch.verifier.cache).restore(row, prefix.target, match.common)
        self.batch.features.restore(row, prefix.features, match.length)
        # A head's state at a position depends on the next token, so a head shares one token less.
        self._drafter_states[row] = Shared(prefix.drafters, match.common - 1)

        answer = self.batch.answers[row]
        if not answer.tokens:
            answer.reused_tokens = match.length

    @property
    def remaining(self) -> list[int]:
        """The number of tokens in each row that the target has not run yet."""
        cached = self.batch.features.host_lengths
        return [len(context) - count for context, count in zip(self._contexts, cached, strict=True)]

    def _next_positions(self, max_tokens: int | None) -> list[range]:
        """Return the positions that `run` will cover in each row. They never split an image."""
        positions = []
        for row, answer in enumerate(self.batch.answers):
            start = self.batch.features.host_lengths[row]
            stop = len(self._contexts[row])
            if max_tokens is not None:
                stop = min(stop, start + max_tokens)
            if image := image_across(stop, answer.request.images):
                stop = image.stop
            positions.append(range(start, stop))
        return positions

    def next_images(self, max_tokens: int | None) -> list[tuple[Generation, PromptImage]]:
        """Return the images that must be encoded before `run`, each with its request's answer."""
        rows = zip(self.batch.answers, self._next_positions(max_tokens), strict=True)
        return [
            (answer, image)
            for answer, positions in rows
            for image in answer.request.images
            if image.start in positions
        ]

    def add_encoded(self, encoded: EncodedImage) -> None:
        self._encoded_images[encoded.image] = encoded

    def run(self, max_tokens: int | None = None) -> None:
        """Run all the remaining tokens, or only the next `max_tokens` of a batch with one row."""
        verifier = self.batch.verifier
        rows = zip(self._contexts, self._next_positions(max_tokens), strict=True)
        texts = [context[positions.start : positions.stop] for context, positions in rows]
        tokens = padded(texts, verifier.target.device)

        # A request that scores its prompt is always prefilled alone. If it already has tokens, it
        # is resuming after a preemption, and its prompt has been scored.
        first_answer = self.batch.answers[0]
        if first_answer.request.scores_prompt and not first_answer.tokens:
            self._run_and_score(tokens)
        else:
            counts = [len(text) for text in texts]
            output = verifier.run_target(
                tokens, counts=counts, inputs=self._take_inputs(), images=self._take_images()
            )
            self._keep(output, counts)

    def _run_and_score(self, tokens: Tensor) -> None:
        """Run one prompt's `tokens` [1, length], and record the log-probability of each of them.

        A prefill returns only the last token's logits. To get the logits of every token, this runs
        the prompt as if it were a chain of drafts, and then commits the whole chain.
        """
        verifier = self.batch.verifier
        # Only a target whose cache can share prefixes can also take a prompt in several passes.
        can_run_in_chunks = verifier.target.shares_prefixes
        chunk_size = _SCORED_TOKENS_PER_PASS if can_run_in_chunks else tokens.shape[1]
        for chunk in tokens.split(chunk_size, 1):
            start = self.batch.features.host_lengths[0]
            count = chunk.shape[1]
            mask = TreeMask.causal(1, count, chunk.device)
            output = verifier.run_target(chunk, mask=mask, inputs=self._take_inputs())
            verifier.cache.commit(path=None, counts=[count])  # A chain is already in order.
            score_prompt(self.batch.answers[0], output.logits[0], start)
            self._keep(output._replace(logits=output.logits[:, -1:]), [count])

    def _take_inputs(self) -> list[EncodedInputs]:
        """Return the rows' encoded source texts or recordings the first time, and [] after that.

        The target needs them only in a row's first forward pass.
        """
        inputs = self._pending_inputs
        self._pending_inputs = []
        return inputs

    def _take_images(self) -> list[list[EncodedImage]]:
        """Return each row's images. Those that are about to run come with their features."""
        encoded = self._encoded_images
        self._encoded_images = {}
        return [
            [encoded.get(image, EncodedImage(image)) for image in answer.request.images]
            for answer in self.batch.answers
        ]

    def _keep(self, output: ForwardOutput, counts: Sequence[int]) -> None:
        """Remember a pass's `output`, and append its features to the batch's."""
        self.output = output
        features = output.features if self.batch.keeps_features else None
        self.batch.features.append(features, counts)

    def emit_first_tokens(self) -> list[int]:
        """Give each new answer its first token. Return how many tokens, 0 or 1, each row got.

        A preempted answer has its tokens already, and a request may also ask for no tokens at all.
        """
        batch = self.batch
        counts = []
        for answer in batch.answers:
            needs_token = not answer.tokens and batch.stops.room(answer) > 0
            counts.append(1 if needs_token else 0)

        if any(counts):
            inputs = batch.round_inputs()
            # On a tree without drafts, `accept` just samples the target's next token.
            # `eagerly=True` runs it without a CUDA graph.
            accepted = batch.accept(Tree.of_roots(inputs.roots), self.output, inputs, eagerly=True)
            paths = PathReader(accepted).read()
            for answer, path, count in zip(batch.answers, paths, counts, strict=True):
                batch.stops.append(answer, path.tokens[:count])
                batch.processors.end_if_failed(answer)

        for answer in batch.answers:
            if not answer.tokens:
                answer.stop_reason = "max_new_tokens"
        return counts

    def start_drafters(self) -> None:
        self.batch.start_drafters(self._drafter_states)
