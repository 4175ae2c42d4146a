"""Run the server and DeepSpeed's launcher as users do, in separate processes."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import RootModel

from eagle.backends.devices import gpu_count
from eagle.core.records import Generation, Request
from eagle.errors import EagleError, require
from eagle.gpu_check.exactness import compare_with_transformers
from eagle.gpu_check.tiny_models import random_prompts, train_head, write_features, write_tokenizer
from eagle.models.loaded import Models
from eagle.options import SamplingParams, ServerOptions, TargetOptions
from eagle.remote.client import Client
from eagle.utils.ports import free_port

_TRAINING_STEPS = 60
_NUM_REQUESTS = 12
_CONCURRENT_REQUESTS = 6
_REQUEST_TIMEOUT_SECONDS = 120
_SHOWN_LOG_CHARACTERS = 600  # If a launch fails, the report quotes this much of its log's end.


def check_server(target: TargetOptions, work: Path) -> dict[str, Any]:
    """Start `eagle serve`, send it overlapping requests, and check their answers."""
    write_tokenizer(Path(target.base_model_path))
    train_head(target, work, _TRAINING_STEPS)

    arguments = ["-m", "eagle", "serve", "--ea-model-path", str(work / "head"), "--port", "0"]
    with _start_python(arguments, target) as server:
        try:
            server_options = ServerOptions(_wait_for_address(server), server_retries=3)
            client = Client(server_options, _REQUEST_TIMEOUT_SECONDS)
            with ThreadPoolExecutor(_CONCURRENT_REQUESTS) as pool:
                answers = list(pool.map(partial(_complete, client), _varied_requests()))
        finally:
            server.kill()
    return compare_with_transformers(Models(replace(target, device="cpu")), answers)


def _varied_requests() -> list[Request]:
    """Return requests that differ in the lengths of their prompts and answers, and in sampling."""
    temperatures = (0.0, 0.4, 0.8)
    prompt_lengths = [3 + 5 * number for number in range(_NUM_REQUESTS)]
    requests = []
    for number, prompt in enumerate(random_prompts(prompt_lengths, seed=2)):
        sampling = SamplingParams(
            max_new_tokens=20 + 3 * number,
            temperature=temperatures[number % len(temperatures)],
            seed=number,
        )
        requests.append(Request(prompt, sampling))
    return requests


def _complete(client: Client, request: Request) -> Generation:
    """Send one request to the server, and return the tokens that it answers with."""
    body = {
        "prompt": request.prompt,
        "max_tokens": request.sampling.max_new_tokens,
        "seed": request.sampling.seed,
        "temperature": request.sampling.temperature,
        "return_token_ids": True,
    }
    reply = client.retrying(lambda: client.call("/v1/completions", RootModel[Any], body))
    return Generation(request, tokens=reply.root["choices"][0]["token_ids"])


def _wait_for_address(server: "subprocess.Popen[str]") -> str:
    """Read the server's log until it shows the address that it listens on, and return that."""
    assert server.stdout is not None
    last_line = ""
    for last_line in server.stdout:
        address = re.search(r"http://127\.0\.0\.1:\d+", last_line)
        if address:
            return address[0]
    raise EagleError(f"the server did not start: {last_line.strip()}")


def check_deepspeed(target: TargetOptions, work: Path) -> dict[str, Any]:
    """Train a head through DeepSpeed's launcher, on two GPUs if there are two."""
    write_features(Models(target), work / "features")
    ranks = 2 if gpu_count() >= 2 else 1
    slots = ",".join(str(rank) for rank in range(ranks))

    arguments = ["-m", "deepspeed.launcher.runner", "--include", f"localhost:{slots}"]
    arguments += ["--master_addr", "127.0.0.1", "--master_port", str(free_port())]
    arguments += ["--module", "eagle.train.main_deepspeed"]
    arguments += ["--data", str(work / "features"), "--output-dir", str(work / "head")]
    arguments += ["--head", "eagle3", "--max-steps", str(_TRAINING_STEPS)]
    arguments += ["--lr", "0.02", "--eval-tokens", "16"]
    with _start_python(arguments, target) as launcher:
        log, _ = launcher.communicate()
    end_of_log = " ".join(log[-_SHOWN_LOG_CHARACTERS:].split())
    require(launcher.returncode == 0, f"the launch failed: {end_of_log}")

    metrics = (work / "head" / "training" / "metrics.jsonl").read_text().splitlines()
    first_step = json.loads(metrics[0])
    last_step = json.loads(metrics[-1])
    require(last_step["loss"] < first_step["loss"], "the loss did not fall")
    return {
        "ranks": ranks,
        "first_loss": first_step["loss"],
        "loss": last_step["loss"],
        **last_step["held_out"],
    }


def _start_python(arguments: list[str], target: TargetOptions) -> "subprocess.Popen[str]":
    """Start Python with `arguments` and the flags that name `target`, and capture its output."""
    command = [sys.executable, *arguments]
    command += ["--base-model-path", target.base_model_path, "--device", target.device]

    # The child must import this checkout, which need not be installed.
    python_path = str(Path(__file__).parents[2])
    if os.environ.get("PYTHONPATH"):
        python_path += os.pathsep + os.environ["PYTHONPATH"]
    return subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=os.environ | {"PYTHONPATH": python_path},
    )
