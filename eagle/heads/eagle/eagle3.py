"""The EAGLE-3 head. It fuses several of the target's layers, and has its own output layer."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from eagle.errors import require
from eagle.heads.base import (
    EMBEDDINGS,
    OWN_KEY,
    Fields,
    HeadFiles,
    Layout,
    Tensors,
    checked_draft_vocab_size,
    checked_taps,
    refuse_taps,
    vocabulary_maps,
)
from eagle.heads.eagle.base import EagleHead
from eagle.heads.eagle.config import EagleConfig, layer_fields, nested_fields, parse_sizes
from eagle.heads.eagle.layouts import export_fields, our_name, speculators_layer, translate_names
from eagle.heads.feature_statistics import FeatureStatistics, channel_rms
from eagle.nn.architecture import Architecture
from eagle.nn.checkpoint import Checkpoint
from eagle.nn.elementwise import PLAIN_OPS
from eagle.nn.layer import Attend, DecoderLayer, GatedMlp, SelfAttention
from eagle.nn.rope import Rope, Rotation

TAPS_KEY = "eagle_aux_hidden_state_layer_ids"
_NORMS = ("fc_norm", "norm_before_fc", "norm_output", "norm_before_residual")
_UNSUPPORTED_NORMS = {
    "eagle": _NORMS,
    "llama.cpp": ("fc_norm", "norm_output"),
    "sglang": ("norm_before_residual",),
}
_USES_TAPS = "use_aux_hidden_state"
_SHARED_OUTPUT = "target_lm_head"
_log = logging.getLogger(__name__)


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

    def taps_in(self, target: Architecture) -> tuple[int, ...]:
        return checked_taps(default_taps(target) if self.taps is None else self.taps, target)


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
    trains_through_levels, always_trains_output_layers = True, False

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
        self.layers = nn.ModuleList([_FusionLayer(config), *further])
        self.norm = nn.RMSNorm(shape.hidden_size, shape.norm_eps)
        if not config.target_lm_head:
            self.lm_head = nn.Linear(shape.hidden_size, config.draft_vocab_size, bias=False)
        self._rope = Rope(shape.rope)

    def project(self, features: Tensor) -> Tensor:
        return self.fc(self._fc_inputs(features)) if self.fc else features

    def forward(self, embeddings: Tensor, state: Tensor, attend: Attend) -> Tensor:
        rotation = self._rope.at(attend.positions, state.dtype)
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
        switches: Fields = {name: bool(given.get(name)) for name in (*_NORMS, _SHARED_OUTPUT)}
        taps = _read_taps(fields, source) if given.get(_USES_TAPS, True) else ()
        config = Eagle3Config(**parse_sizes(fields, source), taps=taps, **switches)
        require(
            config.target_hidden_size == config.shape.hidden_size
            or not (taps == () or config.target_lm_head),
            f"{source} has another hidden_size than its target, so it needs fc and lm_head",
        )
        return config

    @classmethod
    def recognizes(cls, fields: Fields, tensors: Collection[str]) -> bool:
        """Either tensor is enough, so that a head which lacks the other is told so."""
        has_norm = "layers.0.hidden_norm.weight" in map(our_name, tensors)
        return has_norm or "midlayer.mlp.up_proj.weight" in tensors

    @classmethod
    def read_layout(
        cls, fields: Fields, checkpoint: Checkpoint, source: str, taps: Sequence[int]
    ) -> Layout:
        names = translate_names(checkpoint.shapes, source)
        if (layer := speculators_layer(fields, source)) is not None:
            keys = {"draft_vocab_size", "target_hidden_size", TAPS_KEY, *_NORMS} & fields.keys()
            fields = {"model_type": "qwen3", **layer, **{key: fields[key] for key in sorted(keys)}}
        elif OWN_KEY not in fields:
            fields = _from_upstream(fields, checkpoint.shapes, source)
        if not (fields | nested_fields(fields)).get(_USES_TAPS, True):
            refuse_taps(taps, source)
            names.pop("fc.weight", None)  # vLLM skips it too.
        is_whole = fields.get("draft_vocab_size") in (None, fields.get("vocab_size"))
        if is_whole and "lm_head.weight" not in names:
            require(
                not (fields.get("tie_word_embeddings") and EMBEDDINGS in names),
                f"{source} has tie_word_embeddings and no lm_head, which engines read differently",
            )
            fields = fields | {_SHARED_OUTPUT: True}
        return Layout(fields | ({TAPS_KEY: list(taps)} if taps else {}), names)

    @classmethod
    def file_tensors(cls, config: Any, weights: Tensors, vocabulary: Tensor) -> Tensors:
        tensors = {name.replace("layers.0.", "midlayer."): each for name, each in weights.items()}
        return tensors | vocabulary_maps(vocabulary, config.vocab_size)

    @classmethod
    def export(cls, files: HeadFiles, engine: str, target: Architecture | None) -> HeadFiles:
        config: Eagle3Config = files.config
        if target and config.taps == default_taps(target):
            config = replace(config, taps=None)
        # The fields have no `bias` key, because each server gives it another meaning here.
        fields = export_fields(files, engine, _unsupported(config, engine))
        fields |= {name: getattr(config, name) for name in (*_NORMS, "draft_vocab_size")}
        if config.target_hidden_size != config.shape.hidden_size:
            fields["target_hidden_size"] = config.target_hidden_size
        if engine != "eagle":
            fields["architectures"] = ["LlamaForCausalLMEagle3"]
        if config.target_lm_head and engine == "sglang":  # It then takes the target's layer.
            fields["draft_vocab_size"] = None
        if config.taps == ():
            fields["eagle_config"] = {_USES_TAPS: False}
        elif config.taps and engine == "sglang":
            outputs = [layer - 1 for layer in config.taps]
            fields["eagle_config"] = {_USES_TAPS: True, TAPS_KEY: outputs}
            if outputs[0] != 1:
                _log.warning("SGLang reads these taps one layer too low on DeepSeek and GLM-4 Lite")
        elif config.taps:
            fields |= {TAPS_KEY: list(config.taps), "num_aux_hidden_states": len(config.taps)}
        return files._replace(config=config, fields=fields)


def _unsupported(config: Eagle3Config, engine: str) -> dict[str, object]:
    traits = {name: getattr(config, name) for name in _UNSUPPORTED_NORMS.get(engine, ())}
    traits["a second EAGLE-3 layer"] = engine != "vllm" and config.shape.layers > 1
    if engine == "eagle":
        hint = "if these are the default, give --base-model-path"
        traits[f"taps other than its default ({hint})"] = config.taps
        traits["no lm_head of its own"] = config.target_lm_head
    if engine in ("eagle", "llama.cpp"):
        traits["other than three taps"] = config.taps is not None and len(config.taps) != 3
    if engine == "sglang":  # It skips fc if the features have the width of the head.
        width = len(config.taps or ()) * config.target_hidden_size
        traits["a single tap"] = width == config.shape.hidden_size
    return traits


def _from_upstream(fields: Fields, stored: Collection[str], source: str) -> Fields:
    """Translate a config that upstream EAGLE or SpecForge wrote."""
    # Upstream builds one Llama layer, whatever the config says. Some give the target's layers.
    fields = fields | {"model_type": "llama"}
    if not any(name.startswith("layers.") for name in stored):
        fields["num_hidden_layers"] = 1
    if fields.get("norm_output") and "eagle_config" in fields:
        _log.warning(
            "%s has norm_output, which SpecForge before September 2026 wrote with another "
            "meaning; if acceptance falls after the first level, set it to false",
            source,
        )
    # SpecForge and SGLang number a tap by the layer that outputs it, so theirs is one lower.
    outputs = (
        _read_taps(nested_fields(fields), source)
        if nested_fields(fields).get(_USES_TAPS, True)
        else None
    )
    if outputs is None or fields.get(TAPS_KEY):
        return fields
    fields[TAPS_KEY] = taps = [layer + 1 for layer in outputs]
    if outputs[0] != 1:  # Published heads use both conventions under this key.
        _log.warning(
            "%s: reading its taps as the inputs of layers %s; if acceptance is low, try --taps %s",
            *(source, taps, " ".join(map(str, outputs))),
        )
    return fields


def _read_taps(fields: Fields, source: object) -> tuple[int, ...] | None:
    taps = fields.get(TAPS_KEY)
    require(
        taps is None or (isinstance(taps, list) and taps and all(type(t) is int for t in taps)),
        f"{source}: {TAPS_KEY} must be a list of layer numbers",
    )
    return None if taps is None else tuple(taps)
