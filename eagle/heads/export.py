"""Write a head for another engine (docs/interchange.md)."""

from collections.abc import Sequence
from pathlib import Path

from eagle.errors import require
from eagle.heads.base import OWN_KEY
from eagle.heads.storage import StoredHead, write_head
from eagle.nn.architecture import Architecture, read_config
from eagle.nn.checkpoint import locate


def export(
    name: str, engine: str, folder: Path, target: Architecture | None, taps: Sequence[int] = ()
) -> None:
    own = read_config(locate(name) / "config.json").get(OWN_KEY)
    require(
        not (isinstance(own, dict) and own.get("head")),
        f"{name} holds a plug-in head, whose code {engine} does not have",
    )
    head = StoredHead(name, target, taps)
    require(
        not folder.exists() or (folder.is_dir() and not any(folder.iterdir())),
        f"{folder} exists and is not an empty folder; choose another --output-dir",
    )
    write_head(folder, head.kind, head.kind.cls.export(head.files(), engine, target))
