"""Find the adapter that reads a head's folder, or that writes a head for an engine."""

from collections.abc import Callable
from dataclasses import replace

from eagle.errors import EagleError
from eagle.heads.files import HeadFiles
from eagle.heads.layouts import (
    deepspec,
    domino,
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

# A reader returns None for a folder that is not in its layout. The readers are tried in this order.
# Several layouts extend the layout of the original EAGLE repository (`upstream`) or of DFlash's
# authors (`z_lab`). An extension must come before its base, whose reader would also accept the
# folder.
_READERS: list[Callable[[Folder], Layout | None]] = [
    speculators.read,
    deepspec.read,
    domino.read,
    specforge.read,
    z_lab.read,
    mlp.read,
    medusa.read,
    upstream.read,
]

_DFLASH_WRITERS: dict[str, Callable[[Export], HeadFiles]] = {
    "dflash": z_lab.write,
    "llama.cpp": z_lab.write,
    "sglang": z_lab.write,
    "speculators": speculators.write,
    "vllm": speculators.write,
}

# Each kind of head has a writer for each engine that can run it. --to names the engine.
_WRITERS: dict[str, dict[str, Callable[[Export], HeadFiles]]] = {
    "eagle1": dict.fromkeys(["eagle", "sglang", "vllm"], eagle_engines.write_eagle1),
    "eagle3": dict.fromkeys(["eagle", "sglang", "vllm", "llama.cpp"], eagle_engines.write_eagle3),
    "peagle": dict.fromkeys(["speculators", "vllm"], speculators.write_peagle),
    "dflash": _DFLASH_WRITERS,
    "dflash2": _DFLASH_WRITERS,
    "dspark": dict.fromkeys(["speculators", "vllm", "llama.cpp"], speculators.write),
    "domino": dict.fromkeys(["specforge", "sglang"], domino.write),
    "medusa": {"vllm": medusa.write},
    "mlp": {"vllm": mlp.write},
    "mtp": {"target": mtp.write},
}


def read_layout(folder: Folder) -> Layout | None:
    """Return how to load `folder` as one of our heads, or None if no adapter knows its layout."""
    # An MTP head runs transformers' own layer, which reads the keys about RoPE by itself.
    mtp_layout = mtp.read(folder)
    if mtp_layout is not None:
        return mtp_layout

    # A head that this project trained never has an interleaved RoPE, even if its config inherited a
    # key that says so.
    if folder.is_ours:
        return _read_with_first_adapter(folder)

    is_interleaved = rotary.is_interleaved(folder.fields)
    folder = replace(folder, fields=rotary.without_pairing_keys(folder.fields))
    layout = _read_with_first_adapter(folder)
    if layout is not None and is_interleaved:
        return rotary.with_channels_reordered(layout, folder)
    return layout


def _read_with_first_adapter(folder: Folder) -> Layout | None:
    for read in _READERS:
        layout = read(folder)
        if layout is not None:
            return layout
    return None


def write_layout(head: Export) -> HeadFiles:
    """Convert a head for another engine, or refuse one that the engine would run wrongly."""
    writers = _WRITERS[head.kind]
    if head.engine in writers:
        write = writers[head.engine]
        return write(head)

    # `--to target` names no engine. It writes the head into a copy of the target's checkpoint, and
    # only a multi-token prediction (MTP) head has that writer.
    if "target" in writers:
        raise EagleError("engines read an MTP head from its target's own files; use --to target")
    engines = " or ".join(writers)
    advice = f"use --to {engines}" if len(writers) > 1 else f"only {engines} does"
    raise EagleError(f"{head.engine} runs no head of the kind {head.kind}; {advice}")
