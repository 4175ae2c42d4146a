"""A head, its optimizers and its data: one step, one evaluation, and the state between steps."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from eagle._errors import require
from eagle.core._sampling import derive_seed
from eagle.decoders._target import Target
from eagle.heads._eagle1 import Eagle1Head, HeadConfig
from eagle.train import _batches as batches
from eagle.train._conditioning import Scales, condition
from eagle.train._data import Sample
from eagle.train._features import FeatureStore
from eagle.train._muon import Muon
from eagle.train._objective import Objective
from eagle.train._options import Hyperparameters

_WARM_UP_SHARE = 0.02
_SCALE_SAMPLES = 32
_MAX_GRADIENT_NORM = 1.0


class Trainer:
    def __init__(
        self,
        target: Target,
        config: HeadConfig,
        samples: Sequence[Sample],
        store: FeatureStore,
        settings: Hyperparameters,
        device: torch.device,
    ) -> None:
        self._samples, self._store, self._settings, self._device = samples, store, settings, device
        self._per_step = settings.batch_size * settings.gradient_accumulation_steps
        self.step = 0
        self.steps = settings.max_steps or settings.epochs * batches.steps_per_epoch(
            len(samples), self._per_step
        )
        ranked = batches.commonest_tokens(samples, target.shape.vocab_size)
        self.vocabulary = ranked[: settings.draft_vocab_size]

        embeddings = target.embeddings()
        spaced = samples[:: max(1, len(samples) // _SCALE_SAMPLES)]
        scales = Scales.measure(
            torch.cat([store.read(sample)[sample.answered] for sample in spaced]),
            embeddings[torch.cat([sample.tokens for sample in spaced])].float(),
        )
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(derive_seed(settings.seed, "weights"))
            self.head = Eagle1Head(config)
        condition(self.head, scales)
        self.head.to(device)
        self._objective = Objective(
            embeddings.to(device), target.lm_head().to(device), scales.spread.to(device), settings
        )
        self._optimizers = _make_optimizers(self.head, settings)

    def train_step(self) -> dict[str, float]:
        settings = self._settings
        generator = batches.seeded(settings.seed, "step", self.step)
        samples = batches.samples_of_step(self._samples, self.step, self._per_step, settings.seed)
        totals: Counter[str] = Counter()
        for batch in batches.make_batches(
            samples, self._store, settings.batch_size, settings.prompt_weight, self._device
        ):
            noise = torch.randn(batch.features.shape, generator=generator).to(self._device)
            noisy = batch.features + noise * (settings.feature_noise * self._objective.spread)
            vocabulary = batches.sample_vocabulary(
                self.vocabulary, settings.loss_vocab_size, batch.next_tokens, generator
            )
            sums = self._objective(self.head, replace(batch, features=noisy), vocabulary)
            sums["loss"].backward()
            totals.update({name: value.item() for name, value in sums.items()})

        norm = torch.nn.utils.clip_grad_norm_(self.head.parameters(), _MAX_GRADIENT_NORM)
        require(norm.isfinite(), f"the gradient at step {self.step + 1} is not finite; lower --lr")
        warm_up = (self.step + 1) / max(1.0, _WARM_UP_SHARE * self.steps)
        rate = settings.lr * min(warm_up, 1 - self.step / self.steps)
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = rate
            optimizer.step()
            optimizer.zero_grad()
        self.step += 1
        return {"lr": rate, **totals}

    @torch.no_grad()
    def evaluate(self, samples: Sequence[Sample]) -> dict[str, float]:
        """Means over the answers' tokens, without noise, over the whole draft vocabulary."""
        totals: Counter[str] = Counter()
        rows = self._settings.batch_size
        for batch in batches.make_batches(samples, self._store, rows, 0.0, self._device):
            sums = self._objective(self.head, batch, self.vocabulary)
            totals.update({name: value.item() for name, value in sums.items()})
        return dict(totals)

    def state(self) -> dict[str, Any]:
        optimizers = [optimizer.state_dict() for optimizer in self._optimizers]
        return {"step": self.step, "head": self.head.state_dict(), "optimizers": optimizers}

    def restore(self, state: dict[str, Any]) -> None:
        self.step = state["step"]
        self.head.load_state_dict(state["head"])
        for optimizer, saved in zip(self._optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)


def _make_optimizers(head: Eagle1Head, settings: Hyperparameters) -> list[torch.optim.Optimizer]:
    def adamw(parameters: list[Any], weight_decay: float) -> torch.optim.Optimizer:
        return torch.optim.AdamW(parameters, settings.lr, (0.9, 0.95), weight_decay=weight_decay)

    matrices = [parameter for parameter in head.parameters() if parameter.dim() == 2]
    vectors = [parameter for parameter in head.parameters() if parameter.dim() != 2]
    if settings.optimizer == "muon":
        return [Muon(matrices, settings.lr, settings.weight_decay), adamw(vectors, 0.0)]
    return [adamw(matrices, settings.weight_decay), adamw(vectors, 0.0)]
