"""Detect a damaged checkpoint file before it is loaded."""

import zipfile
from pathlib import Path

from eagle.errors import require


def require_undamaged(path: Path) -> None:
    """Verify the checksums of a file that `torch.save` wrote. `torch.load` does not do that.

    Such a file is a zip archive, with a checksum for each tensor.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            is_undamaged = archive.testzip() is None
    except (zipfile.BadZipFile, NotImplementedError, ValueError, EOFError):
        is_undamaged = False
    require(
        is_undamaged,
        f"{path} is damaged, so the run cannot resume; to go on from its best head, give "
        "--init-from OUTPUT_DIR/training/best and another --output-dir",
    )
