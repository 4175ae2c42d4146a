"""Apply --head-config to a head's config.json, whether a key is at the top level or nested."""

from eagle.heads.eagle.config import rope_fields
from eagle.heads.files import Fields

_ROPE_KEYS = ("rope_theta", "rope_scaling", "rope_parameters")
# A change to one of these keys always goes into the nested config of the head's layers, even if
# that config does not have the key yet.
_LAYER_KEYS = (*_ROPE_KEYS, "layer_types", "sliding_window")


def with_changes(fields: Fields, changes: Fields, rope: Fields | None) -> Fields:
    """Return the config `fields` with `changes` applied. `rope` is the head's present RoPE.

    DFlash, DSpark and MTP heads keep the config of their layers in a nested object. A change to a
    key of that object is made there, not at the top level.
    """
    changes = dict(changes)
    if rope and any(key in changes for key in _ROPE_KEYS):
        changes |= _all_rope_keys(changes, rope)

    layer_key = _nested_layer_key(fields)
    layer = fields if layer_key is None else fields[layer_key]
    # Only layer_types turns a window on, so a bare sliding_window is applied to every layer.
    if changes.get("sliding_window") and "layer_types" not in changes:
        changes["layer_types"] = ["sliding_attention"] * layer.get("num_hidden_layers", 1)
    if layer_key is None:
        return fields | changes

    changed = dict(fields)
    changed_layer = dict(layer)
    for key, value in changes.items():
        if key in layer or key in _LAYER_KEYS:
            changed_layer[key] = value
        else:
            changed[key] = value
    changed[layer_key] = changed_layer
    return changed


def _all_rope_keys(changes: Fields, rope: Fields) -> Fields:
    """Return a value for each of `_ROPE_KEYS`, all describing `rope` with `changes` applied.

    `rope` is transformers' `rope_parameters`: the keys of `rope_scaling`, plus `rope_theta`.
    """
    if isinstance(changes.get("rope_parameters"), dict):
        rope = changes["rope_parameters"]

    scaling = changes.get("rope_scaling", rope)  # By default, `rope` keeps its present scaling.
    if not scaling:
        scaling = {}
    if not isinstance(scaling, dict):
        return {}  # The head's parser will refuse this value.

    # transformers 4 writes `type` for `rope_type`. If `scaling` has both, `rope_type` wins.
    parameters = {"rope_type": scaling.get("type", "default")} | scaling
    parameters["rope_theta"] = changes.get("rope_theta", rope.get("rope_theta"))
    return rope_fields(parameters)


def _nested_layer_key(fields: Fields) -> str | None:
    """Return the key that holds the nested config of the head's layers, if there is one."""
    for key, value in fields.items():
        if key.endswith("layer_config") and value:
            return key
    return None
