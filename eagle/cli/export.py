"""The `eagle export` command."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from tyro.conf import Positional, arg

from eagle.cli.running import parse
from eagle.errors import require
from eagle.options import TargetOptions


@dataclass(frozen=True)
class ExportOptions:
    """Convert a head for another engine. A head that the engine would run wrongly is refused.

    Example:
      eagle export runs/head --to vllm --output-dir runs/head-vllm
    """

    head: Positional[str]
    """The head's folder or Hub id, or bundled. It may be in any layout that loads here."""
    to: Literal["eagle", "dflash", "llama.cpp", "sglang", "speculators", "vllm"]
    """The engine to write for. eagle means upstream EAGLE, and dflash z-lab's library."""
    output_dir: Annotated[Path, arg(aliases=["-o"])]
    """The folder to write. It must be new or empty."""
    base_model_path: str | None = None
    """The target model. It checks the head's sizes, and settles a config that is unclear."""
    taps: tuple[int, ...] = ()
    """The target's layers whose inputs an EAGLE-3 head reads. This overrides the head's config."""


def command(arguments: Sequence[str], program: str) -> None:
    options = parse(ExportOptions, arguments, program)
    from eagle.drafters.head import open_head
    from eagle.heads.base import EMBEDDINGS
    from eagle.heads.export import export
    from eagle.heads.storage import StoredHead, head_path, plugin_of
    from eagle.targets.models import Models

    require(
        not plugin_of(path := head_path(options.head)),
        f"{options.head} holds a plug-in head, whose code {options.to} does not have",
    )
    if options.base_model_path:
        models = Models(TargetOptions(options.base_model_path))
        tensors = {EMBEDDINGS: models.embeddings, "lm_head.weight": models.lm_head}
        head = open_head(models, path, options.taps)
        export(head, options.to, options.output_dir, models.target.shape, tensors)
    else:
        export(StoredHead(path, None, options.taps), options.to, options.output_dir, None, {})
    print(f"wrote {options.output_dir}")
