"""The `eagle push` command."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tyro.conf import FlagCreatePairsOff, Positional

from eagle.cli.parser import Parser
from eagle.cli.printing import print_paragraph
from eagle.cli.running import announce


@dataclass(frozen=True)
class PushOptions:
    """Upload a head and its model card to the Hub.

    Training checkpoints, features and data are never uploaded.

    Example:
      eagle push runs/head my-name/my-head
    """

    head: Positional[Path]
    """The head's folder."""
    repo: Positional[str]
    """The repository on the Hub, which is created if it does not exist."""
    public: FlagCreatePairsOff[bool] = False
    """Let anyone read the repository. Without this flag, a new repository is private, and an
    upload to an existing public one is refused."""
    replace: FlagCreatePairsOff[bool] = False
    """Replace the files of a head that the repository already holds."""


PARSER = Parser(PushOptions)


def command(arguments: Sequence[str], program: str) -> None:
    options = PARSER.parse(arguments, program)
    announce(program, f"uploading {options.head} to {options.repo}")
    from eagle.heads.push import push

    address = push(options.head, options.repo, public=options.public, replace=options.replace)
    print_paragraph(f"uploaded {address}")
