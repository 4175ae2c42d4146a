"""Take one training step, and measure the losses on held-out conversations."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import torch

from eagle.core.noise import derive_seed
from eagle.errors import EagleError, on_out_of_memory
from eagle.train.data.batches import TrainingBatch
from eagle.train.data.corpus import Sample
from eagle.train.data.order import Order, packed
from eagle.train.input_scaling import scale_weights
from eagle.train.objective import Objective
from eagle.train.optimizers.pytorch import Backend
from eagle.train.setup import Setup

_LESS_MEMORY = "add --recompute, or lower --batch-size, --batch-tokens, --max-length or --unroll"


class Trainer:
    def __init__(self, setup: Setup, backend: Backend, passes: int | None = None) -> None:
        """`passes` counts a step's forward passes on all ranks. A resumed run keeps its own."""
        self._setup, self._backend = setup, backend
        settings, device = setup.settings, setup.models.placement.device
        passes = passes or settings.gradient_accumulation_steps * backend.ranks
        self._order = Order(setup.training, settings, passes)
        self.step, self.steps = 0, self._order.steps_of(settings.epochs, settings.max_steps)
        self._schedule = backend.schedule(settings, self.steps)
        self.head, statistics = setup.first_head()
        if settings.input_scaling:
            scale_weights(self.head, statistics)
        self.objective = Objective(self.head.to(device), setup.unroller, statistics, settings)
        self._batcher = replace(
            setup.batcher,
            prompt_weight=settings.prompt_weight,
            noise=(settings.feature_noise * statistics.std).to(device)
            if settings.feature_noise
            else None,
        )
        self._own_passes = math.ceil(passes / backend.ranks)
        own = replace(settings, gradient_accumulation_steps=self._own_passes)
        backend.start(self.objective, own)

    def train_step(self) -> dict[str, Any]:
        """The host reads from the device only once, after the step has ended."""
        backend, passes = self._backend, self._order.passes_of(self.step)
        for step in (self.step, self.step + 1):
            self._request(step)
        rate = self._schedule(self.step)
        with on_out_of_memory(_LESS_MEMORY):
            sums = backend.total(backend.step(self.batches(passes), rate)).cpu()
        self.step += 1
        if not sums.isfinite().all():
            self._blame(passes)
        tokens = sum(len(sample.tokens) for sample in chain(*passes))
        return {"lr": rate, "tokens": tokens, **self.objective.summarize(sums)}

    def await_features(self) -> None:
        """Raise now if the next step's features cannot be had, while the run can still be saved."""
        self._setup.features.wait_for(self._request(self.step))

    def batches(self, passes: Sequence[Sequence[Sample]]) -> Iterator[TrainingBatch]:
        """Yield this rank's batches. The weights of all ranks' batches add up to 1."""
        setup, samples = self._setup, list(chain(*passes))
        seed = derive_seed(setup.settings.seed, "step", self.step)
        vocabulary = setup.vocabulary.sample(setup.settings.loss_vocab_size, samples, seed)
        scale, own = self._batcher.scale_for(samples), self._share(passes)
        for number in range(self._own_passes):
            chosen = own[number] if number < len(own) else []
            features = setup.features.read_all(chosen)
            setup.online.join()
            if chosen:
                yield self._batcher.batch(chosen, features, scale, vocabulary, seed)
            else:  # Every rank must run every forward pass, so it runs one without a weight.
                nothing = Sample(
                    "", torch.zeros(2, dtype=torch.long), torch.ones(2, dtype=torch.bool)
                )
                yield self._batcher.batch([nothing], [torch.zeros(2, setup.width)], 0, vocabulary)

    @torch.no_grad()
    def held_out_losses(self) -> dict[str, Any]:
        """Return means over the answers' tokens, with no noise and the whole draft vocabulary."""
        setup, samples = self._setup, list(self._setup.held_out)
        scale = setup.batcher.scale_for(samples)
        self.head.eval()
        try:
            sums = [
                self.objective(setup.batcher.batch(own, setup.features.read_all(own), scale))[1]
                for own in packed(samples, setup.settings)
            ]
        finally:
            self.head.train()
        return self.objective.summarize(torch.stack(sums).sum(0))

    def _share(self, passes: Sequence[Sequence[Sample]]) -> Sequence[Sequence[Sample]]:
        return passes[self._backend.rank :: self._backend.ranks]

    def _request(self, step: int) -> list[Sample]:
        """Ask for a step's features ahead of time. Return this rank's conversations of it."""
        features = self._setup.features
        if step >= self.steps or not features.reads_ahead:
            return []
        features.request(own := list(chain(*self._share(self._order.passes_of(step)))))
        return own

    def _blame(self, passes: Sequence[Sequence[Sample]]) -> None:
        for sample in chain(*passes):
            self._setup.features.read(sample)  # It raises if the target's features are not finite.
        raise EagleError(f"the loss at step {self.step} is not finite; lower --lr")
