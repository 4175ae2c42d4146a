"""Measure --adapt and --drafter memory on seeded streams (docs/reference/performance.md).

    python benchmarks/learning.py narrow    # or broad, changing, new-head or served

The first requests are answered eight at a time, only to be learnt from. The last 50 are answered
singly by every arm in turn, and the arm that learns goes on learning. No question set has them.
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
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from urllib.request import Request, urlopen

import eagle

NEW_TOKENS, TIMED, SEED = 96, 50, 31
CHAIN = {"tree": "chain", "levels": 4, "quantize_drafter": "int8"}
PAUSE = 0.5  # The seconds between two served requests.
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


def sql(generator: random.Random) -> str:
    table = generator.choice(list(_TABLES))
    columns = _TABLES[table].split()
    values = dict(zip("abc", generator.sample(columns, 3), strict=True))
    task = generator.choice(_QUERIES).format(n=generator.randint(2, 99), **values)
    return f"The table {table} has the columns {', '.join(columns)}. Write a SQL query that {task}."


def broad(generator: random.Random) -> str:
    a, b = generator.sample([each.strip() for each in _THINGS.split(",")], 2)
    return generator.choice(_FORMS).format(a=a, b=b, n=generator.randint(5, 12))


def stream(name: str, count: int, seed: int) -> list[str]:
    """No request comes twice. `changing` is narrow in its first half, and broad in its second."""
    generator, found = random.Random(seed), dict[str, None]()
    while len(found) < count:
        is_narrow = name == "narrow" or (name == "changing" and len(found) < count // 2)
        write: Callable[[random.Random], str] = sql if is_narrow else broad
        found[write(generator)] = None
    return list(found)


def compare(
    model: eagle.Model, prompts: list[str], arms: dict[str, Any], learning: dict[str, Any]
) -> None:
    """The arm that learns answers each request last, so that no arm has seen it."""
    engine, started = model.engine(**learning), time.perf_counter()

    def answer(own: Any, asked: list[str]) -> list[Any]:
        for prompt in asked:
            own.add_request(model.encode(prompt))
        done = list[Any]()
        while own.has_unfinished_requests:
            done += [each for each in own.step() if each.stop_reason]
        return done

    early = prompts[:-TIMED]
    taught = [each for n in range(0, len(early), 8) for each in answer(engine, early[n : n + 8])]
    # Every arm keeps its engine, and so the system prompt's cache. Only tau is read of the chains.
    engines = {name: model.engine(**options) for name, options in arms.items()}
    for own in (*engines.values(), engine):
        answer(own, ["Hello"])
    results = {name: list[Any]() for name in (*arms, "learning")}
    for prompt in prompts[-TIMED:]:
        for name, options in arms.items():
            own = model.engine(**options) if "ea_model_path" in options else engines[name]
            results[name] += answer(own, [prompt])
        results["learning"] += answer(engine, [prompt])
    first = next(iter(results.values()))
    for name, answers in results.items():
        tokens, rounds = sum(len(e.tokens) for e in answers), sum(len(e.rounds) for e in answers)
        speed = tokens / sum(each.wall_time for each in answers)
        same = sum(a.tokens == b.tokens for a, b in zip(answers, first, strict=True))
        print(f"{name}: tau {(tokens - TIMED) / rounds:.3f}, {speed:.1f} tokens/s, {same} the same")
    seconds = sum(each.learning_time or 0 for each in taught + results["learning"])
    version = results["learning"][-1].rounds[-1].version
    print(f"version {version}; {seconds:.0f} s of learning in {time.perf_counter() - started:.0f}")


def served(folder: Path) -> None:
    """The two servers take turns in blocks of requests, and the other one is stopped meanwhile."""
    import psutil

    prompts, times = stream("narrow", 80, SEED), [list[float](), list[float]()]
    with ExitStack() as stack:
        servers = []
        for flags in ([], ["--adapt", str(folder)]):
            command = [sys.executable, "-m", "eagle", "serve", "--port", "0", *flags]
            pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
            process = stack.enter_context(subprocess.Popen(command, text=True, **pipes))
            stack.callback(process.kill)
            found = (re.search(r"http://127\.0\.0\.1:\d+", line) for line in process.stdout or ())
            servers.append((psutil.Process(process.pid), next(filter(None, found))[0]))
        for start in range(0, len(prompts), 10):
            for number, (server, url) in enumerate(servers):
                servers[1 - number][0].suspend()
                server.resume()
                for prompt in prompts[start : start + 10]:
                    time.sleep(PAUSE)
                    times[number].append(first_token_time(url, prompt))
        version = json.loads((folder / "config.json").read_text())["eagle_tree"]["adapted"]
    without, own = (1000 * statistics.quantiles(each[-TIMED:], n=20)[-1] for each in times)
    medians = [f"{1000 * statistics.median(each[-TIMED:]):.0f}" for each in times]
    print(f"p95 TTFT {own:.0f} ms, and {without:.0f} without --adapt: {own / without:.2f}x")
    print(f"medians {medians[1]} and {medians[0]} ms; version {version['version']}")


def first_token_time(url: str, prompt: str) -> float:
    body = {"messages": [{"role": "user", "content": prompt}], "stream": True, "max_tokens": 48}
    headers, started = {"Content-Type": "application/json"}, time.perf_counter()
    with urlopen(
        Request(f"{url}/v1/chat/completions", json.dumps(body).encode(), headers)
    ) as reply:
        next(line for line in reply if re.search(rb'"content": ?"[^"]', line))
        seconds = time.perf_counter() - started
        reply.read()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=["narrow", "broad", "changing", "new-head", "served"])
    case = parser.parse_args().case
    with tempfile.TemporaryDirectory() as name:
        folder, arms = Path(name) / "head", dict[str, Any]()
        if case == "served":
            served(folder)
        elif case == "new-head":
            target = "HuggingFaceTB/SmolLM2-360M-Instruct"
            model = eagle.load(base_model_path=target, max_new_tokens=NEW_TOKENS)
            arms = {"plain": {"drafter": "none"}, "lookup": {"drafter": "lookup"}}
            compare(model, stream("narrow", 500 + TIMED, SEED), arms, {"adapt": folder})
        else:
            learning: dict[str, Any] = {"adapt": folder}
            if case == "narrow":
                arms = {"plain": {"drafter": "none"}, "the bundled head's chain": CHAIN}
                arms["the adapted head's chain"] = CHAIN | {"ea_model_path": folder}
                learning["drafter"] = "eagle+lookup+memory"
            model = eagle.load(max_new_tokens=NEW_TOKENS)
            compare(model, stream(case, 200, SEED), arms | {"the default": {}}, learning)


if __name__ == "__main__":
    main()
