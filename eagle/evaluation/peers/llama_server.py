"""Run llama.cpp on the CPU, from a checkout that the user has built.

All the work is done by llama.cpp's tools: `convert_hf_to_gguf.py` converts a model,
`llama-quantize` quantizes it, and `llama-server` decodes. A checkout is needed because no package
ships the converter.
"""

import hashlib
import json
import os
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import torch

from eagle.core.records import Request
from eagle.errors import EagleError, require
from eagle.utils.ports import free_port
from eagle.utils.progress import stage

# For each value of our --quantize, this is the GGUF weight type that llama.cpp runs in a
# comparison.
GGUF_TYPES = {"none": "f16", "int8": "q8_0", "int4": "q4_0"}
_START_TIMEOUT_SECONDS = 600
_SHOWN_LOG_LENGTH = 400  # An error message quotes this much of the end of a program's output.
# The server is on this machine, so any proxy that the environment names is not used.
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class LlamaServer:
    """A client of a running llama-server."""

    def __init__(self, port: int) -> None:
        self.url = f"http://127.0.0.1:{port}"

    def complete(self, prompt: Sequence[int], max_new_tokens: int) -> dict[str, Any]:
        """Decode greedily, and return the server's JSON reply.

        The reply has the new `tokens`, and `timings`, which include the counts of drafted tokens.
        """
        body = {
            "prompt": prompt,
            "n_predict": max_new_tokens,
            "temperature": 0,
            "top_k": 1,
            "cache_prompt": False,
            "return_tokens": True,
        }
        request = urllib.request.Request(f"{self.url}/completion", json.dumps(body).encode())
        with _OPENER.open(request) as reply:
            return dict(json.load(reply))

    def generate(self, request: Request) -> tuple[list[int], float]:
        """Answer a request greedily, and return the new tokens and the seconds taken."""
        require(not request.images, "llama.cpp is timed on text alone; leave out --llama-cpp")
        started = time.perf_counter()
        reply = self.complete(request.prompt, request.sampling.max_new_tokens)
        return reply["tokens"], time.perf_counter() - started

    def is_ready(self) -> bool:
        try:
            with _OPENER.open(f"{self.url}/health", timeout=5):
                return True
        except OSError:
            return False


class LlamaCheckout:
    """The tools of the llama.cpp checkout at `source`. Converted models are kept in `folder`."""

    def __init__(self, source: Path, folder: Path) -> None:
        self._folder = folder
        self._converter = source / "convert_hf_to_gguf.py"
        self.programs = source / "build" / "bin"
        self._server = self.programs / "llama-server"
        self._quantizer = self.programs / "llama-quantize"
        for tool in (self._converter, self._server, self._quantizer):
            require(tool.is_file(), f"--llama-cpp {source} has no {tool.relative_to(source)}")

    def gguf_path(self, model: Path, kind: str) -> Path:
        """Return where the GGUF file of a model is kept, whether or not it exists yet."""
        # Two models may have folders of the same name, such as `big/final` and `small/final`.
        path_digest = hashlib.sha256(os.fsencode(model.resolve())).hexdigest()[:8]
        return self._folder / f"{model.resolve().name}-{path_digest}.{kind}.gguf"

    def gguf(self, model: Path, kind: str = "f16", target: Path | None = None) -> Path:
        """Convert a model's folder to a GGUF file of the type `kind`, and return that file.

        Converting a head also needs the folder of its `target`.
        """
        path = self.gguf_path(model, kind)
        if path.exists():
            return path

        command: list[object]
        if kind == "f16":
            command = [sys.executable, self._converter, model, "--outtype", kind, "--outfile", path]
            if target:
                command += ["--target-model-dir", target]
        else:
            unquantized = self.gguf(model, "f16", target)
            command = [self._quantizer, unquantized, path, kind]

        with stage(f"converting a model to {kind} for llama.cpp"):
            result = subprocess.run(
                list(map(str, command)), capture_output=True, text=True, errors="replace"
            )
        require(
            result.returncode == 0,
            f"llama.cpp cannot convert this model: {result.stderr[-_SHOWN_LOG_LENGTH:]}",
        )
        return path

    @contextmanager
    def serve(self, model: Path, context: int, *flags: object) -> Iterator[LlamaServer]:
        """Run llama-server on a GGUF file for as long as the `with` statement lasts.

        The server gets as many threads as torch has. `flags` go last on the command line, so they
        override the settings below.
        """
        port = free_port()
        settings = {
            "--model": model,
            "--host": "127.0.0.1",
            "--port": port,
            "--threads": torch.get_num_threads(),
            "--ctx-size": context,
            "--parallel": 1,
            "--cache-ram": 0,
        }
        command = [str(part) for part in (self._server, *as_flags(settings), *flags)]
        with (
            tempfile.TemporaryFile() as log,
            subprocess.Popen(command, stdout=log, stderr=log) as process,
        ):
            try:
                server = LlamaServer(port)
                _wait_until_ready(server, process, log)
                yield server
            finally:
                process.kill()


def as_flags(settings: dict[str, Any]) -> list[object]:
    """Turn a dictionary of flags and their values into the words of a command line."""
    words: list[object] = []
    for flag, value in settings.items():
        words += [flag, value]
    return words


def _wait_until_ready(
    server: LlamaServer, process: subprocess.Popen[bytes], log: IO[bytes]
) -> None:
    """Wait for a server to load its model. If it exits or takes too long, quote its log."""
    deadline = time.monotonic() + _START_TIMEOUT_SECONDS
    while not server.is_ready():
        has_exited = process.poll() is not None
        if has_exited or time.monotonic() > deadline:
            log_size = log.seek(0, os.SEEK_END)
            log.seek(max(log_size - _SHOWN_LOG_LENGTH, 0))
            raise EagleError(f"llama-server did not start: {log.read().decode(errors='replace')}")
        time.sleep(0.1)
