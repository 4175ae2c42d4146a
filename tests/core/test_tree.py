"""Trees and the exact rule, against a walk in plain Python."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from eagle.acceptance.exact import longest_matching_path
from eagle.core.sampling import Sampler
from eagle.core.tree import Candidates, Tree
from eagle.engine.accepted import accepted_paths
from eagle.engine.accepted_on_host import accept_matching_paths
from tests.support import EXACT

VOCAB = 3
token = st.integers(0, VOCAB - 1)


@st.composite
def trees(draw):
    """A tree as each node's tokens from the root, with the target's choice after each node."""
    paths = [()]
    for _ in range(draw(st.integers(0, 20))):
        child = (*draw(st.sampled_from(paths)), draw(token))
        paths += [] if child in paths else [child]
    tokens = torch.tensor([[path[-1] if path else draw(token) for path in paths]])
    parents = torch.tensor([[paths.index(path[:-1]) for path in paths]])
    levels = max(map(len, paths)) + draw(st.integers(0, 1))
    tree = Tree.build(tokens, parents, torch.ones_like(tokens, dtype=torch.bool), levels)
    return tree, paths, [draw(token) for _ in paths]


@given(trees())
def test_a_node_sees_its_ancestors_and_nothing_else(case):
    tree, paths, _ = case
    assert tree.depths[0].tolist() == list(map(len, paths))
    assert tree.ancestors[0].tolist() == [[a[: len(b)] == b for b in paths] for a in paths]


@given(trees(), st.integers(0, 6))
def test_the_exact_rule_follows_the_targets_choices(case, room):
    tree, paths, choices = case
    tree = tree.pruned_to(torch.tensor([room]))
    usable = [path for path in paths if len(path) <= room]
    walk = [0]
    while (child := (*paths[walk[-1]], choices[walk[-1]])) in usable:
        walk.append(paths.index(child))

    logits = F.one_hot(torch.tensor([choices]), VOCAB).float()
    verdict = EXACT(tree, logits, Sampler(), None)
    assert (verdict.last.item(), verdict.next_token.item()) == (walk[-1], choices[walk[-1]])
    assert tree.path_to(verdict.last)[0, : len(walk)].tolist() == walk
    has_child = any(path and path[:-1] == paths[walk[-1]] for path in usable)
    assert tree.children_of(verdict.last).any() == has_child


@given(st.integers(1, 3), st.integers(2, 12), st.booleans(), st.booleans())
def test_accepting_on_the_host_gives_the_tensors_result(rows, nodes, has_scores, has_candidates):
    tokens, next_tokens = torch.randint(2, (2, rows, nodes))
    parents = (torch.rand(rows, nodes) * torch.arange(nodes)).long()
    scores = -torch.randint(4, (rows, nodes)).float() if has_scores else None
    tree = Tree.build(tokens, parents, torch.ones_like(tokens).bool(), nodes - 1, scores)
    tree = tree.pruned_to(torch.randint(5, (rows,)))
    if has_candidates:
        candidate_parents = torch.randint(-1, nodes, (rows, 20))
        tree = replace(tree, candidates=Candidates(torch.randint(3, (rows, 20)), candidate_parents))

    verdict = longest_matching_path(tree, next_tokens)
    wanted = accepted_paths(tree, torch.empty(0), verdict, torch.float32)
    torch.testing.assert_close(tuple(accept_matching_paths(tree, next_tokens)), tuple(wanted))
