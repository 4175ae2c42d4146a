"""Run this checkout's `eagle train`, not an installed copy."""

import runpy
import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    sys.argv.insert(1, "train")
    runpy.run_module("eagle", run_name="__main__")
