"""Answer questions by plain decoding, with Spec-Bench's defaults."""

from eagle.cli.eval import script_main

__all__ = ["main"]

main = script_main("inference_baseline")

if __name__ == "__main__":
    raise SystemExit(main())
