"""Run llama.cpp's own server on the CPU, from a checkout that has been built."""

import json
import os
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from eagle.core.records import Request
from eagle.errors import EagleError, require
from eagle.utils.ports import free_port

GGUF_TYPES = {"none": "f16", "int8": "q8_0", "int4": "q4_0"}  # The peer of each precision.
_START_SECONDS = 600
# The server is on this machine, so no proxy is used.
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class LlamaServer:
    def __init__(self, port: int) -> None:
        self.url = f"http://127.0.0.1:{port}"

    def complete(self, prompt: Sequence[int], max_new_tokens: int) -> dict[str, Any]:
        """Decode greedily. The reply has the `tokens`, and `timings` with the drafts' counts."""
        body = {"prompt": prompt, "n_predict": max_new_tokens, "temperature": 0, "top_k": 1}
        body |= {"cache_prompt": False, "return_tokens": True}
        request = urllib.request.Request(f"{self.url}/completion", json.dumps(body).encode())
        with _OPENER.open(request) as reply:
            return dict(json.load(reply))

    def generate(self, request: Request) -> tuple[list[int], float]:
        started = time.perf_counter()
        reply = self.complete(request.prompt, request.sampling.max_new_tokens)
        return reply["tokens"], time.perf_counter() - started


class LlamaCheckout:
    """Converted models are kept in `folder`."""

    def __init__(self, source: Path, folder: Path) -> None:
        self._converter, self._folder = source / "convert_hf_to_gguf.py", folder
        self.programs = source / "build" / "bin"
        for needed in (
            self._converter,
            *(self.programs / f"llama-{n}" for n in ("server", "quantize")),
        ):
            require(needed.is_file(), f"--llama-cpp {source} has no {needed.relative_to(source)}")

    def gguf(self, model: Path, kind: str = "f16", target: Path | None = None) -> Path:
        """Convert a model's folder. A head needs its `target`."""
        path = self._folder / f"{model.resolve().name}.{kind}.gguf"
        if path.exists():
            return path
        if kind == "f16":
            flags = [
                "--outtype",
                kind,
                "--outfile",
                path,
                *(["--target-model-dir", target] if target else []),
            ]
            _run(sys.executable, self._converter, model, *flags)
        else:
            _run(self.programs / "llama-quantize", self.gguf(model, target=target), path, kind)
        return path

    @contextmanager
    def serve(self, model: Path, context: int, *flags: object) -> Iterator[LlamaServer]:
        port = free_port()
        place = ["--host", "127.0.0.1", "--port", port, "--threads", torch.get_num_threads()]
        sizes = ["--ctx-size", context, "--parallel", 1, "--cache-ram", 0]
        command = [self.programs / "llama-server", "--model", model, *place, *sizes, *flags]
        with (
            tempfile.TemporaryFile() as log,
            subprocess.Popen(list(map(str, command)), stdout=log, stderr=log) as process,
        ):
            try:
                server, deadline = LlamaServer(port), time.monotonic() + _START_SECONDS
                while not _is_ready(server):
                    if process.poll() is not None or time.monotonic() > deadline:
                        log.seek(max(log.seek(0, os.SEEK_END) - 400, 0))
                        raise EagleError(
                            f"llama-server did not start: {log.read().decode(errors='replace')}"
                        )
                    time.sleep(0.1)
                yield server
            finally:
                process.kill()


def _is_ready(server: LlamaServer) -> bool:
    with suppress(OSError), _OPENER.open(f"{server.url}/health", timeout=5):
        return True
    return False


def _run(*command: object) -> None:
    result = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, errors="replace"
    )
    require(result.returncode == 0, f"llama.cpp cannot convert this model: {result.stderr[-400:]}")
