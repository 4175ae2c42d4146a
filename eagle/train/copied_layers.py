"""Start a new head's layers from the target's own (--copy-layers)."""

from collections.abc import Sequence
from typing import cast

from eagle.errors import require
from eagle.heads.base import Head
from eagle.models.fast_target import FastTarget
from eagle.models.target import Target
from eagle.nn.weights import stored_tensors

# Each matrix of a layer, with the norm that comes before it.
_MATRICES = {
    **{f"self_attn.{name}_proj": "input_layernorm" for name in "qkv"},
    **{f"mlp.{name}_proj": "post_attention_layernorm" for name in ("gate", "up")},
    **dict.fromkeys(["self_attn.o_proj", "mlp.down_proj"]),
}


def check_copied_layers(layers: Sequence[int], head: Head, target: Target) -> None:
    require(isinstance(target, FastTarget), "--copy-layers needs a target that --backend fast runs")
    count = sum(name.endswith(".mlp.up_proj.weight") for name in stored_tensors(head))
    require(count, "--copy-layers needs a head that has decoder layers")
    require(
        len(layers) == count and all(0 <= layer < target.shape.layers for layer in layers),
        f"--copy-layers must name one layer from 0 to {target.shape.layers - 1} for each of the "
        f"head's layers, and the head has {count}",
    )


def copy_layers(layers: Sequence[int], head: Head, target: Target) -> None:
    """Replace the random matrices whose shapes are the target's.

    Each copy is scaled to the size of the matrix that it replaces. The target's own sizes suit its
    residual stream, which may be a hundred times larger than the head's.
    """
    own = stored_tensors(head)
    for index, layer in enumerate(layers):
        for name, norm in _MATRICES.items():
            theirs = cast(FastTarget, target).layer_weight(layer, name).float()
            theirs = theirs * cast(FastTarget, target).layer_weight(layer, norm) if norm else theirs
            if (matrix := own[f"layers.{index}.{name}.weight"]).shape == theirs.shape:
                matrix.copy_(theirs * (matrix.norm() / theirs.norm()))
