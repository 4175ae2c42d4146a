"""Run `eagle eval` with the defaults of Spec-Bench's script `inference_pld.py`."""

from eagle.cli.eval import script_main

__all__ = ["main"]

main = script_main("inference_pld")

if __name__ == "__main__":
    raise SystemExit(main())
