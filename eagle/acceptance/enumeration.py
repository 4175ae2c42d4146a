"""Test whether a rule is lossless, by computing the exact distribution of one round's output.

A statistical test needs millions of samples to see a small bias. On a vocabulary of three tokens
and a tree of two levels, the distribution can be computed instead. The target and the drafter are
random tables, and

    P(output) = sum over draft trees of P(tree) * P(output | tree)

This file enumerates the draft trees, and `integration.py` finds P(output | tree). A round emits one
to three tokens. To make the outputs comparable, a shorter output is extended to three tokens by
sampling from the target. A lossless rule then gives every text of three tokens the probability that
the target alone gives it.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from eagle.acceptance.integration import NotEnumerable, outcomes_of
from eagle.core.rule import AcceptRule
from eagle.core.sampling import Sampler
from eagle.core.tree import Tree

# A tree's shape is given as the parent of each node. Node 0 is the root, and is its own parent.
CHAIN = (0, 0, 1)  # This is a chain of two drafts.
FORK = (0, 0, 0, 1)  # The root has two children, and the first of them has a child.

_VOCAB_SIZE = 3
_LEVELS = 2
_TEXT_LENGTH = _LEVELS + 1  # A round emits at most a draft for each level, and one more token.
_TEMPERATURE = 0.8

Text = tuple[int, ...]  # A text is the tokens after the root.
Table = dict[Text, Tensor]  # A table maps each text to the distribution of the next token.


class RoundStatistics(NamedTuple):
    """The exact statistics of one round under a rule."""

    distance: float
    """The total variation distance from the target's distribution. It is 0 for a lossless rule."""
    accepted: float
    """The mean number of accepted drafts."""


class _Draft(NamedTuple):
    """One assignment of tokens to a tree's nodes, with the probability of drafting it."""

    paths: list[Text]  # Each node is given as the tokens on its path. The root's path is empty.
    probability: float


def enumerate_round(rule: AcceptRule, parents: Sequence[int], seed: int = 0) -> RoundStatistics:
    """Return the exact statistics of `rule` on trees of the shape `parents`.

    `seed` chooses the target's and the drafter's tables. This raises `NotEnumerable` if the rule
    uses random numbers in a way that cannot be integrated.
    """
    if rule.children == "shared_noise":  # The drafts would depend on the rule's random numbers.
        raise NotEnumerable
    is_sampled = rule.children == "sampled"

    generator = torch.Generator().manual_seed(seed)
    target = _random_table(generator)
    drafter = _random_table(generator)

    output_probs: dict[Text, float] = defaultdict(float)
    mean_accepted = 0.0
    for draft in _all_drafts(parents, drafter, is_sampled=is_sampled):
        tree = _as_tree(draft.paths, parents, drafter, is_sampled=is_sampled)
        # The sampler divides by the temperature, which turns these logits back into the table.
        logits = _look_up(target, draft.paths).log() * _TEMPERATURE

        for outcome in outcomes_of(rule, tree, logits, Sampler(_TEMPERATURE)):
            accepted_path = draft.paths[outcome.last_node]
            path_probability = draft.probability * outcome.probability
            mean_accepted += path_probability * len(accepted_path)
            for token, token_probability in enumerate(outcome.next_token_probs.tolist()):
                output_probs[(*accepted_path, token)] += path_probability * token_probability

    return RoundStatistics(_total_variation(output_probs, target), mean_accepted)


def _random_table(generator: torch.Generator) -> Table:
    """Return a random language model, with a distribution after every text that a node can have."""
    table = {}
    for length in range(_TEXT_LENGTH):
        for text in product(range(_VOCAB_SIZE), repeat=length):
            table[text] = torch.randn(_VOCAB_SIZE, generator=generator).softmax(0)
    return table


def _look_up(table: Table, paths: Sequence[Text]) -> Tensor:
    """Return the table's distribution after each node, as a batch of one: [1, nodes, vocab]."""
    return torch.stack([table[path] for path in paths])[None]


def _all_drafts(parents: Sequence[int], drafter: Table, *, is_sampled: bool) -> list[_Draft]:
    """Return every way in which the drafter can fill a tree of the shape `parents`."""
    drafts = [_Draft(paths=[()], probability=1.0)]
    for parent in parents[1:]:
        larger_drafts = []
        for draft in drafts:
            larger_drafts += _with_one_more_child(draft, parent, drafter, is_sampled=is_sampled)
        drafts = larger_drafts
    return drafts


def _with_one_more_child(
    draft: _Draft, parent: int, drafter: Table, *, is_sampled: bool
) -> list[_Draft]:
    """Return every way to give the node `parent` another child, which differs from its siblings."""
    parent_path = draft.paths[parent]
    weights = {}
    for token in range(_VOCAB_SIZE):
        child_path = (*parent_path, token)
        if child_path not in draft.paths:
            weights[child_path] = float(drafter[parent_path][token])

    if not is_sampled:
        likeliest = max(weights, key=lambda path: weights[path])
        return [_Draft([*draft.paths, likeliest], draft.probability)]

    total_weight = sum(weights.values())
    return [
        _Draft([*draft.paths, child_path], draft.probability * weight / total_weight)
        for child_path, weight in weights.items()
    ]


def _as_tree(
    paths: Sequence[Text], parents: Sequence[int], drafter: Table, *, is_sampled: bool
) -> Tree:
    """Build the one-row `Tree` that the engine would give a rule for the nodes `paths`."""
    tokens = torch.tensor([[path[-1] if path else 0 for path in paths]])
    valid = torch.ones_like(tokens, dtype=torch.bool)
    tree = Tree.build(tokens, torch.tensor([parents]), valid, _LEVELS)

    q = _look_up(drafter, paths)  # [1, nodes, vocab] The drafter's distribution after each node.
    token_probs = tree.of_tokens(q)  # [1, nodes] Each node's probability, given its parent.
    token_log_probs = torch.where(tree.depths > 0, token_probs.log(), 0.0)
    path_log_probs = (tree.ancestors * token_log_probs[:, None]).sum(2)
    return replace(tree, scores=path_log_probs, q=q, is_sampled=is_sampled)


def _total_variation(output_probs: dict[Text, float], target: Table) -> float:
    """Return the total variation distance between a round's output and the target's own text.

    An output of fewer than `_TEXT_LENGTH` tokens is first extended by sampling from the target.
    """
    differences = []
    for text in product(range(_VOCAB_SIZE), repeat=_TEXT_LENGTH):
        # The round emits the first 1, 2 or 3 tokens of the text, and the target emits the others.
        with_rule = sum(
            output_probs[text[:emitted]] * _probability_from(target, text, start=emitted)
            for emitted in range(1, _TEXT_LENGTH + 1)
        )
        target_alone = _probability_from(target, text, start=0)
        differences.append(abs(with_rule - target_alone))
    return sum(differences) / 2


def _probability_from(table: Table, text: Text, start: int) -> float:
    """Return the probability that `table` continues `text[:start]` with the rest of `text`."""
    token_probs = [float(table[text[:index]][text[index]]) for index in range(start, len(text))]
    return math.prod(token_probs)
