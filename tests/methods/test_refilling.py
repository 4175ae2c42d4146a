"""Rows that are refilled, and turns that reuse a cache, answer as if each ran alone."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from eagle.core.target import prefill_text
from eagle.engine.conversations import run_conversations
from eagle.engine.scheduler import Admitted, group_by_length
from tests import support
from tests.support import DRAFTERS, make_request

PROMPTS = [[1, 2], [3, 0, 2] * 20, [2], [0, 1, 1, 3], [3] * 9]
LIMITS = [9, 3, 14, 1, 6]


def converse(engine, rows, turns=2):
    """Each script's generations, and the number of steps. A later turn alters the last answer."""
    answers = [[] for _ in PROMPTS]

    def script(number):
        prompt = PROMPTS[number]
        for turn in range(turns):
            answer = yield make_request(
                prompt, LIMITS[number], number + turn, cache_salt=str(number)
            )
            answers[number].append(answer)
            prompt = [*prompt, *answer.tokens[: number % 2 * 2 or None], 1, 2]

    return answers, sum(
        1 for _ in run_conversations(engine, map(script, range(len(PROMPTS))), rows)
    )


def assert_as_if_alone(engine, answers):
    for answer in (each for script in answers for each in script):
        (alone,) = replace(engine).generate([answer.request])
        assert support.counts(answer) == support.counts(alone)


@pytest.mark.parametrize("drafter", [*DRAFTERS, "bigram"])
def test_every_drafter_gives_the_tokens_and_rounds_of_single_runs(cast, drafter):
    tree = {"levels": 3, "nodes": 6, "width": 2, "schedule": "heuristic"}
    engine = cast.engine(drafter, tree, temperature=2.0)
    answers, _ = converse(engine, rows=3)
    assert_as_if_alone(engine, answers)
    assert [second.reused_tokens for _, second in answers][:3] == [10, 62, 14]


@pytest.mark.parametrize(
    ("variant", "reuses"), [("qwen2", True), ("gemma2", True), ("bloom", False), ("mamba", False)]
)
def test_every_kind_of_cache_is_refilled(tiny, variant, reuses):
    engine = tiny(variant).engine("chain")
    answers, _ = converse(engine, rows=2)
    assert_as_if_alone(engine, answers)
    assert all(bool(second.reused_tokens) == reuses for _, second in answers)


def test_the_automatic_tree_is_refilled(toy):
    drafted, plain = (converse(support.toy_engine(toy, tree), 3)[0] for tree in ("auto", "plain"))
    assert [[g.tokens for g in each] for each in drafted] == [
        [g.tokens for g in each] for each in plain
    ]


def test_a_finished_row_does_not_wait_for_the_others(toy):
    # 8 + 5 rounds on one row, beside 2 + 13 on the other; in whole batches they take 8 + 13 + 5.
    rounds, prefills = 15, 4
    assert converse(support.toy_engine(toy), rows=2, turns=1)[1] == rounds + prefills


def test_an_answer_has_the_features_of_its_tokens_after_a_shared_prefix(toy):
    engine = replace(support.toy_engine(toy), taps=(0, 1))
    first = support.run(engine, [9, 88, 8], 50)
    second = support.run(engine, [9, 88, 8, *first.tokens[:37], 5], 12)
    assert second.reused_tokens >= 40
    whole = prefill_text(engine.target, torch.tensor(second.context), [], (0, 1)).features[0]
    assert torch.equal(second.features, whole)


@given(st.lists(st.integers(1, 500), max_size=20))
def test_groups_hold_every_row_once_and_little_padding(lengths):
    found = list(group_by_length([Admitted(n, None, length) for n, length in enumerate(lengths)]))
    assert sorted(row.answer for group in found for row in group) == list(range(len(lengths)))
    for sizes in ([row.num_new_tokens for row in group] for group in found):
        assert max(sizes) * len(sizes) <= 32 + 1.125 * sum(sizes)
