"""Read SpecForge's heads. Its EAGLE-3 extends upstream's layout, and its DSpark z-lab's."""

from dataclasses import replace
from itertools import product

from eagle.heads.base import Fields
from eagle.heads.eagle.config import nested_fields
from eagle.heads.eagle.eagle3 import TAPS_KEY, USES_TAPS
from eagle.heads.layouts import upstream, z_lab
from eagle.heads.layouts.base import EXPORT_KEY, Folder, Layout, layer_inputs


def read(folder: Folder) -> Layout | None:
    if "DSparkDraftModel" in folder.architectures:
        return _dspark(folder)
    # Our own files and vLLM's list their taps at the top, and leave nothing open.
    is_plain = folder.is_ours or folder.fields.get(TAPS_KEY)
    if is_plain or not upstream.is_causal_lm(folder) or not _has_eagle3_layer(folder):
        return None
    return _eagle3(folder)


def _has_eagle3_layer(folder: Folder) -> bool:
    return any(".hidden_norm." in name for name in folder.checkpoint.shapes)


def _eagle3(folder: Folder) -> Layout:
    fields, nested = upstream.eagle3_fields(folder), nested_fields(folder.fields)
    of_taps: list[Fields] = [{}]
    if nested.get(USES_TAPS, True) and (outputs := nested.get(TAPS_KEY)) is not None:
        fields = fields | {TAPS_KEY: layer_inputs(outputs, folder.name)}
        # Published heads use both counts under this key. Upstream's first tap is the output of
        # layer 1, so only that start settles it.
        if outputs[0] != 1 and not folder.taps:
            of_taps.append({TAPS_KEY: outputs})
    # Before September 2026, SpecForge wrote norm_output for the usual norm before the output layer.
    of_norm: list[Fields] = [{}, {"norm_output": False}] if fields.get("norm_output") else [{}]
    readings = [taps | norm for taps, norm in product(of_taps, of_norm)][1:]
    return replace(
        upstream.eagle3(folder, fields), readings=[] if EXPORT_KEY in fields else readings
    )


def _dspark(folder: Folder) -> Layout:
    """SpecForge trains each slot on the token after it. Its defaults leave both small heads out."""
    nested = z_lab.nested_config(folder)
    defaults = {
        "sample_from_anchor": True,
        "markov_rank": 0,
        "enable_confidence_head": bool(nested.get("confidence_head_alpha")),
        "confidence_head_with_markov": False,
    }
    fields = defaults | folder.fields
    return z_lab.read_as("dspark", replace(folder, fields=fields))
