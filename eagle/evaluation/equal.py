"""Compare two answer files, with the flags of Spec-Bench's `equal` script."""

from eagle.cli.equal import spec_bench_command
from eagle.cli.running import as_main

__all__ = ["main"]

main = as_main(spec_bench_command, "equal")

if __name__ == "__main__":
    raise SystemExit(main())
