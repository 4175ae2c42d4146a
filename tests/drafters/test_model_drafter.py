import shutil
from pathlib import Path

import pytest
import torch

from eagle import EagleError
from eagle.drafters.model import ModelDrafting
from eagle.evaluation import inference_sps, stats
from tests import support
from tests.support import TOY, TOY_TARGET, TinyModel, make_engine, make_request, run


def drafted_by(target, draft, sampling=(), **tree):
    options = {"drafter_path": str(draft.folder), **tree}
    return make_engine(target.models, None, options, **dict(sampling))


@pytest.mark.parametrize("variant", ["llama", "gpt2", "gemma2", "bloom"])
@pytest.mark.parametrize(
    "sampling", [{}, {"temperature": 1.0}, {"temperature": 1.0, "accept": "rejection"}]
)
def test_a_model_that_drafts_for_itself_is_always_accepted(tiny, variant, sampling):
    engine = drafted_by(tiny(variant), tiny(variant), sampling, tree="chain", levels=4)
    for answer in engine.generate([make_request([5, 9, 77], 21), make_request([3], 11)]):
        assert {each.accepted for each in answer.rounds} == {4}


def test_after_every_round_its_cache_gives_the_logits_of_a_fresh_pass(tmp_path, monkeypatch):
    target, draft = (TinyModel(tmp_path / str(n), "mistral", n, vocab_size=5) for n in (1, 2))
    engine = drafted_by(target, draft, {"temperature": 3.0}, levels=4, nodes=12, width=3)
    roots, rerun, advance = [], [], ModelDrafting.advance
    decoder = engine.speculation.drafters["model"].decoder
    forward = decoder.forward

    def recording(self, committed):
        advance(self, committed)
        roots.append((self._cache.host_lengths[0], self._logits[0, 0]))

    monkeypatch.setattr(ModelDrafting, "advance", recording)
    monkeypatch.setattr(
        decoder, "forward", lambda batch: rerun.extend(batch.counts) or forward(batch)
    )
    answer = run(engine, [1, 2, 3], 60)
    assert {each.accepted for each in answer.rounds} >= {0, 1, 3, 4}
    assert set(rerun[1:]) == {1, 2}  # the root, and an accepted leaf
    fresh = draft.stock(torch.tensor([[1, 2, 3, *answer.tokens]])).logits[0]
    for length, logits in roots:
        torch.testing.assert_close(logits, fresh[length - 1], atol=1e-4, rtol=0)


@pytest.mark.parametrize(("ours", "theirs"), [(320, 258), (258, 320)])
@pytest.mark.parametrize("accept", ["exact", "rejection"])
def test_a_vocabulary_that_is_only_padded_differently_works(tmp_path, ours, theirs, accept):
    target, draft = (TinyModel(tmp_path / str(n), "llama", vocab_size=n) for n in (ours, theirs))
    engine = drafted_by(target, draft, {"temperature": 2.0, "accept": accept})
    tokens = run(engine, [ours - 1, 4], 60).tokens
    assert ours - 62 <= max(tokens) < ours
    if accept == "exact":
        assert tokens == run(target.engine(temperature=2.0), [ours - 1, 4], 60).tokens


@pytest.mark.parametrize("variant", ["gpt2", "gpt-neo"])
def test_a_draft_model_with_a_shorter_context_costs_only_acceptance(tiny, tmp_path, variant):
    draft = TinyModel(tmp_path, variant, max_position_embeddings=24)
    expected = run(tiny().engine(), [5, 9], 50).tokens
    assert run(drafted_by(tiny(), draft, tree="dynamic"), [5, 9], 50).tokens == expected


def test_special_tokens_may_have_other_names(tiny):
    draft = Path(shutil.copytree(tiny().folder, "renamed"))
    for file in draft.glob("tokenizer*.json"):
        file.write_text(file.read_text().replace("<|e|>", "<|reserved|>"))
    engine = support.make_engine(tiny().models, None, {"drafter_path": "renamed", "levels": 2})
    assert run(engine, [5, 9], 12).tokens == run(tiny().engine(), [5, 9], 12).tokens


def test_a_model_that_cannot_take_back_a_token_cannot_draft(tiny):
    with pytest.raises(EagleError, match="cannot remove a token from its cache"):
        drafted_by(tiny(), tiny("rwkv"))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--drafter", "model"], "needs --drafter-path"),
        (["--drafter", "medusa"], "needs --ea-model-path"),
        (["--drafter", "mlp", "--ea-model-path", TOY / "eagle1"], "needs --drafter eagle"),
        (["--drafter", "lookup", "--drafter-path", "x"], "does not read --drafter-path"),
        (["--drafter-path", "x", "--ea-model-path", "y"], "not both"),
        (["--drafter", "oracle"], "--drafter must be"),
        (["--confidence-threshold", 2], "between 0 and 1"),
    ],
)
def test_a_drafter_without_what_it_needs_is_refused(capsys, flags, cause):
    assert cause in support.refusal(capsys, "generate", "t1", *TOY_TARGET, *flags)


def test_inference_sps_has_spec_benchs_flags_and_file(questions):
    flags = ["--model-path", TOY / "target", "--drafter-path", TOY / "target", "--model-id", "sps"]
    flags += [*questions, "--max-new-tokens", 15, "--temperature", 0.7, "--dtype", "float32"]
    assert inference_sps.main(list(map(str, flags))) == 0
    (file,) = Path("data").glob("*/model_answer/sps.jsonl")
    line = support.read_lines(file)[0]
    assert line["choices"][0]["accept_lengths"] == [6, 8, 6, 8]
    assert line["run"]["options"]["accept"] == "rejection"
    assert "not plain sampling's tokens" in stats(file)["notes"][0]
