"""The drafters, rules, schedules and the stock back end on a GPU: `pytest -m cuda`."""

from copy import deepcopy

import pytest
import torch

from eagle.model.speculator import Speculator
from tests import support
from tests.support import DRAFTERS, RULES, make_request

pytestmark = pytest.mark.cuda
REQUESTS = [make_request([1, 2], 24, 5), make_request([3, 0, 0, 2, 1, 3, 3], 9, 6)]


@pytest.mark.parametrize("drafter", [*DRAFTERS, "bigram"])
@pytest.mark.parametrize("rule", RULES)
def test_a_batch_equals_singles_and_greedy_equals_the_cpu(cast, drafter, rule):
    def tokens(requests, **options):
        draft = {"tree_choices": "[[0],[1],[0,0],[0,1]]", "schedule": "adaptive"}
        return [each.tokens for each in cast.engine(drafter, draft, **options).generate(requests)]

    assert tokens(REQUESTS, device="cuda", accept=rule) == tokens(REQUESTS)
    sampled = {"device": "cuda", "accept": rule, "temperature": 2.0}
    assert tokens(REQUESTS, **sampled) == [tokens([each], **sampled)[0] for each in REQUESTS]


@pytest.mark.needs("pydantic", "accelerate")
@pytest.mark.parametrize("variant", support.STOCK_VARIANTS)
def test_a_stock_model_gives_its_own_generates_ids(tiny, variant):
    model, ids = deepcopy(tiny(variant).stock).cuda(), torch.tensor([[5, 9, 77]]).cuda()
    expected = support.stock_greedy(model, [5, 9, 77], 20)
    speculator = Speculator(ea_model_path=tiny(variant).head_folder)
    ours = model.generate(ids, max_new_tokens=20, custom_generate=speculator)
    assert ours[0, 3:].tolist() == expected
    spread = support.load_models(tiny(variant).folder, device="auto", device_map="auto")
    engine = support.make_engine(spread, None, {"drafter": "lookup"})
    assert support.run(engine, [5, 9, 77], 20).tokens == expected
