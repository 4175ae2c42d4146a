"""Run the server and DeepSpeed's launcher as users do, each in processes of its own."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from eagle.core.records import Generation, Request
from eagle.errors import EagleError, require
from eagle.gpu_check.exactness import compare_with_transformers
from eagle.gpu_check.tiny_models import prompts, train_head, write_features, write_tokenizer
from eagle.models.loaded import Models
from eagle.options import SamplingParams, TargetOptions
from eagle.utils.ports import free_port

_STEPS, _REQUESTS = 60, 12


def serve(target: TargetOptions, work: Path) -> dict[str, Any]:
    """Requests with different sampling join a running batch."""
    from pydantic import RootModel

    from eagle.train.client import Client
    from eagle.train.options import ServerOptions

    write_tokenizer(Path(target.base_model_path))
    train_head(target, work, _STEPS)
    command = _command(target, "-m", "eagle", "serve", "--ea-model-path", str(work / "head"))
    requests = [
        Request(prompt, SamplingParams(20 + 3 * n, n % 3 * 0.4, seed=n))
        for n, prompt in enumerate(prompts([3 + 5 * n for n in range(_REQUESTS)], seed=2))
    ]
    with subprocess.Popen([*command, "--port", "0"], **_PIPES, env=_environment()) as server:
        try:
            client = Client(ServerOptions(_address(server), server_retries=3), 120)

            def ask(request: Request) -> Generation:
                own = request.sampling
                body = {
                    "prompt": request.prompt,
                    "max_tokens": own.max_new_tokens,
                    "seed": own.seed,
                }
                body |= {"temperature": own.temperature, "return_token_ids": True}
                reply = client.retrying(
                    lambda: client.call("/v1/completions", RootModel[Any], body)
                )
                return Generation(request, tokens=reply.root["choices"][0]["token_ids"])

            with ThreadPoolExecutor(_REQUESTS // 2) as pool:
                answers = list(pool.map(ask, requests))
        finally:
            server.kill()
    return compare_with_transformers(Models(replace(target, device="cpu")), answers)


def deepspeed(target: TargetOptions, work: Path) -> dict[str, Any]:
    """It takes two GPUs if there are two."""
    write_features(Models(target), work / "features")
    ranks = min(max(torch.cuda.device_count(), 1), 2)
    launcher = [
        "-m",
        "deepspeed.launcher.runner",
        "--include",
        f"localhost:{'0,1' if ranks > 1 else 0}",
    ]
    launcher += ["--master_addr", "127.0.0.1", "--master_port", str(free_port())]
    command = _command(target, *launcher, "--module", "eagle.train.main_deepspeed")
    command += ["--data", str(work / "features"), "--output-dir", str(work / "head")]
    command += [
        "--head",
        "eagle3",
        "--max-steps",
        str(_STEPS),
        "--lr",
        "0.02",
        "--eval-tokens",
        "16",
    ]
    result = subprocess.run(command, **_PIPES, env=_environment(), check=False)
    require(not result.returncode, f"the launch failed: {' '.join(result.stdout[-600:].split())}")
    lines = (work / "head" / "training" / "metrics.jsonl").read_text().splitlines()
    first, last = (json.loads(line) for line in (lines[0], lines[-1]))
    require(last["loss"] < first["loss"], "the loss did not fall")
    return {"ranks": ranks, "first_loss": first["loss"], "loss": last["loss"], **last["held_out"]}


_PIPES: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}


def _command(target: TargetOptions, *program: str) -> list[str]:
    return [
        sys.executable,
        *program,
        "--base-model-path",
        target.base_model_path,
        "--device",
        target.device,
    ]


def _environment() -> dict[str, str]:
    """The checkout need not be installed."""
    paths = str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths))}


def _address(server: "subprocess.Popen[str]") -> str:
    line = ""
    for line in server.stdout or ():
        if found := re.search(r"http://127\.0\.0\.1:\d+", line):
            return found[0]
    raise EagleError(f"the server did not start: {line.strip()}")
