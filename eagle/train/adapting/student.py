"""The *student* of --adapt: a copy of the head that trains while the original is in use.

It trains with the same objective as `eagle train`.
"""

import math
import random
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from eagle.backends.devices import hardware_of
from eagle.heads.base import Head
from eagle.heads.feature_statistics import FeatureStatistics
from eagle.heads.files import HeadFiles
from eagle.heads.saving import rounded_weights
from eagle.heads.storage import StoredHead
from eagle.models.loaded import Models
from eagle.nn.packing import Packing
from eagle.train.adapting.traffic import Example
from eagle.train.data.batches import Batcher
from eagle.train.data.vocabulary import DraftVocabulary, TokenCounts, ids_with_highest_scores
from eagle.train.drafts import Unroller
from eagle.train.input_scaling import scale_weights, with_scales_folded_in
from eagle.train.objective import Objective
from eagle.train.optimizers.pytorch import TorchOptimizer
from eagle.train.options import Hyperparameters

_SETTINGS = Hyperparameters(
    unroll=3,
    level_decay=0.8,
    loss_vocab_size=2048,
    weight_decay=0.0,
    anchors=128,
    confidence_weight=1.0,
)
_ANSWER_TOKENS_PER_STEP = 320
_TRAINED_TOKENS_PER_NEW_TOKEN = 3  # An update trains on this many times the new answers' tokens.
_LEARNING_RATE_OF_NEW_HEAD = 3e-3
_LEARNING_RATE_OF_TRAINED_HEAD = 1e-3


class Student:
    """A trainable copy of the head `stored`, with an optimizer that lasts from update to update.

    The magnitudes of the target's features are measured on `examples`. `is_untrained` says that the
    stored weights are random. They are then initialized to suit those magnitudes.
    """

    def __init__(
        self, models: Models, stored: StoredHead, examples: Sequence[Example], *, is_untrained: bool
    ) -> None:
        self._models = models
        self._stored = stored
        self._random = random.Random(0)
        self._draft_vocabulary = draft_vocabulary_of(stored)
        self._peak_learning_rate = (
            _LEARNING_RATE_OF_NEW_HEAD if is_untrained else _LEARNING_RATE_OF_TRAINED_HEAD
        )
        device = models.draft_placement.device

        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            statistics = _measure_features(models, examples)
            head = stored.kind.cls(stored.config)
            head.start_from(stored.weights(), statistics)
            if is_untrained:
                head.initialize(statistics, models.lm_head(self._draft_vocabulary))
            # Some weights are trained as a fixed scale times a parameter, so that the optimizer
            # sees inputs of unit size. The head still computes the same function.
            scale_weights(head, statistics)
        self._head = head.to(device)

        settings = _settings_for(head, device)
        unroller = unroller_for(models, self._draft_vocabulary)
        self._objective = Objective(head, unroller, statistics, settings)
        self._optimizer = TorchOptimizer()
        self._optimizer.start(self._objective, settings)
        self._batcher = Batcher(
            models.target.shape.hidden_size,
            device,
            noise=(settings.feature_noise * statistics.std).to(device),
            # Some kinds of head train only on drafts from a few random positions, the *anchors*.
            anchors=settings.anchors if head.draws_anchors else None,
        )

    def train(self, new_examples: Sequence[Example], all_examples: Sequence[Example]) -> None:
        """Take a number of steps that is proportional to the tokens in `new_examples`.

        The learning rate falls linearly towards 0, so that the head has settled when it is tested
        after the last step.
        """
        vocabulary = self._update_vocabulary(all_examples)
        # The draft vocabulary may have changed, and so may the target's own weights.
        unroller = unroller_for(self._models, self._draft_vocabulary)
        self._objective.unroller = unroller
        self._head.read_embeddings(unroller.embeddings.__getitem__)

        trained_tokens = _TRAINED_TOKENS_PER_NEW_TOKEN * _count_answer_tokens(new_examples)
        num_steps = math.ceil(trained_tokens / _ANSWER_TOKENS_PER_STEP)

        for step in range(num_steps):
            examples = self._draw_examples(new_examples, all_examples)
            samples = [example.sample for example in examples]
            seed = self._random.getrandbits(48)
            batch = self._batcher.batch(
                samples,
                [example.features for example in examples],
                # This scale makes the loss a mean over tokens.
                scale=self._batcher.loss_scale_for(samples),
                vocabulary=vocabulary.sample(_SETTINGS.loss_vocab_size, samples, seed),
                seed=seed,
            )
            with self._models.backend.training_products(self._models.target.shape.hidden_size):
                self._optimizer.step([batch], self._peak_learning_rate * (1 - step / num_steps))

    def files(self) -> HeadFiles:
        """Return the head as it would be saved, with its weights rounded to 16 bits."""
        stored = self._stored
        # Training keeps some weights as a parameter and a scale. This multiplies the two together.
        plain_head = with_scales_folded_in(stored.kind, self._head)
        dtype = torch.bfloat16 if self._models.placement.dtype == torch.bfloat16 else torch.float16
        weights = rounded_weights(plain_head, dtype)
        return HeadFiles(stored.config, stored.fields, weights, self._draft_vocabulary)

    def _draw_examples(
        self, new_examples: Sequence[Example], all_examples: Sequence[Example]
    ) -> list[Example]:
        """Draw one step's examples at random, alternately from the new ones and from all."""
        drawn: list[Example] = []
        while len(drawn) < len(all_examples):
            source = new_examples if len(drawn) % 2 == 0 else all_examples
            drawn.append(self._random.choice(source))
            if _count_answer_tokens(drawn) >= _ANSWER_TOKENS_PER_STEP:
                break
        return drawn

    def _update_vocabulary(self, examples: Sequence[Example]) -> DraftVocabulary:
        """Move the tokens that are common in `examples` into the draft vocabulary, and return it.

        The vocabulary stays as it is if the head has weights that belong to particular draft
        tokens, such as an output layer.
        """
        samples = [example.sample for example in examples]
        counts = TokenCounts.of(samples, self._stored.config.vocab_size)
        size = len(self._draft_vocabulary)

        has_token_weights = self._head.output_layers() or self._head.bias_weight() is not None
        if not has_token_weights:
            # Tokens are ranked by their counts, which are doubled so that adding 1 only breaks
            # ties. A tie goes to the token that is already in the vocabulary.
            scores = 2 * counts.samples_with_token
            scores[self._draft_vocabulary] += 1
            self._draft_vocabulary = ids_with_highest_scores(scores, size)
        return DraftVocabulary(counts, size, self._draft_vocabulary)


def draft_vocabulary_of(head: StoredHead | HeadFiles) -> Tensor:
    """Return the id, in the target's vocabulary, of each token that `head` can draft."""
    if head.vocabulary is None:
        return torch.arange(head.config.vocab_size)
    return head.vocabulary


def unroller_for(models: Models, draft_vocabulary: Tensor) -> Unroller:
    """Return an `Unroller`, which lets a head draft over whole texts, on the drafters' device."""
    device = models.draft_placement.device
    # By default a `Packing` attends in plain torch. Each batch fills in the lengths of its texts.
    packing = Packing(lengths=())
    return Unroller.of(models, draft_vocabulary, device, packing)


def _measure_features(models: Models, examples: Sequence[Example]) -> FeatureStatistics:
    # The first token is left out, because its hidden states are thousands of times larger than the
    # other tokens'.
    answer_features = [example.features[1:][example.sample.answered[1:]] for example in examples]
    tokens = torch.cat([example.sample.tokens for example in examples])
    embedding_rms = models.embeddings()[tokens].float().square().mean().sqrt()
    return FeatureStatistics(torch.cat(answer_features).float(), embedding_rms.cpu())


def _settings_for(head: Head, device: torch.device) -> Hyperparameters:
    """Fill in the hyperparameters that depend on the kind of head and on the device."""
    return replace(
        _SETTINGS,
        unroll=head.config.levels if head.config.levels else _SETTINGS.unroll,
        feature_weight=head.feature_weight or 0.0,
        train_lm_head=bool(head.output_layers()) and head.always_trains_output_layers,
        bf16=hardware_of(device).has_native_bfloat16(),
    )


def _count_answer_tokens(examples: Iterable[Example]) -> int:
    return sum(int(example.sample.answered.sum()) for example in examples)
