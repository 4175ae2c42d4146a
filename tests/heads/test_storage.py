import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from eagle import EagleError
from eagle.drafters.head import open_head
from eagle.heads.storage import StoredHead
from eagle.models.placement import Placement
from tests import support
from tests.support import TOY, edit_json, random_head, unroll

CPU = Placement.on(torch.device("cpu"), torch.float32)


def guesses(head, inputs):
    with torch.no_grad():
        return next(unroll(head, *inputs, 1))


@pytest.fixture
def shape(tiny):
    return tiny().models.target.shape


@pytest.mark.parametrize(
    "config", [{"qkv_bias": True}, {"bias": False}, {"num_hidden_layers": 2}], ids=str
)
def test_biases_and_further_layers_round_trip(tmp_path, shape, config):
    head, inputs = random_head(tmp_path, shape, **config), torch.randn(2, 1, 9, 32)
    names = load_file(tmp_path / "model.safetensors").keys()
    assert ("fc.bias" in names) == config.get("bias", True)
    assert ("layers.0.self_attn.k_proj.bias" in names) == ("qkv_bias" in config)
    assert ("layers.1.input_layernorm.weight" in names) == ("num_hidden_layers" in config)
    loaded = StoredHead(str(tmp_path), shape).load(CPU)
    torch.testing.assert_close(guesses(loaded, inputs), guesses(head, inputs), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("kind", "vocabulary"), [("eagle1", None), ("eagle3", torch.arange(72))])
def test_a_saved_head_has_upstreams_tensors(tmp_path, toy, kind, vocabulary):
    random_head(tmp_path, toy.target.shape, vocabulary, kind)
    theirs = torch.load(TOY / kind / "pytorch_model.bin", weights_only=True)
    theirs.pop("embed_tokens.weight", None)
    ours = load_file(tmp_path / "model.safetensors")
    assert {k: v.shape for k, v in ours.items()} == {k: v.shape for k, v in theirs.items()}


@pytest.mark.parametrize("dropped", [["rope_parameters"], ["rope_theta", "rope_scaling"], []])
def test_rope_scaling_survives_saving_in_either_layout(tiny, tmp_path, dropped):
    model = tiny("llama3")
    folder = shutil.copytree(model.head_folder, tmp_path / "head")
    edit_json(folder / "config.json", **dict.fromkeys(dropped, ...))
    stored = StoredHead(str(folder), model.models.target.shape)
    assert stored.config.shape.rope.frequencies == model.models.target.shape.rope.frequencies
    inputs = torch.randn(2, 1, 4001, 32)
    ours, before = (guesses(head, inputs)[0, [0, 4000]] for head in (stored.load(CPU), model.head))
    torch.testing.assert_close(ours, before, atol=1e-4, rtol=0)


def test_an_upstream_head_keeps_its_own_rope_not_the_targets(toy):
    stored = StoredHead(str(TOY / "eagle1"), toy.target.shape)
    assert stored.config.shape.rope.parameters["rope_theta"] == 10000
    assert toy.target.shape.rope.parameters["rope_theta"] == 50000


def test_a_heads_own_embeddings_override_the_targets(tiny, tmp_path, shape):
    random_head(tmp_path, shape)
    path, table = tmp_path / "model.safetensors", torch.randn(258, 32)
    save_file(load_file(path) | {"embed_tokens.weight": table}, path)
    model = support.make_engine(tiny().models, tmp_path, "chain").speculation.drafters["eagle"]
    assert torch.equal(model.embed(torch.tensor([5])), table[[5]])


def test_the_draft_vocabulary_is_stored_as_offsets(tmp_path, shape):
    random_head(tmp_path, shape, torch.tensor([2, 3, 9]))
    assert load_file(tmp_path / "model.safetensors")["d2t"].tolist() == [2, 2, 7]
    assert StoredHead(str(tmp_path), shape).vocabulary.tolist() == [2, 3, 9]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"fc.bias": None}, "missing tensors: fc.bias"),
        ({"d2t": None}, "missing tensors: d2t"),
        ({"layers.0.self_attn.q_proj.bias": torch.zeros(32)}, "unexpected tensors: layers.0.self"),
        ({"fc.weight": torch.zeros(32, 96)}, r"fc.weight is \[32, 96\], not \[32, 64\]"),
        ({"d2t": torch.tensor([0, 0, 999])}, "d2t must hold offsets"),
    ],
)
def test_a_wrong_tensor_fails_by_name(tmp_path, shape, changes, cause):
    random_head(tmp_path, shape, torch.tensor([2, 3, 9]))
    tensors = load_file(tmp_path / "model.safetensors") | changes
    save_file({k: v for k, v in tensors.items() if v is not None}, tmp_path / "model.safetensors")
    with pytest.raises(EagleError, match=cause):
        StoredHead(str(tmp_path), shape)


@pytest.mark.parametrize(
    ("folder", "cause"),
    [
        ("eagle1", "does not fit this target: its vocab_size is 96 and the target's is 258"),
        ("eagle3", "does not fit this target"),
        ("target", "is a language model, not a head"),
        ("expected.jsonl", "is a file"),
        ("nowhere", "is not a folder"),
        (".", "has no config.json"),
    ],
)
def test_what_is_not_a_fitting_head_is_refused(shape, folder, cause):
    with pytest.raises(EagleError, match=cause):
        StoredHead(str(TOY / folder), shape)


def test_a_head_trained_on_other_weights_is_flagged(tiny, tmp_path, shape, caplog):
    random_head(tmp_path, shape)
    edit_json(tmp_path / "config.json", eagle_tree={"format_version": 1, "target_fingerprint": "x"})
    open_head(tiny().models, str(tmp_path))
    assert "trained on other weights" in caplog.text


def test_a_later_format_is_refused(tmp_path, shape):
    random_head(tmp_path, shape)
    assert json.loads((tmp_path / "config.json").read_text())["eagle_tree"]["format_version"] == 1
    edit_json(tmp_path / "config.json", eagle_tree={"format_version": 2})
    with pytest.raises(EagleError, match="upgrade"):
        StoredHead(str(tmp_path), shape)


def test_a_pickle_cannot_run_code(tmp_path, toy):
    class Touches:
        def __reduce__(self):
            return Path.touch, (tmp_path / "touched",)

    shutil.copy(TOY / "eagle1" / "config.json", tmp_path)
    torch.save({"fc.bias": Touches()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(EagleError, match="more than plain tensors"):
        StoredHead(str(tmp_path), toy.target.shape)
    assert not (tmp_path / "touched").exists()
