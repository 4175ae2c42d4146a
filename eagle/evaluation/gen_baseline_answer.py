"""Answer a question set with plain decoding. This script takes the options of `eagle eval`."""

from eagle.cli.eval import script_main

__all__ = ["main"]

main = script_main("gen_baseline_answer")

if __name__ == "__main__":
    raise SystemExit(main())
