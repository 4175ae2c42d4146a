import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from eagle import EagleError
from tests import support
from tests.support import LLAMA3_ROPE, edit_json, load_models, opened


def logits_of(decoder, rows):
    tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    cache = decoder.new_cache(len(tokens))
    return decoder.logits(support.prefill(decoder, tokens, list(map(len, rows)), cache).features)


@pytest.fixture
def copy(tiny, tmp_path):
    return lambda variant="llama-tied": shutil.copytree(tiny(variant).folder, tmp_path / variant)


@pytest.mark.parametrize("variant", support.VARIANTS)
def test_ragged_rows_give_stock_logits(tiny, variant, monkeypatch):
    monkeypatch.setattr("eagle.nn.slots.CHUNK", 7)
    model, rows = tiny(variant), [torch.randint(258, (length,)) for length in (3, 17)]
    for row, ours in zip(rows, logits_of(model.models.decoder, rows), strict=True):
        stock = model.stock(row[None]).logits[0]
        torch.testing.assert_close(ours[: len(row)], stock, atol=1e-4, rtol=0)


@pytest.mark.parametrize("layout", ["transformers 4", "transformers 5"])
def test_rope_scaling_holds_at_position_4000_in_both_config_layouts(tiny, copy, layout):
    folder = copy("llama3")
    if layout == "transformers 4":
        scaling = {key: value for key, value in LLAMA3_ROPE.items() if key != "rope_theta"}
        edit_json(folder / "config.json", rope_parameters=..., rope_theta=5e5, rope_scaling=scaling)
    text = torch.randint(258, (4001,))
    with torch.no_grad():
        stock = tiny("llama3").stock(text[None]).logits[0, [0, 4000]]
    ours = logits_of(load_models(folder).decoder, [text])[0, [0, 4000]]
    torch.testing.assert_close(ours, stock, atol=1e-4, rtol=0)


def test_the_variants_cover_shards_and_a_tied_single_file(tiny):
    assert len(list(tiny().folder.glob("model-*.safetensors"))) > 1
    assert "lm_head.weight" not in load_file(tiny("llama-tied").folder / "model.safetensors")


def test_the_fingerprint_follows_the_weights_not_the_files(tiny, tmp_path):
    model = tiny()
    model.stock.save_pretrained(tmp_path)
    assert opened(str(tmp_path)).fingerprint == model.models.target.fingerprint
    tensors = load_file(tmp_path / "model.safetensors")
    tensors["model.layers.1.self_attn.v_proj.weight"] += 1e-3
    save_file(tensors, tmp_path / "model.safetensors")
    assert opened(str(tmp_path)).fingerprint != model.models.target.fingerprint


@pytest.mark.parametrize(("eos", "expected"), [(7, {7}), ([7, 9], {7, 9}), (None, set())])
def test_eos_ids_come_from_the_generation_config(copy, eos, expected):
    folder = copy()
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": eos}))
    assert opened(str(folder)).eos_token_ids == expected


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "gpt2"}, "'gpt2' is not among"),
        ({"quantization_config": {"bits": 4}}, "quantized"),
        ({"hidden_act": "gelu"}, "silu"),
        ({"hidden_size": ...}, "hidden_size must be"),
        ({"rms_norm_eps": "small"}, "rms_norm_eps"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"rope_type": "novel", "rope_theta": 1e4}}, "'novel' is not"),
        ({"tie_word_embeddings": False}, "missing tensors: lm_head.weight"),
        ({"num_hidden_layers": 2}, "unexpected tensors: model.layers.2"),
        ({"intermediate_size": 8}, r"down_proj.weight is \[32, 40\], not \[32, 8\]"),
    ],
)
def test_a_model_that_would_run_wrongly_is_refused(copy, changes, cause):
    folder = copy()
    edit_json(folder / "config.json", **changes)
    with pytest.raises(EagleError, match=cause):
        opened(str(folder), backend="fast")


def test_a_missing_or_truncated_shard_is_named(copy):
    folder = copy("llama")
    shard = min(folder.glob("model-*"))
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(EagleError, match=f"{shard.name} is missing or damaged"):
        opened(str(folder))
    shard.unlink()
    with pytest.raises(EagleError, match=f"{shard.name} is missing or damaged"):
        opened(str(folder))


def test_weights_that_overflow_the_dtype_are_named(copy):
    path = copy() / "model.safetensors"
    tensors = load_file(path)
    tensors["model.norm.weight"][0] = 7e4
    save_file(tensors, path)
    with pytest.raises(EagleError, match=r"norm\.weight holds values that are not finite"):
        _ = load_models(path.parent, dtype="float16").decoder


def test_a_model_without_a_chat_template_is_refused_by_name(copy):
    folder = copy()
    (folder / "chat_template.jinja").unlink()
    with pytest.raises(EagleError, match="has no chat template"):
        opened(str(folder)).chat.prompt([{"role": "user", "content": "hi"}])


@pytest.mark.parametrize("length", [5, 90], ids=["fused", "stock"])
def test_taps_are_transformers_hidden_states(tiny, length):
    model, tokens = tiny("qwen3"), torch.randint(258, (1, length))
    decoder = model.models.decoder
    features = support.prefill(decoder, tokens, [length], decoder.new_cache(1), (0, 2)).features
    states = model.stock(tokens, output_hidden_states=True).hidden_states
    expected = torch.cat([states[0], states[2], states[3]], -1)
    torch.testing.assert_close(features, expected, atol=1e-4, rtol=0)


def test_an_old_checkpoint_of_sharded_pickles_loads(tiny):
    model = tiny()
    folder = shutil.copytree(model.folder, Path("old"), ignore=shutil.ignore_patterns("model*"))
    weights = model.stock.state_dict()
    shards = {name: f"pytorch_model-{n % 2}.bin" for n, name in enumerate(weights)}
    for shard in set(shards.values()):
        torch.save({k: v for k, v in weights.items() if shards[k] == shard}, folder / shard)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shards}))
    engine = support.make_engine(support.load_models(folder), None)
    assert support.run(engine, [1, 2], 9).tokens == support.stock_greedy(model.stock, [1, 2], 9)
