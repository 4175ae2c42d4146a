"""Dispatch `eagle COMMAND`. A command's module is imported only when that command runs."""

import argparse
import sys
from collections.abc import Sequence

from eagle.cli.catalog import COMMAND_GROUPS, COMMAND_NAMES, import_command
from eagle.cli.running import run_command
from eagle.version import __version__


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, or else in the process's arguments, and return its exit status."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        "eagle",
        usage="eagle COMMAND [OPTIONS]",
        description=_overview(),
        epilog="New here? Try `eagle demo`. `eagle COMMAND --help` explains a command's options.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument("command", choices=COMMAND_NAMES, metavar="COMMAND", help=argparse.SUPPRESS)

    if not arguments:
        parser.exit(2, parser.format_help())
    name = parser.parse_args(arguments[:1]).command
    return run_command(import_command(name).command, arguments[1:], f"eagle {name}")


def _overview() -> str:
    """List the commands under the headings of their groups."""
    name_width = max(len(name) for name in COMMAND_NAMES)
    lines = ["EAGLE speculative decoding: generate, measure and train."]
    for group in COMMAND_GROUPS:
        lines += ["", f"{group.title}:"]
        for name, summary in group.commands.items():
            lines.append(f"  {name:{name_width}}  {summary}")
    return "\n".join(lines)
