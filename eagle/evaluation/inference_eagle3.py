"""`eagle eval`, with the defaults of Spec-Bench's inference_eagle3."""

from eagle.cli.eval import script_main

__all__ = ["main"]

main = script_main("inference_eagle3")

if __name__ == "__main__":
    raise SystemExit(main())
