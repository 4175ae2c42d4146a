"""The `eagle push` command."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tyro.conf import FlagCreatePairsOff, Positional

from eagle.cli.printing import print_paragraph
from eagle.cli.running import parse


@dataclass(frozen=True)
class PushOptions:
    """Upload a head and its model card to the Hub. Checkpoints, features and data never go.

    Example:
      eagle push runs/head my-name/my-head
    """

    head: Positional[Path]
    """The head's folder."""
    repo: Positional[str]
    """The repository, which is created if it does not exist."""
    public: FlagCreatePairsOff[bool] = False
    """Let anyone read it. Without this, a new repository is private, and a public one refused."""
    replace: FlagCreatePairsOff[bool] = False
    """Replace the files of a head that the repository already holds."""


def command(arguments: Sequence[str], program: str) -> None:
    options = parse(PushOptions, arguments, program)
    from eagle.heads.push import push

    address = push(options.head, options.repo, public=options.public, replace=options.replace)
    print_paragraph(f"uploaded {address}")
