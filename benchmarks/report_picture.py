"""Make docs/images/report.png: run three trees on the demo questions, and photograph parts of the
report.

The picture shows speeds, so run this on an idle machine. It needs Chromium on the PATH.
"""

import shutil
import tempfile
from pathlib import Path
from typing import Any

from playwright.sync_api import sync_playwright

import eagle
from eagle.evaluation.report.page import write_report

PICTURE = Path(__file__).parents[1] / "docs/images/report.png"
WIDTH = 1240
TREES: dict[str, dict[str, Any]] = {
    "default-tree": {},
    "chain": {"tree": "chain", "levels": 4},
    "upstream-tree": {"tree": "dynamic"},
}
# The picture keeps the leaderboard, the first six plots and the first answer of the first run.
LEFT_OUT = """
header, .differences, #plots img:nth-child(n + 7), #run-2, #run-3,
#run-1 > :not(details[open]) { display: none; }
body { padding-bottom: 1rem; }
"""


def main() -> None:
    model = eagle.load(max_new_tokens=64)
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder) / f"{name}.jsonl" for name in TREES]
        for file, tree in zip(files, TREES.values(), strict=True):
            model.evaluate(answer_file=file, paired=True, trace_trees=True, **tree)
        report = Path(folder) / "report.html"
        write_report(files, [None] * len(files), {}, report, max_answers=1)
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            page = browser.new_page(viewport={"width": WIDTH, "height": 600})
            page.goto(report.as_uri())
            page.add_style_tag(content=LEFT_OUT)
            page.screenshot(path=PICTURE, full_page=True)


if __name__ == "__main__":
    main()
