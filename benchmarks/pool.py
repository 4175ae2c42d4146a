"""Measure `eagle serve`'s memory and its reuse of a chat's cache, beside another checkout's.

    git worktree add ../old a62c78a
    python benchmarks/pool.py ../old article.txt

The two servers take turns. The text must have at least 2,100 tokens. This needs Linux.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from transformers import AutoTokenizer

from eagle.options import DEFAULT_TARGET

HERE = Path(__file__).resolve().parents[1]
CONTEXT, CHATS = 2000, 5
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Server(NamedTuple):
    url: str
    pid: int

    def chat(self, texts: list[str], **fields: Any) -> Any:
        """`texts` are the user's and the assistant's in turn."""
        messages = [
            {"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)
        ]
        body = json.dumps({"messages": messages, **fields}).encode()
        return _OPENER.open(f"{self.url}/v1/chat/completions", body)

    def megabytes(self, name: str) -> float:
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(re.findall(rf"{name}:\s+(\d+) kB", status)[0]) * 1024 / 1e6


@contextmanager
def serving(checkout: Path) -> Iterator[Server]:
    command = [sys.executable, "-P", "-m", "eagle", "serve", "--port", "0"]
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            url = next(x.split()[-1] for x in process.stderr or () if x.startswith("serving"))
            yield Server(url, process.pid)
        finally:
            process.terminate()


def extra_memory(server: Server) -> float:
    """Return how far the memory rises while four short requests run beside a long limit."""
    server.chat(["Hello"], max_tokens=16).read()
    Path(f"/proc/{server.pid}/clear_refs").write_text("5")  # This resets the peak.
    before = server.megabytes("VmRSS")
    story = ["Write a long story."]
    with server.chat(story, max_tokens=8000, ignore_eos=True, stream=True) as long:
        long.readline()
        with ThreadPoolExecutor(4) as pool:
            asked = [[f"Name a {thing}."] for thing in ("river", "colour", "fruit", "planet")]
            list(pool.map(lambda texts: server.chat(texts, max_tokens=32).read(), asked))
        return server.megabytes("VmHWM") - before


def next_turn_seconds(server: Server, opening: str) -> float:
    """Return the time to the first token of a chat's second turn."""
    answer = json.load(server.chat([opening], max_tokens=32))["choices"][0]["message"]["content"]
    started = time.perf_counter()
    with server.chat([opening, answer, "Say more about that."], max_tokens=4, stream=True) as reply:
        reply.readline()
        seconds = time.perf_counter() - started
        reply.read()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description="Each line shows this checkout, then the other.")
    parser.add_argument("other", type=Path, help="The other checkout.")
    parser.add_argument("text", type=Path, help="A long text, with which each chat opens.")
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_TARGET)
    text = tokenizer.decode(tokenizer.encode(options.text.read_text(encoding="utf-8"))[:CONTEXT])
    with ExitStack() as stack:
        servers = [stack.enter_context(serving(each)) for each in (HERE, options.other.resolve())]
        print("extra memory: {:.0f} and {:.0f} MB".format(*map(extra_memory, servers)), flush=True)
        seconds: list[list[float]] = [[], []]
        for number in range(CHATS):
            for side in (number % 2, 1 - number % 2):
                opening = f"Text {number}: {text}\n\nSummarize that."
                seconds[side].append(next_turn_seconds(servers[side], opening))
        ours, theirs = map(median, seconds)
        print(f"TTFT of the next turn: {ours:.3f} and {theirs:.3f} s, {ours / theirs:.3f}x")


if __name__ == "__main__":
    main()
