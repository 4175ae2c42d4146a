"""Compute each task's speedup as Spec-Bench's `speed.py` does.

Run this module as a script, or import Spec-Bench's functions `speed` and `get_single_speedup` from
it.
"""

from eagle.cli.running import as_main
from eagle.cli.speed import command, get_single_speedup, speed

__all__ = ["get_single_speedup", "main", "speed"]

main = as_main(command, "speed")

if __name__ == "__main__":
    raise SystemExit(main())
