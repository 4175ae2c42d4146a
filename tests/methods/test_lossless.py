"""The project's promise: no drafter changes the target's output under a lossless rule.

The cases come from the registry, so a new drafter or rule is tested as soon as it is registered.
None of the drafters' cases may be marked `slow`, and the last tests of this file check that.
"""

import itertools
from collections import Counter
from dataclasses import replace
from functools import cache

import pytest
import torch
from scipy.stats import chisquare

from eagle import EagleError
from eagle.builder.method import build_rule
from eagle.options import SamplingOptions
from eagle.registry import REGISTRY
from tests import support
from tests.methods.cases import CHAIN, DYNAMIC, HEAT, REQUESTS, STATIC
from tests.support import RULES, SCHEDULES, make_request

DRAFTERS = [*REGISTRY["drafter"], "retokenized", "bigram", "eagle+lookup"]
LOSSLESS = [name for name, rule in RULES.items() if rule.lossless]
SAMPLES = 3000


def tokens_of(answers):
    return [answer.tokens for answer in answers]


def accepted_in(answers):
    return sum(round_.accepted for answer in answers for round_ in answer.rounds)


@pytest.fixture(scope="module")
def greedy_tokens():
    """greedy_tokens(target) is what transformers' `generate` answers to the requests."""

    @cache
    def of(target):
        return [
            support.stock_greedy(target.stock, request.prompt, request.sampling.max_new_tokens)
            for request in REQUESTS
        ]

    return of


@pytest.mark.parametrize("drafter", DRAFTERS)
@pytest.mark.parametrize("rule", RULES)
def test_greedy_output_is_transformers_on_every_tree(cast, greedy_tokens, drafter, rule):
    accepted = 0
    for tree, schedule in itertools.product((CHAIN, STATIC, DYNAMIC), SCHEDULES):
        # The previous method still exists here, so this one shares its loaded drafter.
        method = cast.method(drafter, tree | {"schedule": schedule}, accept=rule)
        answers = support.preset_engine(method).generate(REQUESTS)
        assert tokens_of(answers) == greedy_tokens(cast.target_of(drafter)), (tree, schedule)
        accepted += accepted_in(answers)
    assert accepted > 20


@pytest.mark.parametrize("drafter", DRAFTERS)
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_the_exact_rule_gives_plain_samplings_tokens(cast, drafter, schedule):
    sampling = {"temperature": HEAT, "top_p": 0.9}
    answers = cast.engine(drafter, DYNAMIC | {"schedule": schedule}, **sampling).generate(REQUESTS)
    plain = cast.target_of(drafter).engine(**sampling).generate(REQUESTS)
    assert tokens_of(answers) == tokens_of(plain)
    assert accepted_in(answers) > 0


@pytest.fixture(scope="module")
def fit(cast):
    """fit(engine) is the p-value of tokens two to four of five, under the stock model."""
    texts = list(itertools.product(range(4), repeat=4))

    @cache
    def expected_counts(target):
        with torch.no_grad():
            ids = torch.tensor([(1, 2, 1, *text) for text in texts])
            chances = (target.stock(ids).logits[:, 2:-1] / HEAT).softmax(-1)
        probabilities = chances.gather(-1, ids[:, 3:, None]).double().prod(1).view(4, 64).sum(0)
        assert probabilities.min() * SAMPLES > 5
        return probabilities / probabilities.sum() * SAMPLES

    def p_value(engine, target=cast.target):
        answers = engine.generate([make_request([1, 2, 1], 5, seed) for seed in range(SAMPLES)])
        assert max(each.rounds[0].accepted for each in answers) >= 2
        seen = Counter((0, *each.tokens[1:4]) for each in answers)
        return chisquare([seen[text] for text in texts[:64]], expected_counts(target)).pvalue

    return p_value


@pytest.mark.parametrize("drafter", DRAFTERS)
@pytest.mark.parametrize("rule", LOSSLESS)
def test_sampled_output_has_the_targets_distribution(cast, fit, drafter, rule):
    # Merged drafters have no single distribution to sample children from, so they must pick them.
    must_pick = "+" in drafter and RULES[rule].children == "sampled"
    tree = STATIC | {"greedy_draft": must_pick}
    engine = cast.engine(drafter, tree, accept=rule, temperature=HEAT)
    assert fit(engine, cast.target_of(drafter)) > 0.001


@pytest.mark.parametrize("rule", LOSSLESS)
@pytest.mark.parametrize(
    ("tree", "schedule"),
    [
        # A schedule can end a path by a sampled token's probability, which is most delicate where
        # that token has siblings. So every schedule runs on the static tree by default.
        *[pytest.param(STATIC, name, id=f"static-{name}") for name in REGISTRY["schedule"]],
        pytest.param(CHAIN, "fixed", id="chain-fixed"),
        *[
            pytest.param(CHAIN, name, id=f"chain-{name}", marks=pytest.mark.slow)
            for name in REGISTRY["schedule"]
        ],
    ],
)
def test_a_schedule_keeps_the_targets_distribution(cast, fit, schedule, rule, tree):
    options = tree | {"schedule": schedule, "confidence_threshold": 0.25}
    assert fit(cast.engine("model", options, accept=rule, temperature=HEAT)) > 0.001


@pytest.mark.parametrize("rule", sorted(RULES.keys() - LOSSLESS))
def test_a_rule_that_is_marked_lossy_fails_the_distribution_test(cast, fit, rule):
    assert fit(cast.engine("model", STATIC, accept=rule, temperature=HEAT)) < 1e-6


def test_a_planted_rule_with_the_wrong_q_fails_the_distribution_test(cast, fit):
    engine = cast.engine("model", STATIC, accept="rejection", temperature=HEAT)

    class Wrong(type(engine.rule)):
        def __call__(self, tree, *arguments):
            sharper = tree.sampled_from is not None and (3 * tree.sampled_from.log()).softmax(-1)
            return super().__call__(replace(tree, q=sharper), *arguments)

    assert fit(replace(engine, rule=Wrong())) < 1e-6


@pytest.mark.parametrize(
    ("tree", "cause"),
    [(DYNAMIC, "unsound on a dynamic tree"), ({"tree_choices": "[[0],[2]]"}, r"add \[1\] to")],
)
def test_an_unsound_pair_is_refused_until_its_children_are_picked(cast, fit, tree, cause):
    sampling = {"accept": "rejection", "temperature": HEAT}
    with pytest.raises(EagleError, match=cause):
        cast.engine("model", tree, **sampling)
    if tree is DYNAMIC:
        assert fit(cast.engine("model", tree | {"greedy_draft": True}, **sampling)) > 0.001


def default_values(test, argument):
    """Return the values of a test's `argument` that run without --slow, and are never skipped."""
    if any(mark.name != "parametrize" for mark in test.pytestmark):
        return []
    (values,) = [mark.args[1] for mark in test.pytestmark if mark.args[0] == argument]
    return [value for value in values if isinstance(value, str)]  # A marked case is no string.


def untested_pairs():
    """Return each registered drafter and rule that a default run of the tests would leave out."""
    rules = list(REGISTRY["accept"])
    lossless_rules = [name for name in rules if build_rule(SamplingOptions(accept=name)).lossless]
    required_rules = {
        test_greedy_output_is_transformers_on_every_tree: rules,
        test_sampled_output_has_the_targets_distribution: lossless_rules,
    }
    untested = set()
    for test, required in required_rules.items():
        tested = itertools.product(default_values(test, "drafter"), default_values(test, "rule"))
        untested |= set(itertools.product(REGISTRY["drafter"], required)) - set(tested)
    return untested


def test_every_drafter_is_tested_under_every_rule_by_default():
    assert untested_pairs() == set()


@pytest.mark.parametrize(
    ("kind", "copied", "pair"),
    [("drafter", "lookup", ("new", "block")), ("accept", "block", ("eagle", "new"))],
)
def test_a_new_part_that_is_left_out_is_noticed(monkeypatch, kind, copied, pair):
    monkeypatch.setitem(REGISTRY[kind], "new", REGISTRY[kind][copied])
    assert pair in untested_pairs()


def test_a_promise_that_is_hidden_behind_slow_is_noticed(monkeypatch):
    test = test_sampled_output_has_the_targets_distribution
    monkeypatch.setattr(test, "pytestmark", [*test.pytestmark, pytest.mark.slow.mark])
    assert ("eagle", "rejection") in untested_pairs()
