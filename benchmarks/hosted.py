"""Count the tokens that a vLLM server reads for a sweep of one tree, and for a sweep of ten.

    python benchmarks/hosted.py http://127.0.0.1:8000

The server must run SmolLM2-135M-Instruct as docs/how-to/large-targets.md describes, and must write
its hidden states under the system's temporary folder. The counts are the server's own.
"""

import re
import sys
import tempfile
import time
import urllib.request

from racing import NEW_TOKENS, print_header, print_row

import eagle

TREE_SIZES = (4, 6, 8, 12, 16, 24, 32, 40, 48, 59)


def tokens_read_by(url: str) -> float:
    """Return the sum of the prompts' and the answers' tokens in the server's metrics."""
    with urllib.request.urlopen(f"{url}/metrics") as reply:
        metrics = reply.read().decode()
    counts = re.findall(r"^vllm:(?:prompt|generation)_tokens_total\S* (\S+)", metrics, re.MULTILINE)
    return sum(map(float, counts))


def main(url: str) -> None:
    print_header("Trees", "Tokens that the server read", "Over one tree", "Seconds")
    counts = []
    for sizes in (TREE_SIZES[-1:], TREE_SIZES):
        before = tokens_read_by(url)
        started = time.perf_counter()
        model = eagle.load(server=url, device="cpu", max_new_tokens=NEW_TOKENS)
        with tempfile.TemporaryDirectory() as folder:
            grid = {"nodes": list(sizes)}
            model.sweep(grid, bench_name="mt_bench", question_step=5, output_dir=folder)
        seconds = time.perf_counter() - started

        counts.append(tokens_read_by(url) - before)
        ratio = counts[-1] / counts[0]
        print_row(str(len(sizes)), f"{counts[-1]:,.0f}", f"{ratio:.2f}", f"{seconds:.0f}")


if __name__ == "__main__":
    main(sys.argv[1])
