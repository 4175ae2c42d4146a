"""Every table of figures is filled, and the README repeats only figures that those tables hold."""

import re

import pytest

from tests.support import ROOT

PERFORMANCE = (ROOT / "docs/reference/performance.md").read_text()
README = (ROOT / "README.md").read_text()
BLOCKS = dict(re.findall(r"<!-- (?!not run:)([^>]+) -->\n(.*?)<!-- end -->", PERFORMANCE, re.S))
# Each row of the README's table, and the arguments of benchmarks/peers.py that measure it.
README_ROWS = {
    "SmolLM2-135M, 16 bits": "135M none",
    "SmolLM2-1.7B, int8": "1.7B int8",
    "SmolLM2-1.7B, int4": "1.7B int4",
}
PEERS = ("llama.cpp", "ik_llama.cpp", "OpenVINO GenAI")


def is_measured(command, block):
    results, _, machine = block.partition(f"`{command}`, on ")
    has_figures = re.search(r"\d\.\d", results) is not None
    return has_figures and "cores of" in machine


def table_rows(text):
    rows = [line.strip("|").split("|") for line in text.splitlines() if line.startswith("| ")]
    return {name.strip(): [cell.strip() for cell in cells] for name, *cells in rows}


def peers_table(arguments):
    (block,) = [block for command, block in BLOCKS.items() if f"peers.py {arguments} " in command]
    _heading, *rows = table_rows(block).items()
    return dict(rows)


def expected_readme_row(arguments):
    """Our speed, our lead over our own plain decoding, and our lead over each peer's best row."""
    table = peers_table(arguments)
    compared = [table["ours, plain"]]
    for peer in PEERS:
        rows = [table[f"{peer}, plain"], table[f"{peer}, speculating"]]
        compared.append(max(rows, key=lambda cells: float(cells[0])))
    leads = [cells[1].split()[0] + "x" for cells in compared]
    return [table["ours, speculating"][0], *leads]


@pytest.mark.parametrize("command", BLOCKS)
def test_no_table_is_empty(command):
    assert is_measured(command, BLOCKS[command])


@pytest.mark.parametrize(
    "block",
    [
        "",
        "Not measured yet: `run.py 1.7B`.\n",
        "| | Tokens/s |\n|---|---|\n\n`run.py 1.7B`, on 2 cores of a CPU 2.0.\n",
    ],
)
def test_an_empty_table_is_noticed(block):
    assert not is_measured("run.py 1.7B", block)


def test_the_readmes_table_repeats_the_manuals_figures():
    section = README.split("## Figures\n")[1].split("\n## ")[0]
    _heading, *rows = table_rows(section).items()
    assert dict(rows) == {name: expected_readme_row(run) for name, run in README_ROWS.items()}


def test_every_figure_in_the_readmes_prose_is_in_a_table():
    head_card = (ROOT / "eagle/heads/bundled/smollm2-135m-instruct/README.md").read_text()
    card_tables = [line for line in head_card.splitlines() if line.startswith("|")]
    measured = set(re.findall(r"\d+\.\d+", "\n".join([*BLOCKS.values(), *card_tables])))
    # A measured figure is a decimal that is followed by "x" or by "tokens".
    figures = set(re.findall(r"(\d+\.\d+)(?:x|\s+tokens)", README))
    assert figures
    assert figures <= measured


def test_the_readmes_plot_shows_the_tables():
    plot = (ROOT / "docs/images/speed.svg").read_text()
    plotted = re.findall(r">(\d+\.\d)</text>", plot)
    tables = [peers_table(arguments) for arguments in README_ROWS.values()]
    speeds = [cells[0] for table in tables for cells in table.values()]
    assert sorted(plotted) == sorted(speeds), "Run benchmarks/speed_plot.py."
