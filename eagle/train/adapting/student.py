"""The copy of a head that trains, with the training loop's own objective."""

import math
import random
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from eagle.heads.base import HeadFiles
from eagle.heads.feature_statistics import FeatureStatistics
from eagle.heads.storage import StoredHead, rounded_weights
from eagle.models.loaded import Models
from eagle.nn.packing import Packing
from eagle.train.adapting.traffic import Example
from eagle.train.data.batches import Batcher
from eagle.train.data.vocabulary import DraftVocabulary, TokenCounts
from eagle.train.drafts import Unroller
from eagle.train.input_scaling import scale_weights, without_scaling
from eagle.train.objective import Objective
from eagle.train.optimizers.pytorch import TorchOptimizer
from eagle.train.options import Hyperparameters
from eagle.train.teacher import Teacher

SETTINGS = Hyperparameters(
    unroll=3,
    level_decay=0.8,
    loss_vocab_size=2048,
    weight_decay=0.0,
    anchors=128,
)
_STEP_TOKENS = 320  # A step trains on about this many tokens of answers.
_PASSES = 3  # Each fresh token pays for training on this many.
_NEW_RATE, _RATE = 3e-3, 1e-3  # The learning rates of a new head, and of a trained one.


class Student:
    def __init__(
        self, models: Models, stored: StoredHead, examples: Sequence[Example], *, is_new: bool
    ) -> None:
        self._models, self._stored, self._random = models, stored, random.Random(0)
        self._rate, device = _NEW_RATE if is_new else _RATE, models.draft_placement.device
        self.ids = ids_of(stored)
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            # The first token is left out, because its states are thousands of times larger.
            rows = torch.cat([e.features[1:][e.sample.answered[1:]] for e in examples]).float()
            read = models.embeddings()[torch.cat([each.sample.tokens for each in examples])]
            statistics = FeatureStatistics(rows, read.float().square().mean().sqrt().cpu())
            self._head = head = stored.kind.cls(stored.config)
            head.start_from(stored.weights(), statistics)
            if is_new:
                head.initialize(statistics, models.lm_head()[self.ids])
            scale_weights(head, statistics)
        settings = replace(
            SETTINGS,
            unroll=head.config.levels or SETTINGS.unroll,
            feature_weight=head.feature_weight or 0.0,
            train_lm_head=bool(head.output_layers()) and head.always_trains_output_layers,
            confidence_weight=1.0,
            bf16=_has_bfloat16(device),
        )
        self._objective = Objective(
            head.to(device), unroller_for(models, self.ids), statistics, settings
        )
        self._backend = TorchOptimizer()
        self._backend.start(self._objective, settings)
        self._batcher = Batcher(
            models.target.shape.hidden_size,
            device,
            noise=(settings.feature_noise * statistics.std).to(device),
            anchors=settings.anchors if head.draws_anchors else None,
        )

    def train(self, fresh: Sequence[Example], seen: Sequence[Example]) -> None:
        """Half of each step is fresh. The rate falls towards the end, where the head is judged."""
        vocabulary = self._vocabulary_for(seen)
        steps = math.ceil(_PASSES * sum(map(_answer_tokens, fresh)) / _STEP_TOKENS)
        for step in range(steps):
            chosen: list[Example] = []
            while sum(map(_answer_tokens, chosen)) < _STEP_TOKENS and len(chosen) < len(seen):
                chosen.append(self._random.choice(seen if len(chosen) % 2 else fresh))
            (samples, features), seed = zip(*chosen, strict=True), self._random.getrandbits(48)
            covered = vocabulary.sample(SETTINGS.loss_vocab_size, samples, seed)
            batch = self._batcher.batch(
                samples, features, self._batcher.scale_for(samples), covered, seed
            )
            self._backend.step([batch], self._rate * (1 - step / steps))

    def files(self) -> HeadFiles:
        """Return the head as it would be saved."""
        stored, plain = self._stored, without_scaling(self._stored.kind, self._head)
        dtype = torch.bfloat16 if self._models.placement.dtype == torch.bfloat16 else torch.float16
        return HeadFiles(stored.config, stored.fields, rounded_weights(plain, dtype), self.ids)

    def _vocabulary_for(self, examples: Sequence[Example]) -> DraftVocabulary:
        """A head that uses the target's output layer swaps unused tokens for its traffic's."""
        counts = TokenCounts.of([each.sample for each in examples], self._stored.config.vocab_size)
        if not self._head.output_layers() and self._head.bias_weight() is None:
            ranks = (2 * counts.conversations).index_add(0, self.ids, torch.ones_like(self.ids))
            self.ids = ranks.argsort(descending=True, stable=True)[: len(self.ids)].sort().values
            self._objective.unroller = unroller_for(self._models, self.ids)
        return DraftVocabulary(counts, len(self.ids), self.ids)


def ids_of(stored: StoredHead | HeadFiles) -> Tensor:
    return (
        torch.arange(stored.config.vocab_size) if stored.vocabulary is None else stored.vocabulary
    )


def unroller_for(models: Models, ids: Tensor) -> Unroller:
    device = models.draft_placement.device
    teacher = Teacher.of(models).among(ids).to(device)
    return Unroller(models.embeddings().to(device), teacher, ids.to(device), Packing(()))


def _answer_tokens(example: Example) -> int:
    return int(example.sample.answered.sum())


def _has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu._is_avx512_bf16_supported())
