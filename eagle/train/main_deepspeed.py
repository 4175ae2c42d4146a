"""Run `eagle train --deepspeed` from DeepSpeed's launcher, under upstream EAGLE's script name."""

import sys
from collections.abc import Sequence

from eagle.cli.main import main as _main

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run `eagle train --deepspeed`, and return its exit status.

    `argv` holds the flags of `eagle train`. By default they are this process's own arguments.
    """
    if argv is None:
        argv = sys.argv[1:]
    return _main(["train", "--deepspeed", *argv])


if __name__ == "__main__":
    raise SystemExit(main())
