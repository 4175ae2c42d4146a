"""Failed turns, paired runs and ranks."""

import sys
from pathlib import Path

import pytest
import torch

from eagle.engine.prefill import Prefill
from eagle.evaluation import stats
from eagle.evaluation.run.ranks import Ranks
from eagle.evaluation.run.runner import Run
from tests import support
from tests.support import ROOT, TOY_FLAGS, eagle, read_lines, refusal, write_lines


@pytest.fixture
def command(questions):
    return ["eval", *TOY_FLAGS, *questions, "--max-new-tokens", 6, "--answer-file", "a.jsonl"]


def break_down(monkeypatch, when):
    run = Prefill.run

    def fragile(prefill, max_tokens):
        if any(when(answer.request.prompt) for answer in prefill.batch.answers):
            raise torch.OutOfMemoryError("out of memory\nand advice")
        return run(prefill, max_tokens)

    monkeypatch.setattr(Prefill, "run", fragile)


@pytest.mark.parametrize("batch_size", [1, 3])
def test_a_turn_that_breaks_down_is_recorded_and_costs_no_other(command, monkeypatch, batch_size):
    break_down(monkeypatch, lambda prompt: prompt[-2:] == [6, 7])
    assert eagle(*command, "--batch-size", batch_size) == 0
    choices = [line["choices"][0] for line in read_lines("a.jsonl")]
    assert [choice["new_tokens"] for choice in choices] == [[6, 6], [6], [6]]
    failure = "turn 2 of question 9 broke down (out of memory; lower --batch-size, "
    failure += "--cache-tokens, --max-new-tokens, --context-length or --nodes)"
    assert [choice["failed"] for choice in choices] == [None, None, failure]
    summary = stats("a.jsonl")
    assert (summary["turns"], summary["failed_turns"], summary["new_tokens"]) == (4, 1, 24)


def test_a_dead_device_ends_the_run_and_is_not_recorded_as_failed_turns(
    command, monkeypatch, capsys
):
    seen = []
    with monkeypatch.context() as patches:
        break_down(patches, lambda prompt: seen.append(prompt[0]) or 40 in seen)
        assert "the device has stopped working" in refusal(capsys, *command)
    assert [line["question_id"] for line in read_lines("a.jsonl")] == [7]
    assert eagle(*command) == 0
    assert stats("a.jsonl")["turns"] == 6


def test_a_prompt_that_cannot_fit_fails_alone(command, capsys):
    assert eagle(*command, "--context-length", 8, "--paired") == 0
    assert "these questions will fail: b" in capsys.readouterr().err
    assert read_lines("a.jsonl")[1]["choices"][0]["turns"] == []
    assert stats("a.jsonl", "a-baseline.jsonl")["questions"] == 2


def test_a_paired_run_alternates_which_arm_goes_first(command, monkeypatch):
    order, answer = [], Run.answer
    monkeypatch.setattr(
        Run, "answer", lambda run, *a, **k: order.append(run.path.stem) or answer(run, *a, **k)
    )
    assert eagle(*command, "--base-file", "b.jsonl") == 0
    assert "".join(order) == "abbaab"
    summary = stats("a.jsonl", "b.jsonl")
    assert (summary["interleaved"], summary["identical_questions"]) == (True, 3)


def test_a_paired_run_resumes_each_arm_and_owns_up_to_the_gap(command):
    assert eagle(*command, "--question-end", 2) == 0
    before = Path("a.jsonl").read_bytes()
    assert eagle(*command, "--paired") == 0
    assert Path("a.jsonl").read_bytes().startswith(before)
    summary = stats("a.jsonl", "a-baseline.jsonl")
    assert (summary["questions"], summary["interleaved"]) == (3, False)
    assert "not interleaved" in summary["notes"][0]


def test_a_system_prompt_reaches_every_turn(command, toy):
    assert eagle(*command, "--system-prompt", "t70 t71") == 0
    first, second = (t["token_ids"] for t in read_lines("a.jsonl")[0]["choices"][0]["per_turn"])
    prompt = [70, 71, 9, 88, 8, *first, 3, 4]
    assert second == support.run(support.toy_engine(toy), prompt, 6).tokens


@pytest.mark.parametrize(
    "launcher",
    [
        [
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--local-addr",
            "127.0.0.1",
            "--nproc-per-node",
            2,
            "-m",
            "evaluation.gen_ea_answer",
        ],
        pytest.param(
            [ROOT / "evaluation/gen_ea_answer.py", "--num-gpus-total", 2], marks=pytest.mark.slow
        ),
    ],
    ids=["torchrun", "num-gpus-total"],
)
@pytest.mark.skipif(sys.platform == "win32", reason="torchrun does not run on Windows")
def test_two_ranks_finish_a_run_as_one_would(launcher):
    write_lines("asked.jsonl", [{"turns": [f"t{n} t5", "t6"]} for n in range(6)])
    flags = [*TOY_FLAGS, "--question-file", "asked.jsonl", "--max-new-tokens", 6, "--paired"]
    flags += ["--temperature", 0.8, "--kernels", "plain", "--answer-file"]
    assert eagle("eval", *flags, "alone.jsonl") == 0
    assert eagle("eval", *flags, "shared.jsonl", "--question-end", 1) == 0
    assert support.start(*launcher, *flags, "shared.jsonl").wait(timeout=200) == 0
    lines = read_lines("shared.jsonl")
    assert [line["question_id"] for line in lines] == [1, 2, 3, 4, 5, 6]
    assert [line["run"]["hardware"]["rank"] for line in lines] == [0, 0, 1, 0, 1, 0]
    assert eagle("equal", "shared.jsonl", "alone.jsonl") == 0
    assert stats("shared.jsonl", "shared-baseline.jsonl")["interleaved"]


@pytest.mark.parametrize(
    ("asked", "given"), [("cuda", "cuda:3"), ("cuda:1", "cuda:1"), ("cpu", "cpu")]
)
def test_each_rank_takes_its_own_gpu(monkeypatch, asked, given):
    ranks = Ranks()
    ranks.count = 4
    monkeypatch.setenv("LOCAL_RANK", "3")
    assert ranks.device(asked) == given
