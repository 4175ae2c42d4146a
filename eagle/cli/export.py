"""The `eagle export` command."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from tyro.conf import Positional, arg

from eagle.cli.parser import Parser
from eagle.cli.running import announce
from eagle.errors import require
from eagle.options import TargetOptions


@dataclass(frozen=True)
class ExportOptions:
    """Convert a head for another engine. A head that the engine would run wrongly is refused.

    Example:
      eagle export runs/head --to vllm --output-dir runs/head-vllm
    """

    head: Positional[str]
    """The head's folder or Hub id, or `bundled`. It may be in any layout that this project
    loads."""
    to: Literal[
        "eagle", "dflash", "llama.cpp", "sglang", "specforge", "speculators", "target", "vllm"
    ]
    """The engine to write for. `eagle` means upstream EAGLE, and `dflash` means z-lab's library.
    `target` is for an MTP head, and writes a copy of `--base-model-path` with the head inside."""
    output_dir: Annotated[Path, arg(aliases=["-o"])]
    """The folder to write. It must be new or empty."""
    base_model_path: str | None = None
    """The target model. The head's sizes are checked against it, and it supplies what the head's
    config leaves unclear."""
    taps: tuple[int, ...] = ()
    """The target's layers whose inputs an EAGLE-3 head reads. This overrides the head's config."""


PARSER = Parser(ExportOptions)


def command(arguments: Sequence[str], program: str) -> None:
    options = PARSER.parse(arguments, program)
    announce(program, f"converting {options.head} for {options.to}")
    from eagle.heads.export import export
    from eagle.heads.storage import StoredHead, head_path, plugin_of

    path = head_path(options.head)
    require(
        not plugin_of(path),
        f"{options.head} holds a plug-in head, whose code {options.to} does not have",
    )
    if options.base_model_path:
        _export_with_target(options, path, options.base_model_path)
    else:
        require(options.to != "target", "--to target needs --base-model-path")
        head = StoredHead(path, target=None, taps=options.taps)
        export(head, options.to, options.output_dir, target=None, target_tensors={})
    print(f"wrote {options.output_dir}")


def _export_with_target(options: ExportOptions, path: str, base_model_path: str) -> None:
    """Export the head at `path`, with the target's embeddings and output layer if it needs them."""
    from eagle.drafters.head import open_head
    from eagle.heads.export import export
    from eagle.heads.files import EMBEDDINGS, HeadFiles
    from eagle.heads.mtp.export import write_into_target
    from eagle.models.loaded import Models

    models = Models(TargetOptions(base_model_path))
    target = models.target
    tensor_readers = {EMBEDDINGS: models.embeddings, "lm_head.weight": models.lm_head}
    head = open_head(models, path, options.taps)

    def write_copy_of_target(files: HeadFiles) -> None:
        is_adapter = target.folder != target.weights_folder
        require(not is_adapter, f"{target.name} is an adapter; merge it into its base first")
        # Some model families store copies of the embeddings and output layer in their MTP head.
        write_into_target(
            files,
            target.folder,
            options.output_dir,
            target.stored_dtype,
            copies=list(tensor_readers.values()),
        )

    writer = write_copy_of_target if options.to == "target" else None
    is_local = Path(base_model_path).exists()
    name = str(Path(base_model_path).resolve()) if is_local else base_model_path
    export(head, options.to, options.output_dir, target.shape, tensor_readers, writer, name)
