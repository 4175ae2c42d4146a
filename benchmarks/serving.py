"""Load `eagle serve` with guidellm on loopback: with speculation, without, and beside llama.cpp.

    python benchmarks/serving.py questions.jsonl --guidellm venv/bin/guidellm --llama-cpp llama.cpp

The servers take turns at each load. The last line compares one stream with `eagle generate`'s loop.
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

import tyro
from tyro.conf import Positional

import eagle
from eagle.evaluation.peers.llama_server import LlamaCheckout
from eagle.evaluation.questions.reader import QuestionOptions, read_questions
from eagle.nn.hub import locate
from eagle.options import DEFAULT_TARGET

ROWS = 16


@dataclass(frozen=True)
class Options:
    questions: Positional[Path]
    guidellm: Path
    """The program, which needs an environment of its own."""
    llama_cpp: Path | None = None
    """A built checkout of llama.cpp."""
    rates: tuple[float, ...] = (0.75, 1.5, 3)
    """Requests per second, as Poisson arrivals. A run with 16 at a time follows them."""
    requests: int = 32
    max_new_tokens: int = 64


@contextmanager
def our_server(*flags: str) -> Iterator[str]:
    command = [sys.executable, "-m", "eagle", "serve", "--port", "0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield next(x.split()[-1] for x in process.stderr or () if x.startswith("serving"))
        finally:
            process.terminate()


def load(options: Options, url: str, profile: str, data: Path) -> str:
    extras = {"body": {"temperature": 0, "max_tokens": options.max_new_tokens}}
    backend = {"kind": "openai_http", "target": url, "model": DEFAULT_TARGET, "extras": extras}
    command = [options.guidellm, "run", "--backend", json.dumps(backend), "--profile", profile]
    command += ["--data", f"kind=json_file,path={data}", "--disable-console"]
    command += ["--constraint", f"kind=max_requests,count={options.requests}"]
    # guidellm shares the cores with the server, so it gets one worker that seldom polls.
    settings = {"MAX_WORKER_PROCESSES": "1", "DEFAULT_ASYNC_LOOP_SLEEP": "0.005"}
    environment = os.environ | {f"GUIDELLM__{name}": value for name, value in settings.items()}
    subprocess.run(list(map(str, command)), check=True, cwd=data.parent, env=environment)
    metrics = json.loads(data.with_name("benchmarks.json").read_text())["benchmarks"][0]["metrics"]
    cells = [
        f"{metrics[name]['successful']['percentiles'][rank]:.1f}"
        for name in ("time_to_first_token_ms", "inter_token_latency_ms")  # That one is TPOT.
        for rank in ("p50", "p95")
    ]
    speed = metrics["output_tokens_per_second"]["successful"]["mean"]
    return " | ".join([*cells, f"{speed:.0f}", str(metrics["request_totals"]["successful"])])


def one_stream(url: str, prompts: list[str]) -> float:
    """Return the server's speed over that of streaming in this process. The two take turns."""
    model, opener = eagle.load(), urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def served(prompt: str) -> object:
        body = {
            "messages": [{"role": "user", "content": prompt}],
            "max_tokens": 128,
            "stream": True,
        }
        with opener.open(f"{url}/v1/chat/completions", json.dumps(body).encode()) as reply:
            return list(reply)

    arms = [lambda prompt: list(model.stream(prompt, max_new_tokens=128)), served]
    seconds = [0.0, 0.0]
    for number, prompt in enumerate([prompts[0], *prompts, *prompts]):  # The first one warms up.
        for side in (number % 2, 1 - number % 2):
            started = time.perf_counter()
            arms[side](prompt)
            seconds[side] += (time.perf_counter() - started) * bool(number)
    return seconds[0] / seconds[1]


def main(options: Options) -> None:
    prompts = [q.turns[0] for q in read_questions(QuestionOptions(question_file=options.questions))]
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        rows = ({"prompt": each, "output_tokens_count": options.max_new_tokens} for each in prompts)
        data = folder / "data.json"
        data.write_text(json.dumps(list(islice(cycle(rows), options.requests))))
        urls = {"default": stack.enter_context(our_server())}
        urls["plain"] = stack.enter_context(our_server("--drafter", "none"))
        if options.llama_cpp:
            checkout = LlamaCheckout(options.llama_cpp, folder)
            model, flags = (
                checkout.gguf(locate(DEFAULT_TARGET)),
                ["--parallel", ROWS, "--no-cache-prompt"],
            )
            urls["llama.cpp"] = stack.enter_context(checkout.serve(model, ROWS * 1024, *flags)).url
        profiles = [f"kind=poisson,rate={rate}" for rate in options.rates]
        print("load | server | TTFT p50 | p95 | TPOT p50 | p95 | tokens/s | answered")
        for profile in [*profiles, f"kind=concurrent,streams={ROWS}"]:
            for name, url in urls.items():
                print(f"{profile} | {name} | {load(options, url, profile, data)}", flush=True)
        print(f"one stream: {one_stream(urls['default'], prompts):.3f}x of generate")


if __name__ == "__main__":
    main(tyro.cli(Options))
