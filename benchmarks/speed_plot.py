"""Make docs/images/speed.svg, the README's plot, from the peers' tables in the manual.

This script measures nothing. Run it after figures.py has rewritten those tables.
"""

import re
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs/reference/performance.md"
PICTURE = ROOT / "docs/images/speed.svg"
PANELS = {
    "SmolLM2-135M, 16 bits": "135M none",
    "SmolLM2-1.7B, int8": "1.7B int8",
    "SmolLM2-1.7B, int4": "1.7B int4",
}
"""Each panel's title, and the arguments of peers.py that measured its table."""
COLOURS = {"plain": "#b8bec6", "speculating": "#1f6fb2"}
BAR_HEIGHT = 0.4
_ROW = re.compile(r"^\| (?P<engine>[^|]+), (?P<mode>\w+) \| (?P<speed>[\d.]+) \|", re.MULTILINE)


def read_speeds(arguments: str) -> dict[str, dict[str, float]]:
    """Return one table's tokens per second, by the way of decoding and then by the engine."""
    after_opening = PAGE.read_text().split(f"<!-- benchmarks/peers.py {arguments} ")[1]
    table = after_opening.split("<!-- end -->")[0]
    speeds: dict[str, dict[str, float]] = {mode: {} for mode in COLOURS}
    for row in _ROW.finditer(table):
        engine = "eagle-tree" if row["engine"] == "ours" else row["engine"]
        speeds[row["mode"]][engine] = float(row["speed"])
    return speeds


def draw_panel(axes: Axes, title: str, speeds: dict[str, dict[str, float]]) -> None:
    engines = list(speeds["plain"])
    for index, (mode, colour) in enumerate(COLOURS.items()):
        offset = (index - 0.5) * BAR_HEIGHT
        positions = [row + offset for row in range(len(engines))]
        lengths = [speeds[mode][engine] for engine in engines]
        bars = axes.barh(positions, lengths, BAR_HEIGHT, color=colour, label=mode)
        axes.bar_label(bars, fmt="%.1f", padding=2, fontsize="small")

    axes.set_yticks(range(len(engines)), engines)
    axes.set(title=title, xlabel="Tokens/s")
    axes.margins(x=0.18)
    axes.spines[["top", "right"]].set_visible(False)


def main() -> None:
    # The text stays text, and the same tables always give the same file.
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "speed"})
    figure = Figure(figsize=(9, 2.9), layout="constrained")
    panels = figure.subplots(1, len(PANELS), sharey=True)
    for axes, (title, arguments) in zip(panels, PANELS.items(), strict=True):
        draw_panel(axes, title, read_speeds(arguments))

    panels[0].invert_yaxis()
    bars, modes = panels[0].get_legend_handles_labels()
    figure.legend(bars, modes, loc="outside lower center", ncols=len(modes), frameon=False)
    figure.savefig(PICTURE, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
