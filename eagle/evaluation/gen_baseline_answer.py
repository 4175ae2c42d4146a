"""Answer with plain decoding. Takes the options of `eagle eval`."""

import sys
from collections.abc import Sequence

from eagle.cli._eval import run_preset

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    return run_preset("gen_baseline_answer", sys.argv[1:] if argv is None else argv)


if __name__ == "__main__":
    raise SystemExit(main())
