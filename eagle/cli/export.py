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
    # The engine to write for. eagle means upstream EAGLE, and dflash z-lab's library. target writes
    # a copy of --base-model-path that holds this MTP head.
    to: Literal["eagle", "dflash", "llama.cpp", "sglang", "speculators", "target", "vllm"]
    output_dir: Annotated[Path, arg(aliases=["-o"])]
    """The folder to write. It must be new or empty."""
    base_model_path: str | None = None
    """The target model. It checks the head's sizes, and settles a config that is unclear."""
    taps: tuple[int, ...] = ()
    """The target's layers whose inputs an EAGLE-3 head reads. This overrides the head's config."""


def command(arguments: Sequence[str], program: str) -> None:
    options = parse(ExportOptions, arguments, program)
    from eagle.drafters.head import open_head
    from eagle.heads.base import EMBEDDINGS, HeadFiles
    from eagle.heads.export import export
    from eagle.heads.mtp.export import write_into_target
    from eagle.heads.storage import StoredHead, head_path, plugin_of
    from eagle.models.loaded import Models

    require(
        not plugin_of(path := head_path(options.head)),
        f"{options.head} holds a plug-in head, whose code {options.to} does not have",
    )
    is_copy = options.to == "target"
    require(options.base_model_path or not is_copy, "--to target needs --base-model-path")
    if options.base_model_path:
        models = Models(TargetOptions(options.base_model_path))
        tensors = {EMBEDDINGS: models.embeddings, "lm_head.weight": models.lm_head}
        head = open_head(models, path, options.taps)
        target, folder = models.target, options.output_dir

        def into_target(files: HeadFiles) -> None:
            is_whole = target.folder == target.weights_folder
            require(is_whole, f"{target.name} is an adapter; merge it into its base first")
            write_into_target(
                files, target.folder, folder, target.stored_dtype, [*tensors.values()]
            )

        export(head, options.to, folder, target.shape, tensors, into_target if is_copy else None)
    else:
        export(StoredHead(path, None, options.taps), options.to, options.output_dir, None, {})
    print(f"wrote {options.output_dir}")
