"""Measure acceptance rates (n-alpha), with upstream EAGLE's defaults for Llama-2-Chat."""

from eagle.cli.eval import script_main

__all__ = ["main"]

main = script_main("gen_ea_alpha_llama2chat")

if __name__ == "__main__":
    raise SystemExit(main())
