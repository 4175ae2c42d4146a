"""A multi-token prediction (MTP) head, as in DeepSeek-V3 (DeepSeek-AI, 2024) and Qwen3.5.

It is like EAGLE-1, but normalizes both of its inputs, and its layer is of the target's own family.
With h_t the target's last hidden state at token t, and e(x) the embedding of a token:

    s_{t+1} = norm(layer(W [norm(e(x_{t+1})); norm(h_t)]))

The target's output layer turns s_{t+1} into a guess of token t + 2. As in vLLM, every level uses
the same layer, and reads the state of the level above after the final norm.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from eagle.errors import require
from eagle.heads.config import checked_draft_vocab_size
from eagle.heads.eagle.base import EagleHead
from eagle.heads.eagle.config import EagleConfig, new_layer_fields
from eagle.heads.files import Fields
from eagle.heads.mtp.families import layer_config, mtp_family_of
from eagle.heads.validation import ConfigKeys, JsonObject, OptionalSize
from eagle.models.hf.mtp_layer import MtpLayer, layer_architecture
from eagle.nn.architecture import Architecture
from eagle.nn.layer import Attend

ARCHITECTURE = "MtpHead"
"""The name under `architectures` that marks an MTP head stored apart from its target."""


@dataclass(frozen=True, kw_only=True)
class MtpConfig(EagleConfig):
    """The config of an MTP head."""

    layer: Fields
    """transformers' config of a model that has only the head's layer."""


class _MtpKeys(ConfigKeys):
    """The keys of an MTP head's config.json."""

    layer_config: JsonObject
    """transformers' config of a model that has only the head's layer."""
    draft_vocab_size: OptionalSize = None
    """The number of tokens that the head can draft. By default it is the whole vocabulary."""


class MtpHead(EagleHead):
    """An MTP head, whose layer is transformers' own module with our attention inside it."""

    Config = MtpConfig
    compiles_levels = True
    drafter_name = "mtp"
    trains_through_levels = True  # Gradients flow back from each level to the levels before it.
    ships_with_targets = True  # Training starts from the target's own MTP head, if it has one.

    def __init__(self, config: MtpConfig) -> None:
        super().__init__(config)
        self._layer = MtpLayer(config.layer)
        # The tensors have the names that Qwen3.5's checkpoints give them.
        self.layers = self._layer.layers
        self.norm = self._layer.final_norm
        self.pre_fc_norm_embedding = self._layer.new_norm()
        self.pre_fc_norm_hidden = self._layer.new_norm()
        self.fc = nn.Linear(2 * config.target_hidden_size, config.target_hidden_size, bias=False)

    def forward(self, embeddings: Tensor, state: Tensor, attend: Attend) -> Tensor:
        normed_embeddings = self.pre_fc_norm_embedding(embeddings)
        normed_state = self.pre_fc_norm_hidden(state)
        joined = self.fc(torch.cat([normed_embeddings, normed_state], -1))
        return self.norm(self._layer(joined, attend))

    @classmethod
    def new_fields(cls, target: Architecture, *, draft_vocab_size: int | None = None) -> Fields:
        """Return a new head's config.json.

        The head's layer is of the target's family if that family has MTP heads, and otherwise
        Llama's.
        """
        # Despite its name, `target.family` is transformers' config of the target. It is None for a
        # target that runs on our own Llama-style layers, or that is not decoder-only.
        target_config = target.family
        # `mtp_family_of` returns None unless the target's family has MTP heads.
        if target_config and mtp_family_of(target_config):
            layer = layer_config(target_config)
        else:
            layer = new_layer_fields(target)
        return {
            "architectures": [ARCHITECTURE],
            "layer_config": layer,
            "draft_vocab_size": checked_draft_vocab_size(target, draft_vocab_size),
        }

    @classmethod
    def changed_fields(cls, fields: Fields) -> Fields:  # type: ignore[override]
        """Return the config for fine-tuning a stored head, which is `fields` unchanged.

        The base class applies --no-rope-scaling here, but that option is not for MTP heads.
        """
        return fields

    @classmethod
    def parse_config(cls, fields: Fields, source: object) -> MtpConfig:
        keys = _MtpKeys.read(fields, source)
        layer = keys.layer_config
        is_of_mtp_family = mtp_family_of(layer) is not None
        # `new_fields` gives a head a Llama layer if the target's family has no MTP heads.
        require(
            is_of_mtp_family or layer.get("model_type") == "llama",
            f"{source} has no layer_config of a family with an MTP head",
        )
        shape = layer_architecture(layer, source)
        require(shape.layers == 1, f"{source}: num_hidden_layers must be 1 in layer_config")

        draft_vocab_size = keys.draft_vocab_size if keys.draft_vocab_size else shape.vocab_size
        require(
            draft_vocab_size <= shape.vocab_size,
            f"{source}: draft_vocab_size must be at most vocab_size",
        )
        return MtpConfig(
            vocab_size=shape.vocab_size,
            target_hidden_size=shape.hidden_size,
            draft_vocab_size=draft_vocab_size,
            shape=shape,
            layer=layer,
        )
