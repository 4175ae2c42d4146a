"""Scheduling, failures, the log and the end of a server."""

import gc
import json
import re
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import httpx
import openai
import pytest

from eagle.engine.batch import Batch
from eagle.evaluation import stats
from eagle.models.tuned_decoder import TunedDecoder
from eagle.serve.jobs import Job
from tests.support import TOY_FLAGS, eagle, read_lines, refusal

PROMPT = "t9 t88 t8"


def test_the_log_explains_and_replays_real_traffic(serve, capsys):
    server = serve(answer_file="log.jsonl", tree="chain", trace_trees=True, prefill_chunk=2)
    replies = [server.chat(PROMPT), server.complete("t5", n=2, temperature=1, seed=3, stop="t2 ")]
    summary = stats("log.jsonl")
    assert [line["question_id"] for line in read_lines("log.jsonl")] == [
        reply.id.partition("-")[2] for reply in replies
    ]
    assert summary["new_tokens"] == sum(reply.usage.completion_tokens for reply in replies)
    assert 0 < summary["latency"]["ttft"]["p50"] <= summary["latency"]["ttft"]["p95"]
    assert eagle("replay", "log.jsonl", "--answer-file", "r.jsonl", *TOY_FLAGS, "--tree=chain") == 0
    assert stats("r.jsonl")["alpha"] == summary["alpha"]
    server.chat(PROMPT, extra_body={"speculate": False})
    assert stats("log.jsonl")["plain_requests"]["questions"] == 1
    assert eagle("stats", "log.jsonl") == eagle("report", "log.jsonl") == 0
    assert "TPOT" in capsys.readouterr().out
    assert ">TTFT<" in Path("report.html").read_text()


def test_another_runs_file_and_a_port_in_use_are_refused(serve, ours, capsys):
    flags = ["serve", *TOY_FLAGS, "--port"]
    assert "was made with a different" in refusal(capsys, *flags, 0, "--answer-file", "eagle.jsonl")
    server = serve()
    assert server.http.get("/health").status_code == 200
    assert "cannot listen on" in refusal(capsys, *flags, server.url.rpartition(":")[2])


def test_a_long_prompt_is_read_between_the_others_rounds(serve, monkeypatch):
    server, calls = serve(drafter="none", prefill_chunk=16), []
    server.complete("t1")
    forward, launch = TunedDecoder.forward, Batch.launch
    monkeypatch.setattr(
        TunedDecoder, "forward", lambda *a: calls.extend(a[1].counts[:1]) or forward(*a)
    )
    monkeypatch.setattr(Batch, "launch", lambda *own: calls.append("round") or launch(*own))
    with server.paused():
        short = server.complete("t1", max_tokens=40, stream=True)
        long = server.complete([5] * 70, stream=True)
    assert all(list(map(list, (short, long))))
    chunks = [n for n, call in enumerate(calls) if call == 16]
    assert len(chunks) == 4
    assert all("round" in calls[a:b] for a, b in pairwise(chunks))


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_disconnects_frees_its_row(serve, monkeypatch, stream):
    server = serve(answer_file="log.jsonl", batch_size=1)
    server.complete("t1")
    worker, cancelled = server.server.service.worker, threading.Event()
    cancel = worker.cancel
    with server.paused():
        connection = send_and_hold(server, {"prompt": PROMPT, "max_tokens": 200, "stream": stream})
        server.wait_for("num_requests_waiting", 1)
        monkeypatch.setattr(worker, "cancel", lambda job: (cancel(job), cancelled.set()))
        connection.close()
        assert cancelled.wait(60)
    assert server.complete(PROMPT).usage.completion_tokens == 12
    (turn,) = read_lines("log.jsonl")[1]["choices"][0]["per_turn"]
    assert (turn["stop_reason"], len(turn["token_ids"]) < 20) == ("abort", True)


def send_and_hold(server, body):
    data, port = json.dumps(body).encode(), int(server.url.rpartition(":")[2])
    connection = socket.create_connection(("127.0.0.1", port))
    head = (
        f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n"
    )
    connection.sendall(head.encode() + data)
    return connection


def test_one_failed_request_never_stops_the_others(serve, monkeypatch):
    server, launch = (
        serve(answer_file="log.jsonl", tree="chain", max_new_tokens=30),
        Batch.launch,
    )
    expected = server.complete(PROMPT, temperature=1, seed=1).choices[0].text

    def break_on_t13(self, ahead):
        if any(each.request.prompt == [13] and len(each.rounds) == 2 for each in self.answers):
            raise RuntimeError("planted")
        return launch(self)

    monkeypatch.setattr(Batch, "launch", break_on_t13)
    with server.paused():
        good = server.complete(PROMPT, temperature=1, seed=1, stream=True)
        bad = server.complete("t13", stream=True)
    assert "".join(chunk.choices[0].text for chunk in good) == expected
    with pytest.raises(openai.APIError, match="planted"):
        list(bad)
    with pytest.raises(openai.InternalServerError, match="planted"):
        server.complete("t13")
    assert (stats("log.jsonl")["turns"], stats("log.jsonl")["failed_turns"]) == (2, 2)


@pytest.mark.slow
def test_a_soak_answers_and_logs_each_good_request_once_in_flat_memory(serve, monkeypatch):
    monkeypatch.setattr("eagle.serve.service.MAX_PREFIXES", 16)
    monkeypatch.setattr("eagle.serve.exchanges.MAX_PREFIXES", 16)
    server = serve(answer_file="log.jsonl", batch_size=8, max_new_tokens=4, prefill_chunk=16)

    def ask(n):
        body = {"prompt": [1 + n % 90] * (1 + n % 23), "temperature": n % 2, "stream": n % 3 == 0}
        if n % 10 == 0:
            return send_and_hold(server, body | {"max_tokens": 200}).close()
        bad = {1: b'{"prompt": ', 2: json.dumps({"prompt": [1] * 300}).encode()}.get(n % 10)
        reply = server.http.post("/v1/completions", content=bad or json.dumps(body))
        assert reply.status_code == (400 if bad else 200)
        return None if bad else re.search("cmpl-([0-9a-f]+)", reply.text)[1]

    def objects_after(numbers):
        with ThreadPoolExecutor(8) as pool:
            answered.extend(filter(None, pool.map(ask, numbers)))
        server.wait_for("num_requests_running", 0)
        gc.collect()
        return gc.get_objects()

    answered = []
    before = len(objects_after(range(200)))
    after = objects_after(range(200, 1000))
    assert len(after) - before < 800  # This is under one object for each request.
    assert sum(type(each) is Job for each in after) < 20
    server.stop()
    logged = [line["question_id"] for line in read_lines("log.jsonl")]
    assert len({*answered}) == 700
    assert {*answered} <= {*logged}
    assert len(logged) == len({*logged}) <= 800
    assert stats("log.jsonl")["turns"] >= 700


def test_sigterm_ends_the_streams_and_leaves_the_log_whole():
    flags = [*TOY_FLAGS, "--port", 0, "--answer-file", "log.jsonl", "--batch-size", 1, "--nodes", 1]
    command = list(map(str, [sys.executable, "-m", "eagle", "serve", *flags]))
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        url = next(line.split()[-1] for line in process.stderr if line.startswith("serving"))
        body = {"prompt": PROMPT, "max_tokens": 250, "n": 16, "stream": True}
        with httpx.stream("POST", f"{url}/v1/completions", json=body, trust_env=False) as reply:
            lines = filter(None, reply.iter_lines())
            next(lines)
            process.send_signal(signal.SIGTERM)
            *events, done = lines
        assert (process.wait(60), done, process.stderr.read()) == (0, "data: [DONE]", "")
    assert json.loads(events[-1][6:])["choices"][0]["finish_reason"] == "abort"
    (line,) = read_lines("log.jsonl")
    assert (len(line["choices"]), stats("log.jsonl")["questions"]) == (16, 1)
