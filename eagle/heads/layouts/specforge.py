"""Read SpecForge's heads. Its EAGLE-3 extends upstream's layout, and its DSpark extends z-lab's."""

from dataclasses import replace
from itertools import product

from eagle.heads.eagle.config import nested_fields
from eagle.heads.eagle.eagle3 import TAPS_KEY, USES_TAPS_KEY
from eagle.heads.files import Fields
from eagle.heads.layouts import upstream, z_lab
from eagle.heads.layouts.base import EXPORT_KEY, Folder, Layout, taps_from_outputs
from eagle.heads.validation import ConfigKeys, LayerNumbers

# Upstream's first tap is the input of layer 2, which is the output of this layer.
_FIRST_DEFAULT_OUTPUT = 1


class _NestedKeys(ConfigKeys):
    """The keys of an EAGLE-3 head's `eagle_config`."""

    eagle_aux_hidden_state_layer_ids: LayerNumbers | None = None
    """The target's layers whose outputs the head reads. Some published heads list inputs."""


def read(folder: Folder) -> Layout | None:
    """Return the layout of a DSpark or EAGLE-3 head in SpecForge's style, or else None."""
    if "DSparkDraftModel" in folder.architectures:
        return _read_dspark(folder)

    # Our own files, and those that list their taps at the top as vLLM's do, have only one meaning.
    # The reader of upstream's layout takes them.
    if folder.is_ours or folder.fields.get(TAPS_KEY):
        return None
    has_eagle3_layer = any(".hidden_norm." in name for name in folder.checkpoint.shapes)
    if has_eagle3_layer and upstream.has_eagle_architecture(folder):
        return _read_eagle3(folder)
    return None


def _read_eagle3(folder: Folder) -> Layout:
    """Read the config as SpecForge means it, and list the other meanings that it may have."""
    fields = upstream.eagle3_fields(folder)

    # Each of these lists holds changes to the config. The first is no change, which is the usual.
    tap_readings: list[Fields] = [{}]
    norm_readings: list[Fields] = [{}]

    listed_taps = _nested_taps(folder)
    if listed_taps is not None:
        fields = fields | {TAPS_KEY: taps_from_outputs(listed_taps)}
        # Published heads list either outputs or inputs under this key. Only a list that begins at
        # upstream's first output is sure to hold outputs.
        if listed_taps[0] != _FIRST_DEFAULT_OUTPUT and not folder.taps:
            tap_readings.append({TAPS_KEY: listed_taps})

    # Before September 2026, SpecForge wrote norm_output for the usual norm before the output layer.
    if fields.get("norm_output"):
        norm_readings.append({"norm_output": False})

    layout = upstream.eagle3_layout(folder, fields)
    if EXPORT_KEY in fields:
        return layout
    readings = [taps | norm for taps, norm in product(tap_readings, norm_readings)]
    return replace(layout, readings=readings[1:])


def _nested_taps(folder: Folder) -> list[int] | None:
    """Return the taps as `eagle_config` lists them, or None if it lists none or uses none."""
    nested = nested_fields(folder.fields)
    if not nested.get(USES_TAPS_KEY, True):
        return None
    return _NestedKeys.read(nested, folder.config_name).eagle_aux_hidden_state_layer_ids


def _read_dspark(folder: Folder) -> Layout:
    """Read a DSpark head as z-lab's layout, with SpecForge's defaults for the keys that it lacks.

    SpecForge trains each slot on the token after it. By default it has no Markov head, and a
    confidence head only if that head's loss has a weight.
    """
    confidence_weight = z_lab.nested_config(folder).get("confidence_head_alpha")
    defaults = {
        "sample_from_anchor": True,
        "markov_rank": 0,
        "enable_confidence_head": bool(confidence_weight),
        "confidence_head_with_markov": False,
    }
    return z_lab.read_as("dspark", replace(folder, fields=defaults | folder.fields))
