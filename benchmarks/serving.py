"""Load `eagle serve` with guidellm on loopback: with speculation, without, and beside llama.cpp.

    python benchmarks/serving.py questions.jsonl --guidellm venv/bin/guidellm --llama-cpp llama.cpp

The servers take turns at each load. The table gives the time to the first token (TTFT) and the time
per output token (TPOT), in milliseconds. The last line compares the speed of one served stream with
that of `eagle generate`'s loop, which shows what the server itself costs.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import tyro
from tyro.conf import Positional

import eagle
from eagle.evaluation.peers.llama_server import LlamaCheckout
from eagle.evaluation.questions.reader import QuestionOptions, read_questions
from eagle.nn.hub import locate
from eagle.options import DEFAULT_TARGET

ROWS = 16  # The last load keeps this many requests running at once.
LLAMA_CPP_CONTEXT_PER_ROW = 1024
STREAM_TOKENS = 128  # This is the limit on an answer when one stream is timed.


@dataclass(frozen=True)
class Options:
    questions: Positional[Path]
    """A question file, whose first turns are the prompts."""
    guidellm: Path
    """The program, which needs an environment of its own."""
    llama_cpp: Path | None = None
    """A built checkout of llama.cpp."""
    rates: tuple[float, ...] = (0.75, 1.5, 3)
    """Requests per second, as Poisson arrivals. A run with 16 at a time follows them."""
    requests: int = 32
    """The number of requests at each load."""
    max_new_tokens: int = 64
    """The most tokens in an answer."""


@contextmanager
def our_server(*flags: str) -> Iterator[str]:
    """Run `eagle serve` on a free port, and yield the address that its log gives."""
    command = [sys.executable, "-m", "eagle", "serve", "--port", "0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr is not None
            announcement = next(line for line in process.stderr if line.startswith("serving"))
            yield announcement.split()[-1]
        finally:
            process.terminate()


@contextmanager
def llama_cpp_server(checkout_folder: Path, work: Path) -> Iterator[str]:
    """Run llama.cpp's server on the default target, and yield its address."""
    checkout = LlamaCheckout(checkout_folder, work)
    model = checkout.gguf(locate(DEFAULT_TARGET))
    context = ROWS * LLAMA_CPP_CONTEXT_PER_ROW
    with checkout.serve(model, context, "--parallel", ROWS, "--no-cache-prompt") as server:
        yield server.url


def write_requests(options: Options, prompts: list[str], path: Path) -> None:
    """Write guidellm's data file. The prompts are repeated if there are too few."""
    requests = [
        {"prompt": prompt, "output_tokens_count": options.max_new_tokens}
        for prompt in islice(cycle(prompts), options.requests)
    ]
    path.write_text(json.dumps(requests))


def run_guidellm(options: Options, url: str, profile: str, data_file: Path) -> Any:
    """Send the requests in `data_file` at the load `profile`, and return guidellm's metrics."""
    backend = {
        "kind": "openai_http",
        "target": url,
        "model": DEFAULT_TARGET,
        "extras": {"body": {"temperature": 0, "max_tokens": options.max_new_tokens}},
    }
    command = [str(options.guidellm), "run", "--backend", json.dumps(backend), "--profile", profile]
    command += ["--data", f"kind=json_file,path={data_file}", "--disable-console"]
    command += ["--constraint", f"kind=max_requests,count={options.requests}"]

    # guidellm shares the cores with the server, so it gets one worker that seldom polls.
    environment = os.environ | {
        "GUIDELLM__MAX_WORKER_PROCESSES": "1",
        "GUIDELLM__DEFAULT_ASYNC_LOOP_SLEEP": "0.005",
    }
    subprocess.run(command, check=True, cwd=data_file.parent, env=environment)
    report = json.loads(data_file.with_name("benchmarks.json").read_text())
    return report["benchmarks"][0]["metrics"]


def table_cells(metrics: Any) -> list[str]:
    """Return the figures of one run, in the order of the table's columns."""
    cells = []
    # guidellm's inter-token latency is what the table calls TPOT.
    for name in ("time_to_first_token_ms", "inter_token_latency_ms"):
        percentiles = metrics[name]["successful"]["percentiles"]
        cells += [f"{percentiles['p50']:.1f}", f"{percentiles['p95']:.1f}"]
    speed = metrics["output_tokens_per_second"]["successful"]["mean"]
    num_answered = metrics["request_totals"]["successful"]
    return [*cells, f"{speed:.0f}", str(num_answered)]


def relative_stream_speed(url: str, prompts: list[str]) -> float:
    """Return the speed of one stream from the server, over that of streaming in this process."""
    model = eagle.load()
    # Requests go straight to the local server, whatever proxy the environment names.
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def stream_locally(prompt: str) -> None:
        list(model.stream(prompt, max_new_tokens=STREAM_TOKENS))

    def stream_from_server(prompt: str) -> None:
        body = {
            "messages": [{"role": "user", "content": prompt}],
            "max_tokens": STREAM_TOKENS,
            "stream": True,
        }
        with opener.open(f"{url}/v1/chat/completions", json.dumps(body).encode()) as reply:
            list(reply)

    order = [stream_locally, stream_from_server]
    for stream in order:
        stream(prompts[0])  # This warms up.

    seconds = dict.fromkeys(order, 0.0)
    for prompt in prompts * 2:
        order.reverse()  # The two take turns to go first.
        for stream in order:
            started = time.perf_counter()
            stream(prompt)
            seconds[stream] += time.perf_counter() - started
    return seconds[stream_locally] / seconds[stream_from_server]


def main(options: Options) -> None:
    questions = read_questions(QuestionOptions(question_file=options.questions))
    prompts = [question.turns[0] for question in questions]
    profiles = [f"kind=poisson,rate={rate}" for rate in options.rates]
    profiles.append(f"kind=concurrent,streams={ROWS}")

    with ExitStack() as stack:
        work = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        data_file = work / "data.json"
        write_requests(options, prompts, data_file)

        urls = {
            "default": stack.enter_context(our_server()),
            "plain": stack.enter_context(our_server("--drafter", "none")),
        }
        if options.llama_cpp:
            urls["llama.cpp"] = stack.enter_context(llama_cpp_server(options.llama_cpp, work))

        print("load | server | TTFT p50 | p95 | TPOT p50 | p95 | tokens/s | answered")
        for profile in profiles:
            for name, url in urls.items():
                metrics = run_guidellm(options, url, profile, data_file)
                print(" | ".join([profile, name, *table_cells(metrics)]), flush=True)
        print(f"one stream: {relative_stream_speed(urls['default'], prompts):.3f}x of generate")


if __name__ == "__main__":
    main(tyro.cli(Options))
