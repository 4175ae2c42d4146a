"""Find the adapter that reads a head's folder, or that writes a head for an engine."""

from collections.abc import Callable
from dataclasses import replace

from eagle.errors import require
from eagle.heads.base import OWN_KEY, HeadFiles
from eagle.heads.layouts import (
    deepspec,
    eagle_engines,
    medusa,
    mlp,
    mtp,
    rotary,
    specforge,
    speculators,
    upstream,
    z_lab,
)
from eagle.heads.layouts.base import Export, Folder, Layout

# Each reader returns None for a folder that is not in its layout. The first result counts.
_READERS: list[Callable[[Folder], Layout | None]] = [
    speculators.read,
    deepspec.read,
    specforge.read,
    z_lab.read,
    mlp.read,
    medusa.read,
    upstream.read,
]
_IN_THE_TARGET = "engines read an MTP head from its target's own files; use --to target"
_EAGLE_ENGINES = ("eagle", "sglang", "vllm")
_OF_BLOCKS: dict[str, Callable[[Export], HeadFiles]] = {
    **dict.fromkeys(["dflash", "llama.cpp", "sglang"], z_lab.write),
    **dict.fromkeys(["speculators", "vllm"], speculators.write),
}
# Each kind of head has a writer for each engine that runs it.
_WRITERS: dict[str, dict[str, Callable[[Export], HeadFiles]]] = {
    "eagle1": dict.fromkeys(_EAGLE_ENGINES, eagle_engines.write_eagle1),
    "eagle3": dict.fromkeys([*_EAGLE_ENGINES, "llama.cpp"], eagle_engines.write_eagle3),
    "dflash": _OF_BLOCKS,
    "dflash2": _OF_BLOCKS,
    "dspark": dict.fromkeys(["speculators", "vllm", "llama.cpp"], speculators.write),
    "medusa": {"vllm": medusa.write},
    "mlp": {"vllm": mlp.write},
    "mtp": {"target": lambda head: head.files},
}


def read_layout(folder: Folder) -> Layout | None:
    """Return None if no adapter knows the folder's layout."""
    if layout := mtp.read(folder):  # transformers reads the rotary keys of its layer.
        return layout
    # A head that was trained here has our order of channels, whatever keys it inherited.
    fields, is_interleaved = rotary.without_style(folder.fields)
    folder = folder if OWN_KEY in folder.fields else replace(folder, fields=fields)
    layout = next(filter(None, (read(folder) for read in _READERS)), None)
    if layout and is_interleaved and not folder.is_ours:
        return rotary.in_halves(layout, folder)
    return layout


def write_layout(head: Export) -> HeadFiles:
    """Convert a head for another engine, or refuse what that engine would run wrongly."""
    writers = _WRITERS[head.kind]
    fix = f"use --to {' or '.join(writers)}" if len(writers) > 1 else f"only {min(writers)} does"
    require("target" not in writers or head.engine == "target", _IN_THE_TARGET)
    require(head.engine in writers, f"{head.engine} runs no head of the kind {head.kind}; {fix}")
    return writers[head.engine](head)
