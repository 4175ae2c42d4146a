import pytest
import torch

from eagle.core._records import Request
from eagle.drafters._eagle import EagleDrafting
from eagle.train._objective import unroll
from tests import support
from tests.support import TOY, run, toy_engine

CASES = [case for case in support.read_lines(TOY / "expected.jsonl") if case["head"] == "eagle1"]


def upstream_tree(case):
    return {name: case[name] for name in ("total_token", "depth", "top_k")}


@pytest.mark.parametrize("case", CASES, ids=lambda c: f"{c['total_token']}-{len(c['prompt'])}")
def test_each_round_accepts_what_upstream_eagle_accepts(toy, case):
    generation = run(toy_engine(toy, upstream_tree(case)), case["prompt"], 80)
    assert generation.tokens[: len(case["output"])] == case["output"]
    assert [each.accepted for each in generation.rounds][: len(case["accepted"])] == case[
        "accepted"
    ]


def true_features(decoder, text):
    return decoder.prefill(torch.tensor([text]), [len(text)], decoder.new_cache(1, len(text)))


def test_after_every_round_the_draft_equals_a_fresh_pass_over_true_features(toy, monkeypatch):
    engine = toy_engine(toy, "dynamic")
    model, guesses, advance = engine.drafter.model, [], EagleDrafting.advance

    def recording(self, *arguments):
        advance(self, *arguments)
        guesses.append((self._cache.host_lengths[0], model.logits(self._predicted)))

    monkeypatch.setattr(EagleDrafting, "advance", recording)
    prompt = [40, 19, 32, 86]
    generation = run(engine, prompt, 50)
    assert len(guesses) == len(generation.rounds)
    assert max(each.accepted for each in generation.rounds) >= 3

    text = prompt + generation.tokens
    features = true_features(toy.decoder, text[:-1])
    (fresh,) = unroll(model.head, model.embed(torch.tensor([text[1:]])), features, 1)
    for length, logits in guesses:
        torch.testing.assert_close(
            logits[0, 0], model.logits(fresh)[0, length - 1], atol=1e-4, rtol=0
        )


def test_unrolled_training_drafts_the_chain_that_decoding_drafts(toy):
    drafter = toy_engine(toy, {"tree": "chain", "levels": 5}).drafter
    model, text = drafter.model, [40, 19, 32, 86, 56, 77]
    features, seen = true_features(toy.decoder, text[:-1]), []
    with model.head.register_forward_hook(lambda *call: seen.append(call[-1][0, -1])):
        drafting = drafter.start(1, 20)
        drafting.advance(features, torch.tensor([text[1:]]), [5])
        drafted = drafting.propose(torch.tensor(text[-1:])).tokens[0, 1:-1].tolist()

    unknown = torch.full((1, 4, 32), 9.0)  # features that decoding does not have, and must not need
    embeddings = model.embed(torch.tensor([text[1:] + drafted]))
    levels = unroll(model.head, embeddings, torch.cat([features, unknown], 1), 5)
    trained = [guesses[0, 4 + level] for level, guesses in enumerate(levels)]
    torch.testing.assert_close(trained, seen, atol=1e-4, rtol=0)


def test_a_draft_vocabulary_limits_the_drafts_and_not_the_output(tiny, tmp_path):
    model, vocabulary = tiny(), torch.tensor([3, 50, 51, 200])
    support.random_head(tmp_path, model.models.target.shape, vocabulary)
    engine = support.make_engine(model.models, tmp_path, "dynamic")
    drafting = engine.drafter.start(1, 9)
    drafting.advance(torch.randn(1, 2, 32), torch.tensor([[1, 2]]), [2])
    assert set(drafting.propose(torch.tensor([2])).tokens[0, 1:].tolist()) <= {3, 50, 51, 200}
    assert run(engine, [1, 2], 20).tokens == run(model.engine(), [1, 2], 20).tokens


def test_a_head_that_overflows_costs_acceptance_and_nothing_else(toy):
    engine = toy_engine(toy, "dynamic")
    requests = [Request([9, 88, 8], 12)]
    with engine.drafter.model.head.register_forward_hook(lambda *call: call[-1] * torch.nan):
        assert engine.generate(requests)[0].tokens == toy_engine(toy).generate(requests)[0].tokens
