"""Measure acceptance rates (n-alpha), with upstream EAGLE's defaults for Vicuna."""

from eagle.cli.eval import script_main

__all__ = ["main"]

main = script_main("gen_ea_alpha_vicuna")

if __name__ == "__main__":
    raise SystemExit(main())
