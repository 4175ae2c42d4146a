"""Block verification, the exact contract of a lossless rule, and rules that read q."""

from dataclasses import replace

import pytest
import torch

from eagle import EagleError
from eagle.acceptance import AcceptRule, Verdict, longest_path, target_tokens
from eagle.acceptance.enumeration import CHAIN, FORK, enumerate_round
from eagle.acceptance.exact import ExactRule
from eagle.acceptance.integration import NotEnumerable
from eagle.acceptance.rejection import RejectionRule
from eagle.evaluation import difference
from eagle.registry import NamedObject
from eagle.testing import ContractError, check_plugin
from tests import support
from tests.support import RULES, TOY_FLAGS, eagle


class Biased(RejectionRule):
    """In 0.3% of the rounds it emits token 1, whatever the target says."""

    def __call__(self, tree, logits, sampler, noise):
        verdict = super().__call__(tree, logits, sampler, noise)
        is_fair = noise.independent("bias").uniform(1)[:, 0] >= 0.003
        return Verdict(verdict.last * is_fair, verdict.next_token.where(is_fair, 1), verdict.passed)


@pytest.mark.parametrize("parents", [CHAIN, FORK])
def test_block_is_exactly_lossless_and_accepts_more_than_rejection(parents):
    block, rejection = (enumerate_round(RULES[name], parents, 1) for name in ("block", "rejection"))
    assert max(block.distance, rejection.distance) < 5e-5
    assert block.accepted > rejection.accepted + 0.005


def test_block_is_lossless_on_children_that_were_not_sampled():
    rule = type("Picked", (type(RULES["block"]),), {"children": "likeliest"})()
    assert enumerate_round(rule, FORK).distance < 5e-5


def test_a_bias_of_three_thousandths_fails_the_contract():
    assert 0.001 < enumerate_round(Biased(), CHAIN).distance <= 0.00305
    with pytest.raises(ContractError, match=r"their total variation is 0\.00"):
        check_plugin(accept=Biased)


def test_block_passes_the_contract():
    assert "exact, by enumeration" in check_plugin(accept="block")[0]


def test_a_rule_that_walks_by_gumbel_noise_is_not_misjudged():
    with pytest.raises(NotEnumerable):
        enumerate_round(type("Walking", (ExactRule,), {"children": "likeliest"})(), FORK)


@pytest.mark.parametrize(
    "tree", ["[[0],[0,0],[0,0,0],[0,0,0,0]]", "[[0],[1],[0,0],[0,1],[1,0],[0,0,0],[1,0,0]]"]
)
def test_block_accepts_more_live_with_an_interval_above_zero(tree):
    asked = support.write_lines(
        "q.jsonl", [{"turns": [f"t{n % 96} t{n // 96}"]} for n in range(192)]
    )
    flags = [*TOY_FLAGS, "--question-file", asked, "--temperature", 1.5, "--tree-choices", tree]
    for rule in ("block", "rejection"):
        own = ["--accept", rule, "--answer-file", f"{rule}.jsonl", "--batch-size", 96]
        assert eagle("eval", *flags, *own, "--max-new-tokens", 64) == 0
    assert difference("block.jsonl", "rejection.jsonl")["intervals"]["tau_difference"][0] > 0


class Reading(AcceptRule):
    reads_q = True

    def __call__(self, tree, logits, sampler, noise):
        self.trees = [*getattr(self, "trees", []), replace(tree)]
        drawn = target_tokens(tree, logits, sampler, noise)
        return longest_path(tree, tree.tokens == tree.of_parents(drawn), drawn)


@pytest.mark.parametrize("tree", ["chain", "static", "dynamic", "pruned"])
def test_a_rule_reads_q_at_every_inner_node_of_any_tree(toy, tree):
    support.run(
        support.toy_engine(toy, tree, accept=NamedObject.of(rule := Reading())), [9, 88], 20
    )
    for each in (each for each in rule.trees if each.levels):
        drafted = each.drafted()
        torch.testing.assert_close(
            each.of_tokens(each.q)[drafted], each.own_scores().exp()[drafted]
        )
    assert max(each.levels for each in rule.trees) > 1
    with pytest.raises(EagleError, match="reads q"):
        support.toy_engine(toy, {"drafter": "eagle+lookup"}, accept=NamedObject.of(rule))
