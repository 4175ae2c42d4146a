"""The scripts that write training prompts and compare heads, and what they compare."""

import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import write_prompts

from benchmarks import compare_heads
from eagle.nn.weights import stored_tensors
from tests.support import TOY_TARGET, conversation, read_lines, refusal, write_lines

PLAN = """
minutes = 0.002
training = { eval_prompts = 0 }
tau = { tree = "chain", levels = 2, max-new-tokens = 12 }
speed = { max_new_tokens = 12 }

[heads]
copied = { copy_layers = [7] }
markov = { head = "markov_eagle_head:MarkovEagleHead" }
block = { head = "dspark", block_size = 3, markov_rank = 4 }
"""


def run_script(script, *arguments):
    return script.main(list(map(str, arguments)))


def test_a_comparison_trains_each_head_once_and_tabulates_it(data, conversations, capsys):
    def compare(plan):
        Path("plan.toml").write_text(plan)
        flags = ["--data", data, "--test-data", write_lines("test.jsonl", conversations[:3])]
        return run_script(compare_heads, "plan.toml", *flags, *TOY_TARGET)

    assert compare(PLAN.replace("block_size", "block")) == 2
    assert "for block has unknown options: block" in capsys.readouterr().err
    assert compare(PLAN) == 0
    table = capsys.readouterr().out
    assert [line.split()[1] for line in table.splitlines()[2:]] == ["copied", "markov", "block"]
    for name, steps in json.loads(Path("comparison/steps.json").read_text()).items():
        assert len(read_lines(f"comparison/{name}/training/metrics.jsonl")) == steps
    assert compare(PLAN) == 0
    assert capsys.readouterr().out == table
    assert compare(PLAN.replace("0.002", "0.003")) == 2
    assert "holds a comparison with other options" in capsys.readouterr().err


def test_a_seed_fixes_the_prompts_and_passages_bring_the_kinds_that_quote(capsys):
    def write(name, *flags):
        assert run_script(write_prompts, "-o", name, "--count", 3000, *flags) == 0
        return read_lines(name)

    first = write("a.jsonl")
    assert first == write("b.jsonl") != write("c.jsonl", "--seed", 1)
    assert {len(each["messages"]) for each in first} == {1, 2}
    passage = "It costs $5 or ${more}. " * 30
    answers = write_lines("answers.jsonl", [conversation("Why?", passage + "And th")])
    quoting = write("d.jsonl", "--passages", answers)
    new = {each["kind"] for each in quoting} - {each["kind"] for each in first}
    assert new == {"summary", "passage", "long"}
    for each in quoting:
        text = each["messages"][0]["content"]
        assert (passage.strip() in text) == (each["kind"] in new)
        assert "And th" not in text
    assert run_script(write_prompts, "-o", "a.jsonl", "--seed", 2) == 2
    assert "a.jsonl exists" in capsys.readouterr().err
    assert read_lines("a.jsonl") == first


FORMS = """
kinds.sums.first = ["Add $n and $n2 for $who. It costs $$$n."]
words.n = { least = 7, most = 7 }
words.who = ["Zoë"]
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_forms_of_ones_own_are_filled_however_they_were_saved(encoding):
    Path("forms.toml").write_text(FORMS, encoding, newline="\r\n")
    assert run_script(write_prompts, "-o", "a.jsonl", "--count", 1, "--forms", "forms.toml") == 0
    message = {"role": "user", "content": "Add 7 and 7 for Zoë. It costs $7."}
    assert read_lines("a.jsonl") == [{"kind": "sums", "messages": [message]}]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("$who", "$whom", "forms.toml: [words] has no entry for whom"),
        ("$$$n", "$5", "write it as $$"),
        ("Zoë", "a friend of $who2", "words.who refers to itself"),
        ("Zoë", "$passage", "give --passages"),
        ('["Zoë"]', "[]", "words.who"),
        ("least = 7", "least = 8", "in words.n, `least` is greater than `most`"),
        (
            "words.n",
            "words.n1 = ['1']\nwords.n",
            "rename words.n1: a final digit means another draw",
        ),
        (
            "words.n",
            "kinds.sums.second_turn = 0.5\nwords.n",
            "kinds.sums sets `second_turn`, so it needs forms in `second`",
        ),
        ("words.n", "kinds.sums.wieght = 2\nwords.n", "kinds.sums.wieght"),
        ("}", "", "not valid TOML"),
    ],
)
def test_forms_that_cannot_be_filled_are_refused(capsys, old, new, cause):
    Path("forms.toml").write_text(FORMS.replace(old, new), "utf-8")
    assert run_script(write_prompts, "-o", "a.jsonl", "--forms", "forms.toml") == 2
    assert cause in capsys.readouterr().err
    assert not Path("a.jsonl").exists()


@pytest.mark.parametrize("head", ["eagle3", "dflash"])
def test_a_copied_layer_has_the_targets_direction_and_a_new_layers_size(data, make_setup, head):
    setup = make_setup("--head", head, "--num-layers", 2, "--copy-layers", 3, 7)
    copied, new = (
        stored_tensors(each.initial_head()[0])["layers.1.mlp.up_proj.weight"]
        for each in (setup, make_setup("--head", head, "--num-layers", 2))
    )
    matrix, norm = (
        setup.target.layer_weight(7, name).float()
        for name in ("mlp.up_proj", "post_attention_layernorm")
    )
    torch.testing.assert_close(copied, F.normalize(matrix * norm, dim=(0, 1)) * new.norm())


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([8], "one layer from 0 to 7"),
        ([1, 2], "the head has 1"),
        ([1, "--head", "medusa"], "a head that has decoder layers"),
        ([1, "--backend", "transformers"], "--backend fast"),
        ([1, "--init-from", "bundled"], "not both"),
    ],
)
def test_layers_that_cannot_be_copied_are_refused(data, capsys, flags, cause):
    command = ["train", *TOY_TARGET, "--data", data, "--output-dir", "head"]
    assert cause in refusal(capsys, *command, "--copy-layers", *flags)
