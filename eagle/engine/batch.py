"""A running batch, and one round of speculative decoding.

Between two rounds, the caches hold every token of each row except the last. That last token is the
root of the next tree. A round has two halves:

- `Batch.launch` gives the device its work. It drafts a tree below each root, verifies the tree in
  one forward pass of the target, and picks the path to accept.
- `Batch.settle` reads the accepted tokens, appends them to the answers, and commits them to the
  caches of the target and of the drafters.

On a CPU, `settle` follows `launch` at once. A GPU can *run ahead*: it commits the paths by itself
at the end of `launch`, so that the next round can be launched before the host has read this round's
tokens. `settle` then only brings the host's records up to date.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import cast

from torch import Tensor

from eagle.acceptance.exact import longest_matching_path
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
from eagle.engine.round_inputs import RoundInputs
from eagle.engine.stops import Stops
from eagle.engine.verifier import Verifier
from eagle.logits.processors import Processors
from eagle.text.prompt_images import count_image_tokens


@dataclass(eq=False)
class Launched:
    """A round whose work has been given to the device. The next round may reuse its tensors."""

    answers: list[Generation]
    policy: TreePolicy
    tree: Tree
    output: ForwardOutput
    accepted: Accepted
    reader: PathReader
    ahead: Ahead | None = None
    """The paths' lengths and new roots, if the device committed them before the host read them."""
    paths: Sequence[AcceptedPath] = ()
    """Each row's accepted path. This is empty until the round is settled."""
    counts: Sequence[int] = ()
    """The number of tokens that each row emitted. This is empty until the round is settled."""

    @property
    def result(self) -> RoundResult:
        """The settled round, as a tree policy observes it."""
        # `RoundResult.path` is the accepted nodes as a tensor on the device. `RoundResult.accepted`
        # is the same paths as records on the host.
        return RoundResult(
            answers=self.answers,
            tree=self.tree,
            logits=self.output.logits,
            path=self.accepted.path,
            accepted=self.paths,
            counts=self.counts,
            policy=self.policy,
        )


@dataclass(eq=False, kw_only=True)
class Batch:
    """Requests that run their rounds together. Row i of every cache belongs to `answers[i]`."""

    answers: list[Generation]
    proposer: Proposer
    verifier: Verifier
    processors: Processors
    stops: Stops
    features: FeatureRows
    keeps_features: bool
    """Whether the target's features are stored in `features`. Plain decoding needs none."""
    encoded_inputs: dict[Generation, EncodedInputs] = field(default_factory=dict)
    skipped_tokens: dict[Generation, int] = field(default_factory=dict)
    """How many tokens in the middle of each text the head skipped, to stay within its `Window`."""

    def launch(self, ahead: Ahead | None = None) -> Launched:
        """Draft a tree, verify it in one pass of the target, and choose the path to accept.

        `ahead` comes from the previous round, if that round has not been settled yet.
        """
        inputs = self.round_inputs(ahead)
        tree = self.proposer.draft(inputs, self.verifier.cache)
        output = self.verifier.verify(tree)
        accepted = self.accept(tree, output, inputs)

        reader = PathReader(accepted)
        launched = Launched(self.answers, self.proposer.policy, tree, output, accepted, reader)
        self.proposer.start_advancing(accepted, output.features)
        # While the previous round is unsettled, this round must be committed now, even if a failed
        # graph capture has just turned `runs_ahead` off. Settling the previous round may drop rows,
        # and this round's tensors would then no longer line up with the caches' rows.
        if ahead is not None or self.runs_ahead:
            launched.ahead = self._commit_ahead(launched)
        return launched

    def accept(
        self, tree: Tree, output: ForwardOutput, inputs: RoundInputs, *, eagerly: bool = False
    ) -> Accepted:
        """Apply the logits processors and then the acceptance rule.

        If `eagerly` is true, the acceptance rule runs without a CUDA graph.
        """
        # `accepted_paths` checks 16-bit logits for overflow. The processors may convert the logits
        # to float32, so their original type is noted first.
        logits_dtype = output.logits.dtype
        if output.next_tokens is not None:
            # The target is replaying a recorded answer. Its tokens have already been through the
            # processors and the sampler, so the tree is only matched against them.
            verdict = longest_matching_path(tree, output.next_tokens)
            return accepted_paths(tree, output.logits, verdict, logits_dtype)

        tree, logits = self.processors(self.answers, tree, output.logits)
        if eagerly:
            return self.verifier.accept_eagerly(tree, logits, inputs, logits_dtype)
        return self.verifier.accept(tree, logits, inputs, logits_dtype)

    def settle(self, launched: Launched) -> None:
        """Append a round's tokens to the answers, and commit exactly those tokens to the caches.

        The stopping conditions are checked before committing, so that the cache, the streamed text
        and the log all end at the same token.
        """
        self._emit(launched)
        if launched.ahead is None:
            self._commit(launched)
        else:
            self._settle_caches(launched, launched.ahead)

    def _emit(self, launched: Launched) -> None:
        """Read the accepted paths, and append each to its answer until that answer ends."""
        launched.paths = launched.reader.read()
        # A request may have ended or been aborted since the round was launched.
        running = set(self.answers)
        # `self.stops` adds tokens to an answer until it ends, and returns how many it added.
        launched.counts = [
            self.stops.append(answer, path.tokens) if answer in running else 0
            for answer, path in zip(launched.answers, launched.paths, strict=True)
        ]
        for answer in self.answers:
            self.processors.end_if_failed(answer)

    def _commit(self, launched: Launched) -> None:
        """Add the emitted part of each path to the target's cache and to the drafters."""
        counts = launched.counts
        # The root already lies in the first scratch slot. So if no row keeps a draft, the cache has
        # nothing to move, and needs no path.
        path = launched.accepted.path if max(counts) > 1 else None
        self.verifier.cache.commit(path, counts)
        self.features.append(self._features_on_path(launched), counts)
        if self.continues:  # Once every answer has ended, the drafters are no longer needed.
            self.proposer.advance(launched.tree, launched.output, launched.accepted, counts)

    def _commit_ahead(self, launched: Launched) -> Ahead:
        """Commit each whole path on the device, before the host has checked where answers end."""
        accepted = launched.accepted
        # `accepted.depth` [rows, 1] counts the accepted drafts. The target adds one more token,
        # which becomes the next root.
        ahead = Ahead(
            counts=accepted.depth[:, 0] + 1,
            max_count=accepted.path.shape[1],
            roots=take(accepted.emitted, accepted.depth)[:, 0],
        )
        # A tree without drafts is only its root, which already lies in the first scratch slot. The
        # cache then has nothing to move, and needs no path.
        path = accepted.path if launched.tree.levels else None
        cast(StaticCache, self.verifier.cache).commit_ahead(path, ahead)
        self.features.append_ahead(self._features_on_path(launched), ahead)
        self.proposer.advance_ahead(ahead)
        return ahead

    def _settle_caches(self, launched: Launched, ahead: Ahead) -> None:
        """Tell the caches how many of the tokens that they committed ahead were really emitted."""
        # Rows may have joined or left since the round was launched.
        count_by_answer = dict(zip(launched.answers, launched.counts, strict=True))
        counts = [count_by_answer.get(answer, 0) for answer in self.answers]
        cast(StaticCache, self.verifier.cache).settle(counts, ahead.max_count)
        self.features.settle(counts, ahead.max_count)
        self.proposer.settle(counts, ahead.max_count)

    def _features_on_path(self, launched: Launched) -> Tensor | None:
        if not self.keeps_features:
            return None
        if launched.tree.is_plain:  # The path is the root, which is the only node.
            return launched.output.features
        return take(launched.output.features, launched.accepted.path)

    @property
    def runs_ahead(self) -> bool:
        """Whether a round can be launched without the host knowing the previous round's tokens."""
        policy = self.proposer.speculation.policy
        return (
            self.verifier.can_run_ahead(self.answers, policy.levels)
            and policy.runs_ahead
            and self.proposer.can_run_ahead(self.answers)
            and not self.processors.needs_whole_batch
            and not any(answer.processors for answer in self.answers)
        )

    def may_launch_after(self, unsettled: Launched) -> bool:
        """Say whether the next round may be launched now, before `unsettled` has been read.

        That is safe only if setting up the next round does not depend on what `unsettled` accepted.
        So the batch must still have the same rows, and every answer must have room for both rounds'
        tokens within its length limit.
        """
        if unsettled.ahead is None or unsettled.answers != self.answers:
            return False
        if not self.runs_ahead:
            return False
        if self.has_outgrown_window:
            # A text is now too long for the head, which must be restarted on a shortened text. That
            # cannot be done while a round is launched.
            return False
        needed_room = unsettled.ahead.max_count + self.proposer.speculation.policy.levels
        return all(self.stops.room(answer) > needed_room for answer in self.answers)

    def start_drafters(self, shared: Sequence[Shared | None] = ()) -> None:
        """Give the drafters each row's whole text so far. `self.proposer` must be newly made.

        `shared` has, for each row, any state that the drafters saved for a text with the same
        start.
        """
        speculation = self.proposer.speculation
        have_all_answers_ended = not self.continues
        if not speculation.drafters or have_all_answers_ended:
            return

        contexts = []
        next_tokens = []
        for answer in self.answers:
            contexts.append(answer.context)
            # A request for zero tokens has no root. It is about to leave, so any token will do.
            root = answer.tokens[-1] if answer.tokens else 0
            next_tokens.append([*contexts[-1][1:], root])

        device = self.verifier.target.device
        committed = Committed(
            counts=[len(context) for context in contexts],
            tokens=padded(contexts, device),
            next_tokens=padded(next_tokens, device),
            features=self.features.read(),
            encoded=self.encoded_inputs_by_row(),  # These are any source texts or recordings.
            owners=[answer.request.owner for answer in self.answers],
        )
        if speculation.window:
            # The head reads a limited number of tokens, so it skips the middle of a long text.
            self.skipped_tokens = {
                answer: speculation.window.skipped(count - self._tokens_hidden_from_head(answer))
                for answer, count in zip(self.answers, committed.counts, strict=True)
            }
        images = [answer.request.images for answer in self.answers]
        self.proposer.advance_drafters(
            committed, shared, list(self.skipped_tokens.values()), images
        )

    def _tokens_hidden_from_head(self, answer: Generation) -> int:
        """Return the number of image tokens that the head with the `Window` never reads."""
        speculation = self.proposer.speculation
        if not (answer.request.images and speculation.window):
            return 0
        head = speculation.drafters.get(speculation.window.drafter)
        return count_image_tokens(answer.request.images) if head and head.skips_images else 0

    def encoded_inputs_by_row(self) -> list[EncodedInputs]:
        """Return each row's encoded source text or recording, or [] if the requests have none."""
        if not self.encoded_inputs:
            return []
        return [self.encoded_inputs[answer] for answer in self.answers]

    @property
    def has_outgrown_window(self) -> bool:
        """Whether the head has read more than `Window.max_tokens` tokens of any row's text."""
        window = self.proposer.speculation.window
        if window is None:
            return False
        return any(
            answer.length - skipped - self._tokens_hidden_from_head(answer) > window.max_tokens
            for answer, skipped in self.skipped_tokens.items()
        )

    @property
    def continues(self) -> bool:
        """Whether any answer has not ended yet."""
        return any(answer.stop_reason is None for answer in self.answers)

    def round_inputs(self, ahead: Ahead | None = None) -> RoundInputs:
        return RoundInputs.of(self.answers, self.stops, self.verifier.target, ahead)

    def workload(self) -> Workload:
        """Describe the coming round to the tree policy."""
        return Workload(
            rows=len(self.answers),
            context=max(answer.length for answer in self.answers),
            sampled=any(answer.request.sampling.temperature for answer in self.answers),
            answers=self.answers,
            time_verifying=lambda nodes: self.verifier.measure(self.round_inputs(), nodes),
        )

    def save(self, row: int, *, with_drafters: bool = True) -> Prefix:
        """Return all that has been computed for a row's text, for later prompts to reuse."""
        target_cache = cast(ShareableCache, self.verifier.cache).save(row)
        # A head may read only the start and the end of a long text (see `Window`). Its state then
        # does not cover the whole text, so another prompt cannot reuse it.
        has_skipped = bool(self.skipped_tokens.get(self.answers[row]))
        drafter_states = self.proposer.save(row) if with_drafters and not has_skipped else {}
        return Prefix(target_cache, self.features.save(row), drafter_states)

    def join(self, other: "Batch") -> None:
        """Append the rows of another batch, between two rounds."""
        self.verifier.cache.join(other.verifier.cache)
        self.features.join(other.features)
        self.proposer.join(other.proposer)
        # Build a new list, because a `Launched` round still refers to the old one.
        self.answers = self.answers + other.answers
        self.encoded_inputs |= other.encoded_inputs
        self.skipped_tokens |= other.skipped_tokens

    def drop(self, leaving: Collection[Generation]) -> None:
        """Remove the rows of some answers, between two rounds."""
        kept_rows = [row for row, answer in enumerate(self.answers) if answer not in leaving]
        if 0 < len(kept_rows) < len(self.answers):
            self.verifier.cache.keep_rows(kept_rows)
            self.features.keep_rows(kept_rows)
            self.proposer.keep_rows(kept_rows)
        self.answers = [self.answers[row] for row in kept_rows]
        for answer in leaving:
            self.encoded_inputs.pop(answer, None)
            self.skipped_tokens.pop(answer, None)
