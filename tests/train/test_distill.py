from pathlib import Path

import pytest

from tests import support
from tests.support import (
    TOY_TARGET,
    conversation,
    eagle,
    make_request,
    read_lines,
    refusal,
    words,
    write_lines,
)

REWRITE = ["distill", *TOY_TARGET, "--prompts", "prompts.jsonl", "--max-new-tokens", 6]


@pytest.fixture
def invent(tiny):
    limits = ["--max-prompt-tokens", 8, "--max-new-tokens", 8]
    return ["distill", "--base-model-path", tiny().folder, "--device", "cpu", *limits]


def test_every_answer_is_the_targets_own_after_the_rewritten_history(toy, capsys):
    rows = [conversation("t9 t88 t8", "old", "t3", "old"), {"prompt": "t5"}, {"text": "t1 t2"}]
    write_lines("prompts.jsonl", [*rows, conversation("t1 " * 300)])
    assert eagle(*REWRITE, "--temperature", 0, "-o", "data.jsonl") == 0

    def answer(prompt):
        return support.toy_engine(toy).generate([make_request(prompt, 6)])[0].tokens

    first = answer([9, 88, 8])
    second = answer([9, 88, 8, *first, 3])
    assert [line["messages"] for line in read_lines("data.jsonl")] == [
        conversation("t9 t88 t8", words(first), "t3", words(second))["messages"],
        conversation("t5", words(answer([5])))["messages"],
    ]
    printed = capsys.readouterr()
    assert "holds 2 conversations; 2 were skipped" in printed.out
    assert "prompts.jsonl, line 4: the prompt has 300 tokens" in printed.err


def test_with_no_data_two_commands_give_a_head(invent, tiny):
    assert eagle(*invent, "--count", 6, "-o", "data.jsonl") == 0
    prompts = {line["messages"][0]["content"] for line in read_lines("data.jsonl")}
    assert len(prompts) == 6
    assert all(prompts)
    flags = ["--data", "data.jsonl", "--output-dir", "head", "--max-steps", 2, "--eval-tokens", 4]
    assert eagle("train", "--base-model-path", tiny().folder, *flags) == 0
    assert read_lines("head/training/metrics.jsonl")[-1]["held_out"]["tau"] >= 1


def test_a_rerun_resumes_whatever_the_batch_size(invent):
    assert eagle(*invent, "--count", 7, "-o", "whole.jsonl") == 0
    assert eagle(*invent, "--count", 4, "--batch-size", 3, "-o", "parts.jsonl") == 0
    parts = Path("parts.jsonl")
    parts.write_bytes(parts.read_bytes()[:-30])  # as a kill may leave it
    assert eagle(*invent, "--count", 7, "--batch-size", 2, "-o", parts) == 0
    assert parts.read_text() == Path("whole.jsonl").read_text()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--seed", 1], "a different seed"),
        (["--prompts", "other.jsonl"], "answers different prompts from other.jsonl, line 1"),
        (["-o", "prompts.jsonl"], "was not written by"),
    ],
)
def test_another_runs_file_is_refused_and_untouched(capsys, flags, cause):
    write_lines("prompts.jsonl", [conversation("t1")])
    write_lines("other.jsonl", [conversation("t2"), conversation("t3")])
    assert eagle(*REWRITE, "-o", "data.jsonl") == 0
    before = {file: file.read_bytes() for file in Path().glob("*.jsonl")}
    assert cause in refusal(capsys, *REWRITE, "-o", "data.jsonl", *flags)
    assert before == {file: file.read_bytes() for file in before}


def test_a_template_that_opens_no_turn_asks_for_prompts(capsys):
    assert "give --prompts" in refusal(capsys, "distill", *TOY_TARGET, "-o", "data.jsonl")


@pytest.mark.parametrize("head", ["eagle1", "eagle3"])
def test_training_finds_the_features_that_distilling_kept(invent, tiny, head, capsys):
    kept = ["--feature-dir", "features", "--feature-dtype", "float32"]
    flags = ["--count", 5, "--batch-size", 2, "-o", "data.jsonl", "--taps", 0, 1, 2]
    assert eagle(*invent, *kept, *flags) == 0
    shards = list(Path("features").iterdir())
    train = ["train", "--base-model-path", tiny().folder, "--data", "data.jsonl", "--head", head]
    train += ["--max-steps", 2, "--eval-prompts", 0, *["--taps", 0, 2] * (head == "eagle3")]
    assert eagle(*train, *kept, "--output-dir", "kept") == 0
    assert "capturing" not in capsys.readouterr().err
    assert list(Path("features").iterdir()) == shards
    assert eagle(*train, "--features", "online", "--output-dir", "anew") == 0
    ours, anew = (read_lines(f"{name}/training/metrics.jsonl")[0] for name in ("kept", "anew"))
    assert ours["loss"] == pytest.approx(anew["loss"], rel=1e-4)


def test_taps_are_checked_before_anything_is_written(invent, capsys):
    assert "--taps needs --feature-dir" in refusal(capsys, *invent, "-o", "a.jsonl", "--taps", 1)
    flags = ["-o", "a.jsonl", "--feature-dir", "features", "--taps", 7]
    assert "ascending layers from 0 to 2" in refusal(capsys, *invent, *flags)
    assert set(Path().iterdir()) <= {Path("cache")}
