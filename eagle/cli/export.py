"""The `eagle export` command."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from tyro.conf import Positional, arg

from eagle.cli.running import parse


@dataclass(frozen=True)
class ExportOptions:
    """Convert a head for another engine. A head that the engine would run wrongly is refused.

    Example:
      eagle export runs/head --to vllm --output-dir runs/head-vllm
    """

    head: Positional[str]
    """The head's folder or Hub id. It may come from upstream EAGLE, SpecForge or speculators."""
    to: Literal["eagle", "dflash", "llama.cpp", "sglang", "speculators", "vllm"]
    """The engine to write for. eagle means upstream EAGLE, and dflash z-lab's library."""
    output_dir: Annotated[Path, arg(aliases=["-o"])]
    """The folder to write. It must be new or empty."""
    base_model_path: str | None = None
    """The target model. It is used to check the head's sizes and taps."""
    taps: tuple[int, ...] = ()
    """The target's layers whose inputs an EAGLE-3 head reads. This overrides the head's config."""


def command(arguments: Sequence[str], program: str) -> None:
    options = parse(ExportOptions, arguments, program)
    from eagle.heads.export import export
    from eagle.targets.target import Target

    target = Target(options.base_model_path).shape if options.base_model_path else None
    export(options.head, options.to, options.output_dir, target, options.taps)
    print(f"wrote {options.output_dir}")
