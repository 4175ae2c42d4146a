"""Measure n-alpha, the acceptance rate at each depth of a draft.

By default, a draft is a chain of five tokens. This script takes the options of `eagle eval`.
"""

from eagle.cli.eval import script_main

__all__ = ["main"]

main = script_main("gen_ea_alpha")

if __name__ == "__main__":
    raise SystemExit(main())
