"""Train a candidate head on recent answers, and use it only when newer answers prove it better.

Each update begins with a test on the answers that have arrived since the last one. It compares
three heads by the rounds that they would have taken: the candidate, the head in use, and the start
head that the folder began from. The candidate then trains on those answers, for the next update.
"""

import logging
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

_CHAIN_LEVELS = 4  # Heads are compared by the rounds that a chain of this length takes.
_MIN_STANDARD_ERRORS = 2.0  # A candidate's gain must be larger than this to count as proven.

_log = logging.getLogger(__name__)


class AdaptingHead(Learner):
    """The learner of --adapt. It remembers at most `max_tokens` of recent answers."""

    reads_features = True

    def __init__(
        self,
        name: str,
        models: Models,
        folder: AdaptFolder,
        precision: Precision | None,
        max_tokens: int,
    ) -> None:
        self.name = name
        self.traffic = Traffic(max_tokens)
        self._models = models
        self._folder = folder
        self._precision = precision
        self._start_head = folder.open_start_head()
        self._student: Student | None = None
        self._load_head_in_use()

    def add(self, answer: Generation) -> None:
        # All users share the head's weights, so a private answer must not be learnt from.
        if not answer.request.owner:
            self.traffic.add(answer)

    @property
    def is_due(self) -> bool:
        return len(self.traffic.unseen) >= MIN_UNSEEN_ANSWERS

    def learn(self) -> None:
        # Beside a busy process, threads that share a core would wait for each other at every step.
        with self._models.cores.share():
            self._test_and_train()

    def _test_and_train(self) -> None:
        """Test the heads on the answers that none of them has seen, and then train on those."""
        new_examples = self.traffic.take_unseen()

        # The student is put back only at the end. So after an error, or if its weights are not
        # finite, a new student starts from the head in use.
        student = self._student
        self._student = None
        candidate = student.files() if student else None
        if candidate and not _is_finite(candidate):
            student = None
            candidate = None
        self._choose_head(candidate, new_examples)

        all_examples = self.traffic.mark_as_seen(new_examples)
        if student is None:
            is_untrained = self.in_use.drafter is None
            stored = self._folder.open_head_in_use()
            student = Student(self._models, stored, new_examples, is_untrained=is_untrained)
        student.train(new_examples, all_examples)
        self._student = student

    def _choose_head(self, candidate: HeadFiles | None, examples: Sequence[Example]) -> None:
        """Switch to a candidate that is proven better, or back to a start head that is better."""
        folder = self._folder
        uses_start_head = folder.version == 0
        if candidate is None and uses_start_head:
            return

        # A random start head is never used, so lookup drafting stands in for it.
        start_files = self._start_head.files() if folder.origin else None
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
        if folder.origin or folder.version > 0:  # Otherwise the folder holds random weights.
            drafter = load_head(self._models, folder.open_head_in_use(), self._precision)
        self.in_use = InUse(drafter, folder.version)

    def _count_rounds(self, head: HeadFiles | None, examples: Sequence[Example]) -> list[int]:
        """Return the rounds that each answer would take with `head`, or else with lookup."""
        max_levels = self._start_head.config.levels
        levels = min(_CHAIN_LEVELS, max_levels) if max_levels else _CHAIN_LEVELS
        if head is None:
            accepted = [_accepted_by_lookup(example, levels) for example in examples]
        else:
            accepted = self._accepted_by_head(head, examples, levels)

        rounds = []
        for example, accepted_from in zip(examples, accepted, strict=True):
            in_answer = example.sample.answered[1:].tolist()
            rounds.append(replay_chain(accepted_from, in_answer, levels).rounds)
        return rounds

    @torch.no_grad()
    def _accepted_by_head(
        self, files: HeadFiles, examples: Sequence[Example], levels: int
    ) -> list[Tensor]:
        """Return the `accepted_lengths` of a head on each example."""
        placement = self._models.draft_placement
        unroller = unroller_for(self._models, draft_vocabulary_of(files))
        unroller = replace(unroller, teacher=unroller.teacher.to(placement.dtype))

        head = self._start_head.kind.empty(files.config)
        plain_placement = Placement.on(placement.device, placement.dtype, plain=True)
        load_frozen(head, files.weights.__getitem__, plain_placement, pack=False)
        head.eval()
        head.read_embeddings(unroller.embeddings.__getitem__)

        batcher = Batcher(files.config.target_hidden_size, placement.device)
        accepted = []
        for example in examples:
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
    """Return what `accepted_lengths` does, for a lookup drafter.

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
    return torch.tensor(accepted[1:])  # Column t of a batch drafts after token t + 1.
