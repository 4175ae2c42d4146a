"""Encoder-decoder targets give the ids of transformers' generate."""

import json
import shutil
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import scipy.signal
import soundfile
import torch
import transformers

import eagle as package
from eagle.conversations.audio import read_audio
from eagle.evaluation import stats
from eagle.models.hf.seq2seq.decoder import Seq2SeqDecoder
from eagle.models.seq2seq_target import Seq2SeqTarget
from tests import support
from tests.support import TOY_TARGET, eagle, read_lines, refusal, write_lines

SIZES = {"vocab_size": 258, "d_model": 32, "decoder_start_token_id": 256, "eos_token_id": 257}
LAYERS = {"encoder_layers": 1, "decoder_layers": 3, "encoder_ffn_dim": 40, "decoder_ffn_dim": 40}
LAYERS |= {"encoder_attention_heads": 4, "decoder_attention_heads": 4, "bos_token_id": 0}
CONFIGS = {
    "t5": {
        "d_kv": 6,
        "d_ff": 40,
        "num_layers": 3,
        "num_heads": 4,
        "relative_attention_max_distance": 20,
    },
    "bart": LAYERS | {"max_position_embeddings": 64, "scale_embedding": True},
    "whisper": LAYERS
    | {"max_source_positions": 50, "max_target_positions": 40, "pad_token_id": 257},
}
LANGUAGES = {"<|en|>": 250, "<|de|>": 251, "<|fr|>": 252}
SETTINGS = {
    "t5": {"suppress_tokens": list(range(0, 250, 2))},
    "bart": {"forced_bos_token_id": 5, "forced_eos_token_id": 257, "min_length": 6, "num_beams": 2},
    "whisper": {
        "lang_to_id": LANGUAGES,
        "task_to_id": {"translate": 253, "transcribe": 254},
        "forced_decoder_ids": [[1, None], [2, 254]],
        "no_timestamps_token_id": 255,
        "is_multilingual": True,
        "suppress_tokens": [1, 2, 256, 257],
        "begin_suppress_tokens": list(range(3, 200)),
    },
}
TEXTS = ["a", "one two three one two", "Grüße"]
TREES = [{"drafter": "none"}, {"tree": "chain"}, {"levels": 3, "nodes": 9, "width": 3}, {}]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """made(family) is a folder and its stock model. A `sibling` differs a little from it."""

    @cache
    def make(family, sibling=""):
        folder = tmp_path_factory.mktemp(family)
        torch.manual_seed(1)
        stock = auto_class(family).from_config(
            transformers.AutoConfig.for_model(family, **SIZES, **CONFIGS[family])
        )
        support.randomize(stock)
        with torch.no_grad():
            for name, weight in stock.named_parameters():
                if "embed_tokens" in name or "shared" in name:
                    weight *= 0.3  # Otherwise a tied output layer only repeats its input.
                elif sibling and sibling in name.split(".")[:2]:
                    weight += 0.02 * torch.randn_like(weight)
        stock.save_pretrained(folder)
        ids = {key: value for key, value in SIZES.items() if key.endswith("_id")}
        (folder / "generation_config.json").write_text(json.dumps(ids | SETTINGS[family]))
        tokenizer = support.byte_tokenizer()
        tokenizer.chat_template = None
        tokenizer.save_pretrained(folder)
        transformers.WhisperFeatureExtractor(chunk_length=1).save_pretrained(folder)
        return folder, auto_class(family).from_pretrained(folder)

    return make


def auto_class(family):
    kind = "SpeechSeq2Seq" if "whisper" in family else "Seq2SeqLM"
    return getattr(transformers, f"AutoModelFor{kind}")


def tone(name, hertz=300, rate=16000, seconds=0.9, channels=1):
    wave = 0.5 * np.sin(2 * np.pi * hertz * np.arange(int(rate * seconds)) / rate)
    soundfile.write(name, np.repeat(wave[:, None], channels, 1), rate)
    return Path(name)


def prompts_for(family):
    return [tone(f"{n}.wav", 300 * n**2) for n in (1, 2, 3)] if family == "whisper" else TEXTS


def stock_ids(name, stock, prompt, tokens, **options):
    if isinstance(prompt, Path):
        extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
        inputs = extractor(soundfile.read(prompt)[0], sampling_rate=16000, return_tensors="pt")
    else:
        inputs = transformers.AutoTokenizer.from_pretrained(name)(prompt, return_tensors="pt")
    options |= {"max_new_tokens": tokens, "num_beams": 1, "return_dict_in_generate": True}
    return stock.generate(next(iter(inputs.values())), **options)["sequences"][0].tolist()


@pytest.mark.parametrize("family", CONFIGS)
def test_greedy_ids_equal_stock_generates_for_every_tree_and_batch(made, family):
    (folder, stock), prompts = made(family), prompts_for(family)
    expected = [stock_ids(folder, stock, prompt, 24) for prompt in prompts]
    assert len({*expected[1]}) > 4
    model = package.load(base_model_path=folder, device="cpu", max_new_tokens=24)
    support.random_head(
        "head",
        model._models.target.shape,
        kind="eagle3",
        eagle_aux_hidden_state_layer_ids=[0, 1, 2],
    )
    sibling = {"drafter_path": made(family, "encoder")[0]}
    for options in [*(sibling | tree for tree in TREES), {"ea_model_path": "head", "nodes": 5}]:
        for rows in (1, 2):
            answers = model.generate(prompts, batch_size=rows, **options)
            assert [each.prompt_ids + each.token_ids for each in answers] == expected, options
        assert answers.tau > 1.3 or not {"tree", "levels"} & options.keys()
    sampled = [
        model.generate(prompts, temperature=1, seed=0, **sibling | tree) for tree in TREES[:3]
    ]
    assert sampled[0] == sampled[1] == sampled[2]


def test_task_and_language_reach_the_prompt(made):
    (folder, stock), speech = made("whisper"), {"task": "translate", "language": "german"}
    model = package.load(base_model_path=folder, device="cpu", **speech)
    (answer,) = model.generate([tone("a.wav")], drafter="none", max_new_tokens=6)
    assert answer.prompt_ids == [256, 251, 253, 255]
    assert answer.prompt_ids + answer.token_ids == stock_ids(
        folder, stock, Path("a.wav"), 6, **speech
    )


@pytest.mark.parametrize(("differing", "encodings"), [("decoder", 1), ("encoder", 2)])
def test_a_sibling_shares_an_equal_encoder(made, monkeypatch, differing, encodings):
    paths = {"base_model_path": made("t5")[0], "drafter_path": made("t5", differing)[0]}
    model, calls, encode = package.load(**paths, device="cpu"), [], Seq2SeqDecoder.encode_inputs
    monkeypatch.setattr(Seq2SeqDecoder, "encode_inputs", lambda *a: calls.append(1) or encode(*a))
    model.generate(TEXTS[:1], tree="static", max_new_tokens=20)
    assert len(calls) == encodings


def test_lookup_searches_the_source(made):
    model = package.load(base_model_path=made("bart")[0], device="cpu", drafter="lookup")
    (answer,) = model.generate([[9, 5, 70, 71, 72]], tree="chain", levels=3, trace_trees=True)
    assert answer.rounds[0].tree.tokens == [5, 70, 71, 72]  # The model is forced to start with 5.


@pytest.mark.parametrize("family", ["bart", "whisper"])
def test_eval_replay_distill_and_train(made, family, capsys):
    Path("set").mkdir()
    key = "audio" if family == "whisper" else "turns"
    asked = prompts_for(family)
    asked = [shutil.move(each, "set") and each.name for each in asked] if key == "audio" else asked
    write_lines("set/q.jsonl", [{key: each} for each in asked])
    target = ["--base-model-path", made(family)[0], "--device", "cpu"]
    method = ["--drafter-path", made(family, "encoder")[0], "--nodes", 4]
    flags = ["--question-file", "set/q.jsonl", "--max-new-tokens", 12, "--paired"]
    assert eagle("eval", *target, *method, *flags, "--answer-file", "a.jsonl") == 0
    printed, summary = capsys.readouterr(), stats("a.jsonl")
    assert ("num_beams=2" in printed.err) == (family == "bart")
    assert "decoding speedup" in printed.out
    assert (summary["identical_questions"], summary["time_shares"]["encoder"] > 0) == (3, True)
    assert eagle("report", "a.jsonl") == 0
    assert eagle("replay", "a-baseline.jsonl", "--answer-file", "r.jsonl", *method) == 0
    assert stats("r.jsonl")["alpha"] == summary["alpha"]

    data = ["--prompts", "set" if key == "audio" else "set/q.jsonl", "--max-new-tokens", 12]
    assert (
        eagle("distill", *target, *data, "--temperature", 0, "-o", "d.jsonl", "--feature-dir", "f")
        == 0
    )
    turns = [line["choices"][0]["per_turn"][0] for line in read_lines("a.jsonl")]
    assert [line["decoded"][0]["token_ids"] for line in read_lines("d.jsonl")] == [
        turn["token_ids"] for turn in turns
    ]
    training = ["--data", "d.jsonl", "--feature-dir", "f", "--max-steps", 30, "--held-out", 0]
    assert eagle("train", *target, *training, "--lr", 0.02, "--output-dir", "head") == 0
    assert "capturing features" not in capsys.readouterr().err
    head = ["--ea-model-path", "head", "--tree", "chain", "--answer-file", "h.jsonl"]
    assert eagle("replay", "a.jsonl", *head) == 0
    assert stats("h.jsonl")["tau"] > 1.5


def test_wrong_inputs_are_refused_before_any_weights_load(made, monkeypatch, capsys):
    monkeypatch.setattr(Seq2SeqTarget, "load", lambda *_: pytest.fail("weights were loaded"))
    whisper = ["--base-model-path", made("whisper")[0], "--drafter", "lookup"]
    Path("empty.wav").touch()
    Path("damaged.flac").write_bytes(tone("whole.flac").read_bytes()[:700])
    tone("silent.wav", seconds=0)
    tone("long.wav", seconds=1.5)
    causes = {"absent.wav": "no such file", "empty.wav": "empty", "silent.wav": "holds no sound"}
    causes |= {"damaged.flac": "damaged", "long.wav": "reads 1 seconds at most"}
    for name, cause in causes.items():
        assert cause in refusal(capsys, "generate", "--audio", name, *whisper)
        questions = write_lines("q.jsonl", [{"audio": "whole.flac"}, {"audio": name}])
        assert cause in refusal(capsys, "eval", "--question-file", questions, *whisper)
    assert "reads speech, not text" in refusal(capsys, "generate", "Hello", *whisper)
    assert "reads speech, not text" in refusal(capsys, "eval", *whisper)
    assert "reads speech" in refusal(capsys, "serve", "--port", 0, *whisper)
    assert "not one of de, en" in refusal(
        capsys, "generate", "--audio=whole.flac", *whisper, "--language=xx"
    )
    for target in (TOY_TARGET, ["--base-model-path", made("t5")[0]]):
        flags = [*target, "--drafter", "lookup"]
        assert "reads text, not speech" in refusal(capsys, "generate", "--audio=whole.flac", *flags)
        assert "are for speech" in refusal(capsys, "generate", "t1", "--task=translate", *flags)
    mixed = [*TOY_TARGET, "--drafter-path", made("t5")[0]]
    assert "another kind of model" in refusal(capsys, "generate", "t1", *mixed)


@pytest.mark.parametrize("name", ["a.flac", "a.mp3", "a.ogg", "a.wav"])
def test_any_format_rate_and_channels_give_the_same_sound(name):
    clean = read_audio(tone("clean.wav"), 16000, 30)
    other = read_audio(tone(name, rate=44100, channels=2), 16000, 30)
    assert other[500 : len(clean) - 500] == pytest.approx(clean[500:-500], abs=0.03)


@pytest.mark.pretrained
@pytest.mark.parametrize("name", ["google/flan-t5-small", "openai/whisper-tiny"])
def test_a_real_model_gives_stock_generates_ids(name):
    prompts = ["Translate to German: The old house has a red door.", "What is the sun?"]
    if "whisper" in name:
        prompts = [support.ROOT / "tests/data/speech.flac"]
        samples, _ = soundfile.read(prompts[0])
        stereo = np.repeat(scipy.signal.resample_poly(samples, 441, 160)[:, None], 2, 1)
        soundfile.write("stereo.flac", stereo, 44100)
        soundfile.write("mono.wav", samples, 16000)
    model = package.load(base_model_path=name, device="cpu", max_new_tokens=20)
    stock = auto_class(name).from_pretrained(model._models.target.folder)
    expected = [stock_ids(model._models.target.folder, stock, prompt, 20) for prompt in prompts]
    for rows, tree in ((1, TREES[1]), (2, TREES[2])):
        answers = model.generate(prompts, drafter_path=name, batch_size=rows, **tree)
        assert [each.prompt_ids + each.token_ids for each in answers] == expected
        assert answers.tau > 2
    if "whisper" in name:
        copies = model.generate([Path("stereo.flac"), Path("mono.wav")], drafter="none")
        assert copies[0].text == copies[1].text == answers[0].text
        assert "young man" in answers[0].text
