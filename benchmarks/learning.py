"""Measure --adapt and --drafter memory on seeded streams of requests.

    python benchmarks/learning.py narrow    # or broad, changing, new-head or served

The first requests are answered eight at a time, only to be learnt from. The last 50 are answered
singly by each method, or *arm*, in turn, and the arm that learns goes on learning. None of the
requests is in a benchmark's questions. docs/reference/performance.md holds the results.
"""

import argparse
import json
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from urllib.request import Request, urlopen

import psutil

import eagle
from eagle.core.records import Generation
from eagle.engine.engine import Engine

NEW_TOKENS = 96
SEED = 31
NUM_TIMED = 50  # This many requests at the end of a stream are measured.
TEACHING_BATCH = 8  # The requests before those are answered this many at a time.
CHAIN = {"tree": "chain", "levels": 4, "quantize_drafter": "int8"}
PAUSE_SECONDS = 0.5  # A server is left idle for this long before each request.
SERVED_BLOCK = 10  # Each server answers this many requests before the other has its turn.

_TABLES = {
    "orders": "order_id customer_id total status created_at",
    "employees": "employee_id name department salary hired_on",
    "products": "product_id title price stock category",
    "tickets": "ticket_id assignee priority state opened_at",
    "flights": "flight_no origin destination delay departed_at",
    "invoices": "invoice_id vendor amount currency due_date",
}
_QUERIES = (
    "counts the rows for each {a}",
    "lists the {n} rows with the highest {a}",
    "finds the average {a} for each {b}",
    "selects {a} and {b} where {c} is greater than {n}",
    "deletes the rows whose {a} is missing",
)
_THINGS = """lighthouses,sourdough,glaciers,bees,chess openings,violins,tides,old maps,comets,tea,
bridges,owls,pottery,marathons,volcanoes,libraries,coral reefs,trains,calendars,mushrooms,kites,
deserts,printing,sleep,clocks,rivers,cheese,satellites,wolves,glass,jazz,salt,rainbows,wool"""
_FORMS = (
    "What is surprising about {a}?",
    "Write four lines of verse about {a} and {b}.",
    "Explain {a} to a child of {n}.",
    "Give me advice for a talk on {a}.",
    "Tell a very short story in which {a} meet {b}.",
    "How did {a} change over the centuries?",
    "Compare {a} with {b}.",
    "Write a note to a friend who has taken up {a}.",
)


def sql_request(generator: random.Random) -> str:
    table = generator.choice(list(_TABLES))
    columns = _TABLES[table].split()
    a, b, c = generator.sample(columns, 3)
    query = generator.choice(_QUERIES)
    task = query.format(a=a, b=b, c=c, n=generator.randint(2, 99))
    return f"The table {table} has the columns {', '.join(columns)}. Write a SQL query that {task}."


def open_question(generator: random.Random) -> str:
    things = [thing.strip() for thing in _THINGS.split(",")]
    a, b = generator.sample(things, 2)
    form = generator.choice(_FORMS)
    return form.format(a=a, b=b, n=generator.randint(5, 12))


def make_stream(name: str, count: int) -> list[str]:
    """Return `count` distinct requests.

    The stream "narrow" asks for SQL, and "broad" asks open questions. "changing" is narrow in its
    first half, and broad in its second.
    """
    generator = random.Random(SEED)
    prompts: list[str] = []
    while len(prompts) < count:
        is_narrow = name == "narrow" or (name == "changing" and len(prompts) < count // 2)
        prompt = sql_request(generator) if is_narrow else open_question(generator)
        if prompt not in prompts:
            prompts.append(prompt)
    return prompts


def answer_all(model: eagle.Model, engine: Engine, prompts: list[str]) -> list[Generation]:
    """Answer `prompts` as one batch, and return the answers in the order in which they end."""
    for prompt in prompts:
        engine.add_request(model.encode(prompt))
    finished = []
    while engine.has_unfinished_requests:
        finished += [answer for answer in engine.step() if answer.stop_reason]
    return finished


def compare(
    model: eagle.Model, prompts: list[str], arms: dict[str, Any], learning_options: dict[str, Any]
) -> None:
    """Teach a learner on the first `prompts`, and race it against the `arms` on the last ones."""
    learner = model.engine(**learning_options)
    started = time.perf_counter()
    teaching_prompts = prompts[:-NUM_TIMED]
    teaching_answers = []
    for start in range(0, len(teaching_prompts), TEACHING_BATCH):
        batch = teaching_prompts[start : start + TEACHING_BATCH]
        teaching_answers += answer_all(model, learner, batch)

    # An arm keeps its engine from one request to the next, and with it the system prompt's cache.
    engines = {name: model.engine(**options) for name, options in arms.items()}
    for engine in (*engines.values(), learner):
        answer_all(model, engine, ["Hello"])

    answers_by_arm: dict[str, list[Generation]] = {name: [] for name in (*arms, "learning")}
    for prompt in prompts[-NUM_TIMED:]:
        for name, options in arms.items():
            # The arm that uses the learner's head needs a new engine, to load its latest version.
            # That slows the arm down, but only its tau is of interest.
            engine = model.engine(**options) if "ea_model_path" in options else engines[name]
            answers_by_arm[name] += answer_all(model, engine, [prompt])
        # The learner answers last, so that no arm's head has been trained on this request.
        answers_by_arm["learning"] += answer_all(model, learner, [prompt])

    print_arms(answers_by_arm)
    learner_answers = teaching_answers + answers_by_arm["learning"]
    learning_seconds = sum(
        answer.learning_time for answer in learner_answers if answer.learning_time
    )
    version = learner_answers[-1].rounds[-1].version
    total_seconds = time.perf_counter() - started
    print(f"version {version}; {learning_seconds:.0f} s of learning in {total_seconds:.0f}")


def print_arms(answers_by_arm: dict[str, list[Generation]]) -> None:
    """Print each arm's tau and speed, and how many of its answers equal the first arm's."""
    reference = next(iter(answers_by_arm.values()))
    for name, answers in answers_by_arm.items():
        tokens = sum(len(answer.tokens) for answer in answers)
        rounds = sum(len(answer.rounds) for answer in answers)
        # Each answer's first token comes from the prefill, and not from a round.
        tau = (tokens - len(answers)) / rounds
        speed = tokens / sum(answer.wall_time for answer in answers)
        pairs = zip(answers, reference, strict=True)
        num_same = sum(answer.tokens == expected.tokens for answer, expected in pairs)
        print(f"{name}: tau {tau:.3f}, {speed:.1f} tokens/s, {num_same} the same")


def adapt_bundled_head(stream_name: str, head_folder: Path) -> None:
    """Let the bundled head learn from a stream, and compare it with the default method."""
    arms: dict[str, Any] = {}
    learning_options: dict[str, Any] = {"adapt": head_folder}
    if stream_name == "narrow":
        arms["plain"] = {"drafter": "none"}
        arms["the bundled head's chain"] = CHAIN
        arms["the adapted head's chain"] = CHAIN | {"ea_model_path": head_folder}
        learning_options["drafter"] = "eagle+lookup+memory"
    arms["the default"] = {}

    model = eagle.load(max_new_tokens=NEW_TOKENS)
    compare(model, make_stream(stream_name, 200), arms, learning_options)


def learn_new_head(head_folder: Path) -> None:
    """Learn a head from nothing, for a target that has none."""
    target = "HuggingFaceTB/SmolLM2-360M-Instruct"
    model = eagle.load(base_model_path=target, max_new_tokens=NEW_TOKENS)
    arms = {"plain": {"drafter": "none"}, "lookup": {"drafter": "lookup"}}
    compare(model, make_stream("narrow", 500 + NUM_TIMED), arms, {"adapt": head_folder})


class Server(NamedTuple):
    process: psutil.Process
    url: str


@contextmanager
def running_server(*flags: str) -> Iterator[Server]:
    """Run `eagle serve` on a free port. Its log gives the address."""
    command = [sys.executable, "-m", "eagle", "serve", "--port", "0", *flags]
    with subprocess.Popen(
        command, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as process:
        try:
            assert process.stdout is not None
            matches = (re.search(r"http://127\.0\.0\.1:\d+", line) for line in process.stdout)
            address = next(match for match in matches if match)
            yield Server(psutil.Process(process.pid), address[0])
        finally:
            process.kill()


def compare_servers(head_folder: Path) -> None:
    """Compare the time to the first token (TTFT) of a server with --adapt and one without."""
    prompts = make_stream("narrow", 80)
    plain_seconds = []
    adapting_seconds = []
    with running_server() as plain, running_server("--adapt", str(head_folder)) as adapting:
        for start in range(0, len(prompts), SERVED_BLOCK):
            block = prompts[start : start + SERVED_BLOCK]
            plain_seconds += time_first_tokens(plain, block, suspended=adapting)
            adapting_seconds += time_first_tokens(adapting, block, suspended=plain)
        config = json.loads((head_folder / "config.json").read_text())

    plain_median, plain_p95 = median_and_p95_ms(plain_seconds[-NUM_TIMED:])
    median, p95 = median_and_p95_ms(adapting_seconds[-NUM_TIMED:])
    version = config["eagle_tree"]["adapted"]["version"]
    print(f"p95 TTFT {p95:.0f} ms, and {plain_p95:.0f} without --adapt: {p95 / plain_p95:.2f}x")
    print(f"medians {median:.0f} and {plain_median:.0f} ms; version {version}")


def time_first_tokens(server: Server, prompts: list[str], suspended: Server) -> list[float]:
    """Return the TTFT of each prompt, while the other server is stopped and takes no CPU time."""
    suspended.process.suspend()
    server.process.resume()
    seconds = []
    for prompt in prompts:
        time.sleep(PAUSE_SECONDS)
        seconds.append(first_token_seconds(server.url, prompt))
    return seconds


def first_token_seconds(url: str, prompt: str) -> float:
    """Stream one answer to its end, and return the time until its first text arrived."""
    body = {"messages": [{"role": "user", "content": prompt}], "stream": True, "max_tokens": 48}
    headers = {"Content-Type": "application/json"}
    started = time.perf_counter()
    request = Request(f"{url}/v1/chat/completions", json.dumps(body).encode(), headers)
    with urlopen(request) as reply:
        # This waits for the first event whose content is not empty.
        next(line for line in reply if re.search(rb'"content": ?"[^"]', line))
        seconds = time.perf_counter() - started
        reply.read()
    return seconds


def median_and_p95_ms(seconds: list[float]) -> tuple[float, float]:
    p95 = statistics.quantiles(seconds, n=20)[-1]
    return 1000 * statistics.median(seconds), 1000 * p95


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=["narrow", "broad", "changing", "new-head", "served"])
    case = parser.parse_args().case

    with tempfile.TemporaryDirectory() as folder:
        head_folder = Path(folder) / "head"
        if case == "served":
            compare_servers(head_folder)
        elif case == "new-head":
            learn_new_head(head_folder)
        else:
            adapt_bundled_head(case, head_folder)


if __name__ == "__main__":
    main()
