"""Read an MTP head from a folder of its own, or from its target's checkpoint."""

from eagle.heads.layouts.base import Folder, Layout
from eagle.heads.mtp.families import layer_config
from eagle.heads.mtp.head import ARCHITECTURE
from eagle.heads.mtp.tensors import mtp_tensors
from eagle.nn.architecture import text_fields


def read(folder: Folder) -> Layout | None:
    if ARCHITECTURE in folder.architectures:
        folder.refuse_taps()
        return Layout("mtp", folder.fields, {name: name for name in folder.checkpoint.shapes})
    if (tensors := mtp_tensors(folder.fields, folder.checkpoint)) is None:
        return None
    tensors.refuse_other_formats()
    folder.refuse_taps()
    layer = layer_config(text_fields(folder.fields))
    fields = {"architectures": [ARCHITECTURE], "layer_config": layer}
    return Layout("mtp", fields, {name: name for name in tensors.shapes}, checkpoint=tensors)
