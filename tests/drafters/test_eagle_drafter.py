from dataclasses import replace

import pytest
import torch

from eagle.heads.eagle.base import EagleDrafting
from tests import support
from tests.support import TOY, make_request, run, toy_engine, unroll

CASES = support.read_lines(TOY / "expected.jsonl")


@pytest.fixture(params=["eagle1", "eagle3"])
def head(request):
    return TOY / request.param


@pytest.mark.parametrize("case", CASES, ids=lambda c: f"{c['head']}-{c['total_token']}")
def test_each_round_accepts_what_upstream_eagle_accepts(toy, case):
    tree = {name: case[name] for name in ("total_token", "depth", "top_k")}
    generation = run(support.make_engine(toy, TOY / case["head"], tree), case["prompt"], 80)
    accepted = [each.accepted for each in generation.rounds]
    assert generation.tokens[: len(case["output"])] == case["output"]
    assert accepted[: len(case["accepted"])] == case["accepted"]


def true_features(decoder, text, taps):
    cache = decoder.new_cache(1)
    return support.prefill(decoder, torch.tensor([text]), [len(text)], cache, taps).features


def test_after_every_round_the_draft_equals_a_fresh_pass_over_true_features(toy, head, monkeypatch):
    engine = support.make_engine(toy, head, "dynamic")
    model, guesses, advance = engine.speculation.drafters["eagle"], [], EagleDrafting.advance
    monkeypatch.setattr(model, "start_compiled", None)

    def recording(self, *arguments):
        advance(self, *arguments)
        guesses.append((self.cache.host_lengths[0], model.head.readout(self.states)))

    monkeypatch.setattr(EagleDrafting, "advance", recording)
    prompt = [40, 19, 32, 86]
    generation = run(engine, prompt, 50)
    assert len(guesses) == len(generation.rounds)
    assert max(each.accepted for each in generation.rounds) >= 3

    text = prompt + generation.tokens
    features = true_features(toy.decoder, text[:-1], model.taps)
    (fresh,) = unroll(model.head, model.embed(torch.tensor([text[1:]])), features, 1)
    for length, guess in guesses:
        torch.testing.assert_close(guess[0, 0], fresh[0, length - 1], atol=1e-4, rtol=0)


def test_unrolled_training_drafts_the_chain_that_decoding_drafts(toy, head):
    model = support.make_engine(toy, head, "chain").speculation.drafters["eagle"]
    text, drafted = [40, 19, 32, 86, 56, 77], [3, 50, 51, 7]
    features, seen = true_features(toy.decoder, text[:-1], model.taps), []
    with model.head.register_forward_hook(lambda *call: seen.append(call[-1][0, -1])):
        drafting = model.head.start_drafting(model, 1, 20)
        drafting.advance(support.prompt_committed(text, features))
        for token in drafted:
            drafting.descend(torch.tensor([[0]]), torch.tensor([[token]]))

    # Features that decoding does not have, and must not need.
    unknown = torch.full((1, 4, features.shape[2]), 9.0)
    embeddings = model.embed(torch.tensor([text[1:] + drafted]))
    levels = unroll(model.head, embeddings, torch.cat([features, unknown], 1), 5)
    trained = [guesses[0, 4 + level] for level, guesses in enumerate(levels)]
    torch.testing.assert_close(trained, list(map(model.head.readout, seen)), atol=1e-4, rtol=0)


def test_acceptance_replayed_from_training_logits_equals_the_live_rounds(toy, head):
    engine, prompt = support.make_engine(toy, head, "chain"), [40, 19, 32, 86]
    model, generation = engine.speculation.drafters["eagle"], run(engine, prompt, 60)
    text = prompt + generation.tokens
    features = true_features(toy.decoder, text[:-1], model.taps)
    levels = unroll(model.head, model.embed(torch.tensor([text[1:]])), features, 4)
    guesses = [model.guess(level).log_probabilities[0].argmax(-1) for level in levels]
    guesses = guesses if model.ids is None else [model.ids[each] for each in guesses]
    root, replayed = len(prompt), []
    while root + 5 < len(text):
        right = [guesses[n][root - 1 + n] == text[root + 1 + n] for n in range(4)]
        replayed.append([*right, False].index(False))
        root += replayed[-1] + 1
    assert replayed == [each.accepted for each in generation.rounds[: len(replayed)]]
    assert len(set(replayed)) > 2


@pytest.mark.parametrize("tree", ["dynamic", "pruned"])
def test_a_batch_has_the_same_rounds_as_single_runs(toy, head, tree):
    engine = support.make_engine(toy, head, tree)
    requests = [make_request([9, 88, 8], 30), make_request(list(range(5, 90)), 12)]
    singles = [engine.generate([request])[0] for request in requests]
    assert list(map(support.counts, engine.generate(requests))) == list(
        map(support.counts, singles)
    )


def test_a_draft_vocabulary_limits_the_drafts_and_not_the_output(tiny, tmp_path):
    model, vocabulary = tiny(), torch.tensor([3, 50, 51, 200])
    support.random_head(tmp_path, model.models.target.shape, vocabulary)
    engine = support.make_engine(model.models, tmp_path, "dynamic")
    rounds = run(replace(engine, traces=True), [1, 2], 6).rounds
    assert {token for each in rounds for token in each.tree.tokens[1:]} == {3, 50, 51, 200}
    assert run(engine, [1, 2], 20).tokens == run(model.engine(), [1, 2], 20).tokens


def test_a_head_that_overflows_costs_acceptance_and_nothing_else(toy):
    engine = toy_engine(toy, "dynamic")
    requests = [make_request([9, 88, 8], 12)]
    with engine.speculation.drafters["eagle"].head.register_forward_hook(
        lambda *call: call[-1] * torch.nan
    ):
        assert engine.generate(requests)[0].tokens == toy_engine(toy).generate(requests)[0].tokens
