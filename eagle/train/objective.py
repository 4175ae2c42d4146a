"""The training loss of a head, summed over its unrolled draft levels.

A column is one token's position in the batch. At draft level k and column t, let q be the head's
distribution over the next token and p the target's. Let f' be the feature that the head predicts,
and f the target's. The loss is

    L = sum over k and t of  level_decay^k * w[k, t] * (
            token_weight   * loss(q, p)           EAGLE's classification loss, by default
          + tv_weight      * TV(q, p)             the chance that a sampled draft is rejected
          + feature_weight * SmoothL1(f', f)      EAGLE's regression loss
          + any further terms that the head or a plug-in loss adds
        )

The weights w select the answers' tokens, and make the sum over t a mean. EAGLE-1's paper has one
level, and L = L_reg + 0.1 L_cls. EAGLE-3's paper drops the regression loss. It trains several
levels, each of which reads the head's own output from the level before. D-PACE (see `d_pace`)
replaces level_decay^k by weights that depend on the drafts. `token_loss.py` computes the first two
terms, and describes their other forms.

Per-token values are tensors [levels, columns], which hold only the columns that count towards the
loss. `drafts.py` describes that layout. A readout is the head's output vector, which an output
layer turns into logits.
"""

from contextlib import nullcontext
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize

from eagle import registry
from eagle.core.tensors import describe
from eagle.errors import require
from eagle.heads.base import Head, Level
from eagle.heads.feature_statistics import FeatureStatistics
from eagle.train.chunked_loss import Targets, TokenScores
from eagle.train.data.batches import TrainingBatch
from eagle.train.drafts import Drafts, DraftsWithTargets, Unroller
from eagle.train.label_scores import score_labels
from eagle.train.losses import find_loss
from eagle.train.metrics import Metrics
from eagle.train.on_policy import OnPolicy
from eagle.train.options import Hyperparameters
from eagle.train.token_loss import TokenLoss

_BUILT_IN_TERMS = ("feature", "token", "tv")


class Objective(nn.Module):
    """A head together with its loss. This is the module that the optimizer trains.

    The defaults that depend on the kind of head must already be filled into `settings`, as they are
    in `Setup.settings`. With `on_policy`, the head is trained on its own drafts.
    """

    def __init__(
        self,
        head: Head,
        unroller: Unroller,
        statistics: FeatureStatistics,
        settings: Hyperparameters,
        on_policy: OnPolicy | None = None,
    ) -> None:
        super().__init__()
        self.head = head
        self.unroller = unroller
        self.progress = 1.0
        """The share of the run's steps that have been taken. The trainer keeps it up to date."""
        self._settings = settings
        self._on_policy = on_policy
        device = unroller.embeddings.device
        loss_function = find_loss(settings.loss)

        for layer in head.output_layers():
            layer.requires_grad_(settings.train_lm_head)
        head.begin_training(**registry.options_accepted_by(head.begin_training, vars(settings)))
        # The head now looks up the embeddings of any tokens that it adds, such as a mask token.
        head.read_embeddings(unroller.embeddings.__getitem__)

        # Like a head, a loss that is a class may add loss terms through a `terms` method. It sets
        # `reads_acceptance` if those terms need each draft's probability of being accepted.
        self._terms_of_plugin_loss = getattr(loss_function, "terms", _no_terms)
        loss_reads_acceptance = getattr(loss_function, "reads_acceptance", False)
        self._terms_read_acceptance = head.reads_acceptance or loss_reads_acceptance

        # The regression loss measures each channel's error in that channel's standard deviations.
        last_state_std = statistics.std[-head.config.target_hidden_size :].to(device)
        if settings.input_scaling:
            self._feature_std = last_state_std
        else:
            self._feature_std = torch.ones_like(last_state_std)

        # This factor rescales a readout to the target's last hidden state, for the regression loss.
        self._readout_scale = head.readout_scale(statistics).to(device)

        decay = settings.level_decay if settings.level_weights == "decay" else 1.0
        level_factors = decay ** torch.arange(settings.unroll)
        self._level_factors = level_factors.to(device)
        # A further term may read a draft's chance of acceptance, 1 - TV(q, p), at every level.
        self._token_loss = TokenLoss(
            loss_function, settings, level_factors, scores_all_levels=self._terms_read_acceptance
        )

    def forward(self, batch: TrainingBatch) -> tuple[Tensor, Metrics]:
        """Return the batch's share of the step's loss, and its share of the logged metrics."""
        drafts, tokens, target_features, is_rejected = self._unroll(batch)
        output_matrices = self.unroller.output_matrices(self.head, batch)
        weights = self._token_weights(drafts, output_matrices, batch)
        teacher = self.unroller.teacher_for(batch)
        targets = Targets(teacher, target_features.to(self._dtype), weights)

        # `scores` holds the unweighted values of loss(q, p) and TV(q, p) for each token.
        loss, scores = self._token_loss(drafts, output_matrices, targets, is_rejected)
        # Some heads append channels to their readout, from which a bias on the logits is computed.
        # `states` is the readout without those channels.
        states = self._without_bias_inputs(drafts.readouts)
        with_bias, without_bias = self.head.bias_loss_weights(self.progress)
        loss = with_bias * loss
        if without_bias:
            unbiased_drafts = replace(drafts, readouts=states)
            unbiased_matrices = output_matrices[..., : states.shape[2]]
            unbiased_loss, _ = self._token_loss(
                unbiased_drafts, unbiased_matrices, targets, is_rejected
            )
            loss = loss + without_bias * unbiased_loss

        # The remaining terms have one value for each token, and are weighted and summed here.
        feature_losses = self._feature_losses(states, target_features)
        terms = self._further_terms(drafts, tokens, target_features, scores)
        other_losses = (self._settings.feature_weight or 0) * feature_losses
        for term in terms.values():
            other_losses = other_losses + term
        loss = loss + self._level_factors @ (weights * other_losses).sum(1)

        logged_terms = {
            "feature": feature_losses,
            "token": scores.token_loss,
            "tv": scores.total_variation,
            **terms,
        }
        return loss, Metrics.of_batch(loss, logged_terms, scores.is_correct, drafts.weights)

    @property
    def _dtype(self) -> torch.dtype:
        """The type in which the head computes. An optimizer may narrow it for a forward pass."""
        return next(self.head.parameters()).dtype

    def _unroll(self, batch: TrainingBatch) -> DraftsWithTargets:
        """Let the head draft `--unroll` levels from the columns of the batch."""
        # The target's output layer (the teacher) is cast to the head's dtype. `self.unroller` keeps
        # the result, so that only the first batch pays for the copy.
        self.unroller = replace(self.unroller, teacher=self.unroller.teacher.to(self._dtype))

        # With --input-scaling, some of the head's matrices are a parameter times a fixed scale.
        # `parametrize.cached` computes each such product once for all levels. It cannot be used
        # with --recompute. That option runs each level again in the backward pass, and the second
        # run would find the cache in a different state from the first.
        weight_cache = nullcontext() if self.unroller.packing.recomputes else parametrize.cached()
        levels = self._settings.unroll
        # Held-out text is never drafted on-policy, so that its accuracy compares with other runs'.
        if self._on_policy and self.head.training:
            batch = self._on_policy.with_rounds_as_anchors(self.unroller, self.head, batch, levels)
            with weight_cache:
                return self._on_policy.drafts(self.unroller, self.head, batch, levels)
        with weight_cache:
            drafts = self.unroller.drafts(self.head, batch, levels)
        return DraftsWithTargets.along_the_text(drafts, batch)

    def _token_weights(
        self, drafts: Drafts, output_matrices: Tensor, batch: TrainingBatch
    ) -> Tensor:
        """Return w [levels, columns], the weight of each drafted token's loss."""
        if self._settings.level_weights != "d-pace":
            return drafts.weights
        labels = self.unroller.labels_of(drafts, batch)
        probabilities = score_labels(drafts, output_matrices, labels).probability
        return drafts.weights * d_pace(drafts, probabilities, self._settings.d_pace_alpha)

    def _without_bias_inputs(self, readouts: Tensor) -> Tensor:
        """Return `readouts` without the extra channels that some heads append.

        Such a head multiplies those channels by `bias_weight()`, and adds the result to its logits.
        """
        bias_matrix = self.head.bias_weight()
        if bias_matrix is None:
            return readouts
        return readouts[..., : -bias_matrix.shape[1]]

    def _feature_losses(self, states: Tensor, target_features: Tensor) -> Tensor:
        """Return EAGLE's regression loss, SmoothL1(f', f), for each token: [levels, columns].

        The result is zero for a head that does not predict the target's feature.
        """
        levels, columns, width = states.shape
        if self.head.feature_weight is None or width != target_features.shape[1]:
            return target_features.new_zeros(levels, columns)
        if not self._settings.feature_weight:
            # With a weight of 0, this loss is only logged, and the log shows only the first level.
            states = states[:1].detach()

        # Some heads output a normalized state, which must be rescaled to the target's magnitude.
        predicted_features = states * self._readout_scale
        # With --input-scaling, each channel's error is measured in its standard deviations.
        errors = (predicted_features - target_features) / self._feature_std
        losses = F.smooth_l1_loss(errors, torch.zeros_like(errors), reduction="none").mean(-1)
        levels_left_out = levels - len(losses)
        return F.pad(losses, (0, 0, 0, levels_left_out))

    def _further_terms(
        self, drafts: Drafts, tokens: Tensor, target_features: Tensor, scores: TokenScores
    ) -> dict[str, Tensor]:
        """Return the extra loss terms that the head or a plug-in loss adds, by name.

        Each term is [levels, columns]. It is zero at the levels for which it was not returned.
        """
        acceptance = (1 - scores.total_variation).clamp(0, 1)
        values_by_name: dict[str, list[Tensor]] = {}

        for number, readout in enumerate(drafts.readouts):
            level = Level(
                number=number,
                state=readout,
                tokens=tokens,
                next_features=target_features,
                mask=drafts.weights[number] > 0,
                acceptance=acceptance[number] if self._terms_read_acceptance else None,
            )
            level_terms = self.head.terms(level) | self._terms_of_plugin_loss(level)
            for name, values in level_terms.items():
                _check_term(name, values, tokens)
                if name not in values_by_name:
                    values_by_name[name] = list(torch.zeros_like(drafts.weights))
                values_by_name[name][number] = values.float().where(level.mask, 0)

        return {name: torch.stack(by_level) for name, by_level in values_by_name.items()}


def d_pace(drafts: Drafts, probabilities: Tensor, alpha: float) -> Tensor:
    """Return D-PACE's weight for each drafted token: [levels, columns].

    A token's weight is the part of the expected accepted length that is lost if it is rejected.
    `probabilities` [levels, columns] holds the probability that the head gives to the text's real
    token. Along one draft, level k gets the weight

        sum over m >= k of  product over j <= m of  (alpha + (1 - alpha) * probabilities[j])

    `alpha` moves each probability towards 1, so that the deep levels of a weak head still learn.
    """
    return drafts.accepted_length_from(alpha + (1 - alpha) * probabilities)


def _no_terms(level: Level) -> dict[str, Tensor]:
    return {}


def _check_term(name: str, values: object, tokens: Tensor) -> None:
    """Refuse a plug-in's term if it has the wrong shape, or a name that is taken."""
    require(
        isinstance(values, Tensor) and values.shape == tokens.shape,
        f"the term {name} is {describe(values)}, but it must have one value for each "
        f"token: {list(tokens.shape)}",
    )
    require(
        name not in _BUILT_IN_TERMS, f"the term {name} has a built-in one's name; choose another"
    )
