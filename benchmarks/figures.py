"""Measure the figures of docs/reference/performance.md, and write them into that page.

    python benchmarks/figures.py decoding.py    # only the commands that contain this text
    python benchmarks/figures.py --llama-cpp llama.cpp --ik-llama-cpp ik_llama.cpp \\
        --openvino openvino/bin/python --speculators speculators/bin/python    # all, in four hours

Each block of figures on that page opens with a comment that names its command. This script runs the
command, and replaces the block with the output and the CPU's name. Run nothing else meanwhile.
After the peers' tables have changed, run speed_plot.py and update the README's table.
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
# A comment that begins with "not run:" belongs to an example, and opens no block of figures.
_BLOCK = re.compile(r"<!-- (?!not run:)(?P<command>[^>]+) -->\n.*?<!-- end -->", re.DOTALL)
_LOG_LINE = re.compile(r"\[\d{4}-")  # DeepSpeed logs to standard output.


def describe_machine() -> str:
    name = platform.processor() or platform.machine()
    with suppress(OSError):
        fields = dict(re.findall(r"(.+?)\s*: (.+)", Path("/proc/cpuinfo").read_text()))
        name = fields.get("model name", name)
        if "cpu family" in fields:
            name += f" (family {fields['cpu family']})"
    return f"{torch.get_num_threads()} cores of {name}, {torch.backends.cpu.get_cpu_capability()}"


def measure_block(command: str, paths: dict[str, Path | str | None]) -> str | None:
    """Run a command and return its block, or None if the command needs a path that was not given.

    `paths` maps each placeholder in the page's commands, such as LLAMA_CPP, to its path.
    """
    words = [paths.get(word, word) for word in shlex.split(command)]
    if None in words:
        return None
    if words[0] == "eagle":
        words.insert(0, "-m")
    output = subprocess.check_output([sys.executable, *map(str, words)], cwd=ROOT, text=True)

    lines = [line.rstrip() for line in output.strip("\n").splitlines() if not _LOG_LINE.match(line)]
    is_table = lines[0].startswith("|")
    if not is_table:
        lines = ["```", *lines, "```"]
    text = "\n".join(lines)
    return f"<!-- {command} -->\n{text}\n\n`{command}`, on {describe_machine()}.\n<!-- end -->"


def replace_block(command: str, new_block: str) -> None:
    page = PAGE.read_text()
    old_block = next(block for block in _BLOCK.finditer(page) if block["command"] == command)
    with atomic(PAGE) as partial:
        partial.write_text(page[: old_block.start()] + new_block + page[old_block.end() :])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=[""], help="Texts that pick the commands.")
    parser.add_argument("--llama-cpp", type=Path, help="A checkout of llama.cpp that is built.")
    parser.add_argument("--ik-llama-cpp", type=Path, help="The same for ik_llama.cpp.")
    parser.add_argument("--openvino", type=Path, help="The Python that has OpenVINO GenAI.")
    parser.add_argument("--speculators", type=Path, help="The Python that has speculators.")
    parser.add_argument("--compressor", type=Path, help="The Python that has llm-compressor.")
    parser.add_argument("--server", help="The address of a vLLM server, as hosted.py needs it.")
    parser.add_argument("--models", type=Path, help="A folder for random and converted models.")
    options = parser.parse_args()

    all_commands = [block["command"] for block in _BLOCK.finditer(PAGE.read_text())]
    chosen = [command for part in options.parts for command in all_commands if part in command]
    with tempfile.TemporaryDirectory() as scratch:
        given_paths = {
            "LLAMA_CPP": options.llama_cpp,
            "IK_LLAMA_CPP": options.ik_llama_cpp,
            "OPENVINO": options.openvino,
            "SPECULATORS": options.speculators,
            "COMPRESSOR": options.compressor,
            "MODELS": options.models or Path(scratch),
        }
        # Links are not resolved, because an environment's Python is a link to the system's.
        paths: dict[str, Path | str | None] = {"SERVER": options.server}
        paths |= {name: path and path.absolute() for name, path in given_paths.items()}
        for command in dict.fromkeys(chosen):
            block = measure_block(command, paths)
            if block is None:
                print(f"skipped, because a path was not given: {command}", file=sys.stderr)
                continue
            replace_block(command, block)
            print(block, flush=True)


if __name__ == "__main__":
    main()
