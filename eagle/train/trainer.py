"""Take training steps, and measure the losses on held-out conversations."""

import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import chain
from typing import Any, NoReturn

import torch
from torch import Tensor

from eagle.core.noise import derive_seed
from eagle.errors import EagleError, on_out_of_memory
from eagle.train.data.batches import TrainingBatch
from eagle.train.data.corpus import Sample
from eagle.train.data.order import Order, divide_into_passes
from eagle.train.input_scaling import scale_weights
from eagle.train.metrics import Metrics
from eagle.train.objective import Objective
from eagle.train.on_policy import OnPolicy
from eagle.train.optimizers.base import HeadOptimizer
from eagle.train.setup import Setup
from eagle.utils.progress import progress_bar

_OUT_OF_MEMORY_ADVICE = (
    "add --recompute, or lower --batch-size, --batch-tokens, --max-length or --unroll"
)

# A step's forward passes, each as the conversations that it holds.
Passes = Sequence[Sequence[Sample]]


class Trainer:
    """Holds the head that is being trained, and advances it one optimizer step at a time.

    `passes_per_step` counts a step's forward passes on all ranks together. By default it follows
    from the options. A resumed run passes the checkpoint's value, so that its steps keep their size
    even if the number of ranks has changed.
    """

    def __init__(
        self, setup: Setup, optimizer: HeadOptimizer, passes_per_step: int | None = None
    ) -> None:
        self._setup = setup
        self._optimizer = optimizer
        settings = setup.settings
        device = setup.models.placement.device

        if passes_per_step is None:
            passes_per_step = settings.gradient_accumulation_steps * optimizer.ranks
        self.passes_per_step = passes_per_step
        self._passes_per_rank = math.ceil(passes_per_step / optimizer.ranks)
        training_samples = setup.training
        self._order = Order(training_samples, settings, passes_per_step)

        self.step = 0  # This counts the steps that have been taken.
        self.total_steps = self._order.total_steps(settings.epochs, settings.max_steps)
        self._schedule = optimizer.schedule(settings, self.total_steps)

        self.head, feature_statistics = setup.initial_head()
        if settings.input_scaling:
            scale_weights(self.head, feature_statistics)
        on_policy = OnPolicy(setup.models.decoder, settings.anchors) if settings.on_policy else None
        self.objective = Objective(
            self.head.to(device), setup.unroller, feature_statistics, settings, on_policy
        )

        noise = None
        if settings.feature_noise:
            noise = (settings.feature_noise * feature_statistics.std).to(device)
        self._batcher = replace(setup.batcher, prompt_weight=settings.prompt_weight, noise=noise)

        rank_settings = replace(settings, gradient_accumulation_steps=self._passes_per_rank)
        optimizer.start(self.objective, rank_settings)

    def train_step(self) -> dict[str, Any]:
        """Take one optimizer step, and return its metrics over all ranks.

        The host reads from the device only once, after the step has ended.
        """
        passes = self._order.passes_of(self.step)
        self._request_features(self.step)
        self._request_features(self.step + 1)

        learning_rate = self._schedule(self.step)
        self.objective.progress = self.step / self.total_steps
        setup = self._setup
        float32_products = setup.models.backend.training_products(setup.target.shape.hidden_size)
        products = nullcontext() if setup.settings.bf16 else float32_products
        with on_out_of_memory(_OUT_OF_MEMORY_ADVICE), products:
            batch_metrics = self._optimizer.step(self.batches(passes), learning_rate)
            metrics = Metrics.add_up(batch_metrics, self._optimizer.all_reduce)
        self.step += 1

        if not metrics.is_finite():
            self._raise_for_infinite_loss(passes)
        tokens = sum(len(sample.tokens) for sample in chain(*passes))
        return {"lr": learning_rate, "tokens": tokens, **metrics.as_log()}

    def wait_for_next_features(self) -> None:
        """If a server supplies the features, wait until the next step's features have arrived.

        A failure of the server then shows up between two steps, where the run can still be saved.
        """
        self._setup.features.wait_for(self._request_features(self.step))

    def batches(self, passes: Passes) -> Iterator[TrainingBatch]:
        """Yield this rank's batches of a step. Their loss weights add up to 1 over all ranks."""
        setup = self._setup
        all_samples = list(chain(*passes))
        seed = derive_seed(setup.settings.seed, "step", self.step)
        vocabulary = setup.vocabulary.sample(setup.settings.loss_vocab_size, all_samples, seed)
        loss_scale = self._batcher.loss_scale_for(all_samples)

        # Every rank must run equally many passes, so a rank that has fewer adds empty ones.
        rank_passes = self._passes_of_this_rank(passes)
        rank_passes += [[]] * (self._passes_per_rank - len(rank_passes))
        for samples in rank_passes:
            features = setup.features.read_all(samples)
            # If the target is sharded, other ranks may still need this rank for their features.
            setup.online_features.help_other_ranks()
            if samples:
                yield self._batcher.batch(samples, features, loss_scale, vocabulary, seed)
            else:
                yield self._weightless_batch(vocabulary)

    @torch.no_grad()
    def held_out_losses(self) -> dict[str, Any]:
        """Return the metrics of the held-out answers.

        Unlike a training step, this adds no noise and uses the whole draft vocabulary.
        """
        setup = self._setup
        held_out = list(setup.held_out)
        # With this factor, the tokens' loss weights add up to 1 over all the batches together.
        loss_scale = setup.batcher.loss_scale_for(held_out)

        # A head's loss may shift during a run. Its final form keeps all the evaluations comparable.
        self.objective.progress = 1.0
        batch_metrics = []
        self.head.eval()
        try:
            with progress_bar("measuring the held-out loss", len(held_out), "sequence") as bar:
                for samples in divide_into_passes(held_out, setup.settings):
                    features = setup.features.read_all(samples)
                    batch = setup.batcher.batch(samples, features, loss_scale)
                    _, metrics = self.objective(batch)
                    batch_metrics.append(metrics)
                    bar.update(len(samples))
        finally:
            self.head.train()
        return Metrics.add_up(batch_metrics).as_log()

    def _passes_of_this_rank(self, passes: Passes) -> list[Sequence[Sample]]:
        return list(passes[self._optimizer.rank :: self._optimizer.ranks])

    def _weightless_batch(self, vocabulary: Tensor | None) -> TrainingBatch:
        """Return the smallest possible batch, whose loss and gradient are zero."""
        tokens = torch.zeros(2, dtype=torch.long)
        sample = Sample("an empty pass", tokens, torch.ones(2, dtype=torch.bool))
        features = torch.zeros(2, self._setup.feature_width)
        return self._batcher.batch([sample], [features], scale=0, vocabulary=vocabulary)

    def _request_features(self, step: int) -> list[Sample]:
        """Ask a server ahead of time for this rank's features of `step`. Return those samples."""
        features = self._setup.features
        if step >= self.total_steps or not features.reads_ahead:
            return []
        rank_passes = self._passes_of_this_rank(self._order.passes_of(step))
        samples = list(chain(*rank_passes))
        features.request(samples)
        return samples

    def _raise_for_infinite_loss(self, passes: Passes) -> NoReturn:
        """Raise the error for a loss that is not finite.

        If a conversation's features are not finite, the error names that conversation. Otherwise it
        advises a lower learning rate.
        """
        for sample in chain(*passes):
            self._setup.features.read(sample)  # Unlike `read_all`, this checks the features.
        raise EagleError(f"the loss at step {self.step} is not finite; lower --lr")
