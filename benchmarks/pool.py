"""Measure `eagle serve`'s memory and its reuse of a chat's cache, beside another checkout's.

    git worktree add ../old COMMIT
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
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from transformers import AutoTokenizer

from eagle.options import DEFAULT_TARGET

THIS_CHECKOUT = Path(__file__).resolve().parents[1]
CONTEXT_TOKENS = 2000  # Each chat opens with this many tokens of the text.
NUM_CHATS = 5
# Requests go straight to the local servers, whatever proxy the environment names.
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Server(NamedTuple):
    """A running `eagle serve`."""

    url: str
    pid: int

    def chat(self, texts: list[str], **fields: Any) -> Any:
        """Send a chat whose `texts` are the user's and the assistant's in turn. Return the reply.

        The reply is open for reading. `fields` are further fields of the request.
        """
        roles = cycle(["user", "assistant"])
        messages = [{"role": next(roles), "content": text} for text in texts]
        body = json.dumps({"messages": messages, **fields}).encode()
        return _OPENER.open(f"{self.url}/v1/chat/completions", body)

    def megabytes(self, field: str) -> float:
        """Read a memory figure of the process: VmRSS for the present use, or VmHWM for its peak."""
        status = Path(f"/proc/{self.pid}/status").read_text()
        kibibytes = int(re.findall(rf"{field}:\s+(\d+) kB", status)[0])
        return kibibytes * 1024 / 1e6

    def reset_peak_memory(self) -> None:
        Path(f"/proc/{self.pid}/clear_refs").write_text("5")  # proc(5) gives 5 this meaning.


@contextmanager
def running_server(checkout: Path) -> Iterator[Server]:
    """Run one checkout's server on a free port. Its log gives the address."""
    command = [sys.executable, "-P", "-m", "eagle", "serve", "--port", "0"]
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            assert process.stderr is not None
            announcement = next(line for line in process.stderr if line.startswith("serving"))
            yield Server(url=announcement.split()[-1], pid=process.pid)
        finally:
            process.terminate()


def extra_megabytes(server: Server) -> float:
    """Return how far the memory rises while four short requests run beside a very long one.

    A server that reserved each row's cache for the longest limit would need much more.
    """

    def answer_briefly(thing: str) -> None:
        server.chat([f"Name a {thing}."], max_tokens=32).read()

    server.chat(["Hello"], max_tokens=16).read()  # This warms up.
    server.reset_peak_memory()
    megabytes_before = server.megabytes("VmRSS")

    story = ["Write a long story."]
    with server.chat(story, max_tokens=8000, ignore_eos=True, stream=True) as long_reply:
        long_reply.readline()  # The long request is running once its first line has come.
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(answer_briefly, ["river", "colour", "fruit", "planet"]))
        return server.megabytes("VmHWM") - megabytes_before


def next_turn_seconds(server: Server, first_message: str) -> float:
    """Hold a chat of two turns, and return the time to the first token (TTFT) of the second."""
    first_reply = json.load(server.chat([first_message], max_tokens=32))
    first_answer = first_reply["choices"][0]["message"]["content"]

    texts = [first_message, first_answer, "Say more about that."]
    started = time.perf_counter()
    with server.chat(texts, max_tokens=4, stream=True) as reply:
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
    ids = tokenizer.encode(options.text.read_text(encoding="utf-8"))
    text = tokenizer.decode(ids[:CONTEXT_TOKENS])

    with running_server(THIS_CHECKOUT) as this, running_server(options.other.resolve()) as other:
        memory = extra_megabytes(this)
        other_memory = extra_megabytes(other)
        print(f"extra memory: {memory:.0f} and {other_memory:.0f} MB", flush=True)

        seconds: dict[Server, list[float]] = {this: [], other: []}
        order = [this, other]
        for number in range(NUM_CHATS):
            # The number comes first, so that no chat can reuse the cache of an earlier one.
            first_message = f"Text {number}: {text}\n\nSummarize that."
            for server in order:
                seconds[server].append(next_turn_seconds(server, first_message))
            order.reverse()

    ttft = median(seconds[this])
    other_ttft = median(seconds[other])
    print(f"TTFT of the next turn: {ttft:.3f} and {other_ttft:.3f} s, {ttft / other_ttft:.3f}x")


if __name__ == "__main__":
    main()
