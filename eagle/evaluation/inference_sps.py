"""Run `eagle eval --drafter model` with Spec-Bench's defaults for speculative sampling."""

from eagle.cli.eval import script_main

__all__ = ["main"]

main = script_main("inference_sps")

if __name__ == "__main__":
    raise SystemExit(main())
