"""Answer questions with an EAGLE head, with upstream EAGLE's defaults for Qwen3."""

from eagle.cli.eval import script_main

__all__ = ["main"]

main = script_main("gen_ea_answer_qwen3")

if __name__ == "__main__":
    raise SystemExit(main())
