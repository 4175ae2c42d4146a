"""Read and write Domino heads, as SpecForge trains them and SGLang serves them.

The layout is z-lab's, with `projector_type: domino` and the sizes of the correction in
`dflash_config`. Its `shift_label` is our `sample_from_anchor`: the root's slot drafts the first
level.
"""

from dataclasses import replace

from eagle.errors import require, some_of
from eagle.heads.block.config import NEUTRAL_SCALES
from eagle.heads.block.domino import DominoConfig
from eagle.heads.files import HeadFiles
from eagle.heads.layouts import z_lab
from eagle.heads.layouts.base import Export, Folder, Layout, present_traits

# SGLang has no class of its own for Domino. Its DFlash class reads `projector_type`.
_ARCHITECTURES = {"specforge": "DominoDraftModel", "sglang": "DFlashDraftModel"}


def read(folder: Folder) -> Layout | None:
    """Return the layout of a Domino head, or None for any other folder."""
    if not any(name.endswith("prefix_gru.weight_ih_l0") for name in folder.checkpoint.shapes):
        return None

    nested = dict(z_lab.nested_config(folder))
    if nested.get("conditional_head") == "gru":  # This is SGLang's name for the usual correction.
        del nested["conditional_head"]
    # SGLang also looks for each of Domino's keys at the top level of the config.
    nested["sample_from_anchor"] = nested.pop(
        "shift_label", folder.fields.get("shift_label", False)
    )
    fields = {"pure_draft_prefix_len": 0} | folder.fields | {"dflash_config": nested}
    return z_lab.read_as("domino", replace(folder, fields=fields))


def write(head: Export) -> HeadFiles:
    """Convert a Domino head for SpecForge or SGLang, or refuse it."""
    config: DominoConfig = head.files.config
    fields = z_lab.exported_fields(head, _ARCHITECTURES[head.engine])
    nested = fields["dflash_config"]

    traits = {key: key in nested for key in NEUTRAL_SCALES}
    traits["a draft vocabulary"] = head.files.vocabulary is not None
    traits["is_causal"] = "is_causal" in fields
    if head.engine == "sglang":
        traits["a pure_draft_prefix_len other than 1"] = config.pure_draft_prefix_len != 1
    unsupported = present_traits(traits)
    require(
        not unsupported, f"--to {head.engine} cannot run a Domino head with {some_of(unsupported)}"
    )

    nested["projector_type"] = "domino"
    nested["shift_label"] = config.sample_from_anchor
    return head.files._replace(fields=fields)
