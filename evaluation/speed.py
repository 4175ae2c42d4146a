"""Run this checkout's eagle.evaluation.speed, not an installed copy. It can also be imported."""

import runpy
import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    runpy.run_module("eagle.evaluation.speed", run_name="__main__")
else:
    from eagle.evaluation.speed import get_single_speedup, speed  # noqa: F401
