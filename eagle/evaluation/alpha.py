"""Print the acceptance rate at each draft level (n-alpha), as upstream EAGLE's script does."""

from eagle.cli.alpha import command
from eagle.cli.running import as_main

__all__ = ["main"]

main = as_main(command, "alpha")

if __name__ == "__main__":
    raise SystemExit(main())
