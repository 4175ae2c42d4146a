"""The families that have an MTP head, and where their checkpoints keep it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from eagle.heads.base import Fields


class Family(NamedTuple):
    count_key: str  # The key of a config.json that counts the MTP layers.
    # It maps the start of each of our names to the stored one. {n} is the target's depth.
    prefixes: Mapping[str, str]
    one_layer: Fields  # These keys turn the target's config into that of the head's layer.
    # A checkpoint repeats the target's embeddings and output layer under these names.
    copies: tuple[str, ...] = ()

    def stored_name(self, ours: str, depth: int) -> str:
        start = next(each for each in self.prefixes if ours.startswith(each))
        return self.prefixes[start].format(n=depth) + ours.removeprefix(start)

    def our_name(self, stored: str, depth: int) -> str | None:
        """Return None for a tensor of the target, or of a later MTP layer."""
        if stored in (each.format(n=depth) for each in self.copies):
            return None
        for ours, theirs in self.prefixes.items():
            if stored.startswith(start := theirs.format(n=depth)):
                return ours + stored.removeprefix(start)
        return None


_PARTS = ("fc.", "pre_fc_norm_embedding.", "pre_fc_norm_hidden.", "norm.", "layers.0.")
_QWEN = Family(
    "mtp_num_hidden_layers",
    {part: f"mtp.{part}" for part in _PARTS},
    {"layer_types": ["full_attention"]},
)
_LAST = "model.layers.{n}."
_THEIRS = ("eh_proj.", "enorm.", "hnorm.", "shared_head.norm.", "")
_DEEPSEEK = Family(
    "num_nextn_predict_layers",
    {ours: _LAST + theirs for ours, theirs in zip(_PARTS, _THEIRS, strict=True)},
    {"first_k_dense_replace": 0},
    (f"{_LAST}embed_tokens.weight", f"{_LAST}shared_head.head.weight"),
)
FAMILIES = {
    **dict.fromkeys(["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"], _QWEN),
    **dict.fromkeys(["deepseek_v3", "glm4_moe"], _DEEPSEEK),
}


def family_of(fields: Mapping[str, Any]) -> Family | None:
    return FAMILIES.get(str(fields.get("model_type")))


def layer_config(fields: Fields) -> Fields:
    """Return the config of an MTP head's layer, given that of its target's text."""
    kept = {key: value for key, value in fields.items() if key not in _NOT_OF_A_LAYER}
    return kept | FAMILIES[fields["model_type"]].one_layer | {"num_hidden_layers": 1}


_NOT_OF_A_LAYER = ("_name_or_path", "architectures", "auto_map", "quantization_config")
