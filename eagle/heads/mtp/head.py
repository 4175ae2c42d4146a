"""An MTP head: one layer of the target's own kind, over a normalized embedding and state.

transformers' own module is that layer, and our attention runs inside it. Every level uses the
same layer, and reads the output of the level above after the final norm, as in vLLM.
"""

from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel

from eagle.errors import EagleError, first_line, require
from eagle.heads.base import Fields, checked_draft_vocab_size
from eagle.heads.eagle.base import EagleHead
from eagle.heads.eagle.config import EagleConfig, layer_fields
from eagle.heads.mtp.families import family_of, layer_config
from eagle.models.hf.mixers import ATTENTION, mixing
from eagle.nn.architecture import Architecture
from eagle.nn.layer import Attend
from eagle.nn.rope import RopeTable, text_rope

ARCHITECTURE = "MtpHead"


@dataclass(frozen=True, kw_only=True)
class MtpConfig(EagleConfig):
    layer: Fields  # transformers' config of a model with this one layer.


class MtpHead(EagleHead):
    Config = MtpConfig
    drafter_name = "mtp"
    trains_through_levels = ships_with_targets = True

    def __init__(self, config: MtpConfig) -> None:
        super().__init__(config)
        hidden = config.target_hidden_size
        own = _transformers_config(config.layer | {"vocab_size": 1, "pad_token_id": None})
        model = AutoModel.from_config(own, dtype=torch.float32, attn_implementation=ATTENTION)
        self.layers, self.norm = model.layers, model.norm
        self.pre_fc_norm_embedding = type(self.norm)(hidden, eps=own.rms_norm_eps)
        self.pre_fc_norm_hidden = type(self.norm)(hidden, eps=own.rms_norm_eps)
        self.fc = nn.Linear(2 * hidden, hidden, bias=False)
        with torch.device("cpu"):  # In a list, its frequencies are neither stored nor rounded.
            self._rotary = [type(model.rotary_emb)(own)]

    def forward(self, embeddings: Tensor, state: Tensor, attend: Attend) -> Tensor:
        both = self.pre_fc_norm_embedding(embeddings), self.pre_fc_norm_hidden(state)
        hidden, positions = self.fc(torch.cat(both, -1)), attend.positions
        rotation = self._rotary[0].to(hidden.device)(hidden, positions)
        with mixing(attend):
            hidden = self.layers[0](hidden, position_embeddings=rotation, attention_mask=None)
        return self.norm(hidden)

    @classmethod
    def new_fields(cls, target: Architecture, *, draft_vocab_size: int | None = None) -> Fields:
        """A target of another family gets a Llama layer of its width."""
        own = target.family if target.family and family_of(target.family) else None
        layer = layer_config(own) if own else layer_fields(target, None, True, 1)
        size = checked_draft_vocab_size(target, draft_vocab_size)
        return {"architectures": [ARCHITECTURE], "layer_config": layer, "draft_vocab_size": size}

    @classmethod
    def changed_fields(cls, fields: Fields) -> Fields:  # type: ignore[override]
        return fields

    @classmethod
    def parse_config(cls, fields: Fields, source: object) -> MtpConfig:
        layer = fields.get("layer_config")
        if not isinstance(layer, dict) or not (
            family_of(layer) or layer.get("model_type") == "llama"
        ):
            raise EagleError(f"{source} has no layer_config of a family with an MTP head")
        try:
            own = _transformers_config(layer)
        except Exception as error:  # transformers' validators have no narrower common base class.
            raise EagleError(f"{source}: {first_line(error)}") from None
        size = fields.get("draft_vocab_size") or own.vocab_size
        require(
            type(size) is int and 0 < size <= own.vocab_size and own.num_hidden_layers == 1,
            f"{source} must have one layer, and a draft_vocab_size of at most its vocab_size",
        )
        sizes = {"vocab_size": own.vocab_size, "target_hidden_size": own.hidden_size}
        return MtpConfig(**sizes, draft_vocab_size=size, shape=_shape(own), layer=layer)


def _transformers_config(fields: Fields) -> Any:
    return AutoConfig.for_model(**deepcopy(fields))  # It would change the nested values.


def _shape(own: Any) -> Architecture:
    """DeepSeek's latent attention is cached as the keys and values that it expands to."""
    heads, latent = own.num_attention_heads, getattr(own, "qk_head_dim", None)
    return Architecture(
        vocab_size=own.vocab_size,
        hidden_size=own.hidden_size,
        intermediate_size=getattr(own, "moe_intermediate_size", None) or own.intermediate_size,
        heads=heads,
        kv_heads=heads if latent else own.num_key_value_heads,
        head_dim=latent or getattr(own, "head_dim", None) or own.hidden_size // heads,
        windows=(None,),
        norm_eps=own.rms_norm_eps,
        rope=RopeTable(text_rope(own.rope_parameters), (), 1.0, own.max_position_embeddings),
    )
