"""Run this checkout's eagle.evaluation.inference_pld, not an installed copy."""

import runpy
import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    runpy.run_module("eagle.evaluation.inference_pld", run_name="__main__")
