"""A broken plug-in gets an error that names the method or the shape, or fails its contract."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from bigram_drafter import BigramDrafter, Bigrams
from entropy_tree import EntropyTree
from gru_head import GruHead
from patience_schedule import PatienceSchedule
from top_k_rule import TopKRule

from eagle import EagleError
from eagle.acceptance import AcceptRule
from eagle.drafters.head import open_head
from eagle.testing import ContractError, check_plugin
from eagle.tree import TreePolicy
from tests.support import ROOT, TOY


def broken(base, **members):
    return type("Broken", (base,), {"__module__": __name__, **members})


def changed_tree(**changes):
    def grow(self, frontier, limits=None):
        tree = EntropyTree.grow(self, frontier, limits)
        return replace(tree, **{name: f(getattr(tree, name)) for name, f in changes.items()})

    return broken(EntropyTree, grow=grow)


def changed_verdict(**changes):
    def call(self, *arguments):
        verdict = TopKRule.__call__(self, *arguments)
        return replace(verdict, **{name: f(getattr(verdict, name)) for name, f in changes.items()})

    return broken(TopKRule, __call__=call)


def descend_outside(self, frontier, limits=None):
    tokens, _ = frontier.children(2)
    frontier.descend(torch.ones_like(tokens[:, 0]), tokens[:, 0])


@pytest.mark.parametrize(
    ("kind", "part", "cause"),
    [
        ("tree", TopKRule, "does not derive from TreePolicy"),
        ("tree", broken(TreePolicy), "does not define grow"),
        ("tree", broken(EntropyTree, grow=lambda self: None), r"grow\(.*frontier"),
        ("tree", broken(EntropyTree, grow=lambda *_: None), r"grow\(\) must return a Tree"),
        ("tree", broken(EntropyTree, __init__=lambda self: None), "levels must be an integer"),
        ("tree", broken(EntropyTree, grow=descend_outside), "parents outside the frontier"),
        ("tree", changed_tree(tokens=torch.Tensor.float), r"for tokens, but it must be \[1, "),
        ("tree", changed_tree(parents=lambda each: each + 1), "parent must come before"),
        ("tree", "entropy_tree:EntropyTree(height=3)", r"__init__\(\).*height"),
        ("accept", broken(AcceptRule), "does not define __call__"),
        ("accept", broken(TopKRule, __call__=lambda *_: 0), "must return a Verdict"),
        ("accept", changed_verdict(last=lambda each: each[:, None]), r"\[1, 1\].* for last"),
        ("accept", changed_verdict(last=lambda each: each + 99), "not a valid node"),
        ("accept", changed_verdict(next_token=lambda each: each - 99), "outside the vocabulary"),
        ("schedule", broken(PatienceSchedule, observe=lambda self: 0), r"observe\(.*outcome"),
        ("schedule", PatienceSchedule(max_levels=0), "levels must be an integer of at least 1"),
        ("head", broken(GruHead, forward=lambda s, t, e, h, n: h[0]), r"forward\(\) returned \[3"),
        ("head", broken(GruHead, readout=lambda s, h, n: h[..., :3]), r"the readout of level 0 is"),
        ("head", broken(GruHead, forward=lambda self, state: state), r"forward\(.*embeddings"),
        ("loss", lambda draft, target: draft.sum(), "one loss for each token"),
        ("loss", lambda draft, target: target.sum(-1), "no gradient"),
        ("loss", lambda draft: draft, r"function of \(draft_logits, target_logits\)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_error_names_the_method_or_the_shape(kind, part, cause):
    with pytest.raises(EagleError, match=cause):
        check_plugin(**{kind: part})


def test_a_rule_that_wrongly_claims_to_be_lossless_fails():
    with pytest.raises(ContractError, match="lossless: the prompt"):
        check_plugin(accept=broken(TopKRule, lossless=True))


def test_a_rule_that_is_wrong_only_when_sampling_fails():
    def call(self, tree, logits, sampler, noise):
        return TopKRule(1 if sampler.is_greedy else 2)(tree, logits, sampler, noise)

    with pytest.raises(ContractError, match="does not follow the target's distribution"):
        check_plugin(accept=broken(TopKRule, lossless=True, __call__=call))


def test_a_drafter_that_mixes_up_its_rows_fails():
    class Shared(Bigrams):
        def join(self, other):
            super().join(other)
            self.successors.reverse()

    drafter = broken(BigramDrafter, start=lambda self, rows, capacity: Shared(rows, 8))
    with pytest.raises(ContractError, match="batch equals single"):
        check_plugin(drafter=drafter)


def test_a_head_with_state_that_is_not_saved_fails():
    def init(self, config):
        GruHead.__init__(self, config)
        self.gain = 1 + torch.rand((), device="cpu").item()

    head = broken(GruHead, __init__=init, readout=lambda s, h, n: s.gain * s.decoder(h))
    with pytest.raises(ContractError, match="save and load"):
        check_plugin(head=head)


@pytest.mark.parametrize("taps", [(7,), (-1,), (3, 2), (2, 2)])
def test_a_drafters_taps_must_be_ascending_layers_of_the_target(taps):
    with pytest.raises(EagleError, match="must be ascending layers from 0 to 6"):
        check_plugin(drafter=broken(BigramDrafter, taps=taps))


def test_the_tutorials_head_fails_its_contract_if_it_reads_later_features():
    page = (ROOT / "docs/tutorials/write-a-head.md").read_text()
    source = page.split('```python title="summary_head.py"\n')[1].partition("```")[0]
    shift = "summary = summary.roll(1, dims=1)"
    assert shift in source
    Path("leaking_head.py").write_text(source.replace(shift, "pass"))
    with pytest.raises(ContractError, match="save and load"):
        check_plugin(head="leaking_head:SummaryHead")


def test_a_head_class_without_its_folder_is_told_to_give_one(toy, monkeypatch):
    monkeypatch.setattr("eagle.drafters.head._default_head", lambda target: str(TOY / "eagle1"))
    with pytest.raises(EagleError, match="give your head's folder as --ea-model-path"):
        open_head(toy, None, kind="gru_head:GruHead")
