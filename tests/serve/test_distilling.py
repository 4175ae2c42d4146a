"""`eagle distill` through a server, and on several ranks."""

import signal
from pathlib import Path

import pytest

from tests import support
from tests.support import TOY_TARGET, conversation, eagle, read_lines, refusal, write_lines
from tests.train.stand_ins import StandIn
from tests.train.templates import TEMPLATES

GREEDY = ["distill", "--prompts", "prompts.jsonl", "--temperature", 0, "--max-new-tokens", 6]
KILLED_AFTER_ONE_WRITE = """
import os, signal, sys
from eagle.cli.main import main
from eagle.train.distilling import run
append = run.append_records
def append_and_die(*arguments):
    append(*arguments)
    os.kill(os.getpid(), signal.SIGKILL)
run.append_records = append_and_die
main(sys.argv[1:])
"""


@pytest.fixture(autouse=True)
def _prompts(monkeypatch):
    monkeypatch.setattr("eagle.remote.client.FIRST_PAUSE", 0.001)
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

    killed = support.start("-c", KILLED_AFTER_ONE_WRITE, *served, "--batch-size", 1, "-o", parts)
    assert killed.wait() == -signal.SIGKILL
    assert len(read_lines(parts)) == 32
    capfd.readouterr()
    assert eagle(*served, "--num-gpus-total", 2, "-o", parts) == 0
    assert "holds 150 conversations; 1 was skipped" in capfd.readouterr().out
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


@pytest.mark.parametrize("is_served", [False, True])
def test_turns_that_do_not_fit_are_counted_and_named_also_on_resuming(serve, capsys, is_served):
    too_long = conversation("t1", "old", "t2 " * 300, "old", "t3")
    write_lines("prompts.jsonl", [conversation("t9", "old", "t3"), *[too_long] * 12])
    target = ["--server", serve().url] if is_served else TOY_TARGET
    for _ in ("the first run", "a run that resumes"):
        assert eagle(*GREEDY, *target, "-o", "data.jsonl") == 0
        printed = capsys.readouterr()
        assert "13 conversations, of which 12 ended early and leave 24 turns" in printed.out
        assert "prompts.jsonl, line 2: only 1 of its 3 turns were answered" in printed.err
        named = Path("data.jsonl.skipped.txt").read_text().splitlines()
        places = [f"prompts.jsonl, line {number}" for number in range(2, 14)]
        assert [row.partition(":")[0] for row in named] == places
        assert all("the prompt has" in row for row in named)
    assert [len(line["messages"]) for line in read_lines("data.jsonl")] == [4, *[2] * 12]


def test_a_cut_answer_is_counted_in_any_turn_and_by_its_cause(serve, capsys):
    write_lines("prompts.jsonl", [conversation("t9", "old", "t3 " * 10)])
    for name, target in {
        "local.jsonl": [*TOY_TARGET, "--context-length", 20],
        "served.jsonl": ["--server", serve(context_length=20).url],
    }.items():
        assert eagle(*GREEDY, *target, "-o", name) == 0
        printed = capsys.readouterr().err
        assert "the limit of tokens cut 1 of the 2 new answers" in printed
        assert "the end of the context cut 1 of the 2 new answers" in printed
    assert texts("served.jsonl") == texts("local.jsonl")


def test_a_servers_own_sampling_never_reaches_the_data(serve):
    sampled = ["distill", "--prompts", "prompts.jsonl", "--count", 4, "--max-new-tokens", 12]
    servers_own = {
        "sample_top_k": 1,
        "min_p": 0.9,
        "repetition_penalty": 5,
        "presence_penalty": 2,
        "frequency_penalty": 2,
        "no_repeat_ngram_size": 1,
        "min_new_tokens": 3,
        "stop": ["t5"],
        "stop_token_ids": [66],
        "bad_words": ["t2"],
        "logit_bias": {7: 50},
    }
    assert eagle(*sampled, "--server", serve().url, "-o", "plain.jsonl") == 0
    assert eagle(*sampled, "--server", serve(**servers_own).url, "-o", "other.jsonl") == 0
    assert texts("other.jsonl") == texts("plain.jsonl")


class Scripted(StandIn):
    """It answers "so" with three ids. `choice` and `usage` change that; it refuses `unknown`."""

    choice = None
    usage = 3
    unknown = ()

    def reply(self, body, fault):
        if any(name in body for name in self.unknown):
            return 400, {"error": "unknown field"}
        choice = {"message": {"content": "so"}, "finish_reason": "stop", "token_ids": [4, 5, 6]}
        usage = {"completion_tokens": self.usage}
        return 200, {"choices": [choice | (self.choice or {})], "usage": usage}

    def flags(self, *more, count=1):
        prompts = ["--prompts", "prompts.jsonl", "--count", count]
        return ["distill", *prompts, "--server", self.url, "-o", "data.jsonl", *more]


def test_every_field_that_vllm_would_take_from_the_model_is_sent():
    with Scripted() as server:
        assert eagle(*server.flags("--min-p", 0.1)) == 0
    expected = {"temperature": 0.7, "top_p": 0.9, "top_k": -1, "min_p": 0.1}
    expected |= {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
    assert {name: server.bodies[-1].get(name) for name in expected} == expected


def test_a_strict_server_gets_the_fields_that_it_knows_and_the_others_are_named(capsys):
    with Scripted() as server:
        server.unknown = ("top_k", "min_p")
        assert "unknown field" in refusal(capsys, *server.flags("--sample-top-k", 5))
        assert eagle(*server.flags()) == 0
        assert "refuses top_k, min_p, so its own defaults apply" in capsys.readouterr().err
        assert server.bodies[-1]["repetition_penalty"] == 1
        server.unknown = ()
        assert "a different neutral_fields" in refusal(capsys, *server.flags(count=2))


def test_a_file_from_before_every_field_was_sent_goes_on_as_it_began(capsys):
    with Scripted() as server:
        assert eagle(*server.flags()) == 0
        (line,) = read_lines("data.jsonl")
        line["made_with"] = {
            "server_model": "toy",
            "request": '{"temperature": 0.7, "top_p": 0.9}',
            "seed": 0,
            "chat_template_kwargs": None,
        }
        write_lines("data.jsonl", [line])
        assert eagle(*server.flags(count=2)) == 0
    assert "top_k" not in server.bodies[-1]
    assert "was begun with the server's own top_k" in capsys.readouterr().err
    assert [later["made_with"] for later in read_lines("data.jsonl")] == [line["made_with"]] * 2


@pytest.mark.parametrize(
    ("usage", "choice", "flags", "stop_reason"),
    [
        (3, {}, [], "eos"),
        (5, {}, [], None),  # Two ids were lost.
        (3, {"stop_reason": "END"}, ["--stop", "END"], "stop_string"),
        (3, {"stop_reason": None}, ["--stop", "END"], "eos"),
        (3, {}, ["--stop", "END"], None),  # The last id may be an EOS, or part of the stop string.
    ],
)
def test_ids_are_stored_only_if_they_are_whole(capsys, usage, choice, flags, stop_reason):
    with Scripted() as server:
        server.usage = usage
        server.choice = choice
        assert eagle(*server.flags(*flags)) == 0
    (line,) = read_lines("data.jsonl")
    whole = [{"token_ids": [4, 5, 6], "stop_reason": stop_reason}] * 2
    assert line["decoded"] == (whole if stop_reason else [])
    assert line["messages"][1]["content"] == "so"
    assert capsys.readouterr().err.count("without their ids") == (0 if stop_reason else 1)


def test_a_filtered_answer_is_skipped_and_not_stored_as_a_whole_one(capsys):
    with Scripted() as server:
        server.choice = {"finish_reason": "content_filter"}
        assert "line 1: the server's content filter" in refusal(capsys, *server.flags())


@pytest.mark.parametrize("stop", ["t66 t15", "t66 never"])
def test_a_real_server_gives_every_id_around_a_stop_string(serve, stop):
    """The answer begins "t2 t59 t66 t15". The server holds back what may start a stop string."""
    write_lines("prompts.jsonl", [conversation("t9 t88 t8")])
    flags = [*GREEDY, "--stop", stop]
    assert eagle(*flags, *TOY_TARGET, "-o", "local.jsonl") == 0
    assert eagle(*flags, "--server", serve(drafter="none").url, "-o", "served.jsonl") == 0
    assert texts("served.jsonl") == texts("local.jsonl")
    (decoded,) = read_lines("served.jsonl")[0]["decoded"]
    assert decoded["token_ids"][:4] == [2, 59, 66, 15]
    assert decoded["stop_reason"] == ("stop_string" if stop == "t66 t15" else "max_new_tokens")
