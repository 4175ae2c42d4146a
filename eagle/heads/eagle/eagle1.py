"""The head of EAGLE-1 and EAGLE-2 (Li et al., 2024), which predicts the target's next feature.

The feature f_t is the target's last hidden state at token t. It does not determine the next one,
because token t + 1 is sampled. So the head also reads that token's embedding e(x_{t+1}):

    g_{t+1} = decoder(W [e(x_{t+1}); f_t] + b)

The prediction g_{t+1} stands in for f_{t+1}. The target's own output layer turns it into a guess
of token t + 2, and the next level reads it as its feature. Training adds a smooth L1 loss between
g_{t+1} and f_{t+1} to the loss on the tokens.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from eagle.heads.config import checked_draft_vocab_size
from eagle.heads.eagle.base import EagleHead
from eagle.heads.eagle.config import EagleConfig, new_layer_fields, parse_eagle_config
from eagle.heads.feature_statistics import FeatureStatistics
from eagle.heads.files import Fields, Tensors
from eagle.heads.validation import ConfigKeys, Switch
from eagle.nn.architecture import Architecture
from eagle.nn.layer import Attend
from eagle.nn.stack import LayerStack

# The ridge penalty in `_fold_bias_into_weights`, as a share of the median channel's sum of squares.
_RIDGE_PENALTY = 1e-2


@dataclass(frozen=True, kw_only=True)
class Eagle1Config(EagleConfig):
    """The config of an `Eagle1Head`. `shape` holds the sizes of its decoder layers."""

    fc_bias: bool
    """Whether `fc`, the layer that joins the embedding and the feature, has a bias."""


class _Eagle1Keys(ConfigKeys):
    """The keys of config.json that only EAGLE-1 has."""

    bias: Switch = True
    """Whether the fc layer has a bias."""
    qkv_bias: Switch = False
    """Whether the projections of queries, keys and values have biases."""


class Eagle1Head(EagleHead):
    """The head of EAGLE-1 and EAGLE-2. It predicts the target's last hidden state one token ahead.

    It reads none of the target's inner layers, and has no separate output layer. Its state is
    `[rows, tokens, config.target_hidden_size]`, and goes straight into the target's output layer. A
    subclass may override `project`, `forward` or `readout`, or add loss terms in `terms`. It still
    inherits the training pass and the cached drafting.
    """

    Config = Eagle1Config
    compiles_levels = True
    feature_weight = 1.0
    # Each level's state is trained to match the target's feature, and not to help deeper levels.
    trains_through_levels = False

    def __init__(self, config: Eagle1Config) -> None:
        super().__init__(config)
        hidden_size = config.shape.hidden_size
        self.fc = nn.Linear(2 * hidden_size, hidden_size, bias=config.fc_bias)
        self.layers = LayerStack(config.shape, first_input_norm=False)

    def forward(self, embeddings: Tensor, state: Tensor, attend: Attend) -> Tensor:
        """Predict the target's last hidden state at each token, from its state at the one before.

        `embeddings`, `state` and the result are all `[rows, tokens, hidden]`. `state` is the
        target's true state at level 0, and the head's own prediction at deeper levels.
        """
        joined = self.fc(torch.cat([embeddings, state], -1))
        return self.layers(joined, attend)

    def weight_scales(self, statistics: FeatureStatistics) -> Tensors:
        """Return a factor for each linear layer, which matches it to the features' magnitude.

        The head has no final norm, so its layers must produce that magnitude themselves. A weight
        [outputs, inputs] is divided by the scale of each input channel, and multiplied by the scale
        of each output channel.
        """
        feature_std = statistics.std
        feature_rms = statistics.features.square().mean().sqrt()
        output_scale = feature_std[:, None]
        fc_input_scale = torch.cat([statistics.embedding_rms.expand_as(feature_std), feature_std])

        scales = {"fc": output_scale / fc_input_scale}
        for index in range(len(self.layers)):
            # This factor is derived for the first layer, which is usually the only one. That layer
            # has no norm before attention, so its input has the features' scale. Later layers do
            # have the norm, but the factor is not adjusted for it.
            scales[f"layers.{index}.self_attn.qkv_proj"] = 1 / feature_std
            scales[f"layers.{index}.self_attn.o_proj"] = output_scale
            # A norm has already divided the MLP's input by its root mean square.
            scales[f"layers.{index}.mlp.gate_up_proj"] = feature_rms / feature_std
            scales[f"layers.{index}.mlp.down_proj"] = output_scale
        return scales

    def initialize(self, statistics: FeatureStatistics, target_lm_head: Tensor) -> None:
        """Scale the new weights, and set `fc`'s bias so that it maps the mean feature to itself."""
        super().initialize(statistics, target_lm_head)
        if self.config.fc_bias:
            mean_feature = statistics.features.mean(0)
            feature_weights = self.fc.weight[:, self.config.shape.hidden_size :]
            self.fc.bias.copy_(mean_feature - feature_weights @ mean_feature)

    def start_from(self, weights: Tensors, statistics: FeatureStatistics) -> None:
        """Copy in a stored head. With `--no-fc-bias`, fold `fc`'s bias into its weights."""
        super().start_from(weights, statistics)
        if "fc.bias" in weights and not self.config.fc_bias:
            self._fold_bias_into_weights(weights["fc.bias"], statistics)

    def _fold_bias_into_weights(self, bias: Tensor, statistics: FeatureStatistics) -> None:
        """Change `fc`'s weights so that they add about `bias` to the output for any real feature.

        Ridge regression finds a direction v for which f @ v is close to 1 on the sampled features
        f. Adding the outer product of the bias and v to the weights then adds about the bias.
        """
        features = statistics.features.double()
        gram = features.T @ features
        ridge = _RIDGE_PENALTY * gram.diagonal().median() * torch.eye(len(gram))
        direction = torch.linalg.solve(gram + ridge, features.sum(0))

        feature_weights = self.fc.weight[:, self.config.shape.hidden_size :]
        feature_weights += bias.float().outer(direction.float())

    @classmethod
    def new_fields(
        cls,
        target: Architecture,
        *,
        intermediate_size: int | None = None,
        draft_vocab_size: int | None = None,
        rope_scaling: bool = True,
        fc_bias: bool = True,
        num_layers: int | None = None,
    ) -> Fields:
        """Return the config.json of a new head. The keywords are options of `eagle train`."""
        fields = new_layer_fields(
            target,
            intermediate_size=intermediate_size,
            rope_scaling=rope_scaling,
            num_layers=num_layers,
        )
        if draft_vocab_size:
            fields["draft_vocab_size"] = checked_draft_vocab_size(target, draft_vocab_size)
        return fields | {"bias": fc_bias, "qkv_bias": False}

    @classmethod
    def changed_fields(
        cls, fields: Fields, *, rope_scaling: bool = True, fc_bias: bool = True
    ) -> Fields:
        """Apply `--no-rope-scaling` and `--no-fc-bias` to a head that is about to be fine-tuned."""
        fields = super().changed_fields(fields, rope_scaling=rope_scaling)
        return fields if fc_bias else fields | {"bias": False}

    @classmethod
    def parse_config(cls, fields: Fields, source: object) -> Eagle1Config:
        """Check a config.json in upstream's layout, and return it as an `Eagle1Config`."""
        sizes = parse_eagle_config(fields, source)
        keys = _Eagle1Keys.read(fields, source)
        # In upstream's layer, only the query, key and value projections can have a bias. That holds
        # even if the config's model family has other biases.
        shape = replace(sizes.shape, qkv_bias=keys.qkv_bias, output_bias=False, mlp_bias=False)
        return Eagle1Config(
            vocab_size=sizes.vocab_size,
            target_hidden_size=shape.hidden_size,
            draft_vocab_size=sizes.draft_vocab_size,
            shape=shape,
            fc_bias=keys.bias,
        )
