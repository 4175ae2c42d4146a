"""Why a round ends, and its traced tree."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from eagle.core.sampling import Sampler
from eagle.core.tree import Tree
from eagle.tree.dynamic import DynamicTree
from eagle.tree.static import StaticTree
from tests import support
from tests.support import EXACT, TOY, chain, make_request, run, scripted, toy_engine

PROMPT = [9, 88, 8]


@pytest.fixture(scope="module")
def text(toy):
    return PROMPT + run(toy_engine(toy), PROMPT, 60).tokens


@pytest.mark.parametrize(
    ("policy", "rank", "ending"),
    [
        (chain(2), 0, "tree_ended"),
        (chain(2), 1, "not_among_children"),
        (StaticTree([[0], [1], [0, 0]]), 1, "tree_ended"),
        (DynamicTree(levels=2, nodes=3, width=3), 2, "pruned"),
        (DynamicTree(levels=2, nodes=3, width=3), 3, "not_among_children"),
        (DynamicTree(levels=2, nodes=9, width=3, min_probability=0.2), 2, "pruned"),
        (DynamicTree(levels=2, nodes=9, width=3, min_probability=0.9), 0, "pruned"),
        (DynamicTree(levels=3, nodes=9, width=3, min_to_expand=0.9), 0, "tree_ended"),
    ],
)
def test_a_round_says_what_became_of_the_right_token(toy, text, policy, rank, ending):
    rounds = run(scripted(toy_engine(toy), [text], policy, lambda _: rank), PROMPT, 13).rounds
    assert {each.ended_by for each in rounds[:-1]} == {ending}
    assert rounds[-1].ended_by == "stopped"


def test_an_eos_among_the_accepted_drafts_is_no_rejection(toy, text):
    engine = toy_engine(toy, stop_token_ids=(text[5],))
    (only,) = run(scripted(engine, [text], chain(4), lambda at: int(at == 7)), PROMPT, 30).rounds
    assert (only.accept_length, only.ended_by) == (2, "stopped")


def test_only_tokens_that_the_head_cannot_draft_are_outside_its_vocabulary(toy, tmp_path):
    support.random_head(tmp_path / "head", toy.target.shape, torch.arange(0, 96, 2))
    generation = run(support.make_engine(toy, tmp_path / "head", "chain"), PROMPT, 30)
    position, found = 0, set()
    for each in generation.rounds[:-1]:
        position += each.accept_length
        found.add((generation.tokens[position] % 2, each.ended_by))
    assert found == {(1, "outside_vocabulary"), (0, "not_among_children")}


def test_a_draft_after_a_rejection_still_passes_by_itself():
    tree = Tree.build(
        torch.tensor([[0, 1, 2, 3]]), torch.tensor([[0, 0, 1, 2]]), torch.ones(1, 4).bool(), 3
    )
    verdict = EXACT(tree, torch.eye(4)[None, [1, 0, 3, 0]], Sampler(), None)
    assert (verdict.last.item(), verdict.passed.item()) == (1, 2)


@settings(max_examples=8)
@given(
    tree=st.sampled_from(["chain", "static", "dynamic", "pruned"]),
    prompts=st.lists(st.lists(st.integers(0, 95), min_size=1, max_size=5), min_size=2, max_size=3),
)
def test_a_trace_holds_the_rounds_tree_and_path_batched_or_not(toy, tree, prompts):
    engine = replace(support.make_engine(toy, TOY / "eagle1", tree), traces=True)
    requests = [make_request(prompt, 12) for prompt in prompts]
    for request, generation in zip(requests, engine.generate(requests), strict=True):
        alone, root = engine.generate([request])[0], 0
        for each, single in zip(generation.rounds, alone.rounds, strict=True):
            trace = each.tree
            assert (each.ended_by, each.passed) == (single.ended_by, single.passed)
            assert (trace.tokens, trace.parents) == (single.tree.tokens, single.tree.parents)
            assert len(trace.tokens) == 1 + each.nodes
            emitted = generation.tokens[root : root + 1 + each.accepted]
            assert [trace.tokens[node] for node in trace.path] == emitted
            assert [trace.parents[node] for node in trace.path[1:]] == trace.path[:-1]
            odds = trace.probabilities if each.nodes else [1.0]
            assert all(0 < each <= 1 for each in odds)
            root += each.accept_length
