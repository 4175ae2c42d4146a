"""Read SpecForge's heads. Its EAGLE-3 extends upstream's layout, and its DSpark extends z-lab's.

A head's *taps* are the target's layers whose hidden states it reads. Some of SpecForge's configs
are ambiguous, and each possible meaning of such a config is called a *reading*.
"""

from dataclasses import replace
from itertools import product

from eagle.heads.eagle.config import nested_fields
from eagle.heads.eagle.eagle3 import TAPS_KEY, USES_TAPS_KEY
from eagle.heads.files import Fields
from eagle.heads.layouts import upstream, z_lab
from eagle.heads.layouts.base import EXPORT_KEY, Folder, Layout, taps_from_outputs
from eagle.heads.validation import ConfigKeys, LayerNumbers

# Upstream's first default tap is the input of layer 2. Numbered by output, that is layer 1.
_FIRST_DEFAULT_OUTPUT = 1


class _NestedKeys(ConfigKeys):
    """The keys of an EAGLE-3 head's `eagle_config`."""

    eagle_aux_hidden_state_layer_ids: LayerNumbers | None = None
    """The target's layers whose outputs the head reads.

    In some published heads, these are instead the layers whose inputs the head reads.
    """


def read(folder: Folder) -> Layout | None:
    """Return the layout of a DSpark or EAGLE-3 head in SpecForge's style, or else None."""
    if "DSparkDraftModel" in folder.architectures:
        return _read_dspark(folder)

    # A config is unambiguous if we wrote it, or if it lists its taps at the top level, as vLLM's
    # do. Such a folder is left to `upstream.read`.
    if folder.is_ours or folder.fields.get(TAPS_KEY):
        return None
    has_eagle3_layer = any(".hidden_norm." in name for name in folder.checkpoint.shapes)
    if has_eagle3_layer and upstream.has_eagle_architecture(folder):
        return _read_eagle3(folder)
    return None


def _read_eagle3(folder: Folder) -> Layout:
    """Read the config as today's SpecForge means it, and list its other possible meanings."""
    fields = upstream.eagle3_fields(folder)

    # A reading is written as the changes that it makes to the config. The first entry of each list
    # changes nothing, and is the default.
    tap_readings: list[Fields] = [{}]
    norm_readings: list[Fields] = [{}]

    listed_taps = _nested_taps(folder)
    if listed_taps is not None:
        fields = fields | {TAPS_KEY: taps_from_outputs(listed_taps)}
        # In published heads, these numbers mean either the layers' outputs or their inputs. A list
        # that begins with `_FIRST_DEFAULT_OUTPUT` surely means outputs. For any other list, inputs
        # are tried too, unless the user has set the taps with --taps (`folder.taps`).
        if listed_taps[0] != _FIRST_DEFAULT_OUTPUT and not folder.taps:
            tap_readings.append({TAPS_KEY: listed_taps})

    # Today norm_output means that the next level reads the normalized state. SpecForge's configs
    # from before September 2026 set it to mean only the usual norm before the output layer. In our
    # terms that is norm_output = False, so False is tried too.
    if fields.get("norm_output"):
        norm_readings.append({"norm_output": False})

    layout = upstream.eagle3_layout(folder, fields)
    if EXPORT_KEY in fields:  # We exported this head, so the default reading is the right one.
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

    DSpark drafts from a block of mask tokens, and SpecForge trains each place in that block to
    guess the next place's token (`sample_from_anchor`). DSpark also has two optional modules. The
    one that corrects the logits for the previous token (`markov_rank`) is off by default. The one
    that predicts acceptance (`enable_confidence_head`) exists only if its loss has a weight.
    """
    confidence_weight = z_lab.nested_config(folder).get("confidence_head_alpha")
    defaults = {
        "sample_from_anchor": True,
        "markov_rank": 0,
        "enable_confidence_head": bool(confidence_weight),
        "confidence_head_with_markov": False,
    }
    return z_lab.read_as("dspark", replace(folder, fields=defaults | folder.fields))
