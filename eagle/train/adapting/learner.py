"""Train a candidate head on recent answers, and use it only when newer answers prove it better.

Each update begins with a test on the answers that have arrived since the last one. The test counts
the rounds that each of three heads would need to decode those answers: the candidate, the head in
use, and the *start head*, from which the learning began. The candidate, which is also called the
*student*, then trains on those answers for the next update.
"""

import logging
import time
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean, stdev

import torch
from torch import Tensor

from eagle.core.learning import InUse, Learner
from eagle.core.records import Generation
from eagle.drafters.head import load_head
from eagle.drafters.suffix_automaton import SuffixAutomaton
from eagle.heads.files import HeadFiles
from eagle.models.frozen import load_frozen
from eagle.models.loaded import Models
from eagle.models.placement import Placement
from eagle.options import Precision
from eagle.train.adapting.folder import AdaptFolder
from eagle.train.adapting.student import Student, draft_vocabulary_of, unroller_for
from eagle.train.adapting.traffic import MIN_UNSEEN_ANSWERS, Example, Traffic
from eagle.train.chain_replay import accepted_lengths, replay_chain
from eagle.train.data.batches import Batcher
from eagle.utils.sequences import common_prefix_length

# Heads are compared by the rounds that they need when they draft chains of this many tokens.
_CHAIN_LEVELS = 4
# A candidate counts as better only if the rounds that it saves exceed this many standard errors.
_MIN_STANDARD_ERRORS = 2.0
_MAX_NEW_ANSWERS = 32  # With a limit on its time, an update tests on at most this many answers.

_log = logging.getLogger(__name__)


class AdaptingHead(Learner):
    """Trains the head of --adapt on recent answers, of which it keeps at most `max_tokens`.

    An update begins only while learning has taken less than `time_share` of the time since this
    object was made. So learning exceeds that share by at most one update.
    """

    reads_features = True

    def __init__(
        self,
        name: str,
        models: Models,
        folder: AdaptFolder,
        precision: Precision | None,
        max_tokens: int,
        time_share: float = 1.0,
    ) -> None:
        self.name = name
        self.traffic = Traffic(max_tokens, skips_images=folder.open_head_in_use().skips_images)
        self._models = models
        self._folder = folder
        self._precision = precision
        self._start_head = folder.open_start_head()
        self._student: Student | None = None
        self.time_share = time_share
        self._start_time = time.perf_counter()
        self._learning_seconds = 0.0
        self._load_head_in_use()

    def add(self, answer: Generation) -> None:
        # An answer that has an `owner` is private. It is not learnt from, because all users share
        # the head's weights.
        if not answer.request.owner:
            self.traffic.add(answer)

    @property
    def is_due(self) -> bool:
        allowed_seconds = self.time_share * (time.perf_counter() - self._start_time)
        has_time = self._learning_seconds < allowed_seconds
        return has_time and len(self.traffic.unseen) >= MIN_UNSEEN_ANSWERS

    def learn(self) -> None:
        start_time = time.perf_counter()
        try:
            # Use only as many threads as there are free cores. Otherwise several threads would run
            # on one core, and would wait for each other at every step.
            with self._models.cores.share():
                self._test_and_train()
        finally:
            self._learning_seconds += time.perf_counter() - start_time

    def _test_and_train(self) -> None:
        """Test the heads on new answers that no head has seen, and then train on those answers."""
        new_examples = self.traffic.take_unseen()
        if self.time_share < 1:
            # Answers pile up while the learner waits for its time. An update takes only the newest,
            # or else each would take longer than the last. The others join the older examples.
            self.traffic.mark_as_seen(new_examples[:-_MAX_NEW_ANSWERS])
            new_examples = new_examples[-_MAX_NEW_ANSWERS:]

        # `self._student` stays None until this update has succeeded. So after an error, the next
        # update makes a new student from the head in use. A student whose weights are not finite is
        # replaced in the same way.
        student = self._student
        self._student = None
        candidate = student.files() if student else None
        if candidate and not _is_finite(candidate):
            student = None
            candidate = None
        self._choose_head(candidate, new_examples)

        # The test is over, so the new examples join the older examples that may be trained on.
        # `mark_as_seen` returns them all.
        all_examples = self.traffic.mark_as_seen(new_examples)
        if student is None:
            # No drafter is loaded for as long as the head in use still has random weights.
            is_untrained = self.in_use.drafter is None
            stored = self._folder.open_head_in_use()
            student = Student(self._models, stored, new_examples, is_untrained=is_untrained)
        student.train(new_examples, all_examples)
        self._student = student

    def _choose_head(self, candidate: HeadFiles | None, examples: Sequence[Example]) -> None:
        """Switch to `candidate` if it is proven better than the head in use.

        Otherwise, switch back to the start head if that does better than the head in use.
        """
        folder = self._folder
        uses_start_head = folder.version == 0
        if candidate is None and uses_start_head:
            return

        # If the start head has random weights, decoding drafts by lookup in the text instead. So
        # that is what gets measured, by passing None.
        began_from_trained_head = bool(folder.origin)
        start_files = self._start_head.files() if began_from_trained_head else None
        start_rounds = self._count_rounds(start_files, examples)
        current_rounds = start_rounds
        if not uses_start_head:
            current_rounds = self._count_rounds(folder.open_head_in_use().files(), examples)

        if candidate is not None:
            candidate_rounds = self._count_rounds(candidate, examples)
            is_no_worse_than_start = sum(candidate_rounds) <= sum(start_rounds)
            if is_no_worse_than_start and _is_proven_better(candidate_rounds, current_rounds):
                folder.store_new_version(self._start_head.kind, candidate)
                message = "version %d of the head is in use: it took %d rounds in place of %d"
                _log.info(message, folder.version, sum(candidate_rounds), sum(current_rounds))
                self._load_head_in_use()
                return

        if sum(current_rounds) > sum(start_rounds):
            folder.restore_start_head(self._start_head.kind, self._start_head.files())
            _log.info("the traffic has changed, so the head is again what it began from")
            self._load_head_in_use()

    @torch.no_grad()
    def _load_head_in_use(self) -> None:
        """Load the drafter from the folder's files, so that a restart drafts in the same way."""
        folder = self._folder
        drafter = None
        began_from_trained_head = bool(folder.origin)
        if began_from_trained_head or folder.version > 0:  # Otherwise the weights are still random.
            drafter = load_head(self._models, folder.open_head_in_use(), self._precision)
        self.in_use = InUse(drafter, folder.version)

    def _count_rounds(self, head: HeadFiles | None, examples: Sequence[Example]) -> list[int]:
        """Return the number of rounds that each answer would take with `head`.

        If `head` is None, the drafts are instead copied from earlier in the text, by prompt lookup.
        """
        max_levels = self._start_head.config.levels
        levels = min(_CHAIN_LEVELS, max_levels) if max_levels else _CHAIN_LEVELS
        if head is None:
            accepted = [_accepted_by_lookup(example, levels) for example in examples]
        else:
            accepted = self._accepted_by_head(head, examples, levels)

        rounds = []
        for example, accepted_at_position in zip(examples, accepted, strict=True):
            # The draft at position t follows token t + 1, so the answer's mask is shifted by one.
            in_answer = example.sample.answered[1:].tolist()
            rounds.append(replay_chain(accepted_at_position, in_answer, levels).rounds)
        return rounds

    @torch.no_grad()
    def _accepted_by_head(
        self, files: HeadFiles, examples: Sequence[Example], levels: int
    ) -> list[Tensor]:
        """For each example, count the head's drafts that would be accepted at each position."""
        placement = self._models.draft_placement
        # The unroller runs a head over a whole text. Its `teacher` is the target's output layer.
        unroller = unroller_for(self._models, draft_vocabulary_of(files))
        unroller = replace(unroller, teacher=unroller.teacher.to(placement.dtype))

        head = self._start_head.kind.empty(files.config)
        # The unroller runs the head in ordinary torch, as training does. So, unlike a drafter's,
        # these weights are neither quantized nor packed into a kernel's layout.
        plain_torch = Placement.on(placement.device, placement.dtype, plain=True)
        load_frozen(head, files.weights.__getitem__, plain_torch, pack=False)
        head.eval()
        # The head now looks up the embeddings of any special tokens that it needs, such as a mask.
        head.read_embeddings(unroller.embeddings.__getitem__)

        batcher = Batcher(files.config.target_hidden_size, placement.device)
        accepted = []
        for example in examples:
            # `scale` multiplies the loss weights. No loss is computed here, so 1 will do.
            batch = batcher.batch([example.sample], [example.features], scale=1)
            accepted.append(accepted_lengths(unroller, head, batch, levels))
        return accepted


def _is_finite(head: HeadFiles) -> bool:
    return all(weight.isfinite().all() for weight in head.weights.values())


def _is_proven_better(candidate_rounds: list[int], current_rounds: list[int]) -> bool:
    """Say whether the mean of the rounds saved on each answer is well above its standard error."""
    pairs = zip(current_rounds, candidate_rounds, strict=True)
    savings = [current - candidate for current, candidate in pairs]
    standard_error = stdev(savings) / len(savings) ** 0.5
    return fmean(savings) > _MIN_STANDARD_ERRORS * standard_error


def _accepted_by_lookup(example: Example, levels: int) -> Tensor:
    """Return how many drafted tokens would be accepted at each position, with a lookup drafter.

    That drafter finds the longest suffix of the text that has occurred before, and drafts the
    tokens that followed it there.
    """
    tokens = example.sample.tokens.tolist()
    automaton = SuffixAutomaton()
    accepted = []
    for position, token in enumerate(tokens):
        automaton.append(token)
        if automaton.match_length == 0:
            accepted.append(0)
            continue
        next_tokens = tokens[position + 1 : position + 1 + levels]
        draft = [automaton.continuation(offset) for offset in range(len(next_tokens))]
        accepted.append(common_prefix_length(next_tokens, draft))
    # Entry t must be the draft that follows token t + 1, as in the result of `accepted_lengths`.
    return torch.tensor(accepted[1:])
