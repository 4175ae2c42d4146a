"""DFlash, DFlash 2 and DSpark. tests/engines/test_libraries.py compares their packages' logits."""

import itertools
import math
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from eagle import EagleError
from eagle.evaluation.analysis.metrics import Totals, pool
from eagle.heads.storage import StoredHead
from tests import support
from tests.support import TOY, TOY_TARGET, block_drafts, eagle, edit_json, random_block, refusal

CASES = support.read_lines(TOY / "expected-dflash.jsonl")
WINDOW = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
KINDS = {
    "dflash": ("dflash", {}),
    "reduced": ("dflash", {"vocabulary": torch.arange(1, 96, 2)}),
    "windowed": ("dflash", {"layer": WINDOW}),
    "dflash2": ("dflash2", {}),
    "vanilla": ("dspark", {"vocabulary": torch.arange(1, 96, 2), "enable_confidence_head": True}),
    "gated": ("dspark", {"markov_head_type": "gated"}),
    "rnn": ("dspark", {"markov_head_type": "rnn", "sample_from_anchor": False}),
}


def make(toy, name):
    kind, changes = KINDS[name]
    random_block("head", toy.target.shape, kind, **changes)


@pytest.mark.parametrize("case", CASES, ids=range(len(CASES)))
def test_every_round_equals_z_labs(toy, case):
    tree = {"tree": "chain", "levels": case["levels"]}
    engine = replace(support.make_engine(toy, TOY / "dflash", tree), traces=True)
    answer = support.run(engine, case["prompt"], len(case["output"]))
    assert answer.tokens == case["output"]
    assert [each.accepted for each in answer.rounds][: len(case["accepted"])] == case["accepted"]
    first = answer.rounds[0].tree
    assert first.tokens[1:] == case["first_draft"]
    own = first.probabilities[1:]
    assert own == pytest.approx(case["first_probabilities"], abs=2e-5)


def test_a_tree_accepts_more_than_its_chain(toy):
    def tau(**tree):
        engine = support.make_engine(toy, TOY / "dflash", tree)
        return pool(Totals.of(support.run(engine, case["prompt"], 64), 5) for case in CASES).tau

    assert tau(tree="best", nodes=20) > 1.05 * tau(tree="chain", levels=5)


def test_the_best_tree_holds_the_likeliest_paths(toy):
    levels = (
        block_drafts(toy, TOY / "dflash", [9, 88, 8, 2], [0] * 4).exp().topk(12).values.tolist()
    )
    paths = (itertools.product(*levels[:depth]) for depth in range(1, 5))
    best = sorted(map(math.prod, itertools.chain(*paths)), reverse=True)[:12]
    tree = {"tree": "best", "nodes": 12, "levels": 4}
    engine = replace(support.make_engine(toy, TOY / "dflash", tree), traces=True)
    tree, whole = support.run(engine, [9, 88, 8], 20).rounds[0].tree, [1.0]
    for own, parent in zip(tree.probabilities[1:], tree.parents[1:], strict=True):
        whole.append(own * whole[parent])
    drafted = whole[1:]
    assert sorted(drafted, reverse=True) == pytest.approx(best, rel=1e-3)


@pytest.mark.parametrize("name", KINDS)
def test_training_and_decoding_agree_and_the_output_is_exact(toy, name):
    make(toy, name)
    support.write_lines("d.jsonl", [support.conversation("t1 t2", support.words(range(45)))])
    assert eagle("check", *TOY_TARGET, "--ea-model-path", "head", "--data", "d.jsonl") == 0
    requests = [support.make_request([9, 88, 8], 20), support.make_request(list(range(30)), 9)]
    expected = [each.tokens for each in support.toy_engine(toy).generate(requests)]
    for tree in ("dynamic", "auto"):
        answers = support.make_engine(toy, "head", tree).generate(requests)
        assert [each.tokens for each in answers] == expected


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("layout", ["dflash", "speculators"])
def test_an_export_drafts_alike_or_is_refused(toy, name, layout, capsys):
    make(toy, name)
    if layout == "dflash" and name not in ("dflash", "windowed", "dflash2"):
        assert "use --to speculators" in refusal(
            capsys, "export", "head", "--to", layout, "-o", "o"
        )
        return
    assert eagle("export", "head", "--to", layout, "-o", "o") == 0
    before, after = (block_drafts(toy, each, list(range(12)), [3, 4, 5]) for each in ("head", "o"))
    assert torch.equal(before, after)


def test_a_markov_heads_children_depend_on_their_parent(toy):
    for name, depends in (("dflash", False), ("gated", True)):
        make(toy, name)
        first, second = (block_drafts(toy, "head", [1, 2, 3], [token]) for token in (4, 5))
        assert (not torch.equal(first[1], second[1])) == depends


def test_a_confidence_head_caps_the_best_guess(toy):
    head = random_block("head", toy.target.shape, "dspark", enable_confidence_head=True)
    head.confidence_head.proj.weight.zero_()
    head.confidence_head.proj.bias.fill_(-9)
    slot, logits, previous = torch.ones(1, 1, 32), torch.randn(1, 1, 96), torch.tensor([[3, 4]])
    guess = head.guess(slot, logits, previous, torch.zeros(1, 2, 8), None).log_probabilities
    assert guess.amax(-1).tolist() == [pytest.approx([-9, -9], abs=1e-3)]
    assert guess.argmax(-1).tolist() == [[logits.argmax()] * 2]


def test_levels_beyond_the_block_are_cut_with_a_warning(toy, caplog):
    engine = support.make_engine(toy, TOY / "dflash", {"total_token": 60, "depth": 7})
    assert engine.speculation.policy.levels == 5
    assert "drafts 5 levels at most, so the tree's 8 are cut" in caplog.text


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"dflash_config": {"mask_token_id": 9, "attention_value_scale": 2}}, "attention_value_sc"),
        ({"dflash_config": {"target_layer_ids": [1, 3, 5]}}, "json: mask_token_id is missing"),
        ({"dflash_config": {"mask_token_id": 96}}, "mask_token_id must be a token"),
        ({"dflash_config": [1]}, r"head/config.json: dflash_config must be an object, .* \[1\]"),
        ({"block_size": "8"}, 'block_size must be a positive integer, but it is "8"'),
        (
            {"dflash_config": {"mask_token_id": 9, "target_layer_ids": [1, 3, 9]}},
            "ascending layers",
        ),
        ({"dflash_config": {"mask_token_id": 9}}, r"fc.weight is \[32, 96\], not \[32, 64\]"),
        ({"attn_logit_softcapping": 30}, "has attn_logit_softcapping: 30"),
        ({"vocab_size": 128}, "does not fit this target: its vocab_size is 128"),
        ({"block_size": 1}, "a block must draft 1 to 64 tokens"),
    ],
)
def test_a_config_that_cannot_be_applied_is_refused(toy, changes, cause):
    shutil.copytree(TOY / "dflash", "head")
    edit_json(Path("head/config.json"), **changes)
    with pytest.raises(EagleError, match=cause):
        StoredHead("head", toy.target.shape)


def test_an_unknown_key_of_speculators_is_refused(toy):
    make(toy, "gated")
    edit_json(Path("head/config.json"), markov_temperature=2)
    with pytest.raises(
        EagleError, match="has markov_temperature, which no block head here applies"
    ):
        StoredHead("head", toy.target.shape)
