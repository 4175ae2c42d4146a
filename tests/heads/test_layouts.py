"""Tiny heads in the shapes that DeepSpec, SpecForge, speculators and z-lab publish.

tests/engines/test_libraries.py compares the same layouts with those projects' own classes.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import eagle as package
from eagle import EagleError
from eagle.drafters.head import open_head
from eagle.heads.eagle.eagle3 import TAPS_KEY
from eagle.heads.storage import StoredHead
from tests import support
from tests.support import TOY, block_drafts, eagle, edit_json, random_block, random_head, refusal

TEXT, DRAFTED, OUTPUTS = list(range(20, 32)), [3, 5, 7], [0, 2, 5]
SIZES = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 48, "head_dim": 8}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "rms_norm_eps": 1e-6}
QWEN3 = SIZES | {"model_type": "qwen3", "num_hidden_layers": 2, "rope_theta": 1e6}
QWEN3 |= {"layer_types": ["full_attention"] * 2, "num_target_layers": 8, "block_size": 5}
SMALL_HEADS = {
    "markov_rank": 8,
    "enable_confidence_head": True,
    "confidence_head_with_markov": True,
}
NESTED = {"mask_token_id": 95, "target_layer_ids": OUTPUTS}
Z_LAB = QWEN3 | {"architectures": ["DFlashDraftModel"], "dflash_config": NESTED}
DEEPSPEC = QWEN3 | NESTED | {"architectures": ["Qwen3DSparkModel"], "num_anchors": 512}


@pytest.fixture
def shape(toy):
    return toy.target.shape


def ours(shape, kind="dflash", folder="ours", **changes):
    layer = {key: QWEN3[key] for key in SIZES} | {"rope_parameters": {"rope_theta": 1e6}}
    layer["rope_theta"] = 1e6
    random_block(folder, shape, kind, layer=layer, aux_hidden_state_layer_ids=[1, 3, 6], **changes)
    return folder


def republished(folder, fields, change=lambda tensors: tensors, name="theirs"):
    Path(name).mkdir(exist_ok=True)
    save_file(change(load_file(f"{folder}/model.safetensors")), f"{name}/model.safetensors")
    Path(name, "config.json").write_text(json.dumps(fields))
    return name


def drafts(models, folder):
    return block_drafts(models, folder, TEXT, DRAFTED)


def copies(toy):
    tables = {"embed_tokens.weight": toy.embeddings(), "lm_head.weight": toy.lm_head()}
    return lambda tensors: tensors | {name: each.float().clone() for name, each in tables.items()}


@pytest.mark.parametrize("kind", ["dflash", "dspark"])
def test_deepspecs_block_heads_draft_from_their_roots_slot(toy, shape, kind):
    own = SMALL_HEADS if kind == "dspark" else {}
    folder = ours(shape, kind, sample_from_anchor=True, **own)
    fields = DEEPSPEC | {"markov_rank": 0, "enable_confidence_head": False} | own
    theirs = republished(folder, fields, copies(toy))
    head = StoredHead(theirs, shape)
    assert (head.kind.name, head.config.levels, head.config.taps) == (kind, 5, (1, 3, 6))
    torch.testing.assert_close(drafts(toy, theirs), drafts(toy, folder), atol=1e-4, rtol=0)

    flags = ["export", theirs, "--to", "vllm", "-o", "out"]
    assert (eagle(*flags), eagle(*flags, "--base-model-path", TOY / "target")) == (2, 0)
    torch.testing.assert_close(drafts(toy, "out"), drafts(toy, folder), atol=1e-4, rtol=0)
    for name in ("embed_tokens.weight", "lm_head.weight"):  # DeepSpec reads its own copies.
        republished(theirs, fields, lambda t, n=name: t | {n: t[n].flip(0)}, "changed")
        assert not torch.allclose(drafts(toy, "changed"), drafts(toy, folder), atol=0.01)


def test_deepspecs_eagle3_has_qwen3s_layer_and_five_taps(toy, shape):
    layer = {key: QWEN3[key] for key in ("model_type", *SIZES)}
    random_head("ours", shape, kind="eagle3", **layer, **{TAPS_KEY: [1, 2, 3, 5, 7]})
    fields = layer | {"architectures": ["Qwen3Eagle3Model"], "target_layer_ids": [0, 1, 2, 4, 6]}
    fields |= {"num_hidden_layers": 1, "ttt_length": 7, "rope_theta": 5e4}
    theirs = republished(
        "ours", fields, lambda t: {n.replace("midlayer", "layers.0"): t[n] for n in t}
    )
    torch.testing.assert_close(drafts(toy, theirs), drafts(toy, "ours"))


@pytest.mark.parametrize("kind", ["dflash", "eagle3"])
def test_deepspecs_gemma4_heads_load_and_draft_as_they_train(toy, shape, kind):
    rope = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}
    own = {"model_type": "gemma4_text", "attention_k_eq_v": True, "num_hidden_layers": 1}
    layer = SIZES | own | {"head_dim": 16, "num_key_value_heads": 1, "rope_parameters": rope}
    if kind == "dflash":
        scale = {"input_embedding_scale": 32**0.5, "sample_from_anchor": True}
        random_block(
            "ours", shape, kind, layer=layer, aux_hidden_state_layer_ids=[1, 3, 6], **scale
        )
    else:
        random_head("ours", shape, kind=kind, **layer, **{TAPS_KEY: [1, 3, 6]})
    fields = SIZES | own | NESTED | {"global_head_dim": 16, "num_global_key_value_heads": 1}
    fields |= {
        "rope_parameters": {"full_attention": rope, "sliding_attention": {}},
        "block_size": 5,
    }
    fields["architectures"] = ["Gemma4DSparkModel" if kind == "dflash" else "Gemma4Eagle3Model"]
    theirs = republished("ours", fields, copies(toy) if kind == "dflash" else dict)
    torch.testing.assert_close(drafts(toy, theirs), drafts(toy, "ours"), atol=1e-4, rtol=0)
    data = support.write_lines("d.jsonl", [support.conversation("t1", support.words(range(20)))])
    assert eagle("check", *support.TOY_TARGET, "--ea-model-path", theirs, "--data", data) == 0
    edit_json(Path(theirs, "config.json"), final_logit_softcapping=0.01)
    assert drafts(toy, theirs).std() < 0.011


def test_specforges_dspark_keeps_its_keys_in_dflash_config(toy, shape):
    folder = ours(shape, "dspark", markov_head_type="gated", **SMALL_HEADS)
    nested = NESTED | SMALL_HEADS | {"markov_head_type": "gated", "projector_type": "dspark"}
    nested |= {"attention_mode": "gqa", "confidence_head_alpha": 1.0}
    fields = QWEN3 | {"architectures": ["DSparkDraftModel"], "dflash_config": nested}

    def as_before(tensors):
        return {f"logit_head.{n}" if "_head." in n else n: each for n, each in tensors.items()}

    for change in (dict, as_before):
        torch.testing.assert_close(
            drafts(toy, republished(folder, fields, change)), drafts(toy, folder)
        )


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_scaling": {"type": "mrope", "mrope_section": [2, 1, 1]}, "sliding_window": 4},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 5e4, "mrope_interleaved": True}},
        {"model_type": "phi3"},
        {"model_type": "qwen2", "decoder_sparse_step": 1, "target_model_type": "gemma3_text"},
        {"eagle_config": {TAPS_KEY: [1, 3, 4], "use_aux_hidden_state": True}},
    ],
    ids=str,
)
def test_specforges_eagle3_configs_that_change_nothing_on_text(toy, shape, changes):
    random_head("ours", shape, torch.arange(1, 96, 2), "eagle3")
    fields = json.loads(Path("ours/config.json").read_text())
    fields = {k: v for k, v in fields.items() if k not in ("eagle_tree", "rope_parameters")}
    torch.testing.assert_close(
        drafts(toy, republished("ours", fields | changes)), drafts(toy, "ours")
    )


@pytest.mark.parametrize(
    "changes",
    [{"dflash_config": NESTED | {key: True}} for key in ("causal", "causal_head")]
    + [{key: True} for key in ("causal", "causal_head", "is_causal")],
    ids=str,
)
def test_each_spelling_of_a_causal_block_is_applied(toy, shape, changes):
    folder = ours(shape, is_causal=True)
    torch.testing.assert_close(
        drafts(toy, republished(folder, Z_LAB | changes)), drafts(toy, folder)
    )
    assert not torch.allclose(
        drafts(toy, republished(folder, Z_LAB)), drafts(toy, folder), atol=0.01
    )


def test_keys_that_concern_only_training_are_ignored(toy, shape):
    expected = drafts(toy, folder := ours(shape))
    theirs = republished(folder, Z_LAB | {"dflash_config": NESTED | {"max_anchors": 512}})
    edit_json(Path(folder, "config.json"), eagle_tree=..., max_anchors=256)
    for each in (folder, theirs):
        torch.testing.assert_close(drafts(toy, each), expected)


def test_rope_that_turns_neighbouring_channels_is_applied(toy, shape):
    def interleaved(tensors):
        for name in [name for name in tensors if ".q_" in name or ".k_" in name]:
            first, second = tensors[name].unflatten(0, (-1, 2, 4)).unbind(1)
            tensors[name] = torch.stack([first, second], 2).flatten(0, 2)
        return tensors

    expected = drafts(toy, folder := ours(shape))
    theirs = republished(folder, Z_LAB | {"is_neox_style": False}, interleaved)
    torch.testing.assert_close(drafts(toy, theirs), expected)
    assert eagle("export", theirs, "--to", "dflash", "-o", "out") == 0
    torch.testing.assert_close(drafts(toy, "out"), expected)


def test_a_mask_embedding_in_its_own_file_takes_the_mask_tokens_place(toy, shape, capsys):
    theirs = republished(folder := ours(shape, mask_token_id=17), Z_LAB)
    torch.save({"mask_token_id": 95, "embedding": toy.embeddings()[17]}, "theirs/mask_embedding.pt")
    torch.testing.assert_close(drafts(toy, theirs), drafts(toy, folder))
    assert "a mask embedding" in refusal(capsys, "export", theirs, "--to", "dflash", "-o", "out")


def test_gemmas_embedding_scale_applies_once_on_both_sides(tiny, capsys):
    gemma = tiny("gemma2")
    models, shape = gemma.models, gemma.models.target.shape
    random_block("ours", shape, "dflash")
    flags = ["export", "ours", "--base-model-path", gemma.folder, "-o", "out", "--to"]
    assert "input_embedding_scale" in refusal(capsys, *flags, "speculators")
    assert eagle(*flags, "dflash") == 0
    nested = json.loads(Path("out/config.json").read_text())["dflash_config"]
    assert nested["input_embedding_scale"] == pytest.approx(32**0.5)
    torch.testing.assert_close(drafts(models, "out"), drafts(models, "ours"))


def test_a_trained_head_records_that_scale_for_its_export(tiny):
    gemma = tiny("gemma2")
    data = support.write_lines("d.jsonl", [support.conversation("a", "some answer")])
    flags = ["--base-model-path", gemma.folder, "--data", data, "--max-steps", 1]
    assert eagle("train", *flags, "--output-dir", "ours") == 0
    assert eagle("export", "ours", "--to", "eagle", "-o", "out") == 0
    before, after = (
        load_file(f"{each}/model.safetensors")["fc.weight"] for each in ("ours", "out")
    )
    assert (after[:, :32] / before[:, :32]).nanmedian() == pytest.approx(32**0.5, rel=1e-2)
    torch.testing.assert_close(
        *(drafts(gemma.models, f) for f in ("out", "ours")), atol=0.02, rtol=0
    )


@pytest.mark.parametrize(
    "fields",
    [
        {"architectures": ["XPressDraftModel"], "dflash_config": {"projector_type": "xpress"}},
        {"speculators_model_type": "xpress"},
        {"speculators_model_type": "mtp"},
    ],
    ids=str,
)
def test_an_unknown_layout_is_named_as_such(shape, fields):
    with pytest.raises(EagleError, match="unknown layout"):
        StoredHead(republished(ours(shape), QWEN3 | fields), shape)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A target whose layers differ much, and a head that has learnt the inputs of 0, 2 and 4."""
    folder = tmp_path_factory.mktemp("trained")
    model = support.TinyModel(folder, "llama", num_hidden_layers=6)
    model.stock.lm_head.weight.data *= 3
    model.stock.save_pretrained(model.folder, max_shard_size="40KB")
    loaded = package.load(base_model_path=model.folder, drafter="none", device="cpu")
    prompts = support.write_lines(folder / "p.jsonl", [{"prompt": f"q{n}"} for n in range(48)])
    data = loaded.distill(output=folder / "d.jsonl", prompts=prompts, max_new_tokens=48)
    settings = {"max_steps": 50, "batch_size": 8, "gradient_accumulation_steps": 1, "lr": 0.01}
    loaded.train(
        data=data,
        output_dir=folder / "eagle3",
        head="eagle3",
        taps=(0, 2, 4),
        eval_prompts=0,
        **settings,
    )
    return folder


@pytest.mark.parametrize(
    ("written", "changes"), [([0, 2, 4], {}), ([-1, 1, 3], {}), ([0, 2, 4], {"norm_output": True})]
)
def test_a_config_with_several_readings_is_tried_and_the_best_is_recorded(
    trained, capsys, written, changes
):
    shutil.copytree(trained / "eagle3", "head")
    removed = {"eagle_tree": ..., TAPS_KEY: ...}
    edit_json(Path("head/config.json"), eagle_config={TAPS_KEY: written}, **removed, **changes)
    target = ["--base-model-path", trained / "target"]
    flags = ["--ea-model-path", "head", "--question-end", 1, "--max-new-tokens", 2]
    support.write_lines("q.jsonl", [{"prompt": "a"}])
    assert (
        eagle("eval", *target, *flags, "--question-file", "q.jsonl", "--answer-file", "a.jsonl")
        == 0
    )
    assert support.read_lines("a.jsonl")[0]["run"]["options"]["taps"] == [0, 2, 4]
    export = ["export", "head", "--to", "vllm", "-o", "out"]
    assert "several ways" in refusal(capsys, *export)
    assert eagle(*export, *target) == 0
    models = support.load_models(trained / "target")
    torch.testing.assert_close(drafts(models, "out"), drafts(models, trained / "eagle3"))


def test_a_reading_that_leaves_the_target_is_not_tried(toy, shape):
    random_head("head", shape, kind="eagle3")
    edit_json(Path("head/config.json"), eagle_tree=..., eagle_config={TAPS_KEY: [2, 4, 7]})
    assert open_head(toy, "head").config.taps == (2, 4, 7)


@pytest.mark.parametrize(
    ("tensor", "taps", "cause"),
    [
        (torch.full((32, 96), torch.nan), [2, 4, 5], "fc.weight is not finite"),
        (torch.ones(32, 96, dtype=torch.int8), [2, 4, 5], "quantized weights"),
        (torch.ones(32, 96), [5, 4, 2], "must be ascending"),
        (torch.ones(32, 96), [-1, 4, 5], "must be ascending"),
    ],
)
def test_a_broken_head_is_not_exported(shape, capsys, tensor, taps, cause):
    random_head("ours", shape, kind="eagle3")
    fields = json.loads(Path("ours/config.json").read_text()) | {TAPS_KEY: taps}
    theirs = republished("ours", fields, lambda tensors: tensors | {"fc.weight": tensor})
    assert cause in refusal(capsys, "export", theirs, "--to", "vllm", "-o", "out")
    assert not Path("out").exists()


def test_an_export_that_was_killed_runs_again_but_never_replaces_other_weights(capsys):
    flags = ["--to", "eagle", "-o", "out"]
    assert eagle("export", TOY / "eagle1", *flags) == 0
    Path("out/config.json").rename("out/.config.json.123.partial")
    assert "not an empty folder" in refusal(capsys, "export", TOY / "eagle3", *flags)
    assert eagle("export", TOY / "eagle1", *flags) == 0
    assert {path.name for path in Path("out").iterdir()} == {"config.json", "model.safetensors"}
