"""Train a candidate on recent answers, and use it only when newer answers prove it better."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean, stdev

import torch

from eagle.core.learning import InUse, Learner
from eagle.core.records import Generation
from eagle.drafters.head import load_head
from eagle.drafters.suffix_automaton import SuffixAutomaton
from eagle.heads.base import HeadFiles
from eagle.models.loaded import Models
from eagle.nn.weights import load_frozen
from eagle.options import Precision
from eagle.train.adapting.folder import Folder
from eagle.train.adapting.student import Student, ids_of, unroller_for
from eagle.train.adapting.traffic import FRESH_ANSWERS, Example, Traffic
from eagle.train.data.batches import Batcher
from eagle.train.held_out_tau import chain_along, hits_by_start
from eagle.utils.sequences import common_prefix_length

_CHAIN = 4  # Heads are compared by the rounds that a chain of this length takes.
_ERRORS = 2.0  # A gain must be this many standard errors.
_log = logging.getLogger(__name__)


class AdaptingHead(Learner):
    reads_features = True

    def __init__(
        self, name: str, models: Models, folder: Folder, precision: Precision | None, tokens: int
    ) -> None:
        self.name, self._models, self._folder, self._precision = name, models, folder, precision
        self.traffic, self._start = Traffic(tokens), folder.open("start")
        self._student: Student | None = None
        self._use_folder()

    def add(self, answer: Generation) -> None:
        """Weights are shared by all, so an answer that has an owner is not learnt from."""
        if not answer.request.owner:
            self.traffic.add(answer)

    @property
    def is_due(self) -> bool:
        return len(self.traffic.fresh) >= FRESH_ANSWERS

    def learn(self) -> None:
        # Beside a busy process, threads that share a core would wait for each other at every step.
        with self._models.cores.share():
            self._judge_and_train()

    def _judge_and_train(self) -> None:
        """Judge every head on the answers that none has seen, and then train on those too."""
        fresh, student, self._student = self.traffic.take_fresh(), self._student, None
        candidate = student.files() if student else None
        if candidate and not all(each.isfinite().all() for each in candidate.weights.values()):
            student = candidate = None  # It starts again from the head in use, as after an error.
        self._choose(candidate, fresh)
        seen, is_new = self.traffic.keep(fresh), self.in_use.drafter is None
        student = student or Student(self._models, self._folder.open(), fresh, is_new=is_new)
        student.train(fresh, seen)
        self._student = student

    def _choose(self, candidate: HeadFiles | None, fresh: Sequence[Example]) -> None:
        folder, kind = self._folder, self._start.kind
        if not (candidate or folder.version):
            return
        start = self._rounds(self._start.files() if folder.origin else None, fresh)
        used = self._rounds(folder.open().files(), fresh) if folder.version else start
        own = self._rounds(candidate, fresh) if candidate else used
        saved = [before - now for before, now in zip(used, own, strict=True)]
        is_proven = fmean(saved) > _ERRORS * stdev(saved) / len(saved) ** 0.5
        if candidate and is_proven and sum(own) <= sum(start):
            folder.replace(kind, candidate)
            message = "version %d of the head is in use: it took %d rounds in place of %d"
            _log.info(message, folder.version, sum(own), sum(used))
        elif sum(used) > sum(start):
            folder.replace(kind, self._start.files(), is_start=True)
            _log.info("the traffic has changed, so the head is again what it began from")
        else:
            return
        self._use_folder()

    @torch.no_grad()
    def _use_folder(self) -> None:
        """The drafter is loaded from the files, so that a restart drafts in the same way."""
        folder = self._folder
        has_head = folder.origin or folder.version
        drafter = load_head(self._models, folder.open(), self._precision) if has_head else None
        self.in_use = InUse(drafter, folder.version)

    @torch.no_grad()
    def _rounds(self, files: HeadFiles | None, examples: Sequence[Example]) -> list[int]:
        """Return the rounds that each answer would take. Without `files`, lookup drafts."""
        levels = min(_CHAIN, self._start.config.levels or _CHAIN)
        if files is None:
            hits = [_lookup_hits(each.sample.tokens.tolist(), levels) for each in examples]
        else:
            placement, head = self._models.draft_placement, self._start.kind.empty(files.config)
            load_frozen(head, files.weights.__getitem__, replace(placement, kernels=()), pack=False)
            unroller = unroller_for(self._models, ids_of(files))
            unroller = replace(unroller, teacher=unroller.teacher.to(placement.dtype))
            head.eval().read_embeddings(unroller.embeddings.__getitem__)
            batcher = Batcher(files.config.target_hidden_size, placement.device)
            batches = (batcher.batch([each.sample], [each.features], 1) for each in examples)
            hits = [hits_by_start(unroller, head, batch, levels) for batch in batches]
        masks = (each.sample.answered[1:].tolist() for each in examples)
        return [chain_along(*pair, levels).rounds for pair in zip(hits, masks, strict=True)]


def _lookup_hits(text: list[int], levels: int) -> torch.Tensor:
    """Do what `hits_by_start` does, for a copy of what followed the longest repeated suffix."""
    matcher, hits = SuffixAutomaton(), []
    for place, token in enumerate(text):
        matcher.append(token)
        wanted = text[place + 1 :][: levels if matcher.match_length else 0]
        hits.append(common_prefix_length(wanted, [*map(matcher.continuation, range(len(wanted)))]))
    return torch.tensor(hits[1:])
