"""Take one training step, and measure the losses on held-out conversations."""

import math
from dataclasses import replace
from typing import Any

import torch

from eagle.core.noise import derive_seed
from eagle.errors import on_out_of_memory, require
from eagle.nn.flash import Causal, checked_flash_causal, torch_causal
from eagle.train.backends.pytorch import Backend
from eagle.train.data.batches import Batcher, samples_of_step
from eagle.train.input_scaling import scale_weights
from eagle.train.objective import Objective
from eagle.train.setup import Setup
from eagle.train.teacher import Teacher


class Trainer:
    def __init__(self, setup: Setup, backend: Backend) -> None:
        self._setup, self._backend = setup, backend
        settings, target, device = setup.settings, setup.target, setup.models.placement.device
        self._forwards = settings.gradient_accumulation_steps * backend.ranks
        self._per_step = settings.batch_size * self._forwards
        self.step = 0
        self.steps = settings.max_steps or settings.epochs * math.ceil(
            len(setup.training) / self._per_step
        )
        self._schedule = backend.schedule(settings, self.steps)
        self.head, statistics = setup.first_head()
        if setup.settings.input_scaling:
            scale_weights(self.head, statistics)
        for layer in self.head.output_layers():
            layer.requires_grad_(settings.train_lm_head)
        teacher = Teacher.of(setup.models).among(setup.vocabulary.ids).to(device)
        causal: Causal = torch_causal
        if setup.models.placement.flash:
            causal = checked_flash_causal(device, target.shape.hidden_size // target.shape.heads)
        embeddings = setup.models.embeddings().to(device)
        self.objective = Objective(
            self.head.to(device), embeddings, teacher, statistics, settings, causal
        )
        self._plain = Batcher(
            setup.features,
            target.shape.hidden_size,
            settings.batch_size,
            device,
            anchors=settings.anchors if self.head.draws_anchors else None,
        )
        noise = (settings.feature_noise * statistics.std).to(device)
        self._batcher = replace(
            self._plain,
            prompt_weight=settings.prompt_weight,
            noise=noise if settings.feature_noise else None,
        )
        backend.start(self.objective, settings)

    def train_step(self) -> dict[str, Any]:
        setup, settings, backend = self._setup, self._setup.settings, self._backend
        seed = derive_seed(settings.seed, "step", self.step)
        samples = samples_of_step(setup.training, self.step, self._per_step, settings.seed)
        vocabulary = setup.vocabulary.sample(settings.loss_vocab_size, samples, seed)
        own = range(backend.rank, self._forwards, backend.ranks)
        rate = self._schedule(self.step)
        with on_out_of_memory("lower --batch-size, --max-length, --unroll or --loss-vocab-size"):
            sums = backend.step(self._batcher.batches(samples, own, vocabulary, seed), rate)
        sums = backend.total(sums)
        self.step += 1
        require(sums.isfinite().all(), f"the loss at step {self.step} is not finite; lower --lr")
        tokens = sum(len(sample.tokens) for sample in samples)
        return {"lr": rate, "tokens": tokens, **self.objective.summarize(sums)}

    @torch.no_grad()
    def held_out_losses(self) -> dict[str, Any]:
        """Return means over the answers' tokens, with no noise and the whole draft vocabulary."""
        batches = self._plain.batches(list(self._setup.held_out))
        self.head.eval()
        sums = torch.stack([self.objective(batch)[1] for batch in batches]).sum(0)
        self.head.train()
        return self.objective.summarize(sums)
