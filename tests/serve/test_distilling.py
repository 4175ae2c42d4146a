"""`eagle distill` through a server, and on several ranks."""

import time
from pathlib import Path

import pytest

from tests import support
from tests.support import TOY_TARGET, conversation, eagle, read_lines, refusal, write_lines
from tests.train.stand_ins import StandIn
from tests.train.templates import TEMPLATES

GREEDY = ["distill", "--prompts", "prompts.jsonl", "--temperature", 0, "--max-new-tokens", 6]


@pytest.fixture(autouse=True)
def _prompts(monkeypatch):
    monkeypatch.setattr("eagle.train.client.FIRST_PAUSE", 0.001)
    rows = [conversation(f"t{n % 96} t{n // 96}", "old", "t3", "old") for n in range(150)]
    write_lines("prompts.jsonl", [*rows[:5], conversation("t1 " * 300), *rows[5:]])


def texts(path):
    return [(line["id"], line["messages"], line["decoded"]) for line in read_lines(path)]


def test_a_real_server_and_two_ranks_write_what_one_process_does_also_after_a_kill(serve, capfd):
    assert eagle(*GREEDY, *TOY_TARGET, "-o", "local.jsonl") == 0
    server, parts = serve(api_key="sk-secret", batch_size=16), Path("parts.jsonl")
    served = [*GREEDY, "--server", server.url, "--api-key", "sk-secret"]
    assert eagle(*served, "-o", "served.jsonl") == 0
    assert texts("served.jsonl") == texts("local.jsonl")

    killed = support.start("-m", "eagle", *served, "--batch-size", 1, "-o", parts)
    while not (parts.exists() and parts.stat().st_size) and killed.poll() is None:
        time.sleep(0.005)
    killed.kill()
    killed.wait()
    assert 0 < parts.read_text().count("\n") < 150
    capfd.readouterr()
    assert eagle(*served, "--num-gpus-total", 2, "-o", parts) == 0
    assert "holds 150 conversations; 1 were skipped" in capfd.readouterr().out
    assert parts.read_text() == Path("served.jsonl").read_text()
    assert "sk-secret" not in parts.read_text()
    assert "EAGLE_API_KEY" in refusal(capfd, *GREEDY, "--server", server.url, "-o", "no.jsonl")
    assert "made with a different" in refusal(capfd, *served, "-o", "local.jsonl")


class Thinker(StandIn):
    """It parses the thought out of each answer. A strict one refuses to return ids."""

    is_strict = False

    def reply(self, body, fault):
        if self.is_strict and "return_token_ids" in body:
            return 400, {"error": "unknown field"}
        tokenizer = support.byte_tokenizer()
        ids = {} if self.is_strict else {"token_ids": tokenizer.encode("<think>hm</think>so<|e|>")}
        message = {"content": "so", "reasoning": "hm"}
        return 200, {"choices": [{"message": message, "finish_reason": fault or "stop", **ids}]}


@pytest.mark.parametrize("is_strict", [False, True])
def test_thoughts_and_template_options_are_kept_through_faults(tiny, capsys, is_strict):
    with Thinker() as server:
        server.is_strict, server.fault = is_strict, {4: "drop", 6: 429, 8: "abort"}.get
        flags = ["distill", "--prompts", "prompts.jsonl", "--count", 5, "-o", "data.jsonl"]
        flags += ["--server", server.url, "--chat-template-kwargs"]
        assert eagle(*flags, '{"enable_thinking": true}') == 0
        assert "a different chat_template_kwargs" in refusal(capsys, *flags, "{}")
    asked = [body for body in server.bodies if "seed" in body]
    assert all(body["chat_template_kwargs"] and "max_tokens" not in body for body in asked)
    lines = read_lines("data.jsonl")
    assert {line["messages"][3]["reasoning_content"] for line in lines} == {"hm"}
    assert [len(line["decoded"]) for line in lines] == [0 if is_strict else 2] * 5
    Path("t.jinja").write_text(TEMPLATES["thought-dropping"])
    flags = [
        "--base-model-path",
        tiny().folder,
        "--chat-template",
        "t.jinja",
        "--data",
        "data.jsonl",
    ]
    assert eagle("check", *flags, "--plan") == 0
    trained = "<think> hm </think> so" if is_strict else "<think>hm</think>so"
    assert f"[[{trained}]]" in capsys.readouterr().err


def test_what_has_ended_is_kept_when_a_server_stays_down(capsys):
    with Thinker() as server:
        server.fault = lambda number: 500 if number > 7 else None
        flags = [
            *GREEDY,
            "--server",
            server.url,
            "--batch-size",
            1,
            "--count",
            9,
            "-o",
            "data.jsonl",
        ]
        printed = refusal(capsys, *flags, "--api-key", "sk-secret")
        assert "run the same command to resume" in printed
        assert "sk-secret" not in printed
        assert len(read_lines("data.jsonl")) == 3
        server.fault = lambda number: None
        assert eagle(*flags) == 0
        assert "cannot be sent" in refusal(capsys, *flags, "--suppress-token-ids", 3)
    assert [line["id"] for line in read_lines("data.jsonl")] == list(range(9))


def test_a_thought_is_not_cut_by_default_and_an_older_file_keeps_its_limit(tmp_path):
    model = support.TinyModel(tmp_path, "llama", max_position_embeddings=320)
    Path("t.jinja").write_text(TEMPLATES["thought-opening"])
    flags = ["distill", "--base-model-path", model.folder, "--prompts", "prompts.jsonl", "--count"]
    thinks = ["--chat-template", "t.jinja"]
    assert (
        eagle(*flags, 1, "-o", "plain.jsonl") == eagle(*flags, 1, *thinks, "-o", "long.jsonl") == 0
    )
    assert eagle(*flags, 1, *thinks, "-o", "old.jsonl", "--max-new-tokens", 256) == 0
    assert eagle(*flags, 2, *thinks, "-o", "old.jsonl") == 0
    ends = {
        n: read_lines(f"{n}.jsonl")[-1]["decoded"][0]["stop_reason"]
        for n in ("plain", "long", "old")
    }
    assert ends == {"plain": "max_new_tokens", "long": "context_limit", "old": "max_new_tokens"}
