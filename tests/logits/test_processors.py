"""Under each processor, a tree gives the ids of transformers' `generate` and of plain decoding."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import MinPLogitsWarper

import eagle
from eagle import EagleError, SamplingParams
from eagle.core.records import Request
from eagle.core.sampling import Sampler
from eagle.model.ea_model import EaModel
from tests import support
from tests.support import TOY, read_lines

LENGTH = 40


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """With 12 tokens its text repeats itself, so every processor has work to do."""
    return support.TinyModel(tmp_path_factory.mktemp("few"), "llama", vocab_size=12)


def generated(model, prompt, **settings):
    ids = torch.tensor([prompt])
    settings = {"max_new_tokens": LENGTH, "do_sample": False, "pad_token_id": 0} | settings
    output = model.stock.generate(ids, attention_mask=torch.ones_like(ids), **settings)
    return output[0, len(prompt) :].tolist()


def on_a_tree(models, model, prompt, wanted, **sampling):
    """The drafter knows `wanted`, and puts it on any branch."""
    engine = support.make_method(models, model.head_folder, "dynamic").new_engine()
    engine = support.scripted(engine, [prompt + wanted], rank=support.mixed_ranks)
    return engine.generate([Request(prompt, SamplingParams(LENGTH, **sampling))])[0]


def cases(raw):
    """Each has transformers' settings, and ours. `raw` is the text without any processor."""
    return {
        "repetition": ({"repetition_penalty": 1.6},) * 2,
        "reward": ({"repetition_penalty": 0.6},) * 2,
        "ngram": ({"no_repeat_ngram_size": 3},) * 2,
        "bad words": ({"bad_words_ids": [raw[3:5], raw[8:11]]},) * 2,
        "suppress": ({"suppress_tokens": raw[2:3]}, {"suppress_token_ids": raw[2:3]}),
        "bias": (
            {"sequence_bias": [[[raw[1]], -0.7], [[3], 0.6]]},
            {"logit_bias": {raw[1]: -0.7, 3: 0.6}},
        ),
        "min length": (
            {"min_new_tokens": 17, "eos_token_id": raw[2]},
            {"min_new_tokens": 17, "stop_token_ids": raw[2:3]},
        ),
    }


@pytest.mark.parametrize("name", cases([0] * 11))
def test_greedy_speculation_gives_the_ids_of_generate(model, name):
    prompt = [5, 9, 7, 9]
    raw = generated(model, prompt)
    theirs, ours = cases(raw)[name]
    wanted = generated(model, prompt, **theirs)
    answer = on_a_tree(model.models, model, prompt, wanted, **ours)
    assert answer.tokens == wanted != raw
    assert max(each.accepted for each in answer.rounds) >= 3


OWN = {
    "repetition_penalty": lambda raw: 1.6,
    "encoder_repetition_penalty": lambda raw: 4.0,
    "no_repeat_ngram_size": lambda raw: 4,
    "encoder_no_repeat_ngram_size": lambda raw: 1,
    "bad_words_ids": lambda raw: [raw[:2], raw[2:3]],
    "sequence_bias": lambda raw: [[raw[:2], -9.0], [[4, 2], 9.0]],
    "min_length": lambda raw: 30,
    "min_new_tokens": lambda raw: 30,
    "forced_eos_token_id": lambda raw: raw[-1] % 11 + 1,
    "exponential_decay_length_penalty": lambda raw: [2, 1.7],
    "suppress_tokens": lambda raw: raw[1:2],
    "begin_suppress_tokens": lambda raw: raw[:1],
}


@pytest.mark.parametrize("name", OWN)
def test_a_checkpoints_own_processor_applies_as_in_generate(model, name):
    prompt = [5, 9, 7, 9, *generated(model, [5, 9, 7, 9])[:3]]
    raw = generated(model, prompt)
    eos = raw[2] if name.startswith("min") else min({*range(12)} - {*raw})
    config = {"eos_token_id": eos, name: OWN[name](raw)}
    shutil.copytree(model.folder, "own")
    Path("own/generation_config.json").write_text(json.dumps(config))
    wanted, models = generated(model, prompt, **config), support.load_models("own")
    without = generated(model, prompt, eos_token_id=eos)
    assert on_a_tree(models, model, prompt, wanted).tokens == wanted != without
    engine = support.make_engine(models, None, generation_config="none")
    assert support.run(engine, prompt, LENGTH).tokens == without


def test_presence_and_frequency_count_only_the_answer(model):
    def penalize(ids, scores):
        counts = torch.bincount(ids[0, 3:], minlength=12)
        return scores - 0.3 * counts - 0.5 * (counts > 0)

    wanted = generated(model, [5, 9, 7], logits_processor=[penalize])
    penalties = {"frequency_penalty": 0.3, "presence_penalty": 0.5}
    assert on_a_tree(model.models, model, [5, 9, 7], wanted, **penalties).tokens == wanted


@given(st.floats(0, 1), st.floats(0.2, 3))
def test_min_p_keeps_the_tokens_that_transformers_keeps(min_p, temperature):
    logits = torch.randn(3, 50)
    wanted = MinPLogitsWarper(min_p)(None, logits / temperature).isfinite()
    assert torch.equal(Sampler(temperature, min_p=min_p).scores(logits).isfinite(), wanted)


TOKENS = st.integers(0, 11)
SAMPLINGS = st.fixed_dictionaries(
    {"temperature": st.sampled_from([0.5, 1.0]), "seed": st.integers(0, 99)},
    optional={
        "repetition_penalty": st.floats(0.5, 2),
        "presence_penalty": st.floats(-1, 2),
        "frequency_penalty": st.floats(0, 1),
        "min_p": st.floats(0, 0.6),
        "no_repeat_ngram_size": st.integers(3, 5),
        "min_new_tokens": st.integers(0, 30),
        "stop_token_ids": st.tuples(TOKENS),
        "logit_bias": st.dictionaries(TOKENS, st.floats(-3, 3), max_size=3),
        "bad_words_ids": st.lists(st.lists(TOKENS, min_size=1, max_size=3), max_size=3),
    },
)


@settings(max_examples=40)
@given(prompt=st.lists(TOKENS, min_size=1, max_size=5), sampling=SAMPLINGS)
def test_sampled_speculation_gives_plain_decodings_ids(model, prompt, sampling):
    plain = support.make_method(model.models, None).new_engine()
    (wanted,) = plain.generate([Request(prompt, SamplingParams(LENGTH, **sampling))])
    assert on_a_tree(model.models, model, prompt, wanted.tokens, **sampling).tokens == wanted.tokens


def test_a_bad_word_is_banned_in_the_text():
    model = eagle.load(base_model_path=TOY / "target", device="cpu", drafter="lookup")
    phrase = " ".join(model.generate(["t9 t88"], max_new_tokens=20)[0].text.split()[3:5])
    assert phrase not in model.generate(["t9 t88"], max_new_tokens=20, bad_words=phrase)[0].text


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ({"repetition_penalty": 0}, "--repetition-penalty must be between"),
        ({"min_p": 2}, "--min-p must be between"),
        ({"presence_penalty": float("nan")}, "--presence-penalty must be"),
        ({"logit_bias": {96: 1}}, "token id 96"),
        ({"logit_bias": {1: float("nan")}}, "--logit-bias"),
        ({"bad_words_ids": [[1, 999]]}, "token id 999"),
        ({"bad_words": [" "]}, "cannot be empty"),
    ],
)
def test_a_bad_value_is_refused(toy, option, cause):
    with pytest.raises(EagleError, match=cause):
        support.make_method(toy, None).new_engine().add_request([1], SamplingParams(**option))


@pytest.fixture
def penalized(questions):
    """Flags for a copy of the toy that ships a repetition penalty."""
    shutil.copytree(TOY / "target", "own")
    Path("own/generation_config.json").write_text('{"repetition_penalty": 3.0}')
    target = ["--base-model-path", "own", "--device", "cpu", "--max-new-tokens", 24]
    return [*target, *questions, "--ea-model-path", TOY / "eagle1", "--nodes", 4]


def texts(name):
    return [line["choices"][0]["turns"] for line in read_lines(name)]


def as_if_stored_earlier(name, record):
    """Keep the first line, without the options that came with the processors."""
    line = read_lines(name)[0]
    for key in ("generation_config", "own_processors", "repetition_penalty", "json_schema"):
        del record(line)[key]
    support.write_lines(name, [line])


def test_the_answer_file_records_the_checkpoints_processors(penalized, capsys):
    for name in ("auto", "none"):
        flags = ["--generation-config", name, "--answer-file", f"{name}.jsonl", "--paired"]
        assert support.eagle("eval", *penalized, *flags) == 0
    options = read_lines("auto.jsonl")[0]["run"]["options"]
    assert options["own_processors"] == {"repetition_penalty": options["repetition_penalty"]}
    assert texts("auto-baseline.jsonl") == texts("auto.jsonl") != texts("none.jsonl")
    message = support.refusal(capsys, "eval", *penalized, "--answer-file", "none.jsonl")
    assert "different generation_config, repetition_penalty" in message
    for name in ("auto", "none"):
        flags = [*penalized[-4:], "--answer-file", f"{name}-replayed.jsonl"]
        assert support.eagle("replay", f"{name}.jsonl", *flags) == 0
        live, replayed = (read_lines(f"{name}{end}.jsonl")[0] for end in ("", "-replayed"))
        assert live["choices"][0]["accept_lengths"] == replayed["choices"][0]["accept_lengths"]


def test_upstreams_names_and_presets_keep_the_raw_logits(penalized):
    from eagle.evaluation import gen_ea_answer

    Path("preset.toml").write_text("seed = 0")
    assert gen_ea_answer.main([*map(str, penalized), "--answer-file", "script.jsonl"]) == 0
    assert support.eagle("eval", *penalized, "--preset", "preset.toml", "--answer-file", "p") == 0
    assert support.eagle("eval", *penalized, "--repetition-penalty", 1, "--answer-file", "r") == 0
    assert texts("script.jsonl") == texts("p") == texts("r")
    upstream = EaModel.from_pretrained(base_model_path="own", ea_model_path=TOY / "eagle1")
    ours = eagle.load(base_model_path="own", drafter="none", max_new_tokens=24)
    raw = ours.generate([[9, 88]], generation_config="none")[0].token_ids
    ids = upstream.eagenerate(torch.tensor([[9, 88]]), max_new_tokens=24)[0, 2:].tolist()
    assert ids == raw != ours.generate([[9, 88]])[0].token_ids


def test_a_stored_run_resumes_as_it_began(penalized, caplog):
    flags = ["eval", *penalized, "--answer-file", "old.jsonl"]
    assert support.eagle(*flags, "--generation-config", "none") == 0
    wanted = texts("old.jsonl")
    as_if_stored_earlier("old.jsonl", lambda line: line["run"]["options"])
    assert support.eagle(*flags, "--frequency-penalty", 1) == 2
    assert support.eagle(*flags) == 0
    assert texts("old.jsonl") == wanted
    assert "began without the checkpoint's repetition_penalty" in caplog.text


def test_stored_distilled_data_resumes_as_it_began(penalized):
    flags = ["distill", *penalized[:6], "--prompts", "questions.jsonl", "--output", "data.jsonl"]
    assert support.eagle(*flags, "--generation-config", "none") == 0
    wanted = [line["messages"] for line in read_lines("data.jsonl")]
    as_if_stored_earlier("data.jsonl", lambda line: line["made_with"])
    assert support.eagle(*flags) == 0
    assert [line["messages"] for line in read_lines("data.jsonl")] == wanted


@pytest.mark.parametrize("config", [{"repetition_penalty": "1.1"}, {"bad_words_ids": [[96]]}])
def test_a_broken_generation_config_is_named(penalized, capsys, config):
    Path("own/generation_config.json").write_text(json.dumps(config))
    assert f"has an invalid {next(iter(config))}" in support.refusal(capsys, "eval", *penalized)
