"""Tables and model text on a terminal. Text is printed as text: no markup, no escape codes."""

from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

from eagle._terminal import printable


def number(value: float | None, digits: int = 2, unit: str = "") -> str:
    return "-" if value is None else f"{value:.{digits}f}{unit}"


def rates(n_alpha: Sequence[float | None] | None) -> str:
    return " ".join(number(rate) for rate in n_alpha) if n_alpha else "-"


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    columns = (Column(name, overflow="fold") for name in header)
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(*(printable(str(cell)) for cell in row))
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 200  # a log has no width to fit
    console.print(table)


def print_stats(summary: dict[str, Any]) -> None:
    print(printable(f"{summary['file']}: {summary['questions']} questions"))
    kinds = {"chain": "n-alpha", "tree": "hit rate per level (tree)", None: "alpha / alpha_num"}
    turns = [(f"turn {n}", figures) for n, figures in enumerate(summary["per_turn"], 1)]
    print_table(
        ["", "tokens", "rounds", "tau", kinds[summary["alpha_kind"]], "tokens/s"],
        [
            [
                *(name, of["new_tokens"], of["rounds"], number(of["tau"]), rates(of["n_alpha"])),
                number(of["tokens_per_second"], 1),
            ]
            for name, of in [*turns, ("all", summary)]
        ],
    )
    if shares := summary["time_shares"]:
        print("time:", ", ".join(f"{phase} {share or 0:.0%}" for phase, share in shares.items()))
    if "speedup" in summary:
        print(
            f"speedup {number(summary['speedup'], unit='x')} over the baseline's "
            f"{number(summary['base_tokens_per_second'], 1)} tokens/s; "
            f"break-even tau {number(summary['break_even_tau'])}; "
            f"same output on {summary['identical_questions']} of {summary['questions']} questions"
        )
    for note in summary["notes"]:
        print("note:", note)
