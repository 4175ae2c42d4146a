"""`replay`, `sweep`, `tune`, `oracle` and `doctor` get from a server what they would compute."""

import json
from pathlib import Path

import pytest

from eagle.evaluation import stats
from tests.hosted.test_evaluation import fine_tuned, live, many_questions, rounds_in
from tests.support import TOY, TOY_TARGET, eagle, read_lines, refusal

HEAD = ["--ea-model-path", TOY / "eagle3"]
SHORT = ["--max-new-tokens", 12]


@pytest.fixture
def answers(vllm, questions):
    flags = [*questions, *SHORT, "--drafter", "none", "--answer-file", "plain.jsonl"]
    assert eagle("eval", *vllm.flags, *flags) == 0
    return "plain.jsonl"


def report(capsys, *command):
    capsys.readouterr()
    assert eagle(*command, "--json") == 0
    return json.loads(capsys.readouterr().out)


def test_a_replay_needs_only_one_of_the_server_and_the_whole_target(vllm, questions, answers):
    tree = [*HEAD, "--nodes", 8]
    expected = rounds_in(live(*questions, *SHORT, *tree))
    cases = [(answers, vllm.connection), (answers, TOY_TARGET), ("live.jsonl", vllm.flags)]
    for number, (source, target) in enumerate(cases):
        assert eagle("replay", source, *target, *tree, "--answer-file", f"{number}.jsonl") == 0
        assert rounds_in(f"{number}.jsonl") == expected


def test_a_replay_refuses_a_server_that_did_not_write_the_text(vllm, answers, capsys):
    command = ["replay", answers, *vllm.connection, *HEAD, "--answer-file", "out.jsonl"]
    assert "cannot be used with --server" in refusal(capsys, *command, "--predict")
    vllm.load(fine_tuned())
    assert "another model than the one that plain.jsonl" in refusal(capsys, *command)


def test_a_servers_sampled_text_is_always_drafted_greedily(vllm, questions):
    flags = [*questions, *SHORT, *HEAD, "--nodes", 8, "--temperature", 1]
    assert eagle("eval", *vllm.flags, *flags, "--answer-file", "0.jsonl") == 0
    for number in (1, 2):  # The second is a replay of a replay.
        output = ["--answer-file", f"{number}.jsonl"]
        assert (
            eagle("replay", f"{number - 1}.jsonl", *TOY_TARGET, *HEAD, "--nodes", 8, *output) == 0
        )
        assert rounds_in(f"{number}.jsonl") == rounds_in("0.jsonl")


def test_ten_trees_make_the_server_read_no_more_than_one_tree(vllm, questions):
    tokens_read = []
    for count in (1, 10):
        Path("grid.toml").write_text(f"[grid]\nnodes = {list(range(8, 8 + count))}")
        vllm.bodies.clear()
        flags = [*vllm.flags, *questions, *SHORT, *HEAD, "-o", f"runs{count}"]
        assert eagle("sweep", "grid.toml", "--replay", *flags) == 0
        tokens_read.append(vllm.tokens_read)
    assert tokens_read[0] == tokens_read[1]

    (file,) = Path("runs10").glob("*nodes-17-*.jsonl")
    assert rounds_in(file) == rounds_in(live(*questions, *SHORT, *HEAD, "--nodes", 17))
    assert stats(file).get("predicted_speedup") is None
    assert "Replayed runs, by tau" in Path("runs10/report.html").read_text()


def test_tune_and_oracle_find_what_they_find_locally(vllm, answers, capsys):
    oracle = ["oracle", answers, *HEAD, "--nodes", 6]
    assert report(capsys, *oracle, *vllm.connection) == report(capsys, *oracle, *TOY_TARGET)

    tune = ["tune", answers, *HEAD, "-o", "tree.json"]
    assert "give --nodes" in refusal(capsys, *tune, *vllm.connection)
    hosted = report(capsys, *tune, "--nodes", 6, *vllm.connection)
    local = report(capsys, *tune, "--nodes", 6, *TOY_TARGET)
    assert (hosted["paths"], hosted["tau"], hosted["speedup"]) == (
        local["paths"],
        local["tau"],
        None,
    )
    assert eagle(*tune, "--nodes", 6, *vllm.connection) == 0


@pytest.mark.parametrize("has_every_layer", [True, False])
def test_the_doctor_tries_the_taps_that_the_server_has(vllm, capsys, has_every_layer):
    vllm.taps = list(range(9)) if has_every_layer else [0, 1, 2, 8]
    doctor = ["doctor", *many_questions(4), *SHORT, *HEAD, "--taps", 0, 1, 2]
    hosted = report(capsys, *doctor, *vllm.flags)
    local = report(capsys, *doctor, *TOY_TARGET)
    assert hosted["tau"] == local["tau"]
    if has_every_layer:
        assert hosted == local
    else:
        assert hosted["tried"]["taps"] == 1 < local["tried"]["taps"]


def test_an_ambiguous_head_is_read_in_the_way_that_the_servers_taps_allow(vllm, questions):
    config = json.loads((TOY / "eagle3" / "config.json").read_text())
    Path("head").mkdir()
    for file in (TOY / "eagle3").iterdir():
        (Path("head") / file.name).write_bytes(file.read_bytes())
    config["eagle_config"] = {"eagle_aux_hidden_state_layer_ids": [1, 3, 4]}
    Path("head/config.json").write_text(json.dumps(config))

    vllm.taps = list(range(9))
    flags = [*questions, *SHORT, "--ea-model-path", "head", "--nodes", 8]
    assert eagle("eval", *vllm.flags, *flags, "--answer-file", "hosted.jsonl") == 0
    assert read_lines("hosted.jsonl")[0]["run"]["options"]["taps"] == [2, 4, 5]
