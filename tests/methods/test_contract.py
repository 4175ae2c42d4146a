"""What holds for every registered drafter, rule and schedule."""

import itertools
from collections import Counter
from dataclasses import replace

import pytest
import torch
from scipy.stats import chisquare

from eagle import EagleError
from tests import support
from tests.support import DRAFTERS, RULES, SCHEDULES, make_request

EVERY_DRAFTER = pytest.mark.parametrize("drafter", [*DRAFTERS, "bigram"])
EVERY_SCHEDULE = pytest.mark.parametrize("schedule", SCHEDULES)
LOSSLESS = [name for name, rule in RULES.items() if rule.lossless]
CHAIN = {"tree": "chain", "levels": 6}
STATIC = {"tree_choices": "[[0],[1],[2],[0,0],[0,1],[1,0],[0,0,0],[0,0,1]]"}
DYNAMIC = {"levels": 4, "nodes": 9, "width": 3}
REQUESTS = [
    make_request([1, 2], 24, 5),
    make_request([3, 0, 0, 2, 1, 3, 3], 9, 6),
    make_request([2], 17, 7),
]
SAMPLES, HEAT = 3000, 2.0


def rounds_of(generation):
    extra = [(each.levels, each.ended_by) for each in generation.rounds]
    return support.counts(generation), extra


@EVERY_DRAFTER
@EVERY_SCHEDULE
def test_greedy_output_is_plain_decodings_under_every_rule_and_tree(cast, drafter, schedule):
    expected = [
        support.stock_greedy(cast.target.stock, r.prompt, r.sampling.max_new_tokens)
        for r in REQUESTS
    ]
    accepted = 0
    for tree, rule in itertools.product((CHAIN, STATIC, DYNAMIC), RULES):
        answers = cast.engine(drafter, tree | {"schedule": schedule}, accept=rule).generate(
            REQUESTS
        )
        assert [each.tokens for each in answers] == expected
        accepted += sum(each.accepted for answer in answers for each in answer.rounds)
    assert accepted > 20


@EVERY_DRAFTER
@EVERY_SCHEDULE
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.slow(every=5)
def test_a_batch_has_the_tokens_and_rounds_of_single_runs(cast, drafter, schedule, rule):
    tree = STATIC if RULES[rule].children == "sampled" else DYNAMIC
    for shape, temperature in ((tree, HEAT), (CHAIN, 0.0 if rule == "exact" else HEAT)):
        options = shape | {"schedule": schedule}
        engine = cast.engine(drafter, options, accept=rule, temperature=temperature)
        singles = [engine.generate([request])[0] for request in REQUESTS]
        assert list(map(rounds_of, engine.generate(REQUESTS))) == list(map(rounds_of, singles))
        for answer in singles:
            assert all(each.accept_length == each.accepted + 1 for each in answer.rounds)


@EVERY_DRAFTER
@EVERY_SCHEDULE
def test_the_exact_rule_gives_plain_samplings_tokens(cast, drafter, schedule):
    sampling = {"temperature": HEAT, "top_p": 0.9}
    engine = cast.engine(drafter, DYNAMIC | {"schedule": schedule}, **sampling)
    ours, plain = (each.generate(REQUESTS) for each in (engine, cast.target.engine(**sampling)))
    assert [each.tokens for each in ours] == [each.tokens for each in plain]


@pytest.fixture(scope="module")
def fit(cast):
    """The p-value of tokens two to four of five, under the law that transformers gives."""
    texts = list(itertools.product(range(4), repeat=4))
    with torch.no_grad():
        ids = torch.tensor([(1, 2, 1, *text) for text in texts])
        chances = (cast.target.stock(ids).logits[:, 2:-1] / HEAT).softmax(-1)
    law = chances.gather(-1, ids[:, 3:, None]).double().prod(1).view(4, 64).sum(0)
    assert law.min() * SAMPLES > 5

    def p_value(engine):
        answers = engine.generate([make_request([1, 2, 1], 5, seed) for seed in range(SAMPLES)])
        assert max(each.rounds[0].accepted for each in answers) >= 2
        seen = Counter((0, *each.tokens[1:4]) for each in answers)
        return chisquare([seen[text] for text in texts[:64]], law / law.sum() * SAMPLES).pvalue

    return p_value


@EVERY_DRAFTER
@pytest.mark.parametrize("rule", LOSSLESS)
@pytest.mark.slow(every=4)
def test_a_lossless_rule_keeps_the_law_with_every_drafter(cast, fit, drafter, rule):
    assert fit(cast.engine(drafter, STATIC, accept=rule, temperature=HEAT)) > 0.001


@EVERY_SCHEDULE
@pytest.mark.parametrize("rule", LOSSLESS)
@pytest.mark.parametrize("tree", [CHAIN, STATIC], ids=["chain", "static"])
@pytest.mark.slow(every=5)
def test_a_lossless_rule_keeps_the_law_under_every_schedule(cast, fit, schedule, rule, tree):
    options = tree | {"schedule": schedule, "confidence_threshold": 0.25}
    assert fit(cast.engine("model", options, accept=rule, temperature=HEAT)) > 0.001


@pytest.mark.parametrize("rule", RULES.keys() - LOSSLESS)
def test_a_rule_that_is_marked_lossy_fails_that_test(cast, fit, rule):
    assert fit(cast.engine("model", STATIC, accept=rule, temperature=HEAT)) < 1e-6


def test_a_planted_rule_with_the_wrong_q_fails_that_test(cast, fit):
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


@EVERY_DRAFTER
def test_an_answer_does_not_depend_on_the_answers_before_it(cast, drafter):
    engine = cast.engine(drafter, {"schedule": "adaptive"}, temperature=HEAT)
    first, _, again = (engine.generate([REQUESTS[n]])[0] for n in (0, 1, 0))
    assert rounds_of(first) == rounds_of(again)
