"""A request's tokens and rounds do not depend on other requests, under any method.

tests/methods/test_lossless.py tests that those tokens are the target's own.
"""

import itertools

import pytest

from tests import support
from tests.methods.cases import CHAIN, DYNAMIC, HEAT, REQUESTS, STATIC
from tests.support import RULES, SCHEDULES

# The memory drafter is left out, because its rounds are meant to depend on earlier answers.
DRAFTERS = [*support.DRAFTERS, "assistant", "bigram"]


def drafters_and_schedules():
    """By default, every drafter runs without a schedule, and the draft model with each one."""
    for drafter, schedule in itertools.product(DRAFTERS, SCHEDULES):
        runs_by_default = schedule == "fixed" or drafter == "model"
        yield pytest.param(drafter, schedule, marks=[] if runs_by_default else [pytest.mark.slow])


def rounds_of(generation):
    extra = [(each.levels, each.ended_by) for each in generation.rounds]
    return support.counts(generation), extra


@pytest.mark.parametrize(("drafter", "schedule"), list(drafters_and_schedules()))
@pytest.mark.parametrize("rule", RULES)
def test_a_batch_has_the_tokens_and_rounds_of_single_runs(cast, drafter, schedule, rule):
    tree = STATIC if RULES[rule].children == "sampled" else DYNAMIC
    for shape, temperature in ((tree, HEAT), (CHAIN, 0.0 if rule == "exact" else HEAT)):
        options = shape | {"schedule": schedule}
        engine = cast.engine(drafter, options, accept=rule, temperature=temperature)
        singles = [engine.generate([request])[0] for request in REQUESTS]
        assert list(map(rounds_of, engine.generate(REQUESTS))) == list(map(rounds_of, singles))
        for answer in singles:
            assert all(each.accept_length == each.accepted + 1 for each in answer.rounds)


@pytest.mark.parametrize("drafter", DRAFTERS)
def test_an_answer_does_not_depend_on_the_answers_before_it(cast, drafter):
    engine = cast.engine(drafter, {"schedule": "adaptive"}, temperature=HEAT)
    first, _, again = (engine.generate([REQUESTS[n]])[0] for n in (0, 1, 0))
    assert rounds_of(first) == rounds_of(again)
