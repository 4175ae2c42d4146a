import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from eagle.core.tree import Tree
from eagle.core.tree_mask import TreeMask
from eagle.evaluation.analysis.equality import Comparison
from eagle.evaluation.run.ties import TieJudge
from eagle.options import TargetOptions
from tests.support import (
    TOY,
    TOY_FLAGS,
    TOY_TARGET,
    eagle,
    foreign,
    read_lines,
    refusal,
    write_lines,
)


@pytest.fixture
def equal(capsys):
    def run(*arguments):
        capsys.readouterr()
        status = eagle("equal", *arguments, "--json")
        return status, json.loads(capsys.readouterr().out)

    return run


def change_token(line, turn, position, token):
    choice = line["choices"][0]
    ids = choice["per_turn"][turn]["token_ids"]
    ids[position] = token
    choice["turns"][turn] = " ".join(f"t{each}" for each in ids)


def test_the_same_output_is_equal(ours, capsys):
    assert eagle("equal", "eagle.jsonl", "plain.jsonl") == 0
    assert capsys.readouterr().out == "equal: all 3 answers\n"


def test_only_the_first_divergence_of_an_answer_is_given(ours, equal, capsys):
    lines = read_lines("plain.jsonl")
    was = lines[2]["choices"][0]["per_turn"][1]["token_ids"][4]
    change_token(lines[2], 1, 4, was + 1)
    change_token(lines[2], 2, 0, 95)
    status, result = equal("eagle.jsonl", write_lines("other.jsonl", lines[::-1]))
    (found,) = result["divergences"]
    assert (status, found["question_id"], found["turn"], found["token"]) == (1, 9, 2, 4)
    assert (found["token_ids"], found["verdict"]) == ([was, was + 1], None)
    assert eagle("equal", "eagle.jsonl", "other.jsonl", *TOY_TARGET, "--allow-ties") == 1
    assert "question 9, choice 0, turn 2, token 4: a REAL difference" in capsys.readouterr().out


@pytest.mark.parametrize("kept", [lambda text: text[:-40], lambda text: text[: text.rindex("\n{")]])
@pytest.mark.parametrize("other", ["plain.jsonl", "cut.jsonl"])
def test_a_truncated_file_is_never_equal_even_to_itself(ours, equal, kept, other):
    Path("cut.jsonl").write_text(kept(Path("eagle.jsonl").read_text()))
    for files in (["cut.jsonl", other], [other, "cut.jsonl"]):
        status, result = equal(*files, *TOY_TARGET, "--allow-ties")
        assert (status, result["divergences"]) == (1, [])
        assert "cut.jsonl" in result["problems"][0]


def test_an_answer_that_is_cut_off_or_missing_is_a_real_difference(ours, questions, equal):
    for flags in (["--max-new-tokens", 5], ["--max-new-tokens", 12, "--num-choices", 2]):
        assert eagle("eval", *TOY_FLAGS, *questions, *flags, "--answer-file", len(flags)) == 0
        status, result = equal("plain.jsonl", len(flags), *TOY_TARGET, "--allow-ties")
        assert (status, [each["verdict"] for each in result["divergences"]]) == (1, ["real"] * 3)


def test_foreign_files_are_compared_by_text_and_judged_with_their_questions(ours, equal):
    text = read_lines("plain.jsonl")[0]["choices"][0]["turns"][0]
    counts = {"new_tokens": [1, 1]}
    files = (
        foreign("a", turns=[text, "t1"], **counts),
        foreign("b", turns=["t90 t3", "t1"], **counts),
    )
    assert "give --question-file" in equal(*files, *TOY_TARGET)[1]["divergences"][0]["reason"]
    write_lines("asked.jsonl", [{"question_id": 81, "turns": ["t9 t88 t8", "t3"]}])
    (found,) = equal(*files, *TOY_TARGET, "--question-file", "asked.jsonl")[1]["divergences"]
    assert (found["character"], found["token"], found["verdict"]) == (1, None, "real")


@pytest.mark.parametrize(
    ("dtype", "temperature"),
    [
        ("float32", 0),
        ("bfloat16", 0.7),  # The coarsest type is the likeliest to pass a bug off as a tie.
        pytest.param("float32", 0.7, marks=pytest.mark.slow),
        pytest.param("float16", 0, marks=pytest.mark.slow),
        pytest.param("float16", 0.7, marks=pytest.mark.slow),
        pytest.param("bfloat16", 0, marks=pytest.mark.slow),
    ],
)
def test_a_planted_mask_bug_is_not_classed_as_a_tie(
    questions, equal, monkeypatch, dtype, temperature
):
    flags = [
        *TOY_FLAGS,
        *questions,
        "--max-new-tokens",
        30,
        "--dtype",
        dtype,
        "--temperature",
        temperature,
    ]
    assert eagle("eval", *flags, "--drafter", "none", "--answer-file", "plain.jsonl") == 0
    # A causal mask in place of the tree's: a node also sees its elder siblings.
    monkeypatch.setattr(
        Tree, "mask", lambda t: TreeMask(t.depths, torch.ones_like(t.ancestors).tril())
    )
    assert eagle("eval", *flags, "--nodes", 30, "--answer-file", "buggy.jsonl") == 0
    status, result = equal("buggy.jsonl", "plain.jsonl", *TOY_TARGET, "--allow-ties")
    assert status == 1
    verdicts = {each["verdict"] for each in result["divergences"]}
    # Half precision is so coarse that some answers part at a near-tie, with or without the bug.
    assert verdicts == {"real"} or (dtype.endswith("16") and verdicts == {"real", "tie"})


def test_two_tokens_within_rounding_are_a_tie_in_half_precision_only(questions, equal):
    """Token 95's output row becomes almost that of token 2, the toy's first answer."""
    target = Path(shutil.copytree(TOY / "target", "target"))
    (shard,) = (
        file for file in target.glob("*.safetensors") if "lm_head.weight" in load_file(file)
    )
    weights = {name: tensor.clone() for name, tensor in load_file(shard).items()}
    weights["lm_head.weight"][95] = weights["lm_head.weight"][2] * (1 - 1e-4)
    save_file(weights, shard)
    model = ["--base-model-path", target, "--device", "cpu"]
    for dtype, verdict in (("float16", "tie"), ("float32", "real")):
        flags = ["--drafter", "none", "--dtype", dtype, "--max-new-tokens", 3, "--question-end", 1]
        assert eagle("eval", *model, *questions, *flags, "--answer-file", dtype) == 0
        (line,) = read_lines(dtype)
        change_token(line, 0, 0, {2: 95, 95: 2}[line["choices"][0]["per_turn"][0]["token_ids"][0]])
        files = dtype, write_lines("swapped.jsonl", [line])
        status, result = equal(*files, *model)
        (found,) = result["divergences"]
        assert (status, found["verdict"]) == (1, verdict)
        assert 0 < found["gap"] == found["top2_gap"] < 0.01
        assert equal(*files, *model, "--allow-ties")[0] == (verdict == "real")


def test_a_sampled_token_is_judged_with_its_noise(questions):
    flags = [*TOY_FLAGS, *questions, "--max-new-tokens", 9, "--temperature", 5]
    assert eagle("eval", *flags, "--answer-file", "a.jsonl") == 0
    lines = read_lines("a.jsonl")
    drawn = lines[0]["choices"][0]["per_turn"][1]["token_ids"][6]
    comparisons = []
    for other in {*range(96)} - {drawn}:
        change_token(lines[0], 1, 6, other)
        comparisons.append(Comparison(Path("a.jsonl"), write_lines("b.jsonl", lines), {}))
    referee = TieJudge(TargetOptions(str(TOY / "target"), device="cpu"), comparisons[0].options)
    verdicts = [referee.judge(each.divergences[0]) for each in comparisons]
    # Only if the drawn token is the best again is the runner-up's gap the smallest of all.
    assert sum(each["gap"] == each["top2_gap"] for each in verdicts) == 1


def test_another_target_cannot_judge(ours, tiny, capsys):
    lines = read_lines("plain.jsonl")
    change_token(lines[0], 0, 1, 95)
    files = "eagle.jsonl", write_lines("other.jsonl", lines)
    assert "has other weights" in refusal(
        capsys, "equal", *files, "--base-model-path", tiny().folder
    )
