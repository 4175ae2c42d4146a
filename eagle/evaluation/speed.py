"""Spec-Bench's speed figures for each task, as a script and as its two functions."""

from eagle.cli.running import as_main
from eagle.cli.speed import command, get_single_speedup, speed

__all__ = ["get_single_speedup", "main", "speed"]

main = as_main(command, "speed")

if __name__ == "__main__":
    raise SystemExit(main())
