"""The EAGLE-3 head. It fuses several of the target's layers, and has its own output layer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from eagle.errors import require
from eagle.heads.base import (
    Fields,
    Tensors,
    checked_draft_vocab_size,
    checked_taps,
    vocabulary_maps,
)
from eagle.heads.eagle.base import EagleHead
from eagle.heads.eagle.config import EagleConfig, layer_fields, nested_fields, parse_sizes
from eagle.heads.feature_statistics import FeatureStatistics, channel_rms
from eagle.heads.gemma4 import Gemma4FusionLayer
from eagle.nn.architecture import Architecture
from eagle.nn.elementwise import PLAIN_OPS
from eagle.nn.layer import Attend, DecoderLayer, GatedMlp, SelfAttention
from eagle.nn.rope import Rope, Rotation

TAPS_KEY = "eagle_aux_hidden_state_layer_ids"
NORMS = ("fc_norm", "norm_before_fc", "norm_output", "norm_before_residual")
USES_TAPS = "use_aux_hidden_state"
SHARED_OUTPUT = "target_lm_head"


@dataclass(frozen=True, kw_only=True)
class Eagle3Config(EagleConfig):
    # None stands for upstream's three, which depend on the target. Without any, the head has no
    # fc layer, and reads the last hidden state.
    taps: tuple[int, ...] | None
    target_lm_head: bool  # The head has no output layer of its own.
    fc_norm: bool  # Each tap has a norm of its own.
    norm_before_fc: bool  # One norm covers the joined taps.
    norm_output: bool  # The next level reads the normalized output.
    norm_before_residual: bool
    final_logit_softcapping: float

    @property
    def soft_cap(self) -> float:
        return self.final_logit_softcapping

    def taps_in(self, target: Architecture) -> tuple[int, ...]:
        return checked_taps(default_taps(target) if self.taps is None else self.taps, target.layers)


def default_taps(target: Architecture) -> tuple[int, ...]:
    return 2, target.layers // 2, target.layers - 3


class _FusionLayer(nn.Module):
    """A decoder layer whose attention reads the embedding and the state side by side."""

    ops = PLAIN_OPS

    def __init__(self, config: Eagle3Config) -> None:
        super().__init__()
        shape = config.shape
        self.norm_before_residual = config.norm_before_residual
        self.input_layernorm = nn.RMSNorm(shape.hidden_size, shape.norm_eps)
        self.hidden_norm = nn.RMSNorm(shape.hidden_size, shape.norm_eps)
        self.self_attn = SelfAttention(shape, 0, in_features=2 * shape.hidden_size)
        self.post_attention_layernorm = nn.RMSNorm(shape.hidden_size, shape.norm_eps)
        self.mlp = GatedMlp(shape)

    def forward(
        self, embeddings: Tensor, state: Tensor, rotation: Rotation, attend: Attend
    ) -> Tensor:
        normed, norm = self.hidden_norm(state), self.post_attention_layernorm
        both = torch.cat([self.input_layernorm(embeddings), normed], -1)
        residual = normed if self.norm_before_residual else state
        update = self.self_attn(both, rotation, attend)
        hidden, normed = self.ops.add_and_norm(residual, update, norm.weight, norm.eps)
        return hidden + self.mlp(normed)


class Eagle3Head(EagleHead):
    Config = Eagle3Config
    trains_through_levels, always_trains_output_layers = True, False
    ops = PLAIN_OPS

    def __init__(self, config: Eagle3Config) -> None:
        super().__init__(config)
        shape, width = config.shape, config.target_hidden_size
        taps = 3 if config.taps is None else len(config.taps)
        self.fc_norm = nn.ModuleList(
            nn.RMSNorm(width, shape.norm_eps) for _ in range(taps if config.fc_norm else 0)
        )
        self.input_norm = (
            nn.RMSNorm(taps * width, shape.norm_eps)
            if config.norm_before_fc and taps
            else nn.Identity()
        )
        self.fc = nn.Linear(taps * width, shape.hidden_size, bias=False) if taps else None
        further = (DecoderLayer(shape, index) for index in range(1, shape.layers))
        first = Gemma4FusionLayer(shape) if shape.is_gemma4 else _FusionLayer(config)
        self.layers = nn.ModuleList([first, *further])
        self.norm = nn.RMSNorm(shape.hidden_size, shape.norm_eps)
        if not config.target_lm_head:
            self.lm_head = nn.Linear(shape.hidden_size, config.draft_vocab_size, bias=False)
        self._rope = Rope(shape.rope)

    def project(self, features: Tensor) -> Tensor:
        return self.fc(self._fc_inputs(features)) if self.fc else features

    def forward(self, embeddings: Tensor, state: Tensor, attend: Attend) -> Tensor:
        rotation = self._rope.at(attend.positions, state.dtype, self.ops)
        first, *further = self.layers
        state = first(embeddings, state, rotation, attend)
        for layer in further:
            _, hidden, update = layer(state, None, rotation, attend)
            state = hidden + update
        return self.norm(state) if self.config.norm_output else state

    def readout(self, state: Tensor) -> Tensor:
        return state if self.config.norm_output else self.norm(state)

    def output_layers(self) -> list[nn.Linear]:
        return [] if self.config.target_lm_head else [self.lm_head]

    def weight_scales(self, statistics: FeatureStatistics) -> Tensors:
        """The norms already keep everything after `fc` at unit scale."""
        return {"fc": 1 / channel_rms(self._fc_inputs(statistics.features))} if self.fc else {}

    def readout_scale(self, statistics: FeatureStatistics) -> Tensor:
        if self.config.target_lm_head:
            return super().readout_scale(statistics)
        return statistics.last_state_rms(self.config.target_hidden_size)

    def _fc_inputs(self, features: Tensor) -> Tensor:
        tapped = features[..., : -self.config.target_hidden_size]
        if self.config.fc_norm:
            taps = zip(self.fc_norm, tapped.chunk(len(self.fc_norm), -1), strict=True)
            tapped = torch.cat([norm(tap) for norm, tap in taps], -1)
        return self.input_norm(tapped)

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
        fields = layer_fields(target, intermediate_size, rope_scaling, num_layers)
        fields["draft_vocab_size"] = checked_draft_vocab_size(target, draft_vocab_size)
        if taps and tuple(taps) != default_taps(target):
            fields[TAPS_KEY] = list(taps)
        norms = {"fc_norm": fc_norm, "norm_output": norm_output}
        return fields | {"architectures": ["LlamaForCausalLMEagle3"], **norms}

    @classmethod
    def parse_config(cls, fields: Fields, source: object) -> Eagle3Config:
        given = {"fc_norm": fields.get("use_aux_norm")} | fields | nested_fields(fields)
        switches: Fields = {name: bool(given.get(name)) for name in (*NORMS, SHARED_OUTPUT)}
        taps = _read_taps(fields, source) if given.get(USES_TAPS, True) else ()
        cap = fields.get("final_logit_softcapping") or 0
        require(
            isinstance(cap, int | float) and cap >= 0,
            f"{source}: final_logit_softcapping must be a positive number",
        )
        sizes = parse_sizes(fields | {"final_logit_softcapping": None}, source)
        config = Eagle3Config(**sizes, taps=taps, final_logit_softcapping=cap, **switches)
        require(
            config.target_hidden_size == config.shape.hidden_size
            or not (taps == () or config.target_lm_head),
            f"{source} has another hidden_size than its target, so it needs fc and lm_head",
        )
        return config

    @classmethod
    def file_tensors(cls, config: Any, weights: Tensors, vocabulary: Tensor) -> Tensors:
        tensors = {name.replace("layers.0.", "midlayer."): each for name, each in weights.items()}
        return tensors | vocabulary_maps(vocabulary, config.vocab_size)


def _read_taps(fields: Fields, source: object) -> tuple[int, ...] | None:
    taps = fields.get(TAPS_KEY)
    require(
        taps is None or (isinstance(taps, list) and taps and all(type(t) is int for t in taps)),
        f"{source}: {TAPS_KEY} must be a list of layer numbers",
    )
    return None if taps is None else tuple(taps)
