"""One decoder layer of a transformers family, run by itself as the layer of an MTP head.

transformers has no class for a multi-token prediction (MTP) head. But such a head's layer is an
ordinary layer of its target's family, so we build a model of one layer and take its parts. This
file holds all that a head needs to know of those parts: their names, how a layer is called, and
how the module stacks the experts that a checkpoint stores apart.
"""

import re
from copy import deepcopy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AutoConfig

from eagle.errors import EagleError, first_line
from eagle.nn.architecture import Architecture
from eagle.nn.layer import Attend
from eagle.nn.rope import RopeTable, text_rope

_EXPERT_MATRIX = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")
# transformers' module stacks its experts in these two tensors [experts, rows, columns]. Each is
# listed with the checkpoint's matrices that are concatenated to form one expert's rows.
_STACKED_MATRICES = {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}


class MtpLayer:
    """A decoder layer with its family's final norm and RoPE, which attends through an `Attend`.

    This class is not an `nn.Module`. The head that owns it registers `layers` and `final_norm` as
    its own submodules, under the names that its checkpoint uses. RoPE's frequencies stay outside
    the head's modules, so they are neither saved nor cast to a lower precision.
    """

    def __init__(self, fields: dict[str, Any]) -> None:
        """Build the layer in float32. `fields` is transformers' config of a one-layer model."""
        # Opening any head imports this module, and these imports take over a second.
        from transformers import AutoModel

        from eagle.models.hf.mixers import ATTENTION, mixing

        self._mixing = mixing
        # The model's embeddings are thrown away, so a vocabulary of one token will do.
        self._config = _transformers_config(fields | {"vocab_size": 1, "pad_token_id": None})
        model = AutoModel.from_config(
            self._config, dtype=torch.float32, attn_implementation=ATTENTION
        )
        self.layers: nn.ModuleList = model.layers
        self.final_norm: nn.Module = model.norm
        # No checkpoint holds RoPE's frequencies, so they are computed on the CPU even if the rest
        # of the layer is built on the meta device.
        with torch.device("cpu"):
            self._rotary_embedding = type(model.rotary_emb)(self._config)

    def new_norm(self) -> nn.Module:
        """Return a new RMS norm of the family's own class, as some families scale by 1 + weight."""
        return type(self.final_norm)(self._config.hidden_size, eps=self._config.rms_norm_eps)

    def __call__(self, hidden: Tensor, attend: Attend) -> Tensor:
        """Run the layer, without the final norm, on `hidden` [rows, tokens, hidden]."""
        rotary_embedding = self._rotary_embedding.to(hidden.device)
        cos_and_sin = rotary_embedding(hidden, attend.positions)
        with self._mixing(attend):  # In this context, the layer's attention calls `attend`.
            return self.layers[0](hidden, position_embeddings=cos_and_sin, attention_mask=None)


def layer_architecture(fields: dict[str, Any], source: object) -> Architecture:
    """Check transformers' config of an MTP head's layers, and return the sizes that it gives.

    For DeepSeek's latent attention, we cache the expanded keys and values instead of the latent
    vectors. The returned sizes therefore describe the expanded keys and values.
    """
    try:
        config = _transformers_config(fields)
    except Exception as error:  # transformers' validators have no narrower common base class.
        raise EagleError(f"{source}: {first_line(error)}") from None

    heads = config.num_attention_heads
    if getattr(config, "qk_head_dim", None):
        kv_heads = heads
        head_dim = config.qk_head_dim
    else:
        kv_heads = config.num_key_value_heads
        head_dim = getattr(config, "head_dim", None)
    if not head_dim:
        head_dim = config.hidden_size // heads

    expert_size = getattr(config, "moe_intermediate_size", None)
    rope = RopeTable(
        parameters=text_rope(config.rope_parameters),
        frequencies=(),  # transformers' own module computes them.
        amplitude=1.0,
        positions=config.max_position_embeddings,
    )
    return Architecture(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=expert_size if expert_size else config.intermediate_size,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        windows=(None,) * config.num_hidden_layers,
        norm_eps=config.rms_norm_eps,
        rope=rope,
    )


def _transformers_config(fields: dict[str, Any]) -> Any:
    # transformers changes nested values in place, so it is given a copy.
    return AutoConfig.for_model(**deepcopy(fields))


class StackedPlace(NamedTuple):
    """Where a checkpoint's tensor belongs in transformers' module, which stacks the experts."""

    name: str
    """The name of the module's tensor that equals or contains the checkpoint's tensor."""
    expert: int = 0
    """The index of the expert that the tensor belongs to."""
    matrix: int = 0
    """The tensor's index among its expert's concatenated matrices: 1 for "up", and otherwise 0."""


def stacked_place(name: str) -> StackedPlace:
    """Return where a checkpoint's tensor belongs. Only an expert's matrix changes its name."""
    match = _EXPERT_MATRIX.fullmatch(name)
    if not match:
        return StackedPlace(name)
    experts_path, expert, matrix = match.groups()
    stacked = "down_proj" if matrix == "down" else "gate_up_proj"
    return StackedPlace(
        f"{experts_path}.{stacked}", int(expert), _STACKED_MATRICES[stacked].index(matrix)
    )


def matrices_per_expert(stacked_name: str) -> int:
    """Return how many of each expert's matrices the module's tensor `stacked_name` holds."""
    return 2 if stacked_name.endswith("gate_up_proj") else 1


def unstack_experts(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Split the module's stacked experts into one tensor for each matrix, as checkpoints do."""
    unstacked = {}
    for name, tensor in tensors.items():
        experts_path, _, stacked = name.rpartition(".")
        if not experts_path.endswith(".experts"):
            unstacked[name] = tensor
            continue

        matrix_names = _STACKED_MATRICES[stacked]
        for expert, rows in enumerate(tensor):
            matrices = rows.chunk(len(matrix_names))
            for matrix_name, matrix in zip(matrix_names, matrices, strict=True):
                unstacked[f"{experts_path}.{expert}.{matrix_name}_proj.weight"] = matrix
    return unstacked
