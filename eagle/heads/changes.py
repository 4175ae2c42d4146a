"""Apply --head-config to a head's config, in any layout's place for each key."""

from eagle.heads.base import Fields
from eagle.heads.eagle.config import rope_fields

_ROPE = ("rope_theta", "rope_scaling", "rope_parameters")
_OF_A_LAYER = (*_ROPE, "layer_types", "sliding_window")


def with_changes(fields: Fields, changes: Fields, rope: Fields | None) -> Fields:
    """`rope` holds the head's present RoPE parameters."""
    changes = dict(changes)
    if rope and changes.keys() & {*_ROPE} and isinstance(changes.get("rope_scaling") or {}, dict):
        given = changes.get("rope_parameters")
        rope = given if isinstance(given, dict) else rope
        theta = {"rope_theta": changes.get("rope_theta", rope.get("rope_theta"))}
        scaling = changes.get("rope_scaling", rope) or {}
        changes |= rope_fields({"rope_type": scaling.get("type", "default")} | scaling | theta)
    name = next((k for k, v in fields.items() if k.endswith("layer_config") and v), None)
    layer = fields[name] if name else fields
    if changes.get("sliding_window") and "layer_types" not in changes:
        changes["layer_types"] = ["sliding_attention"] * layer.get("num_hidden_layers", 1)
    if name is None:
        return fields | changes
    inner = {key: value for key, value in changes.items() if key in (*layer, *_OF_A_LAYER)}
    return fields | {k: v for k, v in changes.items() if k not in inner} | {name: layer | inner}
