"""The head of EAGLE-3 (Li et al., 2025), which reads several of the target's layers.

The layers that the head reads are its *taps*: by default a low, a middle and a high one. A linear
layer fuses their hidden states at token t into the head's first state. One decoder layer then reads
that state together with the embedding of token t + 1:

    g_t = W [low_t; middle_t; high_t]
    a_{t+1} = decoder([norm(e(x_{t+1})); norm(g_t)])
    logits = lm_head(norm(a_{t+1}))

The next level reads a_{t+1} in place of g_{t+1}. Unlike in EAGLE-1, the state need not resemble
the target's feature. It is trained only by the loss on the tokens, over several unrolled levels
(see unroll.py). The head has its own output layer, which may cover only the common tokens.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from pydantic import AliasChoices, Field
from torch import Tensor, nn

from eagle.errors import require
from eagle.heads.config import HeadConfig, checked_draft_vocab_size, checked_taps
from eagle.heads.eagle.base import EagleHead
from eagle.heads.eagle.config import (
    EagleConfig,
    nested_fields,
    new_layer_fields,
    parse_eagle_config,
)
from eagle.heads.feature_statistics import FeatureStatistics, channel_rms
from eagle.heads.files import Fields, Tensors, vocabulary_maps
from eagle.heads.gemma4 import Gemma4FusionLayer
from eagle.heads.validation import ConfigKeys, Factor, LayerNumbers, Switch
from eagle.nn.architecture import Architecture
from eagle.nn.elementwise import PLAIN_OPS
from eagle.nn.layer import Attend, DecoderLayer, GatedMlp, SelfAttention
from eagle.nn.rope import Rope, Rotation

# The layouts of other projects also read and write these keys of config.json.
TAPS_KEY = "eagle_aux_hidden_state_layer_ids"
USES_TAPS_KEY = "use_aux_hidden_state"
NORM_KEYS = ("fc_norm", "norm_before_fc", "norm_output", "norm_before_residual")

NUM_DEFAULT_TAPS = 3


def default_taps(target: Architecture) -> tuple[int, ...]:
    """Return the low, middle and high layers whose inputs upstream's EAGLE-3 reads."""
    return 2, target.layers // 2, target.layers - 3


@dataclass(frozen=True, kw_only=True)
class Eagle3Config(EagleConfig):
    """The config of an `Eagle3Head`. `shape` holds the sizes of its decoder layers.

    A subclass may override `taps_in` to read other layers. When a new head is made, the result of
    `taps_in` is stored in `taps`. If that result equals `default_taps`, None is stored instead.
    """

    taps: tuple[int, ...] | None
    """The target's layers whose input states the head reads.

    None stands for upstream EAGLE's default taps, which are 2, L // 2 and L - 3 in a target of L
    layers. With an empty tuple the head has no `fc` layer, and reads the last hidden state.
    """
    target_lm_head: bool
    """Whether the head stores no output layer, and uses the target's output layer instead."""
    fc_norm: bool
    """Whether each tap is normalized by itself before `fc`."""
    norm_before_fc: bool
    """Whether one norm covers all the taps together before `fc`."""
    norm_output: bool
    """Whether the next level reads the state after the final norm, and not before it."""
    norm_before_residual: bool
    """Whether the first layer's residual stream starts from the normalized state."""
    final_logit_softcapping: float
    """The bound c in logits = c * tanh(logits / c). With 0, the logits are not capped."""

    @property
    def soft_cap(self) -> float:
        """The value of `final_logit_softcapping`."""
        return self.final_logit_softcapping

    def taps_in(self, target: Architecture) -> tuple[int, ...]:
        """Return `taps`, or `default_taps` if it is None. Refuse a layer that `target` lacks."""
        taps = default_taps(target) if self.taps is None else self.taps
        return checked_taps(taps, target.layers)


class _Eagle3Switches(ConfigKeys):
    """EAGLE-3's switches, which may be at the top level of config.json or in its `eagle_config`."""

    use_aux_hidden_state: Switch = True
    """Whether the head has taps. Without them, it reads the last hidden state."""
    target_lm_head: Switch = False
    """Whether the head uses the target's output layer. Only our layout has this key."""
    fc_norm: Switch = Field(False, validation_alias=AliasChoices("fc_norm", "use_aux_norm"))
    """Whether each tap is normalized by itself before fc."""
    norm_before_fc: Switch = False
    """Whether one norm covers all the taps together before fc."""
    norm_output: Switch = False
    """Whether the next level reads the state after the final norm."""
    norm_before_residual: Switch = False
    """Whether the first layer's residual stream starts from the normalized state."""


class _Eagle3Keys(ConfigKeys):
    """EAGLE-3's keys that count only at the top level of config.json, not in `eagle_config`."""

    eagle_aux_hidden_state_layer_ids: LayerNumbers | None = None
    """The target's layers whose inputs the head reads. By default they are `default_taps`."""
    final_logit_softcapping: Factor = 0
    """The bound to which a tanh squashes the logits. By default they are not capped."""


class _FusionLayer(nn.Module):
    """A decoder layer whose attention reads the embedding and the state side by side."""

    ops = PLAIN_OPS  # A back end may replace these elementwise operations with faster kernels.

    def __init__(self, config: Eagle3Config) -> None:
        super().__init__()
        shape = config.shape
        self.norm_before_residual = config.norm_before_residual
        self.input_layernorm = nn.RMSNorm(shape.hidden_size, shape.norm_eps)
        self.hidden_norm = nn.RMSNorm(shape.hidden_size, shape.norm_eps)
        self.self_attn = SelfAttention(shape, index=0, in_features=2 * shape.hidden_size)
        self.post_attention_layernorm = nn.RMSNorm(shape.hidden_size, shape.norm_eps)
        self.mlp = GatedMlp(shape)

    def forward(
        self, embeddings: Tensor, state: Tensor, rotation: Rotation, attend: Attend
    ) -> Tensor:
        normed_state = self.hidden_norm(state)
        side_by_side = torch.cat([self.input_layernorm(embeddings), normed_state], -1)
        attention_output = self.self_attn(side_by_side, rotation, attend)

        residual = normed_state if self.norm_before_residual else state
        mlp_norm = self.post_attention_layernorm
        hidden, mlp_input = self.ops.add_and_norm(
            residual, attention_output, mlp_norm.weight, mlp_norm.eps
        )
        return hidden + self.mlp(mlp_input)


class Eagle3Head(EagleHead):
    """The head of EAGLE-3, which fuses several of the target's layers and has its own output layer.

    Its state is `[rows, tokens, config.shape.hidden_size]`. A subclass may override `project`,
    `forward` or `readout`, or add loss terms in `terms`. It still inherits the training pass and
    the cached drafting. To add options or choose other taps, set `Config` to a subclass of
    `Eagle3Config`.
    """

    Config: ClassVar[type[HeadConfig]] = Eagle3Config
    compiles_levels = True
    trains_through_levels = True  # Gradients flow back from each level to the levels before it.
    always_trains_output_layers = False  # The output layer is trained only with --train-lm-head.
    ops = PLAIN_OPS  # A back end may replace these elementwise operations with faster kernels.

    def __init__(self, config: Eagle3Config) -> None:
        super().__init__(config)
        shape = config.shape
        num_taps = NUM_DEFAULT_TAPS if config.taps is None else len(config.taps)
        taps_width = num_taps * config.target_hidden_size

        self.fc_norm = nn.ModuleList()
        if config.fc_norm:
            for _ in range(num_taps):
                self.fc_norm.append(nn.RMSNorm(config.target_hidden_size, shape.norm_eps))
        self.input_norm: nn.Module = nn.Identity()
        if config.norm_before_fc and num_taps:
            self.input_norm = nn.RMSNorm(taps_width, shape.norm_eps)
        self.fc = nn.Linear(taps_width, shape.hidden_size, bias=False) if num_taps else None

        first_layer = Gemma4FusionLayer(shape) if shape.is_gemma4 else _FusionLayer(config)
        later_layers = [DecoderLayer(shape, index) for index in range(1, shape.layers)]
        self.layers = nn.ModuleList([first_layer, *later_layers])

        self.norm = nn.RMSNorm(shape.hidden_size, shape.norm_eps)
        if not config.target_lm_head:
            self.lm_head = nn.Linear(shape.hidden_size, config.draft_vocab_size, bias=False)
        self._rope = Rope(shape.rope)

    def project(self, features: Tensor) -> Tensor:
        """Fuse features `[..., (taps + 1) * hidden]` into the first state.

        The features end with the target's last hidden state. A head with taps ignores that part,
        and a head without taps uses it unchanged.
        """
        if self.fc is None:
            return features
        return self.fc(self._fc_inputs(features))

    def forward(self, embeddings: Tensor, state: Tensor, attend: Attend) -> Tensor:
        """Read one more token in each draft, and return the new state.

        `embeddings`, `state` and the result are all `[rows, drafts, hidden]`. `state` is the result
        of `project` at level 0, and otherwise this method's result one level above.
        """
        rotation = self._rope.at(attend.positions, state.dtype, self.ops)
        fusion_layer, *later_layers = self.layers
        state = fusion_layer(embeddings, state, rotation, attend)
        for layer in later_layers:
            # A `DecoderLayer` leaves its last residual sum to the caller. That sum is done here, so
            # there is never an `update` left for the next layer to add.
            _layer_input, residual, mlp_output = layer(
                state, update=None, rotation=rotation, attend=attend
            )
            state = residual + mlp_output
        return self.norm(state) if self.config.norm_output else state

    def readout(self, state: Tensor) -> Tensor:
        """Apply the final norm for the output layer, unless `forward` has already applied it."""
        return state if self.config.norm_output else self.norm(state)

    def output_layers(self) -> list[nn.Linear]:
        """Return the head's own output layer, unless the head uses the target's."""
        return [] if self.config.target_lm_head else [self.lm_head]

    def weight_scales(self, statistics: FeatureStatistics) -> Tensors:
        """Return a factor for `fc` alone, because norms keep all later inputs at magnitude 1."""
        if self.fc is None:
            return {}
        return {"fc": 1 / channel_rms(self._fc_inputs(statistics.features))}

    def readout_scale(self, statistics: FeatureStatistics) -> Tensor:
        """Return the factor that brings the head's normed output to the scale of the target's.

        The factor is the root mean square of the target's last hidden state. It is folded into the
        initial weights of the head's own output layer. A head that uses the target's output layer
        has nowhere to fold it, so its factor is 1, and it must learn that scale itself.
        """
        if self.config.target_lm_head:
            return super().readout_scale(statistics)
        return statistics.last_state_rms(self.config.target_hidden_size)

    def _fc_inputs(self, features: Tensor) -> Tensor:
        """Return the taps' part of the features, after the norms that the config asks for."""
        # The features are the taps' states, followed by the target's last hidden state.
        tap_states = features[..., : -self.config.target_hidden_size]
        if self.config.fc_norm:
            by_tap = tap_states.chunk(len(self.fc_norm), -1)
            normed = [norm(state) for norm, state in zip(self.fc_norm, by_tap, strict=True)]
            tap_states = torch.cat(normed, -1)
        return self.input_norm(tap_states)

    @classmethod
    def new_fields(
        cls,
        target: Architecture,
        *,
        intermediate_size: int | None = None,
        draft_vocab_size: int | None = None,
        rope_scaling: bool = True,
        taps: Sequence[int] = (),
        fc_norm: bool = False,
        norm_output: bool = False,
        num_layers: int | None = None,
    ) -> Fields:
        """Return the config.json of a new head. The keywords are options of `eagle train`."""
        fields = new_layer_fields(
            target,
            intermediate_size=intermediate_size,
            rope_scaling=rope_scaling,
            num_layers=num_layers,
        )
        fields["architectures"] = ["LlamaForCausalLMEagle3"]
        fields["draft_vocab_size"] = checked_draft_vocab_size(target, draft_vocab_size)
        if taps and tuple(taps) != default_taps(target):
            fields[TAPS_KEY] = list(taps)
        fields["fc_norm"] = fc_norm
        fields["norm_output"] = norm_output
        return fields

    @classmethod
    def parse_config(cls, fields: Fields, source: object) -> Eagle3Config:
        """Check a config.json in upstream's layout, and return it as an `Eagle3Config`."""
        switches = _Eagle3Switches.read(fields | nested_fields(fields), source)
        if not switches.use_aux_hidden_state:
            fields = fields | {TAPS_KEY: None}  # A head without taps ignores any that are listed.
        keys = _Eagle3Keys.read(fields, source)
        # `parse_eagle_config` refuses a soft cap. This head supports one, so the key is cleared for
        # that call.
        sizes = parse_eagle_config(fields | {"final_logit_softcapping": None}, source)

        taps: tuple[int, ...] | None = None
        if not switches.use_aux_hidden_state:
            taps = ()
        elif keys.eagle_aux_hidden_state_layer_ids is not None:
            taps = tuple(keys.eagle_aux_hidden_state_layer_ids)

        if sizes.target_hidden_size != sizes.shape.hidden_size:
            require(
                switches.use_aux_hidden_state and not switches.target_lm_head,
                f"{source} has another hidden_size than its target, so it needs fc and lm_head",
            )
        return Eagle3Config(
            vocab_size=sizes.vocab_size,
            target_hidden_size=sizes.target_hidden_size,
            draft_vocab_size=sizes.draft_vocab_size,
            shape=sizes.shape,
            taps=taps,
            target_lm_head=switches.target_lm_head,
            fc_norm=switches.fc_norm,
            norm_before_fc=switches.norm_before_fc,
            norm_output=switches.norm_output,
            norm_before_residual=switches.norm_before_residual,
            final_logit_softcapping=keys.final_logit_softcapping,
        )

    @classmethod
    def file_tensors(cls, config: Any, weights: Tensors, vocabulary: Tensor) -> Tensors:
        """Return the tensors under upstream's names, in which the first layer is `midlayer`."""
        renamed = {
            name.replace("layers.0.", "midlayer."): weight for name, weight in weights.items()
        }
        return renamed | vocabulary_maps(vocabulary, config.vocab_size)
