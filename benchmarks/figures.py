"""Measure the figures of docs/reference/performance.md, and write them there with the CPU's name.

    python benchmarks/figures.py --old ../old --llama-cpp llama.cpp    # all, in about 90 minutes
    python benchmarks/figures.py decoding.py    # only the commands that hold this text

Each block of figures on that page names its own command. Run nothing else meanwhile.
"""

import argparse
import platform
import re
import shlex
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import torch

from eagle.utils.files import atomic

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs/reference/performance.md"
_BLOCK = re.compile(r"<!-- (?P<command>[^>]+) -->\n.*?<!-- end -->", re.DOTALL)
_LOG_LINE = re.compile(r"\[\d{4}-")  # DeepSpeed logs to standard output.


def machine() -> str:
    name = platform.processor() or platform.machine()
    with suppress(OSError):
        fields = dict(re.findall(r"(.+?)\s*: (.+)", Path("/proc/cpuinfo").read_text()))
        name = fields.get("model name", name)
        name += f" (family {fields['cpu family']})" if "cpu family" in fields else ""
    return f"{torch.get_num_threads()} cores of {name}, {torch.backends.cpu.get_cpu_capability()}"


def measured(command: str, paths: dict[str, Path | None]) -> str | None:
    """Return a command's block, or None if it needs a path that was not given."""
    words = [paths.get(word, word) for word in shlex.split(command)]
    if None in words:
        return None
    program = ["-m", *words] if words[0] == "eagle" else words
    output = subprocess.check_output([sys.executable, *map(str, program)], cwd=ROOT, text=True)
    lines = [line.rstrip() for line in output.strip().splitlines() if not _LOG_LINE.match(line)]
    text = "\n".join(lines if lines[0].startswith("|") else ["```", *lines, "```"])
    return f"<!-- {command} -->\n{text}\n\n`{command}`, on {machine()}.\n<!-- end -->"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=[""], help="Texts that pick the commands.")
    parser.add_argument("--old", type=Path, help="A checkout of the release to compare with.")
    parser.add_argument("--llama-cpp", type=Path, help="A checkout of llama.cpp that is built.")
    parser.add_argument("--shapes", type=Path, help="A folder that keeps the random models.")
    options = parser.parse_args()
    commands = [block["command"] for block in _BLOCK.finditer(PAGE.read_text())]
    with tempfile.TemporaryDirectory() as scratch:
        given = {"OLD": options.old, "LLAMA_CPP": options.llama_cpp}
        given["SHAPES"] = options.shapes or Path(scratch)
        paths = {name: path and path.resolve() for name, path in given.items()}
        for command in dict.fromkeys(c for part in options.parts for c in commands if part in c):
            if (block := measured(command, paths)) is None:
                print(f"skipped, for lack of a path: {command}", file=sys.stderr)
                continue
            page = PAGE.read_text()
            old = next(each for each in _BLOCK.finditer(page) if each["command"] == command)
            with atomic(PAGE) as partial:
                partial.write_text(page[: old.start()] + block + page[old.end() :])
            print(block, flush=True)


if __name__ == "__main__":
    main()
