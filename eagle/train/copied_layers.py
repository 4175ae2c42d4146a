"""Start a new head's decoder layers from layers of the target (--copy-layers)."""

from collections.abc import Sequence
from typing import cast

from eagle.errors import require
from eagle.heads.base import Head
from eagle.models.fast_target import FastTarget
from eagle.models.target import Target
from eagle.nn.weights import stored_tensors

# This gives, for each matrix of a decoder layer, the RMSNorm whose output that matrix reads.
_NORM_BEFORE_MATRIX = {
    "self_attn.q_proj": "input_layernorm",
    "self_attn.k_proj": "input_layernorm",
    "self_attn.v_proj": "input_layernorm",
    "self_attn.o_proj": None,
    "mlp.gate_proj": "post_attention_layernorm",
    "mlp.up_proj": "post_attention_layernorm",
    "mlp.down_proj": None,
}


def check_copied_layers(layers: Sequence[int], head: Head, target: Target) -> None:
    """Refuse --copy-layers unless it names one layer of the target for each layer of the head."""
    require(isinstance(target, FastTarget), "--copy-layers needs a target that --backend fast runs")

    # Each decoder layer has exactly one up projection, so counting those counts the layers.
    up_projections = [name for name in stored_tensors(head) if name.endswith(".mlp.up_proj.weight")]
    head_layers = len(up_projections)
    require(head_layers > 0, "--copy-layers needs a head that has decoder layers")
    require(
        len(layers) == head_layers and all(0 <= layer < target.shape.layers for layer in layers),
        f"--copy-layers must name one layer from 0 to {target.shape.layers - 1} for each of the "
        f"head's layers, and the head has {head_layers}",
    )


def copy_layers(layers: Sequence[int], head: Head, target: Target) -> None:
    """Replace the head's random matrices with the target's, wherever their shapes agree.

    Each copy is scaled to the magnitude of the matrix that it replaces. The target's own scale
    suits its residual stream, which may be a hundred times larger than the head's.
    """
    source = cast(FastTarget, target)
    head_tensors = stored_tensors(head)
    for head_layer, target_layer in enumerate(layers):
        for matrix_name, norm_name in _NORM_BEFORE_MATRIX.items():
            target_matrix = source.layer_weight(target_layer, matrix_name).float()
            # The target's RMSNorm layers are not copied, so their weights are folded in here.
            if norm_name:
                target_matrix = target_matrix * source.layer_weight(target_layer, norm_name)

            head_matrix = head_tensors[f"layers.{head_layer}.{matrix_name}.weight"]
            if head_matrix.shape == target_matrix.shape:
                head_matrix.copy_(target_matrix * (head_matrix.norm() / target_matrix.norm()))
