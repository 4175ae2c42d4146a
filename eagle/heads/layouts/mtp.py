"""Read an MTP head from a separate folder, or from the target's checkpoint."""

from eagle.heads.files import HeadFiles
from eagle.heads.layouts.base import Export, Folder, Layout
from eagle.heads.mtp.families import layer_config
from eagle.heads.mtp.head import ARCHITECTURE
from eagle.heads.mtp.tensors import mtp_tensors
from eagle.nn.architecture import text_fields


def read(folder: Folder) -> Layout | None:
    """Return the layout of the MTP head in `folder`, or None if it holds no such head.

    An MTP head reads only the target's last hidden state. So --taps, which chooses inner layers of
    the target, is refused.
    """
    if ARCHITECTURE in folder.architectures:
        folder.refuse_taps()
        return Layout("mtp", folder.fields, {name: name for name in folder.checkpoint.shapes})

    tensors = mtp_tensors(folder.fields, folder.checkpoint)
    if tensors is None:
        return None
    tensors.refuse_packed_formats()
    folder.refuse_taps()
    layer = layer_config(text_fields(folder.fields))
    fields = {"architectures": [ARCHITECTURE], "layer_config": layer}
    return Layout("mtp", fields, {name: name for name in tensors.shapes}, checkpoint=tensors)


def write(head: Export) -> HeadFiles:
    """Return the head unchanged. `write_into_target` renames its tensors as it writes them."""
    return head.files
