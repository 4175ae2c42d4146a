"""Read the manual's pages, and run their examples as a reader would.

The blocks of one page run in order, in one folder and in one Python namespace. The opening of a
block decides what happens to it:

    ```python or ```sh        The block is run.
    ```python title="a.py"    The block is saved under that name. Any language may have a title.
    <!-- not run: REASON -->  On the line above a block, this comment excuses the block. Its Python
                              must still compile, and its `eagle` flags must still parse.

`eagle` commands run in this process, which saves importing torch for each of them. So do the cells
of a sweep. `eagle serve` runs in the background until the page ends, on a free port that replaces
the default one.
"""

import json
import re
import shlex
import subprocess
import sys
import time
import tomllib
import urllib.request
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from importlib import import_module, invalidate_caches
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

import pytest
import tyro

from eagle.cli.main import main as eagle_main
from eagle.train.sweeping import cells
from eagle.utils.ports import free_port
from tests.support import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
# An example may name files in these folders, because a reader works in a checkout.
CHECKOUT_FOLDERS = ("benchmarks", "configs", "evaluation", "examples", "tests", "train")
# These launchers pass the words that follow them to `eagle train`.
TRAINING_LAUNCHERS = ("train/main_deepspeed.py", "examples/train.slurm")
DEFAULT_ADDRESS = "127.0.0.1:8000"
SERVER_START_SECONDS = 600

_FENCED_BLOCK = re.compile(
    r"(?:^<!-- not run: (?P<excuse>[^\n]+) -->\n)?"
    r'^```(?P<language>\w*)(?: title="(?P<title>[^"]+)")?\n(?P<code>.*?)^```$',
    re.DOTALL | re.MULTILINE,
)


@dataclass(frozen=True)
class Block:
    language: str
    code: str
    title: str | None
    excuse: str | None
    place: str

    @property
    def is_run(self):
        return self.language in ("python", "sh") and not self.excuse and not self.title


def blocks_of(page):
    text = page.read_text()
    blocks = []
    for match in _FENCED_BLOCK.finditer(text):
        line = text.count("\n", 0, match.start("code"))
        blocks.append(Block(**match.groupdict(), place=f"{page.name}:{line}"))
    return blocks


def prose_of(page):
    return _FENCED_BLOCK.sub("", page.read_text())


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def commands_of(script):
    """Split a shell block into commands, and each command into its words."""
    commands = []
    pending = ""
    for line in script.replace("\\\n", " ").splitlines():
        pending += line + "\n"
        with suppress(ValueError):  # A quoted word continues on the next line.
            commands.append(shlex.split(pending, comments=True))
            pending = ""
    assert not pending, f"a quote is never closed: {pending}"
    return [words for words in commands if words]


def entry_point(words):
    """Return the function and the arguments of a command of this project, or None for another."""
    if words[0] == "eagle":
        return eagle_main, words[1:]
    for index, word in enumerate(words):
        arguments = words[index + 1 :]
        if word in TRAINING_LAUNCHERS:
            return eagle_main, ["train", *arguments]
        if words[index - 1] == "-m" and word == "eagle":
            return eagle_main, arguments
        if words[index - 1] == "-m" and word.startswith("eagle."):
            return import_module(word).main, arguments
    return None


def exit_status(main, arguments):
    try:
        return main(arguments)
    except SystemExit as ended:
        return ended.code


def link_checkout():
    for folder in CHECKOUT_FOLDERS:
        Path(folder).symlink_to(ROOT / folder)


class _Parsed(BaseException):
    """Ends a command as soon as its flags have been parsed."""


def check_without_running(block):
    """Check as much of a block as can be checked without its hardware, files or programs."""
    if block.language == "python":
        compile(block.code, block.place, "exec")
    elif block.language == "toml":
        tomllib.loads(block.code)
    elif block.language == "json":
        for line in block.code.splitlines():
            json.loads(line)
    elif block.language == "sh":
        for words in commands_of(block.code):
            _check_command(words, block.place)
    else:
        assert block.language in ("", "text"), f"{block.place}: no test reads {block.language}"


def _check_command(words, place):
    for word in words:
        if word.startswith(tuple(f"{folder}/" for folder in CHECKOUT_FOLDERS)):
            assert (ROOT / word).exists(), f"{place}: {word} does not exist"
    if words[0] == "make":
        assert f"\n{words[1]}:" in (ROOT / "Makefile").read_text(), f"{place}: {words[1]}"
    command = entry_point(words)
    if command is None or "--help" in words:
        return

    real_parser = tyro.cli

    def parse_and_stop(*arguments, **keywords):
        real_parser(*arguments, **keywords)
        raise _Parsed

    with (
        patch.object(tyro, "cli", parse_and_stop),
        # The GPU check has a parser of its own, so it is stopped where its work would begin.
        patch("eagle.gpu_check.run.run_gpu_check", side_effect=_Parsed),
        suppress(_Parsed),
    ):
        exit_status(*command)
        pytest.fail(f"{place}: the flags do not parse: {shlex.join(words)}")


def run_in_this_process(command, log, description, variables):
    """Stand in for a sweep's `run_logged`, whose command begins with `python -m eagle`."""
    assert eagle_main(command[3:]) == 0


def run_page(page):
    """Run a page's examples in the working directory."""
    namespace = ModuleType("example")
    address = DEFAULT_ADDRESS
    with ExitStack() as cleanup:
        cleanup.enter_context(patch.object(sys, "path", [str(Path.cwd()), *sys.path]))
        cleanup.enter_context(patch.object(cells, "run_logged", run_in_this_process))
        sys.modules[namespace.__name__] = namespace
        cleanup.callback(sys.modules.pop, namespace.__name__)
        for block in blocks_of(page):
            if block.title:
                Path(block.title).write_text(block.code)
                invalidate_caches()
                if block.language == "python":
                    cleanup.callback(sys.modules.pop, Path(block.title).stem, None)
            elif block.is_run and block.language == "python":
                code = block.code.replace(DEFAULT_ADDRESS, address)
                exec(compile(code, block.place, "exec"), vars(namespace))
            elif block.is_run:
                for words in commands_of(block.code):
                    if words[:2] == ["eagle", "serve"]:
                        address = _start_server(words[2:], cleanup)
                    else:
                        _run_command(words, block.place)


def _run_command(words, place):
    command = entry_point(words)
    if command is not None:
        status = exit_status(*command)
    else:
        assert words[0] == "python", f"{place}: say why {words[0]} is not run"
        status = subprocess.call([sys.executable, *words[1:]])
    assert status == 0, f"{place}: {shlex.join(words)}"


def _start_server(flags, cleanup):
    """Start `eagle serve`, and return its address once it answers."""
    port = free_port()
    command = [sys.executable, "-m", "eagle", "serve", *flags, "--port", str(port)]
    server = cleanup.enter_context(subprocess.Popen(command))
    cleanup.callback(server.terminate)

    address = f"127.0.0.1:{port}"
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + SERVER_START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), opener.open(f"http://{address}/health", timeout=5):
            return address
        time.sleep(0.2)
    pytest.fail("the server did not start")
