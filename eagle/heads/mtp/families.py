"""The families with a multi-token prediction (MTP) head, and where their checkpoints keep it.

In a stored tensor's name, `{depth}` stands for the number of the target's layers.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from eagle.heads.files import Fields

# These keys of a target's config describe its checkpoint, and not its layers.
_CHECKPOINT_KEYS = ("_name_or_path", "architectures", "auto_map", "quantization_config")


class Family(NamedTuple):
    """How a family's checkpoints store an MTP head."""

    count_key: str
    """The key of config.json that counts the MTP layers."""
    prefixes: Mapping[str, str]
    """Maps each prefix of `MtpHead`'s tensor names to the matching prefix in a checkpoint."""
    layer_overrides: Fields
    """The config of the head's layer is the target's config with these keys overridden."""
    copies: tuple[str, ...] = ()
    """The names under which a checkpoint repeats the target's embeddings and output layer."""

    def names_of_copies(self, num_target_layers: int) -> list[str]:
        """Return the names of the head's copies of the target's embeddings and output layer."""
        return [name.format(depth=num_target_layers) for name in self.copies]

    def stored_name(self, name: str, num_target_layers: int) -> str:
        """Return the name that `MtpHead`'s tensor `name` has in a target's checkpoint."""
        prefix = next(prefix for prefix in self.prefixes if name.startswith(prefix))
        stored_prefix = self.prefixes[prefix].format(depth=num_target_layers)
        return stored_prefix + name.removeprefix(prefix)

    def our_name(self, stored_name: str, num_target_layers: int) -> str | None:
        """Return the name that a checkpoint's tensor has in our `MtpHead`.

        The result is None for a tensor of the target, or of an MTP layer after the first.
        """
        # `MtpHead` uses the target's embeddings and output layer, and not the stored copies.
        if stored_name in self.names_of_copies(num_target_layers):
            return None
        for prefix, template in self.prefixes.items():
            stored_prefix = template.format(depth=num_target_layers)
            if stored_name.startswith(stored_prefix):
                return prefix + stored_name.removeprefix(stored_prefix)
        return None


_QWEN = Family(
    count_key="mtp_num_hidden_layers",
    prefixes={
        "fc.": "mtp.fc.",
        "pre_fc_norm_embedding.": "mtp.pre_fc_norm_embedding.",
        "pre_fc_norm_hidden.": "mtp.pre_fc_norm_hidden.",
        "norm.": "mtp.norm.",
        "layers.0.": "mtp.layers.0.",
    },
    layer_overrides={"layer_types": ["full_attention"]},
)

# DeepSeek stores the head as one more layer after the target's last.
_DEEPSEEK = Family(
    count_key="num_nextn_predict_layers",
    prefixes={
        "fc.": "model.layers.{depth}.eh_proj.",
        "pre_fc_norm_embedding.": "model.layers.{depth}.enorm.",
        "pre_fc_norm_hidden.": "model.layers.{depth}.hnorm.",
        "norm.": "model.layers.{depth}.shared_head.norm.",
        # This entry must be the last, because every stored prefix above also starts with
        # "model.layers.{depth}.".
        "layers.0.": "model.layers.{depth}.",
    },
    layer_overrides={"first_k_dense_replace": 0},
    # These tensors repeat the target's embeddings and output layer. Loading a head skips them.
    copies=(
        "model.layers.{depth}.embed_tokens.weight",
        "model.layers.{depth}.shared_head.head.weight",
    ),
)

FAMILIES = {
    "qwen3_5_text": _QWEN,
    "qwen3_5_moe_text": _QWEN,
    "qwen3_next": _QWEN,
    "deepseek_v3": _DEEPSEEK,
    "glm4_moe": _DEEPSEEK,
}
"""The family of each `model_type` that may ship with an MTP head."""


def mtp_family_of(fields: Mapping[str, Any]) -> Family | None:
    """Return the family of a text model's config, or None if its type has no MTP head."""
    return FAMILIES.get(str(fields.get("model_type")))


def layer_config(target_fields: Fields) -> Fields:
    """Turn the config of a target's text model into a one-layer config for its MTP head."""
    family = FAMILIES[target_fields["model_type"]]
    fields = {key: value for key, value in target_fields.items() if key not in _CHECKPOINT_KEYS}
    return fields | family.layer_overrides | {"num_hidden_layers": 1}
